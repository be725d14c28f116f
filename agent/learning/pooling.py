"""Partial pooling: mixes the shared fit with a site's own fit and with the naive forecast."""

import math
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from cofit.common.estimation.moments import Moments
from cofit.common.estimation.rows import Rows
from cofit.common.models import Model
from cofit.common.models.solver import Estimate, solve_moments
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_OWN_REFIT_FRACTION = 0.025
_OWN_THRESHOLD_PER_TERM, _OWN_THRESHOLD_OFFSET = 2.0, 12.0  # chi-square exceeds this under once in 1,000 times
_NAIVE_THRESHOLD = 6.0  # a squared t statistic
_MIN_MATURE_ROWS_PER_TERM = 20  # until then, an extrapolated prediction is shrunk toward the naive forecast
_MIN_ROWS_FOR_FIT = 4  # with fewer, nothing shows whether a fit has the site's scale
_MIN_ROWS_FOR_SCORES = 32  # with fewer, the out-of-sample errors are too few, so the in-sample errors count too
_MAX_EARLY_CHANGE = 2.0  # until then, in standard deviations of the site's output
_MIN_SCORE_MEMORY, _MAX_SCORE_MEMORY = 8.0, 500.0  # rows


class ForecastMix(NamedTuple):
    """A linear predictor: the coefficients of `estimate`, through the row `centre`."""

    estimate: Estimate
    centre: Floats
    own_weights: Floats
    """By output, the weight of the own fit against the shared fit."""
    naive_weights: Floats
    """By output, the weight of the naive forecast against the combined fit."""

    @property
    def is_shared_fit(self) -> bool:
        return not (self.own_weights.any() or self.naive_weights.any())

    def predict_rows(self, z: Floats) -> Floats:
        return self.estimate.predict(z, self.centre)


class OwnFit(NamedTuple):
    """The least-squares fit to one site's rows, at the order that they support."""

    estimate: Estimate
    residual_squares: Floats
    """By output, and at least the rounding error."""


def solve_own_fit(model: Model, moments: Moments, step: int) -> OwnFit:
    """Return the fit to a site's `moments` at the network step `step`."""
    estimate = solve_moments(model, moments, 1, step)
    rounding = 1e-12 * moments.scatter.diagonal()[: model.output_count] + 1e-300
    return OwnFit(estimate, estimate.compute_residual_squares(moments) + rounding)


