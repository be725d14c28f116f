"""An in-process network with injectable message, process and clock faults."""

import random
from collections import defaultdict
from dataclasses import replace

from cofit.agent.core.effects import RebuildMoments
from cofit.agent.core.events import BatchReceived
from cofit.agent.core.state_machine import Agent
from cofit.agent.runtime.journal import MemoryJournal
from cofit.broker.core.effects import Evict
from cofit.broker.core.state_machine import Broker
from cofit.common.errors import InputError
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.runners.in_process import BROKER, InProcessNetwork

from support.array_source import ArraySource
from support.simulator.tracing import TracingAccumulator


class FaultyNetwork(InProcessNetwork):
    def __init__(self, scenario, seed, *, traced=True):
        self.world, self.config, self.random = scenario, scenario.config, random.Random(seed)
        super().__init__(Broker(self.config, stay=True))
        self.loss = self.duplication = self.delay = 0.0
        self.blocked_links = set()
        """The (sender, receiver) pairs whose messages are dropped."""
        self.current = {}
        self.history = []
        self.on_notice = lambda notice: self.log_event(notice.text)
        self._is_traced = traced
        self._broker_state = None
        self._broker_is_up = True
        self._resume_times = {}
        self._effects_until_crash = {}
        self._clock_offsets = defaultdict(float)

    def log_event(self, text):
        self.history.append(f"{self.now:7.3f}  {text}")

    def run_for(self, seconds, until=lambda: False):
        end_time = self.now + seconds
        self.schedule_call(seconds, lambda: None)
        self.run(lambda: self.now >= end_time or until())

    # Faults

    def launch_agent(self, name, keep_disk=True, is_duplicate=False):
        """Start agent `name`. A duplicate has its own journal, and the previous process is not stopped."""
        previous = self.current.get(name)
        if previous and not is_duplicate:
            previous.is_running = False
        journal = (
            previous.journal
            if previous and keep_disk and not is_duplicate
            else MemoryJournal(f"disk {len(self.processes)}")
        )
        position = journal.load().records.get("intake", {}).get("position")
        batch_steps = self.random.choice([1, 3, 8] if self.world.live else [7, 40, 4096])
        source = ArraySource(self.world.get_readings(self.world.names.index(name)), position, batch_steps)
        if self.world.live:
            source.metadata = SourceMetadata(live=True, start=0.0, interval=1.0)
        self.log_event(
            f"start {name}" + (" as a duplicate" if is_duplicate else "" if keep_disk else " without its disk")
        )
        process = self.start(name, source, journal)
        if not is_duplicate:
            self.current[name] = process

    def crash_agent(self, name):
        """Stop agent `name` after a random number of further effects."""
        if name in self.current:
            self.log_event(f"crash {name}")
            self._effects_until_crash[self.current[name]] = self.random.randrange(6)

    def suspend_process(self, name, seconds):
        self.log_event(f"suspend {name or 'the broker'} for {seconds:.2f}")
        self._resume_times[name] = self.now + seconds

    def jump_clock(self, name, seconds):
        self.log_event(f"the clock of {name or 'the broker'} jumps by {seconds:.0f}")
        self._clock_offsets[name] += seconds

    def change_address(self, name):
        if name in self.current:
            agent = self.current[name].agent
            agent.identity = replace(agent.identity, address=f"moved at {self.now}")

    def crash_broker(self):
        self.log_event("crash the broker")
        self._broker_is_up = False

    def launch_broker(self, keep_disk=True):
        self.log_event("start the broker" + ("" if keep_disk else " without its disk"))
        self._broker_state = self._broker_state if keep_disk else None
        self.broker, self._broker_is_up = Broker(self.config, self._broker_state, stay=True), True
        self.deliver_to_broker(None)

    def set_evicted(self, name, undo=False):
        self.deliver_to_broker(Evict(name, undo))

    # Overrides that apply the faults

    def make_agent(self, identity, welcome, source, journal):
        accumulator = MomentAccumulator(welcome.model.forgetting, welcome.model.intercept)
        if self._is_traced:
            accumulator = TracingAccumulator(
                accumulator, self.world.names.index(identity.name), self.world.values.shape[:2]
            )
        return Agent(identity, welcome, source.metadata, journal.load(), reporting=False, accumulator=accumulator)

    def get_time(self, name):
        return self.now + self._clock_offsets[name]

    def transmit_message(self, sender, receiver, action, *arguments):
        draw_uniform = self.random.random
        if (sender, receiver) in self.blocked_links or draw_uniform() < self.loss:
            return
        for _ in range(1 + (draw_uniform() < self.duplication)):
            self.schedule_call(
                0.001 + self.delay * draw_uniform() * (30 if draw_uniform() < 0.02 else 1), action, *arguments
            )

    def deliver_to_agent(self, process, event):
        if not process.is_running:
            return
        if (resume_time := self._resume_times.get(process.name, 0.0)) > self.now:
            self.schedule_call(resume_time - self.now + 1e-9, self.deliver_to_agent, process, event)
            return
        try:
            super().deliver_to_agent(process, event)
        except InputError as refusal:
            if "name" not in str(refusal):
                raise
            self.log_event(str(refusal))
            process.is_running = False
            if self.current[process.name] is process:  # the broker accepted its duplicate
                self.current[process.name] = next(
                    other
                    for other in reversed(self.processes.values())
                    if other.name == process.name and other is not process
                )

    def perform_effects(self, process, effects):
        if process in self._effects_until_crash:
            remaining_count = self._effects_until_crash[process] = self._effects_until_crash[process] - len(effects)
            if remaining_count < 0:
                process.is_running, effects = False, effects[:remaining_count]
        for rebuild in [effect for effect in effects if isinstance(effect, RebuildMoments)]:
            self.schedule_call(
                self.random.choice([0.0, 0.01, 0.5]) * bool(self.delay), super().perform_effects, process, [rebuild]
            )
        super().perform_effects(process, [effect for effect in effects if not isinstance(effect, RebuildMoments)])

    def read_source(self, process):
        batch = process.source.read()
        delay = (batch.position * self.world.seconds_per_step - self.now) if self.world.live else 0.0
        self.schedule_call(
            max(delay, 0.001), self.deliver_to_agent, process, BatchReceived(batch, process.source.metadata)
        )

    def deliver_to_broker(self, event):
        if (resume_time := self._resume_times.get(BROKER, 0.0)) > self.now:
            self.schedule_call(resume_time - self.now + 1e-9, self.deliver_to_broker, event)
        elif self._broker_is_up:
            try:
                super().deliver_to_broker(event)
            except InputError:
                if not isinstance(event, Evict):
                    raise

    def save_broker_state(self, effect):
        self._broker_state = effect.state
