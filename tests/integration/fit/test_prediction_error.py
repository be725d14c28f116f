"""The armax, oe and bj kinds and the Huber loss across a network."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter

import cofit

from support.environment import get_shared_path
from support.processes import BackgroundCommand, run_cofit_json, wait_until
from support.simulator.network import FaultyNetwork
from support.simulator.world import Scenario
from support.systems import ARMAX, ARX, BJ, CASES, DRYER_THETA, FURNACE_THETA, OE, extract_theta

pytestmark = pytest.mark.filterwarnings("error")
parametrize_system = pytest.mark.parametrize("system", [ARMAX, OE, BJ], ids=lambda system: system.kind)
FAST_OPTIONS = {"steps_per_round": 250}


def extract_stderr(agent):
    """Return the standard errors of `agent` in the order of theta; arx results interleave the lags of y and u."""
    (stderr,) = agent["stderr"].values()
    return np.array([stderr[term] for term in sorted(stderr, key=lambda term: not term.startswith("y["))])


def compute_max_z_score(agent, expected_theta):
    return abs((extract_theta(agent) - expected_theta) / extract_stderr(agent)).max()


@pytest.mark.parametrize("system", CASES.values(), ids=CASES)
def test_network_converges_to_offline_fit(system):
    sites = system.generate_sites(0, agents=2, steps=4000)
    agent, (offline, stderr) = system.fit(sites, **FAST_OPTIONS), system.fit_offline(sites)
    assert abs((extract_theta(agent) - offline) / stderr).max() < 0.6
    np.testing.assert_allclose(extract_stderr(agent), stderr, rtol=0.05)
    assert agent["rmse"]["y"] < 1.25 * system.noise  # The RMSE includes the initial predictions.


@pytest.mark.system
@pytest.mark.parametrize("system", CASES.values(), ids=CASES)
def test_default_settings_match_offline_parameter_error(system):
    squared_errors = []
    for seed in range(4):
        sites = system.generate_sites(seed)
        actual, (offline, stderr) = extract_theta(system.fit(sites)), system.fit_offline(sites)
        assert abs((actual - offline) / stderr).max() < 1
        squared_errors.append([((theta - system.theta) ** 2).sum() for theta in (actual, offline)])
    network_mse, offline_mse = np.mean(squared_errors, axis=0)
    assert network_mse < 1.5 * offline_mse


@pytest.mark.parametrize("options", [{"direction": "pseudo-linear"}, {"gain": "startup"}, {"gain": 2}], ids=str)
def test_non_default_directions_and_gains_converge(options):
    sites = ARMAX.generate_sites(1, agents=2, steps=3000)
    actual = extract_theta(ARMAX.fit(sites, **options, **FAST_OPTIONS))
    assert abs(actual - ARMAX.theta).max() < 0.08
    assert abs(actual - extract_theta(ARMAX.fit(sites, **FAST_OPTIONS))).max() > 1e-4


def test_instruments_remove_the_bias_of_coloured_noise():
    sites = ARMAX.generate_sites(0, agents=2, steps=2000)
    assert compute_max_z_score(ARX.fit(sites, **FAST_OPTIONS), ARX.theta) > 10
    assert compute_max_z_score(ARX.fit(sites, direction="instrumental", **FAST_OPTIONS), ARX.theta) < 3


def test_bj_matches_reference_fit_of_gas_furnace():
    path = get_shared_path("data/sysid/gas-furnace.csv")
    result = cofit.fit(path, output="CO2", input="InputGasRate", kind="bj", order="nb=3,nd=2,nf=1", delay=3)
    agent = result.agents["gas-furnace"]
    assert abs((list(agent["coefficients"]["CO2"].values()) - FURNACE_THETA) / extract_stderr(agent)).max() < 1
    assert agent["polynomials"]["B"]["InputGasRate"][:3] == [0, 0, 0]
    assert agent["rows_used"] == 296 - 7  # Independent of the number of passes.

    u, y = np.loadtxt(path, delimiter=",", skiprows=1).T
    b, f = (agent["polynomials"][name]["InputGasRate"] for name in "BF")
    free_run = (y - agent["intercept"]["CO2"] - lfilter(b, f, u))[29:]
    assert agent["free_run_rmse"]["CO2"] == pytest.approx(np.sqrt(np.mean(free_run**2)), rel=1e-4)
    assert agent["rmse"]["CO2"] < 0.5 * agent["free_run_rmse"]["CO2"]
    assert "free run" in str(result)


def test_armax_matches_reference_fit_of_dryer():
    u, y = np.loadtxt(get_shared_path("data/sysid/dryer.dat"))[:300].T
    agent = cofit.fit({"dryer": {"y": y, "u": u}}, output="y", input="u", kind="armax", order="na=2,nb=2", delay=3)
    agent = agent.agents["dryer"]
    assert abs((extract_theta(agent)[[0, 1, 4, 5]] - DRYER_THETA) / extract_stderr(agent)).max() < 1


@pytest.mark.system
@pytest.mark.parametrize("system", [ARX, ARMAX, OE, BJ], ids=lambda system: system.kind)
@pytest.mark.parametrize("fault", ["spike_rate", "shock_rate"])
def test_huber_loss_is_robust_to_outliers(system, fault):
    clean = system.fit(system.generate_sites(0, agents=2, steps=1500), **FAST_OPTIONS)
    sites = system.generate_sites(0, agents=2, steps=1500, **{fault: 0.05})
    robust, squared = (system.fit(sites, loss=loss, **FAST_OPTIONS) for loss in ("huber", "squared"))
    assert compute_max_z_score(robust, system.theta) < 3.5
    assert np.linalg.norm(extract_stderr(robust)) < 2 * np.linalg.norm(extract_stderr(clean))
    assert np.linalg.norm(extract_stderr(squared)) > 4 * np.linalg.norm(extract_stderr(clean))


def test_huber_linear_fit_matches_statsmodels():
    """statsmodels uses the piecewise Huber loss, so the fits agree only to a fraction of a standard error."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 2))
    y = 5 + x @ [1, -2] + rng.standard_t(1.5, 1000)
    expected = sm.RLM(y, sm.add_constant(x)).fit()
    sites = {"rig": {"y": y, "a": x[:, 0], "b": x[:, 1]}}
    agent = cofit.fit(sites, output="y", input=["a", "b"], kind="linear", loss="huber", **FAST_OPTIONS).agents["rig"]
    actual = [agent["intercept"]["y"], *agent["coefficients"]["y"].values()]
    assert abs((actual - expected.params) / expected.bse).max() < 0.5
    np.testing.assert_allclose(extract_stderr(agent), expected.bse[1:], rtol=0.15)


