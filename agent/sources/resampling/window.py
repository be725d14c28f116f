"""Buffering of a live source's readings until their step is closed."""

from collections import Counter
from dataclasses import astuple
from typing import Any, ClassVar

import numpy as np

from cofit.agent.sources.resampling.grid import (
    MAX_STEP,
    ForwardFiller,
    Grid,
    choose_grid,
    compute_means,
    convert_to_totals,
    find_isolated_timestamps,
    sum_by_step,
)
from cofit.agent.sources.resampling.spool import deduplicate_rows
from cofit.common.config.source import SourceConfig
from cofit.common.readings import Floats, Readings
from cofit.common.storage.checkpoint import Checkpointable

_MAX_CLOCK_LEAD = 86400.0
"""Seconds. A timestamp further ahead of the system clock is invalid in every time zone."""
_MAX_JUMP_STEPS = 5
"""A timestamp further past the newest is accepted only if it is the current time or others confirm it."""
_MIN_CONFIRMING_TIMESTAMPS = 3
_CLOCK_TOLERANCE = 60.0  # seconds
_MIN_INTERVAL_TIMESTAMPS = 8
"""The number of distinct timestamps required to estimate the interval."""
_MAX_RECENT_ROWS = 128
"""Rows buffered individually, so that a duplicate can replace them. Older rows of open steps are summed."""


