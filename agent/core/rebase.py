"""Decides when an agent takes a snapshot, enters a generation and completes a rebase."""

from enum import Enum, auto

from cofit.agent.core.effects import Effect, WriteJournal
from cofit.agent.core.ingestion import Ingestor
from cofit.agent.core.learner import Learner
from cofit.agent.core.schedule import RoundSchedule


class RebasePhase(Enum):
    """The progress of the current generation's rebase."""

    IDLE = auto()
    """The base moments equal the mean of the ledger."""
    PROPAGATING = auto()
    """The agent has entered a generation, which may not have reached all members yet."""
    COLLECTING = auto()
    """The agent rebases as soon as the ledger has every member's cut snapshot."""


class RebaseReason(Enum):
    """A reason for this agent to start a generation."""

    MEMBERSHIP_CHANGED = auto()
    ORDER_INCREASED = auto()
    STREAM_IDENTIFIED = auto()
    ROWS_UNSHARED = auto()
    ROWS_RELINEARIZED = auto()
    UPDATES_MISSED = auto()
    QUARANTINE_CHANGED = auto()


_OUTDATED_REASONS = frozenset(RebaseReason) - {
    RebaseReason.ROWS_RELINEARIZED,
    RebaseReason.UPDATES_MISSED,
    RebaseReason.QUARANTINE_CHANGED,
}
_URGENT_REASONS = frozenset(RebaseReason) - {RebaseReason.UPDATES_MISSED}


