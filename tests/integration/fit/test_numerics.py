"""cofit.fit on real data, at extreme scales, and on problems where textbook RLS fails."""

import logging

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter

import cofit

from support import nist
from support.environment import ROOT, get_shared_path
from support.textbook import assert_same_fit, build_design_matrix, fit_pooled, list_lags, simulate_site

BEIJING_OPTIONS = {"outputs": "PM2.5", "inputs": ["WSPM", "DEWP"], "time": ["year", "month", "day", "hour"]}


def list_beijing_files():
    return sorted(get_shared_path("data/beijing").glob("*.csv"))


def compute_pooled_rmse(result):
    agents = result.agents.values()
    squares = [next(iter(agent["rmse"].values())) ** 2 for agent in agents]
    return np.sqrt(np.average(squares, weights=[agent["rows_scored"] for agent in agents]))


@pytest.mark.system
def test_beijing_fit_matches_statsmodels_pooled_ols():
    terms = list_lags(**dict.fromkeys(["PM2.5", "WSPM", "DEWP"], range(1, 7)))
    rows = pd.concat(
        {path.stem: build_design_matrix(pd.read_csv(path), ["PM2.5"], terms) for path in list_beijing_files()}
    )
    dummies = pd.get_dummies(rows.index.get_level_values(0), dtype=float).set_index(rows.index)
    expected = sm.OLS(rows["PM2.5"], rows[list(terms)].join(dummies)).fit()
    agents = cofit.fit(list_beijing_files(), **BEIJING_OPTIONS, order=6).agents
    assert len(agents) == 12
    for name, agent in agents.items():
        assert agent["coefficients"]["PM2.5"] == pytest.approx(expected.params[list(terms)].to_dict(), abs=1e-10)
        assert agent["intercept"]["PM2.5"] == pytest.approx(expected.params[name], abs=1e-9)
        assert agent["stderr"]["PM2.5"] == pytest.approx(expected.bse[list(terms)].to_dict(), rel=0.03)
        assert (agent["rows_used"], agent["set_aside"]) == (dummies[name].sum(), {})


@pytest.mark.system
def test_pooling_lowers_rmse_on_beijing_data():
    pooled_rmse = compute_pooled_rmse(cofit.fit(list_beijing_files(), **BEIJING_OPTIONS))
    assert pooled_rmse <= 19.15
    assert pooled_rmse < compute_pooled_rmse(cofit.fit(list_beijing_files(), **BEIJING_OPTIONS, topology="alone"))


def test_pooling_lowers_rmse_on_weather_example():
    path = ROOT / "examples/weather/network.toml"
    pooled_rmse = compute_pooled_rmse(cofit.fit(path))
    assert pooled_rmse <= 1.50
    assert pooled_rmse < compute_pooled_rmse(cofit.fit(path, topology="alone"))


@pytest.mark.parametrize("options", [{}, {"order": 2, "intercept": "shared"}, {"order": 2, "forgetting": 0.98}])
@pytest.mark.parametrize("column", ["y", "u"])
def test_fit_is_invariant_to_column_scale_and_offset(column, options):
    frames, options = simulate_site(steps=150, missing_rate=0.01), {"outputs": "y", "inputs": ["u", "v"], **options}
    baseline = cofit.fit(frames, **options).agents["s1"]
    for scale, offset in [(1e-6, 0), (1e6, 0), (1, 1e5)]:
        transformed = {name: frame.assign(**{column: frame[column] * scale + offset}) for name, frame in frames.items()}
        actual, scales = cofit.fit(transformed, **options).agents["s1"], {"y": 1, "u": 1, "v": 1, column: scale}
        for key in ("coefficients", "stderr"):
            restored = {term: value * scales[term[0]] / scales["y"] for term, value in actual[key]["y"].items()}
            assert restored == pytest.approx(baseline[key]["y"], rel=1e-7)
        assert actual["rmse"]["y"] / scales["y"] == pytest.approx(baseline["rmse"]["y"], rel=1e-7)


def fit_nist(case, site_count):
    partitions = [(case.x[site::site_count], case.y[site::site_count]) for site in range(site_count)]
    return cofit.fit(partitions, kind="linear", intercept="shared" if case.intercept else "none").agents["site-1"]


@pytest.mark.parametrize("sites", [1, 3])
@pytest.mark.parametrize("name", [name for name in nist.DATASET_NAMES if name != "Filip"])
def test_fit_matches_nist_certified_values(name, sites):
    case = nist.load_dataset(name)
    agent = fit_nist(case, sites)
    actual = [agent["intercept"]["y"]] * case.intercept + list(agent["coefficients"]["y"].values())
    assert nist.count_correct_digits(actual, case.coefficients) >= (5 if name.startswith("Wampler") else 10)
    if sites == 1 and case.stderr.all():
        actual = [agent["intercept_stderr"]["y"]] * case.intercept + list(agent["stderr"]["y"].values())
        assert nist.count_correct_digits(actual, case.stderr) >= 5