class PartialPooling(Checkpointable):
    """Chooses a site's weights. Both are exactly 0 until the evidence against the shared fit exceeds chance.

    The own fit's weight comes from the site's moments, so it reacts before a corrupted shared fit predicts a row. The
    naive forecast's weight comes from recent out-of-sample errors, which also show what least squares can't model.
    """

    checkpoint_layout: ClassVar[CheckpointLayout] = {"products": "_error_products", "weight": "_scored_weight"}

    def __init__(self, model: Model) -> None:
        self._model = model
        self._error_products = [[0.0, 0.0, 0.0]] * model.output_count
        """By output, discounted sums of e e, e d and d d, for the fit's error e and d = naive forecast - fit.

        They are floats rather than arrays, because they are used in every round.
        """
        self._scored_weight = 0.0
        self.own_fit: OwnFit | None = None
        self._no_weights = np.zeros(model.output_count)
        self._naive_terms = _find_naive_terms(model)

    def refit_if_due(self, moments: Moments, step: int) -> None:
        """Solve `own_fit` again if the site's `moments` have grown enough. `step` is the network's."""
        if self.own_fit is None or _is_outdated(self.own_fit.estimate, moments):
            self.own_fit = solve_own_fit(self._model, moments, step)

    def combine_fits(self, shared: Estimate, centre: Floats, own_fit: OwnFit | None, moments: Moments) -> ForecastMix:
        """Return the mix of `shared`, which passes through `centre`, and `own_fit`, for the site with `moments`."""
        unmixed = ForecastMix(shared, centre, self._no_weights, self._no_weights)
        if own_fit is None or (own := own_fit.estimate).rows < 2 * len(own.coefficients) + 2:
            return unmixed
        squares, bias = shared.compute_residual_squares(own.moments), self._no_weights
        if centre is not moments.mean:
            bias = shared.compute_intercept(moments.mean) - shared.compute_intercept(centre)
            squares = squares + own.moments.weight * bias**2
        term_count = len(own.coefficients)
        threshold = (_OWN_THRESHOLD_PER_TERM * term_count + _OWN_THRESHOLD_OFFSET) * (1 + 4 / (own.rows - term_count))
        residual_dof = own.rows - term_count - 3
        if (
            residual_dof <= 0
            or max((ratios := squares / own_fit.residual_squares).tolist()) <= 1 + threshold / residual_dof
        ):
            return unmixed
        statistic = (ratios - 1) * residual_dof
        weights = 1 - (threshold / np.fmax(statistic, threshold)) ** 2
        mixed_centre = moments.mean.copy()
        mixed_centre[: len(bias)] -= (1 - weights) * bias
        return ForecastMix(_mix_estimates(shared, own_fit, weights), mixed_centre, weights, self._no_weights)

    def add_naive_forecast(self, fit: ForecastMix, moments: Moments) -> ForecastMix:
        """Return the mix of `fit` and the naive forecast, for a model that has the last outputs among its terms."""
        if self._naive_terms is None or not any(weight_list := self._compute_naive_weights(fit, moments)):
            return fit
        weights = np.array(weight_list)
        outputs = np.arange(len(weights))
        coefficients, centre = (1 - weights) * fit.estimate.coefficients, fit.centre.copy()
        coefficients[self._naive_terms, outputs] += weights
        centre[outputs] += weights * (centre[len(weights) + self._naive_terms] - centre[outputs])
        return ForecastMix(replace(fit.estimate, coefficients=coefficients), centre, fit.own_weights, weights)

    def predict_rows(self, rows: Rows, fit: ForecastMix, mix: ForecastMix, moments: Moments) -> Floats:
        """Return the predictions of `mix`, which is `fit` with the naive forecast, and record the errors of `fit`."""
        fitted = fit.predict_rows(rows.z)
        if self._naive_terms is None:
            return fitted
        naive = rows.z.take(fitted.shape[1] + self._naive_terms, axis=1)
        if self._may_extrapolate(fit.estimate, fitted - naive):
            excess_leverages = np.maximum(1, _compute_leverages(fit, rows.z))
            fitted = naive + (fitted - naive) / excess_leverages[:, None]
        if moments.count < _MIN_ROWS_FOR_SCORES:
            variances = moments.scatter.diagonal()[: fitted.shape[1]] / (moments.weight or 1)
            max_changes = _MAX_EARLY_CHANGE * np.sqrt(np.abs(variances))
            fitted = fitted.clip(naive - max_changes, naive + max_changes)
        self._record_errors(rows.z[:, : fitted.shape[1]] - fitted, naive - fitted, moments)
        return fitted if mix is fit else fitted + mix.naive_weights * (naive - fitted)

    def _may_extrapolate(self, estimate: Estimate, changes: Floats) -> bool:
        """Return whether the predicted `changes` of the outputs need a check of their leverage.

        They do if `estimate` has few rows, or if one is unusually large and the fit has gained little over the naive
        forecast. A fit that has gained much, such as the response to a known input, is trusted to extrapolate.
        """
        if estimate.moments.count * estimate.agent_count < _MIN_MATURE_ROWS_PER_TERM * len(estimate.coefficients):
            return True
        if self._model.config.forgetting < 1:
            return False  # an input that resumes has a high leverage, although anti-windup has kept its coefficient
        peaks = np.abs(changes).max(axis=0).tolist()
        return any(
            (naive_squares := error_squares - 2 * cross + difference_squares) < 2 * error_squares
            and peak * peak * self._scored_weight > naive_squares
            for peak, (error_squares, cross, difference_squares) in zip(peaks, self._error_products, strict=True)
        )

    def _record_errors(self, errors: Floats, differences: Floats, moments: Moments) -> None:
        # A short memory at first, so that the errors of the earliest estimates do not count against later ones.
        decay = math.exp(-len(errors) / min(max(moments.count / 4, _MIN_SCORE_MEMORY), _MAX_SCORE_MEMORY))
        pairs = np.array([errors.T, differences.T]).swapaxes(0, 1)
        self._error_products = [
            [decay * old[0] + new[0][0], decay * old[1] + new[0][1], decay * old[2] + new[1][1]]
            for old, new in zip(self._error_products, (pairs @ pairs.mT).tolist(), strict=True)
        ]
        self._scored_weight = decay * self._scored_weight + len(errors)

    def _compute_naive_weights(self, fit: ForecastMix, moments: Moments) -> list[float]:
        """Return the least-squares weights of the naive forecast, shrunk to 0 unless they are significant."""
        if moments.count < _MIN_ROWS_FOR_FIT:
            return [1.0] * self._model.output_count
        if moments.count < _MIN_ROWS_FOR_SCORES:
            naive_coefficients = np.zeros_like(fit.estimate.coefficients)
            naive_coefficients[self._naive_terms, np.arange(self._model.output_count)] = 1
            naive_squares = replace(fit.estimate, coefficients=naive_coefficients).compute_residual_squares(moments)
            if (is_worse := fit.estimate.compute_residual_squares(moments) > 2 * naive_squares).any():
                return list(map(float, is_worse))
        return [self._shrink_weight(*products) for products in self._error_products]

    def _shrink_weight(self, error_squares: float, cross: float, difference_squares: float) -> float:
        if not (cross > 0 and difference_squares > 0):
            return 0.0
        explained = (weight := cross / difference_squares) * cross
        chance = _NAIVE_THRESHOLD * max(error_squares - explained, 0) / max(self._scored_weight - 1, 1)
        return min(weight, 1) * (1 - chance / explained) if explained > chance else 0.0


