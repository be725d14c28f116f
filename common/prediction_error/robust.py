"""The Huber loss for model kinds that are linear in their coefficients."""

from collections.abc import Sequence

import numpy as np

from cofit.common.estimation.rows import Rows, Term
from cofit.common.prediction_error.huber import SCALE_WINDOW_LENGTH, HuberLoss, estimate_location
from cofit.common.prediction_error.linearization import LinearizedRows
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable


class HuberLinearizer(Checkpointable):
    """A Linearizer that replaces errors by Huber pseudo-errors, and excludes rows with a spike among their lags.

    Such a row has a wrong regressor, which no loss function of the error can compensate for.
    """

    checkpoint_layout = ("_steps", "_errors")

    def __init__(self, terms: Sequence[Term], output_count: int, has_intercept: bool) -> None:
        self._output_count, self._has_intercept = output_count, has_intercept
        self._lags = np.array([term.lag if term.column < output_count else 0 for term in terms])
        self._steps: Steps = np.empty(0, np.int64)
        self._errors = np.empty((0, output_count))

    def compute_initial_guesses(self, rows: Rows) -> list[Floats]:
        return []

    def linearize_rows(self, rows: Rows, coefficients: Floats, intercept: Floats | None) -> LinearizedRows:
        output_count, z = self._output_count, rows.z.copy()
        fitted = z[:, output_count : output_count + len(coefficients)] @ coefficients
        if intercept is None:
            intercept = (
                estimate_location(z[:, :output_count] - fitted, is_robust=True)
                if self._has_intercept
                else np.zeros(output_count)
            )
        fitted += intercept
        errors = z[:, :output_count] - fitted
        steps, recent_errors = np.concatenate([self._steps, rows.steps]), np.concatenate([self._errors, errors])
        self._steps, self._errors = steps[-SCALE_WINDOW_LENGTH:], recent_errors[-SCALE_WINDOW_LENGTH:]
        loss = HuberLoss(recent_errors[-max(SCALE_WINDOW_LENGTH, len(rows)) :])
        z[:, :output_count] = fitted + loss.compute_pseudo_errors(errors)
        weights = self._compute_spike_weights(steps, recent_errors, loss, coefficients)[-len(rows) :]
        return LinearizedRows(rows.steps, z, weights, errors, np.ones(len(rows), bool), intercept, fitted)

    def _compute_spike_weights(self, steps: Steps, errors: Floats, huber: HuberLoss, coefficients: Floats) -> Floats:
        """Return a weight for each of `steps`: 0 if the row has a spike among its lags, otherwise 1.

        An outlier is a spike (an additive outlier) unless the first row that has it as a regressor confirms it.
        """
        weights, lags = np.ones(len(steps)), self._lags[: len(coefficients)]
        excess = errors * (np.abs(errors) > huber.outlier_threshold)
        if not (lags.any() and excess.any()):
            return weights
        first_lag, outliers = lags[0], np.flatnonzero(excess.any(axis=1))
        next_indices = np.minimum(steps.searchsorted(steps[outliers] + first_lag), len(steps) - 1)
        scaled_errors = errors[next_indices] / huber.outlier_threshold
        corrected_errors = (
            scaled_errors + excess[outliers] @ coefficients[: self._output_count] / huber.outlier_threshold
        )
        # An undetected spike has high leverage, so an outlier is retained only if the next row clearly confirms it.
        is_confirmed = ((corrected_errors**2).sum(axis=1) > (scaled_errors**2).sum(axis=1)) & (
            np.abs(scaled_errors) <= 1
        ).all(axis=1)
        is_spike = (steps[next_indices] != steps[outliers] + first_lag) | ~is_confirmed
        # An outlier with another outlier among its lags may be caused by an undetected spike.
        weights[outliers[1:][np.diff(steps[outliers]) <= lags.max()]] = 0
        for spike_step in steps[outliers[is_spike]].tolist():
            weights[
                steps.searchsorted(spike_step + first_lag) : steps.searchsorted(spike_step + lags.max(), "right")
            ] = 0
        return weights
