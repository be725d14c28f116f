"""When the rebase coordinator starts and completes a generation."""

import pytest

from cofit.agent.core.rebase import RebasePhase, RebaseReason
from cofit.common.protocol.messages import Evictions

from support.agent_core import create_plan, create_rounds, create_snapshot


@pytest.mark.parametrize("reason", RebaseReason)
def test_only_missed_updates_wait_for_periodic_snapshot(reason):
    rounds, _ = create_rounds(create_plan())
    rounds.rebase.handle_round_start(0, is_settling=False)
    rounds.rebase.reasons.add(reason)
    for round_ in range(1, 21):
        rounds.rebase.handle_round_start(round_, is_settling=False)
        if not rounds.rebase.reasons:
            break
    assert rounds.learner.diffusion.generation == (20 if reason is RebaseReason.UPDATES_MISSED else 1)


def test_rebase_waits_for_propagation_and_all_snapshots():
    rounds, _ = create_rounds(create_plan())
    rebase = rounds.rebase
    rebase.handle_peer_generation(5, round_=5)
    assert [rebase.get_phase(6), rebase.get_phase(7)] == [RebasePhase.PROPAGATING, RebasePhase.COLLECTING]
    assert not rebase.rebase_if_due(9)
    rounds.learner.merge_snapshots([create_snapshot("b", 5, 5)])
    assert not rebase.rebase_if_due(6)
    assert rebase.rebase_if_due(9)
    assert rebase.get_phase(9) is RebasePhase.IDLE


def test_peer_generation_retains_membership_change():
    rounds, _ = create_rounds(create_plan())
    rounds.rebase.reasons |= {RebaseReason.MEMBERSHIP_CHANGED, RebaseReason.UPDATES_MISSED}
    rounds.rebase.handle_peer_generation(3, round_=3)
    assert rounds.rebase.reasons == {RebaseReason.MEMBERSHIP_CHANGED}


def test_evicted_agent_starts_no_generation():
    rounds, _ = create_rounds(create_plan(evictions=Evictions(serial=1, names={"a"})))
    rounds.rebase.reasons.add(RebaseReason.MEMBERSHIP_CHANGED)
    rounds.rebase.handle_round_start(3, is_settling=False)
    assert rounds.learner.diffusion.generation == 0
