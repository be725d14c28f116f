"""Runs a broker and its agents in one process, on a virtual clock, with no sockets."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from cofit.agent.core.effects import Effect, ReadSource, RebuildMoments, SendStatus, SendToPeers, WriteJournal
from cofit.agent.core.events import AgentEvent, AgentTimerExpired, BatchReceived, PeerMessageReceived
from cofit.agent.core.state_machine import Agent, AgentIdentity
from cofit.agent.runtime.journal import MemoryJournal
from cofit.broker.core import effects as broker_effects
from cofit.broker.core.effects import AgentMessageReceived, Notice, SaveState, SendToAgent
from cofit.broker.core.state_machine import Broker
from cofit.common.protocol.messages import Welcome
from cofit.common.protocol.report import Report
from cofit.common.source import Source
lazy from cofit.agent.outputs import OutputPipeline

BROKER = ""


@dataclass(eq=False)
class AgentProcess:
    """One incarnation of an agent, with its source and journal."""

    agent: Agent
    source: Source
    journal: MemoryJournal
    is_running: bool = True
    timer_deadline: float = field(default=float("inf"))

    @property
    def name(self) -> str:
        return self.agent.identity.name


class InProcessNetwork:
    """A discrete-event driver with instant, ordered delivery. The simulator overrides methods to inject faults."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.now = 0.0
        self.processes: dict[str, AgentProcess] = {}
        """Keyed by incarnation."""
        self.outputs: dict[str, OutputPipeline] = {}
        """Keyed by agent name. Add an entry before its agent starts."""
        self.on_notice: Callable[[Notice], None] = lambda notice: None
        self.on_agent_event: Callable[[Agent], None] = lambda agent: None
        self._call_queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence = count()
        self._broker_timer_deadline = float("inf")

    def start(self, name: str, source: Source, journal: MemoryJournal | None = None) -> AgentProcess:
        """Create a new incarnation of agent `name`, with an empty journal by default, and schedule its first event."""
        incarnation = f"incarnation {len(self.processes)}"
        journal = journal or MemoryJournal(incarnation)
        agent = self.make_agent(
            AgentIdentity(name, incarnation, incarnation), self.broker.create_welcome(name), source, journal
        )
        process = self.processes[incarnation] = AgentProcess(agent, source, journal)
        self.schedule_call(0.0, self.deliver_to_agent, process, AgentTimerExpired())
        return process

    def make_agent(self, identity: AgentIdentity, welcome: Welcome, source: Source, journal: MemoryJournal) -> Agent:
        subscription = self.outputs[identity.name].subscription if identity.name in self.outputs else None
        return Agent(identity, welcome, source.metadata, journal.load(), reporting=False, subscription=subscription)

    def create_report(self, process: AgentProcess) -> Report | None:
        """Return the report of `process`, with the monitoring summary of its outputs if it has any."""
        report, outputs = process.agent.create_report(), self.outputs.get(process.name)
        return outputs.attach_summary(report) if report and outputs else report

    def schedule_call(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._call_queue, (self.now + delay, next(self._sequence), action, arguments))

    def run(self, until: Callable[[], bool]) -> None:
        """Execute scheduled calls in time order until `until` returns True."""
        while not until():
            self.now, _, action, arguments = heapq.heappop(self._call_queue)
            action(*arguments)

    def get_time(self, name: str) -> float:
        return self.now

    def transmit_message(self, sender: str, receiver: str, action: Callable[..., None], *arguments: Any) -> None:
        self.schedule_call(0.0, action, *arguments)

    def deliver_to_agent(self, process: AgentProcess, event: AgentEvent) -> None:
        """Pass `event` to the agent of `process`, perform_effects its effects, and reschedule its timer."""
        self.perform_effects(process, process.agent.handle_event(event, self.get_time(process.name)))
        if (timer_deadline := self.now + process.agent.next_timeout) < process.timer_deadline:
            process.timer_deadline = timer_deadline
            heapq.heappush(
                self._call_queue,
                (timer_deadline, next(self._sequence), self._handle_agent_timer, (process, timer_deadline)),
            )

    def _handle_agent_timer(self, process: AgentProcess, timer_deadline: float) -> None:
        if timer_deadline == process.timer_deadline:
            process.timer_deadline = float("inf")
            self.deliver_to_agent(process, AgentTimerExpired())

    def perform_effects(self, process: AgentProcess, effects: list[Effect]) -> None:
        """Pass `effects` to the outputs of `process`, and then perform_effects them in order."""
        rounds, name = process.agent.rounds, process.name
        if outputs := self.outputs.get(name):
            outputs.handle_effects(effects)
        for effect in effects:
            if isinstance(effect, SendToPeers):
                assert rounds is not None
                for target in effect.targets:
                    receiver = self.processes[rounds.plan.peers[target].incarnation]
                    self.transmit_message(
                        name, target, self.deliver_to_agent, receiver, PeerMessageReceived(name, effect.message)
                    )
            elif isinstance(effect, WriteJournal):
                process.journal.write(effect)
            elif isinstance(effect, SendStatus):
                status = effect.status
                if outputs and status.report:
                    status = status.model_copy(update={"report": outputs.attach_summary(status.report)})
                self.transmit_message(name, BROKER, self.deliver_to_broker, AgentMessageReceived(status))
            elif isinstance(effect, ReadSource):
                self.read_source(process)
            elif isinstance(effect, RebuildMoments):
                history = process.journal.iterate_readings(stop=effect.stop_step)
                self.schedule_call(
                    0.0, self.deliver_to_agent, process, process.agent.rebuild_moments(effect.order, history)
                )
        self.on_agent_event(process.agent)

    def read_source(self, process: AgentProcess) -> None:
        self.schedule_call(
            0.0, self.deliver_to_agent, process, BatchReceived(process.source.read(), process.source.metadata)
        )

    def deliver_to_broker(self, event: broker_effects.Event) -> None:
        """Pass `event` to the broker, perform_effects its effects, and reschedule its timer."""
        for effect in self.broker.handle_event(event, self.get_time(BROKER)):
            if isinstance(effect, SendToAgent):
                process = self.processes[effect.incarnation]
                self.transmit_message(BROKER, process.name, self.deliver_to_agent, process, effect.message)
            elif isinstance(effect, Notice):
                self.on_notice(effect)
            else:
                self.save_broker_state(effect)
        if (timer_deadline := self.now + self.broker.next_timeout) < self._broker_timer_deadline:
            self._broker_timer_deadline = timer_deadline
            heapq.heappush(
                self._call_queue, (timer_deadline, next(self._sequence), self._handle_broker_timer, (timer_deadline,))
            )

    def _handle_broker_timer(self, timer_deadline: float) -> None:
        if timer_deadline == self._broker_timer_deadline:
            self._broker_timer_deadline = float("inf")
            self.deliver_to_broker(None)

    def save_broker_state(self, effect: SaveState) -> None:
        """Discard `effect`: an in-process run persists nothing."""
