"""Prediction intervals from the errors of an agent's earlier forecasts: adaptive conformal prediction."""

import math
from statistics import NormalDist
from typing import ClassVar

import numpy as np

from cofit.common.forecasting.forecaster import RollingForecasts
from cofit.common.protocol.monitoring import Score
from cofit.common.readings import Floats, Readings
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_WINDOW_SIZE = 500
_BLOCK_SIZE = 8  # the number of errors between updates of the half-width
_LEARNING_RATE = 0.1  # at a lead of one step, each excess miss lowers the log tail probability by this


class ConformalIntervals(Checkpointable):
    """The intervals of one output: the half-width is a quantile of the recent absolute errors.

    The quantile rises after a miss and falls after a hit, so the coverage converges to `level` even if the errors are
    not stationary. Each error is divided by its forecast's gap scale, and each half-width is multiplied by it. The
    results do not depend on how the stream is split into batches.
    """

    checkpoint_layout: ClassVar[CheckpointLayout] = {
        "pending": "_pending",
        "scales": "_pending_scales",
        "sizes": "_recent_errors",
        "width": "_half_width",
        "excess": "_excess_misses",
        "count": "_error_count",
        "hits": "_hit_count",
        "squares": "_error_squares",
        "compared": "_baseline_count",
        "baseline_squares": "_baseline_squares",
    }

    def __init__(self, output_index: int, lead: int, level: float) -> None:
        """`lead` is the number of steps from a forecast's origin to its target."""
        self._output_index, self._lead, self._level = output_index, lead, level
        # The target step, mean, baseline and unscaled half-width of each forecast whose target has not been read.
        self._pending: Floats = np.empty((0, 4))
        self._pending_scales: Floats = np.empty(0)
        self._recent_errors: Floats = np.empty(0)
        self._half_width = math.nan  # NaN until there are enough errors
        self._excess_misses = 0.0  # the miss count minus the count that `level` allows
        self._error_count = self._hit_count = self._baseline_count = 0
        self._error_squares = self._baseline_squares = 0.0

    def compute_half_widths(self, forecasts: RollingForecasts, readings: Readings) -> Floats:
        """Score the forecasts that target `readings`, and return the half-widths of `forecasts`, made at `readings`.

        A normal interval from `forecasts.noise` is used until there are enough errors, and is the minimum for an
        extrapolated forecast.
        """
        output, steps, pending_count = self._output_index, readings.steps, len(self._pending)
        normal_widths = NormalDist().inv_cdf((1 + self._level) / 2) * forecasts.noise[:, output]
        new = [forecasts.steps, forecasts.mean[:, output], forecasts.baseline[:, output], normal_widths]
        table = np.concatenate([self._pending, np.column_stack(new)])
        default_scales = np.ones(pending_count - len(self._pending_scales))  # older checkpoints have no scales
        scales = np.concatenate([default_scales, self._pending_scales, forecasts.gap_scale[:, output]])
        min_widths = np.concatenate([np.zeros(pending_count), normal_widths * forecasts.is_extrapolated])
        targets, means, baselines, widths = table.T
        indices = np.minimum(steps.searchsorted(targets), len(steps) - 1)
        actual = np.where(steps[indices] == targets, readings.values[indices, output], np.nan)
        errors = actual - means
        scored, scaled_errors = np.flatnonzero(~np.isnan(errors)), np.abs(errors) / scales
        # The first forecast that may use each error: one whose origin is at or after its target, but never itself.
        first_users = np.maximum(targets.searchsorted(targets[scored] + max(self._lead, 1)), pending_count)
        scored_count, assigned_count = 0, pending_count
        while scored_count < len(scored):
            block_stop = min(scored_count + _BLOCK_SIZE - self._error_count % _BLOCK_SIZE, len(scored))
            block, assigned = scored[scored_count:block_stop], slice(assigned_count, int(first_users[block_stop - 1]))
            if not math.isnan(self._half_width):
                widths[assigned] = np.maximum(self._half_width, min_widths[assigned])
            self._add_errors(scaled_errors[block], widths[block])
            scored_count, assigned_count = block_stop, assigned.stop
        if not math.isnan(self._half_width):
            widths[assigned_count:] = np.maximum(self._half_width, min_widths[assigned_count:])
        baseline_errors = (actual - baselines)[scored]
        self._error_squares += float(errors[scored] @ errors[scored])
        self._baseline_squares += float(np.nansum(baseline_errors**2))
        self._baseline_count += int(np.count_nonzero(~np.isnan(baseline_errors)))
        is_pending = targets > steps[-1]
        self._pending, self._pending_scales = table[is_pending], scales[is_pending]
        half_widths: Floats = (widths * scales)[pending_count:]
        return half_widths

    def get_score(self) -> Score | None:
        """Return the RMSE and coverage so far, or None if no forecast has been scored or the sums have overflowed."""
        if not self._error_count or not math.isfinite(self._error_squares + self._baseline_squares):
            return None
        return Score(
            forecasts=self._error_count,
            rmse=math.sqrt(self._error_squares / self._error_count),
            baseline_rmse=math.sqrt(self._baseline_squares / self._baseline_count) if self._baseline_count else None,
            coverage=self._hit_count / self._error_count,
        )

    def _add_errors(self, absolute_errors: Floats, half_widths: Floats) -> None:
        """Count the hits among `absolute_errors`, and update the half-width if they complete a block."""
        hit_count, miss_rate = int(np.count_nonzero(absolute_errors <= half_widths)), 1 - self._level
        self._error_count += len(absolute_errors)
        self._hit_count += hit_count
        self._excess_misses += len(absolute_errors) * self._level - hit_count
        window_size = max(_WINDOW_SIZE, math.ceil(4 / miss_rate))
        self._recent_errors = errors = np.concatenate([self._recent_errors, absolute_errors])[-window_size:]
        if self._error_count % _BLOCK_SIZE or self._error_count < 2 / miss_rate + self._lead:
            return
        # With a longer lead, misses are serially correlated and their feedback is delayed, so the rate is lower.
        rate = _LEARNING_RATE / math.sqrt(max(self._lead, 1))
        self._excess_misses = min(max(self._excess_misses, -2 / rate), 4 / rate)
        tail_probability = min(miss_rate * math.exp(-rate * self._excess_misses), 0.9)
        rank = min(math.ceil((1 - tail_probability) * (len(errors) + 1)), len(errors)) - 1
        self._half_width = float(np.partition(errors, rank)[rank])
