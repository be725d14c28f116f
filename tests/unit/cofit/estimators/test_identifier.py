"""cofit.ARX, ARMAX, OE, BJ and StateSpace: the general recursion on one stream."""

import doctest
import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter

import cofit

from support.environment import ROOT, get_shared_path
from support.systems import ARMAX, ARX, BJ, CASES, DRYER_THETA, FURNACE_THETA, NOT_POSITIVE_REAL, OE

pytestmark = pytest.mark.filterwarnings("error")


def generate_series(system, steps=2000, seed=0, **faults):
    return system.generate_data(np.random.default_rng(seed), steps, **faults)


def train_model(system, data, **options):
    model = system.create_estimator(**options)
    model.update(**data)
    return model


def compute_max_z_score(model, true_theta):
    """Return the largest parameter error of `model`, in units of its standard errors."""
    return abs((model.theta - true_theta) / model.stderr).max()


def run_reference_recursion(y, u, direction, weights, beta):
    """Return (theta, predictions) of the textbook ARMAX(1, 1, 1) recursion, with R a running mean and gain alpha(t)."""
    theta, regressors, gradient = np.zeros((3, 3))
    mean, weight_sum, predictions = np.eye(3) / beta * (direction != "stochastic-gradient"), 1.0, []
    for output, input_, weight in zip(y, u, weights, strict=True):
        predictions.append(regressors @ theta)
        error = output - predictions[-1]
        eta = regressors if direction == "pseudo-linear" else gradient
        weight_sum += weight
        alpha = weight / weight_sum
        mean += alpha * ((eta @ eta * np.eye(3) if direction == "stochastic-gradient" else np.outer(eta, eta)) - mean)
        step = alpha * np.linalg.pinv(mean) @ eta * error
        while abs(theta[2] + step[2]) > 0.9995:
            step /= 2
        regressors = np.array([-output, input_, error])
        theta, gradient = theta + step, regressors - theta[2] * gradient
    return theta, predictions


@pytest.mark.parametrize("mu", [1.0, 2.5])
@pytest.mark.parametrize("direction", ["gauss-newton", "pseudo-linear", "stochastic-gradient"])
def test_recursion_matches_textbook_form(direction, mu):
    # Prepend zeros, because cofit down-weights the first rows to suppress the initial transient.
    data = generate_series(replace(ARMAX, a=(-0.7,), b=(1.0,), c=(0.4,)), 300)
    y, u = (np.r_[np.zeros(10), data[column]] for column in "yu")
    beta = 0.1 / 10 ** (mu - 1)
    theta, predictions = run_reference_recursion(y, u, direction, np.arange(1.0, 311) ** (mu - 1), beta)
    model = cofit.ARMAX(1, 1, 1, direction=direction, gain=mu, beta=beta, intercept=False)
    np.testing.assert_allclose(model.update(y, u), predictions, atol=1e-8)
    np.testing.assert_allclose(model.theta, theta, atol=1e-8)


@pytest.mark.parametrize("forgetting", [1.0, 0.98])
def test_arx_matches_weighted_least_squares(forgetting):
    frame = pd.DataFrame(generate_series(ARX, 600)) + np.array([20, -3])
    lags = pd.concat([-frame.y.shift(1), -frame.y.shift(2), frame.u.shift(1), frame.u.shift(2)], axis=1).to_numpy()
    # The reference excludes the first rows, which cofit down-weights.
    expected = sm.WLS(frame.y[3:], np.c_[lags, np.ones(600)][3:], forgetting ** np.arange(597.0)[::-1]).fit()
    model = cofit.ARX(2, 2, forgetting=forgetting).fit(frame.y, frame.u)
    np.testing.assert_allclose([*model.theta, model.intercept], expected.params, rtol=1e-2)
    if forgetting == 1:
        np.testing.assert_allclose(model.stderr, expected.bse[:4], rtol=1e-2)
        assert model.noise_variance == pytest.approx(expected.scale, rel=1e-2)


