"""`cofit up`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from cofit.cli.logs import add_log_options, get_log_flags, write_log_line
from cofit.cli.network import port_option, processes_option, read_network, state_option
from cofit.cli.options import add_key_options, get_given_keys, json_option
from cofit.common.config.network_file import NetworkFile
lazy from cofit.cli.progress import show_progress
lazy from cofit.cli.result_output import emit_result
lazy from cofit.runners.supervised_network import run_supervised_network


@click.command()
@click.argument("network", metavar="network.toml")
@state_option
@port_option
@processes_option
@click.option("--stay", is_flag=True, help="Keep running when every source has ended.")
@json_option
@add_key_options("model", "network", "source", "output")
@add_log_options(has_timestamps=True)
def command(
    network: str,
    state_directory: Path | None,
    port: int,
    process_count: int | None,
    stay: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a broker and its agents as processes on this machine, and restart any that exit.

    It stops when every source has ended, or at Ctrl-C, and prints the result.
    """
    config = read_network(network, get_given_keys(flags))
    broker_flags = ["--stay"] if stay else []
    run_in_terminal(config, os.path.relpath(network), state_directory, port, process_count, as_json, broker_flags)


def run_in_terminal(
    config: NetworkFile,
    origin: str,
    state_directory: Path | None,
    port: int,
    process_count: int | None,
    as_json: bool,
    broker_flags: list[str],
) -> None:
    """Call `run_supervised_network` with logs and a progress bar on stderr, and the result on stdout."""
    run_supervised_network(
        config,
        origin,
        state_directory=state_directory,
        http_port=port,
        process_count=process_count,
        broker_flags=broker_flags,
        log_flags=get_log_flags(),
        progress_display=show_progress(),
        on_log_line=write_log_line,
        on_result=partial(emit_result, as_json=as_json, output=config.output),
    )
