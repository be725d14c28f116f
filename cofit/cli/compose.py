"""The `cofit compose` command."""

import os
import shlex
from pathlib import Path

import click

from cofit.cli.logs import add_log_options
from cofit.common.errors import InputError
lazy from cofit.cli.network import read_network
lazy from cofit.deployment.compose import Image, render_compose_file
lazy from cofit.deployment.containers import OUTPUT_DIRECTORY, build_demo_containers, build_network_containers
lazy from cofit.deployment.image import write_build_context

_CONTEXT_DIRECTORY = ".cofit-image"


@click.command()
@click.argument("network", metavar="network.toml")
@click.option(
    "--to", "target", type=click.Path(path_type=Path), metavar="PATH", help="Default: compose.yaml beside network.toml."
)
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option(
    "--port", type=click.IntRange(1, 65535), default=8080, help="The dashboard's port on 127.0.0.1. Default: 8080."
)
@click.option("--pip", "packages", multiple=True, metavar="PACKAGE", help="An additional package for a Python source.")
@click.option(
    "--checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Build the image from this checkout of cofit, and not from a copy of the installed package.",
)
@add_log_options(has_timestamps=False)
def command(
    network: str, target: Path | None, force: bool, port: int, packages: tuple[str, ...], checkout: Path | None
) -> None:
    """Write a Docker Compose project: a container for the broker and each agent, with its keys, state and data.

    To add an agent, list it in network.toml, run this again with --force, and then `docker compose up -d`.
    """
    if checkout and packages:
        raise InputError("--pip applies only to a copy of the installed package; omit --checkout")
    config = read_network(network)
    target = target or Path(network).parent
    target = target / "compose.yaml" if target.is_dir() else target
    if target.exists() and not force:
        raise InputError(f"{target}: the file exists; add --force to replace it, or choose another --to")
    try:
        broker, agents = (
            build_demo_containers(config) if network == "demo:" else build_network_containers(Path(network), config)
        )
        containers = [broker, *agents.values()]
        extras = {"mqtt"}.union(*(agent.extras for agent in agents.values()))
        # With the user's UID, containers can read that user's private files. They never run as root.
        user_arguments = {"USER_ID": str(os.getuid())} if broker.mounts and os.getuid() else {}
        if not user_arguments:
            _check_readable([path for container in containers for path in container.mounts.values()])
        if checkout:
            extras_arguments = {"EXTRAS": ",".join(sorted(extras))} if len(extras) > 1 else {}
            image = Image("cofit-${COMPOSE_PROJECT_NAME}", checkout.resolve(), extras_arguments | user_arguments)
        else:
            tag = "-".join(
                [write_build_context(target.parent / _CONTEXT_DIRECTORY, extras, packages), *user_arguments.values()]
            )
            image = Image(f"cofit:{tag}", target.parent / _CONTEXT_DIRECTORY, {"EXTRAS": ""} | user_arguments)
        text = render_compose_file(broker, agents, image, target.parent, port, config.network.deadline)
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{error.filename or target}: {error.strerror}; check the path and its permissions") from None
    click.echo(f"Wrote {target}: a broker and {len(config.agents)} agent{'s' * (len(config.agents) != 1)}.")
    file_option = "" if target == Path("compose.yaml") else f" -f {shlex.quote(str(target))}"
    click.echo(f"Next: docker compose{file_option} up, then open http://localhost:{port}")
    if any(container.writes_files for container in containers):
        click.echo(
            f"Output files stay in each service's volume: docker compose{file_option} cp SERVICE:{OUTPUT_DIRECTORY} ."
        )


def _check_readable(paths: list[Path]) -> None:
    """Raise InputError unless each of `paths` is world-readable."""
    for path in paths:
        if not path.stat().st_mode & 0o004:
            raise InputError(
                f"{path}: containers don't run as root, so they cannot read this path; "
                "run `cofit compose` as a non-root user with read access, or make it world-readable"
            )
