"""The errors, gradients and model sets of the predictors."""

import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.arima.model import ARIMA

from cofit.common.estimation.rows import Rows
from cofit.common.prediction_error.polynomial import PolynomialPredictor
from cofit.common.prediction_error.predictor import MAX_RADIUS
from cofit.common.prediction_error.state_space import StateSpacePredictor
from cofit.common.prediction_error.stream import PredictorLinearizer

from support.systems import System

ORDERS = {
    "arx": (2, [2], 0, 0, [0], [1]),
    "arma": (2, [], 2, 0, [], []),
    "armax": (2, [3], 2, 0, [0], [2]),
    "oe": (0, [2], 0, 0, [3], [0]),
    "bj": (0, [2], 1, 2, [2], [3]),
    "all five, with three inputs": (1, [2, 1, 3], 2, 1, [1, 2, 0], [0, 4, 1]),
}


def build_pendulum_matrices(theta):
    """Return (A, B, C, D, K), each a nonlinear function of `theta`."""
    rate, angle, gain, lead, kalman = theta
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return np.tanh(rate) * rotation, [[gain, 1], [0, gain**2]], [1, lead], [lead * gain, 0], [kalman, kalman * rate]


def create_test_case(name, seed=0):
    """Return (the predictor `name`, a theta in its model set, random readings)."""
    rng = np.random.default_rng(seed)
    size = PolynomialPredictor(*ORDERS[name]).size if name in ORDERS else 5
    theta = rng.uniform(0.1, 0.3, size) * rng.choice([-1, 1], size)
    predictor = (
        PolynomialPredictor(*ORDERS[name]) if name in ORDERS else StateSpacePredictor(build_pendulum_matrices, theta)
    )
    assert predictor.contains(theta)
    return predictor, theta, rng.normal(size=(60, 1 + predictor.inputs))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [*ORDERS, "state space"])
def test_gradients_match_finite_differences(name, seed):
    predictor, theta, readings = create_test_case(name, seed)

    def compute_errors(point):
        return predictor.run(point, predictor.rest(), readings)[0]

    derivatives = [
        (compute_errors(theta - perturbation) - compute_errors(theta + perturbation)) / 2e-6
        for perturbation in 1e-6 * np.eye(len(theta))
    ]
    np.testing.assert_allclose(
        predictor.run(theta, predictor.rest(), readings)[1], np.transpose(derivatives), atol=2e-8
    )


@pytest.mark.parametrize("name", ORDERS)
def test_errors_match_polynomial_filters(name):
    predictor, theta, readings = create_test_case(name)
    na, nb, nc, nd, nf, nk = ORDERS[name]
    a, *remaining = np.split(theta, np.cumsum([na, *nb, nc, nd, *nf])[:-1])
    b, (c, d), f = remaining[: len(nb)], remaining[len(nb) : len(nb) + 2], remaining[len(nb) + 2 :]
    y, *u = readings.T
    response = sum(lfilter(np.r_[np.zeros(nk[i]), b[i]], np.r_[1, f[i]], u[i]) for i in range(len(nb))) + 0 * y
    expected = lfilter(np.r_[1, d], np.r_[1, c], lfilter(np.r_[1, a], 1, y) - response)
    np.testing.assert_allclose(predictor.run(theta, predictor.rest(), readings)[0], expected, atol=1e-12)
    np.testing.assert_allclose(
        predictor.simulate(theta, readings[:, 1:]), lfilter([1], np.r_[1, a], response), atol=1e-12
    )


@pytest.mark.parametrize("direction", ["gauss-newton", "pseudo-linear", "instrumental"])
@pytest.mark.parametrize("name", [name for name in ORDERS if name != "arma"])
def test_blocks_of_any_length_equal_single_steps(name, direction):
    _, theta, readings = create_test_case(name)
    predictor = PolynomialPredictor(*ORDERS[name], direction)
    state, steps = predictor.rest(), []
    for reading in readings:
        error, eta, state = predictor.step(theta, state, reading)
        steps.append([error, *eta])
    state, blocks = predictor.rest(), []
    for block in np.split(readings, [2, 3, 6, 40]):
        errors, eta, state = predictor.run(theta, state, block)
        blocks.append(np.c_[errors, eta])
    np.testing.assert_allclose(np.vstack(blocks), steps, atol=1e-12)


def test_observer_form_matches_armax_predictor():
    def build_observer_matrices(theta):
        a, b, c = np.split(theta, 3)
        return np.c_[-a, [1, 0]], b, [1, 0], 0, c - a

    theta, readings = np.array([-1.5, 0.7, 1, 0.5, -1, 0.2]), np.random.default_rng(0).normal(size=(50, 2))
    state_space, polynomial = (
        StateSpacePredictor(build_observer_matrices, theta),
        PolynomialPredictor(2, [2], 2, 0, [0], [1]),
    )
    for result_index in (0, 1):
        np.testing.assert_allclose(
            *(p.run(theta, p.rest(), readings)[result_index] for p in (state_space, polynomial)), atol=1e-8
        )
    np.testing.assert_allclose(
        *(p.simulate(theta, readings[:, 1:], 0.3) for p in (state_space, polynomial)), atol=1e-12
    )
    assert state_space.radius(theta) == pytest.approx(polynomial.radius(theta))


@pytest.mark.parametrize("order", [1, 2, 3, 6])
def test_model_set_contains_stable_predictors_and_projections(order):
    predictor, rng, outcomes = PolynomialPredictor(0, [], order, 0, [], []), np.random.default_rng(order), set()
    for theta in rng.normal(size=(200, order)) * rng.choice([0.2, 1, 30], (200, 1)):
        is_stable = abs(np.roots([1, *theta])).max() < MAX_RADIUS
        assert predictor.contains(theta) == is_stable
        projected = predictor.project(theta)
        assert abs(np.roots([1, *projected])).max() < MAX_RADIUS + 1e-9
        assert (projected == theta).all() == is_stable
        outcomes.add(is_stable)
    assert outcomes == {True, False}


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e200])
def test_model_set_is_bounded(invalid_value):
    predictor = PolynomialPredictor(1, [1], 1, 0, [0], [1])
    for theta in np.diag(np.full(3, invalid_value)):
        assert not predictor.contains(theta)
        assert predictor.contains(predictor.project(theta))


@pytest.mark.parametrize("batch_size", [400, 37, 1])
def test_errors_after_missing_outputs_match_kalman_innovations(batch_size):
    system, rng = System("armax", a=(-1.5, 0.7), c=(0.5,)), np.random.default_rng(0)
    y = system.generate_data(rng, 400)["y"]
    y[50:][rng.random(350) < 0.2] = np.nan
    kalman_innovations = (
        ARIMA(y, order=(2, 0, 1), trend="n").filter([1.5, -0.7, 0.5, 1.0]).standardized_forecasts_error[0]
    )

    linearizer, theta = (
        PredictorLinearizer(PolynomialPredictor(2, [], 1, 0, [], []), False, False),
        system.theta[:, None],
    )
    rows = Rows(np.arange(400), y[:, None], y[:, None])
    z = np.vstack(
        [
            linearizer.linearize_rows(rows[start : start + batch_size], theta, np.zeros(1)).z
            for start in range(0, 400, batch_size)
        ]
    )
    present_indices = 40 + np.flatnonzero(~np.isnan(y[40:]))
    # The tolerance allows for truncating the impulse response at 1e-3.
    np.testing.assert_allclose(
        (z[:, 0] - z[:, 1:] @ system.theta)[present_indices], kalman_innovations[present_indices], atol=0.02
    )
