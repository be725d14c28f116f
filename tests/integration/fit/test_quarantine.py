"""Quarantine in whole networks: exactness, action during a run, release, and where it shows."""

import numpy as np
import pytest
from click.testing import CliRunner

import cofit
from cofit.cli import main
from cofit.runners import fitting

from support.environment import ROOT, get_shared_path
from support.faulty_sites import FAULTS, ROOM_MODEL, convert_to_tables, fit_rooms, simulate_rooms
from support.simulator.network import FaultyNetwork
from support.simulator.world import Scenario
from support.web_server import create_network, fetch_json, generate_readings, send_request, serve_network


def fit_sites(sites, **options):
    return cofit.fit(convert_to_tables(sites), **ROOM_MODEL | options).agents


def list_quarantined(agents):
    return [name for name, agent in agents.items() if agent["quarantined"]]


def get_coefficients(agent):
    return [agent["coefficients"]["temp"][term] for term in ("temp[t-1]", "power[t-1]")]


@pytest.fixture
def quarantine_history(monkeypatch):
    """The names that any agent of an in-process run has quarantined at any time."""
    names = set()

    class RecordingNetwork(fitting.InProcessNetwork):
        def perform_effects(self, process, effects):
            names.update(process.agent.rounds.learner.quarantined if process.agent.rounds else ())
            super().perform_effects(process, effects)

    monkeypatch.setattr(fitting, "InProcessNetwork", RecordingNetwork)
    return names


def test_settled_fit_equals_pooled_least_squares_of_the_other_sites():
    sites = simulate_rooms(0, 5, ["power x1000", "fahrenheit"], row_count=1000)
    agents, (expected, stderr) = fit_sites(sites, steps_per_round=50), fit_rooms(list(sites.values())[2:])
    assert list_quarantined(agents) == ["s00", "s01"]
    for agent in agents.values():
        np.testing.assert_allclose(get_coefficients(agent), expected, rtol=1e-10)
        np.testing.assert_allclose(list(agent["stderr"]["temp"].values()), stderr, rtol=0.02)
        assert agent["rows_used"] == agent["rows_scored"] == 999


@pytest.mark.system
@pytest.mark.parametrize("site_count", [3, 12])
@pytest.mark.parametrize("fault", FAULTS)
def test_healthy_sites_stay_within_three_standard_errors(fault, site_count):
    sites = simulate_rooms(1, site_count, [fault])
    agents, (expected, stderr) = fit_sites(sites, steps_per_round=100), fit_rooms(list(sites.values())[1:])
    assert list_quarantined(agents) in ([], ["s00"])
    assert all((abs(get_coefficients(agent) - expected) < 3 * stderr).all() for agent in agents.values())


@pytest.mark.parametrize("options", [{"guard": False}, {"loss": "huber"}, {"kind": "armax"}])
def test_no_site_is_quarantined_without_guard_or_with_linearized_rows(options, quarantine_history):
    fit_sites(simulate_rooms(0, 3, ["fahrenheit"], row_count=400), steps_per_round=100, **options)
    assert not quarantine_history


def test_clean_run_has_the_same_digits_without_guard():
    sites = simulate_rooms(0, 4, row_count=600)
    assert fit_sites(sites, steps_per_round=10) == fit_sites(sites, steps_per_round=10, guard=False)


def test_weather_sites_are_never_quarantined(quarantine_history):
    cofit.fit(ROOT / "examples/weather/network.toml")
    assert not quarantine_history


@pytest.mark.system
def test_beijing_sites_are_never_quarantined(quarantine_history):
    paths = sorted(get_shared_path("data/beijing").glob("*.csv"))
    cofit.fit(paths, outputs="PM2.5", inputs=["WSPM", "DEWP"], time=["year", "month", "day", "hour"])
    assert not quarantine_history


def test_live_site_is_quarantined_and_released_while_its_source_continues():
    values = np.array(list(simulate_rooms(0, 3, row_count=4000).values()))
    values[0, 400:900, 1] *= 3
    options = {"order": 1, "forgetting": 0.995, "intercept": "local", "period": 0.2, "steps_per_round": 10}
    network = FaultyNetwork(Scenario(options, values, True, 0.02), seed=0)
    for name in network.world.names:
        network.launch_agent(name)

    def run_until_step(step):
        network.run_for(0.02 * step - network.now)
        return [process.agent.rounds.learner for process in network.current.values()]

    assert all(not learner.quarantined and not learner.diffusion.generation for learner in run_until_step(400))
    for learner in run_until_step(900):
        assert list(learner.quarantined) == ["a0"]
        assert not learner.estimate.moments.row_weights[0].any()
    for learner in run_until_step(3000):
        assert not learner.quarantined
        np.testing.assert_allclose(3 * learner.estimate.moments.row_weights[:, 1:2700], 1, atol=1e-6)


def test_quarantine_and_release_show_in_events_status_metrics_and_dashboard():
    def generate_faulty_readings(site_index):
        table = generate_readings(site_index + 1, 4000)
        table[:150, 0] *= 1.2 if site_index == 0 else 1
        return table

    with serve_network(create_network(values=generate_faulty_readings)) as served:
        served.run_for(45)
        reason = fetch_json(served, "/api/state")["agents"]["north"]["quarantined"]
        assert [agent["quarantined"] for agent in fetch_json(served, "/api/view")["agents"]] == [reason, False, False]
        assert 'cofit_agent_quarantined{agent="north"} 1.0' in send_request(served, "/metrics")[1]
        lines = CliRunner().invoke(main, ["status", "--broker", served.url]).stdout.splitlines()
        assert lines[2].split()[:3] == ["north", "live,", "quarantined"]
        assert lines[-1] == f"north: quarantined: {reason}"
        served.run_for(300)  # healthy rows accumulate
        assert 'cofit_agent_quarantined{agent="north"} 0.0' in send_request(served, "/metrics")[1]
        events = fetch_json(served, "/api/view")["events"][::-1]
    assert [(event["kind"], event["agent"]) for event in events if "quarantine" in event["text"]] == [
        ("quarantined", "north"),
        ("released", "north"),
    ]