@pytest.mark.parametrize("system", CASES.values(), ids=CASES)
def test_update_approaches_offline_fit_and_fit_reaches_it(system):
    data = generate_series(system)
    offline, stderr = system.fit_offline({"rig": data})
    model = system.create_estimator()
    errors = model.update(**data) - data["y"]
    assert abs((model.theta - offline) / stderr).max() < 1
    np.testing.assert_allclose(model.stderr, stderr, rtol=0.15)
    assert np.std(errors[200:]) < 1.1 * system.noise
    # The fits exclude different initial rows.
    assert abs((model.fit(**data).theta - offline) / stderr).max() < 0.6
    assert model.samples == 2000


def test_gauss_newton_converges_where_extended_least_squares_does_not():
    """1/C is not positive real, so the true theta is an unstable equilibrium of the pseudo-linear recursion."""
    system, search_vectors = NOT_POSITIVE_REAL, {}
    y = generate_series(system, 10_000)["y"]
    for direction, (min_error, max_error) in {"gauss-newton": (0, 0.03), "pseudo-linear": (0.1, np.inf)}.items():
        model = system.create_estimator(direction=direction)
        model.update(y[:5000])
        for batch in np.split(y[5000:], 5):
            model.update(batch)
            assert min_error < abs(model.theta - system.theta).max() < max_error
        search_vectors[direction] = model.predictor.run(system.theta, model.predictor.rest(), y[:, None])[1]
    # More data would not help: the mean update, linearized at the true theta, has an unstable mode.
    gradient, regressors = search_vectors.values()
    assert np.linalg.eigvals(-np.linalg.solve(regressors.T @ regressors, regressors.T @ gradient)).real.max() > 0.1


def test_instruments_remove_the_bias_of_coloured_noise():
    data = generate_series(ARMAX, 3000)
    assert compute_max_z_score(train_model(ARX, data), ARX.theta) > 10
    assert abs(train_model(ARX, data, direction="instrumental").theta - ARX.theta).max() < 0.06


@pytest.mark.parametrize("method_name", ["update", "fit"])
def test_gas_furnace_and_dryer_match_reference_fits(method_name):
    u, y = np.loadtxt(get_shared_path("data/sysid/gas-furnace.csv"), delimiter=",", skiprows=1).T
    furnace = cofit.BJ(nb=3, nc=0, nd=2, nf=1, nk=3)
    getattr(furnace, method_name)(y, u)
    assert compute_max_z_score(furnace, FURNACE_THETA) < 1
    assert furnace.noise_variance == pytest.approx(0.0574, rel=0.06)
    one_step, free_run = furnace.compare(y, u)
    assert one_step > 90 > 80 > free_run > 70

    u, y = np.loadtxt(get_shared_path("data/sysid/dryer.dat"))[:300].T
    dryer = cofit.ARX(na=2, nb=2, nk=3)
    getattr(dryer, method_name)(y, u)
    assert compute_max_z_score(dryer, DRYER_THETA) < 1


@pytest.mark.parametrize("system", [ARMAX, OE, BJ], ids=lambda system: system.kind)
def test_estimate_is_invariant_to_scale_and_offset(system):
    data = generate_series(system, 500)
    baseline, transformed = system.create_estimator(), system.create_estimator()
    predictions = transformed.update(101_325 + 1e-3 * data["y"], 1e6 * data["u"] - 3e7)
    np.testing.assert_allclose((predictions[1:] - 101_325) * 1e3, baseline.update(**data)[1:], atol=1e-4)
    np.testing.assert_allclose(transformed.B * 1e9, baseline.B, atol=1e-6)
    np.testing.assert_allclose(
        (transformed.simulate(1e6 * data["u"] - 3e7) - 101_325) * 1e3, baseline.simulate(data["u"]), atol=1e-4
    )


@pytest.mark.parametrize("system", [ARMAX, OE], ids=lambda system: system.kind)
def test_missing_values_leave_estimate_unbiased(system):
    data, rng = generate_series(system, 1500), np.random.default_rng(1)
    data["y"][rng.random(1500) < 0.03] = data["u"][rng.random(1500) < 0.005] = data["u"][1000:1300] = np.nan
    model = system.create_estimator()
    assert np.isfinite(model.update(**data)).all()
    assert compute_max_z_score(model, system.theta) < 3
    assert model.noise_variance == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("ARMAX, C = [1, -1.6, 0.8]", "spike_rate"),
        ("ARMAX, C = [1, -1.6, 0.8]", "shock_rate"),
        ("BJ, C = [1, -1.6, 0.8]", "spike_rate"),
    ],
)
def test_outliers_leave_a_noise_model_near_the_unit_circle_unbiased(case, fault):
    system = CASES[case]
    model = system.create_estimator(loss="huber").fit(**generate_series(system, 3000, **{fault: 0.05}))
    assert compute_max_z_score(model, system.theta) < 3.5


