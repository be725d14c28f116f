"""The `cofit keys` commands."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from cofit.cli.logs import add_log_options
from cofit.cli.options import json_option
from cofit.common.errors import InputError
lazy from cofit.common.config.load import load_config
lazy from cofit.common.network.keys import PUBLIC_KEY_FILE
lazy from cofit.deployment.keyring import AllowList, create_agent_keys, create_network_keys, read_public_key

_PATH_TYPE = click.Path(path_type=Path, readable=False)
_keys_option = click.option(
    "--keys",
    "directory",
    type=_PATH_TYPE,
    envvar="COFIT_KEYS",
    required=True,
    metavar="DIR",
    help="The broker's key directory.",
)


@click.group("keys")
@click.pass_context
def command(context: click.Context) -> None:
    """Make, enrol and revoke the keys that encrypt a network.

    A running broker applies changes to its allow-list within a second.
    """
    context.with_resource(_translate_os_errors())


@command.command()
@click.argument("directory", metavar="DIR", type=_PATH_TYPE)
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option(
    "--config", type=_PATH_TYPE, metavar="network.toml", help="Also make keys for the agents that this lists."
)
@click.option(
    "--broker",
    type=_PATH_TYPE,
    metavar="FILE",
    help="The broker's public.key. Make only one agent's keys, in DIR itself, so its secret never leaves this machine.",
)
@click.option("--renew", is_flag=True, help="Give the agents new keys, and revoke their old ones in DIR/broker.")
@add_log_options(has_timestamps=False)
def make(directory: Path, names: tuple[str, ...], config: Path | None, broker: Path | None, renew: bool) -> None:
    """Make keys for a broker and its agents.

    Keys are written to DIR/broker and DIR/agents/NAME, and each agent is enrolled. Existing keys are not replaced.
    """
    if broker is None:
        agents = [*names, *(load_config(config).agents if config else ())]
        if renew and not agents:
            raise InputError("--renew gives new keys to agents, and not to the broker; name them, or give --config")
        for line in create_network_keys(directory, agents, renew):
            click.echo(line)
        return
    if names or config:
        raise InputError("--broker makes the keys of one agent, which gets its name when it is enrolled; give no names")
    create_agent_keys(directory, read_public_key(broker), renew)
    click.echo(
        f"Copy {directory / PUBLIC_KEY_FILE} to the broker, and run there: "
        f"cofit keys enrol NAME {PUBLIC_KEY_FILE} --keys DIR"
    )


@command.command()
@click.argument("name")
@click.argument("public_key_path", metavar="public.key", type=_PATH_TYPE)
@_keys_option
@add_log_options(has_timestamps=False)
def enrol(name: str, public_key_path: Path, directory: Path) -> None:
    """Allow the owner of a public key to join as agent NAME."""
    AllowList(directory).enrol_key(name, read_public_key(public_key_path))
    click.echo(f"{name} is enrolled")


@command.command()
@click.argument("name")
@_keys_option
@add_log_options(has_timestamps=False)
def revoke(name: str, directory: Path) -> None:
    """Permanently revoke the key of agent NAME."""
    AllowList(directory).revoke_key(name)
    click.echo(f"{name} is revoked. The rows that it sent still count; `cofit evict {shlex.quote(name)}` removes them")


@command.command("list")
@_keys_option
@json_option
@add_log_options(has_timestamps=False)
def list_keys(directory: Path, as_json: bool) -> None:
    """Show the public keys that are enrolled or revoked."""
    allow_list = AllowList(directory)
    agents = sorted(
        [(name, "enrolled", key) for key, name in allow_list.enrolled.items()]
        + [(name, "revoked", key) for key, name in allow_list.revoked.items() if key not in allow_list.enrolled]
    )
    if as_json:
        entries = [{"name": name, "status": status, "key": key} for name, status, key in agents]
        click.echo(json.dumps({"broker": allow_list.broker.public, "agents": entries}, indent=2))
        return
    for name, status, key in [("", "broker", allow_list.broker.public), *agents]:
        click.echo(f"{key}  {status:8}  {name}".rstrip())


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    """Convert OSError, except BrokenPipeError, to InputError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or 'the keys'}: {error.strerror}; use a writable directory") from None
