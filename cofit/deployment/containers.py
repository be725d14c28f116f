"""Derives the arguments, mounts, ports and environment variables of each container from a network.toml."""

import logging
import os
import posixpath
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cofit.common.address import Address
from cofit.common.config.load import resolve_url
from cofit.common.config.network_file import NetworkFile
from cofit.common.config.output import OutputConfig, is_mqtt
from cofit.common.config.source import SourceConfig, is_live
from cofit.common.errors import InputError

_CONFIG_PATH, _DATA_DIRECTORY, OUTPUT_DIRECTORY = "/network/network.toml", "/data", "/state/output"
_CREDENTIAL_VARIABLES = {"mqtt": ["COFIT_MQTT_USERNAME", "COFIT_MQTT_PASSWORD"], "http": ["COFIT_HTTP_AUTHORIZATION"]}

log = logging.getLogger(__name__)


@dataclass
class Container:
    """The settings of one service. `arguments` follow the subcommand; `extras` are cofit extras for the image."""

    arguments: list[str]
    mounts: dict[str, Path] = field(default_factory=dict)
    """Maps container paths to host paths. All mounts are read-only."""
    ports: list[str] = field(default_factory=list)
    variables: dict[str, bool] = field(default_factory=dict)
    """Maps each environment variable that is forwarded from the host to whether it is required."""
    extras: set[str] = field(default_factory=set)
    is_optional: bool = False
    """If true, the service has scale 0 and starts only with `docker compose scale`."""

    @property
    def writes_files(self) -> bool:
        return any(argument.startswith(f"{OUTPUT_DIRECTORY}/") for argument in self.arguments)


def build_demo_containers(config: NetworkFile) -> tuple[Container, dict[str, Container]]:
    """Return the demo's broker and its agents by name. The agents of `config` are followed by as many optional ones."""
    names = [f"agent-{number}" for number in range(1, 2 * len(config.agents) + 1)]
    agents = {name: Container(["--source", "demo:"], is_optional=name not in config.agents) for name in names}
    return Container(["demo:"]), agents


def build_network_containers(path: Path, config: NetworkFile) -> tuple[Container, dict[str, Container]]:
    """Return the broker and the agents by name for `config`, which was loaded from `path`.

    Each agent mounts only its own data, and the broker mounts none.
    """
    if not config.agents:
        raise InputError(f"{path}: no agent is listed; add a table such as [agents.north], with a source")
    shared_mounts = {_CONFIG_PATH: path}
    layer = tomllib.loads(path.read_text(encoding="utf-8-sig"))["model"].get("layer")
    if isinstance(layer, str):
        container_path = (
            "/state" + layer[1:] if layer.startswith("~/") else posixpath.join(posixpath.dirname(_CONFIG_PATH), layer)
        )
        shared_mounts[posixpath.normpath(container_path)] = path.parent / Path(layer).expanduser()
    agents = {}
    for name in config.agents:
        agents[name] = agent = Container(["--config", _CONFIG_PATH], dict(shared_mounts))
        try:
            if url := _configure_source(agent, config.get_source_config(name), name, path.parent):
                agent.arguments += ["--source", url]
        except ValueError as error:
            raise InputError(f"{path}: agents.{name}.source: {error}") from None
        try:
            _configure_outputs(agent, config.get_output_config(name), Path(os.path.abspath(path.parent)))
        except ValueError as error:
            raise InputError(f"{path}: the output of {name}: {error}") from None
    broker = Container([_CONFIG_PATH, "--stay"], shared_mounts)
    for flag, file in {"--save": config.output.save, "--report": config.output.report}.items():
        broker.arguments += [flag, f"{OUTPUT_DIRECTORY}/{Path(file).name}"] if file else []
    return broker, agents