def test_masked_readings_are_missing_values():
    data = generate_series(ARX, 200)
    data["y"][50::20] = data["u"][77] = -999
    masked = {name: np.ma.masked_equal(values, -999) for name, values in data.items()}
    with_nan = {name: values.filled(np.nan) for name, values in masked.items()}
    assert ARX.create_estimator().fit(**masked).theta.tolist() == ARX.create_estimator().fit(**with_nan).theta.tolist()


@pytest.mark.parametrize("system", [ARMAX, OE, BJ], ids=lambda system: system.kind)
def test_constant_nonzero_input_under_forgetting_causes_no_windup(system):
    (u, e), (a, b, c, d, f) = np.random.default_rng(4).normal(size=(2, 7200)), system.split_polynomials(system.theta)
    u[2000:7000] = 1
    y, model = (
        lfilter(b, np.convolve(a, f), u) + lfilter(c, np.convolve(a, d), e),
        system.create_estimator(forgetting=0.99),
    )
    model.update(y[:7000], u[:7000])
    np.testing.assert_allclose(model.B, b, atol=1)
    assert np.std(model.update(y[7000:], u[7000:]) - y[7000:]) < 1.25 * np.std(e[7000:])


@pytest.mark.parametrize("seed", [9, 13])
def test_strong_forgetting_keeps_prediction_errors_bounded(seed):
    data = generate_series(ARMAX, 4000, seed)
    # In noise standard deviations.
    assert abs(ARMAX.create_estimator(forgetting=0.95).update(**data) - data["y"])[100:].max() < 6


def test_strong_forgetting_tracks_change_while_another_input_is_constant():
    u, e = np.split(np.random.default_rng(0).normal(size=(4000, 3)), [2], axis=1)
    u[1000:, 1] = 1
    before, after = (
        lfilter([0, 1], [1, a], u.sum(axis=1)) + lfilter([1, c], [1, a], e[:, 0])
        for a, c in [(-0.8, 0.6), (-0.3, -0.5)]
    )
    y = np.r_[before[:2000], after[2000:]]
    errors = cofit.ARMAX(1, [1, 1], 1, forgetting=0.95).update(y, u) - y
    assert errors[3000:].std() < 1.15 * e[3000:].std()


def test_single_updates_match_batch_update_across_pickling():
    data = generate_series(BJ, 200, spike_rate=0.02)
    data["y"][100] = np.nan
    batch_model, sample_model, predictions = BJ.create_estimator(loss="huber"), BJ.create_estimator(loss="huber"), []
    for step, (y, u) in enumerate(zip(data["y"], data["u"], strict=True)):
        predictions.append(sample_model.update(y, u if step % 2 else [u]))
        sample_model = pickle.loads(pickle.dumps(sample_model)) if step == 101 else sample_model
    assert predictions == batch_model.update(**data).tolist()
    assert all(isinstance(prediction, float) for prediction in predictions)


@pytest.mark.parametrize("step", [0, 1, 15, 16, 53])
def test_predictions_are_causal(step):
    data = generate_series(ARMAX, 60)
    changed = data["y"] + 50 * (np.arange(60) >= step)
    expected, actual = (
        ARMAX.create_estimator(loss="huber").update(y, data["u"])[: step + 1] for y in (data["y"], changed)
    )
    np.testing.assert_allclose(expected, actual, atol=1e-9)


