"""A site's own regression rows: built from its readings, predicted, and then added to its moments."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cofit.agent.learning.pooling import PartialPooling, solve_own_fit
from cofit.agent.learning.relinearization import Relinearizer
from cofit.agent.learning.site_predictor import SitePredictor, create_site_predictor
from cofit.common.estimation.moments import MomentAccumulator, Moments
from cofit.common.estimation.rows import Rows
from cofit.common.models import Model
from cofit.common.models.base import RowBuilder
from cofit.common.models.solver import Estimate
from cofit.common.readings import Floats, Readings
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_CHUNK_ELEMENTS = 1 << 18  # rows are built in advance, in chunks of 2 MB
_MIN_STEP = -(1 << 62)


@dataclass(frozen=True, slots=True)
class RebuildResult:
    """The state of a site after all its readings were learned again at a higher `order`."""

    order: int
    moments: Moments
    row_builder: RowBuilder
    rows_used: int
    relinearizer: Relinearizer | None


class RowPredictions(NamedTuple):
    """Learned rows, in source steps, and the predictions made before they were learned."""

    rows: Rows
    predictions: Floats
    predictor: SitePredictor | None
    """None if the predictions are the baseline, which repeats the last reading."""


class SiteLearner(Checkpointable):
    """Accumulates one site's moments. It takes source steps; moments age in network steps, `offset` later.

    A restart needs the checkpoint, `moments`, and the journal's readings from the stored step `resume` on.
    """

    checkpoint_layout: ClassVar[CheckpointLayout] = {
        "order": "order",
        "learned": "learned_until",
        "rows_used": "rows_used",
        "rows_scored": "rows_scored",
        "errors": "squared_errors",
        "resume": "resume_step",
        "maker": "_resume_builder_state",
        "reviser": "_relinearizer_state",
        "pooling": "_pooling",
    }

    def __init__(self, model: Model, accumulator: MomentAccumulator, order: int) -> None:
        self.model = model
        self.order = order
        """The order for which the rows have columns."""
        self.offset = 0
        self.moments = accumulator.create_empty(model.count_columns(order))
        self.learned_until = _MIN_STEP
        """Every row before this step has been learned."""
        self.rows_used = 0
        self.rows_scored = 0
        self.squared_errors = np.zeros((2, model.output_count))
        """The summed squared errors of the predictions and of the baseline."""
        self.queued_count = 0
        """The number of readings from which no rows have been built yet."""
        self.resume_step = _MIN_STEP
        """The first step of the current chunk."""
        self._accumulator = accumulator
        self.relinearizer = self._create_relinearizer(order)
        """None unless the model's rows depend on the estimate."""
        # With a prior, the predictions are those of the paper's Algorithm 1.
        is_least_squares = self.relinearizer is None and model.config.beta is None
        self._pools_partially = is_least_squares and model.config.pooling == "auto"
        self._pooling = PartialPooling(model)
        self._row_builder = model.create_row_builder(order)
        self._resume_builder_state = self._row_builder.get_state()
        self._queue = deque[Readings]()
        self._chunk: Readings | None = None
        self._pending_rows: Rows | None = None

    def get_state(self) -> Any:
        """Return the checkpoint, which has the key `reviser` only if the site has a relinearizer."""
        state = super().get_state()
        if self.relinearizer is None:
            del state["reviser"]
        return state

    def set_state(self, state: Any, moments: Moments | None = None) -> None:
        """Restore the checkpoint `state` and, if given, the `moments` that the ledger stores separately."""
        super().set_state(state)
        self._row_builder.set_state(self._resume_builder_state)
        if moments is not None:
            self.moments = moments

    @property
    def _relinearizer_state(self) -> Any:
        return None if self.relinearizer is None else self.relinearizer.get_state()

    @_relinearizer_state.setter
    def _relinearizer_state(self, state: Any) -> None:
        if self.relinearizer is not None:
            self.relinearizer.set_state(state)

    @property
    def is_drained(self) -> bool:
        return self._pending_rows is None and not self._queue

    def enqueue_readings(self, readings: Readings) -> None:
        if len(readings):
            self._queue.append(readings)
            self.queued_count += len(readings)

    def take_rows(self, stop_step: int, max_rows: int) -> Rows | None:
        """Dequeue up to `max_rows` rows before `stop_step`. Return None if there are none."""
        while self._pending_rows is None and self._queue:
            self._build_next_chunk()
        rows = self._pending_rows
        if rows is None or rows.steps[0] >= stop_step:
            return None
        row_count = min(max_rows, int(rows.steps.searchsorted(stop_step)))
        self._pending_rows = rows[row_count:] if row_count < len(rows) else None
        return rows[:row_count]

    def create_predictor(self, estimate: Estimate) -> SitePredictor | None:
        """Return `estimate` applied to this site, or None while the site has no intercept."""
        linearizer = None if self.relinearizer is None else self.relinearizer.linearizer
        return create_site_predictor(self.model, estimate, self.moments, linearizer)

    def create_current_predictor(self, estimate: Estimate) -> SitePredictor | None:
        """Return the predictor for `estimate` with its mix, from a fresh own fit. The site is not modified."""
        predictor = self.create_predictor(estimate)
        if predictor is not None and self._pools_partially:
            own_fit = solve_own_fit(self.model, self.moments, estimate.moments.step)
            fit = self._pooling.combine_fits(estimate, predictor.centre, own_fit, self.moments)
            predictor.mix = self._pooling.add_naive_forecast(fit, self.moments)
        return predictor

    def _predict_rows(self, rows: Rows, predictor: SitePredictor) -> Floats:
        """Return the predictions of `rows`. Under partial pooling, set `predictor.mix` and update the weights."""
        if not self._pools_partially:
            return predictor.predict_rows(rows.z)
        pooling, estimate = self._pooling, predictor.estimate
        pooling.refit_if_due(self.moments, estimate.moments.step)
        fit = pooling.combine_fits(estimate, predictor.centre, pooling.own_fit, self.moments)
        predictor.mix = pooling.add_naive_forecast(fit, self.moments)
        return pooling.predict_rows(rows, fit, predictor.mix, self.moments)

    def learn_rows(self, rows: Rows, estimate: Estimate | None) -> tuple[Moments, RowPredictions]:
        """Predict `rows` from `estimate`, then learn them. Return the increment of the moments, and the predictions."""
        predictor = None if estimate is None else self.create_predictor(estimate)
        self.learned_until = int(rows.steps[-1]) + 1
        if self.relinearizer is None:
            predictions = rows.baseline if predictor is None else self._predict_rows(rows, predictor)
            self.moments, increment = self._accumulator.add_rows(self.moments, rows.steps + self.offset, rows.z)
        else:
            if estimate is not None:
                self.relinearizer.track_estimate(estimate)
            increment, rows, predictions = self._learn_linearized_rows(self.relinearizer, rows, predictor)
            if predictor is None:
                predictions = rows.baseline
            else:  # the linearization point may lag behind the estimate
                predictor.estimate = replace(predictor.estimate, coefficients=self.relinearizer.coefficients)
        squares = (np.array([predictions, rows.baseline]) - rows.z[:, : self.model.output_count]) ** 2
        if np.isnan(squares[1, :1]).any():  # only the first rows of a stream have no baseline
            squares = squares[:, ~np.isnan(rows.baseline).any(axis=1)]
        self.squared_errors = self.squared_errors + squares.sum(axis=1)
        self.rows_scored += squares.shape[1]
        self.rows_used += len(rows)
        return increment, RowPredictions(rows, predictions, predictor)

    def _learn_linearized_rows(
        self, relinearizer: Relinearizer, rows: Rows, predictor: SitePredictor | None
    ) -> tuple[Moments, Rows, Floats]:
        """Linearize and learn `rows`. Return the increment, the usable linearized rows and their predictions."""
        output_count = self.model.output_count
        intercept = None if predictor is None else predictor.compute_row_intercept(relinearizer.coefficients)
        self.moments, increment, linearized = relinearizer.learn_rows(self.moments, rows, self.offset, intercept)
        usable = slice(None) if linearized.usable.all() else linearized.usable
        z = np.concatenate([rows.z[:, :output_count], linearized.z[:, output_count:]], axis=1)
        return increment, Rows(rows.steps[usable], z[usable], rows.baseline[usable]), linearized.predictions[usable]

    def relinearize_rows(self, estimate: Estimate, settled: bool) -> bool:
        """Relinearize the latest rows at `estimate` if useful. True means that `moments` changed and need a rebase."""
        if self.relinearizer is None:
            return False
        moments = self.relinearizer.relinearize_rows(estimate, self.offset, settled)
        if moments is not None:
            self.moments = moments
        return moments is not None

    def rebuild_moments(self, order: int, history: Iterable[Readings]) -> RebuildResult:
        """Learn `history`, the readings before `learned_until`, at a higher `order`. The site is not modified."""
        row_builder, row_count = self.model.create_row_builder(order), 0
        moments = self._accumulator.create_empty(self.model.count_columns(order))
        if (relinearizer := self._create_relinearizer(order)) and self.relinearizer:
            relinearizer.coefficients = self.relinearizer.coefficients
        for readings in history:
            for chunk in _iterate_chunks(readings, moments.width):
                if len(rows := row_builder.build_rows(chunk)):
                    if relinearizer is None:
                        moments = self._accumulator.add_rows(moments, rows.steps + self.offset, rows.z)[0]
                    else:
                        moments = relinearizer.learn_rows(moments, rows, self.offset, None)[0]
                    row_count += len(rows)
        return RebuildResult(order, moments, row_builder, row_count, relinearizer)

    def apply_rebuild(self, result: RebuildResult) -> None:
        """Install `result`, and queue the unlearned readings again so that their rows get the new width."""
        self.order, self.moments, self.rows_used = result.order, result.moments, result.rows_used
        self._row_builder, self.relinearizer = result.row_builder, result.relinearizer
        pending = [*([] if self._chunk is None else [self._chunk]), *self._queue]
        self._queue, self.queued_count, self._chunk, self._pending_rows = deque(), 0, None, None
        self.resume_step, self._resume_builder_state = self.learned_until, self._row_builder.get_state()
        for readings in pending:
            self.enqueue_readings(readings[readings.steps.searchsorted(self.learned_until) :])

    def _create_relinearizer(self, order: int) -> Relinearizer | None:
        linearizer = self.model.create_linearizer(order)
        return None if linearizer is None else Relinearizer(self.model, self._accumulator, linearizer)

    def _build_next_chunk(self) -> None:
        """Dequeue one chunk of readings, record the resume point, and build the chunk's rows."""
        chunk_size = _compute_chunk_size(self.moments.width)
        batches = [self._queue.popleft()]
        reading_count = len(batches[0])
        while self._queue and reading_count < chunk_size:  # a live source yields many small batches
            batches.append(self._queue.popleft())
            reading_count += len(batches[-1])
        readings = Readings.concatenate_all(batches) if len(batches) > 1 else batches[0]
        if reading_count > chunk_size:
            self._queue.appendleft(readings[chunk_size:])
        if self._chunk is not None and self._chunk.steps[-1] >= self.learned_until:
            self.learned_until = int(self._chunk.steps[-1]) + 1  # the previous chunk's last readings produced no rows
        self._chunk = readings[:chunk_size]
        self.queued_count -= len(self._chunk)
        self.resume_step, self._resume_builder_state = int(readings.steps[0]), self._row_builder.get_state()
        rows = self._row_builder.build_rows(self._chunk)
        rows = rows[rows.steps.searchsorted(self.learned_until) :]  # a restart can resume in the middle of a chunk
        self._pending_rows = rows if len(rows) else None


def _compute_chunk_size(width: int) -> int:
    return max(64, _CHUNK_ELEMENTS // width)


def _iterate_chunks(readings: Readings, width: int) -> Iterator[Readings]:
    chunk_size = _compute_chunk_size(width)
    return (readings[start : start + chunk_size] for start in range(0, len(readings), chunk_size))
