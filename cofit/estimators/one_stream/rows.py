"""Predicts one row at a time: the covariance recursion (13) and (15), in three BLAS calls."""

import numpy as np
from scipy.linalg.blas import ddot, dgemm, dgemv, dger

from cofit.common.readings import Floats
from cofit.estimators.one_stream.normal_equations import MAX_LEVERAGE, NormalEquations, compute_noise_floor


class RowRecursion:
    """Stores [Theta'; P]: one product gives the prediction and the gain, and one rank-1 update corrects both."""

    def __init__(self, equations: NormalEquations, forgetting: float) -> None:
        output_count, term_count = equations.output_count, equations.term_count
        self._output_count, self._term_count, self._forgetting = output_count, term_count, forgetting
        self._state = np.asfortranarray(
            np.concatenate([equations.theta.T, equations.factor.compute_inverse(term_count)])
        )
        self._mean = equations.x_mean if equations.intercept_count else None
        self._state[:output_count, 0] += equations.y_mean  # y_mean is 0 without an intercept.
        self._variance = forgetting
        """The inverse of the next row's weight. Increasing the weights avoids dividing P by the forgetting factor."""
        self._phi = np.ones(term_count)
        self._centred = self._phi[1:]
        self._product = np.zeros(output_count + term_count)
        self._gain = self._product[output_count:]
        self._left, self._right = self._product[:, None], self._gain[None, :]
        self._null_directions = equations.null_directions.copy() if len(equations.null_directions) else None
        self._squares = equations.normal.diagonal().copy()
        self._noise_floor = compute_noise_floor(equations.null_directions, self._squares)
        self.is_exact = True
        """If false, the recursion must be recreated from newly solved normal equations."""

    def predict(self, x: Floats) -> Floats:
        theta = self._state[: self._output_count].T
        result: Floats = x @ theta if self._mean is None else (x - self._mean) @ theta[1:] + theta[0]
        return result

    def update(self, x: Floats, y: float | Floats) -> float | Floats:
        """Learn the row (`x`, `y`) and return its a priori prediction, which is a float if `y` is.

        BLAS arguments are positional, because keyword arguments are 20% slower.
        """
        product = self._product
        if self._mean is not None:
            np.subtract(x, self._mean, self._centred)
            x = self._phi
        dgemv(1.0, self._state, x, 0.0, product, 0, 1, 0, 1, 0, 1)
        prediction_variance = ddot(x, self._gain)
        prediction: float | Floats
        if isinstance(y, float):
            prediction = product.item(0)
            product[0] = prediction - y
        else:
            prediction = product[: self._output_count].copy()
            product[: self._output_count] -= y
        variance = self._variance
        self._variance = variance * self._forgetting
        if self._null_directions is None or not self._identify_term(
            x, self._null_directions, prediction_variance + variance
        ):
            if 0.0 <= prediction_variance < MAX_LEVERAGE * variance:
                dgemm(-1.0 / (prediction_variance + variance), self._left, self._right, 1.0, self._state, 0, 0, 1)
            else:
                self.is_exact = False
        return prediction

    def _identify_term(self, phi: Floats, null_directions: Floats, variance: float) -> bool:
        """If `phi` excites one of `null_directions`, add that term, fit the row exactly and return True.

        This is the limit of the standard update as the prior variance in that direction tends to infinity.
        """
        self._squares += phi * phi
        components = null_directions @ phi
        if not np.count_nonzero(abs(components) > self._noise_floor):
            return False
        self._noise_floor = compute_noise_floor(null_directions, self._squares)
        is_excited = abs(components) > self._noise_floor
        first_excited = int(is_excited.argmax())
        if not is_excited[first_excited]:
            return False
        gain = null_directions[first_excited] / components[first_excited]
        left = np.array([self._product, np.concatenate([np.zeros(self._output_count), gain])])
        right = np.array([gain, self._gain - variance * gain])
        dgemm(-1.0, left.T, right.T, 1.0, self._state, 0, 1, 1)
        dger(-1.0, gain, components[first_excited:], 1, 1, null_directions[first_excited:].T, 0, 0, 1)
        null_directions[1 : first_excited + 1], self._noise_floor[1 : first_excited + 1] = (
            null_directions[:first_excited],
            self._noise_floor[:first_excited],
        )
        self._null_directions, self._noise_floor = null_directions[1:], self._noise_floor[1:]
        # Elimination without pivoting is unstable, so solve again once all terms are identified.
        self.is_exact = len(null_directions) > 1
        return True
