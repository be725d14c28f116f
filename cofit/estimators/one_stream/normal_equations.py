"""The factorized normal equations at one step, from which the next rows are predicted."""

from functools import cached_property

import numpy as np

from cofit.common.estimation.cholesky import MAX_INFLATION, factorize_information
from cofit.common.estimation.moments import Moments
from cofit.common.readings import Floats

MAX_LEVERAGE = 1e5
"""A row's leverage multiplies the rounding error of later predictions, so above this the equations are solved again."""


class NormalEquations:
    """The normal equations in the regressors phi: x minus its mean, preceded by a 1 if there is an intercept."""

    def __init__(self, moments: Moments, scatter: Floats, output_count: int, intercept: bool) -> None:
        """`scatter` is the scatter matrix of `moments` plus any prior and regularizer."""
        self.output_count, self.intercept_count = output_count, int(intercept)
        self.x_mean, self.y_mean = moments.mean[output_count:], moments.mean[:output_count]
        self.term_count = self.intercept_count + len(self.x_mean)
        self.normal = np.zeros((self.term_count, self.term_count + output_count))
        """The sums of phi [phi; y]'."""
        self.normal[0, 0] = moments.weight
        self.normal[self.intercept_count :, self.intercept_count : self.term_count] = scatter[
            output_count:, output_count:
        ]
        self.normal[self.intercept_count :, self.term_count :] = scatter[output_count:, :output_count]
        self.factor = factorize_information(self.normal[:, : self.term_count])

    @cached_property
    def theta(self) -> Floats:
        return self.factor.solve_backward(self.factor.solve_forward(self.normal[:, self.term_count :]))

    @cached_property
    def null_directions(self) -> Floats:
        """One row per unidentified term: a direction that is orthogonal to all rows so far."""
        unidentified = np.flatnonzero(~self.factor.identified)
        if not len(unidentified):
            return np.empty((0, self.term_count))
        directions = -self.factor.solve_backward(self.factor.solve_forward(self.normal[:, unidentified])).T
        directions[np.arange(len(unidentified)), unidentified] = 1.0
        return directions


def compute_noise_floor(null_directions: Floats, squares: Floats) -> Floats:
    """Return the smallest component along each of `null_directions` that identifies its term.

    `squares` holds each regressor's sum of squares. The threshold matches that of `factorize_information`.
    """
    noise_floor: Floats = np.sqrt(np.vecdot(null_directions**2, squares) / MAX_INFLATION)
    return noise_floor
