"""Prevents double counting when an agent joins a network that may already contain some of its rows."""

from enum import Enum, auto
from typing import Any

from cofit.agent.core.schedule import RoundSchedule


class JoinPhase(Enum):
    """The progress of an agent's entry into the network."""

    CATCHING_UP = auto()
    """The agent learns the rows that an earlier incarnation may have sent, and publishes nothing."""
    JOINED = auto()


class JoinState:
    """Derives the first round and the rows that must not be mixed from `checkpoint` and the first plan."""

    def __init__(self, checkpoint: dict[str, Any], schedule: RoundSchedule) -> None:
        progress = schedule.plan.progress
        self.phase = JoinPhase.JOINED
        self.first_round = 0
        self.sent_until = 0
        """An earlier incarnation may have sent the rows before this network step, so the first snapshot needs them."""
        self.unshared_until = 0
        """A live source may repeat the rows before this network step, so they enter by a rebase and are not mixed."""
        self._overlap_end_round = 0
        if schedule.plan.fresh and not checkpoint:
            return
        self.phase = JoinPhase.CATCHING_UP
        self.first_round = max(checkpoint.get("round", -1) + 1, progress.round)
        next_snapshot_round = progress.round + schedule.get_snapshot_interval(progress.round)
        self.sent_until = max(checkpoint.get("reach", 0), schedule.clock.get_first_step(next_snapshot_round))
        if schedule.is_live:
            self.unshared_until = progress.step
            if not checkpoint:
                self._overlap_end_round = self.first_round + schedule.get_snapshot_interval(self.first_round)

    @property
    def is_catching_up(self) -> bool:
        return self.phase is JoinPhase.CATCHING_UP

    def may_overlap(self, round_: int) -> bool:
        """Return whether another process with this agent's name may still be sending the same rows in `round_`.

        This applies to a live agent without a checkpoint, for one snapshot interval or until its first rebase.
        """
        return round_ < self._overlap_end_round

    def extend_unshared_range(self, network_step: int) -> None:
        self.unshared_until = max(self.unshared_until, network_step)

    def complete_join(self) -> None:
        self.phase = JoinPhase.JOINED

    def handle_rebase(self) -> None:
        self._overlap_end_round = 0