def test_inputs_have_separate_orders_and_delays():
    u, e = np.split(np.random.default_rng(0).normal(size=(1500, 3)), [2], axis=1)
    noise_free = lfilter([2.0], [1, -0.5], u[:, 0]) + lfilter([0, 0, 0, 1, -0.6], [1, -1.2, 0.5], u[:, 1])
    model = cofit.OE(nb=[1, 2], nf=[1, 2], nk=[0, 3]).fit(7 + noise_free + 0.01 * e[:, 0], u)
    np.testing.assert_allclose(model.B, [[2, 0, 0, 0, 0], [0, 0, 0, 1, -0.6]], atol=2e-3)
    np.testing.assert_allclose(model.F, [[1, -0.5, 0], [1, -1.2, 0.5]], atol=2e-3)
    assert model.intercept == pytest.approx(7, abs=2e-3)
    np.testing.assert_allclose(model.simulate(u)[50:], 7 + noise_free[50:], atol=0.01)


def test_initial_values_apply_immediately_and_beta_sets_their_variance():
    data, initial_options = (
        generate_series(ARMAX, 300),
        {"A": [1, -1.5, 0.7], "B": [0, 1, 0.5], "C": [1, -1, 0.2], "intercept": False},
    )
    model = ARMAX.create_estimator(**initial_options)
    np.testing.assert_allclose(data["y"] - model.predict(**data), ARMAX.compute_errors(ARMAX.theta, data), atol=1e-10)
    wrong_options = initial_options | {"B": [0, 2, 0.5]}
    assert train_model(ARMAX, data, **wrong_options, beta=1e-9).B[1] == pytest.approx(2, abs=1e-3)
    assert compute_max_z_score(train_model(ARMAX, data, **wrong_options), ARMAX.theta) < 3


def test_forgetting_tracks_change_and_retains_estimate_without_excitation():
    changed = replace(ARMAX, b=(2.0, -0.5))
    model = train_model(ARMAX, generate_series(ARMAX, 1000), forgetting=0.99)
    model.update(**generate_series(changed, 1000, seed=1))
    assert compute_max_z_score(model, changed.theta) < 3.5
    model.update(generate_series(replace(ARMAX, b=(0.0, 0.0)), 5000, seed=2)["y"], np.zeros(5000))
    np.testing.assert_allclose(model.B, [0, 2, -0.5], atol=0.6)


def test_theta_stays_in_model_set_and_covariance_is_positive_definite():
    """The true C = [1, -1] is outside the model set."""
    model = cofit.ARMAX(0, 0, 1, forgetting=0.99)
    for y in np.diff(np.random.default_rng(0).normal(size=3000)):
        model.update(y)
        assert abs(model.C[1]) <= 0.9995
    assert model.projections > 0
    assert model.C[1] < -0.9
    covariance = train_model(BJ, generate_series(BJ, 500)).covariance
    assert np.allclose(covariance, covariance.T) and np.linalg.eigvalsh(covariance)[0] > 0


def test_unidentified_parameters_have_nan_standard_error():
    model = train_model(ARMAX, {"y": generate_series(ARMAX, 300)["y"], "u": np.full(300, 3.0)})
    assert np.isnan(model.stderr).tolist() == [False, False, True, True, False, False]


@pytest.mark.system
def test_state_space_finds_physical_parameters_within_bounds():
    def build_tank_matrices(theta):
        time_constant, gain, kalman_gain = theta
        return np.exp(-1 / time_constant), gain * (1 - np.exp(-1 / time_constant)), 1, 0, kalman_gain

    a, b, _, _, k = build_tank_matrices(true_theta := np.array([8.0, 3.0, 0.3]))
    u, e = np.random.default_rng(0).normal(size=(2, 600))
    y = lfilter([0, b], [1, -a], u) + lfilter([1, k - a], [1, -a], 0.1 * e)
    model = cofit.StateSpace(build_tank_matrices, [3.0, 1.0, 0.1], bounds=([0.5, 0, 0], [100, 10, 1]))
    model.update(y, u)
    assert compute_max_z_score(model, true_theta) < 3
    assert (model.stderr < 0.15 * true_theta).all()
    assert (
        cofit.StateSpace(build_tank_matrices, [3.0, 1.0, 0.1], bounds=(0.05, [5, 10, 1])).fit(y[:200], u[:200]).theta[0]
        == 5
    )


def test_documentation_examples_pass():
    examples = "\n".join(re.findall(r"```pycon\n(.*?)```", (ROOT / "docs" / "identification.md").read_text(), re.S))
    outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(examples, {}, "manual", None, 0))
    assert outcome.attempted and not outcome.failed
