"""The `cofit check` command."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.options import add_key_options, get_given_keys, json_option
from cofit.common.config.values import format_duration, parse_duration
from cofit.common.errors import InputError, RunError
lazy from cofit.inputs.configuration import configure_network
lazy from cofit.inputs.source_check import check_sources

_DATE_RANGE = (1e7, 1e11)
"""The range of timestamps to print as dates. Values outside it are counters or too large for a date."""


@click.command()
@click.argument("files", nargs=-1, metavar="[NETWORK.TOML | FILE...]")
@click.option("--agent", "agent_names", multiple=True, metavar="NAME", help="Check only this agent. Repeatable.")
@click.option("--site", metavar="COLUMN", help="One agent for each value of this column.")
@click.option(
    "--wait", type=parse_duration, default="5s", metavar="DURATION", help="How long to read live sources. Default: 5s."
)
@json_option
@add_key_options("model", "source")
@add_log_options(has_timestamps=False)
def command(
    files: tuple[str, ...], agent_names: tuple[str, ...], site: str | None, wait: float, as_json: bool, **flags: Any
) -> None:
    """Check the settings, and show what each source would read. Nothing is learned, stored or acknowledged.

    Takes the same files as `cofit fit`, and ./network.toml without any.
    """
    config, _ = configure_network(list(files or ["network.toml"]), site, get_given_keys(flags))
    agents = check_sources(config, wait, list(agent_names))
    summaries = {name: agent for name, agent in agents.items() if "error" not in agent}
    if as_json:
        click.echo(json.dumps({"schema": 1, "agents": agents}, indent=2))
    elif summaries:
        click.echo("\n\n".join("\n".join(_format_summary(name, agent)) for name, agent in summaries.items()))
    if errors := dict.fromkeys(agent["error"] for agent in agents.values() if "error" in agent):
        raise InputError("\ncofit: ".join(errors))
    if empty_agents := [name for name, agent in summaries.items() if agent["tried"] and not agent["steps"]]:
        raise RunError(
            f"no readings for {', '.join(empty_agents)} in {format_duration(wait)}; raise --wait, or see above"
        )


def _format_summary(name: str, agent: dict[str, Any]) -> Iterator[str]:
    """Yield the output lines for the summary `agent` of the agent `name`."""
    yield f"{name}: {_format_extent(agent)}"
    if agent["steps"]:
        table = [["column", "values", "missing", "min", "mean", "max", "first"]]
        for column, statistics in agent["columns"].items():
            counts = [f"{statistics[key]:,}" for key in ("values", "missing")]
            values = [_format_number(statistics[key]) for key in ("min", "mean", "max")]
            table.append([column, *counts, *values, ", ".join(map(_format_number, statistics["first"]))])
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        for first, *middle, last in table:
            yield "  ".join(["", first.ljust(widths[0]), *map(str.rjust, middle, widths[1:], strict=False), last])
    for column, statistics in agent["columns"].items():
        if statistics["source"] != column:
            yield f"  {column} is read from {statistics['source']!r}"
    if agent["dropped"]:
        yield "  dropped: " + ", ".join(f"{reason} {count:,}" for reason, count in agent["dropped"].items())


def _format_extent(agent: dict[str, Any]) -> str:
    """Return the step count and time range in the summary `agent`, or the reason why it has none."""
    if not agent["tried"]:
        return "the settings are valid; the source was not read, because that would consume the agent's readings"
    if not agent["steps"]:
        return "no readings"
    if agent["start"] is None:
        return f"{agent['steps']:,} rows, each a step"
    first, last = agent["start"], agent["start"] + (agent["steps"] - 1) * agent["interval"]
    span = f"{first:g} to {last:g}"
    if first > _DATE_RANGE[0] and last < _DATE_RANGE[1]:
        span = " to ".join(f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S}" for timestamp in (first, last))
        span += " UTC"
    return f"{agent['steps']:,} steps of {format_duration(agent['interval'])}, {span}, {agent['gaps']:,} of them gaps"


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"
