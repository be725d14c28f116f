"""The `cofit` command. Each subcommand is the `command` attribute of a module here, imported on first use."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from cofit.common.errors import InputError, RunError

_COMMAND_SUMMARIES = {
    "demo": "Run a built-in network in which no agent can identify the model alone.",
    "fit": "Fit files, or a network.toml, in one process.",
    "up": "Run a network.toml as a broker and agents on this machine.",
    "broker": "Run only the broker.",
    "agent": "Run one agent, which joins a broker.",
    "init": "Write a network.toml for the given data files.",
    "check": "Show what each source would read.",
    "status": "Show the state of a running network.",
    "evict": "Exclude an agent's rows from every estimate, or include them again.",
    "drill": "Inject faults into a network of real processes, and verify recovery.",
    "keys": "Create, enrol and revoke the keys that encrypt a network.",
    "compose": "Write a Docker Compose project for a network.toml.",
    "predict": "Forecast from a saved model.",
    "study": "Run the paper's theorems as experiments.",
}


class _LazyGroup(click.Group):
    """Imports subcommands on demand, and maps InputError to exit status 2 and RunError to exit status 1."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"cofit.cli.{cmd_name}").command if cmd_name in _COMMAND_SUMMARIES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMAND_SUMMARIES.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, RunError) as error:
            click.echo(f"cofit: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="cofit", message="cofit %(version)s")
def main() -> None:
    """Many sensor sites learn one model together, with no central data store."""
    # With small matrices and many processes, additional BLAS threads only add contention.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
