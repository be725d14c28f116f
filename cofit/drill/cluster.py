"""The network under test in a drill: its processes, the relays between them, and the timeline of events."""

import asyncio
import json
import signal
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cofit.client import Client
from cofit.common.address import LOOPBACK, Address
from cofit.common.config.network_file import NetworkFile
from cofit.common.errors import RunError
from cofit.common.protocol.document import StateDocument
from cofit.common.service import run_in_daemon_thread
from cofit.drill.relay import Relay
from cofit.runners.supervisor import ChildProcess, Supervisor, reserve_port

_POLL_INTERVAL = 0.1  # seconds
_RECORDED_EVENTS = ("started", "down", "restarted", "returned", "refused", "evicted", "readmitted", "absent")
type EventKind = Literal["fault", "repair", "seen", "error"]


@dataclass(frozen=True)
class TimelineEvent:
    """One element of `timeline` in the drill's JSON output."""

    seconds: float
    step: int
    kind: EventKind
    """A "fault" or "repair" is an action of the drill, "seen" is a broker event, and an "error" fails the drill."""
    agent: str | None
    text: str


class DrillCluster:
    """Supervises a broker and one process per agent, and records their events in `timeline`."""

    def __init__(self, config: NetworkFile, state_directory: Path, port: int, relayed_agents: Collection[str]) -> None:
        """The connections of `relayed_agents` pass through relays, so that a fault can block them."""
        self.state_directory, self.deadline = state_directory, config.network.deadline
        self.supervisor = Supervisor(
            config,
            state_directory,
            port=port,
            processes=len(config.agents),
            broker_flags=["--stay"],
            log_flags=["--log-format=json", "--log-level=info"],
        )
        self.supervisor.relay, self.supervisor.get_agent_flags = self._handle_log_line, self._build_agent_flags
        self.supervisor.on_progress, self.supervisor.on_restart = self._handle_progress, self._handle_process_exit
        self.is_stopping = False
        self.expected_agents = set(config.agents)
        """The agents that have not been removed permanently."""
        self.timeline: list[TimelineEvent] = []
        self.on_event: Callable[[TimelineEvent], None] = lambda event: None
        self.on_log: Callable[[str], None] = lambda message: None
        self.peer_relays = {name: Relay() for name in relayed_agents}
        self.broker_relays = {name: Relay() for name in relayed_agents}
        self.last_state: StateDocument | None = None
        self._start_time, self._max_step = time.monotonic(), 0

    @asynccontextmanager
    async def open_relays(self) -> AsyncIterator[None]:
        """Run all relays, and reserve a port for each relayed agent, until the context exits."""
        async with AsyncExitStack() as stack:
            for relay in [*self.peer_relays.values(), *self.broker_relays.values()]:
                await relay.start()
                stack.push_async_callback(relay.close)
            for relay in self.peer_relays.values():
                relay.target = Address(LOOPBACK, stack.enter_context(reserve_port()))
            yield

    def record_event(self, kind: EventKind, agent: str | None, text: str) -> None:
        """Append an event with the elapsed time and the current step to `timeline`, and pass it to `on_event`."""
        event = TimelineEvent(round(time.monotonic() - self._start_time, 2), self._max_step, kind, agent, text)
        self.timeline.append(event)
        self.on_event(event)

    @property
    def client(self) -> Client:
        assert self.supervisor.url is not None
        return Client(self.supervisor.url, self.supervisor.token)

    async def wait_until_healthy(self) -> None:
        """Wait until every expected agent advances by a round while all of them stay reachable."""
        initial_rounds: dict[str, int] = {}

        def has_advanced(state: StateDocument) -> bool:
            for name in self.expected_agents:
                initial_rounds.setdefault(name, state.agents[name].round)
            return all(state.agents[name].round > initial_rounds[name] for name in self.expected_agents)

        while not ((state := await self._poll_state()) and has_advanced(state)):
            if not state:
                initial_rounds.clear()

    async def wait_until_settled(self) -> None:
        """Wait until the phase has been "settled" for two deadlines.

        That exceeds the broker's failure detection timeout, so the phase can't be based on stale statuses.
        """
        settled_since = time.monotonic()
        while time.monotonic() < settled_since + 2 * self.deadline:
            if not (state := await self._poll_state()) or state.phase != "settled":
                settled_since = time.monotonic()

    async def _poll_state(self) -> StateDocument | None:
        """Sleep, then update `last_state`. Return it if rounds have begun and exactly `expected_agents` are alive."""
        await asyncio.sleep(_POLL_INTERVAL)
        if self.supervisor.url is not None:
            with suppress(RunError):
                state = self.last_state = StateDocument.model_validate(await run_in_daemon_thread(self.client.state))
                if {name for name, agent in state.agents.items() if agent.status == "live"} == self.expected_agents:
                    return state if state.phase != "waiting" else None
        return None

    def _build_agent_flags(self, child: ChildProcess) -> list[str]:
        """Return flags that route `child` through its relays, or that give a duplicate agent its own state."""
        if child not in self.supervisor.children:
            return [f"--state={self.state_directory / 'duplicate'}"]
        if (name := child.names[0]) not in self.peer_relays:
            return []
        peer_relay, broker_relay = self.peer_relays[name], self.broker_relays[name]
        broker_relay.target = Address.from_string(self.supervisor.socket)
        return [f"--broker={broker_relay.address}", f"--bind={peer_relay.target}", f"--advertise={peer_relay.address}"]

    def _handle_progress(self, step: int, total_steps: int) -> None:
        self._max_step = max(self._max_step, step)

    def _handle_process_exit(self, child: ChildProcess, cause: str, exit_status: int) -> None:
        # The drill only sends SIGKILL. Any other exit is a crash, which the automatic restart would otherwise mask.
        if exit_status != -signal.SIGKILL:
            message = f"{child} exited unexpectedly with status {exit_status}: {cause}"
            self.record_event("error", child.names[0] or None, message)

    def _handle_log_line(self, line: str) -> None:
        """Pass a child's log line to `on_log`, and record it in `timeline` if it is a membership event."""
        try:
            record = json.loads(line)
            message = record["message"]
        except ValueError, TypeError, KeyError:
            self.on_log(line)
            return
        self.on_log(message)
        # The broker logs a refusal for every status that a duplicate agent sends before it exits.
        is_repeated = self.timeline and self.timeline[-1].text == message
        if record.get("event") in _RECORDED_EVENTS and not self.is_stopping and not is_repeated:
            self.record_event("seen", record["agent"], message)
