"""Runs a predictor over readings that have offsets, missing values and spikes."""

import math

import numpy as np

from cofit.common.estimation.rows import Rows, forward_fill
from cofit.common.prediction_error.huber import SCALE_WINDOW_LENGTH, HuberLoss, estimate_location
from cofit.common.prediction_error.imputation import Imputation, impute_outputs
from cofit.common.prediction_error.linearization import LinearizedRows
from cofit.common.prediction_error.predictor import MAX_MAGNITUDE, Predictor
from cofit.common.prediction_error.transient_weights import (
    FILLED_INPUT,
    JUMP,
    UNKNOWN_OUTPUT,
    Flags,
    TransientWeighter,
    count_steps_since_events,
)
from cofit.common.prediction_error.whitening import ErrorWhitener
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable

# Imputed outputs of an unstable model diverge, so longer runs of missing outputs are forward-filled.
_MAX_IMPUTED_STEPS = 8
_MAX_GAP_STEPS = 64
_RESCALE_INTERVAL = 16


class PredictorLinearizer(Checkpointable):
    """A Linearizer for rows that are raw readings [y, u1, u2, ...], with NaN for a missing value.

    If `is_centred` is true, readings are centred on `level`, the median of the first batch, and the intercept absorbs
    the remaining offset. `is_robust` selects the Huber loss.
    """

    checkpoint_layout = (
        "level",
        "_filter_state",
        "_last_reading",
        "_last_step",
        ("_weighter", "_whitener"),
        "_missing_run_length",
        "_pending_outlier",
        "_stored_errors",
    )

    def __init__(self, predictor: Predictor, is_centred: bool, is_robust: bool) -> None:
        self.predictor, self._is_centred, self._is_robust = predictor, is_centred, is_robust
        column_count = 1 + predictor.inputs
        self.level = np.full(column_count, np.nan if is_centred else 0.0)
        self.last_eta = np.empty(0)
        """eta of the last linearized step, computed before that step's output was known."""
        self._filter_state = predictor.rest()
        self._last_reading = np.zeros(column_count)
        self._last_step: int | None = None
        self._weighter, self._whitener = TransientWeighter(predictor), ErrorWhitener(predictor)
        self._is_steady = False
        self._missing_run_length = 0
        """The number of consecutive missing outputs up to the last step."""
        self._pending_outlier = 0.0
        """The last error if it was an outlier, otherwise 0. The next error determines whether it was a spike."""
        self._recent_errors = np.empty((0, 1))
        self._buffered_errors: list[float] = []
        self._huber: HuberLoss | None = None
        self._has_output_feedback = predictor.memory[0] > 0

    @property
    def _stored_errors(self) -> Floats:
        """The recent errors, including the buffered ones."""
        self._flush_buffered_errors()
        return self._recent_errors

    @_stored_errors.setter
    def _stored_errors(self, errors: Floats) -> None:
        # The fast path's state is not stored, so `linearize_rows` must run first after a restore.
        self._recent_errors, self._buffered_errors, self._is_steady = errors, [], False

    def compute_initial_guesses(self, rows: Rows) -> list[Floats]:
        """Return the predictor's initial estimates from `rows`; with the Huber loss, also from a despiked copy."""
        values = np.nan_to_num(forward_fill(rows.z - (_compute_medians(rows.z) if self._is_centred else 0)))
        datasets = [values, _remove_spikes(values)] if self._is_robust and len(values) > 2 else [values]
        return [theta[:, None] for dataset in datasets if (theta := self.predictor.guess(dataset)) is not None]

    def simulate_free_run(self, theta: Floats, intercept: float, rows: Rows) -> Floats:
        """Return the outputs simulated from the inputs of `rows`, starting in steady state at `level`."""
        level = np.nan_to_num(self.level)
        readings, indices = _expand_to_grid(rows.steps, rows.z - level, int(rows.steps[0]) - 1)
        outputs: Floats = level[0] + self.predictor.simulate(
            theta, np.nan_to_num(forward_fill(readings[:, 1:])), intercept
        )
        return outputs[indices]

    def linearize_sample(self, theta: Floats, intercept: float, reading: Floats) -> tuple[float, float, Floats] | None:
        """The fast path for the next step's `reading`: return (error, pseudo-error, eta) and advance the state.

        Returns None, without advancing, if a transient, a missing value or an outlier requires `linearize_rows`.
        """
        if not self._is_steady or self._last_step is None:
            return None
        centred = reading - self.level
        if not math.hypot(*centred.tolist()) < MAX_MAGNITUDE:
            return None
        error, eta, state = self.predictor.step(theta, self._filter_state, centred)
        error = pseudo_error = error - intercept
        if self._huber is not None:
            if abs(error) > self._huber.outlier_threshold[0]:
                return None
            pseudo_error = self._huber.compute_pseudo_errors(np.array(error)).item()
            self._buffered_errors.append(error)
            if len(self._buffered_errors) >= _RESCALE_INTERVAL:
                self._flush_buffered_errors()
                self._huber = HuberLoss(self._recent_errors)
        self._filter_state, self._last_reading = state, centred
        self._last_step += 1
        return error, pseudo_error, eta

    def linearize_rows(self, rows: Rows, coefficients: Floats, intercept: Floats | None) -> LinearizedRows:
        """Linearize `rows` at `coefficients` and advance the filter. An `intercept` of None is estimated."""
        theta = coefficients[:, 0]
        readings, indices = self._centre_on_grid(rows.steps, rows.z)
        missing = np.isnan(readings)
        missing_outputs, is_complete = missing[:, 0], not missing.any()
        if not is_complete:
            readings = forward_fill(np.vstack([self._last_reading, readings]))[1:]
        self._last_reading = readings[-1].copy()
        errors, eta, state = self.predictor.run(theta, self._filter_state, readings)
        self.last_eta = eta[-1].copy()

        events, imputable = np.zeros((JUMP + 1, len(readings)), bool), missing_outputs & self._has_output_feedback
        if not is_complete:
            run_lengths = count_steps_since_events(~missing_outputs[None], np.array([self._missing_run_length]))[0]
            events[UNKNOWN_OUTPUT] = imputable & (run_lengths > _MAX_IMPUTED_STEPS)
            events[FILLED_INPUT] = missing[:, 1:].any(axis=1)
        self._missing_run_length = 0 if is_complete else int(run_lengths[-1])
        if intercept is None:
            intercept = self._estimate_intercept(errors, self._weighter.preview_weights(theta, events, missing_outputs))
        errors = errors - intercept
        predictions, loss_errors = readings[:, 0] + self.level[0] - errors, errors
        imputed = imputable & ~events[UNKNOWN_OUTPUT]
        if imputation := self._impute_outputs(theta, errors, imputed, missing_outputs):
            events[JUMP] = imputation.jumps
        usable, weights = self._weighter.weigh_rows(theta, events, missing_outputs)
        if imputation:
            predictions += errors - imputation.causal_errors
            readings[:, 0] -= imputation.corrections
            _, eta, state = self.predictor.run(theta, self._filter_state, readings)
            errors, eta, error_scales = self._whitener.whiten_errors(
                theta, imputed, imputation.outliers, imputation.errors, eta
            )
            weights[imputation.outliers] = 0
            # With this factor, the mean squared error ranks estimates in the same order as the likelihood.
            loss_errors = errors * np.exp(weights @ np.log(error_scales) / (weights.sum() or 1.0))
        if self._is_robust:
            self._update_scale(
                (np.where(imputation.outliers, imputation.errors, errors) if imputation else errors)[~missing_outputs]
            )
        self._filter_state = state
        self._is_steady = (
            self._weighter.is_steady
            and self._whitener.is_idle
            and not (self._pending_outlier or self._missing_run_length)
        )

        z = np.empty((len(errors), 1 + len(theta)))
        z[:, 1:] = eta
        z[:, 0] = (
            eta @ theta + intercept + (errors if self._huber is None else self._huber.compute_pseudo_errors(errors))
        )
        return LinearizedRows(
            rows.steps,
            z[indices],
            weights[indices],
            loss_errors[indices, None],
            usable[indices],
            intercept,
            predictions[indices, None],
        )

    def _centre_on_grid(self, steps: Steps, values: Floats) -> tuple[Floats, Steps | slice]:
        """Return `_expand_to_grid` of `values` minus `level`. Initializes `level`, and advances the last step."""
        if math.isnan(self.level.sum()):
            self.level = np.where(np.isnan(self.level), _compute_medians(values), self.level)
        previous_step = int(steps[0]) - 1 if self._last_step is None else self._last_step
        self._last_step = int(steps[-1])
        return _expand_to_grid(steps, values - self.level, previous_step)

    def _estimate_intercept(self, errors: Floats, weights: Floats) -> Floats:
        """Return the location of the `errors` whose `weights` are at least a tenth of the maximum."""
        if not (self._is_centred and weights.any()):
            return np.zeros(1)
        return estimate_location(errors[weights >= 0.1 * weights.max(), None], self._is_robust)

    def _flush_buffered_errors(self) -> None:
        if self._buffered_errors:
            self._recent_errors = np.append(self._recent_errors, self._buffered_errors)[-SCALE_WINDOW_LENGTH:, None]
            self._buffered_errors = []

    def _prepend_recent_errors(self, errors: Floats) -> Floats:
        self._flush_buffered_errors()
        return np.append(self._recent_errors, errors)[-max(SCALE_WINDOW_LENGTH, len(errors)) :, None]

    def _update_scale(self, errors: Floats) -> None:
        recent_errors = self._prepend_recent_errors(errors)
        self._recent_errors = recent_errors[-SCALE_WINDOW_LENGTH:]
        self._huber = HuberLoss(recent_errors) if len(recent_errors) else None

    def _compute_outlier_threshold(self, errors: Floats) -> float:
        """Return the outlier threshold that would apply after `errors`; infinity for the squared loss."""
        if self._is_robust and len(recent_errors := self._prepend_recent_errors(errors)):
            return float(HuberLoss(recent_errors).outlier_threshold[0])
        return np.inf

    def _impute_outputs(
        self, theta: Floats, errors: Floats, imputed: Flags, missing_outputs: Flags
    ) -> Imputation | None:
        """Impute the missing outputs and spikes in `errors`; return None if there are none and the whitener is idle."""
        if not self._has_output_feedback:
            return None
        is_present, pending_outlier = ~missing_outputs, self._pending_outlier
        threshold = self._compute_outlier_threshold(errors[is_present])
        if self._whitener.is_idle and not (pending_outlier or imputed.any() or np.abs(errors).max() > threshold):
            return None
        response = self.predictor.compute_impulse_response(theta, len(errors) + 1)[0]
        imputation = impute_outputs(errors, response, imputed, missing_outputs, threshold, pending_outlier)
        # The responses to spikes inflate the error scale and mask smaller spikes, so repeat with the lower threshold.
        while (new_threshold := self._compute_outlier_threshold(imputation.errors[is_present])) < 0.8 * threshold:
            threshold = new_threshold
            imputation = impute_outputs(errors, response, imputed, missing_outputs, threshold, pending_outlier)
        if imputation.pending_was_spike:
            impulse = np.eye(len(self.level))[0]
            impulse_state = self.predictor.step(theta, self.predictor.rest(), impulse)[2]
            self._filter_state = self._filter_state - pending_outlier * impulse_state
        self._pending_outlier = imputation.pending_outlier
        return imputation