def _is_outdated(own: Estimate, moments: Moments) -> bool:
    """Return whether `moments` have more columns than `own` was fitted to, or notably more rows or output variation."""
    old = own.moments
    if old.width != moments.width or moments.count - old.count > _OWN_REFIT_FRACTION * own.rows:
        return True
    outputs = range(own.coefficients.shape[1])
    return any(
        moments.scatter[index, index] > (1 + _OWN_REFIT_FRACTION) * old.scatter[index, index] for index in outputs
    )


def _compute_leverages(fit: ForecastMix, z: Floats) -> Floats:
    """Return the variance of the prediction of each row `z` that is due to estimation, in noise variances."""
    estimate, (term_count, output_count) = fit.estimate, fit.estimate.coefficients.shape
    regressors = slice(output_count, output_count + len(estimate.factor.lower))
    deviations = z[:, regressors] - fit.centre[regressors]
    leverages: Floats = (estimate.factor.solve_forward(deviations.T)[:term_count] ** 2).sum(axis=0)
    return leverages * (estimate.moments.weight / estimate.rows if estimate.rows else 1)


def _find_naive_terms(model: Model) -> Steps | None:
    """Return the index of each output's term for its last known value, or None if the model has no such terms."""
    indices = {(term.column, term.lag): index for index, term in enumerate(model.list_terms(model.get_order_at(0)))}
    keys = [(output, model.horizon) for output in range(model.output_count)]
    return np.array([indices[key] for key in keys]) if indices.keys() >= set(keys) else None


def _mix_estimates(shared: Estimate, own_fit: OwnFit, own_weights: Floats) -> Estimate:
    """Return the weighted mean of two estimates at the higher order, with the factor of the dominant one if it fits."""
    own = own_fit.estimate
    term_count, output_count = max(len(shared.coefficients), len(own.coefficients)), len(own_weights)
    coefficients, own_coefficients = np.zeros((2, term_count, output_count))
    coefficients[: len(shared.coefficients)] = shared.coefficients
    own_coefficients[: len(own.coefficients)] = own.coefficients
    # A term that hardly varies at the site keeps its shared coefficient, since its own would be noise.
    differences = own_coefficients - coefficients
    effects = differences**2 * own.moments.scatter.diagonal()[output_count : output_count + term_count, None]
    coefficients += own_weights * differences * (effects * own.rows > _OWN_THRESHOLD_OFFSET * own_fit.residual_squares)
    candidates = (own, shared) if own_weights.max() > 0.5 else (shared, own)
    basis = next(estimate for estimate in candidates if len(estimate.factor.lower) >= term_count)
    return replace(basis, order=max(shared.order, own.order), coefficients=coefficients)
