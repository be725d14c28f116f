"""Limits extrapolation by an estimate with few rows, whose error can be very large at high-leverage regressors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cofit.common.estimation.cholesky import CholeskyFactor
from cofit.common.readings import Floats

_SIGNIFICANCE_THRESHOLD = 12.0  # twice the log likelihood ratio at p of about 0.001


class LimitedForecast(NamedTuple):
    """The result of `LeverageLimiter.forecast`, with one row per regressor row."""

    deviations: Floats
    """The forecast minus the forecast at the mean regressors. NaN if no order is supported."""
    noise: Floats
    """The error's standard deviation, including the leverage and any omitted terms."""
    is_extrapolated: NDArray[np.bool_]


class LeverageLimiter(NamedTuple):
    """The distribution of the regressors that an estimate was fitted to."""

    factor: CholeskyFactor
    mean_regressors: Floats
    weight: float
    residual_dof: float

    def forecast(
        self, regressors: Floats, coefficients: Floats, noise: Floats, dimensions: Sequence[int]
    ) -> LimitedForecast:
        """Forecast each row of `regressors` at the highest order in `dimensions` at which its leverage is low.

        The full order is used anyway if the remaining terms contribute significantly more than `noise`. One Cholesky
        factor gives the fits of all orders, because each whitened term is orthogonal to the preceding ones.
        """
        term_count = len(coefficients)
        leading = CholeskyFactor(self.factor.lower[:term_count, :term_count], self.factor.identified[:term_count])
        whitened = leading.solve_forward((regressors - self.mean_regressors).T).T
        effects = leading.lower.T @ coefficients
        sizes = np.array([0, *(size for size in dimensions[:term_count] if size < term_count), term_count])
        leverages = (whitened**2).cumsum(axis=1)[:, sizes[1:] - 1]
        supported_count = sizes[(leverages <= max(1.0, 3 * term_count / self.weight)).sum(axis=1), None]
        remainder = whitened * (np.arange(term_count) >= supported_count)
        critical_ratio = self.residual_dof * np.expm1(_SIGNIFICANCE_THRESHOLD / self.residual_dof)
        threshold = (remainder**2).sum(axis=1, keepdims=True) * noise**2 * critical_ratio
        used_count = np.where((remainder @ effects) ** 2 > threshold, term_count, supported_count)
        is_used = np.arange(term_count) < used_count[:, :, None]  # shape (rows, outputs, terms)
        deviations = np.einsum("rt,to,rot->ro", whitened, effects, is_used)
        leverage = np.einsum("rt,rot->ro", whitened**2, is_used)
        variance = noise**2 + np.einsum("to,rot->ro", effects**2, ~is_used) / self.weight
        return LimitedForecast(
            np.where(used_count > 0, deviations, np.nan),
            np.sqrt(variance * (1 + leverage)),
            supported_count[:, 0] < term_count,
        )
