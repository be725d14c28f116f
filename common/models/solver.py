"""Solves moments for coefficients, with the prior, order selection and standard errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from cofit.common.estimation.anti_windup import AntiWindupRegularizer
from cofit.common.estimation.cholesky import CholeskyFactor, factorize_information
from cofit.common.estimation.moments import Moments
from cofit.common.models import Model
from cofit.common.readings import Floats

_MIN_ROWS_PER_TERM = 3  # BIC favours an exact fit when the term count approaches the row count


_get_identity = cache(np.eye)


@dataclass(frozen=True, slots=True)
class Estimate:
    """A least-squares solution, with the factor and the moments that it came from."""

    order: int
    coefficients: Floats
    """Theta, of shape (terms, outputs). An unidentified term has the coefficient 0."""
    factor: CholeskyFactor
    moments: Moments
    """The moments that the coefficients were solved from."""
    agent_count: int
    """The number of agents that mix their moments. Each row has a weight of about its reciprocal."""
    rows: float
    """The effective sample size."""
    projected: bool = False
    """The least-squares solution was outside the model set."""
    excess: float = 0.0
    """The sum of squared row weights above that of uniform mixing, due to rows that have not diffused yet."""
    support: Floats | None = None
    """The anti-windup regularizer that was added to the matrix, if a direction is no longer excited."""

    @property
    def identified(self) -> NDArray[np.bool_]:
        return self.factor.identified[: len(self.coefficients)]

    def compute_intercept(self, mean: Floats) -> Floats:
        """Return the intercept with which the fit passes through the mean row `mean`."""
        term_count, output_count = self.coefficients.shape
        intercept: Floats = mean[:output_count] - mean[output_count : output_count + term_count] @ self.coefficients
        return intercept

    def predict(self, z: Floats, mean: Floats) -> Floats:
        """Return the predicted outputs for the rows `z` of a site whose mean row is `mean`."""
        term_count, output_count = self.coefficients.shape
        regressors = slice(output_count, output_count + term_count)
        predictions: Floats = (z[:, regressors] - mean[regressors]) @ self.coefficients + mean[:output_count]
        return predictions

    def compute_residual_squares(self, moments: Moments) -> Floats:
        """Return each output's residual sum of squares over `moments`, for a fit through their mean."""
        term_count, output_count = self.coefficients.shape
        contrast = np.concatenate([_get_identity(output_count), -self.coefficients])
        column_count = output_count + term_count
        squares = (contrast * (moments.scatter[:column_count, :column_count] @ contrast)).sum(axis=0)
        clipped: Floats = np.maximum(squares, 0.0)
        return clipped

    def compute_residual_correlation(self) -> Floats:
        """Return the correlation of the residuals between outputs. It is 0 for an output that is fitted exactly."""
        contrast = np.vstack([np.eye(self.coefficients.shape[1]), -self.coefficients])
        products = contrast.T @ self.moments.scatter[: len(contrast), : len(contrast)] @ contrast
        with np.errstate(all="ignore"):
            scale = np.sqrt(products.diagonal())
            correlation: Floats = np.nan_to_num(products / scale / scale[:, None]).clip(-1, 1)
        np.fill_diagonal(correlation, 1.0)
        return correlation

    def compute_distance(self, coefficients: Floats) -> float:
        """Return the squared Mahalanobis distance of `coefficients` from this estimate, summed over the outputs."""
        moments, (term_count, output_count) = self.moments, coefficients.shape
        block, difference = slice(output_count, output_count + term_count), coefficients - self.coefficients
        shift = (difference * (moments.scatter[block, block] @ difference)).sum(axis=0)
        noise = self.compute_residual_squares(moments) + 1e-14 * moments.scatter.diagonal()[:output_count] + 1e-300
        return float((shift / noise).sum() * self.rows)


def solve_moments(
    model: Model,
    moments: Moments,
    agent_count: int,
    step: int,
    regularizer: AntiWindupRegularizer | None = None,
    order: int | None = None,
    excess: float = 0.0,
) -> Estimate:
    """Return the weighted least-squares fit to `moments`, the paper's (8).

    Without `order`, the model's growth rule chooses one for `step`, limited by the size of `moments`.
    """
    output_count, config = model.output_count, model.config
    row_count = moments.weight**2 / (moments.squares / agent_count + excess) if moments.squares else 0.0
    selects_order = order is None and model.growth.rule == "auto"
    if order is None:
        max_terms = (
            min(moments.width - output_count, row_count / _MIN_ROWS_PER_TERM)
            if selects_order
            else moments.width - output_count
        )
        order = min(model.get_order_at(step), model.get_order_within(max_terms))
    column_count = model.count_columns(order)
    scatter = moments.scatter[:column_count, :column_count]
    if (support := None if regularizer is None else regularizer.compute_regularizer(scatter, output_count)) is not None:
        scatter = scatter + support
    information, cross = scatter[output_count:, output_count:], scatter[output_count:, :output_count]
    if config.beta is not None:
        precision = config.forgetting**moments.step / config.beta
        information = information + precision * np.eye(column_count - output_count)
        cross = cross + precision * model.initial[: column_count - output_count]
    factor = factorize_information(information)
    forward = factor.solve_forward(cross)
    if selects_order and order > 1:
        order = _select_order(
            scatter[:output_count, :output_count], forward, factor, model.dimensions[:order], row_count
        )
    solution = factor.solve_backward(forward[: model.count_terms(order)])
    coefficients = model.project_coefficients(solution)
    return Estimate(
        order, coefficients, factor, moments, agent_count, row_count, coefficients is not solution, excess, support
    )


