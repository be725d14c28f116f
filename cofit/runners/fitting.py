"""`cofit.fit`: runs the broker and all agents in one process."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from threadpoolctl import threadpool_limits

from cofit.agent.core.state_machine import Agent
from cofit.agent.sources import open_frame_source, open_source
from cofit.broker.core.document import build_result_document
from cofit.broker.core.state_machine import Broker
from cofit.common.config.network_file import NetworkFile
from cofit.common.errors import InputError
from cofit.common.source import Source
from cofit.inputs.configuration import configure_network
from cofit.results.result import Result
from cofit.runners.artifacts import check_artifact_paths, write_artifacts
from cofit.runners.in_process import InProcessNetwork
lazy from cofit.agent.outputs import OutputPipeline, prepare_files

log = logging.getLogger(__name__)
type ProgressCallback = Callable[[int, int], None]
"""Called with the completed and the total number of steps."""


def fit(
    data: Any, *more_data: Any, site: str | None = None, progress: ProgressCallback | None = None, **options: Any
) -> Result:
    """Fit one model across sites, as `cofit fit` does. Bad input raises InputError.

    `data` is a network.toml; or files, one for each site; or a table; or a list or dict of files or tables. A table
    is a data frame, a dict of columns, or a pair of arrays (X, y). `site` names a column that splits a file or a
    table into sites. The options are the keys of network.toml.

    >>> import numpy as np, cofit
    >>> x = np.arange(20.0)
    >>> sites = {"north": {"x": x, "y": 2 * x + 1}, "south": {"x": x, "y": 2 * x + 5}}
    >>> south = cofit.fit(sites, outputs="y", inputs="x", kind="linear").agents["south"]
    >>> round(south["coefficients"]["y"]["x"], 9), round(south["intercept"]["y"], 9)
    (2.0, 5.0)
    """
    config, tables = configure_network([data, *more_data] if more_data else data, site, options)
    result = run_network(config, tables, progress)
    write_artifacts(config.output, result)
    return result


def run_network(
    config: NetworkFile,
    tables: Mapping[str, Any] = {},
    progress: ProgressCallback | None = None,
) -> Result:
    """Run the network of `config` to completion. `tables` has in-memory data that replaces sources, by agent name."""
    if not config.agents:
        raise InputError('the network has no agents; add one: [agents.NAME] with source = "file.csv"')
    sources = config.sources
    check_artifact_paths(config.output, sources.values())
    # In-process messages are never late, so the rounds need no period.
    config = config.model_copy(update={"network": config.network.model_copy(update={"period": None})})
    network = InProcessNetwork(broker := Broker(config))
    network.on_notice = lambda notice: log.log(logging.INFO if notice.kind == "started" else logging.DEBUG, notice.text)

    def report_progress(agent: Agent) -> None:
        if progress and agent.rounds:
            progress(agent.rounds.step, broker.total_steps or 0)

    network.on_agent_event = report_progress
    with ExitStack() as stack, threadpool_limits(None if "OPENBLAS_NUM_THREADS" in os.environ else 1):
        opened_sources = {}
        for name in config.agents:
            source = opened_sources[name] = _open_agent_source(config, name, tables.get(name))
            stack.callback(source.close)
            if source.metadata.live or source.metadata.length is None:
                raise InputError(f"agent {name!r} has a source without a known end; run it with `cofit up`")
        network.outputs = _open_outputs(config, stack)
        for name, source in opened_sources.items():
            network.start(name, source)
        network.run(until=lambda: broker.progress.finished)
        for process in network.processes.values():
            broker.members.by_name[process.name].report = network.create_report(process)
        plot_histories = {
            name: outputs.get_plot_history() for name, outputs in network.outputs.items() if config.output.report
        }
    return check_result(Result(build_result_document(broker), sources, plot_histories))


def _open_outputs(config: NetworkFile, stack: ExitStack) -> dict[str, OutputPipeline]:
    """Open a pipeline for each agent that sets an [output] key other than `save`. The others avoid its cost."""
    output_configs = {name: config.get_output_config(name) for name in config.agents}
    output_configs = {name: output for name, output in output_configs.items() if output.model_fields_set - {"save"}}
    if not output_configs:
        return {}
    prepare_files(config, fresh=True)
    return {
        name: stack.enter_context(closing(OutputPipeline(output, name, None)))
        for name, output in output_configs.items()
    }


def check_result(result: Result) -> Result:
    """Return `result` after warning of agents without rows and of unidentified terms. Raise if it has no rows."""
    agents = result.to_document().agents
    if not any(agent.rows_used for agent in agents.values()):
        raise InputError(
            "no agent has a usable row: every lag window has a gap or a missing value; "
            "lower the order, or check source.time and source.step"
        )
    for name, agent in agents.items():
        if not agent.rows_used:
            log.warning("%s has no usable row", name)
    for terms in dict.fromkeys(tuple(agent.unidentified) for agent in agents.values()):
        if terms:
            log.warning("the data can't identify %s: left out of the fit, and shown as null", ", ".join(terms))
    return result


def _open_agent_source(config: NetworkFile, name: str, table: Any) -> Source:
    source = config.get_source_config(name)
    if table is not None:
        return open_frame_source(table, source, config.model.columns, name)
    if not source.url:
        raise InputError(f'agents.{name}: it has no source; add source = "file.csv"')
    return open_source(source, config.model.columns, name)
