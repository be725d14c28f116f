"""The form that every model kind shares: A(q) y = B(q)/F(q) u + C(q)/D(q) e + k."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from cofit.common.estimation.rows import Term
from cofit.common.prediction_error.filters import apply_inverse_filter
from cofit.common.readings import Floats

UNIT_POLYNOMIAL = np.ones(1)


@dataclass(frozen=True)
class Equation:
    """A model's polynomials, each with the lag as its first axis. C, D and F are 1 if there are several outputs."""

    a: Floats
    """Shape (lags, outputs, outputs)."""
    b: Floats
    """Shape (lags, outputs, inputs), where the inputs are those of `Model.transform_inputs`."""
    c: Floats
    d: Floats
    f: list[Floats]
    """One denominator per input."""

    @classmethod
    def from_terms(cls, terms: Sequence[Term], coefficients: Floats, input_count: int) -> Self:
        """Build the equation of a regression on `terms`, whose `coefficients` have shape (terms, outputs)."""
        output_count = coefficients.shape[1]
        lags, columns = [term.lag for term in terms], [term.column for term in terms]
        table = np.zeros((1 + max(lags), output_count, output_count + input_count))
        table[lags, :, columns] = coefficients
        max_output_lag = max((term.lag for term in terms if term.column < output_count), default=0)
        a = -table[: 1 + max_output_lag, :, :output_count]
        a[0] = np.eye(output_count)
        return cls(a, table[:, :, output_count:], UNIT_POLYNOMIAL, UNIT_POLYNOMIAL, [UNIT_POLYNOMIAL] * input_count)

    @property
    def has_input_poles(self) -> bool:
        """Whether any F differs from 1, so that the response depends on all earlier inputs."""
        return any(len(f) > 1 for f in self.f)

    def compute_input_response(self, inputs: Floats) -> Floats:
        """Return B/F u for each row of `inputs`, starting in the steady state of the first row."""
        if not self.has_input_poles:
            return apply_polynomial(self.b, inputs)
        total = np.zeros(len(inputs))
        for index, f in enumerate(self.f):
            forced = apply_polynomial(self.b[:, :, index, None], inputs[:, index, None])[:, 0]
            total += forced[0] / f.sum() + apply_inverse_filter(forced - forced[0], f)
        return total[:, None]

    def build_state_space(self, include_noise: bool) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the observer form (A, B, C, D) without k. With `include_noise`, e follows u among the inputs."""
        output_count, d = self.a.shape[1], self.d if include_noise else UNIT_POLYNOMIAL
        numerators = [
            multiply_polynomials(self.b[:, :, index], d, *self.f[:index], *self.f[index + 1 :])
            for index in range(len(self.f))
        ]
        if include_noise:
            numerators += [multiply_polynomials(unit[None], self.c, *self.f) for unit in np.eye(output_count)]
        denominators = np.moveaxis(multiply_polynomials(self.a, d, *self.f), 2, 0)
        stacked = stack_polynomials([*denominators, *numerators], min_length=2)
        denominator, numerator = stacked[1:, :, :output_count].reshape(-1, output_count), stacked[:, :, output_count:]
        transition = np.eye(len(denominator), k=output_count)
        transition[:, :output_count] = -denominator
        gain = numerator[1:].reshape(len(denominator), -1) - denominator @ numerator[0]
        return transition, gain, np.eye(output_count, len(denominator)), numerator[0]


def apply_polynomial(polynomial: Floats, signals: Floats) -> Floats:
    """Return polynomial(q) signals for a matrix `polynomial`. Earlier rows are taken to equal the first row."""
    padded = np.concatenate([np.repeat(signals[:1], len(polynomial), axis=0), signals])
    total = np.zeros((len(signals), polynomial.shape[1]))
    for lag in np.flatnonzero(polynomial.any(axis=(1, 2))):
        total += padded[len(polynomial) - lag :][: len(signals)] @ polynomial[lag].T
    return total


def multiply_polynomials(polynomial: Floats, *factors: Floats) -> Floats:
    """Multiply `polynomial`, whose coefficients may be vectors or matrices, by the scalar polynomials `factors`."""
    factor = reduce(np.convolve, factors)
    product = np.zeros((len(polynomial) + len(factor) - 1, *polynomial.shape[1:]))
    for lag, coefficient in enumerate(factor):
        product[lag : lag + len(polynomial)] += coefficient * polynomial
    return product


def stack_polynomials(columns: list[Floats], min_length: int = 1) -> Floats:
    """Stack scalar or vector polynomials on a new last axis, zero-padded to a common length."""
    columns = [column.reshape(len(column), -1) for column in columns]
    stacked = np.zeros((max([min_length, *map(len, columns)]), columns[0].shape[1] if columns else 1, len(columns)))
    for index, column in enumerate(columns):
        stacked[: len(column), :, index] = column
    return stacked