def _select_order(
    total: Floats, forward: Floats, factor: CholeskyFactor, dimensions: list[int], row_count: float
) -> int:
    """Return the order with the lowest BIC. One Cholesky factor gives the residuals of every leading block."""
    last_terms = np.array(dimensions) - 1
    # The floor gives all exact fits the same residual, so the lowest such order is selected.
    floor = 1e-11 * total.diagonal() + 1e-300
    if len(total) == 1:
        log_determinant = np.log(np.maximum(total[0, 0] - (forward[:, 0] ** 2).cumsum()[last_terms], floor))
    else:
        residual = total - (forward[:, :, None] * forward[:, None, :]).cumsum(axis=0)[last_terms]
        scale = np.sqrt(floor)
        log_determinant = np.log(np.maximum(np.linalg.eigvalsh(residual / scale / scale[:, None]), 1.0)).sum(axis=1)
    parameter_counts = len(total) * factor.identified.cumsum()[last_terms]
    return int(np.argmin(row_count * log_determinant + parameter_counts * np.log(row_count))) + 1


def compute_covariances(model: Model, estimate: Estimate, sites: Sequence[Moments] = ()) -> tuple[Floats, Floats]:
    """Return each output's coefficient covariance and noise variance; NaN if no degree of freedom is left.

    With the moments of all `sites`, discounted to the same step, each site has its own noise variance (a sandwich
    estimate).
    """
    term_count, output_count = estimate.coefficients.shape
    block = slice(output_count, output_count + term_count)
    moments, intercept = estimate.moments, model.config.intercept
    # Without `sites`, the pooled matrix represents `agent_count` identical sites.
    site_multiplier = (
        1 if sites else estimate.agent_count * (1 + estimate.agent_count * estimate.excess / (moments.squares or 1))
    )
    sites = [site for site in sites or [moments] if site.squares]
    unknown = np.full((output_count, term_count, term_count), np.nan), np.full(output_count, np.nan)
    if not sites:
        return unknown
    weights, squares = np.array([(site.weight, site.squares) for site in sites]).T
    scatters = np.array([site.scatter[: block.stop, : block.stop] for site in sites])
    intercept_dof = float(intercept == "local")
    if intercept == "shared":
        shifts = np.array([site.mean[: block.stop] for site in sites]) - moments.mean[: block.stop]
        scatters += weights[:, None, None] * shifts[:, :, None] * shifts[:, None, :]
        intercept_dof = weights / (moments.weight * estimate.agent_count)
    contrast = np.vstack([np.eye(output_count), -estimate.coefficients])
    residuals = np.maximum((contrast * (scatters @ contrast)).sum(axis=1), 0.0)
    information, mean_weights = scatters[:, block, block], squares / weights
    inverse = estimate.factor.compute_inverse(term_count) / estimate.agent_count
    residual_dofs = np.maximum(
        weights - mean_weights * (intercept_dof + np.einsum("sij,ij->s", information, inverse)), 0.0
    )
    if residual_dofs.sum() < 1e-6:
        return unknown
    noise = residuals.sum(axis=0) / residual_dofs.sum()
    # One pooled degree of freedom regularizes the variance of a site with few rows.
    variances = (residuals + noise) / (residual_dofs + 1)[:, None]
    meat = np.tensordot(site_multiplier * mean_weights * variances.T, information, 1)
    if estimate.support is not None:  # otherwise a coefficient that only the regularizer determines has variance 0
        meat += (estimate.agent_count * mean_weights.mean() * noise)[:, None, None] * estimate.support[block, block]
    return inverse @ meat @ inverse, noise


def compute_excitation_ratio(information: Floats, step: int) -> float | None:
    """Return p log(`step`) over the smallest eigenvalue of `information`, or None if it is singular.

    This is the paper's (42) for the pooled matrix, and (43) for an agent's own.
    """
    eigenvalues = np.linalg.eigvalsh(information)
    if eigenvalues[0] <= 1e-14 * eigenvalues[-1]:
        return None
    return float(len(information) * np.log(max(step, 2)) / eigenvalues[0])
