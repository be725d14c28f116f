"""Injects and repairs each kind of fault."""

import asyncio
import shutil
import signal
from collections import defaultdict
from contextlib import AsyncExitStack

from cofit.common.service import run_in_daemon_thread
from cofit.common.storage.paths import get_agent_directory
from cofit.drill.cluster import DrillCluster, EventKind
from cofit.drill.script import Fault
from cofit.runners.supervisor import BROKER, ChildProcess


class FaultInjector:
    """Applies faults to the processes and relays of a cluster, and records them in its timeline."""

    def __init__(self, cluster: DrillCluster) -> None:
        self._cluster, self._supervisor = cluster, cluster.supervisor
        self._process_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def inject_fault(self, fault: Fault) -> None:
        """Apply `fault`, and return when it is repaired. Faults that target the same process are serialized."""
        name, duration = fault.agent or BROKER, fault.duration * self._cluster.deadline
        targets = sorted([BROKER, *self._cluster.expected_agents]) if fault.kind == "blackout" else [name]
        async with AsyncExitStack() as stack:
            for target in targets:
                await stack.enter_async_context(self._process_locks[target])
            match fault.kind:
                case "kill-agent" | "kill-broker" | "blackout" | "lost-disk":
                    await self._kill_processes(targets, duration, delete_state=fault.kind == "lost-disk")
                case "freeze" | "freeze-broker":
                    await self._suspend_process(name, duration)
                case "one-way" | "partition":
                    await self._block_links(name, duration, include_broker=fault.kind == "partition")
                case "twin":
                    await self._start_duplicate(name)
                case "evict":
                    await self._evict_temporarily(name, duration)
                case "gone":
                    await self._remove_permanently(name, duration)

    def _record_event(self, kind: EventKind, name: str, template: str) -> None:
        """Record an event whose text is `template` with "{}" replaced by the name of the process."""
        self._cluster.record_event(kind, name or None, template.replace("{}", name or "the broker"))

    async def _kill_processes(self, names: list[str], duration: float, delete_state: bool) -> None:
        name, label = names[0], "{}" if len(names) == 1 else "the broker and every agent"
        self._record_event("fault", name, f"kill -9 {label}" + ", and delete its state" * delete_state)
        for target in names:
            self._supervisor.control_child("kill", target)
        await asyncio.sleep(duration)
        if delete_state and (directory := get_agent_directory(self._cluster.state_directory, name)).exists():
            shutil.rmtree(directory)
        self._record_event("repair", name, f"start {label}")
        for target in names:
            self._supervisor.control_child("restart", target)

    async def _suspend_process(self, name: str, duration: float) -> None:
        child = self._supervisor.get_child(name)
        while not child.is_running:
            await asyncio.sleep(0.01)
        self._record_event("fault", name, "freeze {}")
        child.send_signal(signal.SIGSTOP)
        await asyncio.sleep(duration)
        self._record_event("repair", name, "thaw {}")
        child.send_signal(signal.SIGCONT)

    async def _block_links(self, name: str, duration: float, include_broker: bool) -> None:
        relays = [self._cluster.peer_relays[name], *[self._cluster.broker_relays[name]] * include_broker]
        description = "block the links from {} to the agents" + ", and to the broker" * include_broker
        self._record_event("fault", name, description)
        for relay in relays:
            relay.forwarding.clear()
        await asyncio.sleep(duration)
        self._record_event("repair", name, "restore the links of {}")
        for relay in relays:
            relay.forwarding.set()

    async def _start_duplicate(self, name: str) -> None:
        """Start a second agent called `name`, and record an error unless the broker refuses it."""
        self._record_event("fault", name, "start a second {}")
        duplicate = ChildProcess([name])
        duplicate.should_run.set()
        task = asyncio.create_task(self._supervisor.run_once(duplicate))
        try:
            exit_status, error = await asyncio.shield(task)
        finally:
            duplicate.should_run.clear()
            duplicate.send_signal(signal.SIGKILL)
            await task
        if exit_status == 2 and "already has this name" in (error or ""):
            self._record_event("repair", name, "the second {} has exited")
        else:
            template = f"the second {{}} was not refused, and exited with status {exit_status}: {error}"
            self._record_event("error", name, template)

    async def _evict_temporarily(self, name: str, duration: float) -> None:
        self._record_event("fault", name, "cofit evict {}")
        await run_in_daemon_thread(lambda: self._cluster.client.evict(name))
        await asyncio.sleep(duration)
        self._record_event("repair", name, "cofit evict {} --undo")
        await run_in_daemon_thread(lambda: self._cluster.client.evict(name, undo=True))

    async def _remove_permanently(self, name: str, eviction_delay: float) -> None:
        self._record_event("fault", name, "kill -9 {} permanently")
        self._supervisor.control_child("kill", name)
        self._cluster.expected_agents.remove(name)
        await asyncio.sleep(eviction_delay)
        self._record_event("repair", name, "cofit evict {}")
        await run_in_daemon_thread(lambda: self._cluster.client.evict(name))
