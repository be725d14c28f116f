"""`cofit evict`."""

import click

from cofit.cli.status import broker_option
from cofit.client import Client


@click.command("evict")
@click.argument("name")
@click.option("--undo", is_flag=True, help="Include the agent's rows again.")
@broker_option
def command(name: str, undo: bool, broker: str) -> None:
    """Exclude the rows of agent NAME from every estimate, or include them again.

    The agent keeps reading and journaling, so no data is lost. For a broker on another machine, set COFIT_TOKEN.
    """
    Client(broker).evict(name, undo)
    if undo:
        click.echo(f"{name} is readmitted: its rows are included again from the next rebase")
    else:
        click.echo(f"{name} is evicted: its rows are excluded from the next rebase on; --undo includes them again")
