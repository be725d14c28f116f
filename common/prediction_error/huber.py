"""The pseudo-Huber loss l(e) = k^2 (sqrt(1 + (e/k)^2) - 1), with k proportional to a robust scale of the errors."""

import numpy as np

from cofit.common.readings import Floats

_TUNING_CONSTANT = 1.287  # 95% as efficient as least squares when the noise is Gaussian
_NORMAL_MAD = 0.6745
_OUTLIER_DEVIATIONS = 3.5
SCALE_WINDOW_LENGTH = 256
"""The number of recent errors from which the scale is estimated."""


class HuberLoss:
    """The loss scaled to `errors`, which has one column per output."""

    def __init__(self, errors: Floats) -> None:
        magnitudes = np.sort(np.abs(errors), axis=0)
        # Exact zeros, such as rainfall on dry days, carry no information on the scale and are excluded from the
        # median.
        median_index = (len(magnitudes) + (magnitudes == 0).sum(axis=0)) // 2
        scale = np.maximum(
            magnitudes[np.minimum(median_index, len(magnitudes) - 1), np.arange(magnitudes.shape[1])], 1e-140
        )
        self._transition = _TUNING_CONSTANT / _NORMAL_MAD * scale
        self._curvature = (np.hypot(1, errors / self._transition) ** -3).mean(axis=0)
        self.outlier_threshold: Floats = _OUTLIER_DEVIATIONS / _NORMAL_MAD * scale
        """An error of larger magnitude is an outlier."""

    def compute_pseudo_errors(self, errors: Floats) -> Floats:
        """Return l'(`errors`) / mean(l''). Least squares on these gives Newton's step and its covariance."""
        pseudo_errors: Floats = errors / (np.hypot(1, errors / self._transition) * self._curvature)
        return pseudo_errors


def estimate_location(errors: Floats, is_robust: bool) -> Floats:
    """Return the mean of each column of `errors`, or its Huber M-estimate if `is_robust` is true."""
    centre: Floats = np.median(errors, axis=0) if is_robust else errors.mean(axis=0)
    if is_robust:
        loss = HuberLoss(errors - centre)
        for _ in range(2):
            centre = centre + loss.compute_pseudo_errors(errors - centre).mean(axis=0)
    return centre
