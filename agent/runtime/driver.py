"""The asyncio driver that connects an agent's state machine to its sockets, journal, source and outputs."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cofit.agent.core.effects import Effect, ReadSource, RebuildMoments, SendStatus, SendToPeers, WriteJournal
from cofit.agent.core.events import AgentEvent, AgentTimerExpired, BatchReceived, PeerMessageReceived
from cofit.agent.core.state_machine import Agent, AgentIdentity
from cofit.agent.outputs import OutputPipeline
from cofit.agent.runtime.broker_connection import BrokerConnection, BrokerLocator
from cofit.agent.runtime.heartbeat import HeartbeatScheduler
from cofit.agent.runtime.journal import DiskJournal
from cofit.agent.runtime.peer_connections import PeerConnections
from cofit.agent.sources import open_source
from cofit.common.address import LOOPBACK, Address
from cofit.common.config.load import validate_config
from cofit.common.config.model import ModelConfig
from cofit.common.config.output import OutputConfig
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError
from cofit.common.network.keys import Keys
from cofit.common.network.sockets import SocketContext
from cofit.common.protocol.messages import (
    LOCAL_KEYS,
    HeartbeatResponse,
    Hello,
    Message,
    PeerHeartbeat,
    Plan,
    Refusal,
    Welcome,
)
from cofit.common.protocol.monitoring import Monitoring
from cofit.common.protocol.report import Report
from cofit.common.service import run_in_daemon_thread
from cofit.common.storage.paths import get_agent_directory

log = logging.getLogger(__name__)
_MIN_OFFLOAD_WIDTH = 400  # with this many columns, a solve is slow enough to need a worker thread
_MAX_QUEUED_EVENTS = 1024
_OVERDUE_HEARTBEATS = 2.5  # in heartbeat intervals; a large network uses twice the interval


@dataclass(frozen=True)
class AgentSettings:
    """The local configuration of one agent. The broker supplies the model."""

    name: str
    source: SourceConfig
    output: OutputConfig
    open_state_directory: Callable[[ModelConfig, list[SourceConfig]], AbstractContextManager[Path]]
    """Opens the state directory for a model and its sources."""
    keys: Keys | None = None
    bind: Address | None = None
    advertise: Address | None = None


class AgentRuntime:
    """Passes events to one Agent, one at a time, and performs the effects that it returns."""

    def __init__(
        self,
        context: SocketContext,
        heartbeats: HeartbeatScheduler,
        settings: AgentSettings,
        locate_broker: BrokerLocator,
    ) -> None:
        self._context, self._loop, self._settings = context, context.loop, settings
        self._heartbeats = heartbeats
        self._incarnation = secrets.token_hex(8)
        self._broker = BrokerConnection(
            context, settings.name, locate_broker, settings.keys, self._handle_broker_message
        )
        self._welcome: asyncio.Future[Welcome] = self._loop.create_future()
        self._completion: asyncio.Future[None] = self._loop.create_future()
        self._executor = ThreadPoolExecutor(3, f"cofit-{settings.name}")
        self._events = deque[AgentEvent]()
        self._is_busy = False
        self._timer: asyncio.Handle | None = None
        self._timer_deadline = float("inf")
        self._last_heartbeats: dict[type, Effect] = {}
        self._heartbeat_deadline = float("inf")
        self.agent: Agent | None = None

    async def run(self) -> None:
        """Run the agent until the network has finished or the task is cancelled."""
        with ExitStack() as resources:
            resources.callback(self._broker.close)
            tasks = [
                asyncio.create_task(self._broker.maintain_connection()),
                asyncio.create_task(self._run_session(resources)),
            ]
            try:
                for completed in (await asyncio.wait([*tasks, self._completion], return_when=asyncio.FIRST_COMPLETED))[
                    0
                ]:
                    completed.result()
            finally:
                self._completion.cancel()
                for task in tasks:
                    task.cancel()

    def get_plot_history(self) -> dict[str, Any]:
        return self._outputs.get_plot_history()

    def create_report(self) -> Report | None:
        """Return the agent's report with its monitoring summary, or None before the first plan."""
        report = self.agent.create_report() if self.agent else None
        return self._outputs.attach_summary(report) if report else None

    def create_monitoring_summary(self) -> Monitoring:
        return self._outputs.create_summary() if self.agent else Monitoring()

    async def _run_session(self, resources: ExitStack) -> None:
        """Complete the handshake and start the agent, then maintain its liveness file, heartbeats and connections."""
        await self._broker.connected.wait()
        while not self._welcome.done():
            self._broker.send_message(Hello(name=self._settings.name, incarnation=self._incarnation))
            await asyncio.wait([self._welcome], timeout=0.25)
        welcome = self._welcome.result()
        self._broker.response_timeout = 1.5 * welcome.deadline
        agent = await self._start_agent(welcome, resources)
        self._heartbeats.callbacks.append(self._send_heartbeat_if_overdue)
        resources.callback(self._heartbeats.callbacks.remove, self._send_heartbeat_if_overdue)
        while True:
            with suppress(OSError):  # the journal reports a full disk
                (self._directory / "alive").touch()
            for _ in range(6):
                await asyncio.sleep(welcome.heartbeat)
                if self._is_busy:
                    self._perform_io(list(self._last_heartbeats.values()))
            self._peers.reconnect_silent_peers()
            agent.identity = replace(agent.identity, address=self._get_advertised_address() or agent.identity.address)

    def _send_heartbeat_if_overdue(self, now: float) -> None:
        if now > self._heartbeat_deadline:
            self._perform_io(list(self._last_heartbeats.values()))

    async def _start_agent(self, welcome: Welcome, resources: ExitStack) -> Agent:
        """Open the sockets, journal, source and outputs, register them in `resources`, and return the new agent."""
        settings, name = self._settings, self._settings.name
        defaults = {key: value for key, value in welcome.source.items() if key not in LOCAL_KEYS}
        source = validate_config(
            SourceConfig, defaults | settings.source.model_dump(exclude_unset=True), f"agent {name}"
        )
        self.source = source
        assert self._broker.address is not None
        is_local_broker = self._broker.address.is_loopback
        bind = settings.bind or Address(
            LOOPBACK if is_local_broker else "::" if ":" in self._broker.address.host else "0.0.0.0", 0
        )
        self._peers = PeerConnections(self._context, name, self._incarnation, bind, settings.keys, self._submit_event)
        resources.callback(self._peers.close)
        directory = self._directory = get_agent_directory(
            resources.enter_context(settings.open_state_directory(welcome.model, [source])), name
        )
        self._journal = DiskJournal(directory, name, welcome.model)
        resources.callback(self._journal.close)
        stored = self._journal.load()
        position = stored.records.get("intake", {}).get("position")
        self._source = await run_in_daemon_thread(lambda: open_source(source, welcome.model.columns, name, position))
        self._outputs = OutputPipeline(settings.output, name, directory, stored.journal_id)
        resources.callback(self._outputs.close)
        resources.callback(self._executor.shutdown, cancel_futures=True)
        resources.callback(self._source.close)
        identity = AgentIdentity(name, self._incarnation, self._get_advertised_address() or "")
        self.agent = Agent(identity, welcome, self._source.metadata, stored, subscription=self._outputs.subscription)
        self.agent.dropped_messages = self._peers.dropped_counts
        log.debug("%s: publishing at %s", name, identity.address)
        self._submit_event(AgentTimerExpired())
        return self.agent

    def _get_advertised_address(self) -> str | None:
        """Return the address to which peers connect, or None while there is no route to the broker."""
        bound, advertised = self._peers.publisher.address, self._settings.advertise
        if advertised is not None:
            return str(advertised._replace(port=advertised.port or bound.port))
        try:
            assert self._broker.address is not None
            return str(bound._replace(host=self._broker.address.find_local_host()) if bound.is_wildcard else bound)
        except OSError:
            return None

    def _handle_broker_message(self, message: Message) -> None:
        if isinstance(message, Refusal) and not self._completion.done():
            self._completion.set_exception(
                InputError(f"the broker refused agent {self._settings.name!r}: {message.reason}")
            )
        elif isinstance(message, Welcome) and not self._welcome.done():
            self._welcome.set_result(message)
        elif isinstance(message, Plan | HeartbeatResponse) and self.agent:
            if isinstance(message, Plan):
                self._peers.apply_plan(message)
            self._submit_event(message)

    def _submit_event(self, event: AgentEvent) -> None:
        """Process `event` now, or queue it while a worker thread runs the agent. A full queue drops peer messages."""
        if self._completion.done():
            return
        if self._is_busy:
            if len(self._events) < _MAX_QUEUED_EVENTS or not isinstance(event, PeerMessageReceived):
                self._events.append(event)
            return
        assert self.agent is not None
        rounds = self.agent.rounds
        if rounds is None or rounds.learner.site.moments.width >= _MIN_OFFLOAD_WIDTH:
            self._is_busy = True
            self._run_in_executor(lambda: self._process_event(event), self._resume_event_queue)
        else:
            self._dispatch_effects(self._process_event(event))

    def _process_event(self, event: AgentEvent) -> list[Effect]:
        """Run the state machine and the outputs on `event`, persist the writes, and return the effects to dispatch."""
        assert self.agent is not None
        effects = self.agent.handle_event(event, time.monotonic())
        self._outputs.handle_effects(effects)
        for index, effect in enumerate(effects):
            if type(effect) is WriteJournal:
                self._journal.write(effect)
            elif type(effect) is SendStatus and effect.status.report:
                report = self._outputs.attach_summary(effect.status.report)
                effects[index] = SendStatus(effect.status.model_copy(update={"report": report}))
        return effects

    def _resume_event_queue(self, effects: list[Effect]) -> None:
        self._is_busy = False
        self._dispatch_effects(effects)
        while self._events and not self._is_busy:
            self._submit_event(self._events.popleft())

    def _dispatch_effects(self, effects: list[Effect]) -> None:
        """Perform the non-journal `effects`, then finish the run or reschedule the timer."""
        agent = self.agent
        assert agent is not None
        self._perform_io(effects)
        self._heartbeats.send_overdue_heartbeats()
        if agent.is_finished:
            self._completion.set_result(None)
        elif (deadline := self._loop.time() + (timeout := agent.next_timeout)) < self._timer_deadline:
            if self._timer:
                self._timer.cancel()
            self._timer_deadline = deadline
            self._timer = (
                self._loop.call_at(deadline, self._handle_timer)
                if timeout
                else self._loop.call_soon(self._handle_timer)
            )

    def _perform_io(self, effects: list[Effect]) -> None:
        for effect in effects:
            if type(effect) is SendToPeers:
                self._peers.send_message(effect)
                if type(effect.message) is PeerHeartbeat:
                    self._last_heartbeats[SendToPeers] = effect
            elif type(effect) is SendStatus:
                # The run ends when all statuses are final, so withhold `final` until the records are delivered.
                is_delivered = self._outputs.is_delivered()
                status = effect.status if is_delivered else effect.status.model_copy(update={"final": None})
                self._broker.send_message(status)
                self._heartbeat_deadline = time.monotonic() + _OVERDUE_HEARTBEATS * self._welcome.result().heartbeat
                self._last_heartbeats[SendStatus] = SendStatus(status.model_copy(update={"report": None}))
            elif type(effect) is ReadSource:
                self._run_in_executor(
                    lambda: BatchReceived(self._source.read(), self._source.metadata), self._submit_event
                )
            elif type(effect) is RebuildMoments:
                self._start_rebuild(effect)

    def _start_rebuild(self, effect: RebuildMoments) -> None:
        assert self.agent is not None
        history = self._journal.iterate_readings(stop=effect.stop_step)  # a generator: the worker thread reads it
        self._run_in_executor(partial(self.agent.rebuild_moments, effect.order, history), self._submit_event)

    def _run_in_executor[T](self, function: Callable[[], T], on_result: Callable[[T], None]) -> None:
        """Run `function` in a worker thread and pass its result to `on_result`. An exception ends the run."""

        def handle_completion(future: asyncio.Future[T]) -> None:
            if not future.cancelled() and (error := future.exception()) and not self._completion.done():
                self._completion.set_exception(error)
            elif not self._completion.done():
                on_result(future.result())

        self._loop.run_in_executor(self._executor, function).add_done_callback(handle_completion)

    def _handle_timer(self) -> None:
        self._timer, self._timer_deadline = None, float("inf")
        self._submit_event(AgentTimerExpired())
