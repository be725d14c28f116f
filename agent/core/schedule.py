"""The quantities that follow from the plan and a round number."""

from cofit.common.clock import StepClock
from cofit.common.protocol.messages import Plan, Welcome


class RoundSchedule:
    """Maps rounds to network steps and snapshot intervals. `is_live` refers to this agent's source."""

    def __init__(self, welcome: Welcome, plan: Plan, is_live: bool) -> None:
        self.plan, self.is_live = plan, is_live
        self.clock = StepClock(welcome.steps_per_round, welcome.model.forgetting, plan.total_steps)
        self._has_auto_stride = welcome.steps_per_round == "auto"

    def apply_plan(self, plan: Plan) -> None:
        self.plan, self.clock.total_steps = plan, plan.total_steps

    @property
    def last_step(self) -> int | None:
        return None if self.plan.endless else self.plan.total_steps

    def get_snapshot_interval(self, round_: int) -> int:
        """Return the rounds between snapshots: enough for a rebase, and to limit ledger traffic to a matrix a round."""
        min_interval = max(20, len(self.plan.members), 4 * self.plan.propagation_rounds)
        if self.plan.period is not None or self._has_auto_stride:
            return min_interval
        return max(min_interval, min(round_ // 20, 1000))  # otherwise disk writes would dominate a fast replay

    def predict_growth_step(self, round_: int, network_step: int, gaps: str) -> int:
        """Return the step that the network will have reached when an order increase started in `round_` completes."""
        completion_round = round_ + 1 + (0 if gaps == "drop" else 3 * self.plan.propagation_rounds)
        replay_step = 0 if self.is_live else self.clock.get_first_step(completion_round)
        return max(replay_step, network_step if self.plan.endless else 0)
