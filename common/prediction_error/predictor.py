"""The base class for filters that compute a prediction and its gradient."""

import math
from abc import ABC, abstractmethod

import numpy as np

from cofit.common.readings import Floats

MAX_RADIUS = 0.9995
"""The model set (M1) contains the predictors whose poles all have at most this magnitude."""
MAX_MAGNITUDE = 1e100
"""The bound on readings and on the norm of theta. It makes the model set compact, and is large enough for any unit."""


class Predictor(ABC):
    """xi(t+1) = A(theta) xi(t) + B(theta) z(t), from which the prediction and eta follow.

    A reading z is [y, u1, u2, ...]. The filter must be linear in its state and the readings, and a prediction must
    not depend on the y that it predicts. eta is the search vector: for Gauss-Newton, the prediction's gradient.
    """

    inputs: int
    """The number of inputs."""

    memory = (1, 1)
    """The number of steps for which (an output, an input) enters the prediction directly."""

    @abstractmethod
    def rest(self) -> Floats:
        """Return the state before the first reading: a vector of zeros."""

    @abstractmethod
    def step(self, theta: Floats, state: Floats, reading: Floats) -> tuple[float, Floats, Floats]:
        """Return (y - prediction, eta, next state) for `reading`. Must not modify its arguments."""

    @abstractmethod
    def radius(self, theta: Floats) -> float:
        """Return the spectral radius of A(`theta`)."""

    def is_stable(self, theta: Floats) -> bool:
        return self.radius(theta) <= MAX_RADIUS

    def contains(self, theta: Floats) -> bool:
        """Return whether `theta` is in the model set."""
        return math.hypot(*theta.tolist()) <= MAX_MAGNITUDE and self.is_stable(theta)

    def run(self, theta: Floats, state: Floats, readings: Floats) -> tuple[Floats, Floats, Floats]:
        """Apply `step` to each of `readings` at a fixed `theta`, and return (errors, eta, final state)."""
        errors, eta = np.empty(len(readings)), np.empty((len(readings), len(theta)))
        for index, reading in enumerate(readings):
            errors[index], eta[index], state = self.step(theta, state, reading)
        return errors, eta, state

    def compute_impulse_response(self, theta: Floats, length: int) -> tuple[Floats, Floats]:
        """Return (errors, eta) for `length` steps after a unit impulse in the output."""
        impulse = np.zeros((length, 1 + self.inputs))
        impulse[0, 0] = 1
        return self.run(theta, self.rest(), impulse)[:2]

    def simulate(self, theta: Floats, inputs: Floats, error: float = 0.0) -> Floats:
        """Return the output for `inputs` from a zero state. `error` is a constant prediction error, which models an
        offset.
        """
        state, outputs = self.rest(), np.empty(len(inputs))
        for index, reading in enumerate(np.column_stack([np.zeros(len(inputs)), inputs])):
            outputs[index] = reading[0] = error - self.step(theta, state, reading)[0]
            state = self.step(theta, state, reading)[2]
        return outputs

    def guess(self, readings: Floats) -> Floats | None:
        """Return an initial theta estimated from `readings`, which are centred on their operating point, or None."""
        return None