@pytest.mark.parametrize("sites", [1, 3])
def test_filip_reports_unidentified_terms(sites, caplog):
    case = nist.load_dataset("Filip")
    with caplog.at_level(logging.WARNING):
        agent = fit_nist(case, sites)
    coefficients = agent["coefficients"]["y"]
    unidentified = [term for term, value in coefficients.items() if value is None]
    assert unidentified and agent["unidentified"] == unidentified
    assert f"can't identify {', '.join(unidentified)}" in caplog.text
    identified_columns = case.x[:, [value is not None for value in coefficients.values()]]
    expected = sm.OLS(case.y, sm.add_constant(identified_columns / identified_columns.std(axis=0))).fit().params[
        1:
    ] / identified_columns.std(axis=0)
    assert nist.count_correct_digits([value for value in coefficients.values() if value is not None], expected) >= 4


def test_pooling_identifies_terms_that_no_single_site_excites():
    frames = simulate_site(2)
    frames["s0"]["u"], frames["s1"]["v"] = 3.0, 0.0
    options = {"outputs": "y", "inputs": ["u", "v"], "order": 1}
    assert_same_fit(cofit.fit(frames, **options).agents, fit_pooled(frames, ["y"], list_lags(y=[1], u=[1], v=[1])))
    alone = cofit.fit(frames, **options, topology="alone").agents
    assert [agent["unidentified"] for agent in alone.values()] == [["u[t-1]"], ["v[t-1]"]]


def test_collinear_column_is_null_and_leaves_other_coefficients_unchanged():
    frames = {name: frame.assign(fahrenheit=1.8 * frame["u"] + 32) for name, frame in simulate_site().items()}
    agents = cofit.fit(frames, outputs="y", inputs=["u", "fahrenheit", "v"], order=1).agents
    assert [agent["coefficients"]["y"].pop("fahrenheit[t-1]") for agent in agents.values()] == [None] * 3
    assert_same_fit(agents, fit_pooled(frames, ["y"], list_lags(y=[1], u=[1], v=[1])))


def test_missing_value_drops_only_rows_that_contain_it():
    frames = simulate_site()
    frames["s0"].loc[100, "y"] = frames["s1"].loc[100, "u"] = np.nan
    agents = cofit.fit(frames, outputs="y", inputs="u", order=3).agents
    assert [agent["rows_used"] for agent in agents.values()] == [297 - 4, 297 - 3, 297]
    assert_same_fit(agents, fit_pooled(frames, ["y"], list_lags(y=[1, 2, 3], u=[1, 2, 3])))


@pytest.mark.parametrize("idle_steps", [800, pytest.param(50_000, marks=pytest.mark.system)])
@pytest.mark.parametrize(("level", "jitter", "order"), [(0, 0, 1), (1, 0, "auto"), (1, 1e-3, "auto"), (0, 1e-6, 1)])
def test_constant_input_under_forgetting_causes_no_windup(level, jitter, order, idle_steps):
    rng, sites = np.random.default_rng(0), {}
    for name in ("a", "b"):
        u, noise = rng.normal(size=(2, 500 + idle_steps + 100))
        u[500:-100] = level + jitter * u[500:-100]
        sites[name] = {"u": u, "y": lfilter([0, 2], [1, -0.5], u) + lfilter([0.1], [1, -0.5], noise)}
    options = {
        "outputs": "y",
        "inputs": "u",
        "order": order,
        "forgetting": 0.98,
        "steps_per_round": 1 + idle_steps // 5000,
    }

    def fit_first_steps(steps):
        agent = cofit.fit({n: {c: v[:steps] for c, v in site.items()} for n, site in sites.items()}, **options).agents[
            "a"
        ]
        return agent["coefficients"]["y"], agent["rows_scored"] * agent["rmse"]["y"] ** 2, agent["set_aside"]

    (_, initial_sse, _), (idle_coefficients, idle_sse, _), (_, final_sse, set_aside) = (
        fit_first_steps(500),
        fit_first_steps(-100),
        fit_first_steps(None),
    )
    assert idle_coefficients["u[t-1]"] == pytest.approx(2, abs=0.15)
    assert np.sqrt((idle_sse - initial_sse) / idle_steps) < 0.11
    assert np.sqrt((final_sse - idle_sse) / 100) < 0.15
    assert not set_aside


def test_anti_windup_works_while_model_order_grows():
    u, noise = np.random.default_rng(0).normal(size=(2, 1700))
    u[500:] = 1 + 1e-3 * u[500:]
    site = {"u": u, "y": lfilter([0, 2], [1, -0.5], u) + lfilter([0.1], [1, -0.5], noise)}
    agent = cofit.fit(site, outputs="y", inputs="u", forgetting=0.98).agents["site-1"]
    assert agent["coefficients"]["y"]["u[t-1]"] == pytest.approx(2, abs=0.15)