@parametrize_system
def test_missing_values_and_gaps_leave_estimate_unbiased(system):
    rng, frames = np.random.default_rng(0), {}
    for name, site in system.generate_sites(0, agents=2, steps=3000).items():
        frame = pd.DataFrame(site).mask(rng.random((3000, 2)) < [0.1, 0.003]).assign(t=np.arange(3000))
        frames[name] = frame.drop(range(1200, 1500))
    agent = system.fit(frames, time="t", **FAST_OPTIONS)
    assert compute_max_z_score(agent, system.theta) < 3
    assert agent["noise"]["y"] == pytest.approx(1, abs=0.05)
    assert 2300 < agent["rows_used"] < 2450


def test_sites_that_each_excite_one_input_learn_both():
    rng, sites = np.random.default_rng(0), {}
    for name, excited in {"left": [1, 0], "right": [0, 1]}.items():
        u, v = rng.normal(size=(2, 1500)) * np.c_[excited]
        y = lfilter([0, 1], [1, -0.8], u) + lfilter([0, 0, 0, -2], [1, 0.4], v) + 0.1 * rng.normal(size=1500)
        sites[name] = {"y": y, "u": u, "v": v}
    agent = cofit.fit(sites, output="y", input=["u", "v"], kind="oe", order=1, delay=[1, 3], **FAST_OPTIONS).agents[
        "left"
    ]
    expected = {"u[t-1]": 1, "v[t-3]": -2, "f1(u)": -0.8, "f1(v)": 0.4}
    assert agent["coefficients"]["y"] == pytest.approx(expected, abs=0.01)
    assert agent["alone"]["y"]["v[t-3]"] is None


