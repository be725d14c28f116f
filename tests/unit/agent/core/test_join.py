"""The first round and the unshared rows of a joining agent."""

from cofit.agent.core.join import JoinPhase, JoinState
from cofit.agent.core.schedule import RoundSchedule
from cofit.common.protocol.messages import HeartbeatResponse

from support.agent_core import WELCOME, create_plan

RUNNING_PLAN = create_plan(fresh=False, progress=HeartbeatResponse(round=30, step=300, generation=4))


def test_agent_of_new_network_starts_joined_at_round_zero():
    join = JoinState({}, RoundSchedule(WELCOME, create_plan(), False))
    assert (join.phase, join.first_round, join.sent_until, join.unshared_until) == (JoinPhase.JOINED, 0, 0, 0)


def test_restarted_agent_resumes_after_checkpoint_round_and_send_limit():
    join = JoinState({"round": 40, "reach": 610}, RoundSchedule(WELCOME, RUNNING_PLAN, False))
    assert (join.phase, join.first_round, join.sent_until) == (JoinPhase.CATCHING_UP, 41, 610)


def test_agent_without_checkpoint_assumes_one_snapshot_interval_was_sent():
    join = JoinState({}, RoundSchedule(WELCOME, RUNNING_PLAN, False))
    assert (join.first_round, join.sent_until, join.unshared_until) == (30, 500, 0)


def test_live_agent_without_checkpoint_may_overlap_until_first_rebase():
    schedule = RoundSchedule(WELCOME, RUNNING_PLAN, True)
    join = JoinState({}, schedule)
    assert (join.unshared_until, join.may_overlap(49), join.may_overlap(50)) == (300, True, False)
    join.handle_rebase()
    assert not join.may_overlap(31)
    assert not JoinState({"round": 1}, schedule).may_overlap(31)
