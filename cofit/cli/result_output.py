"""Prints the result of a command that fits a model, and writes its artifacts."""

import json

import click

from cofit.common.config.output import OutputConfig
from cofit.results.result import Result
from cofit.runners.artifacts import write_artifacts


def emit_result(result: Result | None, finished: bool, *, as_json: bool, output: OutputConfig) -> None:
    """Print `result` if it has an agent, and write the model and report that `output` requests.

    The files are written even if stdout is closed, for example because Ctrl-C has also ended a `| tee`.
    """
    try:
        if result and result.agents:
            click.echo(json.dumps(result, indent=1) if as_json else str(result))
    finally:
        write_artifacts(output, result, finished)
