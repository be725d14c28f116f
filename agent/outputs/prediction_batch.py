"""Consecutive processed readings and their predictions, as arrays for vectorized processing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cofit.agent.core.effects import LearnedRows
from cofit.common.readings import Floats, Readings, Steps


class PredictedRows(NamedTuple):
    """LearnedRows without the Estimate, whose matrices are too large to buffer."""

    steps: Steps
    z: Floats
    baseline: Floats
    predictions: Floats
    coefficients: Floats | None

    @classmethod
    def from_learned_rows(cls, learned: LearnedRows, first_step: int) -> PredictedRows:
        """Convert `learned`, omitting the rows before `first_step`, which a restart has learned a second time."""
        rows, estimate = learned.rows, learned.estimate
        arrays = (rows.steps, rows.z, rows.baseline, learned.predictions)
        if rows.steps[0] < first_step:
            arrays = tuple(array[rows.steps >= first_step] for array in arrays)  # type: ignore[assignment]
        return cls(*arrays, None if estimate is None else estimate.coefficients)


@dataclass(frozen=True, slots=True)
class PredictionBatch:
    """`readings`, the `slices` of rows built from them, and the concatenated arrays of those slices."""

    readings: Readings
    slices: Sequence[PredictedRows]
    steps: Steps
    """The step of each row. The following fields also have one entry per row."""
    actual: Floats
    predicted: Floats
    baseline: Floats
    term_counts: Steps
    """The number of terms used for the prediction; 0 if the prediction is the baseline."""

    @classmethod
    def from_slices(cls, readings: Readings, slices: Sequence[PredictedRows], output_count: int) -> PredictionBatch:
        """Concatenate `slices`, which may be empty."""
        empty = np.empty((0, output_count))
        term_counts = [0 if rows.coefficients is None else len(rows.coefficients) for rows in slices]
        return cls(
            readings,
            slices,
            np.concatenate([readings.steps[:0], *(rows.steps for rows in slices)]),
            np.concatenate([empty, *(rows.z[:, :output_count] for rows in slices)]),
            np.concatenate([empty, *(rows.predictions for rows in slices)]),
            np.concatenate([empty, *(rows.baseline for rows in slices)]),
            np.repeat(np.array(term_counts, np.int64), [len(rows.steps) for rows in slices]),
        )
