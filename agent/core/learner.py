"""An agent's numerical state: its own moments, the ledger, and the diffused moments of the network."""

from collections.abc import Iterator
from typing import Any

from cofit.agent.core.effects import StoredState, WriteJournal
from cofit.agent.core.ledger import Ledger
from cofit.agent.learning.diffusion import Diffusion
from cofit.agent.learning.estimator import Estimator
from cofit.agent.learning.quarantine import decide_quarantine
from cofit.agent.learning.site import RowPredictions, SiteLearner
from cofit.common.estimation.moments import MomentAccumulator, Moments
from cofit.common.models import Model
from cofit.common.models.solver import Estimate
from cofit.common.protocol.messages import Plan, Snapshot, compute_digest


class Learner:
    """Connects the site, the diffusion and the ledger. It has no notion of time; Rounds decides when it acts."""

    def __init__(
        self, name: str, model: Model, accumulator: MomentAccumulator, order: int, stored: StoredState, plan: Plan
    ) -> None:
        self.name, self.model, self.plan = name, model, plan
        self.ledger = Ledger(stored.snapshots)
        self.site = SiteLearner(model, accumulator, order)
        self.diffusion = Diffusion(accumulator, model.count_columns(order), model.output_count)
        self.estimator = Estimator(self.site, self.diffusion, accumulator)
        self.quarantined: dict[str, str] = {}
        """The reason for each site that the last rebase excluded as harmful, by name."""
        self._latest_snapshot: Snapshot | None = None
        self._cut_snapshot: Snapshot | None = None
        self._accumulator = accumulator
        if checkpoint := stored.records.get("checkpoint"):
            self._restore_checkpoint(checkpoint)
        for readings in stored.backlog:
            self.site.enqueue_readings(readings)

    def _restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        snapshot = self._latest_snapshot = self.ledger.snapshots[checkpoint["snapshot"]]
        self.site.set_state(checkpoint["site"], snapshot.moments)
        self.estimator.set_state(checkpoint["estimator"])
        self.diffusion.generation = snapshot.generation
        self.initialize_base()

    @property
    def is_evicted(self) -> bool:
        return self.name in self.plan.evictions.names

    @property
    def is_quarantined(self) -> bool:
        return self.name in self.quarantined

    @property
    def is_quarantine_enabled(self) -> bool:
        """False for linearized rows: their moments hold only near the shared estimate, which a fault moves."""
        return self.model.config.guard and self.site.relinearizer is None

    @property
    def departed_names(self) -> list[str]:
        """The agents whose rows are counted although they are no longer members."""
        names = {snapshot.name for snapshot in self.ledger.snapshots.values()}
        return sorted(names.difference(self.plan.members, self.plan.evictions.names))

    @property
    def estimate(self) -> Estimate:
        return self.estimator.solve_estimate(self.plan)

    def learn_rows(self, stop_step: int, stride: int, is_shared: bool = True) -> Iterator[RowPredictions]:
        """Learn the rows before source step `stop_step`. They are mixed if `is_shared`, unless the site is excluded."""
        is_excluded = self.is_evicted or self.is_quarantined
        return self.estimator.learn_rows(stop_step, stride, self.plan, is_shared and not is_excluded)

    def create_checkpoint(self, stream: str, round_: int, generation: int | None, send_limit: int) -> WriteJournal:
        """Take a snapshot of the site's moments, entering `generation` if given, and return the write that stores it.

        Until the next checkpoint, no row from network step `send_limit` on may be sent.
        """
        site, diffusion = self.site, self.diffusion
        if generation is not None:
            diffusion.enter_generation(generation, site.moments.width)
        if generation is not None or self._latest_snapshot is None or self._latest_snapshot.moments is not site.moments:
            # Only one triangle is transmitted, so exact symmetry keeps all ledgers bit-identical.
            site.moments = site.moments.mirror_lower_triangle()
            self._latest_snapshot = Snapshot(
                name=self.name,
                stream=stream,
                generation=diffusion.generation,
                round=round_,
                cut=generation is not None,
                moments=site.moments,
            )
            self.ledger.put_snapshot(self._latest_snapshot)
        if generation is not None:
            self._cut_snapshot = self._latest_snapshot
        checkpoint = {
            "snapshot": self._latest_snapshot.key,
            "site": site.get_state(),
            "round": round_,
            "reach": send_limit,
            "estimator": self.estimator.get_state(),
        }
        return WriteJournal(
            records={"checkpoint": checkpoint},
            snapshots=self.ledger.take_unsaved(),
            prune_before=None if site.order < self.model.highest_order else site.resume_step,
        )

    def merge_snapshots(self, snapshots: list[Snapshot]) -> None:
        """Add the newer of `snapshots` to the ledger, except the agent's own and those of a later generation."""
        generation = self.diffusion.generation
        for snapshot in snapshots:
            is_own = self._latest_snapshot is not None and snapshot.key == self._latest_snapshot.key
            if not is_own and snapshot.generation <= generation and self.ledger.is_newer(snapshot):
                self.ledger.put_snapshot(snapshot)
                self.diffusion.is_rebase_pending |= snapshot.cut or snapshot.generation < generation

    def initialize_base(self) -> None:
        """Compute provisional base moments from the ledger, without waiting for a complete cut."""
        snapshots = self.ledger.list_snapshots(self.plan.evictions.names)
        self._replace_base(snapshots, self.site.moments.width)

    def _replace_base(self, snapshots: list[Snapshot], width: int) -> None:
        """Set `quarantined` from `snapshots`, and compute the base moments from those of the other sites."""
        previous_names = self.quarantined.keys()
        previous_diagonal = self.diffusion.total.scatter.diagonal() if previous_names else None
        self.quarantined = decide_quarantine(self.model, snapshots) if self.is_quarantine_enabled else {}
        retained = [snapshot for snapshot in snapshots if snapshot.name not in self.quarantined]
        self.diffusion.replace_base(retained, width, len(self.plan.members))
        # A harmful site mixes its rows until it has rebased too, so a later rebase may remove more of them.
        has_shrunk = previous_diagonal is not None and any(
            before > 2 * after
            for before, after in zip(previous_diagonal, self.diffusion.total.scatter.diagonal(), strict=False)
        )
        if has_shrunk or self.quarantined.keys() != previous_names:
            self.estimator.reset_regularizer()

    def is_quarantine_outdated(self) -> bool:
        """Return whether the ledger's newest snapshots clearly call for another set of quarantined sites."""
        snapshots = self.ledger.list_snapshots(self.plan.evictions.names)
        return decide_quarantine(self.model, snapshots, self.quarantined).keys() != self.quarantined.keys()

    @property
    def last_cut_round(self) -> int:
        """The latest round of any snapshot of the current generation."""
        generation, snapshots = self.diffusion.generation, self.ledger.snapshots.values()
        return max((snapshot.round for snapshot in snapshots if snapshot.generation == generation), default=0)

    def try_rebase(self) -> bool:
        """Rebase and return True if the ledger has every member's cut snapshot of the current generation."""
        snapshots = self.ledger.list_snapshots(self.plan.evictions.names)
        width = self.diffusion.get_cut_width(snapshots, self.plan.members)
        if width is not None:
            self._replace_base(snapshots, width)
            self.diffusion.is_rebase_pending = False
        return width is not None

    @property
    def is_cut_current(self) -> bool:
        """True if the agent's last cut snapshot contains all its rows."""
        return self._cut_snapshot is not None and self._cut_snapshot.moments is self.site.moments

    @property
    def is_pooled(self) -> bool:
        """True if the estimate is the exact pooled fit of the ledger, and includes all of this agent's counted rows."""
        if self._cut_snapshot is None or self.diffusion.is_rebase_pending or self.diffusion.recent.count:
            return False
        return self.is_evicted or self.is_cut_current

    def list_pooled_moments(self) -> list[Moments]:
        """Return each site's moments, aged to the current step, if `is_pooled`; otherwise an empty list."""
        step, site_moments = self.diffusion.total.step, self.diffusion.site_moments if self.is_pooled else []
        if self._accumulator.forgetting == 1:
            return site_moments
        return [self._accumulator.sum_weighted([(1.0, moments)], step) for moments in site_moments]

    def compute_estimate_digest(self) -> str:
        """Return a digest of the step and the ledger, which is equal for agents with the same pooled estimate."""
        return compute_digest([self.diffusion.total.step, self.ledger.compute_digest(self.plan.evictions.names)])
