"""The Kalman filter of one SiteModel, applied to a grid of readings."""

import math

import numpy as np

from cofit.common.forecasting.kalman import KalmanFilter
from cofit.common.forecasting.reading_grid import ReadingGrid
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models import Model
from cofit.common.models.equation import apply_polynomial, multiply_polynomials
from cofit.common.readings import Floats, Steps

MAX_WARMUP_ROWS = 1024
"""The most rows that a filter runs over before the first row that it forecasts."""
_WARMUP_TOLERANCE = 1e-12  # the fraction of the initial state's error that may remain after the warm-up


class SiteFilter:
    """Rewrites the model as A D y = drive + C e, where the drive is D (B/F u + k), and filters that."""

    def __init__(self, model: Model, site_model: SiteModel) -> None:
        self._model, self._site_model = model, site_model
        self.equation = equation = model.build_equation(site_model.coefficients, site_model.order)
        a = equation.a[:1] if model.is_direct else multiply_polynomials(equation.a, equation.d)
        self.noise_covariance = site_model.noise_covariance
        self.kalman = KalmanFilter(a, equation.c, self.noise_covariance)

    def compute_drive(self, values: Floats) -> Floats:
        """Return the drive for each row of `values`, which has all columns and no NaN."""
        model, equation = self._model, self.equation
        outputs, inputs = values[:, : model.output_count], values[:, model.output_count :]
        drive = equation.compute_input_response(model.transform_inputs(inputs, self._site_model.order))
        drive += self._site_model.intercept
        if model.is_direct:  # its lagged outputs are ordinary regressors, with no feedback
            drive -= apply_polynomial(np.concatenate([0 * equation.a[:1], equation.a[1:]]), outputs)
        if len(equation.d) == 1:
            return drive
        return apply_polynomial(equation.d[:, None, None] * np.eye(model.output_count), drive)

    def forecast_rows(self, grid: ReadingGrid, rows: Steps) -> tuple[Floats, Floats]:
        """Return the mean and variance of the ascending `rows` of `grid`, each given the outputs before it.

        The result equals that of filtering the whole grid, but only the rows that affect it are filtered.
        """
        equation, lag_count, stop = self.equation, self.kalman.lag_count, int(rows[-1]) + 1
        start, is_warm = self._find_start(grid, int(rows[0]))
        input_memory = len(equation.b) + len(equation.d) + MAX_WARMUP_ROWS * equation.has_input_poles
        drive = self.compute_drive(grid.filled[max(0, start - input_memory) : stop])[start - stop :]
        outputs = grid.outputs[start:stop].copy()
        if is_warm:
            outputs[:lag_count] = grid.filled[start : start + lag_count, : outputs.shape[1]]
        mean, variance = self.kalman.forecast(outputs, drive, 1, is_warm)
        return mean[rows - start], variance[rows - start]

    def _find_start(self, grid: ReadingGrid, first_row: int) -> tuple[int, bool]:
        """Return the row from which to filter up to `first_row`, and whether the state there can be taken as known."""
        lag_count, warmup_count = self.kalman.lag_count, self._count_warmup_rows()
        earliest = max(0, first_row - MAX_WARMUP_ROWS - lag_count)
        complete_rows = earliest + np.flatnonzero(grid.complete_counts[earliest : first_row + 1] >= max(lag_count, 1))
        if len(complete_rows) > warmup_count:
            return int(complete_rows[-1 - warmup_count]) - lag_count, True
        return earliest, (earliest > 0 or grid.is_truncated) and first_row - earliest >= lag_count

    def _count_warmup_rows(self) -> int:
        """Return the number of rows with complete lags in which 1/C decays to _WARMUP_TOLERANCE."""
        c = self.equation.c
        if len(c) == 1:
            return 0
        radius = float(np.abs(np.roots(c)).max())
        if radius >= 1:
            return MAX_WARMUP_ROWS
        return len(c) + math.ceil(math.log(_WARMUP_TOLERANCE) / math.log(max(radius, _WARMUP_TOLERANCE)))
