"""The predictor of A y = B/F u + C/D e. ARX, ARMA, ARMAX, output-error and Box-Jenkins are special cases."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from scipy.linalg import lapack

from cofit.common.estimation.cholesky import factorize_information
from cofit.common.prediction_error.filters import UNIT_COEFFICIENT, FilterBank, Tap, apply_inverse_filter
from cofit.common.prediction_error.predictor import MAX_MAGNITUDE, MAX_RADIUS, Predictor
from cofit.common.readings import Floats

Direction = Literal["gauss-newton", "stochastic-gradient", "pseudo-linear", "instrumental"]
MAX_SIZE = 256


class PolynomialPredictor(Predictor):
    """A predictor with theta = [a, b of each input, c, d, f of each input], in MATLAB's sign convention."""

    def __init__(
        self,
        na: int,
        nb: Sequence[int],
        nc: int,
        nd: int,
        nf: Sequence[int],
        nk: Sequence[int],
        direction: Direction = "gauss-newton",
    ) -> None:
        self.inputs, self.delays, self.direction = len(nb), list(nk), direction
        slices = [slice(*boundaries) for boundaries in pairwise(accumulate([na, *nb, nc, nd, *nf], initial=0))]
        self.a, *self.b = slices[: 1 + self.inputs]
        self.c, self.d, *self.f = slices[1 + self.inputs :]
        self.size = slices[-1].stop
        max_input_lag = max((delay + order - 1 for delay, order in zip(nk, nb, strict=True)), default=0)
        self.memory = (max(na + nd, min(nc, 1)), max_input_lag + nd)
        # Instruments are simulated through 1/A, so A must also be stable.
        denominators = [self.c, *self.f, *([self.a] if direction == "instrumental" else [])]
        self._denominators = [theta_slice for theta_slice in denominators if theta_slice.stop > theta_slice.start]
        self._filters = self._build_filter_bank()

    def _build_filter_bank(self) -> FilterBank:
        """Return the filter bank whose probes are the prediction error followed by eta."""
        equations: list[list[Tap]] = []
        output, inputs = 0, range(1, 1 + self.inputs)

        def build_taps(theta_slice: slice, signal: int, sign: float = 1, first_lag: int = 1) -> list[Tap]:
            return [
                Tap(sign, index, signal, lag)
                for lag, index in enumerate(range(theta_slice.start, theta_slice.stop), first_lag)
            ]

        def build_monic_taps(theta_slice: slice, signal: int) -> list[Tap]:
            return [Tap(1, UNIT_COEFFICIENT, signal, 0), *build_taps(theta_slice, signal)]

        def define_signal(numerator: list[Tap], denominator: slice = slice(0, 0)) -> int:
            """Add the equation `numerator` / `denominator` unless it is an identity, and return its signal index."""
            signal = 1 + self.inputs + len(equations)
            equation = numerator + build_taps(denominator, signal, -1)
            if len(equation) == 1 and equation[0].theta_index == UNIT_COEFFICIENT:
                return equation[0].signal
            equations.append(equation)
            return signal

        def filter_gradient_signal(signal: int, theta_slice: slice, *stages: tuple[slice, slice]) -> int:
            """Return `signal` filtered by `stages`, whose lags are the gradient by `theta_slice`.

            The pseudo-linear direction omits these filters.
            """
            if theta_slice.stop > theta_slice.start and self.direction != "pseudo-linear":
                for numerator, denominator in stages:
                    signal = define_signal(build_monic_taps(numerator, signal), denominator)
            return signal

        paths = list(zip(inputs, self.b, self.f, self.delays, strict=True))
        responses = [define_signal(build_taps(b, u, first_lag=delay), f) for u, b, f, delay in paths]
        disturbance = define_signal(
            build_monic_taps(self.a, output) + [Tap(-1, UNIT_COEFFICIENT, response, 0) for response in responses]
        )
        error = define_signal(build_monic_taps(self.d, disturbance), self.c)
        if self.direction == "instrumental":
            output = define_signal([Tap(1, UNIT_COEFFICIENT, response, 0) for response in responses], self.a)
        identity, noise_inverse = slice(0, 0), (self.d, self.c)
        probes = [
            Tap(1, UNIT_COEFFICIENT, error, 0),
            *build_taps(self.a, filter_gradient_signal(output, self.a, noise_inverse), -1),
        ]
        for u, b, f, delay in paths:
            probes += build_taps(b, filter_gradient_signal(u, b, noise_inverse, (identity, f)), first_lag=delay)
        probes += build_taps(self.c, filter_gradient_signal(error, self.c, (identity, self.c)))
        probes += build_taps(self.d, filter_gradient_signal(disturbance, self.d, (identity, self.c)), -1)
        for response, f in zip(responses, self.f, strict=True):
            probes += build_taps(f, filter_gradient_signal(response, f, noise_inverse, (identity, f)), -1)
        return FilterBank(1 + self.inputs, equations, probes)

    def rest(self) -> Floats:
        return self._filters.create_zero_state()

    def step(self, theta: Floats, state: Floats, reading: Floats) -> tuple[float, Floats, Floats]:
        probe_values, state = self._filters.filter_sample(theta, state, reading)
        return probe_values.item(0), probe_values[1:], state

    def run(self, theta: Floats, state: Floats, readings: Floats) -> tuple[Floats, Floats, Floats]:
        probe_values, state = self._filters.filter_block(theta, state, readings)
        return probe_values[:, 0], probe_values[:, 1:], state

    def radius(self, theta: Floats) -> float:
        return max(
            (float(np.abs(_compute_roots(theta[theta_slice])).max()) for theta_slice in self._denominators), default=0.0
        )

    def is_stable(self, theta: Floats) -> bool:
        values = theta.tolist()
        # A list is faster than a generator here.
        return all([_is_stable(values[theta_slice]) for theta_slice in self._denominators])  # noqa: C419

    def project(self, theta: Floats) -> Floats:
        """Return `theta` with each unstable pole reflected in the unit circle, which preserves the spectrum's shape."""
        theta = np.clip(np.nan_to_num(theta), -MAX_MAGNITUDE / MAX_SIZE, MAX_MAGNITUDE / MAX_SIZE)
        for theta_slice in self._denominators:
            theta[theta_slice] = _stabilize_polynomial(theta[theta_slice])
        return theta

    def get_numerators(self, theta: Floats) -> list[Floats]:
        """Return each input's B, with one leading zero per step of delay."""
        return [np.concatenate([np.zeros(delay), theta[b]]) for b, delay in zip(self.b, self.delays, strict=True)]

    def simulate(self, theta: Floats, inputs: Floats, error: float = 0.0) -> Floats:
        total = apply_inverse_filter(
            np.convolve(np.full(len(inputs), error), make_monic(theta[self.c]))[: len(inputs)],
            make_monic(theta[self.d]),
        )
        for u, b, f in zip(inputs.T, self.get_numerators(theta), self.f, strict=True):
            total += apply_inverse_filter(np.convolve(u, b)[: len(u)], make_monic(theta[f]))
        return apply_inverse_filter(total, make_monic(theta[self.a]))

    def compute_constant(self, theta: Floats, level: Floats, offset: float) -> float:
        """Return k in A y = B/F u + C/D e + k, for a predictor that is centred on `level` and adds `offset`."""
        a, c, d = (1 + theta[theta_slice].sum() for theta_slice in (self.a, self.c, self.d))
        gains = [theta[b].sum() / (1 + theta[f].sum()) for b, f in zip(self.b, self.f, strict=True)]
        return float(offset * c / d + a * level[0] - level[1:] @ gains)

    def guess(self, readings: Floats) -> Floats | None:
        """Estimate theta by linear regression: a high-order ARX fit gives the noise and each noise-free response."""
        y, *inputs = readings.T
        order = min(max(20, 2 * self.size), len(y) // (4 * readings.shape[1]))
        if order < max(map(_get_length, [self.a, *self.b, *self.f])) or order < 1:
            return None
        input_lags = [_build_lag_matrix(u, delay, order) for u, delay in zip(inputs, self.delays, strict=True)]
        (long_a, *long_b), noise = _fit_least_squares(y, [-_build_lag_matrix(y, 1, order), *input_lags])
        theta, noise_lags = np.zeros(self.size), _build_lag_matrix(noise, 1, _get_length(self.c))
        input_lags = [
            _build_lag_matrix(u, delay, _get_length(b)) for u, delay, b in zip(inputs, self.delays, self.b, strict=True)
        ]
        if not any(map(_get_length, [self.d, *self.f])):
            theta[:] = np.concatenate(
                _fit_least_squares(y, [-_build_lag_matrix(y, 1, _get_length(self.a)), *input_lags, noise_lags])[0]
            )
            return self.project(theta)
        for u, delay, long_numerator, input_regressors, b, f in zip(
            inputs, self.delays, long_b, input_lags, self.b, self.f, strict=True
        ):
            response = apply_inverse_filter(
                _build_lag_matrix(u, delay, order) @ long_numerator, make_monic(_stabilize_polynomial(long_a))
            )
            columns = np.column_stack([response, input_regressors, -_build_lag_matrix(response, 1, _get_length(f))])
            # The Steiglitz-McBride iteration converts the equation error into the output error.
            for _ in range(3):
                filtered = np.column_stack([apply_inverse_filter(column, make_monic(theta[f])) for column in columns.T])
                theta[b], denominator = _fit_least_squares(
                    filtered[:, 0], np.hsplit(filtered[:, 1:], [_get_length(b)])
                )[0]
                theta[f] = _stabilize_polynomial(denominator)
        disturbance = y - self.simulate(theta, readings[:, 1:])
        if _get_length(self.c) or _get_length(self.d):
            theta[self.c], theta[self.d] = _fit_least_squares(
                disturbance, [noise_lags, -_build_lag_matrix(disturbance, 1, _get_length(self.d))]
            )[0]
        return self.project(theta)


def make_monic(coefficients: Floats) -> Floats:
    return np.concatenate([[1.0], coefficients])


def _get_length(theta_slice: slice) -> int:
    return int(theta_slice.stop - theta_slice.start)


def _compute_roots(coefficients: Floats) -> np.ndarray[tuple[int], np.dtype[np.complex128]]:
    """Return the roots of the monic polynomial with `coefficients`."""
    companion = np.eye(len(coefficients), k=-1)
    companion[0] = -coefficients
    real, imaginary = lapack.dgeev(companion, compute_vl=0, compute_vr=0)[:2]
    return np.asarray(real + 1j * imaginary)


def _is_stable(coefficients: list[float]) -> bool:
    """Return whether all roots of the monic polynomial are within MAX_RADIUS, by the Schur-Cohn test."""
    if len(coefficients) <= 2:
        a1, a2 = (*coefficients, 0.0, 0.0)[:2]
        return MAX_RADIUS * abs(a1) - MAX_RADIUS**2 < a2 < MAX_RADIUS**2
    scaled = [value / MAX_RADIUS**lag for lag, value in enumerate(coefficients, 1)]
    while scaled:
        reflection = scaled.pop()
        if not -1 < reflection < 1:
            return False
        scaled = [
            (a - reflection * b) / (1 - reflection * reflection) for a, b in zip(scaled, scaled[::-1], strict=True)
        ]
    return True


def _stabilize_polynomial(coefficients: Floats) -> Floats:
    """Return `coefficients` with unstable roots reflected in the unit circle, then shrunk to within MAX_RADIUS."""
    if _is_stable(coefficients.tolist()):
        return coefficients
    roots = _compute_roots(coefficients)
    roots /= np.maximum(np.abs(roots), 1) ** 2
    coefficients = np.poly(roots).real[1:].astype(float)
    while not _is_stable(coefficients.tolist()):
        coefficients = coefficients * MAX_RADIUS ** np.arange(1, len(roots) + 1)
    return coefficients


def _build_lag_matrix(signal: Floats, first_lag: int, lag_count: int) -> Floats:
    """Return `lag_count` columns of `signal`, delayed by `first_lag` steps and up, with zeros before its start."""
    padded = np.concatenate([np.zeros(first_lag + lag_count), signal])
    lagged: Floats = padded[np.arange(len(signal))[:, None] + (lag_count - np.arange(lag_count))]
    return lagged


def _fit_least_squares(target: Floats, blocks: list[Floats]) -> tuple[list[Floats], Floats]:
    """Regress `target` on the columns of `blocks`, and return (the coefficients of each block, the residuals)."""
    regressors = np.hstack(blocks)
    factor = factorize_information(regressors.T @ regressors)
    coefficients = factor.solve_backward(factor.solve_forward(regressors.T @ target[:, None]))[:, 0]
    boundaries = list(accumulate(block.shape[1] for block in blocks))
    return np.split(coefficients, boundaries[:-1]), target - regressors @ coefficients