class StepWindow(Checkpointable):
    """Aggregates rows [timestamp, *values] into steps. It performs no I/O: the caller passes the current time."""

    checkpoint_layout: ClassVar = {
        "grid": "_grid_state",  # restored first, because it creates the filler
        "holder": "_filler",
        "stop": "_open_step",
        "newest": "_max_timestamps",
        "recent": "_recent_rows",
        "doubted": "_unconfirmed_rows",
        "totals": "_totals",
    }

    def __init__(
        self, config: SourceConfig, hold_durations: Floats, now: float, state: dict[str, Any] | None = None
    ) -> None:
        self._config = config
        self._hold_durations = hold_durations
        self._last_arrival = now
        column_count = len(hold_durations)
        self.grid: Grid | None = None
        self._filler: ForwardFiller | None = None
        self._open_step = 0  # the first open step
        self._max_timestamps: Floats = np.full(1 + column_count, -np.inf)  # overall, then per column
        self._recent_rows: Floats = np.empty((0, 1 + column_count))
        self._unconfirmed_rows: Floats = np.empty((0, 1 + column_count))
        self._totals: Floats = np.empty((0, 1 + 2 * column_count))
        self.set_state(state or {})

    @property
    def _grid_state(self) -> list[float] | None:
        return list(astuple(self.grid)) if self.grid else None

    @_grid_state.setter
    def _grid_state(self, state: list[float] | None) -> None:
        self.grid = Grid(*state) if state else None
        self._filler = ForwardFiller(self._hold_durations, self.grid.interval) if self.grid else None

    @property
    def has_more(self) -> bool:
        """Whether `close_steps` has more closed steps to return."""
        return self._filler is not None and self._filler.next_step < self._open_step

    @property
    def earliest_arrival(self) -> float:
        """The start time of the first open step."""
        return self.grid.edge + self._open_step * self.grid.interval if self.grid else -np.inf

    def add_rows(self, rows: Floats, now: float, dropped: Counter[str], ended: bool = False) -> None:
        """Buffer `rows` received at time `now`, and count the rejected ones in `dropped`.

        The grid is chosen once there are enough timestamps, or when the source has `ended`.
        """
        if len(rows):
            self._last_arrival = now
        if self._config.time:
            is_plausible = rows[:, 0] <= max(now, self._max_timestamps[0]) + max(
                _MAX_CLOCK_LEAD, 2 * self._get_interval()
            )
            dropped["future stamp"] += int((~is_plausible).sum())
            rows = rows[is_plausible]
        if self.grid is None:
            rows = self._recent_rows = np.vstack([self._recent_rows, rows])
            timestamps = np.unique(rows[:, 0])
            if len(timestamps) < (1 if ended else self._count_required_timestamps(timestamps, now)):
                self._buffer_rows(rows[:0], dropped)
                return
            if len(timestamps) > 1:
                typical_delta = self._config.step or np.diff(timestamps).min()
                isolated_count = find_isolated_timestamps(timestamps[: len(timestamps) // 2 + 1], typical_delta)
                timestamps = timestamps[isolated_count:]
                dropped["stray stamp"] += int((rows[:, 0] < timestamps[0]).sum())
                rows = rows[rows[:, 0] >= timestamps[0]]
            self.grid = choose_grid(
                timestamps, np.diff(timestamps)[: 0 if self._config.step else None], self._config.step
            )
            self._filler, self._recent_rows = ForwardFiller(self._hold_durations, self.grid.interval), rows[:0]
        if self._config.time:
            rows = self._filter_future_timestamps(rows, now, dropped, ended)
        steps = self.grid.compute_steps(rows[:, 0])
        dropped["late"] += int((steps < self._open_step).sum())
        dropped["future stamp"] += int((steps >= MAX_STEP).sum())
        self._buffer_rows(rows[(steps >= self._open_step) & (steps < MAX_STEP)], dropped)

    def close_steps(self, now: float, ended: bool = False) -> Readings:
        """Close the steps that are complete at time `now`, or all if `ended`, and return their next readings."""
        if self.grid is None or self._filler is None:
            return Readings.create_empty(len(self._hold_durations))
        self._open_step = max(self._open_step, self._find_first_open_step(self.grid, now, ended))
        steps = self.grid.compute_steps(self._recent_rows[:, 0])
        is_recent = (steps >= self._open_step) & (np.arange(len(steps)) >= len(steps) - _MAX_RECENT_ROWS)
        self._totals = sum_by_step(
            np.vstack([self._totals, convert_to_totals(steps[~is_recent], self._recent_rows[~is_recent, 1:])])
        )
        self._recent_rows = self._recent_rows[is_recent]
        readings = self._filler.fill_missing(
            compute_means(self._totals[self._totals[:, 0] < self._open_step]), self._open_step
        )
        self._totals = self._totals[self._totals[:, 0] >= self._filler.next_step]
        return readings

    def _count_required_timestamps(self, timestamps: Floats, now: float) -> int:
        """Return how many timestamps are required to choose the grid.

        Step 0 is permanent, so a single timestamp suffices only if it is the current time.
        """
        if not self._config.step:
            return _MIN_INTERVAL_TIMESTAMPS
        is_current = not self._config.time or (np.abs(timestamps - now) <= _CLOCK_TOLERANCE).all()
        return 1 if is_current else _MIN_CONFIRMING_TIMESTAMPS

    def _get_interval(self) -> float:
        return self.grid.interval if self.grid else self._config.step or 0.0

    def _buffer_rows(self, rows: Floats, dropped: Counter[str]) -> None:
        """Append `rows` to the recent rows, and count the values that they replace in `dropped`."""
        if len(rows):
            column_maxima = np.where(np.isnan(rows), -np.inf, rows[:, :1]).max(axis=0)
            self._max_timestamps = np.maximum(self._max_timestamps, column_maxima)
        self._recent_rows = np.vstack([self._recent_rows, rows])
        if self._config.time:
            previous_count = np.count_nonzero(~np.isnan(self._recent_rows[:, 1:]))
            self._recent_rows = deduplicate_rows(self._recent_rows)
            dropped["duplicate stamp"] += int(previous_count - np.count_nonzero(~np.isnan(self._recent_rows[:, 1:])))

    def _find_first_open_step(self, grid: Grid, now: float, ended: bool) -> int:
        """Return the first step that can still receive readings at time `now`."""
        if self._max_timestamps[0] == -np.inf:
            return 0
        late, newest_steps = (
            self._config.late,
            grid.compute_steps(np.maximum(self._max_timestamps, grid.edge - grid.interval)),
        )
        if ended:
            return int(newest_steps[0]) + 1
        if not self._config.time:
            return int(grid.compute_steps(now))
        # A forward-filled column, such as a set point, may have no value for many steps, so it is not awaited.
        required_steps = (
            newest_steps[1:][self._hold_durations < grid.interval]
            if (self._hold_durations < grid.interval).any()
            else newest_steps[:1]
        )
        if now - self._last_arrival > grid.interval + (late or 0) and required_steps.min() == newest_steps[0]:
            return int(newest_steps[0]) + 1
        if late is not None:
            return int(grid.compute_steps(self._max_timestamps[0] - late))
        # Without `step`, a step has one value per column and closes as soon as all have arrived.
        return int(max(newest_steps[1:].min() + (not self._config.step), newest_steps[0] - 1))

    def _filter_future_timestamps(self, rows: Floats, now: float, dropped: Counter[str], ended: bool) -> Floats:
        """Return `rows` without unconfirmed forward jumps, which would make all subsequent rows late.

        Those rows are buffered until later timestamps confirm or refute them.
        """
        max_jump = _MAX_JUMP_STEPS * self._get_interval()
        max_timestamp = float(
            self._max_timestamps[0] if self._max_timestamps[0] > -np.inf or not len(rows) else np.median(rows[:9, 0])
        )
        running_max = np.maximum.accumulate(np.concatenate([[max_timestamp], rows[:, 0]]))[:-1]
        if not len(self._unconfirmed_rows) and (rows[:, 0] - running_max <= max_jump).all():
            return rows
        accepted, unconfirmed = [], list(self._unconfirmed_rows)
        for row in rows:
            if row[0] - max_timestamp > max_jump and abs(row[0] - now) > min(max_jump, _CLOCK_TOLERANCE):
                unconfirmed.append(row)
                timestamps = sorted({other[0] for other in unconfirmed})
                if len(timestamps) < _MIN_CONFIRMING_TIMESTAMPS:
                    unconfirmed = (
                        unconfirmed
                        if len(unconfirmed) < _MAX_RECENT_ROWS
                        else list(deduplicate_rows(np.array(unconfirmed)))
                    )
                    continue
                max_timestamp, is_refuted = timestamps[0], False
            else:
                accepted.append(row)
                is_refuted = max_timestamp < row[0] <= max_timestamp + max_jump
                max_timestamp = max(max_timestamp, row[0])
            for other in sorted(unconfirmed, key=lambda other: other[0]):
                if other[0] - max_timestamp <= max_jump:
                    accepted.append(other)
                    max_timestamp = max(max_timestamp, other[0])
            unconfirmed = [other for other in unconfirmed if other[0] > max_timestamp]
            if is_refuted:
                dropped["future stamp"] += len(unconfirmed)
                unconfirmed = []
        if ended:
            accepted, unconfirmed = accepted + unconfirmed, []
        self._unconfirmed_rows = np.array(unconfirmed).reshape(-1, rows.shape[1])
        return np.array(accepted).reshape(-1, rows.shape[1])
