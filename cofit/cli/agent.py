"""`cofit agent`."""

from pathlib import Path
from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.network import keys_option, read_network, state_option
from cofit.cli.options import add_key_options, get_given_keys
from cofit.common.config.load import resolve_output_paths, resolve_url, validate_config
from cofit.common.config.output import OutputConfig
from cofit.common.errors import InputError
lazy from cofit.deployment.keyring import check_name
lazy from cofit.runners.agent_service import build_agent_settings, run_agents


@click.command()
@click.option(
    "--broker",
    "broker_url",
    metavar="URL",
    default="tcp://127.0.0.1:5570",
    envvar="COFIT_BROKER",
    help="The broker's socket, tcp://HOST:PORT, or its dashboard, http://HOST:PORT. Default: tcp://127.0.0.1:5570.",
)
@click.option("--name", "names", multiple=True, required=True, help="The agent's name. Repeat it to run several.")
@click.option("--source", metavar="PATH|URL", help="The source of the readings; - is standard input.")
@click.option("--config", metavar="network.toml", help="Read the agent's source and [output] from this file.")
@state_option
@keys_option
@click.option(
    "--bind", metavar="ADDRESS", help="Where neighbours connect. Default: a free port; on loopback if the broker is."
)
@click.option(
    "--advertise", metavar="ADDRESS", help="The address that neighbours must use, if it is not the bound one."
)
@add_key_options("source", "output")
@add_log_options(has_timestamps=True)
def command(
    broker_url: str,
    names: tuple[str, ...],
    source: str | None,
    config: str | None,
    state_directory: Path | None,
    key_directory: Path | None,
    bind: str | None,
    advertise: str | None,
    **flags: Any,
) -> None:
    """Run an agent. It receives the model settings from the broker, so it can join at any time."""
    if key_directory and len(names) > 1:
        raise InputError("--keys holds the key of one agent; run each agent in a separate process")
    network, overrides = read_network(config) if config else None, get_given_keys(flags)
    output_keys = overrides.keys() & OutputConfig.model_fields.keys()
    output_overrides = resolve_output_paths({key: overrides.pop(key) for key in output_keys}, Path())
    if source:
        overrides["url"] = resolve_url(source, Path())
    for name in names:
        check_name(name)
    agent_settings = [
        build_agent_settings(
            name,
            network,
            source_overrides=overrides,
            output_overrides=output_overrides,
            state_directory=state_directory,
            key_directory=key_directory,
            bind=bind,
            advertise=advertise,
        )
        for name in dict.fromkeys(names)
    ]
    # Only the flags select artifacts here: `save` and `report` in network.toml are written by the broker.
    run_agents(agent_settings, broker_url, validate_config(OutputConfig, output_overrides))
