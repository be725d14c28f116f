"""Learns a site's rows at the network's estimate, and relinearizes the latest rows when that estimate has moved."""

from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from cofit.common.estimation.moments import MomentAccumulator, Moments
from cofit.common.estimation.rows import Rows
from cofit.common.models import Model
from cofit.common.models.solver import Estimate
from cofit.common.prediction_error import gain
from cofit.common.prediction_error.linearization import LinearizedRows, Linearizer
from cofit.common.prediction_error.schedule import (
    CONVERGENCE_TOLERANCE,
    MIN_TRACKING_ROWS,
    RESTART_DISTANCE,
    PassController,
    RelinearizationSchedule,
    Segment,
)
from cofit.common.prediction_error.search import GaussNewtonSearch, compute_loss_increase
from cofit.common.readings import Floats
from cofit.common.storage.checkpoint import Checkpointable

_MAX_SEGMENT_ELEMENTS = 1 << 17  # Every checkpoint contains the retained rows.
_MAX_PASSES = 40
_FINAL_STEP = 1 << 62


class _SegmentStart(NamedTuple):
    """The site's moments and the linearizer's state before a segment."""

    moments: Moments
    linearizer_state: Any


class Relinearizer(Checkpointable):
    """Learns a site's rows for a model that has a linearizer. A row's step plus `offset` is its network step."""

    checkpoint_layout = (
        "linearizer",
        "coefficients",
        "projection_count",
        "_relinearized_at",
        "_row_count",
        "_due_row_count",
        "_stored_segments",
    )

    def __init__(self, model: Model, accumulator: MomentAccumulator, linearizer: Linearizer) -> None:
        self.linearizer = linearizer
        self.coefficients = np.zeros((model.count_terms(model.get_order_at(0)), model.output_count))
        """The coefficients at which the latest rows were linearized."""
        self.projection_count = 0
        self._model, self._accumulator = model, accumulator
        self._is_robust = model.config.loss == "huber"
        self._relinearized_at = self.coefficients
        """The coefficients of the last relinearization."""
        self._schedule = RelinearizationSchedule[_SegmentStart, Rows]()
        self._passes = PassController(_MAX_PASSES, CONVERGENCE_TOLERANCE, self._is_robust)

    @property
    def has_rows(self) -> bool:
        return bool(self._schedule.segments)

    @property
    def latest_rows(self) -> Rows:
        return Rows.concatenate_all([_merge_batches(segment) for segment in self._schedule.segments])

    @property
    def is_due(self) -> bool:
        return self._schedule.is_due

    def track_estimate(self, estimate: Estimate) -> None:
        """Linearize the next rows at `estimate`. If a filter could diverge there, wait for a relinearization."""
        self.projection_count += estimate.projected
        if not (self._model.is_filtered and self.has_rows and self._is_unreliable(estimate)):
            self.coefficients = estimate.coefficients

    def learn_rows(
        self, moments: Moments, rows: Rows, offset: int, intercept: Floats | None
    ) -> tuple[Moments, Moments, LinearizedRows]:
        """Return (the site's `moments` with `rows` added, the increment to the network's moments, linearized rows)."""
        schedule = self._schedule
        if self._model.config.gain == "auto":
            if schedule.is_segment_full(_MAX_SEGMENT_ELEMENTS // moments.width):
                schedule.start_segment(_SegmentStart(moments, self.linearizer.get_state()))
            schedule.add_batch(Rows(rows.steps.copy(), rows.z.copy(), rows.baseline[:, :0].copy()), len(rows))
        else:
            schedule.row_count += len(rows)
        self._passes.reset()
        linearized = self.linearizer.linearize_rows(rows, self.coefficients, intercept)
        return *self._add_rows(moments, linearized, offset, int(rows.steps[-1]) + offset), linearized

    def relinearize_rows(self, estimate: Estimate, offset: int, settled: bool) -> Moments | None:
        """Return the site's moments with the retained rows linearized at or toward `estimate`; None if unnecessary.

        If the network has `settled`, each call is one pass of an offline fit to the pooled rows.
        """
        schedule, passes = self._schedule, self._passes
        if not schedule.segments:
            return None
        target = estimate.coefficients
        start = np.zeros_like(target)
        start[: len(self._relinearized_at)] = self._relinearized_at[: len(target)]
        distance = estimate.compute_distance(start)
        if settled:
            if passes.has_converged(distance) or passes.is_exhausted:
                return None
            passes.record_pass(distance)
        else:
            schedule.schedule_next()
            if not schedule.is_stale(distance, target.size):
                return None

        has_all_rows, is_only_site = schedule.has_all_rows, estimate.agent_count == 1
        restart = (has_all_rows and passes.pass_count <= is_only_site) or distance > RESTART_DISTANCE * target.size
        target = start + passes.step_size * (target - start)
        point = self._search_coefficients(start, target, has_all_rows and is_only_site, restart)
        self._relinearized_at = self.coefficients = point
        moments = schedule.segments[0].initial_state.moments
        gain_step = _FINAL_STEP if settled else int(schedule.segments[-1].batches[-1].steps[-1]) + offset
        for segment, (state, linearized) in zip(schedule.segments, self._replay_segments(point), strict=True):
            segment.initial_state = _SegmentStart(moments, state)
            moments = self._add_rows(moments, linearized, offset, gain_step)[0]
        return moments

    def _is_unreliable(self, estimate: Estimate) -> bool:
        """Return whether `estimate` has too few rows, or has jumped while the first rows are still retained.

        Long rounds leave poorly linearized first rows in the estimate. Without forgetting, only they cause a jump.
        """
        if estimate.moments.count < MIN_TRACKING_ROWS:
            return True
        may_jump = self._schedule.has_all_rows and self._accumulator.forgetting == 1
        return may_jump and estimate.compute_distance(self.coefficients) > RESTART_DISTANCE * self.coefficients.size

    def _add_rows(
        self, moments: Moments, linearized: LinearizedRows, offset: int, gain_step: int
    ) -> tuple[Moments, Moments]:
        """Add the finite, weighted rows of `linearized` at the gain of `gain_step`; return (moments, increment)."""
        steps, z, weights = linearized.steps, linearized.z, linearized.weights
        if not np.isfinite(z).all() or not weights.all():
            is_valid = (weights > 0) & np.isfinite(z).all(axis=1)
            steps, z, weights = steps[is_valid], z[is_valid], weights[is_valid]
        if not len(z):
            return moments, self._accumulator.create_empty(moments.width, moments.step)
        weights = weights * gain.compute_weight(self._model.config.gain, gain_step)
        return self._accumulator.add_rows(moments, steps + offset, z, weights)

    def _search_coefficients(self, start: Floats, target: Floats, is_whole_fit: bool, restart: bool) -> Floats:
        """Return the result of a line search from `start` to `target`; with `restart`, a better minimum if found.

        `is_whole_fit` means that the estimate has only the retained rows. Otherwise it need not minimize their loss.
        """
        model, config = self._model, self._model.config
        is_whole_fit &= config.beta is None
        search = GaussNewtonSearch(
            self._linearize_segments,
            lambda point, _: model.project_coefficients(point),
            self._accumulator,
            self._is_robust,
            is_descent=config.direction == "gauss-newton",
        )
        start_rows = self._linearize_segments(start)
        tolerance = search.get_loss_tolerance(start_rows, 0.1 if is_whole_fit else 2.0)
        point, linearized, loss = search.run_line_search(
            start, target, search.compute_loss(start, start_rows) + tolerance
        )
        if not restart or config.beta is not None:
            return point
        # The network may have converged to a local minimum, which a fit to this site's rows can reveal.
        guesses = self.linearizer.compute_initial_guesses(self.latest_rows)
        starts = [point, *guesses] if is_whole_fit or not guesses else guesses
        alternative, _, alternative_loss = search.find_best_minimum(starts, max_passes=8, tolerance=0.5)
        margin = 0 if is_whole_fit else compute_loss_increase(linearized, 2.0)
        return alternative if alternative_loss < loss - margin else point

    def _replay_segments(self, coefficients: Floats) -> list[tuple[Any, LinearizedRows]]:
        """Rewind the linearizer, and return (its initial state, the rows at `coefficients`) for each segment."""
        self.linearizer.set_state(self._schedule.segments[0].initial_state.linearizer_state)
        replayed: list[tuple[Any, LinearizedRows]] = []
        for segment in self._schedule.segments:
            state, intercept = self.linearizer.get_state(), replayed[0][1].intercept if replayed else None
            replayed.append((state, self.linearizer.linearize_rows(_merge_batches(segment), coefficients, intercept)))
        return replayed

    def _linearize_segments(self, coefficients: Floats) -> LinearizedRows:
        return LinearizedRows.concatenate_all([linearized for _, linearized in self._replay_segments(coefficients)])

    @property
    def _row_count(self) -> int:
        return self._schedule.row_count

    @_row_count.setter
    def _row_count(self, row_count: int) -> None:
        self._schedule.row_count = row_count

    @property
    def _due_row_count(self) -> int:
        return self._schedule.due_row_count

    @_due_row_count.setter
    def _due_row_count(self, row_count: int) -> None:
        self._schedule.due_row_count = row_count

    @property
    def _stored_segments(self) -> list[Any]:
        """Each segment as [moments, linearizer state, rows]."""
        return [
            [
                astuple(segment.initial_state.moments),
                segment.initial_state.linearizer_state,
                astuple(_merge_batches(segment)),
            ]
            for segment in self._schedule.segments
        ]

    @_stored_segments.setter
    def _stored_segments(self, segments: list[Any]) -> None:
        self._schedule.segments = [
            Segment(_SegmentStart(Moments(*moments), state), [Rows(*rows)], len(rows[0]))
            for moments, state, rows in segments
        ]


def _merge_batches(segment: Segment[_SegmentStart, Rows]) -> Rows:
    """Return the rows of `segment`, and store them as its only batch, so that they are concatenated once."""
    if len(segment.batches) > 1:
        segment.batches = [Rows.concatenate_all(segment.batches)]
    return segment.batches[0]
