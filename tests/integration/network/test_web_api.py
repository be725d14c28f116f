"""The content of the broker's state, view and metrics routes."""

import math
import re

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cofit.broker.core.document import build_result_document
from cofit.broker.core.effects import Notice
from cofit.broker.core.truth import compute_coefficient_error
from cofit.broker.web.events import MAX_EVENTS, EventLog
from cofit.broker.web.history import MAX_SAMPLES, History
from cofit.broker.web.view import build_view
from cofit.common.protocol.monitoring import Monitoring

from support.environment import ROOT
from support.processes import wait_until
from support.stub_outputs import StubOutputs
from support.web_server import (
    READ_PATHS,
    create_network,
    fetch_json,
    generate_readings,
    send_request,
    serve_network,
)


def fetch_metrics(served):
    families = text_string_to_metric_families(send_request(served, "/metrics")[1])
    return {
        (sample.name, *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture
def served():
    with serve_network(create_network()) as served:
        served.run_for(12)
        yield served


def test_state_contains_result_and_agent_status(served):
    served.network.silenced.add("west")
    served.run_for(8)
    state, result = fetch_json(served, "/api/state"), build_result_document(served.network.broker)
    assert {name: agent["status"] for name, agent in state["agents"].items()} == {
        "north": "live",
        "south": "live",
        "west": "down",
    }
    assert state["agents"]["north"]["round"] > state["agents"]["west"]["round"] > 5
    for name, agent in result.pop("agents").items():
        assert agent.items() <= state["agents"][name].items()
    assert result.items() <= state.items()


def test_all_read_routes_respond_before_agents_join():
    with serve_network(create_network()) as served:
        assert [send_request(served, path)[0] for path in READ_PATHS] == [200] * len(READ_PATHS)
        state = fetch_json(served, "/api/state")
        assert state["phase"] == "waiting"
        assert {"status": "down", "round": 0, "rows_used": 0}.items() <= state["agents"]["north"].items()
        assert fetch_json(served, "/api/join") == {"port": 5570}


def test_coefficient_error_includes_truncated_and_unidentified_terms():
    network = create_network(values=lambda index: generate_readings(index, 100))
    network.run(until=lambda: network.broker.progress.finished)
    tables = [generate_readings(index, 100) for index in range(3)]
    centred = np.vstack([table - table.mean(axis=0) for table in tables])
    pooled = np.linalg.lstsq(centred[:, 1:], centred[:, 0])[0]
    local_slope = np.polyfit(tables[0][:, 1], tables[0][:, 0], 1)[0]
    north = build_result_document(network.broker)["agents"]["north"]
    assert north["error"] == pytest.approx(np.linalg.norm([*(pooled - [2, -1]), 0.5]), rel=1e-9)
    assert north["alone_error"] == pytest.approx(np.linalg.norm([local_slope - 2, 1, 0.5]), rel=1e-9)


def test_term_absent_from_truth_counts_as_zero():
    assert compute_coefficient_error({"y": {"a": 1.0, "extra": 3.0}, "z": {"a": 9.0}}, {"y": {"a": 5.0}}) == 5.0
    assert compute_coefficient_error({"y": {"a": 1.0}}, {}) is None
    assert compute_coefficient_error({"y": {"a": 1.7e308}}, {"y": {"a": -1.7e308}}) is None


def test_metrics_match_state(served):
    served.network.silenced.add("west")
    served.run_for(8)
    served.dropped["malformed"] += 3
    samples, north = fetch_metrics(served), fetch_json(served, "/api/state")["agents"]["north"]
    assert (samples["cofit_agents", "live"], samples["cofit_agents", "down"]) == (2, 1)
    assert (samples["cofit_agent_up", "north"], samples["cofit_agent_up", "west"]) == (1, 0)
    assert samples["cofit_agent_rows_total", "north"] == north["rows_used"] > 0
    assert samples["cofit_agent_rmse", "north", "y"] == north["rmse"]["y"]
    assert samples["cofit_agent_truth_error", "north"] == north["error"]
    assert samples["cofit_agent_own_excitation_ratio", "north"] == math.inf
    assert samples["cofit_dropped_messages_total", "malformed"] == 3
    assert samples["cofit_events_total", "down"] == 1


def test_monitoring_data_appears_in_metrics_and_view(served):
    monitoring = Monitoring(alarms=["y drifts"], raised={"drift": 1, "silent": 4}, undelivered=7)
    served.network.outputs["north"] = StubOutputs(monitoring)
    served.run_for(3)
    samples, agents = fetch_metrics(served), fetch_json(served, "/api/view")["agents"]
    assert (samples["cofit_agent_alarms", "north"], samples["cofit_agent_alarms", "south"]) == (1, 0)
    assert samples["cofit_agent_alarms_raised_total", "north", "silent"] == 4
    assert samples["cofit_agent_undelivered", "north"] == 7
    assert [(agent["alarms"], agent["undelivered"]) for agent in agents] == [(["y drifts"], 7), ([], 0), ([], 0)]


def test_documented_metrics_equal_exported_metrics(served):
    exported = set(re.findall(r"# TYPE (cofit_\w+)", send_request(served, "/metrics")[1]))
    assert exported == set(re.findall(r"`(cofit_\w+)`", (ROOT / "docs/operating.md").read_text()))


def test_agent_name_is_escaped_in_metric_labels():
    name = 'q"\\} 1 <é>'
    with serve_network(create_network([name, "other"])) as served:
        served.run_for(3)
        assert fetch_metrics(served)["cofit_agent_up", name] == 1


def test_view_contains_edges_of_current_round(served):
    edge_sets = set()
    for _ in range(4):
        served.run_for(1)
        view = fetch_json(served, "/api/view")
        names = [agent["name"] for agent in view["agents"]]
        cycles = {process.name: process.agent.rounds.plan.cycle for process in served.network.processes.values()}
        used_edges = {
            (source, name, weight)
            for name, cycle in cycles.items()
            for source, weight in cycle[view["round"] % len(cycle)].sources.items()
        }
        assert {
            (names[sender], names[receiver], weight) for sender, receiver, weight in view["edges"]["drawn"]
        } == used_edges
        edge_sets.add(frozenset(used_edges))
    assert len(edge_sets) == 2


def test_view_of_dense_graph_contains_only_edges_of_selected_agent():
    network = create_network([f"n{index}" for index in range(33)], topology="complete")
    network.run(until=lambda: network.broker.topology)
    default_edges, selected_edges = (
        build_view(network.broker, History(), EventLog(), name, "")["edges"] for name in ("", "n7")
    )
    assert default_edges == {"count": 33 * 32, "drawn": []}
    assert len(selected_edges["drawn"]) == 64
    assert all(7 in edge[:2] for edge in selected_edges["drawn"])


def test_last_history_sample_matches_state(served):
    state = fetch_json(served, "/api/state")
    step = sorted(agent["step"] for agent in state["agents"].values())[1]
    view = wait_until(
        lambda: fetch_json(served, "/api/view"),
        condition=lambda view: view["history"]["step"][-1:] == [step],
        description=f"the history ends at step {step}",
    )
    agents, history = state["agents"].values(), view["history"]
    assert [series[-1] for series in history["spread"]["error"]] == sorted(agent["error"] for agent in agents)
    mean_square = np.average(
        [agent["rmse"]["y"] ** 2 for agent in agents], weights=[agent["rows_scored"] for agent in agents]
    )
    assert history["rmse"][-1] == pytest.approx(math.sqrt(mean_square), rel=1e-12)
    assert history["agents"][0]["own_excitation"][-1] == "Infinity"
    assert history["agents"][1]["own_excitation"][-1] == state["agents"]["south"]["own_excitation"]


def test_history_is_bounded_and_evenly_spaced():
    network, history = create_network(), History()
    network.run_for(3)
    broker = network.broker
    for step in range(100, 3100):
        for member in broker.members.by_name.values():
            member.report = member.report.model_copy(update={"step": step})
        history.record_sample(broker)
        history.record_sample(broker)
        assert len(history.samples) <= MAX_SAMPLES
        assert (history.samples[0].step, history.samples[-1].step) == (100, step)
    assert len(history.samples) >= MAX_SAMPLES / 2
    assert len(set(np.diff([sample.step for sample in history.samples[:-1]]))) == 1


def test_event_log_merges_bursts_and_is_bounded():
    events = EventLog()
    events.add_notice(Notice("down", "old", "old is down"), 0)
    for index in range(500):
        events.add_notice(Notice("joined", f"n{index}", f"n{index} joined"), 1)
    events.add_notice(Notice("joined", "late", "late joined"), 60)
    assert [(entry.agent, len(entry.others)) for entry in events.entries] == [("old", 0), ("n0", 499), ("late", 0)]
    for index in range(500):
        events.add_notice(Notice("rebase", None, f"rebase {index}"), 61 + index)
    assert [(entry.text, entry.run) for entry in events.entries][2:] == [("late joined", 1), ("rebase 499", 500)]
    for index in range(500):
        events.add_notice(Notice("down", "old", "old is down"), 600 + 60 * index)
    assert len(events.entries) == MAX_EVENTS
    assert events.counts == {"down": 501, "joined": 501, "rebase": 500}
