"""Builds the effects that the outputs consume. An agent without outputs has no emitter, and avoids its cost."""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from cofit.agent.core.effects import (
    BatchLearned,
    EstimateFinalized,
    LearnedRows,
    LearningStarted,
    OutputEffect,
    OutputSubscription,
    ProgressUpdated,
    SetAsideValue,
    SiteTotals,
    SiteTotalsUpdated,
)
from cofit.agent.core.ingestion import Ingestor
from cofit.agent.core.learner import Learner
from cofit.agent.core.rounds import Rounds
from cofit.agent.core.summary import create_report, find_column_indices
from cofit.agent.learning.site import RowPredictions, SiteLearner
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings

_MAX_PEERS = 8  # bounds the state and the work of the drift comparison in a large network


class OutputEmitter:
    """Holds ingested readings until they are learned, and then emits them together with their predictions."""

    def __init__(self, subscription: OutputSubscription, ingestor: Ingestor, backlog: Iterable[Readings]) -> None:
        self._subscription, self._ingestor = subscription, ingestor
        self._pending_readings = deque(backlog)
        self._set_aside: list[SetAsideValue] = []
        self._has_started = False
        self._final_digest: str | None = None
        self._ledger_digest = 0

    def add_readings(self, readings: Readings, set_aside: Sequence[SetAsideValue]) -> None:
        """Queue newly ingested `readings`, and the values that the guard removed from them."""
        if len(readings):
            self._pending_readings.append(readings)
        self._set_aside += set_aside

    def emit_effects(self, rounds: Rounds, metadata: SourceMetadata) -> list[OutputEffect]:
        """Return the output effects of the event that `rounds` has just handled."""
        learner, ingestor, plan = rounds.learner, self._ingestor, rounds.plan
        effects: list[OutputEffect] = [] if self._has_started else [LearningStarted(learner.model)]
        self._has_started, has_ended = True, rounds.has_ended
        effects.append(
            ProgressUpdated(
                metadata=metadata,
                newest_step=ingestor.newest_step,
                has_source_ended=ingestor.ended,
                has_learning_ended=has_ended,
                is_paced=plan.period is not None,
                network_interval=plan.interval,
                member_count=len(plan.members),
                capacity_order=learner.site.order,
            )
        )
        readings = self._take_processed_readings(learner.site)
        if readings is not None:
            effects.append(self._create_batch(readings, rounds.new_predictions, learner, metadata.live))
            self._final_digest = None
        elif self._set_aside:
            effects.append(self._create_batch(Readings.create_empty(0), [], learner, metadata.live))
        if self._subscription.site_totals and learner.ledger.digest != self._ledger_digest:
            self._ledger_digest = learner.ledger.digest
            if sites := _list_site_totals(learner):
                effects.append(SiteTotalsUpdated(sites))
        digest = rounds.final_digest if has_ended and self._subscription.estimates else None
        if digest and digest != self._final_digest:
            self._final_digest = digest
            effects.append(EstimateFinalized(digest, create_report(learner, ingestor)))
        return effects

    def _take_processed_readings(self, site: SiteLearner) -> Readings | None:
        """Dequeue the readings from which `site` will learn no further row. Return None if there are none."""
        pending, batches = self._pending_readings, []
        while pending and (site.is_drained or pending[0].steps[0] < site.learned_until):
            readings = pending.popleft()
            if not site.is_drained and readings.steps[-1] >= site.learned_until:
                split_index = readings.steps.searchsorted(site.learned_until)
                pending.appendleft(readings[split_index:])
                readings = readings[:split_index]
            batches.append(readings)
        return Readings.concatenate_all(batches) if len(batches) > 1 else batches[0] if batches else None

    def _create_batch(
        self, readings: Readings, row_predictions: Sequence[RowPredictions], learner: Learner, is_live: bool
    ) -> BatchLearned:
        subscription, learned_rows, site_models = self._subscription, [], list[SiteModel | None]()
        for rows, predictions, predictor in row_predictions:
            if predictor is None:
                learned_rows.append(LearnedRows(rows, predictions))
                continue
            intercept = predictor.compute_intercept() if subscription.estimates else None
            learned_rows.append(LearnedRows(rows, predictions, predictor.estimate, intercept))
            if subscription.forecasts:
                site_models.append(predictor.create_site_model(int(rows.steps[0])))
        # A live site with a missing output produces no rows, but its forecasts must follow the shared estimate.
        needs_current_model = subscription.forecasts and is_live and len(readings) > 0 and not learned_rows
        if needs_current_model and (predictor := learner.site.create_current_predictor(learner.estimate)):
            site_models.append(predictor.create_site_model(int(readings.steps[0])))
        set_aside, self._set_aside = tuple(self._set_aside), []
        return BatchLearned(readings, tuple(learned_rows), tuple(filter(None, site_models)), set_aside)


def _list_site_totals(learner: Learner) -> tuple[SiteTotals, ...]:
    """Return the totals of this site and the _MAX_PEERS members that follow it by name, cyclically.

    The result is empty if there is no peer, or the moments don't hold the means of the readings.
    """
    config, plan = learner.model.config, learner.plan
    if plan.offset is None or config.loss != "squared" or config.kind == "features":
        return ()
    snapshots = sorted(learner.ledger.list_snapshots(plan.evictions.names), key=lambda snapshot: snapshot.version)
    latest = {snapshot.name: snapshot for snapshot in snapshots if snapshot.moments.weight > 0}
    names = sorted(latest.keys() & plan.members, key=lambda name: (name < learner.name, name))[: 1 + _MAX_PEERS]
    if len(names) < 2 or names[0] != learner.name or not (indices := find_column_indices(learner.site)):
        return ()
    sites = []
    for name in names:
        moments, mean = latest[name].moments, np.zeros(len(config.columns))
        for column, index in indices.items():
            mean[column] = moments.mean[index] if index < moments.width else 0.0
        series = f"{latest[name].stream} {moments.width} {plan.offset}"
        output_std = np.sqrt(moments.scatter.diagonal()[: len(config.outputs)].clip(0) / moments.weight)
        step = moments.step - plan.offset
        sites.append(SiteTotals(name, series, step, moments.count, moments.weight, mean, output_std))
    return tuple(sites)
