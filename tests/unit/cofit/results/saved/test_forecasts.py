"""Forecasts, free runs and conversions of saved models, against statsmodels, scipy and the truth."""

from dataclasses import replace

import control
import numpy as np
import pandas as pd
import pytest
from scipy import signal
from scipy.linalg import hankel
from statsmodels.tsa.api import SARIMAX, VAR, VARMAX

import cofit
from cofit.common.forecasting.kalman import KalmanFilter

from support.systems import ARMAX, ARX, BJ, OE

SYSTEMS = {"arx": ARX, "armax": ARMAX, "oe": OE, "bj": BJ}


def add_offsets(site, y=300.0, u=40.0):
    return {"y": site["y"] + y, "u": site["u"] + u}


@pytest.fixture(scope="module", params=SYSTEMS)
def system_and_model(request):
    system = SYSTEMS[request.param]
    sites = {name: add_offsets(site) for name, site in system.generate_sites(1, agents=2, steps=1500).items()}
    return system, cofit.fit(sites, **system.get_model_keys()).model


def get_polynomials(model):
    by_name = model.polynomials
    return by_name["A"], by_name["B"]["u"], by_name["C"], by_name.get("D", [1]), by_name.get("F", {"u": [1]})["u"]


def get_half_widths(forecasts):
    return forecasts["high"] - forecasts["forecast"]


def test_one_step_errors_match_lfilter(system_and_model):
    system, model = system_and_model
    site, (a, b, c, d, f) = add_offsets(system.generate_data(np.random.default_rng(2), 600)), get_polynomials(model)
    k = model.intercepts["rig1"]["y"]
    errors = signal.lfilter(d, c, signal.lfilter(a, 1, site["y"]) - signal.lfilter(b, f, site["u"]) - k)
    forecasts = model.predict({"rig1": site})
    assert forecasts["step"].tolist() == list(range(601))
    np.testing.assert_allclose((forecasts["actual"] - forecasts["forecast"])[300:600], errors[300:], atol=1e-7)


@pytest.mark.parametrize("mode", [1, 7, "free", "missing"])
def test_intervals_cover_95_percent_of_new_data(system_and_model, mode):
    system, model = system_and_model
    rng = np.random.default_rng(3)
    site = add_offsets(system.generate_data(rng, 6000 if mode == "missing" else 30_000))
    truth = site["y"].copy()
    if mode == "missing":
        site["y"][rng.random(len(truth)) < 0.3] = np.nan
    options = {"horizon": mode} if isinstance(mode, int) else {}
    forecasts = (model.simulate if mode == "free" else model.predict)(site, as_site="rig0", **options)
    is_covered = (forecasts["low"][: len(truth)] <= truth) & (truth <= forecasts["high"][: len(truth)])
    assert 0.93 <= is_covered[50:].mean() <= 0.97


