"""The immutable model from which one site forecasts."""

from typing import NamedTuple

import numpy as np

from cofit.common.forecasting.leverage import LeverageLimiter
from cofit.common.models.solver import Estimate
from cofit.common.readings import Floats

_MIN_MATURE_ROWS_PER_TERM = 20
_MIN_NOISE = 1e-100  # an exact fit has zero noise, and the Kalman filter divides by it
_CORRELATION_SHRINKAGE = 1e-9  # keeps the covariance positive definite


class SiteModel(NamedTuple):
    """The coefficients, intercept and noise of one site, independent of how they were estimated."""

    order: int
    coefficients: Floats
    """Shape (terms, outputs), for the terms of `order`."""
    intercept: Floats
    noise: Floats
    """The standard deviation of each output's prediction error. NaN if unknown."""
    noise_correlation: Floats | None = None
    """The correlation of those errors between outputs. None means uncorrelated."""
    step: int = 0
    """The first origin that the model applies to. It was estimated from earlier readings only."""
    row_count: float = 0.0
    """The number of rows that it was estimated from."""
    leverage_limiter: LeverageLimiter | None = None
    """Set while `row_count` is too small for extrapolation."""

    @property
    def element_count(self) -> int:
        """The number of matrix elements that this value keeps in memory."""
        return self.leverage_limiter.factor.lower.size if self.leverage_limiter else 0

    @property
    def noise_covariance(self) -> Floats:
        """The positive definite covariance of the prediction errors."""
        noise, identity = np.fmax(self.noise, _MIN_NOISE), np.eye(len(self.noise))
        correlation = identity if self.noise_correlation is None else self.noise_correlation
        shrunk = (1 - _CORRELATION_SHRINKAGE) * correlation + _CORRELATION_SHRINKAGE * identity
        covariance: Floats = shrunk * np.outer(noise, noise)
        return covariance


def create_site_model(
    estimate: Estimate, centre: Floats | None, intercept: Floats | None, step: int
) -> SiteModel | None:
    """Return the SiteModel of `estimate` from `step` on, for a site whose mean row is `centre`.

    Returns None if the site has no intercept yet, or if the network has too few rows to estimate the noise.
    """
    moments, row_count, (term_count, output_count) = estimate.moments, estimate.rows, estimate.coefficients.shape
    if centre is None or row_count < term_count + 2 or intercept is None:
        return None
    residual_dof = row_count - term_count - 1
    variance = estimate.compute_residual_squares(moments) / moments.weight * (row_count + term_count + 1) / residual_dof
    correlation = estimate.compute_residual_correlation() if output_count > 1 else None
    limiter = None
    if moments.count < _MIN_MATURE_ROWS_PER_TERM * term_count:
        # The early matrix may consist mostly of this agent's own rows, so it is not scaled by the agent count.
        mean_regressors = centre[output_count : output_count + term_count]
        limiter = LeverageLimiter(estimate.factor, mean_regressors, moments.weight, residual_dof)
    return SiteModel(
        estimate.order, estimate.coefficients, intercept, np.sqrt(variance), correlation, step, moments.count, limiter
    )
