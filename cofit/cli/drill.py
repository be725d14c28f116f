"""`cofit drill`."""

import json
import logging
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.network import read_network
from cofit.cli.options import get_given_keys, json_option
from cofit.common.config.network_file import NetworkFile
from cofit.common.errors import InputError, RunError
from cofit.drill.script import MAX_DRILL_AGENTS, SCENARIOS, build_named_script, build_random_script
from cofit.results.table import format_cell_number, format_table
lazy from cofit.common.service import run_service
lazy from cofit.drill.cluster import TimelineEvent
lazy from cofit.drill.run import Drill, DrillResult
lazy from cofit.inputs.demo import build_demo_config

log = logging.getLogger(__name__)
_DEFAULT_AGENT_COUNT, _DEFAULT_FAULT_COUNT, _DEMO_STEP_COUNT = 4, 12, 12_000
_SCENARIO_HELP = "\n".join(f"{name:<14} {description}" for name, description in SCENARIOS.items())


@click.command(epilog=f"\b\nScenarios:\n{_SCENARIO_HELP}")
@click.argument("arguments", metavar="[network.toml] [SCENARIO]...", nargs=-1)
@click.option(
    "--seed", type=click.IntRange(0), help="Generate random overlapping faults; with scenarios, select their targets."
)
@click.option(
    "--faults",
    "fault_count",
    type=click.IntRange(1, 10_000),
    help=f"The number of random faults. Default: {_DEFAULT_FAULT_COUNT}.",
)
@click.option(
    "--agents",
    "agent_count",
    type=click.IntRange(1, MAX_DRILL_AGENTS),
    help=f"The size of the built-in network. Default: {_DEFAULT_AGENT_COUNT}.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=120,
    metavar="SECONDS",
    help="Fail if one recovery takes longer. Default: 120.",
)
@click.option(
    "--replay",
    "replay_duration",
    type=click.IntRange(1),
    metavar="SECONDS",
    help="The time over which the readings are replayed. Default: the estimated duration of the faults.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The dashboard's port. Default: a free one.")
@click.option("--deadline", metavar="DURATION", help="network.deadline. Fault durations are multiples of it.")
@click.option("--list", "list_scenarios", is_flag=True, help="List the scenarios.")
@json_option
@add_log_options(has_timestamps=True)
def command(
    arguments: tuple[str, ...],
    seed: int | None,
    fault_count: int | None,
    agent_count: int | None,
    timeout: float,
    replay_duration: int | None,
    port: int,
    deadline: str | None,
    list_scenarios: bool,
    as_json: bool,
) -> None:
    """Inject faults into a network of real processes, and verify that every agent still reaches the pooled fit.

    It replays the files of network.toml, or else a built-in network, in a temporary state directory. Without
    scenarios or a seed it runs every scenario except `gone`. The exit status is 1 if the drill fails.
    """
    if list_scenarios:
        click.echo(json.dumps(SCENARIOS, indent=1) if as_json else _SCENARIO_HELP)
        return
    files = [text for text in arguments if text not in SCENARIOS and (Path(text).suffix or Path(text).exists())]
    scenarios = [text for text in arguments if text not in files]
    if scenarios and fault_count:
        raise InputError("--faults generates random faults; give either that or scenarios")
    config = _load_config(files, agent_count, get_given_keys({"deadline": deadline}))
    if scenarios or (seed is None and fault_count is None):
        script = build_named_script(scenarios, list(config.agents), seed or 0)
    else:
        script = build_random_script(fault_count or _DEFAULT_FAULT_COUNT, list(config.agents), seed or 0)

    def print_event(event: TimelineEvent) -> None:
        # The widths are fixed because each line is printed when its event occurs.
        if event is drill.cluster.timeline[0]:
            click.echo(f"{'seconds':>7}  {'step':>9}", err=as_json)
        click.echo(f"{event.seconds:7.1f}  {event.step:9,}  {event.kind:<6}  {event.text}", err=as_json)

    with tempfile.TemporaryDirectory(prefix="cofit-drill-", ignore_cleanup_errors=True) as state_directory:
        drill = Drill(config, script, Path(state_directory), port, timeout, replay_duration)
        drill.cluster.on_event, drill.cluster.on_log = print_event, lambda message: log.debug("%s", message)
        drill.cluster.supervisor.on_ready = lambda url: log.info("dashboard at %s", url)
        if not run_service(drill.run):
            raise RunError("the drill was stopped before its verdict")
    result = drill.build_result()
    if result.late_faults:
        log.warning(
            "%d of the faults came after the last reading, which tests less; raise --replay", result.late_faults
        )
    click.echo(
        json.dumps(asdict(result) | {"seed": seed or 0}, indent=1) if as_json else f"\n{_format_verdict(result)}"
    )
    sys.exit(0 if result.passed else 1)


def _load_config(files: list[str], agent_count: int | None, options: dict[str, Any]) -> NetworkFile:
    """Return the network in `files`, which has at most one path, or else the built-in network."""
    if not files:
        return build_demo_config(agent_count or _DEFAULT_AGENT_COUNT, _DEMO_STEP_COUNT, {"deadline": 1} | options)
    if len(files) > 1 or agent_count:
        raise InputError(f"{files[0]}: a network file lists its own agents; give one such file, and no --agents")
    config = read_network(files[0], options)
    if not config.agents:
        raise InputError(f'{files[0]}: the network has no agents; add one: [agents.NAME] with source = "file.csv"')
    return config


def _format_verdict(result: DrillResult) -> str:
    """Return a table of the agents' verdicts, followed by a summary or the first error."""
    rows = [
        [
            name,
            "-" if verdict.rows_used is None else f"{verdict.rows_used:,}",
            f"{verdict.pooled_rows_used:,}",
            format_cell_number(verdict.distance, 2),
            "ok" if verdict.passed else "WRONG",
        ]
        for name, verdict in result.agents.items()
    ]
    table = format_table([["agent", "rows", "rows in fit", f"distance ({result.measure})", "verdict"], *rows])
    fault_count = len(result.faults)
    if result.passed:
        return (
            f"{table}\n\nPassed: after {fault_count} fault{'s' * (fault_count > 1)}, every agent holds the pooled "
            f"answer (within {result.tolerance:g}), and no row is lost or counted twice."
        )
    errors = (event.text for event in result.timeline if event.kind == "error")
    cause = next(errors, "not every agent holds the pooled answer")
    return f"{table}\n\nFailed: {cause}. --log-level debug shows what the processes logged."
