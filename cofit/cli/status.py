"""`cofit status`."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text
lazy from pydantic import ValidationError

from cofit.client import DEFAULT_URL, Client
from cofit.common.errors import RunError
from cofit.results.table import UNLIMITED_WIDTH, format_cell_number, replace_control_characters
lazy from cofit.common.protocol.document import AgentHealth, StateDocument

_RETRY_INTERVAL = 1.0  # seconds

broker_option = click.option(
    "--broker", default=DEFAULT_URL, metavar="URL", show_default=True, help="The address of the broker's dashboard."
)


@click.command("status")
@broker_option
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C or the end of the run.")
@click.option("--json", "as_json", is_flag=True, help="Print /api/state; with --watch, one line per second.")
def command(broker: str, watch: bool, as_json: bool) -> None:
    """Show the state of a running network.

    For a broker on another machine, set COFIT_TOKEN.
    """
    client, console = Client(broker), Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = UNLIMITED_WIDTH
    responses = _poll_state(client) if watch else iter([client.state()])
    with suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as display:
                for response in responses:
                    view = Text(str(response), "red") if isinstance(response, RunError) else _render_state(response)
                    display.update(view, refresh=True)
            return
        for response in responses:
            if isinstance(response, RunError):
                click.echo(f"cofit: {response}", err=True)
            elif as_json:
                click.echo(json.dumps(response, indent=None if watch else 2))
            else:
                console.print(_render_state(response))


def _poll_state(client: Client) -> Iterator[dict[str, Any] | RunError]:
    """Yield the unparsed /api/state response every second until the run finishes.

    Only the first request raises. Later errors are yielded and retried, because the broker may be restarting.
    """
    yield (response := client.state())
    while response.get("phase") != "finished":
        try:
            response = client.state(wait=True)
        except RunError as error:
            yield error
            time.sleep(_RETRY_INTERVAL)
        else:
            yield response


def _render_state(response: dict[str, Any]) -> RenderableType:
    """Return a heading, a table of agents and their warnings for an /api/state `response`."""
    try:
        state = StateDocument.model_validate(response)
    except ValidationError as error:
        location = replace_control_characters(".".join(map(str, error.errors()[0]["loc"])))
        raise RunError(f"/api/state has an unexpected {location}; use the broker's cofit version, or --json") from None
    agents, output = state.agents, state.model.outputs[0]
    alive_count = sum(agent.status == "live" for agent in agents.values())
    heading = f"{state.phase}: {alive_count} of {len(agents)} agents live, round {state.rounds:,}, step {state.step:,}"
    if state.total_steps:
        heading += f" of {state.total_steps:,}"
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("agent", overflow="fold")
    table.add_column("status")
    for title in ("round", "rows", "terms", f"rmse {replace_control_characters(output)}", "baseline"):
        table.add_column(Text(title), justify="right", no_wrap=True)
    for name, agent in agents.items():
        status = Text(agent.status, "green" if agent.status == "live" else "bold red")
        status.append(", evicted" * (name in state.evicted) + ", quarantined" * bool(agent.quarantined), "yellow")
        table.add_row(
            Text(replace_control_characters(name)),
            status,
            *(f"{count:,}" for count in (agent.round, agent.rows_used, agent.dimension)),
            *(format_cell_number(scores.get(output)) for scores in (agent.rmse, agent.baseline_rmse)),
        )
    warnings = [
        Text(replace_control_characters(f"{name}: {warning}"), "yellow")
        for name, agent in agents.items()
        for warning in _generate_warnings(agent)
    ]
    return Group(Text(heading, "bold"), *([table] if agents else []), *warnings)


def _generate_warnings(agent: AgentHealth) -> Iterator[str]:
    if agent.quarantined:
        yield f"quarantined: {agent.quarantined}"
    yield from (f"alarm: {alarm}" for alarm in agent.monitoring.alarms)
    for column, count in agent.set_aside.items():
        yield f"the guard set aside {count:,} reading{'s' * (count != 1)} of {column}"
    if pending_count := agent.monitoring.undelivered:
        yield f"a destination is failing, with {pending_count:,} record{'s' * (pending_count != 1)} waiting"
