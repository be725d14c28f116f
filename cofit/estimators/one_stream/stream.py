"""The moments of one stream, and the selection of the row or block algorithm for its predictions."""

import math
from typing import Any

import numpy as np
from scipy.linalg.blas import ddot

from cofit.common.estimation.anti_windup import AntiWindupRegularizer
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.readings import Floats
from cofit.estimators.one_stream.blocks import compute_block_predictions
from cofit.estimators.one_stream.initial_predictions import compute_initial_predictions
from cofit.estimators.one_stream.normal_equations import NormalEquations
from cofit.estimators.one_stream.rows import RowRecursion

MIN_BLOCK_ROWS = 64
"""Shorter inputs are faster row by row."""

_MAX_BUFFERED_ROWS = 1024
_MAX_BATCH_ELEMENTS = 1 << 17
_DECAY_PER_CHECK = 0.25
_MAX_SQUARE = 1e300  # Sums of larger squares would overflow.
_NEGLIGIBLE_WEIGHT = 2.0**-200  # A row with this weight is predicted but does not affect the fit.


class RecursiveFit:
    """The least-squares fit to one stream. Rows that contain NaN or would overflow are skipped."""

    def __init__(
        self, input_count: int, output_count: int, forgetting: float, intercept: bool, beta: float | None
    ) -> None:
        self.input_count, self.output_count = input_count, output_count
        self._forgetting, self._intercept, self._beta = forgetting, intercept, beta
        self._accumulator = MomentAccumulator(forgetting, "local" if intercept else "none")
        self._moments = self._accumulator.create_empty(output_count + input_count)
        self._anti_windup = AntiWindupRegularizer(np.zeros_like(self._moments.scatter)) if forgetting < 1 else None
        self._check_interval = max(1, int(math.log(_DECAY_PER_CHECK, forgetting))) if forgetting < 1 else 1 << 62
        """The number of rows between wind-up checks. It is fixed, so that the fit is independent of batching."""
        self._regularizer: Floats | None = None
        self._equations: NormalEquations | None = None
        self._recursion: RowRecursion | None = None
        self._buffered_count = 0
        """The number of rows that the row recursion has learned and that are not yet in the moments."""
        self._flush_index = 0
        self._x, self._y = np.empty((0, input_count)), np.empty((0, output_count))

    def __getstate__(self) -> dict[str, Any]:
        self._flush_buffer()
        return vars(self) | {"_anchor": None, "_recursion": None, "_x": self._x[:0], "_y": self._y[:0]}

    @property
    def row_count(self) -> int:
        return self._moments.step + self._buffered_count

    @property
    def equations(self) -> NormalEquations:
        """The normal equations of all rows so far."""
        self._flush_buffer()
        if self._equations is None:
            moments, scatter = self._moments, self._moments.scatter
            if self._regularizer is not None:
                scatter = scatter + self._forgetting ** (moments.step % self._check_interval) * self._regularizer
            if self._beta is not None:
                scatter = scatter + self._forgetting**moments.step / self._beta * np.eye(len(scatter))
            self._equations = NormalEquations(moments, scatter, self.output_count, self._intercept)
        return self._equations

    def predict(self, x: Floats) -> Floats:
        return (self._recursion or self._start_recursion()).predict(x)

    def update_row(self, x: Floats, y: float | Floats) -> float | Floats:
        """Learn one row and return its a priori prediction. With one output `y` may be a float, and then so is the
        result.
        """
        recursion = self._recursion or self._start_recursion()
        if not ddot(x, x) + (y * y if type(y) is float else ddot(y, y)) < _MAX_SQUARE:
            prediction = recursion.predict(x) if ddot(x, x) < _MAX_SQUARE else np.full(self.output_count, np.nan)
            return prediction.item() if isinstance(y, float) else prediction
        index = self._buffered_count
        self._x[index], self._y[index], self._buffered_count = x, y, index + 1
        prior_prediction = recursion.update(x, y)
        if index == self._flush_index or not recursion.is_exact:
            self._flush_buffer()
        return prior_prediction

    def update(self, x: Floats, y: Floats) -> Floats:
        """Learn the rows `x` and `y` and return their a priori predictions, computed in blocks where possible."""
        predictions, offset = np.empty(y.shape), 0
        while offset < len(x):
            single_row_count = len(x) - offset
            if single_row_count >= MIN_BLOCK_ROWS and self._check_interval >= MIN_BLOCK_ROWS // 2:
                update_batch = self._update_batch if self.row_count or self._beta else self._update_initial_batch
                batch_predictions, is_complete = update_batch(x[offset:], y[offset:])
                predictions[offset : offset + len(batch_predictions)] = batch_predictions
                offset += len(batch_predictions)
                single_row_count = 0 if is_complete else MIN_BLOCK_ROWS + self.input_count
            selection = slice(offset, offset + single_row_count)
            for row, output in zip(
                x[selection], y[selection, 0].tolist() if self.output_count == 1 else y[selection], strict=True
            ):
                predictions[offset] = self.update_row(row, output)
                offset += 1
        return predictions

    def learn_rows(self, x: Floats, y: Floats) -> None:
        """Learn the rows `x` and `y` without computing predictions."""
        self._flush_buffer()
        offset = 0
        while offset < len(x):
            selection = slice(offset, offset + self._get_batch_length())
            z = np.concatenate([y[selection], x[selection]], axis=1)
            self._add_rows(z[_compute_squared_norms(z) < _MAX_SQUARE])
            offset = selection.stop

    def _update_initial_batch(self, x: Floats, y: Floats) -> tuple[Floats, bool]:
        """Like `_update_batch`, for the first rows of a stream without a prior."""
        length = min(self.input_count + self._intercept, self._get_batch_length())
        z = np.concatenate([y[:length], x[:length]], axis=1)
        if not _compute_squared_norms(z).max() < _MAX_SQUARE:
            return y[:0], False
        predictions = compute_initial_predictions(x[:length], y[:length], self._intercept)
        self._add_rows(z[: len(predictions)])
        return predictions, len(predictions) == len(z)

    def _update_batch(self, x: Floats, y: Floats) -> tuple[Floats, bool]:
        """Learn leading rows of `x` and `y`. Returns (their predictions, whether the whole batch was learned)."""
        equations, length = self.equations, self._get_batch_length()
        x, y = x[:length], y[:length]
        z = np.concatenate([y, x], axis=1)
        if ddot(z.ravel(), z.ravel()) < _MAX_SQUARE:
            weights = self._forgetting ** -np.arange(1.0, len(z) + 1) if self._forgetting < 1 else None
            predictions = compute_block_predictions(equations, x, y, weights)
            self._add_rows(z[: len(predictions)])
        else:
            is_usable, has_valid_x = _compute_squared_norms(z) < _MAX_SQUARE, _compute_squared_norms(x) < _MAX_SQUARE
            weights = np.where(is_usable, self._forgetting ** -is_usable.cumsum(dtype=float), _NEGLIGIBLE_WEIGHT)
            x, y = (
                np.where(has_valid_x[:, None], x, equations.x_mean),
                np.where(is_usable[:, None], y, equations.y_mean),
            )
            predictions = compute_block_predictions(equations, x, y, weights)
            predicted_count = len(predictions)
            predictions[~has_valid_x[:predicted_count]] = np.nan
            self._add_rows(z[:predicted_count][is_usable[:predicted_count]])
        return predictions, len(predictions) == len(z)

    def _get_batch_length(self) -> int:
        """Return the maximum length of the next batch, which ends at the next wind-up check at the latest."""
        max_length = max(_MAX_BUFFERED_ROWS, _MAX_BATCH_ELEMENTS // self._moments.width)
        return min(max_length, self._check_interval - self._moments.step % self._check_interval)

    def _start_recursion(self) -> RowRecursion:
        if not len(self._x):
            self._x, self._y = (
                np.empty((_MAX_BUFFERED_ROWS, self.input_count)),
                np.empty((_MAX_BUFFERED_ROWS, self.output_count)),
            )
        self._recursion = RowRecursion(self.equations, self._forgetting)
        # Flush the first row immediately: centring on it avoids cancellation from an offset.
        self._flush_index = (
            0 if self._intercept and not self.row_count else min(_MAX_BUFFERED_ROWS, self._get_batch_length()) - 1
        )
        return self._recursion

    def _flush_buffer(self) -> None:
        if row_count := self._buffered_count:
            self._add_rows(np.concatenate([self._y[:row_count], self._x[:row_count]], axis=1))

    def _add_rows(self, z: Floats) -> None:
        """Add the rows `z` to the moments, invalidate the cached solution, and check for wind-up if due."""
        if not len(z):
            return
        moments = self._accumulator.add_rows(self._moments, self._moments.step + np.arange(len(z)), z)[0]
        self._moments, self._buffered_count, self._equations, self._recursion = moments, 0, None, None
        if self._anti_windup is not None and not moments.step % self._check_interval:
            self._anti_windup.update(moments.scatter, self._check_interval)
            self._regularizer = self._anti_windup.compute_regularizer(moments.scatter, self.output_count)


def _compute_squared_norms(rows: Floats) -> Floats:
    with np.errstate(over="ignore"):
        squares: Floats = np.einsum("ij,ij->i", rows, rows)
    return squares
