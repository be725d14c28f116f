"""The broker's state machine. It consumes statuses and timer events, returns plans, and never receives a reading."""

from collections import Counter
from enum import Enum, auto
from statistics import median_high
from typing import Any

from cofit.broker.core.effects import (
    AgentMessageReceived,
    AllowListChanged,
    Effect,
    Event,
    Evict,
    Notice,
    SaveState,
    SendToAgent,
)
from cofit.broker.core.membership import Members, MembershipChange
from cofit.broker.core.planner import Planner
from cofit.broker.core.termination import TerminationPolicy
from cofit.broker.core.topology import Topology, check_topology
from cofit.common.clock import StepClock, SuspendAwareClock
from cofit.common.config.network_file import NetworkFile
from cofit.common.errors import InputError
from cofit.common.models import check_model
from cofit.common.protocol.messages import (
    LOCAL_KEYS,
    Evictions,
    HeartbeatResponse,
    Hello,
    Refusal,
    Status,
    Welcome,
    compute_digest,
    compute_fingerprint,
)


class BrokerState(Enum):
    """The transitions are WAITING -> RUNNING <-> SETTLED -> FINISHED."""

    WAITING = auto()
    """No plan has been sent yet."""
    RUNNING = auto()
    SETTLED = auto()
    """Every contributing member has the same final estimate. A new plan or new readings resume the run."""
    FINISHED = auto()


