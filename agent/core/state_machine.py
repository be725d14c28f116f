"""The agent's state machine: it takes events and the time, and returns effects."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from cofit.agent.core.effects import Effect, OutputSubscription, ReadSource, SendStatus, StoredState, WriteJournal
from cofit.agent.core.events import AgentEvent, BatchReceived, PeerMessageReceived
from cofit.agent.core.ingestion import Ingestor
from cofit.agent.core.output_emitter import OutputEmitter
from cofit.agent.core.rounds import Rounds
from cofit.agent.core.summary import create_report
from cofit.agent.learning.site import RebuildResult
from cofit.common.clock import SuspendAwareClock
from cofit.common.errors import InputError, PeerError
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.protocol.messages import (
    Evictions,
    HeartbeatResponse,
    Plan,
    Refusal,
    Status,
    Welcome,
    compute_fingerprint,
)
from cofit.common.protocol.report import Report
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings
from cofit.common.source import BATCH_STEPS

_MAX_LIVE_BACKLOG = 16 * BATCH_STEPS
_LARGE_NETWORK_SIZE = 64  # with more members, the heartbeat interval doubles
_MEMBERS_PER_REPORT = 16


@dataclass(frozen=True, slots=True)
class AgentIdentity:
    """An agent's name, its current incarnation, and the address at which it publishes."""

    name: str
    incarnation: str
    address: str


