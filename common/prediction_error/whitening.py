"""Removes the effect of missing outputs and outliers from the subsequent prediction errors.

Such an output has an unknown error d, which adds d times the filter's impulse response g to the later errors.
So the errors have the covariance I + k G G', with a column of G for each such output and k large. Dividing by its
Cholesky factor gives the innovations that a Kalman filter would.

The estimate is unbiased if eta is uncorrelated with them. Past errors are not, since k only approximates the variance
of an outlier's d. Past innovations are, for any d, so they replace the errors in eta.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import lapack

from cofit.common.prediction_error.filters import apply_inverse_filter
from cofit.common.prediction_error.predictor import Predictor
from cofit.common.prediction_error.transient_weights import Flags
from cofit.common.readings import Floats
from cofit.common.storage.checkpoint import Checkpointable

_DIFFUSE_VARIANCE = 1e4
_MAX_RESPONSE_LENGTH = 64
_MIN_HISTORY_LENGTH = 16
_MAX_POLE_RADIUS = 0.9


class ErrorWhitener(Checkpointable):
    """Converts prediction errors to innovations while the response to an imputed output or an outlier lasts."""

    checkpoint_layout = "_history"

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._history: Floats | None = None
        """The latest steps as rows [is unknown, is outlier, error, eta], or None when no response is active."""

    @property
    def is_idle(self) -> bool:
        return self._history is None

    def whiten_errors(
        self, theta: Floats, imputed: Flags, outliers: Flags, errors: Floats, eta: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return (innovations, whitened eta, each error's standard deviation relative to the noise); update the
        history.

        The standard deviations treat `outliers` as missing. Otherwise k would penalize every model with output
        feedback.
        """
        history = np.column_stack([imputed | outliers, outliers, errors * ~(imputed | outliers), eta])
        history = history if self._history is None else np.vstack([self._history, history])
        response, eta_response = self._predictor.compute_impulse_response(theta, _MAX_RESPONSE_LENGTH)
        length = int(np.flatnonzero(np.abs(response) > 1e-3)[-1]) + 1
        response = response[:length]
        products = sliding_window_view(np.append(response, np.zeros(length - 1)), length) * response
        band = _DIFFUSE_VARIANCE * products @ _build_lag_matrix(history[:, 0], length).T
        band[0] += 1
        factor = missing_factor = lapack.dpbtrf(band, lower=1)[0]
        if history[:, 1].any():
            # An outlier may be in the noise itself, so its error carries no information on d.
            band[0] += _DIFFUSE_VARIANCE * history[:, 1]
            factor = lapack.dpbtrf(band, lower=1)[0]
        innovations = lapack.dtbtrs(factor, history[:, 2], uplo="L")[0]
        corrected_eta = history[:, 3:] - _build_lag_matrix(
            history[:, 2] - innovations, length
        ) @ _compute_error_response(response, eta_response[:length])
        self._history = history[-max(2 * length, _MIN_HISTORY_LENGTH) :].copy() if history[-length:, 0].any() else None
        new_steps = slice(-len(errors), None)
        return (
            innovations[new_steps],
            lapack.dtbtrs(factor, corrected_eta, uplo="L")[0][new_steps],
            missing_factor[0, new_steps],
        )


def _build_lag_matrix(signal: Floats, lags: int) -> Floats:
    return sliding_window_view(np.append(np.zeros(lags - 1), signal), lags)[:, ::-1]


def _compute_error_response(response: Floats, eta_response: Floats) -> Floats:
    """Return the response of eta to a unit error, given the responses of the error and of eta to a unit output.

    It includes the model's own dynamics, so it is damped to decay even if the model is unstable.
    """
    lags = np.arange(len(response))
    model_response = np.nan_to_num(apply_inverse_filter(np.eye(1, _MAX_RESPONSE_LENGTH)[0], response), nan=np.inf)
    growth = np.abs(model_response[-_MIN_HISTORY_LENGTH:]).max() ** (1 / _MAX_RESPONSE_LENGTH)
    damping = (_MAX_POLE_RADIUS / max(growth, _MAX_POLE_RADIUS)) ** lags
    band = np.repeat([response * damping], len(lags), axis=0).T
    error_response: Floats = lapack.dtbtrs(band, eta_response * damping[:, None], uplo="L")[0]
    return error_response
