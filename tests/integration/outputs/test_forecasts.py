"""Forecasts, their intervals, estimates and the trace, against pandas and statsmodels."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.stattools import acovf

import cofit
from cofit.agent.outputs.records.streams import format_step_times
from cofit.agent.outputs.records.whiteness import Autocorrelation
from cofit.common.config.values import MONTH_SECONDS
from cofit.common.forecasting.forecaster import RollingForecasts
from cofit.common.forecasting.intervals import ConformalIntervals
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings

from support.environment import get_shared_path
from support.output_readers import read_records
from support.systems import ARMAX, ARX, BJ, OE
from support.textbook import fit_pooled, list_lags, simulate_site

MODEL_KEYS = {"outputs": "y", "inputs": ["u", "v"]}


def fit_with_forecasts(directory, data, **keys):
    result = cofit.fit(data, forecasts=directory / "f.jsonl", **keys)
    return pd.DataFrame(read_records(directory / "f.jsonl")), result.agents


def test_forecast_equals_least_squares_on_rows_before_its_origin(tmp_path):
    frames = simulate_site(1, 80)
    frame, terms = frames["s0"], list_lags(y=(3, 4), u=(3, 4), v=(3, 4))
    forecasts, _ = fit_with_forecasts(tmp_path, frames, **MODEL_KEYS, order=2, horizon=3, steps_per_round=1)
    assert list(forecasts.step[-40:]) == list(range(43, 83))
    for record in forecasts[-40::5].itertuples():  # earlier forecasts may fall back to order 1
        fit = fit_pooled({"s0": frame[: record.step - 3]}, ["y"], terms)["s0"]
        parts = [
            value * frame[terms[term][0]][record.step - terms[term][1]]
            for term, value in fit["coefficients"]["y"].items()
        ]
        assert record.forecast == pytest.approx(fit["intercept"]["y"] + sum(parts), abs=1e-9)
        assert record.last_reading == frame.y[record.step - 3]


@pytest.mark.parametrize(
    "keys", [{"horizon": 4}, {"loss": "huber", "order": 2}, {"steps_per_round": 50}, {"kind": "armax", "order": 1}]
)
def test_forecasts_and_intervals_are_causal(tmp_path, keys):
    frames = simulate_site(2, 300, missing_rate=0.03)
    changed = {name: frame + 5.0 * (frame.index.to_numpy() > 220)[:, None] for name, frame in frames.items()}
    first, second = (
        fit_with_forecasts(tmp_path, data, **MODEL_KEYS, **keys)[0].set_index(["agent", "step"])
        for data in (frames, changed)
    )
    is_early = first.index.get_level_values("step") <= 220 + keys.get("horizon", 1)
    is_equal = np.isclose(first[["low", "high"]], second.loc[first.index, ["low", "high"]], rtol=0, atol=1e-9).all(
        axis=1
    )
    assert is_equal[is_early].all()
    assert not is_equal[~is_early].any()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"order": 3, "delay": [0, 2]},
        {"order": 2, "gaps": "zero", "intercept": "none"},
        {"order": 2, "loss": "huber"},
        {"outputs": ["y", "w"], "intercept": "shared"},
        {"kind": "fir", "order": 3},
        {"kind": "linear"},
        {"kind": "features", "order": 5},
    ],
    ids=str,
)
def test_forecasts_equal_trace_predictions_under_a_constant_estimate(tmp_path, keys):
    keys = MODEL_KEYS | {"steps_per_round": 100, "trace": tmp_path / "t.csv"} | keys
    frames = simulate_site(2, 400, missing_rate=0.03)
    forecasts, agents = fit_with_forecasts(tmp_path, frames, **keys)
    merged = forecasts.merge(pd.read_csv(tmp_path / "t.csv"), on=["agent", "step", "output"])
    merged = merged[merged.step > 305]
    # The trace fills a missing lag as the fit does, whereas forecasts bridge outputs and forward-fill inputs.
    differing_columns = ["y", "u", "v"] if keys.get("gaps") == "zero" else np.atleast_1d(keys["outputs"])
    order = agents["s0"]["order"]
    has_gap = {name: frame[differing_columns].isna().any(axis=1).rolling(order).max() for name, frame in frames.items()}
    if "kind" not in keys:
        merged = merged[[not has_gap[agent][step - 1] for agent, step in zip(merged.agent, merged.step, strict=True)]]
    assert len(merged) > 130
    if "loss" in keys:  # the Huber estimate changes within a round
        assert (merged.forecast - merged.predicted).abs().median() < 1e-9
    else:
        np.testing.assert_allclose(merged.forecast, merged.predicted, atol=1e-9)


@pytest.mark.parametrize("system", [ARMAX, OE, BJ], ids=lambda system: system.kind)
def test_filtered_model_forecasts_approach_the_true_predictor(tmp_path, system):
    site = system.generate_sites(0, 1, 900)["rig0"]
    true_errors = system.compute_errors(system.theta, site)
    frame = pd.DataFrame(site) + np.array([100.0, 7.0])
    forecasts, _ = fit_with_forecasts(tmp_path, frame, **system.get_model_keys(), steps_per_round=30)
    forecasts = forecasts.set_index("step").forecast
    assert forecasts.index[-1] == 900
    assert ((frame.y - forecasts - pd.Series(true_errors)).loc[500:899] ** 2).mean() < 0.05


def test_soft_sensor_forecasts_while_its_output_is_missing(tmp_path):
    x = np.random.default_rng(0).normal(size=200)
    y = np.where(np.arange(200) < 100, 2 * x + 1, np.nan)
    forecasts, _ = fit_with_forecasts(tmp_path, {"x": x, "y": y}, outputs="y", inputs="x", kind="linear")
    np.testing.assert_allclose(forecasts.set_index("step").forecast.loc[100:], 2 * x[100:] + 1, atol=1e-9)


def test_early_estimate_skips_high_leverage_forecasts(tmp_path):
    rng = np.random.default_rng(0)
    x = np.r_[1e-3 * rng.normal(size=12), 1 + 0.1 * rng.normal(size=48)]
    y = 2 * x + 0.1 * rng.normal(size=60)
    forecasts, _ = fit_with_forecasts(tmp_path, {"x": x, "y": y}, outputs="y", inputs="x", kind="linear")
    assert 12 not in set(forecasts.step) >= set(range(14, 60))
    assert np.abs(forecasts.forecast - y[forecasts.step]).max() < 0.5


def fit_input_spike(tmp_path, noise):
    """Fit a sinusoidal input with a spike at step 60, which has a high leverage only from order 3 on."""
    rng, steps = np.random.default_rng(0), np.arange(70)
    u = np.sin(steps / 4) + 1e-3 * rng.normal(size=70) + 0.3 * (steps == 60)
    y = lfilter([0, 1, 0.5, 0.2], [1], u) + noise * rng.normal(size=70)
    keys = {"kind": "fir", "order": 4, "steps_per_round": 1, "guard": False}
    forecasts = fit_with_forecasts(tmp_path, {"u": u, "y": y}, outputs="y", inputs="u", **keys)[0].set_index("step")
    assert set(forecasts.index) >= set(range(30, 70))
    rows = np.arange(4, 60)  # the row of the origin is learned after its forecast is made

    def predict_least_squares(order):
        lagged = np.column_stack([np.ones(70), *(np.roll(u, lag + 1) for lag in range(order))])
        return lagged[61] @ np.linalg.lstsq(lagged[rows], y[rows])[0]

    return forecasts, y, predict_least_squares


def test_early_estimate_falls_back_to_the_highest_supported_order(tmp_path):
    forecasts, y, predict_least_squares = fit_input_spike(tmp_path, noise=0.1)
    assert abs(predict_least_squares(4) - y[61]) > 1
    assert forecasts.forecast[61] == pytest.approx(predict_least_squares(2), rel=1e-9)
    assert (forecasts.forecast - pd.Series(y)).loc[30:].abs().max() < 0.6


def test_early_estimate_extrapolates_significant_terms_with_a_wider_interval(tmp_path):
    forecasts, y, predict_least_squares = fit_input_spike(tmp_path, noise=1e-5)
    assert forecasts.forecast[61] == pytest.approx(predict_least_squares(4), rel=1e-7)
    assert forecasts.low[61] < y[61] < forecasts.high[61]
    assert (forecasts.high - forecasts.low)[61] > 10 * (forecasts.high - forecasts.low)[60]


NOISE_GENERATORS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "t3": lambda rng, n: rng.standard_t(3, n),
    "skewed": lambda rng, n: rng.exponential(size=n) - 1,
    "growing": lambda rng, n: rng.normal(size=n) * np.linspace(1, 5, n),
}


@pytest.mark.parametrize(
    ("noise", "horizon"), [*((noise, 1) for noise in NOISE_GENERATORS), ("normal", 12), ("growing", 12)]
)
def test_95_percent_intervals_cover_93_to_97_percent(tmp_path, noise, horizon):
    rng, sites = np.random.default_rng(1), {}
    for name in "abc":
        u = rng.normal(size=3000)
        y = lfilter([0, 1, 0.5], [1, *ARX.a], u) + lfilter([1], [1, *ARX.a], NOISE_GENERATORS[noise](rng, 3000))
        sites[name] = pd.DataFrame({"y": y, "u": u})
    forecasts, agents = fit_with_forecasts(
        tmp_path, sites, outputs="y", inputs="u", horizon=horizon, steps_per_round=20
    )
    for name, agent_records in forecasts[forecasts.step < 3000].groupby("agent"):
        actual = sites[name].y.to_numpy()[agent_records.step]
        coverage = ((agent_records.low <= actual) & (actual <= agent_records.high)).mean()
        print(noise, horizon, name, f"{coverage:.4f}")
        assert 0.93 <= coverage <= 0.97
        assert agents[name]["monitoring"]["forecasts"]["y"] == pytest.approx(
            {
                "forecasts": len(agent_records),
                "coverage": coverage,
                "rmse": np.sqrt(((actual - agent_records.forecast) ** 2).mean()),
                "baseline_rmse": np.sqrt(((actual - agent_records.last_reading) ** 2).mean()),
            }
        )
    if (noise, horizon) == ("normal", 1):
        assert (forecasts.high - forecasts.forecast).median() == pytest.approx(1.96, rel=0.05)


@pytest.mark.system
@pytest.mark.parametrize("horizon", [1, 6])
def test_intervals_cover_beijing(tmp_path, horizon):
    keys = {"outputs": "PM2.5", "inputs": ["WSPM", "DEWP"], "time": ["year", "month", "day", "hour"]}
    agents = cofit.fit(
        sorted(get_shared_path("data/beijing").glob("*.csv*")), **keys, horizon=horizon, forecasts=tmp_path / "f.csv"
    ).agents
    scores = pd.DataFrame([agent["monitoring"]["forecasts"]["PM2.5"] for agent in agents.values()])
    print(scores.describe())
    assert scores.coverage.between(0.93, 0.97).all()
    assert (scores.rmse < scores.baseline_rmse).all()


@pytest.mark.parametrize("lead", [0, 1, 7])
def test_half_widths_are_independent_of_batching(lead):
    rng = np.random.default_rng(lead)
    steps = np.flatnonzero(rng.random(700) < 0.9)
    actual, ones = rng.normal(size=(len(steps), 1)), np.ones((len(steps), 1))
    actual[rng.random(len(steps)) < 0.05] = np.nan
    forecasts = RollingForecasts(steps + lead, 0 * ones, ones, ones, steps % 50 == 0, 0 * ones)

    def compute_widths(batches):
        intervals = ConformalIntervals(0, lead, 0.8)
        return np.concatenate(
            [
                intervals.compute_half_widths(
                    RollingForecasts(*(column[batch] for column in forecasts)), Readings(steps[batch], actual[batch])
                )
                for batch in batches
            ]
        )

    rows = np.arange(len(steps))
    np.testing.assert_array_equal(compute_widths([rows]), compute_widths(rows[:, None]))
    np.testing.assert_array_equal(compute_widths([rows]), compute_widths(np.array_split(rows, 37)))
    assert np.median(compute_widths([rows])) == pytest.approx(1.28, rel=0.15)


def test_trace_and_estimates_match_the_result(tmp_path):
    agents = cofit.fit(
        simulate_site(2, 300, missing_rate=0.02), **MODEL_KEYS, trace=tmp_path / "t.csv", every=50
    ).agents
    trace, path = pd.read_csv(tmp_path / "t.csv"), pd.read_csv(tmp_path / "t.estimates.csv")
    for name, agent in agents.items():
        agent_records, steps = trace[trace.agent == name], path[path.agent == name].step.unique()
        assert list(agent_records.serial) == list(range(1, agent["rows_used"] + 1))
        assert np.sqrt(((agent_records.actual - agent_records.predicted) ** 2).mean()) == pytest.approx(
            agent["rmse"]["y"]
        )
        assert np.sqrt(((agent_records.actual - agent_records.baseline) ** 2).mean()) == pytest.approx(
            agent["baseline_rmse"]["y"]
        )
        assert set(np.diff(steps[:-1])) <= set(range(50, 58))
        last = path[path.agent == name].query("serial == serial.max()").set_index("term")
        assert last.value.to_dict() == pytest.approx(
            agent["coefficients"]["y"] | {"(intercept)": agent["intercept"]["y"]}
        )
        assert last.stderr.dropna().to_dict() == pytest.approx(agent["stderr"]["y"])


def test_output_streams_do_not_change_the_fit(tmp_path):
    keys = MODEL_KEYS | {"forgetting": 0.98}
    files = {stream: tmp_path / f"{stream}.csv" for stream in ("forecasts", "estimates", "alarms", "trace")}
    without_outputs, with_outputs = (
        cofit.fit(simulate_site(2, 200), **keys, **options).agents["s0"] for options in ({}, files)
    )
    assert without_outputs | {"monitoring": None} == with_outputs | {"monitoring": None}


@pytest.mark.parametrize("first_lag", [1, 5])
def test_autocorrelation_matches_statsmodels_across_gaps_and_batches(first_lag):
    rng = np.random.default_rng(0)
    errors = np.convolve(rng.normal(size=600), np.ones(8))
    errors[rng.random(len(errors)) < 0.1] = errors[200:300] = 0
    steps, streamed = np.flatnonzero(errors), Autocorrelation(first_lag)
    for part in np.split(steps, [1, 2, 2, 40, 300]):
        streamed.add_errors(part, errors[part])
    expected = acovf(errors, demean=False)
    np.testing.assert_allclose(
        streamed.create_summary().autocorrelation, expected[first_lag:][:20] / expected[0], atol=1e-6
    )


@pytest.mark.parametrize(
    ("start", "interval", "expected"),
    [
        ("2024-03-31 00:30", 1800.0, ["2024-03-31T00:30:00Z", "2024-03-31T01:00:00Z"]),
        ("2024-03-31 00:30", 0.25, ["2024-03-31T00:30:00.000000Z", "2024-03-31T00:30:00.250000Z"]),
        ("2023-02-01", MONTH_SECONDS, ["2023-02-01T00:00:00Z", "2023-03-01T00:00:00Z"]),
        ("2024-01-31", MONTH_SECONDS, ["2024-01-31T00:00:00Z", "2024-02-29T00:00:00Z"]),
    ],
)
def test_step_times_follow_the_calendar(start, interval, expected):
    assert (
        format_step_times(SourceMetadata(start=pd.Timestamp(start).timestamp(), interval=interval), np.arange(2))
        == expected
    )
