"""The broker's state as Prometheus metrics. docs/operating.md lists them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import override

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

from cofit.broker.core.document import collect_reports
from cofit.broker.core.state_machine import Broker
from cofit.broker.core.truth import compute_coefficient_error
from cofit.broker.web.aggregates import resolve_excitation_ratio

type LabelledValues = Iterable[tuple[dict[str, str], float | None]]


def build_registry(broker: Broker, dropped: Mapping[str, int], notice_counts: Mapping[str, int]) -> CollectorRegistry:
    """Return a registry that reads `broker`, the `dropped` message counts and `notice_counts` at each scrape."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_NetworkCollector(broker, dropped, notice_counts))
    return registry


@dataclass(eq=False)
class _NetworkCollector(Collector):
    """Converts the broker's state to metric families."""

    broker: Broker
    dropped: Mapping[str, int]
    notice_counts: Mapping[str, int]

    @override
    def collect(self) -> Iterator[Metric]:
        yield from self._collect_network_metrics()
        yield from self._collect_health_metrics()
        yield from self._collect_estimate_metrics()

    def _collect_network_metrics(self) -> Iterator[Metric]:
        broker = self.broker
        alive_count, agent_count = (
            len(broker.members.live),
            len(broker.members.by_name.keys() | broker.config.agents.keys()),
        )
        yield _build_family(
            "agents",
            "Agents by status.",
            _label_values("status", {"live": alive_count, "down": agent_count - alive_count}),
        )
        yield _build_family("round", "The network's round.", [({}, broker.round_count)])
        yield _build_family("step", "The network's step.", [({}, broker.progress.step)])
        yield _build_family("rebase_round", "The round of the last rebase.", [({}, broker.progress.generation)])
        yield _build_family(
            "events_total", "Joins, failures, rebases and other events.", _label_values("kind", self.notice_counts)
        )
        yield _build_family(
            "dropped_messages_total", "Messages that the broker dropped.", _label_values("reason", self.dropped)
        )

    def _collect_health_metrics(self) -> Iterator[Metric]:
        reports, alive, evicted = collect_reports(self.broker), self.broker.members.live, self.broker.evictions.names
        statuses = {name: member.status for name, member in self.broker.members.by_name.items()}
        for metric, help_text, values in (
            ("up", "1 while the agent is live.", {name: name in alive for name in reports}),
            (
                "evicted",
                "1 while the agent's rows are excluded from the fit.",
                {name: name in evicted for name in reports},
            ),
            (
                "quarantined",
                "1 while the agent's rows are excluded because they harm the fit.",
                {name: bool(report.quarantined) for name, report in reports.items()},
            ),
            ("round", "The agent's round.", {name: status.round for name, status in statuses.items()}),
            ("rows_total", "Local rows learned.", {name: report.rows_used for name, report in reports.items()}),
            ("alarms", "Active alarms.", {name: len(report.monitoring.alarms) for name, report in reports.items()}),
            (
                "undelivered",
                "Records not yet delivered.",
                {name: report.monitoring.undelivered for name, report in reports.items()},
            ),
        ):
            yield _build_family(f"agent_{metric}", help_text, _label_values("agent", values))
        counters = {name: status.counters for name, status in statuses.items()}
        rejected_counts = {name: report.set_aside for name, report in reports.items()}
        source_drops = {name: report.dropped for name, report in reports.items()}
        alarm_counts = {
            name: {str(kind): count for kind, count in report.monitoring.raised.items()}
            for name, report in reports.items()
        }
        yield _build_family("agent_alarms_raised_total", "Alarms raised.", _label_agent_values("kind", alarm_counts))
        yield _build_family(
            "agent_events_total", "Missed and dropped messages, and rebases.", _label_agent_values("kind", counters)
        )
        yield _build_family(
            "agent_set_aside_total", "Readings that the guard rejected.", _label_agent_values("column", rejected_counts)
        )
        yield _build_family(
            "agent_source_dropped_total",
            "Rows or values that the source dropped.",
            _label_agent_values("reason", source_drops),
        )

    def _collect_estimate_metrics(self) -> Iterator[Metric]:
        reports, truth = collect_reports(self.broker), self.broker.config.truth
        for metric, field, help_text in (
            ("terms", "dimension", "Terms in the model, p_t."),
            ("capacity", "capacity", "Terms allocated in the matrix."),
        ):
            yield _build_family(
                f"agent_{metric}",
                help_text,
                _label_values("agent", {name: getattr(report, field) for name, report in reports.items()}),
            )
        for field, help_text in (
            ("rmse", "Prediction error."),
            ("baseline_rmse", "Error of repeating the last reading."),
        ):
            yield _build_family(
                f"agent_{field}",
                help_text,
                _label_agent_values("output", {name: getattr(report, field) for name, report in reports.items()}),
            )
        shared_ratios = {
            name: resolve_excitation_ratio(report.excitation, report.coefficients) for name, report in reports.items()
        }
        local_ratios = {
            name: resolve_excitation_ratio(report.own_excitation, report.alone) for name, report in reports.items()
        }
        yield _build_family(
            "agent_excitation_ratio", "The cooperative excitation ratio.", _label_values("agent", shared_ratios)
        )
        yield _build_family(
            "agent_own_excitation_ratio", "The excitation ratio of local rows.", _label_values("agent", local_ratios)
        )
        errors = {name: compute_coefficient_error(report.coefficients, truth) for name, report in reports.items()}
        yield _build_family(
            "agent_truth_error", "Distance of the coefficients from the known truth.", _label_values("agent", errors)
        )


def _build_family(name: str, help_text: str, samples: LabelledValues) -> Metric:
    """Return metric `cofit_NAME` with the `samples` that are not None. A `name` ending in _total is a counter."""
    family = Metric(
        f"cofit_{name.removesuffix('_total')}", help_text, "counter" if name.endswith("_total") else "gauge"
    )
    for labels, value in samples:
        if value is not None:
            family.add_sample(f"cofit_{name}", labels, value)
    return family


def _label_values(label: str, values: Mapping[str, float | None]) -> LabelledValues:
    return (({label: key}, value) for key, value in values.items())


def _label_agent_values(label: str, agents: Mapping[str, Mapping[str, float | None]]) -> LabelledValues:
    return (({"agent": name, label: key}, value) for name, values in agents.items() for key, value in values.items())
