"""A downsampled history of the whole run, for the dashboard's charts."""

from dataclasses import dataclass
from statistics import median_high
from typing import Any

import numpy as np

from cofit.broker.core.state_machine import Broker
from cofit.broker.core.truth import compute_coefficient_error
from cofit.broker.web.aggregates import collect_contributing_reports, compute_pooled_rmse, resolve_excitation_ratio

MAX_SAMPLES = 256
_METRIC_NAMES = ("error", "alone_error", "excitation", "own_excitation")


@dataclass(frozen=True, slots=True)
class HistorySample:
    """The network's metrics at one step."""

    step: int
    term_count: int
    capacity: int
    rmse: dict[str, tuple[float | None, float | None]]
    agent_indices: dict[str, int]
    """Each agent's column in `metrics`."""
    metrics: np.ndarray
    """One row for each of _METRIC_NAMES; NaN marks a missing value."""
    quantiles: np.ndarray
    """The minimum, median and maximum of each row of `metrics`."""


class History:
    """At most MAX_SAMPLES samples, evenly spaced apart from the last."""

    def __init__(self) -> None:
        self.samples: list[HistorySample] = []
        self._stride, self._sample_count = 1, 0

    def record_sample(self, broker: Broker) -> None:
        """Record the current state of `broker` as the last sample.

        Above MAX_SAMPLES, every second sample is dropped and the sampling stride doubles.
        """
        last = self.samples[-1] if self.samples else None
        if (sample := _create_sample(broker, last)) is None:
            return
        if last and last.step == sample.step:
            self.samples[-1] = sample
            return
        if last and (self._sample_count - 1) % self._stride:
            self.samples.pop()
        self.samples.append(sample)
        self._sample_count += 1
        if len(self.samples) > MAX_SAMPLES:
            self.samples, self._stride = self.samples[::2], 2 * self._stride

    def get_latest_metrics(self, name: str) -> dict[str, float | None]:
        """Return the metrics of agent `name` in the last sample, with None for missing values."""
        last = self.samples[-1] if self.samples else None
        if last is None or name not in last.agent_indices:
            return dict.fromkeys(_METRIC_NAMES)
        return dict(zip(_METRIC_NAMES, _convert_to_list(last.metrics[:, last.agent_indices[name]]), strict=True))

    def build_series(self, output: str, names: list[str]) -> dict[str, Any]:
        """Return the chart columns for `output`: quantiles over all agents, and the local metrics of `names`."""
        samples, missing_metrics = self.samples, np.full(len(_METRIC_NAMES), np.nan)
        quantiles = np.reshape([sample.quantiles for sample in samples], (-1, len(_METRIC_NAMES), 3))
        agent_metrics = {
            name: np.reshape(
                [
                    sample.metrics[:, sample.agent_indices[name]] if name in sample.agent_indices else missing_metrics
                    for sample in samples
                ],
                (-1, len(_METRIC_NAMES)),
            )
            for name in names
        }
        return {
            "step": [sample.step for sample in samples],
            "terms": [sample.term_count for sample in samples],
            "capacity": [sample.capacity for sample in samples],
            "rmse": [sample.rmse[output][0] for sample in samples],
            "baseline_rmse": [sample.rmse[output][1] for sample in samples],
            "spread": {
                metric_name: _convert_to_list(quantiles[:, row].T) for row, metric_name in enumerate(_METRIC_NAMES)
            },
            "agents": [
                {
                    "name": name,
                    "alone_error": _convert_to_list(metrics[:, 1]),
                    "own_excitation": _convert_to_list(metrics[:, 3]),
                }
                for name, metrics in agent_metrics.items()
            ],
        }


def _create_sample(broker: Broker, last: HistorySample | None) -> HistorySample | None:
    """Return a sample of `broker` that follows `last`, or None if no contributing agent has reported."""
    reports, truth = collect_contributing_reports(broker), broker.config.truth
    if not reports:
        return None
    rows = [
        (
            compute_coefficient_error(report.coefficients, truth),
            compute_coefficient_error(report.alone, truth),
            resolve_excitation_ratio(report.excitation, report.coefficients),
            resolve_excitation_ratio(report.own_excitation, report.alone),
        )
        for report in reports.values()
    ]
    metrics = np.array(rows, dtype=float).T
    agent_indices = {name: index for index, name in enumerate(reports)}
    # The rows of an agent that is down remain in the fit, so its errors remain in the pooled RMSE.
    scored_reports = [
        member.report
        for name, member in broker.members.by_name.items()
        if member.report and not member.report.quarantined and name not in broker.evictions.names
    ]
    return HistorySample(
        step=max(last.step if last else 0, median_high(report.step for report in reports.values())),
        term_count=median_high(report.dimension for report in reports.values()),
        capacity=median_high(report.capacity for report in reports.values()),
        rmse={output: compute_pooled_rmse(scored_reports, output) for output in broker.config.model.outputs},
        agent_indices=last.agent_indices if last and last.agent_indices == agent_indices else agent_indices,
        metrics=metrics,
        quantiles=np.array([_compute_quantiles(row) for row in metrics]),
    )


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    sorted_values = np.sort(values[~np.isnan(values)])
    return sorted_values[[0, len(sorted_values) // 2, -1]] if len(sorted_values) else np.full(3, np.nan)


def _convert_to_list(values: np.ndarray) -> Any:
    return np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
