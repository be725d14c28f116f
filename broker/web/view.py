"""The dashboard's view model. It includes the coefficients of only one agent, which bounds its size."""

from itertools import islice
from typing import Any

from cofit.broker.core.document import collect_reports, get_phase
from cofit.broker.core.state_machine import Broker
from cofit.broker.web.aggregates import collect_contributing_reports
from cofit.broker.web.events import EventLog
from cofit.broker.web.history import History
from cofit.common.protocol.report import Report

MAX_CHART_SERIES = 12
"""Up to this agent count, each agent has its own series in the charts. More are drawn as a band."""
MAX_DRAWN_EDGES = 1000
MAX_DISPLAYED_TERMS = 500


def build_view(broker: Broker, history: History, events: EventLog, focus: str, output: str) -> dict[str, Any]:
    """Return the /api/view document for the selected agent `focus` and `output`. Unknown selections are ignored."""
    reports, model, topology_kind = collect_reports(broker), broker.config.model, broker.config.network.topology
    output = output if output in model.outputs else model.outputs[0]
    selected_name = focus if focus in reports else None
    displayed_name = (
        selected_name
        or next(iter(collect_contributing_reports(broker)), None)
        or next((name for name, report in reports.items() if report.dimension), None)
    )
    truth = broker.config.truth.get(output)
    return {
        "phase": get_phase(broker),
        "round": broker.round_count,
        "step": broker.progress.step,
        "total_steps": broker.total_steps,
        "kind": model.kind,
        "outputs": model.outputs,
        "inputs": model.inputs,
        "output": output,
        "has_truth": bool(broker.config.truth),
        "topology": topology_kind if isinstance(topology_kind, str) else "matrices",
        "focus": selected_name,
        "agents": [
            _build_agent_entry(broker, name, report, output) | history.get_latest_metrics(name)
            for name, report in reports.items()
        ],
        "edges": _build_edge_list(broker, list(reports), selected_name),
        "displayed_agent": displayed_name,
        "terms": _build_term_entries(reports[displayed_name], output, truth) if displayed_name else [],
        "dimension": reports[displayed_name].dimension if displayed_name else 0,
        "history": history.build_series(
            output, list(reports) if len(reports) <= MAX_CHART_SERIES else [selected_name] if selected_name else []
        ),
        "events": [
            {"time": entry.time, "kind": entry.kind, "agent": entry.agent, "text": entry.text}
            | {"others": sorted(entry.others), "run": entry.run}
            for entry in reversed(events.entries)
        ],
    }


def _build_agent_entry(broker: Broker, name: str, report: Report, output: str) -> dict[str, Any]:
    member = broker.members.by_name.get(name)
    return {
        "name": name,
        "joined": member is not None,
        "live": member is not None and member.live,
        "ended": member is not None and member.status.ended,
        "evicted": name in broker.evictions.names,
        "quarantined": report.quarantined,
        "round": member.status.round if member else None,
        "rows": report.rows_used,
        "rmse": report.rmse.get(output),
        "baseline_rmse": report.baseline_rmse.get(output),
        "set_aside": list(report.set_aside.items()),
        "dropped": list(report.dropped.items()),
        "alarms": report.monitoring.alarms,
        "undelivered": report.monitoring.undelivered,
    }


def _build_edge_list(broker: Broker, names: list[str], focus: str | None) -> dict[str, Any]:
    """Return this round's edge count, and its edges as (sender, receiver, weight) with indices into `names`.

    Above MAX_DRAWN_EDGES, only the edges of agent `focus` are listed.
    """
    topology = broker.topology
    if topology is None:
        return {"count": 0, "drawn": []}
    graph = topology.cycle[broker.round_count % len(topology.cycle)]
    edge_count = sum(len(row) - 1 for row in graph)
    if edge_count <= MAX_DRAWN_EDGES:
        pairs = [(j, i) for i, row in enumerate(graph) for j in row]
    elif focus in topology.names:
        focus_index = topology.names.index(focus)
        pairs = [(j, focus_index) for j in graph[focus_index]] + [
            (focus_index, i) for i, row in enumerate(graph) if focus_index in row
        ]
    else:
        pairs = []
    index_by_name = {name: index for index, name in enumerate(names)}
    indices = [index_by_name[name] for name in topology.names]
    return {"count": edge_count, "drawn": [(indices[j], indices[i], graph[i][j]) for j, i in pairs if i != j]}


def _build_term_entries(report: Report, output: str, truth: dict[str, float] | None) -> list[dict[str, Any]]:
    columns = {"stderr": report.stderr, "alone": report.alone, "alone_stderr": report.alone_stderr}
    return [
        {"name": term, "value": value, "truth": None if truth is None else truth.get(term, 0.0)}
        | {key: column.get(output, {}).get(term) for key, column in columns.items()}
        for term, value in islice(report.coefficients.get(output, {}).items(), MAX_DISPLAYED_TERMS)
    ]
