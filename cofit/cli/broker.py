"""`cofit broker`."""

from pathlib import Path
from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.network import keys_option, port_option, read_network, state_option
from cofit.cli.options import add_key_options, get_given_keys, json_option
lazy from cofit.cli.result_output import emit_result
lazy from cofit.runners.broker_service import BrokerOptions, run_broker


@click.command()
@click.argument("network", metavar="network.toml")
@click.option(
    "--bind",
    metavar="ADDRESS",
    help="Where agents connect. Default: tcp://127.0.0.1:5570, or a free port with --port 0.",
)
@keys_option
@state_option
@port_option
@click.option(
    "--host",
    default="127.0.0.1",
    help="The dashboard's interface. Unless it is loopback, every HTTP request requires the token.",
)
@click.option("--open-reads", is_flag=True, help="Allow read-only HTTP requests without the token.")
@click.option("--stay", is_flag=True, help="Keep running when every source has ended.")
@click.option("--supervised", is_flag=True, hidden=True)
@click.option("--buttons", is_flag=True, hidden=True)
@json_option
@add_key_options("model", "network")
@add_key_options("output", only=("save", "report"))
@add_log_options(has_timestamps=True)
def command(
    network: str,
    bind: str | None,
    key_directory: Path | None,
    state_directory: Path | None,
    port: int,
    host: str,
    open_reads: bool,
    stay: bool,
    supervised: bool,
    buttons: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run the broker, which assigns each agent its neighbours and serves the dashboard. It receives no readings.

    It exits and prints the result when the sources of all listed agents have ended. If network.toml lists no agents,
    it keeps running.
    """
    config = read_network(network, get_given_keys(flags))
    options = BrokerOptions(
        bind=bind,
        key_directory=key_directory,
        state_directory=state_directory,
        http_host=host,
        http_port=port,
        open_reads=open_reads,
        stay=stay,
        supervised=supervised,
        process_controls=buttons,
    )
    if outcome := run_broker(config, options):
        emit_result(*outcome, as_json=as_json, output=config.output)