@pytest.mark.parametrize("system", [ARX, OE], ids=lambda system: system.kind)
def test_idle_input_under_forgetting_retains_coefficients_and_standard_error(system):
    active, idle = (
        system.generate_sites(0, 1, 2000)["rig0"],
        replace(system, b=(0.0, 0.0)).generate_sites(1, 1, 3000)["rig0"],
    )
    site = {"y": np.r_[active["y"], idle["y"]], "u": np.r_[active["u"], np.zeros(3000)]}
    agent = system.fit({"rig": site}, forgetting=0.99, **FAST_OPTIONS)
    assert agent["polynomials"]["B"]["u"] == pytest.approx([0, 1, 0.5], abs=0.2)
    assert agent["stderr"]["y"]["u[t-1]"] > 0.02


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"order": "auto"}, "needs a fixed order"),
        ({"order": "log:1.5"}, "needs a fixed order"),
        ({"order": "na=2,nf=1"}, "takes .na=2,nb=2,nc=2."),
        ({"order": 100}, "the limit for armax is 256"),
        ({"direction": "stochastic-gradient"}, "keeps no information matrix"),
        ({"direction": "instrumental", "inputs": []}, "and an input"),
        ({"outputs": ["y", "u"], "inputs": []}, "one output"),
        ({"horizon": 3}, "one-step errors"),
        ({"intercept": "shared"}, "their own level"),
        ({"gaps": "zero"}, "imputes missing outputs itself"),
        ({"kind": "oe", "inputs": []}, "at least one input"),
        ({"kind": "arx", "order": 2, "gain": 2}, "takes no `gain`"),
    ],
    ids=str,
)
def test_unsupported_options_raise_input_error(options, reason):
    with pytest.raises(cofit.InputError, match=reason):
        ARMAX.fit(ARMAX.generate_sites(0, 1, 50), **options)


@pytest.mark.system
@pytest.mark.parametrize(
    ("system", "loss"), [(ARMAX, "huber"), (OE, "squared"), (BJ, "squared")], ids=["armax", "oe", "bj"]
)
def test_up_matches_fit_after_agent_kills_and_gaps(tmp_path, system, loss):
    rng, sites = (
        np.random.default_rng(0),
        system.generate_sites(0, agents=2, steps=6000, spike_rate=0.01 * (loss == "huber")),
    )
    for name, site in sites.items():
        frame = pd.DataFrame(site).mask(rng.random((6000, 2)) < [0.02, 0.001]).drop(range(2000, 2300))
        frame.to_csv(tmp_path / f"{name}.csv", index_label="t")
    path = tmp_path / "network.toml"
    path.write_text(
        "[model]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in (system.get_model_keys() | {"loss": loss}).items())
        + '[source]\ntime = "t"\n[network]\nperiod = 0.05\nsteps_per_round = 40\ndeadline = 1\npatience = 600\n'
        + "".join(f'[agents.{name}]\nsource = "{name}.csv"\n' for name in sites)
    )

    def get_min_rows_used(process):
        return min((agent["rows_used"] for agent in process.fetch_agents().values()), default=0)

    command = ("up", path, "--port", 0, "--state", tmp_path / "state", "--json")
    with BackgroundCommand(*command) as process:
        wait_until(lambda: get_min_rows_used(process), condition=lambda count: count >= 200, description="200 rows")
        process.find_children()["rig1"].kill()
        process.wait_for_log("starting it again")
        wait_until(lambda: get_min_rows_used(process), condition=lambda count: count >= 3000, description="3,000 rows")
    with BackgroundCommand(*command) as process:
        agents = process.wait_for_result()["agents"]
    for name, fitted in run_cofit_json("fit", path)["agents"].items():
        assert agents[name]["rows_used"] == fitted["rows_used"]
        # Rows depend on the estimate at which they were linearized.
        assert compute_max_z_score(agents[name], extract_theta(fitted)) < 0.7
        assert compute_max_z_score(agents[name], system.theta) < 3
    assert agents["rig0"]["coefficients"] == agents["rig1"]["coefficients"]


@parametrize_system
@pytest.mark.parametrize("live", [False, pytest.param(True, marks=pytest.mark.system)])
def test_estimate_matches_offline_fit_after_crashes_disk_loss_and_message_loss(system, live):
    sites = system.generate_sites(0, agents=3, steps=600)
    values = np.array([np.c_[site["y"], site["u"]] for site in sites.values()])
    options = system.get_model_keys() | {"steps_per_round": 30, "period": 0.5}
    network = FaultyNetwork(Scenario(options, values, live, 0.5 / 30), seed=0, traced=False)
    network.loss = 0.1
    for name in network.world.names:
        network.launch_agent(name)
    for crash_time, name, keep_disk in [(1.2, "a0", True), (4, "a1", False), (7, "a0", True)]:
        network.schedule_call(crash_time, network.crash_agent, name)
        network.schedule_call(crash_time + 1, network.launch_agent, name, keep_disk)
    network.run_for(10)
    network.loss = 0
    network.run_for(600, until=lambda: network.broker.settled)
    assert network.broker.settled

    offline, stderr = system.fit_offline(sites, skip=30)
    reports = [process.agent.create_report().document() for process in network.current.values()]
    assert all(report["coefficients"] == reports[0]["coefficients"] for report in reports)
    assert {report["rows_used"] for report in reports} == {600 - 2 - len(system.d)}
    assert abs((extract_theta(reports[0]) - offline) / stderr).max() < 1