class Broker:
    """Coordinates the network of `config`. `saved_state` is the state of the last SaveState effect, if any.

    With `stay`, or if `config` lists no agents, the run never finishes, because more agents may join.
    """

    def __init__(self, config: NetworkFile, saved_state: dict[str, Any] | None = None, *, stay: bool = False) -> None:
        check_model(config.model)
        check_topology(config.network, list(config.agents))
        self.config = config
        self.state = BrokerState.WAITING
        self.progress = HeartbeatResponse(round=0, step=0, generation=0)
        self.refusals = Counter[str]()
        self.members = Members(config.network.deadline, config.agents)
        self._planner = Planner(config, self.members)
        self._termination = TerminationPolicy(self.members, config.network.patience, stay or not config.agents)
        self.timeline, self.departed = self._planner.timeline, self.members.departed
        self._model_fingerprint = compute_fingerprint(config.model)
        self._clock = SuspendAwareClock(config.network.deadline / 2)
        self._effects: list[Effect] = []
        self._quarantined_names: set[str] = set()
        self._first_status_time: float | None = None
        self._settled_time = self._timer_deadline = 0.0
        self._saved_state: dict[str, Any] = {}
        if saved_state:
            self.timeline.origin = saved_state.get("origin")
            self.members.evictions = Evictions.model_validate(saved_state.get("evictions", {}))
            self._saved_state = self._build_saved_state()

    @property
    def next_timeout(self) -> float:
        """Seconds until `handle_event(None, ...)` is due."""
        return self._clock.get_delay_until(self._timer_deadline)

    @property
    def settled(self) -> bool:
        return self.state in (BrokerState.SETTLED, BrokerState.FINISHED)

    @property
    def evictions(self) -> Evictions:
        return self.members.evictions

    @property
    def topology(self) -> Topology | None:
        return self._planner.topology

    @property
    def total_steps(self) -> int | None:
        return self._planner.total_steps

    @property
    def round_count(self) -> int:
        """The number of rounds that have learned readings."""
        max_round = max((member.status.round for member in self.members.by_name.values()), default=0)
        if self.total_steps is None or self._planner.is_endless:
            return max_round
        step_clock = StepClock(self.config.network.steps_per_round, self.config.model.forgetting, None)
        return min(max_round, step_clock.count_rounds(self.total_steps))

    def handle_event(self, event: Event, clock: float) -> list[Effect]:
        """Process `event` at monotonic time `clock` and return the effects. None is a timer event.

        Raises InputError if the run can't start, or for an invalid Evict.
        """
        self._clock.update(clock)
        match event:
            case AgentMessageReceived(message=Status() as status):
                self._handle_status(status, event.key)
            case AgentMessageReceived(message=Hello() as hello):
                self._effects.append(SendToAgent(hello.incarnation, self.create_welcome(hello.name)))
            case Evict():
                self._handle_eviction(event)
            case AllowListChanged():
                self._handle_allow_list(event.names_by_key)
            case None if self._clock.now >= self._timer_deadline:
                self._reconcile_membership()
        effects, self._effects = self._effects, []
        return effects

    def create_welcome(self, name: str) -> Welcome:
        """Return the model, source defaults and network settings for agent `name`."""
        network = self.config.network
        return Welcome(
            model=self.config.model,
            source=self.config.get_source_config(name).model_dump(exclude_unset=True, exclude=LOCAL_KEYS, mode="json"),
            steps_per_round=network.steps_per_round,
            capacity=network.capacity,
            settle=network.settle,
            deadline=network.deadline,
        )

    def _handle_status(self, status: Status, key: str | None) -> None:
        member = self.members.by_name.get(status.name)
        previous = member.status if member else None
        has_same_model = status.model == self._model_fingerprint
        try:
            if not has_same_model:
                raise InputError("it runs another model than the broker; restart it to receive the broker's model")
            self.timeline.register_source(status.name, status.source)
            change = self.members.record_status(status, key, self._clock.now)
        except InputError as error:
            is_required = self.state is BrokerState.WAITING and status.name in self.config.agents
            if is_required and has_same_model and member is None:
                raise  # The configured run can't start without this listed agent.
            self.refusals[status.name] += 1
            self._emit_notice("refused", status.name, f"refused {status.name}: {error}")
            self._effects.append(SendToAgent(status.incarnation, Refusal(reason=str(error))))
            return
        if change is not MembershipChange.IGNORED:
            self._apply_status(status, previous, change)
            self._send_status_response(status, change)

    def _handle_allow_list(self, names_by_key: dict[str, str]) -> None:
        self._planner.allow_list_digest = compute_digest(sorted(names_by_key))
        for name in self.members.apply_allow_list(names_by_key):
            self._emit_notice("revoked", name, f"the key of {name} has been revoked")
        self._planner.invalidate_plans()
        self._reconcile_membership()

    def _handle_eviction(self, event: Evict) -> None:
        previous_serial = self.evictions.serial
        self.members.set_evicted(event.name, not event.undo)
        if self.evictions.serial != previous_serial:
            kind = "readmitted" if event.undo else "evicted"
            self._emit_notice(kind, event.name, f"{event.name} {kind}")
            self._planner.invalidate_plans()
            self._reconcile_membership()

    def _apply_status(self, status: Status, previous: Status | None, change: MembershipChange) -> None:
        """Emit notices, invalidate the plans and expire the timer, as the difference from `previous` requires."""
        if self._first_status_time is None:
            self._first_status_time = self._clock.now
        if change is not MembershipChange.UNCHANGED:
            self._emit_notice(change.value, status.name, f"{status.name} {change.value}")
            self._planner.invalidate_plans()
        if status.evictions.serial > self.evictions.serial:
            self.members.evictions = status.evictions
            self._planner.invalidate_plans()
        for name in self.members.record_departed(status.departed):
            text = f"{name} is not running, and its rows still count; `cofit evict` removes them"
            self._emit_notice("absent", name, text)
        if status.report is not None:
            self._record_quarantine(status.name, status.report.quarantined)
        needs_offset = status.has_readings and self.members.by_name[status.name].offset is None
        if previous is None or previous.source != status.source or needs_offset:
            self._planner.invalidate_plans()
        if (
            previous is None
            or self._planner.is_outdated
            or (previous.ended, previous.final) != (status.ended, status.final)
        ):
            self._timer_deadline = self._clock.now

    def _record_quarantine(self, name: str, reason: str | bool) -> None:
        """Emit a notice if the `quarantined` field of agent `name`, given as `reason`, was set or cleared."""
        if reason and name not in self._quarantined_names:
            self._quarantined_names.add(name)
            self._emit_notice("quarantined", name, f"{name} is quarantined: {reason}")
        elif not reason and name in self._quarantined_names:
            self._quarantined_names.remove(name)
            self._emit_notice("released", name, f"{name} is released from quarantine")

    def _send_status_response(self, status: Status, change: MembershipChange) -> None:
        """Respond with `progress`, or with the sender's plan if it runs an older one."""
        plan = self._planner.plans.get(status.name)
        if plan is not None and change is MembershipChange.UNCHANGED:
            is_current = status.plan == plan.serial
            response = self.progress if is_current else plan.model_copy(update={"progress": self.progress})
            self._effects.append(SendToAgent(status.incarnation, response))
        elif self.state is BrokerState.WAITING and status.plan is None:
            # Without a response, an agent that waits for its first plan would time out and reconnect.
            self._effects.append(SendToAgent(status.incarnation, self.progress))

    def _reconcile_membership(self) -> None:
        """Expire members, perform the transitions of the current state, and restart the timer."""
        self._timer_deadline = self._clock.now + self.config.network.deadline / 8
        for name in self.members.expire_members(self._clock.now):
            self._planner.invalidate_plans()
            if self.state is not BrokerState.FINISHED:
                self._emit_notice("down", name, f"{name} is down")
        if self.members.contributing:
            if self.state is BrokerState.WAITING:
                self._start_if_ready()
            elif self.state is not BrokerState.FINISHED:
                self._advance_run()
        if self.evictions.serial:
            self._save_state_if_changed()

    def _start_if_ready(self) -> None:
        """Send the first plans once every listed agent has joined or the start timeout has passed."""
        if self._planner.is_waiting_for_interval():
            return
        self._planner.check_horizon()
        elapsed = self._clock.now - (self._first_status_time or 0.0)
        alive = self.members.live
        if any(member.status.plan is not None for member in alive.values()):
            # The broker has restarted. Every agent that still runs sends a status within the failure timeout.
            if elapsed <= self.members.failure_timeout:
                return
        elif absent_names := self.config.agents.keys() - alive.keys() - self.evictions.names:
            if elapsed <= self.config.network.patience:
                return
            self._emit_notice("absent", None, f"starting without {', '.join(sorted(absent_names))}")
        self._advance_run()

    def _advance_run(self) -> None:
        """Update `progress`, then replace outdated plans or evaluate termination."""
        was_ending = self.progress.ending
        self._planner.invalidate_if_period_changed()
        self._update_progress()
        if not self._planner.is_outdated:
            self._update_termination_state()
            if self.progress.ending != was_ending or self.state is BrokerState.FINISHED:
                for member in self.members.live.values():
                    self._effects.append(SendToAgent(member.status.incarnation, self.progress))
        elif self._clock.now >= self._planner.next_plan_time:
            self._send_new_plans()

    def _update_progress(self) -> None:
        all_statuses = [member.status for member in self.members.by_name.values()]
        contributing = [member.status for member in self.members.contributing.values()]
        generation = max(self.progress.generation, *(status.generation for status in all_statuses))
        if generation > self.progress.generation:
            self._emit_notice("rebase", None, f"rebase at round {generation}: mixing restarts from exact totals")
        # The median keeps one partitioned agent that ran ahead from making the others skip rounds. If no agent runs a
        # plan, evicted members count too: an agent that lost its journal needs an upper bound of its earlier round.
        running_rounds = [status.round for status in contributing if status.plan is not None]
        round_index = median_high(running_rounds) if running_rounds else max(status.round for status in all_statuses)
        self.progress = HeartbeatResponse(
            round=max(self.progress.round, round_index),
            step=max(self.progress.step, *(status.step for status in contributing)),
            generation=generation,
            ending=not self._planner.is_outdated and all(status.ended for status in contributing),
        )

    def _send_new_plans(self) -> None:
        self._planner.create_plans(self.progress, self._clock.now)
        if self.state is BrokerState.WAITING and self.topology:
            self._emit_notice("started", None, self.topology.format_summary())
        self.state = BrokerState.RUNNING
        self._save_state_if_changed()
        for name, plan in self._planner.plans.items():
            self._effects.append(SendToAgent(self.members.by_name[name].status.incarnation, plan))
        self._timer_deadline = self._clock.now

    def _update_termination_state(self) -> None:
        if not (self.progress.ending and self._termination.has_settled(self._planner.plans)):
            self.state = BrokerState.RUNNING
            return
        absent_names = ", ".join(self.members.list_absent_names())
        if self.state is BrokerState.RUNNING:
            self.state, self._settled_time = BrokerState.SETTLED, self._clock.now
            suffix = f"; waiting for {absent_names}" if absent_names and not self._termination.is_persistent else ""
            self._emit_notice("settled", None, f"every live source has ended{suffix}")
        if self._termination.can_finish(self._settled_time, self._clock.now):
            self.state, self.progress = BrokerState.FINISHED, self.progress.model_copy(update={"finished": True})
            if absent_names:
                text = f"finished without {absent_names}: only rows that were in a snapshot count"
                self._emit_notice("absent", None, text)

    def _emit_notice(self, kind: str, agent_name: str | None, text: str) -> None:
        self._effects.append(Notice(kind, agent_name, text))

    def _build_saved_state(self) -> dict[str, Any]:
        evictions = {"serial": self.evictions.serial, "names": sorted(self.evictions.names)}
        return {"origin": self.timeline.origin, "evictions": evictions}

    def _save_state_if_changed(self) -> None:
        if (state := self._build_saved_state()) != self._saved_state:
            self._saved_state = state
            self._effects.append(SaveState(state))
