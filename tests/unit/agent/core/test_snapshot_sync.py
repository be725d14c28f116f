"""Snapshot requests and responses between two agents."""

import pytest

from cofit.agent.core.neighbours import Neighbours
from cofit.agent.core.snapshot_sync import SnapshotSynchronizer
from cofit.common.protocol.messages import SnapshotRequest, SnapshotResponse

from support.agent_core import (
    PEER_HEADER,
    create_plan,
    create_rounds,
    create_snapshot,
    create_update,
    list_sent_messages,
)

TIMEOUT = 2.0


def create_synchronizer(period=None):
    """Return the synchronizer, learner and effects of an agent with a pending rebase of generation 1."""
    rounds, effects = create_rounds(plan := create_plan(period=period))
    rounds.rebase.handle_peer_generation(1, round_=0)
    neighbours = Neighbours(PEER_HEADER["model"], TIMEOUT)
    neighbours.set_peers(plan.peers, plan.propagation_rounds, 0, 0.0)
    return SnapshotSynchronizer(rounds.learner, neighbours, PEER_HEADER, TIMEOUT, effects), rounds.learner, effects


def test_equal_digests_cause_no_request():
    synchronizer, learner, effects = create_synchronizer()
    assert synchronizer.request_missing_snapshots({"b": create_update(1, learner.ledger.digest)}, 1, 0.0, True) is None
    assert not list_sent_messages(effects, SnapshotRequest)


@pytest.mark.parametrize(("period", "expected_deadline"), [(None, TIMEOUT), (1.0, None)])
def test_one_request_per_round_blocks_only_a_replay(period, expected_deadline):
    synchronizer, _, effects = create_synchronizer(period)
    updates = {"b": create_update(1, 0)}
    deadlines = [synchronizer.request_missing_snapshots(updates, 1, now, True) for now in (0.0, 1.0, TIMEOUT)]
    assert deadlines == [expected_deadline, expected_deadline, None]
    assert len(list_sent_messages(effects, SnapshotRequest)) == 1


@pytest.mark.parametrize("has_more", [False, True])
def test_response_is_merged_and_remainder_is_requested(has_more):
    synchronizer, learner, effects = create_synchronizer()
    updates = {"b": create_update(1, 0)}
    synchronizer.request_missing_snapshots(updates, 1, 0.0, True)
    snapshots = [create_snapshot("b", 1), create_snapshot("future", 2)]
    synchronizer.handle_response(
        "b", SnapshotResponse(**PEER_HEADER, round=1, snapshots=snapshots, more=has_more), 1, 0.5
    )
    assert [snapshot.name for snapshot in learner.ledger.list_snapshots(())] == ["a", "b"]
    assert len(list_sent_messages(effects, SnapshotRequest)) == 1 + has_more
    assert synchronizer.request_missing_snapshots(updates, 1, 0.5, True) == (0.5 + TIMEOUT if has_more else None)


def test_request_is_answered_from_ledger():
    synchronizer, _, effects = create_synchronizer()
    synchronizer.handle_request("b", SnapshotRequest(**PEER_HEADER, round=1, generation=1, versions={}))
    (response,) = list_sent_messages(effects, SnapshotResponse)
    assert ([snapshot.name for snapshot in response.snapshots], response.more) == (["a"], False)
