"""The guard, through cofit.fit with default settings."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import cofit

from support.environment import ROOT, get_shared_path
from support.textbook import assert_same_fit, fit_pooled, list_lags, simulate_site

MODEL = {"outputs": "y", "inputs": ["u", "v"], "order": 2, "steps_per_round": 50}
TERMS = list_lags(y=[1, 2], u=[1, 2], v=[1, 2])


def assert_plain_least_squares(frames, output="y", inputs=("u", "v")):
    agents = cofit.fit(frames, outputs=output, inputs=list(inputs), order=2, steps_per_round=500).agents
    assert not any(agent["set_aside"] for agent in agents.values())
    assert_same_fit(agents, fit_pooled(frames, [output], list_lags(**dict.fromkeys([output, *inputs], (1, 2)))), 1e-8)


@pytest.mark.parametrize("column", ["y", "u"])
@pytest.mark.parametrize("start", [0, 1, 5, 150, -1])
@pytest.mark.parametrize(("value", "length"), [(1e30, 1), (-9999, 1), (-9999, 60), (1048, 1), (-8888, 20)])
def test_a_fault_counts_as_a_missing_value(value, length, start, column, caplog):
    frames = simulate_site(2)
    start = start if start >= 0 else 300 - length
    faulty = frames["s1"].index[start : start + length]
    frames["s1"].loc[faulty, column] = value
    agents = cofit.fit(frames, **MODEL).agents
    assert [agent["set_aside"] for agent in agents.values()] == [{}, {column: length}]
    assert f"s1: set aside {column} = {value:g} at step {start}" in caplog.text
    frames["s1"].loc[faulty, column] = np.nan
    assert_same_fit(agents, fit_pooled(frames, ["y"], TERMS))


def test_the_guard_can_be_turned_off():
    frames = simulate_site(2)
    frames["s1"].loc[150, "u"] = -9999
    assert_same_fit(cofit.fit(frames, **MODEL, guard=False).agents, fit_pooled(frames, ["y"], TERMS))


@pytest.mark.parametrize(("output", "inputs"), [("temp", ["dewp", "wind_speed"]), ("wind_speed", ["temp"])])
def test_the_faulty_wind_speed_at_newark_is_set_aside(output, inputs):
    path = ROOT / "examples/weather/network.toml"
    options = {"outputs": output, "inputs": inputs, "order": 3, "steps_per_round": 500}
    agents = cofit.fit(path, **options).agents
    assert [agent["set_aside"] for agent in agents.values()] == [{"wind_speed": 1}, {}, {}]
    assert_same_fit(agents, cofit.fit(path, **options, guard=False, valid={"wind_speed": (0, 200)}).agents)


def test_beijing_pollution_peaks_and_heavy_rain_are_retained():
    paths = sorted(get_shared_path("data/beijing").glob("*.csv"))
    frames = {path.stem: pd.read_csv(path, usecols=["PM2.5", "RAIN"]) for path in paths}
    assert_plain_least_squares(frames, "PM2.5", ["RAIN"])


@pytest.mark.parametrize("start", [3, 20, 150])
@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_a_step_input_is_retained(start, jitter):
    frames = simulate_site(2)
    frame = frames["s0"]
    frame["u"] = jitter * frame["u"] + 100.0 * (frame.index >= start)
    frame["y"] = lfilter([0, 0.1], [1, -0.9], frame["u"]) + 0.1 * frame["w"]
    assert_plain_least_squares(frames)


@pytest.mark.parametrize("start", [3, 20, 150, 295])
@pytest.mark.parametrize("column", ["y", "u"])
def test_a_lasting_level_shift_is_retained(column, start):
    frames = simulate_site(2)
    frames["s0"].loc[start:, column] += 1000
    assert_plain_least_squares(frames)
