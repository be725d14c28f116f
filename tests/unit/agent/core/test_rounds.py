"""The phases of the round loop."""

import pytest

from cofit.agent.core.effects import SendToPeers, WriteJournal
from cofit.agent.core.rebase import RebaseReason
from cofit.agent.core.rounds import RoundPhase
from cofit.common.errors import PeerError
from cofit.common.protocol.messages import PeerHeartbeat, Update

from support.agent_core import PEER_HEADER, WELCOME, create_plan, create_rounds, create_update, list_sent_messages


def test_round_writes_checkpoint_publishes_and_waits_for_neighbour():
    rounds, effects = create_rounds(create_plan())
    rounds.advance_rounds(0.0)
    assert [type(effect) for effect in effects] == [WriteJournal, SendToPeers]
    assert (rounds.round, rounds.phase, rounds.learner.site.rows_used) == (0, RoundPhase.AWAITING_PEERS, 10)
    rounds.handle_peer_message("b", create_update(0, rounds.learner.ledger.digest), 0.1)
    rounds.advance_rounds(0.1)
    assert [update.round for update in list_sent_messages(effects, Update)] == [0, 1]


def test_replay_does_not_publish_before_readings_arrive():
    rounds, effects = create_rounds(create_plan(), reading_count=5)
    rounds.advance_rounds(0.0)
    assert rounds.phase is RoundPhase.LEARNING
    assert not list_sent_messages(effects, Update)


@pytest.mark.parametrize(("period", "expected_missed_count"), [(None, 0), (10.0, 1)])
def test_only_paced_round_times_out_on_reachable_neighbour(period, expected_missed_count):
    rounds, _ = create_rounds(create_plan(period=period))
    rounds.advance_rounds(0.0)
    rounds.handle_peer_message("b", create_update(0, rounds.learner.ledger.digest), 0.0)
    start_time = period or 0.0
    rounds.advance_rounds(0.0)
    rounds.handle_peer_message("b", PeerHeartbeat(**PEER_HEADER, round=0), start_time)
    rounds.advance_rounds(start_time)
    rounds.handle_peer_message("b", PeerHeartbeat(**PEER_HEADER, round=0), start_time + 1)
    rounds.advance_rounds(start_time + WELCOME.deadline)
    assert rounds.counters["missed"] == expected_missed_count
    assert (RebaseReason.UPDATES_MISSED in rounds.rebase.reasons) == bool(expected_missed_count)


def test_new_epoch_requests_rebase():
    rounds, _ = create_rounds(create_plan())
    rounds.handle_plan(create_plan(serial="2"), 0.0)
    assert not rounds.rebase.reasons
    rounds.handle_plan(create_plan(epoch="2"), 0.0)
    assert rounds.rebase.reasons == {RebaseReason.MEMBERSHIP_CHANGED}


@pytest.mark.parametrize(
    ("sender", "update", "reason"),
    [
        ("c", create_update(0, 0), "stranger"),
        ("b", create_update(17, 0), "early"),
        ("b", create_update(0, 0, width=7), "malformed"),
    ],
)
def test_invalid_update_is_rejected(sender, update, reason):
    rounds, _ = create_rounds(create_plan())
    with pytest.raises(PeerError) as error:
        rounds.handle_peer_message(sender, update, 0.0)
    assert error.value.reason == reason
