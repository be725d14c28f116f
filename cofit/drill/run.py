"""Runs one drill: computes the pooled result, executes the fault script, and builds the verdict."""

import asyncio
import math
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cofit.common.config.network_file import NetworkFile
from cofit.common.config.output import OutputConfig
from cofit.common.errors import InputError, RunError
from cofit.drill.cluster import DrillCluster, TimelineEvent
from cofit.drill.faults import FaultInjector
from cofit.drill.script import MAX_DRILL_AGENTS, Fault
from cofit.drill.verdict import (
    RELATIVE_TOLERANCE,
    STANDARD_ERROR_TOLERANCE,
    AgentVerdict,
    compute_pooled_result,
    is_exact,
    verify_agents,
)

_SCHEMA_VERSION = 1
_TARGET_PERIOD = 0.1  # seconds per round
_RECOVERY_SECONDS = 1.5  # the replay time budgeted for one restart


@dataclass(frozen=True)
class DrillResult:
    """The outcome of a drill. The fields are the keys that `cofit drill --json` prints, except `seed`."""

    schema: int
    passed: bool
    measure: Literal["relative", "standard errors"]
    tolerance: float
    steps: int
    faults: list[dict[str, str | None]]
    late_faults: int
    """The number of faults that were injected after the last reading."""
    agents: dict[str, AgentVerdict]
    timeline: list[TimelineEvent]


class Drill:
    """Replays the sources of a network in real processes while injecting a script of faults."""

    def __init__(
        self,
        config: NetworkFile,
        script: Sequence[Fault],
        state_directory: Path,
        port: int,
        recovery_timeout: float,
        replay_duration: float | None,
    ) -> None:
        """Compute the pooled result, and pace the rounds so that the readings last `replay_duration` seconds.

        The default duration is estimated from `script`. `recovery_timeout` limits each recovery, in seconds.
        """
        if len(config.agents) > MAX_DRILL_AGENTS:
            raise InputError(
                f"a drill runs one process per agent, {MAX_DRILL_AGENTS} at most; this network has "
                f"{len(config.agents):,} agents, so drill a subset of them"
            )
        config = _remove_outputs(_override_network_keys(config, settle=True))
        self._script, self._recovery_timeout, self._is_exact = script, recovery_timeout, is_exact(config)
        removed_agents = [fault.agent or "" for fault in script if fault.kind == "gone"]
        self._pooled_result, self._step_count = compute_pooled_result(config, removed_agents)
        self._replay_duration = replay_duration or _RECOVERY_SECONDS + sum(
            (fault.duration if fault.next_fault_delay is None else fault.next_fault_delay) * config.network.deadline
            + _RECOVERY_SECONDS * fault.is_followed_by_recovery
            for fault in script
        )
        steps_per_round = math.ceil(self._step_count * _TARGET_PERIOD / self._replay_duration)
        period = min(self._replay_duration * steps_per_round / self._step_count, 4 * _TARGET_PERIOD)
        config = _override_network_keys(config, period=period, steps_per_round=steps_per_round)
        relayed_agents = {fault.agent or "" for fault in script if fault.kind in ("one-way", "partition")}
        self.cluster = DrillCluster(config, state_directory, port, relayed_agents)

    async def run(self) -> None:
        """Run the cluster and the script. Errors after start-up are recorded in the timeline instead of raised."""
        async with self.cluster.open_relays():
            tasks = [asyncio.create_task(self._execute_script()), asyncio.create_task(self.cluster.supervisor.run())]
            try:
                for completed_task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    completed_task.result()
            except (InputError, RunError) as error:
                if not self.cluster.timeline:
                    raise  # the network never started, so there is no verdict
                self.cluster.record_event("error", None, str(error))
            finally:
                self.cluster.is_stopping = True
                for task in tasks:
                    task.cancel()
                    await asyncio.wait([task])

    async def _execute_script(self) -> None:
        """Inject each fault in turn, then wait for the network to recover and settle."""
        cluster, injector = self.cluster, FaultInjector(self.cluster)
        fault_tasks: list[asyncio.Task[None]] = []

        async def wait_for_recovery() -> None:
            await asyncio.gather(*fault_tasks)
            await cluster.wait_until_healthy()

        try:
            await self._wait_with_timeout(wait_for_recovery(), "start")
            for fault in self._script:
                if fault.requires_healthy_network:
                    await self._wait_with_timeout(wait_for_recovery(), "recover")
                fault_tasks.append(asyncio.create_task(injector.inject_fault(fault)))
                if fault.is_followed_by_recovery:
                    await self._wait_with_timeout(wait_for_recovery(), "recover", fault.duration * cluster.deadline)
                else:
                    await asyncio.sleep((fault.next_fault_delay or 0) * cluster.deadline)
            await self._wait_with_timeout(wait_for_recovery(), "recover")
            await self._wait_with_timeout(cluster.wait_until_settled(), "settle", self._replay_duration)
            cluster.record_event("seen", None, "every source has ended, and the estimates have settled")
        finally:
            for task in fault_tasks:
                task.cancel()
            await asyncio.gather(*fault_tasks, return_exceptions=True)

    async def _wait_with_timeout(self, awaitable: Awaitable[None], action: str, extra_seconds: float = 0.0) -> None:
        """Await `awaitable`. After the recovery timeout plus `extra_seconds`, raise a RunError that names `action`."""
        try:
            await asyncio.wait_for(awaitable, self._recovery_timeout + extra_seconds)
        except TimeoutError:
            raise RunError(
                f"the network did not {action} within {self._recovery_timeout:g} s; on a slow machine, raise --timeout"
            ) from None

    def build_result(self) -> DrillResult:
        """Compare the last polled state with the pooled result. An error in the timeline also fails the drill."""
        state, timeline = self.cluster.last_state, self.cluster.timeline
        verdicts = verify_agents(state.agents if state else {}, self._pooled_result, self._is_exact)
        has_error = any(event.kind == "error" for event in timeline)
        return DrillResult(
            schema=_SCHEMA_VERSION,
            passed=all(verdict.passed for verdict in verdicts.values()) and not has_error,
            measure="relative" if self._is_exact else "standard errors",
            tolerance=RELATIVE_TOLERANCE if self._is_exact else STANDARD_ERROR_TOLERANCE,
            steps=self._step_count,
            faults=[{"scenario": fault.kind, "agent": fault.agent} for fault in self._script],
            late_faults=sum(event.kind == "fault" and event.step >= self._step_count for event in timeline),
            agents=verdicts,
            timeline=timeline,
        )


def _remove_outputs(config: NetworkFile) -> NetworkFile:
    """Return `config` without any [output] table, so that a drill sends no records to production destinations."""
    no_output = {"output": OutputConfig()}
    agents = {name: agent.model_copy(update=no_output) for name, agent in config.agents.items()}
    return config.model_copy(update=no_output | {"agents": agents})


def _override_network_keys(config: NetworkFile, **keys: Any) -> NetworkFile:
    return config.model_copy(update={"network": config.network.model_copy(update=keys)})
