"""Summaries of what each agent's source would read, for `cofit check`. Nothing is stored or acknowledged."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from cofit.agent.sources import get_source_column_names, open_source
from cofit.agent.sources.connectors.live import LiveSource
from cofit.broker.core.state_machine import Broker
from cofit.common.config.network_file import NetworkFile
from cofit.common.config.source import SourceConfig, is_live
from cofit.common.errors import InputError, format_suggestion
from cofit.common.readings import Readings
from cofit.common.source import Batch

_PREVIEW_ROW_COUNT = 3


def check_sources(config: NetworkFile, timeout: float, agent_names: list[str]) -> dict[str, dict[str, Any]]:
    """Return a summary or an "error" for each agent in `agent_names`, or for all agents if it is empty.

    Live sources are read concurrently for `timeout` seconds.
    """
    Broker(config)  # validates the model and the topology
    for name in agent_names:
        if name not in config.agents:
            raise InputError(f"the network has no agent {name!r}; {format_suggestion(name, config.agents)}")
    sources = {name: config.get_source_config(name) for name in agent_names or config.agents}
    if not sources:
        raise InputError('the network has no agents; add one: [agents.NAME] with source = "file.csv"')

    def summarize_agent(name: str) -> dict[str, Any]:
        try:
            return _summarize_source(sources[name], config.model.columns, name, timeout)
        except InputError as error:
            return {"error": str(error)}

    with ThreadPoolExecutor(256) as pool:
        live_futures = {name: pool.submit(summarize_agent, name) for name, source in sources.items() if is_live(source)}
        file_summaries = {name: summarize_agent(name) for name in sources if name not in live_futures}
    return {name: live_futures[name].result() if name in live_futures else file_summaries[name] for name in sources}


def _summarize_source(config: SourceConfig, columns: list[str], name: str, timeout: float) -> dict[str, Any]:
    """Read the source of agent `name` to its end, or for `timeout` seconds, and return its JSON summary."""
    statistics, deadline = _SourceStatistics(len(columns)), time.monotonic() + timeout
    with closing(open_source(config, columns, name, preview=timeout)) as source:
        is_unbounded = not source.metadata.live and source.metadata.length is None
        while not statistics.add_batch(source.read()) and not (is_unbounded and time.monotonic() > deadline):
            pass
    return {
        "live": source.metadata.live,
        "tried": not isinstance(source, LiveSource) or source.supports_preview,
        "start": source.metadata.start,
        "interval": source.metadata.interval,
        "steps": statistics.step_count,
        "gaps": statistics.step_count - statistics.row_count,
        "dropped": dict(statistics.dropped),
        "columns": {
            column: {"source": source_name} | statistics.summarize_column(index)
            for index, (column, source_name) in enumerate(
                zip(columns, get_source_column_names(config, columns, name), strict=True)
            )
        },
    }


class _SourceStatistics:
    """Running counts, sums and extremes of the batches of one source."""

    def __init__(self, column_count: int) -> None:
        self.step_count = self.row_count = 0
        self.dropped = Counter[str]()
        self._first_readings = Readings.create_empty(column_count)
        self._value_counts, self._sums = np.zeros(column_count, np.int64), np.zeros(column_count)
        self._minima, self._maxima = np.full(column_count, np.inf), np.full(column_count, -np.inf)

    def add_batch(self, batch: Batch) -> bool:
        """Update the statistics with `batch`, and return whether it was the last one."""
        self.dropped.update(batch.dropped)
        if len(batch.readings):
            values = batch.readings.values
            self.step_count, self.row_count = int(batch.readings.steps[-1]) + 1, self.row_count + len(values)
            self._first_readings = Readings.concatenate_all(
                [self._first_readings, batch.readings[:_PREVIEW_ROW_COUNT]]
            )[:_PREVIEW_ROW_COUNT]
            self._value_counts += (~np.isnan(values)).sum(axis=0)
            with np.errstate(over="ignore", invalid="ignore"):
                self._sums += np.nansum(values, axis=0)
            self._minima = np.fmin(self._minima, np.fmin.reduce(values))
            self._maxima = np.fmax(self._maxima, np.fmax.reduce(values))
        return batch.ended

    def summarize_column(self, index: int) -> dict[str, Any]:
        """Return the JSON summary of column `index`."""
        value_count = int(self._value_counts[index])
        return {
            "values": value_count,
            "missing": self.row_count - value_count,
            "min": _convert_to_json_number(self._minima[index]),
            "mean": _convert_to_json_number(self._sums[index] / value_count) if value_count else None,
            "max": _convert_to_json_number(self._maxima[index]),
            "first": [_convert_to_json_number(value) for value in self._first_readings.values[:, index]],
        }


def _convert_to_json_number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
