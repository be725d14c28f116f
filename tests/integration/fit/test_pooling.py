"""Partial pooling: a site forecasts from the shared fit only as far as that serves it."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import cofit

from support.environment import ROOT, get_shared_path
from support.textbook import assert_same_fit, fit_pooled, list_lags

MODEL = {"outputs": "temp", "inputs": "power"}


def simulate_rooms(seed, site_count, row_count=3000):
    """Return frames of temp = 0.8 temp[t-1] + 0.002 power[t-1] + 3 + noise(0.1), by site name."""
    rng, frames = np.random.default_rng(seed), {}
    for index in range(site_count):
        power = 500 + lfilter([100], [1, -0.9], rng.normal(size=row_count))
        forcing = 0.002 * np.r_[0, power[:-1] - 500] + rng.normal(0, 0.1, row_count)
        frames[f"s{index}"] = pd.DataFrame({"temp": 20 + lfilter([1], [1, -0.8], forcing), "power": power})
    return frames


def assign_rows(frame, start, **columns):
    frame = frame.copy()
    for column, values in columns.items():
        frame.loc[start : start + len(values) - 1, column] = values
    return frame


FAULTS = {
    "garbage row": lambda frame, rng: assign_rows(frame, 1500, temp=[6553.5], power=[65535.0]),
    "four garbage values": lambda frame, rng: assign_rows(frame, 1500, temp=[119.5, -40, 850, 3]),
    "85": lambda frame, rng: assign_rows(frame, 1500, temp=[85.0]),
    "0": lambda frame, rng: assign_rows(frame, 1500, temp=[0.0]),
    "stuck at the start": lambda frame, rng: assign_rows(frame, 0, temp=[-8888.0] * 1101),
    "long garbage": lambda frame, rng: assign_rows(frame, 700, temp=rng.uniform(-3000, 3000, 200)),
    "other input units": lambda frame, rng: frame.assign(power=1000 * frame.power),
    "fahrenheit": lambda frame, rng: frame.assign(temp=1.8 * frame.temp + 32),
    "noise": lambda frame, rng: frame.assign(temp=frame.temp + rng.normal(0, 10, len(frame))),
}


def get_rmse(agents, names, output="temp"):
    return np.array([agents[name]["rmse"][output] for name in names])


@pytest.fixture(scope="module", params=[2, 3, pytest.param(12, marks=pytest.mark.system)])
def clean_run(request):
    frames = simulate_rooms(request.param, request.param)
    return frames, cofit.fit(frames, **MODEL).agents


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_site_raises_no_other_rmse_by_ten_percent(clean_run, fault):
    frames, clean_agents = clean_run
    agents = cofit.fit(frames | {"s0": FAULTS[fault](frames["s0"], np.random.default_rng(0))}, **MODEL).agents
    healthy_names = list(frames)[1:]
    ratios = get_rmse(agents, healthy_names) / get_rmse(clean_agents, healthy_names)
    print(f"{fault}, {len(frames)} sites: at most {ratios.max():.3f} times the clean RMSE")
    assert ratios.max() < 1.1


def test_a_counter_reset_raises_no_other_rmse_by_ten_percent():
    frames = {name: frame.assign(temp=frame.temp.cumsum()) for name, frame in simulate_rooms(0, 3).items()}
    clean_agents = cofit.fit(frames, **MODEL).agents
    frames["s0"].loc[1500:, "temp"] -= frames["s0"].temp[1500]
    assert (
        get_rmse(cofit.fit(frames, **MODEL).agents, ["s1", "s2"]) < 1.1 * get_rmse(clean_agents, ["s1", "s2"])
    ).all()


def test_sites_that_are_alike_forecast_from_the_shared_fit(clean_run):
    assert [agent["site_fit"] for agent in clean_run[1].values()] == [None] * len(clean_run[1])


@pytest.mark.parametrize("intercept", ["local", "shared"])
def test_a_different_site_forecasts_and_is_saved_with_its_own_fit(tmp_path, intercept):
    frames = simulate_rooms(1, 2)
    frames["s0"] = FAULTS["fahrenheit"](frames["s0"], None)
    options = MODEL | {"order": 1, "intercept": intercept}
    result = cofit.fit(frames, **options, forecasts=tmp_path / "forecasts.csv")
    fully_pooled = cofit.fit(frames, **options, pooling="full")
    if intercept == "local":
        assert_same_fit(result.agents, fit_pooled(frames, ["temp"], list_lags(temp=[1], power=[1])))
    assert result.agents["s1"]["coefficients"] == fully_pooled.agents["s1"]["coefficients"] == result.model.coefficients
    assert fully_pooled.agents["s1"]["site_fit"] is None
    site_fit = result.agents["s1"]["site_fit"]
    assert site_fit["own_weight"]["temp"] > 0.95
    assert site_fit["coefficients"]["temp"] == pytest.approx({"temp[t-1]": 0.8, "power[t-1]": 0.002}, rel=0.03)

    new_rows = {"s1": simulate_rooms(2, 1)["s0"]}
    score = result.model.predict(new_rows).scores["s1"]["temp"]
    assert score["rmse"] == pytest.approx(0.1, rel=0.05) and score["coverage"] == pytest.approx(0.95, abs=0.015)
    assert fully_pooled.model.predict(new_rows).scores["s1"]["temp"]["rmse"] > 0.12
    assert result.agents["s1"]["monitoring"]["forecasts"]["temp"]["rmse"] < 0.11


def test_a_site_of_higher_order_than_the_shared_fit_is_saved_whole():
    rng = np.random.default_rng(3)
    oscillating = lfilter([0.1], [1, -1.6, 0.9], rng.normal(size=2000))
    result = cofit.fit({"loud": {"y": rng.normal(0, 1000, 2000)}, "quiet": {"y": oscillating}}, outputs="y")
    assert (result.agents["quiet"]["order"], result.agents["quiet"]["site_fit"]["order"]) == (1, 2)
    assert result.model.predict({"quiet": {"y": oscillating}}).scores["quiet"]["y"]["rmse"] < 0.105


def read_fleet(name):
    """Return the frames of a real fleet, each with its output as the first column."""
    if name == "weather":
        return [pd.read_csv(path).iloc[:, 1:] for path in sorted(ROOT.glob("examples/weather/*.csv"))]
    if name == "beijing":
        paths = sorted(get_shared_path("data/beijing").glob("*.csv"))
        return [pd.read_csv(path)[["PM2.5", "WSPM", "DEWP"]] for path in paths]
    if name == "motes":
        paths = sorted(get_shared_path("data/wsn_suthaharan").glob("*.txt"))
        return [pd.DataFrame(np.loadtxt(path, skiprows=1)[:, 2:4], columns=["humidity", "temp"]) for path in paths]
    return [pd.read_csv(path).iloc[:, 1:] for path in sorted(get_shared_path(f"data/fleets/{name}").glob("*.csv"))]


LARGE_FLEETS = ["buildings", "pedestrians", "homes", "solar", "zones", "beijing"]


@pytest.mark.parametrize(
    "fleet", ["weather", "motes", *(pytest.param(name, marks=pytest.mark.system) for name in LARGE_FLEETS)]
)
def test_no_real_site_loses_to_its_own_fit_or_the_last_reading(fleet):
    frames = read_fleet(fleet)
    output, *inputs = frames[0].columns
    agents = cofit.fit(frames, outputs=output, inputs=inputs).agents
    alone = cofit.fit(frames, outputs=output, inputs=inputs, topology="alone").agents
    best = np.minimum(get_rmse(alone, agents, output), [agent["baseline_rmse"][output] for agent in agents.values()])
    ratios = get_rmse(agents, agents, output) / best
    print(f"{fleet}: mean {ratios.mean():.3f}, worst {ratios.max():.3f} times the better alternative")
    assert ratios.max() < (1.1 if fleet == "motes" else 1.03)
