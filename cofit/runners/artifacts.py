"""Validates and writes `output.save` and `output.report` at the end of a run, and checks for undelivered records."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cofit.common.config.network_file import NetworkFile
from cofit.common.config.output import OutputConfig
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError, RunError
from cofit.common.storage.paths import get_agent_directory
from cofit.results.artifact_files import MODEL, REPORT, check_target, write_target
from cofit.results.result import PlotData, Result
lazy from cofit.results.report import render_report

log = logging.getLogger(__name__)


def check_artifact_paths(output: OutputConfig, sources: Iterable[SourceConfig] = ()) -> None:
    """Raise InputError if `output.save` or `output.report` is unwritable, one of `sources`, or another output path."""
    stream_paths = [*output.forecasts, *output.estimates, *output.alarms, output.trace]
    conflicts = {os.path.realpath(path): "gets other output of this run" for path in stream_paths if path}
    conflicts |= {os.path.realpath(source.url): "is a source of this run" for source in sources}
    for kind, target in ((MODEL, output.save), (REPORT, output.report)):
        if target is not None:
            if (path := os.path.realpath(target)) in conflicts:
                raise InputError(f"{target}: this file {conflicts[path]}; give --{kind.key} another path")
            conflicts[str(check_target(target, kind))] = "gets the saved model"


def write_artifacts(output: OutputConfig, result: Result | None, finished: bool = True) -> None:
    """Write the model and the report that `output` requests. `finished` is False for a run that was stopped early.

    If `result` is None or has no learned row, log a warning and leave existing files unchanged.
    """
    if not (output.save or output.report):
        return
    if result is None or not (document := result.to_document()).contributing_agents:
        for target in filter(None, (output.save, output.report)):
            log.warning("%s is not written, because no agent has learned a row", target)
        return
    if output.save:
        result.save(output.save)
        log.info("saved the model in %s", output.save)
    if output.report:
        write_target(output.report, REPORT, render_report(document, result.plot_data, finished))
        log.info("wrote the report to %s", output.report)


def check_delivered(undelivered_count: int) -> None:
    """Raise RunError if a finished run has undelivered records. A rerun resends or recomputes them."""
    if undelivered_count:
        raise RunError(
            f"{undelivered_count:,} record{'s were' if undelivered_count > 1 else ' was'} not delivered; "
            "fix the destination that the warnings name, and run the same command again"
        )


def read_plot_data(config: NetworkFile, state_directory: Path) -> dict[str, PlotData]:
    """Return the plot data that each agent stored at exit, if a report is requested. A killed agent stores none."""
    plot_data = {}
    for name in config.agents if config.output.report else []:
        with suppress(OSError, ValueError):
            plot_data[name] = json.loads((get_agent_directory(state_directory, name) / "sketch.json").read_bytes())
    return plot_data
