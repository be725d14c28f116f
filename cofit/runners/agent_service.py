"""Runs one or more agents in this process, for `cofit agent`."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cofit.agent.runtime.driver import AgentRuntime, AgentSettings
from cofit.agent.runtime.heartbeat import HeartbeatScheduler
from cofit.common.address import BROKER_PORT, Address
from cofit.common.config.load import validate_config
from cofit.common.config.network_file import NetworkFile
from cofit.common.config.output import OutputConfig
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError, RunError
from cofit.common.network.keys import Keys
from cofit.common.network.resolver import resolve_address
from cofit.common.network.sockets import SocketContext
from cofit.common.service import run_in_daemon_thread, run_service
from cofit.runners.artifacts import check_artifact_paths, check_delivered, write_artifacts
from cofit.runners.state_directory import open_state_directory
lazy from cofit.client import Client
lazy from cofit.common.protocol.document import AgentResult, ResultDocument
lazy from cofit.results.result import Result


def build_agent_settings(
    name: str,
    network: NetworkFile | None,
    *,
    source_overrides: Mapping[str, Any],
    output_overrides: Mapping[str, Any],
    state_directory: Path | None,
    key_directory: Path | None,
    bind: str | None,
    advertise: str | None,
) -> AgentSettings:
    """Return the settings of agent `name`: its [source] and [output] keys in `network`, with the overrides applied."""
    source_keys = network.get_source_config(name).model_dump(exclude_unset=True) if network else {}
    output_keys = network.get_output_config(name).model_dump(exclude_unset=True) if network else {}
    source_keys |= source_overrides
    output_keys |= output_overrides
    if not source_keys.get("url"):
        raise InputError(f"agent {name!r} has no source; give --source, or a --config that lists it with one")
    # The default state directory is derived from the relative URL, so that the working directory can be moved.
    relative_url = source_keys["url"].replace(str(Path.cwd()), "", 1)
    return AgentSettings(
        name,
        validate_config(SourceConfig, source_keys),
        validate_config(OutputConfig, output_keys),
        partial(open_state_directory, state_directory, relative_url),
        Keys.load(key_directory) if key_directory else None,
        Address.from_string(bind) if bind else None,
        Address.from_string(advertise) if advertise else None,
    )


def run_agents(agent_settings: Sequence[AgentSettings], broker_url: str, artifacts: OutputConfig) -> None:
    """Run the agents until the network finishes or a signal stops them, then write `artifacts.save` and `.report`.

    Raises RunError if the network finished with undelivered records.
    """
    check_artifact_paths(artifacts, [settings.source for settings in agent_settings])
    runtimes: list[AgentRuntime] = []

    async def main() -> None:
        context, scheduler = SocketContext(), HeartbeatScheduler()
        resolve_broker = partial(_resolve_broker_address, broker_url)
        runtimes.extend(AgentRuntime(context, scheduler, settings, resolve_broker) for settings in agent_settings)
        tasks = [asyncio.create_task(runtime.run()) for runtime in runtimes]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            context.close()

    finished = run_service(main)
    if artifacts.save or artifacts.report:
        write_artifacts(artifacts, _build_local_result(runtimes), finished)
    if finished:
        check_delivered(sum(runtime.create_monitoring_summary().undelivered for runtime in runtimes))


def _build_local_result(runtimes: Sequence[AgentRuntime]) -> Result | None:
    """Return the network's coefficients with only the sites of `runtimes`, or None if none of them has a report."""
    agents, sources, plot_data = {}, {}, {}
    network_fields: dict[str, Any] = {}
    for runtime in runtimes:
        if (agent := runtime.agent) and (rounds := agent.rounds) and (report := runtime.create_report()):
            name = agent.identity.name
            agents[name] = AgentResult.from_report(report)
            sources[name], plot_data[name] = runtime.source, runtime.get_plot_history()
            network_fields = {
                "model": agent.welcome.model,
                "rounds": rounds.round,
                "interval": rounds.plan.interval,
                "evicted": sorted(rounds.plan.evictions.names),
            }
    return Result(ResultDocument(**network_fields, agents=agents).to_dict(), sources, plot_data) if agents else None


async def _resolve_broker_address(url: str) -> Address:
    """Return the broker's ZeroMQ address. If `url` is the dashboard's, request the port over HTTP."""
    if not url.startswith(("http://", "https://")):
        return await resolve_address(Address.from_string(url, BROKER_PORT))
    client = Client(url, direct=True)  # ZeroMQ can't use an HTTP proxy, so the broker must be directly reachable
    try:
        port = await run_in_daemon_thread(client.fetch_socket_port)
    except (InputError, RunError) as error:
        # OSError makes the agent retry: a restarted broker can have a new token, which must not be fatal.
        raise OSError(str(error)) from None
    return await resolve_address(Address(client.host, port))
