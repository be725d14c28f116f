"""x(t+1) = A x + B u + K e, y = C x + D u + e, with matrices that are the user's function of theta."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cofit.common.errors import InputError
from cofit.common.prediction_error.predictor import Predictor
from cofit.common.readings import Floats

MatrixFunction = Callable[[Floats], Sequence[ArrayLike]]
_RELATIVE_STEP = 6e-6  # The cube root of machine epsilon, which is optimal for central differences.


class StateSpacePredictor(Predictor):
    """The predictor of an innovations-form model. Its state holds x and the derivative of x by each entry of theta."""

    def __init__(self, matrices: MatrixFunction, theta: Floats) -> None:
        self._matrices = matrices
        self._theta_scale = np.where(theta == 0, 1.0, np.abs(theta))
        initial_matrices = [np.asarray(matrix, float) for matrix in matrices(theta.copy())]
        if len(initial_matrices) != 5:
            raise InputError(
                f"matrices: the function returned {len(initial_matrices)} matrices; return (A, B, C, D, K)"
            )
        a, b, c, d, k = initial_matrices
        state_count = len(np.atleast_1d(a))
        self._state_count, self.inputs = state_count, b.size // state_count
        if (a.size, b.size, c.size, k.size) != (
            state_count**2,
            state_count * self.inputs,
            state_count,
            state_count,
        ) or d.size not in (
            1,
            self.inputs,
        ):
            shapes = ", ".join(str(matrix.shape) for matrix in initial_matrices)
            raise InputError(
                f"matrices: A, B, C, D and K have the shapes {shapes}; "
                "for n states, m inputs and one output they must be (n, n), (n, m), (1, n), (1, m) and (n, 1)"
            )
        self._cache: tuple[bytes, Floats, Floats] | None = None

    def _build_system(self, theta: Floats) -> Floats:
        """Return the matrix that maps [x, y, u] to [next x, prediction] at `theta`."""
        state_count = self._state_count
        a, b, c, d, k = self._matrices(theta.copy())
        system = np.zeros((state_count + 1, state_count + 1 + self.inputs))
        system[:state_count, :state_count] = np.reshape(a, (state_count, state_count))
        system[:state_count, state_count + 1 :] = np.reshape(b, (state_count, self.inputs))
        system[state_count, :state_count], system[state_count, state_count + 1 :] = np.ravel(c), np.ravel(d)
        system[:state_count] -= np.outer(np.ravel(k), system[state_count])
        system[:state_count, state_count] = np.ravel(k)
        return system

    def _get_system_and_derivatives(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return the system matrix and its central differences by each entry of `theta`. The last result is cached."""
        if self._cache is None or self._cache[0] != theta.tobytes():
            perturbations = _RELATIVE_STEP * np.maximum(np.abs(theta), self._theta_scale)
            derivatives = [
                self._build_system(theta + perturbation) - self._build_system(theta - perturbation)
                for perturbation in np.diag(perturbations)
            ]
            self._cache = (
                theta.tobytes(),
                self._build_system(theta),
                np.array(derivatives) / (2 * perturbations[:, None, None]),
            )
        return self._cache[1:]

    def rest(self) -> Floats:
        return np.zeros((1 + len(self._theta_scale)) * self._state_count)

    def step(self, theta: Floats, state: Floats, reading: Floats) -> tuple[float, Floats, Floats]:
        system, derivatives = self._get_system_and_derivatives(theta)
        states = state.reshape(-1, self._state_count)
        next_states = states @ system[:, : self._state_count].T
        next_states[0] += system[:, self._state_count :] @ reading
        next_states[1:] += derivatives @ np.concatenate((states[0], reading))
        return float(reading[0] - next_states[0, -1]), next_states[1:, -1], next_states[:, :-1].ravel()

    def radius(self, theta: Floats) -> float:
        closed_loop = self._build_system(theta)[: self._state_count, : self._state_count]
        return float(np.abs(np.linalg.eigvals(closed_loop)).max()) if np.isfinite(closed_loop).all() else np.inf
