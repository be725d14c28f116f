"""Converts a stream of readings into regression rows z = [y; phi] of lagged values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from cofit.common.readings import Floats, Readings, Steps
from cofit.common.storage.checkpoint import Checkpointable


class Term(NamedTuple):
    """A regressor: one column of the readings, `lag` steps before the output."""

    name: str
    column: int
    lag: int


@dataclass(frozen=True, slots=True)
class Rows:
    """Regression rows `z`, one for each entry of `steps`."""

    steps: Steps
    z: Floats
    baseline: Floats
    """The naive forecast: the last reading of each output at the forecast origin, or NaN if there is none."""

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, selection: slice) -> Self:
        return type(self)(self.steps[selection], self.z[selection], self.baseline[selection])

    @classmethod
    def concatenate_all(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field) for part in parts]) for field in cls.__slots__))


class LagWindow(Checkpointable):
    """Builds rows of lagged readings. They are independent of batching and, unless `gaps` is "drop", of the term
    count.
    """

    checkpoint_layout = ("_raw", "_filled", "_last_step")

    def __init__(
        self,
        terms: list[Term],
        output_count: int,
        horizon: int,
        gaps: Literal["drop", "hold", "zero"],
        required_lags: Sequence[int | None],
        requires_origin_outputs: bool,
    ) -> None:
        """With `gaps` = "hold", column c needs a reading at least `required_lags[c]` steps before a row's output.

        If `requires_origin_outputs` is true, a row also needs measured outputs `horizon` steps earlier.
        """
        self._output_count, self._horizon, self._gaps, self._anchored = (
            output_count,
            horizon,
            gaps,
            requires_origin_outputs,
        )
        self._depth = max(horizon, *(term.lag for term in terms))
        column_count = len(required_lags)
        self._offsets = np.array([*range(output_count), *(term.column - term.lag * column_count for term in terms)])
        self._required_offsets = np.array(
            [column - lag * column_count for column, lag in enumerate(required_lags) if lag is not None]
        )
        self._raw = self._filled = np.full((self._depth, column_count), np.nan)
        self._last_step: int | None = None

    def build_rows(self, readings: Readings) -> Rows:
        """Return the rows whose outputs are in `readings`, which must not be empty, and advance the window."""
        steps, depth, output_count = readings.steps, self._depth, self._output_count
        # Gaps longer than the window are equivalent. Clipping them bounds the allocation for an outlying timestamp.
        strides = np.diff(steps, prepend=steps[0] - 1 if self._last_step is None else self._last_step)
        indices = np.minimum(strides, depth + 1).cumsum() + (depth - 1)
        raw = np.full((indices[-1] + 1, self._raw.shape[1]), np.nan)
        raw[:depth], raw[indices] = self._raw, readings.values
        filled = forward_fill(np.concatenate([self._filled, raw[depth:]]))
        self._raw, self._filled, self._last_step = raw[-depth:].copy(), filled[-depth:].copy(), int(steps[-1])

        flat_indices = (indices * raw.shape[1])[:, None]
        baseline = filled[indices - self._horizon, :output_count]
        usable = ~np.isnan(readings.values[:, :output_count]).any(axis=1)
        if self._gaps == "drop":
            z = raw.take(flat_indices + self._offsets)
            usable = ~np.isnan(z).any(axis=1)
        elif self._gaps == "zero":
            z = np.nan_to_num(raw).take(flat_indices + self._offsets)
        else:
            usable &= ~np.isnan(filled.take(flat_indices + self._required_offsets)).any(axis=1)
            if self._anchored:
                usable &= ~np.isnan(raw[indices - self._horizon, :output_count]).any(axis=1)
            # Backward fill: the first reading replaces the missing values before it.
            z = forward_fill(filled[::-1])[::-1].take(flat_indices + self._offsets)
        return Rows(steps, z, baseline) if usable.all() else Rows(steps[usable], z[usable], baseline[usable])


def forward_fill(values: Floats) -> Floats:
    """Return `values` with each NaN replaced by the last preceding number in its column, if there is one."""
    missing = np.isnan(values)
    if not missing.any():
        return values
    last_valid_indices = np.maximum.accumulate(np.where(missing, 0, np.arange(len(values))[:, None]))
    return np.take_along_axis(values, last_valid_indices, axis=0)