def count_warmup_rows(sample_count: int) -> int:
    """Return how many of `sample_count` initial samples a score excludes, because of the initial transient."""
    return min(sample_count // 10, 100)


def _expand_to_grid(steps: Steps, values: Floats, previous_step: int) -> tuple[Floats, Steps | slice]:
    """Return (`values` with a NaN row for each step skipped since `previous_step`, the original rows' indices)."""
    if steps[-1] - previous_step == len(steps):
        return values, slice(None)
    indices = np.minimum(np.diff(steps, prepend=previous_step), _MAX_GAP_STEPS).cumsum() - 1
    readings = np.full((indices[-1] + 1, values.shape[1]), np.nan)
    readings[indices] = values
    return readings, indices


def _remove_spikes(values: Floats) -> Floats:
    """Return `values` with output spikes replaced by a median of three, which suffices for an initial estimate."""
    deviations = values[1:-1, :1] - np.median([values[:-2, :1], values[1:-1, :1], values[2:, :1]], axis=0)
    despiked = values.copy()
    despiked[1:-1, :1] -= deviations * (np.abs(deviations) > HuberLoss(deviations).outlier_threshold)
    return despiked


def _compute_medians(values: Floats) -> Floats:
    return np.array(
        [np.median(present) if len(present := column[~np.isnan(column)]) else np.nan for column in values.T]
    )