class RebaseCoordinator:
    """Collects the `reasons` for a rebase, and appends the resulting journal writes to `effects`.

    UPDATES_MISSED waits for the next periodic snapshot. Any other reason starts a generation as soon as the previous
    one has had time to complete.
    """

    def __init__(
        self,
        learner: Learner,
        schedule: RoundSchedule,
        ingestor: Ingestor,
        journal_id: str,
        send_limit: int,
        effects: list[Effect],
    ) -> None:
        self.reasons: set[RebaseReason] = set()
        self._learner, self._schedule, self._ingestor, self._effects = learner, schedule, ingestor, effects
        self._default_stream = f"journal {journal_id}"
        self._send_limit = send_limit
        self._next_snapshot_round = self._cut_round = self._min_next_cut_round = 0
        self._review_round: int | None = None
        """The round in which to check the quarantine against the latest periodic snapshots."""

    def get_phase(self, round_: int) -> RebasePhase:
        if not self._learner.diffusion.is_rebase_pending:
            return RebasePhase.IDLE
        if round_ < self._cut_round + self._schedule.plan.propagation_rounds:
            return RebasePhase.PROPAGATING
        return RebasePhase.COLLECTING

    @property
    def is_outdated(self) -> bool:
        """True if the last cut does not reflect the current members, order, stream or unshared rows."""
        return not self.reasons.isdisjoint(_OUTDATED_REASONS)

    @property
    def has_urgent_reason(self) -> bool:
        return not self.reasons.isdisjoint(_URGENT_REASONS)

    @property
    def is_awaiting_snapshots(self) -> bool:
        """True while a rebase or a quarantine review depends on snapshots that may still be propagating."""
        return self._learner.diffusion.is_rebase_pending or self._review_round is not None

    def handle_round_start(self, round_: int, is_settling: bool) -> None:
        """Start a generation or take a periodic snapshot if one is due. If `is_settling`, the cut needs every row."""
        learner, schedule = self._learner, self._schedule
        self._review_quarantine_if_due(round_)
        is_snapshot_due = round_ >= self._next_snapshot_round or (
            not schedule.is_live and schedule.clock.get_first_step(round_ + 1) > self._send_limit
        )
        is_cut_requested = round_ >= self._min_next_cut_round and (
            self.has_urgent_reason or (is_settling and not learner.is_cut_current)
        )
        is_repair_due = is_snapshot_due and (
            learner.diffusion.is_rebase_pending or (RebaseReason.UPDATES_MISSED in self.reasons and not is_settling)
        )
        if (is_cut_requested or is_repair_due) and not learner.is_evicted:
            self.reasons.clear()
            self._enter_generation(self._choose_generation(round_), round_, round_)
        elif is_snapshot_due:
            self._take_snapshot(None, round_, round_)

    def handle_join(self, round_: int, network_generation: int) -> None:
        """Start a generation after `network_generation`, and initialize the base moments from the stored ledger."""
        learner = self._learner
        generation = max(self._choose_generation(round_), network_generation + 1)
        self.reasons.clear()
        # An evicted agent only receives, so it follows its neighbours' generations and starts none.
        self._enter_generation(learner.diffusion.generation if learner.is_evicted else generation, round_, round_)
        learner.initialize_base()

    def handle_peer_generation(self, generation: int, round_: int) -> None:
        """Enter `generation` if it is newer. The update of `round_` has been sent, so the next announces the cut."""
        if generation > self._learner.diffusion.generation:
            self.reasons &= _OUTDATED_REASONS  # other agents may have entered before they knew of these reasons
            self._enter_generation(generation, round_, round_ + 1)

    def rebase_if_due(self, round_: int) -> bool:
        """Rebase and return True if the cut is complete and has had time to reach all members by `round_`.

        In a replay, all agents rebase in the same round, however early their snapshots arrived, so that runs are
        deterministic. No agent lags by more than `propagation_rounds`, so the next cut is delayed by that margin.
        """
        if self.get_phase(round_) is not RebasePhase.COLLECTING:
            return False
        learner, plan = self._learner, self._schedule.plan
        margin = plan.propagation_rounds if plan.period is None else 0
        last_cut_round = min(learner.last_cut_round, self._cut_round + margin)
        was_quarantined = learner.is_quarantined
        if round_ < last_cut_round + plan.propagation_rounds or not learner.try_rebase():
            return False
        if learner.is_quarantined != was_quarantined and not learner.is_cut_current:
            self.reasons.add(RebaseReason.QUARANTINE_CHANGED)  # the rows since the cut were wrongly mixed or withheld
        self._min_next_cut_round = round_ + margin
        self._effects.append(WriteJournal(snapshots=learner.ledger.take_unsaved()))
        return True

    def _review_quarantine_if_due(self, round_: int) -> None:
        """Request a rebase if the periodic snapshots call for another set of quarantined sites."""
        if self._review_round is None or round_ < self._review_round:
            return
        learner, self._review_round = self._learner, None
        if not (learner.diffusion.is_rebase_pending or learner.is_evicted) and learner.is_quarantine_outdated():
            self.reasons.add(RebaseReason.QUARANTINE_CHANGED)

    def _choose_generation(self, round_: int) -> int:
        """Return a generation number based on `round_`, so that agents with the same reason choose the same one."""
        return max(self._learner.diffusion.generation + 1, round_)

    def _enter_generation(self, generation: int, round_: int, announcement_round: int) -> None:
        self._cut_round = round_
        self._min_next_cut_round = round_ + 2 * self._schedule.plan.propagation_rounds + 1  # lets the rebase complete
        self._take_snapshot(generation, round_, announcement_round)

    def _take_snapshot(self, generation: int | None, round_: int, announcement_round: int) -> None:
        schedule, propagation_rounds = self._schedule, self._schedule.plan.propagation_rounds
        # Agents enter a generation up to `propagation_rounds` apart, and equal intervals keep their snapshots that
        # close. So in a replay, the review sees every agent's snapshot of this interval and none of the next.
        is_reviewed = generation is None and self._learner.is_quarantine_enabled
        self._review_round = round_ + 2 * propagation_rounds if is_reviewed else None
        entry_delay = self._cut_round - (self._learner.diffusion.generation if generation is None else generation)
        initiator_round = round_ - min(max(entry_delay, 0), propagation_rounds)
        self._next_snapshot_round = round_ + schedule.get_snapshot_interval(initiator_round)
        self._send_limit = max(self._send_limit, schedule.clock.get_first_step(self._next_snapshot_round + 1))
        stream = self._default_stream if self._ingestor.stream is None else self._ingestor.stream
        self._effects.append(self._learner.create_checkpoint(stream, announcement_round, generation, self._send_limit))
