"""Each key of [model], through cofit.fit, against an independent reference."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import cofit

from support.literal_algorithm import (
    build_arx_regressors,
    build_directed_cycle,
    build_paper_case,
    compute_distance,
    run_algorithm_1,
)
from support.textbook import assert_same_fit, build_design_matrix, fit_pooled, list_lags, simulate_site

SITES = simulate_site(steps=[200, 260, 150])
INCOMPLETE_SITES = simulate_site(steps=[200, 260, 150], missing_rate=0.03)
ARX_KEYS = {"outputs": "y", "inputs": ["u", "v"]}
TWO_LAGS = list_lags(y=[1, 2], u=[1, 2], v=[1, 2])


@pytest.mark.parametrize("steps", [30, 100, 400])
def test_fit_matches_algorithm_1_when_capacity_is_exceeded(tmp_path, steps):
    path, expected = build_paper_case(tmp_path, steps)
    assert compute_distance(cofit.fit(path).agents, expected) < 1e-10
    assert expected["site0"]["y1"] != pytest.approx(
        expected["site3"]["y1"], abs=1e-4
    )  # the agents differ, so a pooled fit would fail


def test_rmse_matches_algorithm_1_predictions():
    frames, graphs = simulate_site(4, 80), build_directed_cycle(4)
    readings = np.stack([frame[["y", "u", "v"]] for frame in frames.values()], axis=1)
    y = readings[:, :, :1]
    _, predictions = run_algorithm_1(build_arx_regressors(readings, 2), y, graphs, beta=3.0)
    paper_options = {"intercept": "none", "gaps": "zero", "beta": 3.0, "steps_per_round": 1, "settle": False}
    agents = cofit.fit(frames, **ARX_KEYS, order=2, topology=np.array(graphs), **paper_options).agents.values()
    for key, errors in (("rmse", (predictions - y)[1:]), ("baseline_rmse", np.diff(y, axis=0))):
        assert [agent[key]["y"] for agent in agents] == pytest.approx(np.sqrt((errors**2).mean(axis=0)).ravel())


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"order": 2}, TWO_LAGS),
        ({"order": "na=1,nb=3"}, list_lags(y=[1], u=[1, 2, 3], v=[1, 2, 3])),
        ({"order": "na=3,nb=1"}, list_lags(y=[1, 2, 3], u=[1], v=[1])),
        ({"order": "na=0,nb=2"}, list_lags(u=[1, 2], v=[1, 2])),
        ({"order": 3, "inputs": []}, list_lags(y=[1, 2, 3])),
        ({"order": 2, "delay": 0}, list_lags(y=[1, 2], u=[0, 1], v=[0, 1])),
        ({"order": 2, "delay": [4, 0]}, list_lags(y=[1, 2], u=[4, 5], v=[0, 1])),
        ({"order": 2, "horizon": 3}, list_lags(y=[3, 4], u=[3, 4], v=[3, 4])),
        ({"order": 1, "horizon": 3, "delay": [0, 5]}, list_lags(y=[3], u=[3], v=[5])),
        ({"order": 3, "kind": "fir"}, list_lags(u=[1, 2, 3], v=[1, 2, 3])),
        ({"order": 2, "kind": "fir", "delay": 0}, list_lags(u=[0, 1], v=[0, 1])),
        ({"kind": "linear"}, {"u": ("u", 0), "v": ("v", 0)}),
        ({"kind": "linear", "order": 1}, {"u": ("u", 0)}),
        ({"kind": "linear", "horizon": 2}, {"u": ("u", 2), "v": ("v", 2)}),
    ],
)
def test_kinds_and_lags(options, terms):
    assert_same_fit(
        cofit.fit(INCOMPLETE_SITES, **ARX_KEYS | options).agents, fit_pooled(INCOMPLETE_SITES, ["y"], terms)
    )


@pytest.mark.parametrize("gaps", ["drop", "hold", "zero"])
@pytest.mark.parametrize("intercept", ["local", "shared", "none"])
@pytest.mark.parametrize("forgetting", [1.0, 0.98])
def test_gaps_intercepts_and_forgetting(gaps, intercept, forgetting):
    options = {"gaps": gaps, "intercept": intercept, "forgetting": forgetting}
    guard = intercept != "none"  # without an intercept, one site's offset harms the others and it is quarantined
    assert_same_fit(
        cofit.fit(INCOMPLETE_SITES, **ARX_KEYS, order=2, guard=guard, **options).agents,
        fit_pooled(INCOMPLETE_SITES, ["y"], TWO_LAGS, **options),
    )


@pytest.mark.parametrize("gaps", ["drop", "hold", "zero"])
@pytest.mark.parametrize(("order", "count"), [("log:1.2", int(math.log(260) ** 1.2)), ("power:0.3", int(260**0.3))])
def test_growing_orders_converge_to_the_pooled_fit(order, count, gaps):
    terms = list_lags(**dict.fromkeys("yuv", range(1, count + 1)))
    agents = cofit.fit(INCOMPLETE_SITES, **ARX_KEYS, order=order, gaps=gaps, capacity=3).agents
    assert_same_fit(agents, fit_pooled(INCOMPLETE_SITES, ["y"], terms, gaps))
    assert {(agent["order"], agent["dimension"]) for agent in agents.values()} == {(count, 3 * count)}


@pytest.mark.parametrize("outputs", [["y"], ["y", "w"]])
def test_auto_order_minimizes_pooled_bic(outputs):
    def compute_bic(order):
        terms = list_lags(**dict.fromkeys([*outputs, "u", "v"], range(1, order + 1)))
        rows = [build_design_matrix(frame, outputs, terms, "hold") for frame in INCOMPLETE_SITES.values()]
        rows = pd.concat([site - site.mean() for site in rows])
        x, y = rows[list(terms)].to_numpy(), rows[outputs].to_numpy()
        residuals = y - x @ np.linalg.lstsq(x, y)[0]
        log_determinant = np.linalg.slogdet(residuals.T @ residuals)[1]
        return len(y) * log_determinant + len(terms) * len(outputs) * np.log(len(y)), terms

    _, terms = min(map(compute_bic, range(1, 14)))
    agents = cofit.fit(INCOMPLETE_SITES, outputs=outputs, inputs=["u", "v"]).agents
    assert_same_fit(agents, fit_pooled(INCOMPLETE_SITES, outputs, terms, "hold"))
    assert agents["s0"]["order"] == 2


def test_auto_order_selects_leading_inputs_of_a_linear_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 6))
    result = cofit.fit((x, x[:, :3].sum(axis=1) + rng.normal(size=300)), kind="linear", order="auto")
    assert list(result.agents["site-1"]["coefficients"]["y"]) == ["x0", "x1", "x2"]


@pytest.mark.parametrize("forgetting", [1.0, 0.99])
@pytest.mark.parametrize(
    ("initial", "matrix"),
    [
        (None, 0.0),
        (0.5, 0.5),
        ([[1, 2], [3, 4]], [[1, 2], [3, 4], [0, 0]]),
        ({"w": {"u[t-1]": 7}}, [[0, 0], [0, 0], [0, 7]]),
    ],
)
def test_prior_gives_pooled_ridge_regression(initial, matrix, forgetting):
    options = {"beta": 0.01, "forgetting": forgetting}
    agents = cofit.fit(SITES, outputs=["y", "w"], inputs="u", order=1, initial=initial, **options).agents
    assert_same_fit(agents, fit_pooled(SITES, ["y", "w"], list_lags(y=[1], w=[1], u=[1]), initial=matrix, **options))


@pytest.mark.parametrize("intercept", ["local", "shared", "none"])
def test_standard_errors_match_statsmodels(intercept):
    frames = {name: frame - frame.mean() for name, frame in SITES.items()}
    rows = pd.concat({name: build_design_matrix(frame, ["y"], TWO_LAGS) for name, frame in frames.items()})
    dummies = pd.get_dummies(rows.index.get_level_values(0), dtype=float).set_index(rows.index)
    constants = {"local": dummies, "shared": dummies.sum(axis=1).rename("s1"), "none": None}[intercept]
    expected = sm.OLS(rows["y"], pd.concat([rows[list(TWO_LAGS)], constants], axis=1)).fit().bse
    agent = cofit.fit(frames, **ARX_KEYS, order=2, intercept=intercept).agents["s1"]
    assert agent["stderr"]["y"] == pytest.approx(expected[list(TWO_LAGS)].to_dict(), rel=0.03)
    assert agent["intercept_stderr"]["y"] == pytest.approx(expected.get("s1", 0.0), rel=0.03)


def test_polynomials_use_matlab_convention():
    agent = cofit.fit(SITES, **ARX_KEYS, order="na=2,nb=1", delay=[0, 2]).agents["s0"]
    theta = agent["coefficients"]["y"]
    assert agent["polynomials"] == {
        "A": [1, -theta["y[t-1]"], -theta["y[t-2]"]],
        "B": {"u": [theta["u[t]"]], "v": [0, 0, theta["v[t-2]"]]},
        "C": [1],
    }


def test_timestamps_align_rows_and_convert_the_horizon():
    """The sites start at different times and skip timestamps. Forgetting discounts a row by elapsed time."""
    offset_frames = {name: frame.set_axis(frame.index + 20 * i) for i, (name, frame) in enumerate(SITES.items())}
    sparse_frames = {name: frame.drop([60, 61, 100]) for name, frame in offset_frames.items()}
    timestamped = {
        name: frame.assign(at=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index * 30, "min"))[::-1]
        for name, frame in sparse_frames.items()
    }
    agents = cofit.fit(timestamped, **ARX_KEYS, order=1, time="at", horizon="1h", forgetting=0.99).agents
    gridded = {name: frame.reindex(offset_frames[name].index) for name, frame in sparse_frames.items()}
    assert_same_fit(agents, fit_pooled(gridded, ["y"], list_lags(y=[2], u=[2], v=[2]), forgetting=0.99))


@pytest.mark.parametrize("seed", range(30))
def test_random_settings_settle_at_the_pooled_fit(seed):
    rng = np.random.default_rng(seed)

    def choose_option(*choices):
        return choices[rng.integers(len(choices))]

    sites = choose_option(1, 2, 3, 5, 7)
    lengths = rng.integers(60, 140, sites)
    frames = simulate_site(sites, lengths, seed, missing_rate=choose_option(0, 0.02))
    outputs = choose_option(["y"], ["w", "y"])
    order, count = choose_option(
        (1, 1), (3, 3), ("log:1", int(math.log(max(lengths)))), ("power:0.25", int(max(lengths) ** 0.25))
    )
    model = {
        "gaps": choose_option("drop", "hold", "zero"),
        "intercept": choose_option("local", "shared", "none"),
        "forgetting": choose_option(1.0, 0.99),
        "beta": choose_option(None, 0.1),
    }
    network = {
        "topology": choose_option("exponential", "ring", "complete", "random"),
        "steps_per_round": choose_option("auto", 1, 7, 1000),
        "capacity": choose_option(None, 1, 100),
    }
    agents = cofit.fit(frames, outputs=outputs, inputs="u", order=order, **model, **network).agents
    terms = list_lags(**dict.fromkeys([*outputs, "u"], range(1, count + 1)))
    assert_same_fit(agents, fit_pooled(frames, outputs, terms, **model))
