"""The time grid: assignment of timestamps to steps, means per step, and forward filling."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cofit.agent.sources.formats.decoder import find_model_column
from cofit.common.config.source import EVERY_COLUMN, SourceConfig
from cofit.common.config.values import MONTH_SECONDS
from cofit.common.errors import InputError
from cofit.common.readings import Floats, Readings
from cofit.common.source import BATCH_STEPS
from cofit.common.storage.checkpoint import Checkpointable

MAX_STEP = (1 << 53) - 1


@dataclass(frozen=True, slots=True)
class Grid:
    """Equally spaced steps. The order of the fields is part of the stored source position."""

    start: float
    """The time of step 0."""
    interval: float
    edge: float
    """The earliest timestamp of step 0: `start`, or half a step earlier if timestamps are rounded."""

    def compute_steps(self, timestamps: Any) -> Floats:
        """Return the step of each of `timestamps`, with a tolerance for floating-point rounding."""
        rounding = 2 * np.spacing(np.abs(timestamps) + abs(self.edge))
        return np.asarray(np.floor((timestamps - self.edge + rounding) / self.interval + 1e-9))


def choose_grid(timestamps: Floats, deltas: Floats, step: float | None) -> Grid:
    """Return the grid for the first sorted distinct `timestamps`, given a sample of `deltas` between neighbors.

    Timestamps at a regular interval are rounded to the nearest step, which absorbs jitter. If `step` differs from that
    interval, the boundaries are multiples of `step`, so that all sources share them.
    """
    first_timestamp = float(timestamps[0])
    detected_interval = estimate_interval(timestamps, deltas) if len(deltas) else None
    if step is None:
        center = _estimate_grid_origin(timestamps, detected_interval or 1.0)
        return Grid(center, detected_interval or 1.0, center - (detected_interval or 1.0) / 2)
    if (
        detected_interval
        and abs(detected_interval - step) < 0.02 * step
        and abs(_compute_phases(timestamps, step).mean()) > 0.7
    ):
        center = _estimate_grid_origin(timestamps, step)
        return Grid(float(Grid(0, step, 0).compute_steps(center)) * step, step, center - step / 2)
    start = float(Grid(0, step, 0).compute_steps(first_timestamp)) * step
    return Grid(start, step, start)


def find_isolated_timestamps(timestamps: Floats, typical_delta: float) -> int:
    """Return how many leading `timestamps` are years away from the rest, as from a clock that was not yet set."""
    gap_indices = np.flatnonzero(np.abs(np.diff(timestamps)) > max(12 * MONTH_SECONDS, 10_000 * typical_delta))
    return int(gap_indices[-1]) + 1 if len(gap_indices) else 0


def estimate_interval(timestamps: Floats, deltas: Floats) -> float:
    """Return the most frequent interval among `deltas`, allowing for jitter and for calendar months."""
    rounding_error = 2 * float(np.spacing(np.abs(np.median(timestamps))))
    deltas = np.sort(deltas)
    equal_counts = np.searchsorted(deltas, deltas * (1 + 1e-9) + rounding_error, side="right") - np.arange(len(deltas))
    mode, mode_fraction = float(deltas[equal_counts.argmax()]), equal_counts.max() / len(deltas)
    months = round(mode / MONTH_SECONDS)
    if months and abs(mode - months * MONTH_SECONDS) < 0.1 * MONTH_SECONDS and mode_fraction < 1:
        drift = (timestamps - timestamps[0]) / MONTH_SECONDS
        if np.mean(np.abs(drift - np.round(drift)) < 0.12) > 0.9:
            return months * MONTH_SECONDS
    if mode_fraction >= 0.3 and equal_counts.max() > 1 and mode == round(mode):
        return mode
    # With jitter, or timestamps rounded more coarsely than the interval, use the mean of the densest cluster.
    cluster_sizes = np.searchsorted(deltas, deltas * 1.5, side="right") - np.arange(len(deltas))
    center = float(np.median(deltas[cluster_sizes.argmax() :][: cluster_sizes.max()]))
    for _ in range(2):
        cluster = deltas[
            np.abs(deltas - center) <= (1e-9 * center + rounding_error if mode_fraction > 0.9 else center / 2)
        ]
        center = float(cluster.mean())
    return _round_interval(
        center, 3 * float(cluster.std()) / math.sqrt(len(cluster)) + rounding_error / len(cluster) + 1e-12 * center
    )


def _round_interval(value: float, tolerance: float) -> float:
    """Return the roundest interval within `tolerance` of `value`, so that equally configured sites agree on it."""
    tolerance = min(tolerance, 0.2 * value)
    for digits in range(1, 13):
        candidates = [float(f"{value / unit:.{digits}g}") * unit for unit in (86400, 3600, 60, 1) if value > 0.8 * unit]
        candidates = candidates[:1] or [float(f"{value:.{digits}g}"), 1 / float(f"{1 / value:.{digits}g}")]
        for candidate in candidates:
            if abs(candidate - value) <= tolerance:
                return float(round(candidate)) if abs(candidate - round(candidate)) < 1e-9 * value else candidate
    return value


def _compute_phases(timestamps: Floats, interval: float) -> Any:
    """Return the phase of each of `timestamps` within `interval`, as a complex number of modulus 1."""
    return np.exp(2j * np.pi * (timestamps - timestamps[len(timestamps) // 2]) / interval)


def _estimate_grid_origin(timestamps: Floats, interval: float) -> float:
    """Return the time of the first timestamp's step, aligned with the median phase of all `timestamps`."""
    if interval % MONTH_SECONDS == 0:
        return float(timestamps[0])
    phase_origin = (
        timestamps[len(timestamps) // 2]
        + np.angle(_compute_phases(timestamps, interval).mean()) / (2 * np.pi) * interval
    )
    errors = (timestamps - phase_origin + interval / 2) % interval - interval / 2
    typical = float(timestamps[np.argsort(errors, kind="stable")[len(errors) // 2]])
    jitter = min(float(np.median(np.abs(errors - np.median(errors)))), interval / 8)
    if abs(typical - (round_time := round(typical / interval) * interval)) <= 2 * jitter:
        typical = round_time
    return typical + math.floor((float(timestamps[0]) - typical) / interval + 0.5) * interval


def convert_to_totals(steps: Floats, values: Floats) -> Floats:
    """Return totals: one row [step, *sums, *counts] per row of `values`. A missing value has count 0."""
    is_present = ~np.isnan(values)
    return np.column_stack([steps, np.where(is_present, values, 0), is_present])


def sum_by_step(totals: Floats) -> Floats:
    """Return `totals` summed to one row per step, in ascending order."""
    if (totals[1:, 0] > totals[:-1, 0]).all():
        return totals
    totals = totals[np.argsort(totals[:, 0], kind="stable")]
    starts = np.flatnonzero(np.diff(totals[:, 0], prepend=-np.inf))
    return np.column_stack([totals[starts, 0], np.add.reduceat(totals[:, 1:], starts)])


def compute_means(totals: Floats) -> Readings:
    """Return the mean of each column per step of `totals`, or NaN where it has no value or the sum overflows."""
    sums, counts = np.hsplit(totals[:, 1:], 2)
    values = np.divide(sums, counts, out=np.full(sums.shape, np.nan), where=(counts > 0) & np.isfinite(sums))
    return Readings(totals[:, 0].astype(np.int64), values)


def get_hold_durations(config: SourceConfig, columns: list[str], label: str, has_timestamps: bool) -> Floats:
    """Return the `hold` duration in seconds for each of `columns`. Raises InputError if set without timestamps."""
    if config.hold and not has_timestamps:
        raise InputError(f"{label}: `hold` is a duration, and these rows have no timestamps; set `time`")
    seconds = np.full(len(columns), config.hold.get(EVERY_COLUMN, 0.0))
    for key, duration in config.hold.items():
        if (index := find_model_column(key, config, columns)) is not None:
            seconds[index] = duration
    return seconds


class ForwardFiller(Checkpointable):
    """Emits steps in order, replacing a missing value with the column's last one for up to `seconds`."""

    checkpoint_layout = ("next_step", "_value_steps", "_values")

    def __init__(self, seconds: Floats, interval: float) -> None:
        self._max_fill_steps = np.floor(np.minimum(seconds / interval + 1e-9, MAX_STEP))
        self.next_step = 0
        self._values = np.full(len(seconds), np.nan)  # the last value of each column
        self._value_steps = np.full(len(seconds), -np.inf)  # the step of each of those values

    def fill_missing(self, readings: Readings, stop: int) -> Readings:
        """Return the filled readings from `next_step` up to `stop` (exclusive), and advance `next_step`.

        All `readings` must be in that range. At most BATCH_STEPS are returned: while `next_step` is below `stop`, call
        again with the remaining readings.
        """
        if len(readings) > BATCH_STEPS:
            readings, stop = readings[:BATCH_STEPS], int(readings.steps[BATCH_STEPS])
        if not self._max_fill_steps.any():
            self.next_step = stop
            return readings
        values = np.vstack([self._values, readings.values])
        value_steps = np.vstack([self._value_steps, np.broadcast_to(readings.steps[:, None], readings.values.shape)])
        last_valid = np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))[:, None]))
        values, value_steps = np.take_along_axis(values, last_valid, 0), np.take_along_axis(value_steps, last_valid, 0)
        starts = np.concatenate([[self.next_step], readings.steps])
        available_counts = np.diff(starts, append=stop)
        counts = np.clip((value_steps + self._max_fill_steps).max(axis=1) + 1 - starts, 1, BATCH_STEPS + 1).astype(
            np.int64
        )
        counts[0] *= (value_steps[0] + self._max_fill_steps).max() >= self.next_step
        ends = np.cumsum(np.minimum(counts, available_counts))
        row_indices = np.arange(min(ends[-1], BATCH_STEPS))
        origins = np.searchsorted(ends, row_indices, side="right")
        steps = starts[origins] + row_indices - np.concatenate([[0], ends])[origins]
        is_truncated = ends[-1] > BATCH_STEPS
        last = origins[-1] if is_truncated else -1
        self.next_step, self._value_steps, self._values = (
            int(steps[-1]) + 1 if is_truncated else stop,
            value_steps[last],
            values[last],
        )
        return Readings(
            steps, np.where(steps[:, None] - value_steps[origins] <= self._max_fill_steps, values[origins], np.nan)
        )
