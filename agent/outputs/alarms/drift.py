"""Detects slow drift of an output relative to what its inputs and lags predict.

A lagged model and its intercept track a drifting sensor, so individual errors hardly change. The detector therefore
compares the mean error of recent blocks of rows with that of much older blocks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from cofit.agent.outputs.alarms.base import AlarmChange, Detector
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable

_MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 16, 256  # In rows. A block also spans at least two horizons.
_MAX_BLOCKS = 96
_RECENT_BLOCKS, _MIN_REFERENCE_BLOCKS = 8, 32
# Errors are computed with an old estimate, because a recent one may have absorbed the drift.
_MIN_ESTIMATE_AGE_BLOCKS, _ESTIMATE_AGE_ROWS = 16, 512


@dataclass
class BlockMeans(Checkpointable):
    """The mean regression row of each block, from which any later estimate can compute the block's mean error."""

    checkpoint_layout: ClassVar = {
        "length": "block_length",
        "steps": "steps",
        "means": "means",
        "total": "open_sum",
        "count": "open_row_count",
        "estimates": "estimates",
    }

    block_length: int = _MIN_BLOCK_LENGTH
    steps: Steps = field(default_factory=lambda: np.empty(0, np.int64))
    """The last step of each block."""
    means: Floats = field(default_factory=lambda: np.empty((0, 0)))
    open_sum: Floats = field(default_factory=lambda: np.empty(0))
    open_row_count: int = 0
    """The number of rows in `open_sum`, which belong to the incomplete block."""
    estimates: list[Floats] = field(default_factory=list)
    """The coefficients at the end of each of the latest blocks."""

    def add_rows(self, steps: Steps, z: Floats, horizon: int) -> Iterator[None]:
        """Accumulate the rows `z` at `steps`, and yield after each completed block."""
        self.block_length = max(self.block_length, 2 * horizon)
        if (added_columns := z.shape[1] - len(self.open_sum)) > 0:
            self.means = np.pad(self.means, [(0, 0), (0, added_columns)], constant_values=np.nan)
            self.open_sum, self.open_row_count = np.zeros(z.shape[1]), 0
        elif added_columns:  # A restart restored a checkpoint from before the model grew.
            z = np.pad(z, [(0, 0), (0, -added_columns)], constant_values=np.nan)
        while len(z) >= (remaining_rows := self.block_length - self.open_row_count):
            self._close_block(
                int(steps[remaining_rows - 1]), (self.open_sum + z[:remaining_rows].sum(axis=0)) / self.block_length
            )
            yield
            steps, z = steps[remaining_rows:], z[remaining_rows:]
        self.open_sum, self.open_row_count = self.open_sum + z.sum(axis=0), self.open_row_count + len(z)

    def store_estimate(self, coefficients: Floats) -> None:
        """Append `coefficients` to `estimates`, and drop estimates that are older than the reference age."""
        age = max(_MIN_ESTIMATE_AGE_BLOCKS, min(_ESTIMATE_AGE_ROWS // self.block_length, len(self.steps) // 3))
        self.estimates = [*self.estimates[-age:], coefficients]

    def compute_mean_errors(self, coefficients: Floats) -> Floats:
        """Return the mean error under `coefficients` for each block and output, up to an additive constant."""
        term_count, output_count = coefficients.shape
        means = self.means[:, : output_count + term_count]
        # A term that was added after a block is imputed there with its mean.
        centred = np.nan_to_num(means - np.nanmean(means, axis=0))
        errors: Floats = centred[:, :output_count] - centred[:, output_count:] @ coefficients
        return errors

    def _close_block(self, step: int, mean: Floats) -> None:
        """Append a block that ends at `step`. At _MAX_BLOCKS, merge pairs of blocks or drop the oldest."""
        if len(self.steps) == _MAX_BLOCKS and self.block_length >= _MAX_BLOCK_LENGTH:
            self.steps, self.means = self.steps[1:], self.means[1:]
        self.steps, self.means = np.append(self.steps, step), np.vstack([self.means, mean])
        self.open_sum, self.open_row_count = np.zeros(len(mean)), 0
        if len(self.steps) == _MAX_BLOCKS and self.block_length < _MAX_BLOCK_LENGTH:
            self.block_length, self.steps = 2 * self.block_length, self.steps[1::2].copy()
            self.means = (self.means[::2] + self.means[1::2]) / 2


@dataclass
class DriftDetector(Detector):
    """Tests one output's recent block errors for a shift of the mean."""

    checkpoint_layout: ClassVar = {"standing": "is_active", "trusted": "reference_end_step"}

    reference_end_step: int = 0
    """While the alarm is active, the reference is fixed to the blocks up to this step."""

    def detect_changes(
        self,
        steps: Steps,
        errors: Floats,
        rounding_error: float,
        threshold: float,
        is_shift_common: Callable[[int, float], bool],
    ) -> list[AlarmChange]:
        """Compare the last block `errors` with the oldest two thirds, and return any alarm change.

        `steps` are the blocks' last steps. `threshold` is in standard errors, which are at least `rounding_error`.
        No alarm is raised if `is_shift_common` holds for the last step of the reference and the shift.
        """
        reference_count = (
            int(steps.searchsorted(self.reference_end_step, "right"))
            if self.is_active
            else max(_MIN_REFERENCE_BLOCKS, len(steps) * 2 // 3)
        )
        if len(steps) < reference_count + _RECENT_BLOCKS:
            return []
        if reference_count < _RECENT_BLOCKS * 2:  # The alarm outlasted its reference blocks: accept the new level.
            return self.set_active(False, steps[-1])
        reference, recent = (
            errors[:reference_count] - errors[:reference_count].mean(),
            errors[-_RECENT_BLOCKS:] - errors[:reference_count].mean(),
        )
        moving_means = np.convolve(reference, np.full(_RECENT_BLOCKS, 1 / _RECENT_BLOCKS), "valid")
        # The variance of the moving means is the larger one if the model omits a slow component.
        variance = max(
            reference @ reference / (reference_count - 1) / _RECENT_BLOCKS,
            moving_means @ moving_means / (len(moving_means) - _RECENT_BLOCKS + 1),
        )
        standard_error = max(float(np.sqrt(variance * (1 + _RECENT_BLOCKS / reference_count))), rounding_error)
        shift = float(recent.mean())
        if self.is_active:
            return self.set_active(abs(shift) > threshold * standard_error / 3, steps[-1])
        self.reference_end_step = int(steps[reference_count - 1])
        # Every recent block must share the shift; a single extreme block is not a drift.
        is_sustained = abs(shift) > threshold * standard_error and (recent / shift).min() > 0.25
        return self.set_active(
            bool(is_sustained) and not is_shift_common(self.reference_end_step, shift), steps[-1], shift
        )
