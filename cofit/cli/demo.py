"""`cofit demo`."""

from pathlib import Path
from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.network import port_option, processes_option, state_option
from cofit.cli.options import add_key_options, get_given_keys, json_option
from cofit.cli.up import run_in_terminal
from cofit.common.limits import MAX_AGENTS
lazy from cofit.inputs.demo import build_demo_config


@click.command()
@click.option("--agents", "agent_count", type=click.IntRange(1, MAX_AGENTS), default=6, help="Default: 6.")
@click.option("--steps", "step_count", type=click.IntRange(1), default=6000, help="Readings per agent. Default: 6000.")
@click.option("--endless", is_flag=True, help="Run until Ctrl-C.")
@state_option
@port_option
@processes_option
@json_option
@add_key_options("network")
@add_key_options("output", only=("save", "report"))
@add_log_options(has_timestamps=True)
def command(
    agent_count: int,
    step_count: int,
    endless: bool,
    state_directory: Path | None,
    port: int,
    process_count: int | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a network of simulated rooms that share one model, for about 30 seconds.

    Each room excites only one of three inputs, so none can identify the model alone. The dashboard has
    buttons that kill and restart the agents.
    """
    config = build_demo_config(agent_count, None if endless else step_count, get_given_keys(flags))
    run_in_terminal(config, "demo:", state_directory, port, process_count, as_json, ["--buttons"])
