"""Linear filters whose coefficients are entries of theta, applied per sample or per block."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from cofit.common.readings import Floats

UNIT_COEFFICIENT = -1
"""The `theta_index` of a tap whose coefficient is the constant 1."""
_ONE = np.ones(1)


class Tap(NamedTuple):
    """The term sign * theta[theta_index] * signal(t - lag)."""

    sign: float
    theta_index: int
    signal: int
    lag: int


class FilterBank:
    """The first `input_count` signals are inputs. Each later signal is a sum of taps on earlier signals and its own
    past.

    The state holds the latest values of all signals, newest first, so theta may change at any step.
    """

    def __init__(self, input_count: int, equations: Sequence[Sequence[Tap]], probes: Sequence[Tap]) -> None:
        """`equations` lists the taps of each computed signal. `probes` selects the outputs; its `theta_index` is
        unused.
        """
        self._input_count, self._equations, self._probes = input_count, equations, probes
        self._signal_count = signal_count = input_count + len(equations)
        taps = [(input_count + row, tap) for row, equation in enumerate(equations) for tap in equation]
        self._depth = max(1, *(tap.lag for _, tap in taps), *(probe.lag for probe in probes))
        self._zero_outputs = np.zeros(len(equations))
        # Lag-0 taps between computed signals have unit gain, so that linear system is solved once, here.
        feedthrough, summation = np.eye(signal_count), np.zeros((signal_count, len(taps)))
        for column, (signal, tap) in enumerate(taps):
            if tap.lag == 0 and tap.signal >= input_count:
                feedthrough[signal, tap.signal] -= tap.sign
            else:
                summation[signal, column] = tap.sign
        self._summation = np.ascontiguousarray(np.linalg.solve(feedthrough, summation)[input_count:])
        self._theta_indices = np.array([tap.theta_index for _, tap in taps])
        self._tap_offsets = np.array([tap.lag * signal_count + tap.signal for _, tap in taps])
        self._probe_offsets = np.array([probe.lag * signal_count + probe.signal for probe in probes])
        self._probe_signs = np.array([probe.sign for probe in probes], float)

    def create_zero_state(self) -> Floats:
        return np.zeros(self._depth * self._signal_count)

    def filter_sample(self, theta: Floats, state: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        """Return (probe values, next state) for one sample of `inputs`."""
        values = np.concatenate((inputs, self._zero_outputs, state))
        products = values[self._tap_offsets] * np.concatenate((theta, _ONE))[self._theta_indices]
        values[self._input_count : self._signal_count] = self._summation.dot(products)
        return values[self._probe_offsets] * self._probe_signs, values[: -self._signal_count]

    def filter_block(self, theta: Floats, state: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        """Return (probe values, next state) for `inputs` with one row per sample."""
        if len(inputs) == 1:
            probe_values, state = self.filter_sample(theta, state, inputs[0])
            return probe_values[None], state
        depth, sample_count, coefficients = self._depth, len(inputs), [*theta.tolist(), 1.0]
        signals = np.zeros((self._signal_count, depth + sample_count))
        signals[:, :depth] = state.reshape(depth, -1)[::-1].T
        signals[: self._input_count, depth:] = inputs.T
        for signal, equation in enumerate(self._equations, self._input_count):
            total, feedback = np.zeros(sample_count), [1.0]
            for sign, theta_index, source, lag in equation:
                gain = sign * coefficients[theta_index]
                blas.daxpy(
                    signals[source],
                    total,
                    min(lag, sample_count) if source == signal else sample_count,
                    gain,
                    depth - lag,
                )
                if source == signal:
                    feedback += [0.0] * (lag + 1 - len(feedback))
                    feedback[lag] -= gain
            signals[signal, depth:] = apply_inverse_filter(total, feedback)
        probe_values = np.empty((len(self._probes), sample_count))
        for row, (sign, _, signal, lag) in enumerate(self._probes):
            np.multiply(signals[signal, depth - lag : depth - lag + sample_count], sign, out=probe_values[row])
        return probe_values.T, signals[:, : -depth - 1 : -1].T.ravel()


def apply_inverse_filter(signal: Floats, denominator: Sequence[float] | Floats) -> Floats:
    """Return `signal` / `denominator`(q) from a zero state.

    It uses a banded solve, because importing scipy.signal would add 50 MB to each agent.
    """
    if len(denominator) == 1:
        return signal
    band = np.repeat([denominator], len(signal), axis=0).T
    filtered: Floats = blas.dtbsv(len(denominator) - 1, band, signal, lower=1, diag=1)
    return filtered