def test_state_space_and_free_run_match_the_polynomials(system_and_model):
    _, model = system_and_model
    a, b, c, d, f = get_polynomials(model)
    u, e = np.random.default_rng(4).normal(size=(2, 200))
    u[:5] = 0
    forced, disturbed = signal.lfilter(b, np.convolve(a, f), u), signal.lfilter(c, np.convolve(a, d), e)
    np.testing.assert_allclose(signal.dlsim(model.to_scipy(), u)[1][:, 0], forced, atol=1e-9)
    np.testing.assert_allclose(control.forced_response(model.to_control(), U=u).outputs, forced, atol=1e-9)
    response = control.forced_response(model.to_control(noise=True), U=[u, e])
    np.testing.assert_allclose(response.outputs[0], forced + disturbed, atol=1e-9)
    assert response.input_labels == ["u", "e(y)"]
    free_run = model.simulate({"u": u}, as_site="rig0")["forecast"]
    np.testing.assert_allclose(free_run[5:], forced[5:] + model.intercepts["rig0"]["y"] / sum(a), atol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_kalman_filter_matches_statsmodels_with_missing_outputs(seed):
    rng = np.random.default_rng(seed)
    a, c = (np.atleast_1d(np.poly(rng.uniform(-0.8, 0.8, count))) for count in [(3, 0), (2, 2), (0, 2)][seed % 3])
    y = signal.lfilter(c, a, 2 * rng.normal(size=700))
    y[(rng.random(700) < 0.2) & (np.arange(700) // 100 % 3 == 1)] = y[590:620] = np.nan
    reference = SARIMAX(y, order=(len(a) - 1, 0, len(c) - 1), tolerance=0).filter([*-a[1:], *c[1:], 4.0])
    kalman = KalmanFilter(a[:, None, None], c, np.array([[4.0]]))
    mean, variance = kalman.forecast(y[:, None], np.zeros((700, 1)), 1)
    np.testing.assert_allclose(mean[90:, 0], reference.forecasts[0, 90:], atol=1e-6)
    np.testing.assert_allclose(variance[90:, 0], reference.forecasts_error_cov[0, 0, 90:], rtol=1e-6)
    mean, variance = kalman.forecast(y[:, None], np.zeros((700, 1)), 4)
    for target in (150, 333, 455, 621):
        expected = reference.get_prediction(target - 3, target, dynamic=0)
        assert mean[target, 0] == pytest.approx(expected.predicted_mean[-1], abs=1e-6)
        assert variance[target, 0] == pytest.approx(expected.var_pred_mean[-1], rel=1e-6)


@pytest.mark.parametrize(
    ("lags", "c", "missing_fraction"), [(2, [1, -0.999], 0.3), (6, [1], 0.1), (50, [1, 0.5], 0.01)]
)
def test_kalman_filter_with_slow_decay_matches_statsmodels_on_a_long_series(lags, c, missing_fraction):
    rng, a, c = np.random.default_rng(0), np.r_[1, np.full(lags, -0.98 / lags)], np.array(c, float)
    y = signal.lfilter(c, a, rng.normal(size=2000))
    y[100:][rng.random(1900) < missing_fraction] = y[700:900] = np.nan
    reference = SARIMAX(y, order=(lags, 0, len(c) - 1), tolerance=0)
    # SARIMAX uses Harvey's state form. Convert KalmanFilter's prior to it: mean y[0] and a diffuse variance.
    size = reference.k_states
    past = hankel(np.r_[-a[1:], np.zeros(size - lags)])[:, :lags]
    errors = hankel(np.r_[c, np.zeros(size - len(c))])[:, : len(c)]
    reference.initialize_known(past.sum(axis=1) * y[0], 1e6 * past @ past.T + errors @ errors.T)
    reference = reference.filter([*-a[1:], *c[1:], 1.0], cov_type="none")
    mean, variance = KalmanFilter(a[:, None, None], c, np.eye(1)).forecast(y[:, None], np.zeros((2000, 1)), 1)
    np.testing.assert_allclose(mean[60:, 0], reference.forecasts[0, 60:], atol=1e-6)
    np.testing.assert_allclose(variance[60:, 0], reference.forecasts_error_cov[0, 0, 60:], rtol=1e-6)


def test_independently_missing_outputs_match_varmax_at_any_scale():
    rng, units = np.random.default_rng(0), np.array([1e-4, 1e4])
    slopes, noise, y = np.array([[0.5, 0.3], [-0.4, 0.6]]), np.array([[1, 0.5], [0.5, 2]]), rng.normal(size=(800, 2))
    y[5:][rng.random((795, 2)) < 0.3] = np.nan
    parameters = [*slopes.ravel(), *np.linalg.cholesky(noise)[np.tril_indices(2)]]
    reference = VARMAX(y, trend="n", tolerance=0).filter(parameters, cov_type="none")
    kalman = KalmanFilter(
        np.array([np.eye(2), -slopes * units[:, None] / units]), np.ones(1), noise * np.outer(units, units)
    )
    mean, variance = kalman.forecast(y * units, np.zeros((800, 2)), 1)
    np.testing.assert_allclose(mean[1:] / units, reference.forecasts.T[1:], atol=1e-9)
    np.testing.assert_allclose(variance[1:] / units**2, reference.forecasts_error_cov.diagonal()[1:], rtol=1e-9)


def test_correlated_outputs_match_statsmodels_var():
    rng = np.random.default_rng(5)
    noise, y = rng.normal(size=(3000, 2)) @ [[1, 2.0], [0, 0.5]], np.zeros((3000, 2))
    for t in range(2, 3000):
        y[t] = [[0.5, 0.3], [-0.4, 0.6]] @ y[t - 1] - 0.2 * y[t - 2] + [1, 2] + noise[t]
    table = {"p": y[:, 0], "q": y[:, 1]}
    model = cofit.fit(table, outputs=["p", "q"], order=2).model
    forecasts = model.predict(table, horizon=5)
    mean, low, high = VAR(y).fit(2).forecast_interval(y[-2:], 5)
    assert forecasts["output"][-2:].tolist() == ["p", "q"]
    np.testing.assert_allclose(forecasts["forecast"][-10:].reshape(5, 2), mean, rtol=1e-8)
    np.testing.assert_allclose(get_half_widths(forecasts)[-10:].reshape(5, 2), (high - low) / 2, rtol=2e-3)
    impulses = np.array(signal.dimpulse(model.to_scipy(), n=6)[1])
    np.testing.assert_allclose(impulses.transpose(1, 2, 0), VAR(y).fit(2).ma_rep(5), atol=1e-8)


def test_each_input_has_its_own_poles_and_delay():
    rng = np.random.default_rng(6)
    u, v, e = rng.normal(size=(3, 1500))
    y = signal.lfilter([1], [1, -0.8], u) + signal.lfilter([0, 0, 2], [1, 0.5], v)
    table = {"y": y + 0.01 * e, "u": u, "v.1": v}
    model = cofit.fit(table, outputs="y", inputs=["u", "v.1"], kind="oe", order=1, delay=[0, 2]).model
    np.testing.assert_allclose(signal.dlsim(model.to_scipy(), np.c_[u, v])[1][:, 0], y, atol=0.01)
    np.testing.assert_allclose(model.simulate(table)["forecast"][60:], y[60:], atol=0.01)
    assert model.to_control().input_labels == ["u", "v_1"]


@pytest.mark.parametrize(
    "keys",
    [
        {"kind": "linear"},
        {"kind": "linear", "horizon": 2},
        {"kind": "fir", "order": 3, "delay": [0, 2]},
        {"order": "na=1,nb=3", "intercept": "shared"},
        {"order": 2, "horizon": 3},
        {"order": 2, "intercept": "none"},
    ],
    ids=str,
)
def test_regression_forecasts_match_their_terms_in_pandas(keys):
    rng = np.random.default_rng(7)
    frame = pd.DataFrame(rng.normal(size=(300, 3)).cumsum(axis=0), columns=["y", "u", "v"])
    frame.loc[[50, 51, 120], "u"] = np.nan
    result = cofit.fit(frame, outputs="y", inputs=["u", "v"], **keys)
    agent, extended = result.agents["site-1"], frame.reindex(range(300 + keys.get("horizon", 1)))
    expected = agent["intercept"]["y"]
    for term, value in agent["coefficients"]["y"].items():
        column, _, lag = term.partition("[t")
        expected += value * extended[column].shift(-int(lag[:-1] or 0) if lag else keys.get("horizon", 0))
    forecasts = pd.DataFrame(result.model.predict(frame)).set_index("step")["forecast"]
    pd.testing.assert_series_equal(forecasts.dropna(), expected.dropna(), check_names=False, check_index_type=False)
    assert len(forecasts.dropna()) > 280


def test_hidden_layer_is_saved_with_the_model(tmp_path):
    x = np.random.default_rng(8).uniform(0, 10, 2000)
    keys = {"kind": "features", "order": 12, "ranges": {"x": [0, 10]}, "seed": 4}
    cofit.fit((x, np.sin(x / 2)), save=tmp_path / "m.json", **keys)
    model, new_inputs = cofit.load(tmp_path / "m.json"), np.linspace(1, 9, 30)
    np.testing.assert_allclose(model.predict(new_inputs)["forecast"], np.sin(new_inputs / 2), atol=0.01)
    with pytest.raises(cofit.InputError, match="not linear"):
        model.to_scipy()


def test_linear_model_converts_to_its_gains():
    x = np.random.default_rng(9).normal(size=(50, 2))
    model = cofit.fit((x, x @ [2, -3] + 1), kind="linear").model
    np.testing.assert_allclose(control.dcgain(model.to_control()), [[2, -3]])
    np.testing.assert_allclose(model.predict(np.array([[1.0, 1.0], [2, 0]]))["forecast"], [0, 5], atol=1e-9)


def test_forecast_ignores_outputs_after_its_origin(system_and_model):
    system, model = system_and_model
    site = add_offsets(system.generate_data(np.random.default_rng(10), 200))
    changed = site | {"y": site["y"] + (np.arange(200) >= 100)}
    before, after = (model.predict({"rig0": data}, horizon=4)["forecast"] for data in (site, changed))
    np.testing.assert_array_equal(before[:104], after[:104])
    assert (before[104] != after[104]) == (system.kind != "oe")


def test_planned_inputs_extend_the_forecast_with_widening_intervals(caplog):
    site = ARX.generate_data(np.random.default_rng(11), 500)
    model = cofit.fit(site, **ARX.get_model_keys()).model
    plan = {"y": np.r_[site["y"][:490], [np.nan] * 10], "u": site["u"]}
    forecasts, (a, b, *_) = model.predict(plan), get_polynomials(model)
    y = list(site["y"][:490])
    for t in range(490, 500):
        y.append(model.intercepts["site-1"]["y"] - np.dot(a[1:], y[:-3:-1]) + np.dot(b, site["u"][t : t - 3 : -1]))
    np.testing.assert_allclose(forecasts["forecast"][490:500], y[490:])
    assert (np.diff(get_half_widths(forecasts)[490:500]) > 0).all()
    assert model.predict(site, horizon=5)["step"][-1] == 500


def test_intercept_and_noise_are_per_site_and_estimated_for_a_new_site():
    rng = np.random.default_rng(12)
    low_noise, high_noise = ARX.generate_data(rng, 2000), replace(ARX, noise=3.0).generate_data(rng, 2000)
    model = cofit.fit({"quiet": low_noise, "loud": add_offsets(high_noise)}, **ARX.get_model_keys()).model
    forecasts = model.predict(
        {"quiet": low_noise, "loud": add_offsets(high_noise), "new": add_offsets(low_noise, -77, 5)}
    )
    assert [forecasts.scores[name]["y"]["rmse"] for name in forecasts.scores] == pytest.approx([1, 3, 1], rel=0.04)
    assert get_half_widths(forecasts)[[1000, 3000]] == pytest.approx([1.96, 3 * 1.96], rel=0.04)
    with pytest.raises(cofit.InputError, match="--as NAME"):
        model.simulate({"u": low_noise["u"]})


def test_isolated_agents_keep_their_own_coefficients():
    x = np.arange(30.0)
    sites = {"up": {"x": x, "y": 2 * x}, "down": {"x": x, "y": -x}}
    model = cofit.fit(sites, outputs="y", inputs="x", kind="linear", topology="alone").model
    assert model.predict({name: {"x": [5.0]} for name in sites})["forecast"] == pytest.approx([10, -5])


def test_unidentified_term_counts_as_zero():
    x = np.arange(30.0)
    model = cofit.fit({"x": x, "k": 0 * x + 3, "y": 2 * x + 1}, outputs="y", inputs=["x", "k"], kind="linear").model
    assert model.coefficients["y"]["k"] is None
    assert model.predict({"x": [4.0], "k": [3.0]})["forecast"] == pytest.approx([9])


def test_direct_model_rejects_other_horizons_and_simulation():
    site = ARX.generate_data(np.random.default_rng(13), 300)
    model = cofit.fit(site, **ARX.get_model_keys(), horizon=3).model
    assert model.predict(site, horizon=3)["step"][-1] == 302
    for operation in (lambda: model.predict(site, horizon=1), lambda: model.simulate(site)):
        with pytest.raises(cofit.InputError, match="3 steps ahead directly"):
            operation()
