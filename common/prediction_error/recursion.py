"""The recursive prediction-error method on one stream, one sample at a time.

    R(t) = forgetting R(t-1) + w(t) eta eta'
    theta(t) = theta(t-1) + w(t) inverse(R(t)) eta l'(e), projected into the model set

R is a sum rather than a mean, so the weights w(t) express the gain alpha(t). Only multiples of eta eta' are added to R,
so it stays symmetric and positive semi-definite (R1). The intercept is the last entry of the estimate, with eta = 1.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from cofit.common.estimation.anti_windup import REGULARIZER_FRACTION, AntiWindupRegularizer
from cofit.common.estimation.cholesky import factorize_information
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.prediction_error import gain
from cofit.common.prediction_error.linearization import LinearizedRows
from cofit.common.prediction_error.predictor import Predictor
from cofit.common.prediction_error.recursion_inputs import RecursionOptions, convert_to_rows
from cofit.common.prediction_error.schedule import (
    CONVERGENCE_TOLERANCE,
    MIN_TRACKING_ROWS,
    RESTART_DISTANCE,
    RelinearizationSchedule,
)
from cofit.common.prediction_error.search import GaussNewtonSearch, Prior
from cofit.common.prediction_error.stream import PredictorLinearizer
from cofit.common.readings import Floats

_MAX_STEP_HALVINGS = 12
_EXCITATION_CHECK_INTERVAL = 32
# With a shorter memory, relinearization overfits and moves poles onto the unit circle.
_MIN_MEMORY_PER_TERM = 10
_CHANGE_DISTANCE = 8  # In squared standard errors per term; noise alone gives about 2.
_MIN_EXCITATION_RATIO = 0.1  # A direction below this fraction of its mean information is not excited.


class _RecursionState(NamedTuple):
    """The state of the recursion before `step`, from which later readings can be refitted."""

    step: int
    linearizer_state: Any
    prior: Prior
    weight_sum: float
    squared_weight_sum: float
    residual_sum: float


class PredictionErrorRecursion:
    """Estimates the parameters of `predictor` recursively, starting at `theta`."""

    def __init__(self, predictor: Predictor, theta: Floats, options: RecursionOptions) -> None:
        self.predictor, self.options, self.size = predictor, options, len(theta)
        self.linearizer = PredictorLinearizer(predictor, options.intercept, options.is_robust)
        self.estimate = np.append(theta, 0.0)
        """theta, followed by the intercept of the centred readings."""
        self.step = self.projection_count = 0
        precision = np.eye(self.size) / (options.beta or np.inf)
        # Only the upper triangle is updated.
        self._information = np.asfortranarray(np.pad(precision, (0, 1)))
        self._information[-1, -1] = not options.intercept
        self._weight_sum = self._squared_weight_sum = self._residual_sum = self._trace = 0.0
        self._eta = np.full(self.size + 1, float(options.intercept))
        # Relative diagonal loading makes a singular R solvable at any scale.
        self._diagonal_loading = np.asfortranarray(1 + 1e-12 * np.eye(self.size + 1))
        self._anti_windup = AntiWindupRegularizer(np.zeros_like(precision))
        self._regularizer: Floats | None = None
        self._lacks_excitation = False
        self._is_gradient = options.direction == "stochastic-gradient"
        # Without a prior, theta is not updated until there are enough samples for an initial fit.
        self._is_initializing = options.beta is None and not self._is_gradient
        self._is_relinearizing = self._is_initializing or (options.gain == "auto" and not self._is_gradient)
        self._initial_state = _RecursionState(
            0, self.linearizer.get_state(), Prior(theta[:, None], precision), 0.0, 0.0, 0.0
        )
        self._schedule = RelinearizationSchedule[_RecursionState, Floats](3 * self.size + max(predictor.memory))
        self._schedule.start_segment(self._initial_state)
        self._frozen_estimate = self.estimate
        """The estimate at the last relinearization or loss of excitation. A frozen filter uses it."""
        self._can_freeze_filter = options.gain == "auto" and not self._is_gradient
        self._has_short_memory = (1 - options.forgetting) * _MIN_MEMORY_PER_TERM * self.size > 1
        self._tracking_start_step = 0 if self._has_short_memory else MIN_TRACKING_ROWS

    @property
    def theta(self) -> Floats:
        return self.estimate[: self.size]

    def update(self, reading: Floats) -> float:
        """Learn `reading` = [y, u1, ...] and return the a priori prediction of y. `reading` is retained, not copied."""
        # A filter that tracks theta produces transients, which would be mistaken for excitation.
        is_frozen = self._can_freeze_filter and (self.step < self._tracking_start_step or self._lacks_excitation)
        point = self._frozen_estimate if is_frozen else self.estimate
        theta, intercept, options = point[: self.size], point.item(-1), self.options
        if fast_result := self.linearizer.linearize_sample(theta, intercept, reading):
            error, pseudo_error, eta = fast_result
            prediction, weight = reading.item(0) - error, 1.0
        else:
            is_first = math.isnan(self.linearizer.level[0])
            rows = convert_to_rows(self.step, reading[None])
            linearized = self.linearizer.linearize_rows(rows, theta[:, None], point[-1:])
            eta, weight = linearized.z[0, 1:], linearized.weights.item()
            # The first y initializes `level`, so a prediction from `level` would depend on that y.
            prediction = 0.0 if is_first else linearized.predictions.item()
            pseudo_error = linearized.z.item(0) - eta.dot(theta) - intercept
        self._eta[: self.size] = eta
        if point is not self.estimate:  # Correct to first order, as if the filter had tracked the estimate.
            change = self.estimate - point
            prediction += float((eta if fast_result else self.linearizer.last_eta).dot(change[:-1])) + change.item(-1)
            pseudo_error -= self._eta.dot(change)
        if options.forgetting < 1:
            self._apply_forgetting(options.forgetting)
        if weight:
            self._update_estimate(pseudo_error, weight * gain.compute_weight(options.gain, self.step))
        self.step += 1
        if self._is_relinearizing:
            self._schedule.add_batch(reading, 1)
            if self._schedule.is_due:
                self._relinearize_readings()
        return prediction

    def _apply_forgetting(self, forgetting: float) -> None:
        """Multiply the accumulated sums by `forgetting`, and check the excitation periodically."""
        self._information *= forgetting
        self._trace *= forgetting
        self._weight_sum *= forgetting
        self._residual_sum *= forgetting
        self._squared_weight_sum *= forgetting * forgetting
        if self.step % _EXCITATION_CHECK_INTERVAL == 0:
            if not self.options.intercept:
                self._information[-1, -1] = 1
            self._check_excitation()

    def _check_excitation(self) -> None:
        """Update the anti-windup regularizer, and freeze the filter when a direction loses excitation."""
        self._anti_windup.update(information := self._compute_theta_information(), _EXCITATION_CHECK_INTERVAL)
        scaled_information = information * (REGULARIZER_FRACTION / _MIN_EXCITATION_RATIO)
        lacks_excitation = self._anti_windup.compute_regularizer(scaled_information, 0) is not None
        if lacks_excitation and not self._lacks_excitation and self.step >= self._tracking_start_step:
            self._frozen_estimate = self.estimate
        regularizer = self._anti_windup.compute_regularizer(information, 0) if lacks_excitation else None
        self._lacks_excitation = lacks_excitation
        self._regularizer = None if regularizer is None else np.pad(regularizer, (0, 1))

    def _update_estimate(self, error: float, weight: float) -> None:
        """Add the current eta to R with `weight`, and move the estimate in proportion to `error`."""
        eta, information, regularizer = self._eta, self._information, self._regularizer
        if self._is_gradient:
            self._trace += weight * eta.dot(eta)
            direction = eta / (self._trace or 1.0)
        else:
            blas.dsyr(weight, eta, 0, 1, 0, len(eta), information, 1)
            matrix = information * self._diagonal_loading if regularizer is None else information + regularizer
            _, direction, failed = lapack.dposv(matrix, eta, 0, 1)
            if failed:
                factor = factorize_information(self.information + (0 if regularizer is None else regularizer))
                direction = factor.solve_backward(factor.solve_forward(eta[:, None]))[:, 0]
        self._weight_sum += weight
        self._squared_weight_sum += weight * weight
        self._residual_sum += weight * error * error * (1 - weight * direction.dot(eta))
        if self._is_initializing:
            return
        estimate = self.estimate + (weight * error) * direction
        theta = estimate[: self.size]
        if (projected := self._project_theta(theta, self.estimate[: self.size])) is not theta:
            self.projection_count += 1
            estimate = np.append(projected, self.estimate[-1])
        self.estimate = estimate

    def _project_theta(self, theta: Floats, feasible_point: Floats) -> Floats:
        """Return `theta` itself if it is in the model set (M1), else a point of the set toward `feasible_point`."""
        if (bounds := self.options.bounds) and ((theta < bounds[0]) | (theta > bounds[1])).any():
            theta = np.clip(theta, *bounds)
        for _ in range(_MAX_STEP_HALVINGS):
            if self.predictor.contains(theta):
                return theta
            theta = (theta + feasible_point) / 2
        return feasible_point

    @property
    def information(self) -> Floats:
        return np.triu(self._information) + np.triu(self._information, 1).T

    @property
    def noise_variance(self) -> float:
        parameter_count = self.size + self.options.intercept
        degrees_of_freedom = self._weight_sum - parameter_count * self._squared_weight_sum / (self._weight_sum or 1.0)
        is_defined = degrees_of_freedom > 0 and not self._is_initializing
        return self._residual_sum / degrees_of_freedom if is_defined else math.nan

    @property
    def covariance(self) -> Floats:
        """The covariance of theta, with NaN for unidentified entries."""
        if self._is_gradient or not self._weight_sum:
            return np.full((self.size, self.size), np.nan)
        factor = factorize_information(self._compute_theta_information())
        inverse = np.where(np.outer(factor.identified, factor.identified), factor.compute_inverse(self.size), np.nan)
        return inverse * (self.noise_variance * self._squared_weight_sum / self._weight_sum)

    def _compute_theta_information(self) -> Floats:
        """Return the information matrix of theta with the intercept marginalized out."""
        information = self.information
        border = information[:-1, -1]
        reduced: Floats = information[:-1, :-1] - np.outer(border, border) / (information[-1, -1] or 1.0)
        return reduced

    def fit(self, readings: Floats) -> None:
        """Replace the estimate by the minimizer of the loss over `readings`, counting each reading once."""
        self.step, self._is_initializing = len(readings), False
        self._anti_windup = AntiWindupRegularizer(np.zeros_like(self._anti_windup.mean))
        self._regularizer, self._lacks_excitation = None, False
        self._refit_readings(
            self._initial_state, readings, 1.0, max_passes=100, tolerance=CONVERGENCE_TOLERANCE, restart=True
        )
        self._is_relinearizing = self.options.gain == "auto" and not self._is_gradient
        self._schedule.reset(self._capture_state(), self.step)

    def _relinearize_readings(self) -> None:
        """Refit the retained readings if theta has moved since the last relinearization, and advance the schedule."""
        schedule, change = self._schedule, self.theta - self._frozen_estimate[: self.size]
        noise = self.noise_variance * self._squared_weight_sum / (self._weight_sum or 1.0)
        distance = change @ self._compute_theta_information() @ change / (noise + 1e-300)
        is_stale = schedule.is_stale(distance, self.size)
        if self._has_short_memory:
            # The filter tracks theta, so only a filter that is frozen for lack of excitation can become stale.
            is_stale = self._is_initializing or (self._lacks_excitation and distance > _CHANGE_DISTANCE * self.size)
        if is_stale:
            self._refit_readings(
                schedule.segments[0].initial_state,
                np.array([reading for segment in schedule.segments for reading in segment.batches]),
                gain.compute_weight(self.options.gain, self.step),
                max_passes=8,
                tolerance=0.1,
                restart=schedule.has_all_rows or distance > RESTART_DISTANCE * self.size,
            )
            schedule.merge_segments(self._capture_state())
        self._is_initializing &= not self._weight_sum
        self._is_relinearizing = self._is_initializing or self.options.gain == "auto"
        schedule.schedule_next()
        if schedule.is_segment_full():
            schedule.start_segment(self._capture_state())

    def _capture_state(self) -> _RecursionState:
        prior = Prior(self.theta[:, None], self._compute_theta_information())
        return _RecursionState(
            self.step,
            self.linearizer.get_state(),
            prior,
            self._weight_sum,
            self._squared_weight_sum,
            self._residual_sum,
        )

    def _refit_readings(
        self, start: _RecursionState, readings: Floats, weight: float, max_passes: int, tolerance: float, restart: bool
    ) -> None:
        """Replace the contribution of `readings`, which are all the readings since `start`, by the best fit to them.

        `weight` is their gain weight. With `restart`, the search also starts from the predictor's initial guesses.
        """
        options = self.options
        rows, decay = convert_to_rows(start.step, readings), options.forgetting ** len(readings)
        prior = Prior(start.prior.centre, decay * start.prior.precision)

        def linearize_at(point: Floats) -> LinearizedRows:
            self.linearizer.set_state(start.linearizer_state)
            return self.linearizer.linearize_rows(rows, point, None)

        def project_point(point: Floats, feasible_point: Floats) -> Floats:
            return self._project_theta(point[:, 0], feasible_point[:, 0])[:, None]

        accumulator = MomentAccumulator(options.forgetting, "local" if options.intercept else "none")
        is_descent = options.direction in ("gauss-newton", "stochastic-gradient")
        guesses, current_point = self.linearizer.compute_initial_guesses(rows) if restart else [], self.theta[:, None]
        # Under forgetting, the anti-windup term constrains the directions that these rows do not excite.
        search_prior = (
            prior.combine_with(Prior(current_point, REGULARIZER_FRACTION * self._anti_windup.mean))
            if self._anti_windup.steps
            else prior
        )
        search = GaussNewtonSearch(
            linearize_at,
            project_point,
            accumulator,
            options.is_robust,
            is_descent,
            Prior(search_prior.centre, search_prior.precision / weight),
        )
        point = search.find_best_minimum(
            [current_point, *(project_point(guess, current_point) for guess in guesses)], max_passes, tolerance
        )[0]

        linearized = linearize_at(point)
        weights = weight * linearized.weights * options.forgetting ** (linearized.steps[-1] - linearized.steps)
        eta = np.column_stack([linearized.z[:, 1:], np.full(len(weights), float(options.intercept))])
        self._information = np.asfortranarray(np.pad(prior.precision, (0, 1)) + (eta.T * weights) @ eta)
        self._information[-1, -1] += not options.intercept
        self._trace = float(self._information.trace())
        errors = linearized.z[:, 0] - linearized.z[:, 1:] @ point[:, 0]
        intercept = weights @ errors / (weights.sum() or 1.0) if options.intercept else 0.0
        self.estimate = self._frozen_estimate = np.append(point, intercept)
        self._weight_sum = decay * start.weight_sum + float(weights.sum())
        self._squared_weight_sum = decay**2 * start.squared_weight_sum + float(weights @ weights)
        self._residual_sum = decay * start.residual_sum + float(weights @ (errors - intercept) ** 2)
        if start.step:
            self._residual_sum += prior.compute_penalty(point).item()
