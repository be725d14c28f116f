"""Readings laid out with one row per step, and the derived arrays that do not depend on the coefficients."""

from functools import cached_property

import numpy as np

from cofit.common.estimation.rows import forward_fill
from cofit.common.readings import Floats, Readings, Steps

_MAX_GAP_BEYOND_LAGS = 256  # longer gaps are shortened to this, so that a wrong timestamp can't exhaust memory


class ReadingGrid:
    """Non-empty `readings` on consecutive rows, with NaN in the rows of skipped steps."""

    def __init__(
        self, readings: Readings, output_count: int, max_lag: int, future_count: int, previous: Floats | None = None
    ) -> None:
        """Append `future_count` empty rows. `previous` is one row: each column's last value before `readings`."""
        strides = np.diff(readings.steps, prepend=readings.steps[0])
        self.reading_rows: Steps = np.minimum(strides, max_lag + future_count + _MAX_GAP_BEYOND_LAGS).cumsum()
        """The row of each reading."""
        self.values = np.full((self.reading_rows[-1] + 1 + future_count, readings.values.shape[1]), np.nan)
        self.values[self.reading_rows] = readings.values
        self.outputs = self.values[:, :output_count]
        self._previous = np.full_like(self.values[:1], np.nan) if previous is None else previous

    @property
    def is_truncated(self) -> bool:
        """Whether the stream has readings before the first row."""
        return not np.isnan(self._previous).all()

    @cached_property
    def held(self) -> Floats:
        """The forward-filled values. NaN before a column's first value."""
        return forward_fill(np.concatenate([self._previous, self.values]))[1:]

    @cached_property
    def filled(self) -> Floats:
        """`held` without NaN: a column's first value is extended backwards, and an empty column is 0."""
        return np.nan_to_num(forward_fill(self.held[::-1])[::-1])

    @cached_property
    def complete_counts(self) -> Steps:
        """For each row and the one after the last, the number of consecutive preceding rows with all outputs."""
        rows = np.arange(len(self.values) + 1)
        is_after_missing = np.append(True, np.isnan(self.outputs).any(axis=1))
        counts: Steps = rows - np.maximum.accumulate(rows * is_after_missing)
        return counts
