"""`cofit fit`."""

from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.options import add_key_options, get_given_keys, json_option
lazy from cofit.cli.progress import show_progress
lazy from cofit.cli.result_output import emit_result
lazy from cofit.inputs.configuration import configure_network
lazy from cofit.runners.fitting import run_network


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE... | network.toml")
@click.option("--site", metavar="COLUMN", help="Create one agent for each value of this column.")
@json_option
@add_key_options("model", "network", "source", "output")
@add_log_options(has_timestamps=False)
def command(files: tuple[str, ...], site: str | None, as_json: bool, **flags: Any) -> None:
    """Fit one model across sites, in one process: an agent for each file, or those of a network.toml.

    \b
    cofit fit north.csv south.csv --time timestamp --output temp --input wind
    """
    config, tables = configure_network(list(files), site, get_given_keys(flags))
    with show_progress() as progress:
        result = run_network(config, tables, progress)
    emit_result(result, finished=True, as_json=as_json, output=config.output)
