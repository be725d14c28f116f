"""Anti-windup: under forgetting, preserves the coefficients of directions that are no longer excited."""

from dataclasses import dataclass, field

import numpy as np

from cofit.common.estimation.cholesky import is_positive_definite
from cofit.common.readings import Floats, Steps

REGULARIZER_FRACTION = 0.01
_MAX_GROWTH_RATIO = 10.0


@dataclass(slots=True)
class AntiWindupRegularizer:
    """Holds S, the running mean of the information matrix G.

    While G is below REGULARIZER_FRACTION * S in some direction, callers solve G + REGULARIZER_FRACTION * S.
    """

    mean: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    steps: int = 0
    series: Steps = field(default_factory=lambda: np.zeros(0, np.int64))
    """The signal index of each column, as set by `resize_columns`."""

    def update(self, scatter: Floats, steps: int = 1) -> None:
        """Add `scatter` (G) to the running mean with weight `steps`.

        A sudden increase is clipped to _MAX_GROWTH_RATIO, because it would dominate S and freeze the estimate.
        """
        mean_diagonal = self.mean.diagonal()
        if len(self.series):
            # A high lag has few samples at first, so compare it with the largest entry of the same signal. Otherwise
            # its normal growth would be clipped as a spike, and S would not grow.
            max_diagonal = np.zeros(self.series.max() + 1)
            np.maximum.at(max_diagonal, self.series, mean_diagonal)
            mean_diagonal = max_diagonal[self.series]
        growth_ratio = np.divide(
            scatter.diagonal(), mean_diagonal, out=np.zeros(len(mean_diagonal)), where=mean_diagonal > 0
        ).max()
        self.steps += steps
        gain = steps / self.steps
        self.mean = (1 - gain) * self.mean + (gain * _MAX_GROWTH_RATIO / max(growth_ratio, _MAX_GROWTH_RATIO)) * scatter

    def resize_columns(self, series: Steps) -> None:
        """Resize S to one column per entry of `series`, which gives each column's signal index.

        A new lag gets the diagonal entry of its signal, which regularizes it toward 0 at that signal's scale.
        """
        common_width = min(len(self.mean), len(series))
        scale = dict(zip(series[:common_width].tolist(), self.mean.diagonal(), strict=False))
        resized = np.diag([scale.get(signal, 0.0) for signal in series.tolist()])
        resized[:common_width, :common_width] = self.mean[:common_width, :common_width]
        self.mean, self.series = resized, series

    def compute_regularizer(self, scatter: Floats, outputs: int) -> Floats | None:
        """Return the matrix to add to `scatter` before solving, or None if every direction is still excited.

        `scatter` is a leading block of G whose first `outputs` columns are outputs.
        """
        regularizer = REGULARIZER_FRACTION * self.mean[: len(scatter), : len(scatter)]
        margin = scatter[outputs:, outputs:] - regularizer[outputs:, outputs:]
        if is_positive_definite(margin):
            return None
        # Terms that were always collinear have no estimate to preserve, and must not bias the other terms.
        if is_positive_definite(margin + np.diag(1e-10 * scatter.diagonal()[outputs:] + 1e-300)):
            return None
        return regularizer
