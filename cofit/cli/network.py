"""Options and configuration loading shared by the commands that run network processes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from cofit.common.config.load import load_config
from cofit.common.config.network_file import NetworkFile
lazy from cofit.inputs.demo import build_demo_config

state_option = click.option(
    "--state",
    "state_directory",
    type=click.Path(path_type=Path),
    envvar="COFIT_STATE",
    metavar="DIR",
    help="Store state in this directory, and resume from it.",
)
port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    help="The dashboard's port. Default: 8080; 0 picks a free one.",
)
keys_option = click.option(
    "--keys",
    "key_directory",
    type=click.Path(path_type=Path),
    envvar="COFIT_KEYS",
    metavar="DIR",
    help="This process's key directory, created by `cofit keys`.",
)
processes_option = click.option(
    "--processes",
    "process_count",
    type=click.IntRange(1),
    help="The number of agent processes. Default: one per agent, up to 32.",
)


def read_network(name: str, options: Mapping[str, Any] = {}) -> NetworkFile:
    """Return the configuration that `name` refers to, with `options` overriding its keys.

    `name` is a TOML file, "demo:" for the endless demo, or the complete network.json that `up` passes to its children.
    """
    if name == "demo:":
        return build_demo_config(options=options)
    if Path(name).name == "network.json" and Path(name).is_file():
        return NetworkFile.model_validate_json(Path(name).read_bytes())
    return load_config(Path(name), options)