def _configure_source(agent: Container, source: SourceConfig, name: str, directory: Path) -> str | None:
    """Add the mounts, ports and variables that `source` needs to `agent`.

    Return the source's URL inside the container, or None if it is unchanged. Module paths are relative to `directory`.
    """
    if source.url in ("", "-"):
        raise InputError("a container needs a path or a URL, as it has no standard input")
    if Path(source.url).is_absolute() or source.url.lower().startswith("file:"):
        url = source.url.replace("{agent}", name)
        file = Path(url if Path(url).is_absolute() else unquote(urlsplit(url).path))
        if not source.follow and file.is_file():
            with file.open("rb") as stream:
                agent.extras |= {"parquet"} if stream.read(4) == b"PAR1" else set()
        return _mount_file(agent, file, mount_directory=is_live(source))
    url_parts = urlsplit(source.url)
    if url_parts.scheme == "python":
        module, _, function = source.url.removeprefix("python:").rpartition(":")
        if not module.endswith(".py"):
            raise InputError("a container needs the module's file; write it like python:meter.py:read")
        return f"python:{_mount_file(agent, Path(resolve_url(module, directory)), mount_directory=True)}:{function}"
    if url_parts.scheme == "push":
        address = Address.from_string(url_parts.netloc if url_parts.hostname else f"localhost:{url_parts.port or 0}")
        return f"push://{_publish_port(agent, address, 'COFIT_PUSH_TOKEN')}{url_parts.path}"
    _configure_remote_url(agent, source.url)
    if url_parts.scheme.startswith("zmq+"):
        log.warning("%s: give its source COFIT_ZMQ_KEYS, the keys and any port in compose.override.yaml", name)
    return None


def _configure_outputs(agent: Container, output: OutputConfig, directory: Path) -> None:
    """Add the flags for `output` to `agent`. Files are redirected to the state volume, the only writable storage."""
    streams = {"forecasts": output.forecasts, "estimates": output.estimates, "alarms": output.alarms}
    for key, destinations in (streams | {"trace": [output.trace] if output.trace else []}).items():
        for destination in destinations:
            if is_mqtt(destination):
                _configure_remote_url(agent, destination)
            else:
                file = Path(os.path.normpath(destination))
                base_directory = directory if file.is_relative_to(directory) else file.anchor
                destination = f"{OUTPUT_DIRECTORY}/{file.relative_to(base_directory)}"
            agent.arguments += [f"--{key}", destination]
    if output.address:
        agent.arguments += ["--serve", _publish_port(agent, output.address, "COFIT_OUTPUT_TOKEN")]


def _publish_port(agent: Container, address: Address, token_variable: str) -> str:
    """Publish `address` on the host and require `token_variable`, since other containers can also connect.

    Return the address to bind inside the container.
    """
    if not address.port:
        raise InputError("a container needs a fixed port; name one, such as 9000")
    agent.ports.append(f"{str(address).removeprefix('tcp://')}:{address.port}")
    agent.variables[token_variable] = True
    return f"0.0.0.0:{address.port}"


def _configure_remote_url(agent: Container, url: str) -> None:
    """Forward the credential variables for `url` to `agent`. Raise InputError if its host is a loopback address."""
    url_parts = urlsplit(url)
    if url_parts.hostname == "localhost" or Address(url_parts.hostname or "", 0).is_loopback:
        raise InputError(
            f"in a container {url_parts.hostname} is the container itself; give an address on your network"
        )
    agent.variables |= dict.fromkeys(_CREDENTIAL_VARIABLES.get(url_parts.scheme.rstrip("s"), []), False)


def _mount_file(agent: Container, file: Path, mount_directory: bool) -> str:
    """Mount `file` in `agent` and return its path in the container.

    `mount_directory` mounts its parent instead, as required for rotated files and for modules that import siblings.
    """
    if not file.is_file():
        raise InputError(f"{file}: no such file; check the path")
    container_path = f"{_DATA_DIRECTORY}/{file.name}"
    agent.mounts |= {_DATA_DIRECTORY: file.parent} if mount_directory else {container_path: file}
    return container_path
