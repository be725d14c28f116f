"""The compose.yaml that `cofit compose` writes."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cofit.common.protocol.messages import compute_digest
from cofit.common.storage.paths import encode_file_name
from cofit.deployment.containers import Container

_HEAD = """\
# Written by `cofit compose`. Put changes of your own in compose.override.yaml.
#
#   docker compose up    and open http://localhost:{port}
{more}
x-party: &party
  image: {image}
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging: {{driver: json-file, options: {{max-size: 10m, max-file: "3"}}}}

x-environment: &environment
  COFIT_KEYS: /keys
  COFIT_BROKER: tcp://broker:5570
  COFIT_LOG_FORMAT:
  COFIT_LOG_LEVEL:

x-agent: &agent
  <<: *party
  environment: *environment
  depends_on:
    keys: {{condition: service_completed_successfully}}
    broker: {{condition: service_started}}
  healthcheck:
    # An agent touches this file while its loop runs.
    test: find /state/agents/*/alive -newermt '{silence} seconds ago' | grep -q .
    interval: 5s
    start_period: 60s

services:
  # Makes the keys that are missing, and ends. It is root only to hand each party its volume, and has no network.
  keys:
    <<: *party
    build: {build}
    restart: "no"
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    entrypoint: [sh, -c, 'cofit keys make /keys "$$@" && chown -R cofit: /keys/broker /keys/agents/*', keys]
    command: {names}
    volumes:
      - broker-keys:/keys/broker
{key_volumes}

  broker:
    <<: *party
    command: {broker}
    environment:
      <<: *environment
      COFIT_TOKEN:
    depends_on:
      keys: {{condition: service_completed_successfully}}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=5)"]
      interval: 5s
      start_period: 60s
    ports: ["127.0.0.1:${{COFIT_PORT:-{port}}}:8080"]"""
_SERVING = ["--bind", "tcp://0.0.0.0:5570", "--host", "0.0.0.0", "--open-reads"]
_YAML_WORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


@dataclass(frozen=True)
class Image:
    name: str
    context: Path
    arguments: dict[str, str]


def compose_text(
    broker: Container, agents: Mapping[str, Container], image: Image, folder: Path, port: int, deadline: float
) -> str:
    """Paths are written relative to `folder`. `deadline` is the network's."""
    services = {name: _service_name(name) for name in agents}
    spare = [services[name] for name, agent in agents.items() if agent.spare]
    arguments = ", ".join(f"{key}: {_scalar(value)}" for key, value in image.arguments.items())
    context = _scalar(_relative(image.context, folder))
    head = _HEAD.format(
        port=port,
        more=f"#   docker compose scale {spare[0]}=1    adds an agent, and so on up to {spare[-1]}\n" if spare else "",
        image=image.name,
        silence=max(30, math.ceil(5 * deadline)),
        build=f"{{context: {context}, args: {{{arguments}}}}}" if arguments else context,
        names=_list(["--", *agents]),
        key_volumes="\n".join(
            f"      - {services[name]}-keys:/keys/agents/{encode_file_name(name)}" for name in agents
        ),
        broker=_list(["broker", *broker.arguments, *_SERVING]),
    )
    lines = [head, *_volumes("broker", broker, folder, keys_mode="rw")]
    for name, agent in agents.items():
        lines += _agent(services[name], name, agent, folder)
    lines += ["", "volumes:"]
    lines += [f"  {service}-{kind}:" for service in ("broker", *services.values()) for kind in ("state", "keys")]
    return "\n".join(lines) + "\n"


def _agent(service: str, name: str, agent: Container, folder: Path) -> Iterator[str]:
    yield f"\n  {_scalar(service)}:\n    <<: *agent"
    if agent.spare:
        yield "    scale: 0"
    yield f"    command: {_list(['agent', '--name', name, *agent.arguments])}"
    if agent.variables:
        yield "    environment:\n      <<: *environment"
    for variable, required in agent.variables.items():
        yield f"      {variable}:" + (f" ${{{variable}:?set it to a secret of your choice}}" if required else "")
    if agent.ports:
        yield f"    ports: {_list(agent.ports)}"
    yield from _volumes(service, agent, folder, keys_mode="ro")


def _volumes(service: str, container: Container, folder: Path, keys_mode: str) -> Iterator[str]:
    own = [f"{service}-state:/state", f"{service}-keys:/keys:{keys_mode}"]
    if not container.mounts:
        yield f"    volumes: {_list(own)}"
        return
    yield "    volumes:"
    yield from (f"      - {volume}" for volume in own)
    for target, path in container.mounts.items():
        source = _scalar(_relative(path, folder))
        yield f"      - {{type: bind, source: {source}, target: {_scalar(target)}, read_only: true}}"


def _service_name(name: str) -> str:
    """A service's volumes go by its name, so that depends on no other agent's."""
    if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,39}", name, re.ASCII) and name.lower() not in ("broker", "keys"):
        return name
    return f"{re.sub('[^A-Za-z0-9]+', '-', name)[:30].strip('-') or 'agent'}-{compute_digest(name)[:8]}"


def _relative(path: Path, folder: Path) -> str:
    relative = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
    return relative if relative.split("/")[0] in (".", "..") else f"./{relative}"


def _list(words: list[str]) -> str:
    return f"[{', '.join(map(_scalar, words))}]"


def _scalar(text: str) -> str:
    """As text, whatever YAML or Compose's interpolation would make of it."""
    if re.fullmatch(r"(--|\.?/)?[A-Za-z][\w./-]*|\.", text, re.ASCII) and text.lower() not in _YAML_WORDS:
        return text
    escaped = json.dumps(text.replace("$", "$$"), ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped)
