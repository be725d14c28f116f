"""The `cofit init` command."""

import shlex
from pathlib import Path
from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.options import add_key_options, get_given_keys
from cofit.common.errors import InputError
lazy from cofit.inputs.config_inference import infer_config
lazy from cofit.inputs.config_template import render_config


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="FILE_OR_DIRECTORY...")
@click.option("--to", "target", default="network.toml", metavar="PATH", help="Default: network.toml; - is stdout.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option("--site", metavar="COLUMN", help="One agent for each value of this column.")
@add_key_options("model", "network", "source")
@add_log_options(has_timestamps=False)
def command(paths: tuple[Path, ...], target: str, force: bool, site: str | None, **flags: Any) -> None:
    """Write a commented network.toml with one agent for each file.

    The timestamp columns, missing-value markers, outputs and inputs are inferred unless flags set them.
    """
    inferred = infer_config(paths, site, get_given_keys(flags))
    text = render_config(inferred, Path(target).parent)
    if target == "-":
        click.echo(text, nl=False)
        return
    try:
        with open(target, "w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{target}: the file exists; add --force to replace it, or choose another --to") from None
    except OSError as error:
        raise InputError(f"{target}: can't write it: {error.strerror}; choose another --to") from None
    model, agent_count = inferred.config.model, len(inferred.config.agents)
    inputs = f" from {', '.join(model.inputs)}" if model.inputs else ""
    click.echo(
        f"Wrote {target}: {agent_count} agent{'s' * (agent_count != 1)}, predicting {', '.join(model.outputs)}{inputs}."
    )
    if inferred.inferred_keys:
        click.echo(f"Inferred settings to review: {', '.join(inferred.inferred_keys)}.")
    click.echo(f"Next: cofit check {shlex.quote(target)}, then cofit fit {shlex.quote(target)}")