class Agent:
    """One agent, without I/O.

    If `reporting` is False, statuses have no report and the driver calls `create_report` instead. Output effects are
    emitted only with a `subscription`.
    """

    def __init__(
        self,
        identity: AgentIdentity,
        welcome: Welcome,
        metadata: SourceMetadata,
        stored: StoredState,
        *,
        reporting: bool = True,
        subscription: OutputSubscription | None = None,
        accumulator: MomentAccumulator | None = None,
    ) -> None:
        self.identity, self.welcome, self.metadata = identity, welcome, metadata
        self.rounds: Rounds | None = None
        self.dropped_messages = Counter[str]()
        self._ingestor = Ingestor(identity.name, welcome.model, stored.records.get("intake"), live=metadata.live)
        if self._ingestor.stream is None and not metadata.live:
            self._ingestor.stream = metadata.identity
        self._emitter = OutputEmitter(subscription, self._ingestor, stored.backlog) if subscription else None
        self._stored, self._is_reporting = stored, reporting
        self._accumulator = accumulator or MomentAccumulator(welcome.model.forgetting, welcome.model.intercept)
        self._model_fingerprint = compute_fingerprint(welcome.model)
        self._offset: int | None = stored.records.get("offset")
        self._clock = SuspendAwareClock(2 * welcome.heartbeat)
        self._start_count: int = stored.records.get("lives", 0) + 1
        self._effects: list[Effect] = [WriteJournal(records={"lives": self._start_count})]
        self._is_read_pending = False
        self._next_heartbeat_time = self._next_report_time = 0.0
        self._last_status_key: object = None
        self._latest_report: Report | None = None

    @property
    def is_finished(self) -> bool:
        return self.rounds is not None and self.rounds.progress.finished

    @property
    def next_timeout(self) -> float:
        """The seconds until the driver must pass AgentTimerExpired."""
        return self._clock.get_delay_until(
            min(self._next_heartbeat_time, self.rounds.timer_deadline) if self.rounds else self._next_heartbeat_time
        )

    def handle_event(self, event: AgentEvent, monotonic_time: float) -> list[Effect]:
        """Process `event` at `monotonic_time` and return the resulting effects. A Refusal raises InputError."""
        self._clock.update(monotonic_time)
        now, rounds = self._clock.now, self.rounds
        if isinstance(event, PeerMessageReceived):
            self._handle_peer_message(event, now)
        elif isinstance(event, BatchReceived):
            self._handle_batch(event)
        elif isinstance(event, Plan):
            rounds = self._handle_plan(event, now)
        elif isinstance(event, Refusal):
            raise InputError(f"the broker refused agent {self.identity.name!r}: {event.reason}")
        elif isinstance(event, HeartbeatResponse) and rounds:
            rounds.handle_heartbeat_response(event)
        elif isinstance(event, RebuildResult) and rounds:
            rounds.handle_rebuild_result(event)
        if rounds:
            if not rounds.progress.finished:
                rounds.advance_rounds(now)
            if self._emitter:
                self._effects.extend(self._emitter.emit_effects(rounds, self.metadata))
            rounds.new_predictions.clear()
        self._request_batch_if_needed()
        self._send_status_if_due(now)
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def create_report(self) -> Report | None:
        """Return the report of the current estimate, without monitoring data, or None before the first plan."""
        return None if self.rounds is None else create_report(self.rounds.learner, self._ingestor)

    def rebuild_moments(self, order: int, history: Iterable[Readings]) -> RebuildResult:
        """Compute the response to RebuildMoments from `history`. It modifies nothing, so any thread may call it."""
        assert self.rounds is not None
        return self.rounds.learner.site.rebuild_moments(order, history)

    def _handle_peer_message(self, event: PeerMessageReceived, now: float) -> None:
        try:
            if self.rounds is None:
                raise PeerError("stranger", "the agent has no plan yet")
            self.rounds.handle_peer_message(event.sender, event.message, now)
        except PeerError as error:
            self.dropped_messages[error.reason] += 1

    def _handle_batch(self, event: BatchReceived) -> None:
        """Screen the batch, write it to the journal, and queue its readings for learning."""
        self._is_read_pending, self.metadata, ingestor = False, event.metadata, self._ingestor
        readings = ingestor.ingest_batch(event.batch)
        if ingestor.stream is None and len(readings) and self.metadata.identity is not None:
            ingestor.stream = self.metadata.identity
            if self.rounds:
                self.rounds.handle_stream_identified()
        self._effects.append(WriteJournal(readings if len(readings) else None, {"intake": ingestor.get_state()}))
        if self._emitter:
            self._emitter.add_readings(readings, ingestor.last_set_aside)
        if self.rounds:
            self.rounds.learner.site.enqueue_readings(readings)
        else:
            self._stored.backlog.append(readings)

    def _handle_plan(self, plan: Plan, now: float) -> Rounds:
        """Apply `plan` and return `rounds`, which the first plan creates."""
        if self._offset is None and plan.offset is not None:
            self._offset = plan.offset
            self._effects.append(WriteJournal(records={"offset": plan.offset}))
        if plan.offset != self._offset:
            plan = plan.model_copy(update={"offset": self._offset})  # existing rows were aged with the stored offset
        if self.rounds is None:
            self.rounds = Rounds(
                self.identity.name,
                self.identity.incarnation,
                self.welcome,
                plan,
                self._stored,
                self._ingestor,
                self.metadata.live,
                self._accumulator,
                self._effects,
            )
            self._stored = replace(self._stored, snapshots=[], backlog=[])
        self.rounds.handle_plan(plan, now)
        return self.rounds

    def _request_batch_if_needed(self) -> None:
        if self._is_read_pending or self._ingestor.ended:
            return
        site = self.rounds.learner.site if self.rounds else None
        if self.metadata.live:
            queued_count = site.queued_count if site else sum(map(len, self._stored.backlog))
            self._is_read_pending = queued_count < _MAX_LIVE_BACKLOG
        else:  # a replay reads only when its queue is empty, so that chunk boundaries are the same in every run
            self._is_read_pending = site is not None and site.is_drained
        if self._is_read_pending:
            self._effects.append(ReadSource())

    def _send_status_if_due(self, now: float) -> None:
        """Send a status and a peer heartbeat if the interval has elapsed or a field that the broker awaits changed."""
        rounds = self.rounds
        has_ended = rounds is not None and rounds.has_ended
        final_digest = rounds.final_digest if rounds and has_ended else None
        status_key = (
            has_ended,
            final_digest,
            self.metadata.live and not self._ingestor.has_readings,
            self.metadata.start,
            rounds and rounds.plan.serial,
        )
        has_changed = status_key != self._last_status_key
        if now < self._next_heartbeat_time and not has_changed:
            return
        if rounds:
            rounds.send_heartbeat()
        member_count, interval = len(rounds.plan.members) if rounds else 1, self.welcome.heartbeat
        # Any final status may end the run, so each one includes the report.
        report = self._latest_report if final_digest else None
        if self._is_reporting and (now >= self._next_report_time or (final_digest and has_changed)):
            report = self._latest_report = self.create_report()
            # A report takes time cubic in the term count, and the broker receives one from every member.
            interval_count = max((report.dimension / 400) ** 3, member_count // _MEMBERS_PER_REPORT) if report else 0
            self._next_report_time = now + interval * interval_count
        self._next_heartbeat_time = now + interval * (2 if member_count > _LARGE_NETWORK_SIZE else 1)
        self._last_status_key = status_key
        self._effects.append(SendStatus(self._create_status(has_ended, final_digest, report)))

    def _create_status(self, has_ended: bool, final_digest: str | None, report: Report | None) -> Status:
        rounds, checkpoint = self.rounds, self._stored.records.get("checkpoint", {})
        metadata = self.metadata
        if self._ingestor.ended and metadata.length is None and not metadata.live:
            metadata = metadata.model_copy(update={"length": self._ingestor.ingested_until})
        dropped_counts = {f"dropped {reason}": count for reason, count in self.dropped_messages.items()}
        return Status(
            name=self.identity.name,
            incarnation=self.identity.incarnation,
            journal=self._stored.journal_id,
            start_count=self._start_count,
            address=self.identity.address,
            model=self._model_fingerprint,
            source=metadata,
            offset=self._offset,
            plan=rounds.plan.serial if rounds else None,
            has_run=bool(rounds or checkpoint),
            has_readings=self._ingestor.has_readings,
            round=rounds.round if rounds else checkpoint.get("round", 0),
            step=rounds.step if rounds else 0,
            generation=rounds.learner.diffusion.generation if rounds else 0,
            ended=has_ended,
            final=final_digest,
            evictions=rounds.plan.evictions if rounds else Evictions(),
            departed=rounds.learner.departed_names if rounds else [],
            counters=(dict(rounds.counters) if rounds else {}) | dropped_counts,
            report=report,
        )
