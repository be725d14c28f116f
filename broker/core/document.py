"""Builds the result document (`--json`) and the state document (`GET /api/state`) from the broker's state."""

from typing import Any

from cofit.broker.core.state_machine import Broker
from cofit.broker.core.truth import compute_coefficient_error
from cofit.common.protocol.document import (
    AgentHealth,
    AgentResult,
    NetworkPhase,
    ResultDocument,
    StateDocument,
    TopologySummary,
)
from cofit.common.protocol.report import Report


def build_result(broker: Broker) -> ResultDocument:
    """Return the result of `broker`'s network. Agents that have not sent a report are omitted."""
    members = broker.members.by_name
    agents = {
        name: AgentResult.from_report(report, **_compute_truth_errors(broker, report))
        for name in _list_agent_names(broker)
        if name in members and (report := members[name].report)
    }
    return ResultDocument(**_collect_network_fields(broker), agents=agents)


def build_state(broker: Broker) -> StateDocument:
    """Return the current result with each agent's health. An agent that has not sent a report has no terms."""
    agents = {}
    for name, report in collect_reports(broker).items():
        member = broker.members.by_name.get(name)
        agents[name] = AgentHealth.from_report(
            report,
            **_compute_truth_errors(broker, report),
            status="live" if member and member.live else "down",
            round=member.status.round if member else 0,
            ended=member.status.ended if member else False,
            counters=member.status.counters if member else {},
        )
    return StateDocument(
        **_collect_network_fields(broker),
        phase=get_phase(broker),
        step=broker.progress.step,
        total_steps=broker.total_steps,
        generation=broker.progress.generation,
        agents=agents,
    )


def build_result_document(broker: Broker) -> dict[str, Any]:
    """Return `build_result(broker)` as a JSON object."""
    return build_result(broker).to_dict()


def build_state_document(broker: Broker) -> dict[str, Any]:
    """Return `build_state(broker)` as a JSON object."""
    return build_state(broker).to_dict()


def collect_reports(broker: Broker) -> dict[str, Report]:
    """Return the latest report of every known agent by name, with an empty report for those that have sent none."""
    members, empty_report = broker.members.by_name, _create_empty_report(broker.config.model.outputs)
    return {
        name: (members[name].report if name in members else None) or empty_report for name in _list_agent_names(broker)
    }


def get_phase(broker: Broker) -> NetworkPhase:
    """Return the network's phase. It is "waiting" while there is no topology or no reachable member."""
    if broker.progress.finished:
        return "finished"
    if broker.topology is None or not broker.members.live:
        return "waiting"
    return "settled" if broker.settled else "running"


def _list_agent_names(broker: Broker) -> list[str]:
    """Return the configured agents in file order, followed by the other current and departed members by name."""
    unlisted_names = (broker.members.by_name.keys() | broker.departed) - broker.config.agents.keys()
    return [*broker.config.agents, *sorted(unlisted_names)]


def _collect_network_fields(broker: Broker) -> dict[str, Any]:
    """Return the fields that the result and the state have in common, except `agents`."""
    topology, kind = broker.topology, broker.config.network.topology
    return {
        "rounds": broker.round_count,
        "model": broker.config.model,
        "interval": broker.timeline.interval,
        "topology": TopologySummary(
            kind=kind if isinstance(kind, str) else "matrices",
            delta=topology.delta if topology else None,
            L=topology.joint_rounds if topology else None,
        ),
        "evicted": sorted(broker.evictions.names),
    }


def _compute_truth_errors(broker: Broker, report: Report) -> dict[str, float | None]:
    """Return the fields `error` and `alone_error` for `report`, or no fields if the true coefficients are unknown."""
    if not (truth := broker.config.truth):
        return {}
    return {
        "error": compute_coefficient_error(report.coefficients, truth),
        "alone_error": compute_coefficient_error(report.alone, truth),
    }


def _create_empty_report(outputs: list[str]) -> Report:
    counts = dict.fromkeys(("order", "dimension", "capacity", "step", "rows_used", "rows_scored"), 0)
    scores = dict.fromkeys(("rmse", "baseline_rmse", "noise", "intercept", "intercept_stderr"), dict.fromkeys(outputs))
    terms: dict[str, Any] = {key: {output: {} for output in outputs} for key in ("coefficients", "stderr")}
    return Report.model_validate({**counts, **scores, **terms, "unidentified": []})
