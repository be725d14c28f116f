"""The round loop: learn the round's rows, publish an update, wait for the neighbours' updates, and mix them."""

import math
from collections import Counter
from enum import Enum, auto
from typing import Any

from cofit.agent.core.capacity import compute_capacity_order
from cofit.agent.core.effects import Effect, RebuildMoments, SendToPeers, StoredState
from cofit.agent.core.ingestion import Ingestor
from cofit.agent.core.join import JoinState
from cofit.agent.core.learner import Learner
from cofit.agent.core.neighbours import Neighbours
from cofit.agent.core.rebase import RebaseCoordinator, RebaseReason
from cofit.agent.core.schedule import RoundSchedule
from cofit.agent.core.snapshot_sync import SnapshotSynchronizer
from cofit.agent.learning.site import RebuildResult, RowPredictions
from cofit.common.errors import PeerError
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.models import build_model
from cofit.common.protocol.messages import (
    HeartbeatResponse,
    Links,
    PeerHeartbeat,
    PeerMessage,
    Plan,
    SnapshotRequest,
    SnapshotResponse,
    Update,
    Welcome,
    compute_fingerprint,
)

_MAX_STEP = 1 << 62
_SETTLING_PERIOD = 0.01  # seconds


class RoundPhase(Enum):
    """The position of an agent within its current round."""

    IDLE = auto()
    """Waiting for the start time."""
    LEARNING = auto()
    """Waiting for the round's readings."""
    AWAITING_PEERS = auto()
    """The update has been published; waiting for the neighbours' updates and snapshots."""


class Rounds:
    """Runs an agent's rounds from its first plan on. Its methods append to `effects`."""

    def __init__(
        self,
        name: str,
        incarnation: str,
        welcome: Welcome,
        plan: Plan,
        stored: StoredState,
        ingestor: Ingestor,
        is_live: bool,
        accumulator: MomentAccumulator,
        effects: list[Effect],
    ) -> None:
        self.plan, self.progress = plan, plan.progress
        self.phase = RoundPhase.IDLE
        self.counters = Counter[str]()
        self.timer_deadline = 0.0
        """The time at which `advance_rounds` must be called if no other event arrives."""
        self.new_predictions: list[RowPredictions] = []
        """The rows learned during the current event. The caller clears the list."""
        self._welcome, self._ingestor, self._effects = welcome, ingestor, effects
        self._header: dict[str, Any] = {"incarnation": incarnation, "model": compute_fingerprint(welcome.model)}
        self._neighbours = Neighbours(self._header["model"], welcome.deadline)
        self._schedule = schedule = RoundSchedule(welcome, plan, is_live)
        self._start_time = -math.inf
        self._published_round: int | None = None
        self._is_rebuilding = False

        checkpoint = stored.records.get("checkpoint", {})
        self._join = JoinState(checkpoint, schedule)
        self.round = self._join.first_round
        model = build_model(welcome.model, plan.interval)
        if checkpoint:
            order = checkpoint["site"]["order"]
        else:
            step = schedule.predict_growth_step(self.round, self.progress.step, model.gaps)
            order = compute_capacity_order(model, None, welcome.capacity, step, schedule.last_step)
        self.learner = learner = Learner(name, model, accumulator, order, stored, plan)
        self.rebase = RebaseCoordinator(learner, schedule, ingestor, stored.journal_id, self._join.sent_until, effects)
        self._synchronizer = SnapshotSynchronizer(learner, self._neighbours, self._header, welcome.deadline, effects)

    def handle_plan(self, plan: Plan, now: float) -> None:
        """Switch to `plan`, and request a rebase if its members or evictions differ."""
        if plan.evictions != self.plan.evictions:
            self.learner.estimator.reset_regularizer()
        if plan.epoch != self.plan.epoch:
            self.rebase.reasons.add(RebaseReason.MEMBERSHIP_CHANGED)
        self.plan = self.learner.plan = plan
        self.progress = plan.progress
        self.learner.site.offset = plan.offset or 0
        self._schedule.apply_plan(plan)
        self._neighbours.set_peers(plan.peers, plan.propagation_rounds, self.round, now)

    def handle_heartbeat_response(self, response: HeartbeatResponse) -> None:
        self.progress = response

    def handle_peer_message(self, sender: str, message: PeerMessage, now: float) -> None:
        """Validate and dispatch `message`. Raise PeerError if it must be dropped."""
        if isinstance(message, Update | SnapshotResponse):
            self._validate_widths(message)
        self._neighbours.handle_message(sender, message, self.round, now)
        if isinstance(message, SnapshotRequest):
            self._synchronizer.handle_request(sender, message)
        elif isinstance(message, SnapshotResponse):
            self._synchronizer.handle_response(sender, message, self.round, now)

    def _validate_widths(self, message: Update | SnapshotResponse) -> None:
        model, own_width = self.learner.model, self.learner.site.moments.width
        for payload in [message] if isinstance(message, Update) else message.snapshots:
            width = payload.moments.width
            if width != own_width and width != model.count_columns(model.get_order_within(width - model.output_count)):
                raise PeerError("malformed", f"a matrix of {width} columns matches no order of this model")

    def handle_rebuild_result(self, result: RebuildResult) -> None:
        self.learner.site.apply_rebuild(result)
        self._is_rebuilding = False
        self.rebase.reasons.add(RebaseReason.ORDER_INCREASED)

    def handle_stream_identified(self) -> None:
        """Request a rebase, to replace any snapshot that an earlier incarnation took of the same live stream."""
        if not self.plan.fresh:
            self.rebase.reasons.add(RebaseReason.STREAM_IDENTIFIED)

    def send_heartbeat(self) -> None:
        if self._published_round is not None and self.plan.peers:
            heartbeat = PeerHeartbeat(**self._header, round=self._published_round)
            self._effects.append(SendToPeers(self._neighbours.names, heartbeat))

    @property
    def step(self) -> int:
        """The network step that this agent has reached."""
        replay_step = 0 if self._schedule.is_live else self._schedule.clock.get_first_step(self.round)
        return max(self.learner.diffusion.total.step, replay_step)

    @property
    def has_ended(self) -> bool:
        """True if the source has ended and all its readings have been learned."""
        is_drained = self._ingestor.ended and self.learner.site.is_drained
        return is_drained and (self._schedule.is_live or self._is_past_end)

    @property
    def final_digest(self) -> str | None:
        """Identifies the estimate once it can no longer change; None until then."""
        if not self.has_ended or self._join.is_catching_up or self._is_rebuilding:
            return None
        if not self._welcome.settle:
            return "unsettled" if self.phase is RoundPhase.IDLE and self._is_stopped else None
        if (self.rebase.is_outdated and not self.learner.is_evicted) or not self.learner.is_pooled:
            return None
        return self.learner.compute_estimate_digest() if len(self.plan.members) > 1 else "alone"

    @property
    def _is_past_end(self) -> bool:
        return self._schedule.clock.is_past_end(self.round)

    @property
    def _is_stopped(self) -> bool:
        """True after the last step of a run with `settle = false`."""
        if self._welcome.settle or self._join.is_catching_up:
            return False
        return self.progress.ending if self.plan.endless else self._is_past_end

    @property
    def _links(self) -> Links:
        return self.plan.cycle[self.round % len(self.plan.cycle)]

    def advance_rounds(self, now: float) -> None:
        """Run until blocked and set `timer_deadline`. Stop after two rounds, to return control to the driver."""
        for _ in range(2):
            self.timer_deadline = math.inf
            if self.phase is RoundPhase.IDLE:
                self._start_round_if_due(now)
            if self.phase is RoundPhase.LEARNING:
                self._learn_and_publish()
            current_round = self.round
            if self.phase is RoundPhase.AWAITING_PEERS:
                self._finish_round_if_ready(now)
            if self.round == current_round:
                return

    def _start_round_if_due(self, now: float) -> None:
        """Go from IDLE to LEARNING once the period has elapsed or a neighbour has started the round."""
        if self._is_stopped:
            return
        due_time = self._start_time + self._get_period()
        if now < due_time and not self._neighbours.has_any_started(self.round, now):
            self.timer_deadline = due_time
            return
        if self.progress.round > self.round + self._neighbours.max_round_lead and self.plan.peers:
            self.round = self.progress.round
            self.rebase.reasons.add(RebaseReason.UPDATES_MISSED)
            self._neighbours.discard_updates_before(self.round)
        self._request_rebuild_if_needed()
        if self._is_rebuilding and self.plan.period is None:
            return
        # A start within half a period of `due_time` keeps the schedule; an earlier or later one resets it.
        self._start_time = due_time if due_time <= now < due_time + self._get_period() / 2 else now
        if not self._join.is_catching_up:
            is_settling = self.progress.ending and self._welcome.settle and self.has_ended
            self.rebase.handle_round_start(self.round, is_settling)
        self.phase = RoundPhase.LEARNING

    def _get_period(self) -> float:
        if self.progress.ending:
            return _SETTLING_PERIOD if self.final_digest is None else self._welcome.heartbeat
        if self.plan.period is None:
            return self._welcome.heartbeat if self._is_past_end and not self._join.is_catching_up else 0.0
        return self.plan.period

    def _request_rebuild_if_needed(self) -> None:
        site, model, schedule = self.learner.site, self.learner.model, self._schedule
        if model.growth.grows and not self._is_rebuilding:
            step = max(schedule.predict_growth_step(self.round, self.progress.step, model.gaps), self.step)
            order = compute_capacity_order(model, site.order, None, step, schedule.last_step)
            if order > site.order:
                self._is_rebuilding = True
                self._effects.append(RebuildMoments(order, site.learned_until))

    def _learn_and_publish(self) -> None:
        """Go from LEARNING to AWAITING_PEERS, unless a replayed source has not supplied the round's readings yet."""
        ingestor, offset = self._ingestor, self.plan.offset
        if offset is not None and not self._is_rebuilding:
            stop_step = self._learn_rows(offset)
            if not (self._schedule.is_live or ingestor.ended or ingestor.ingested_until >= stop_step):
                return
        if self._join.is_catching_up:
            if self._is_rebuilding:
                return
            self.rebase.handle_join(self.round, self.progress.generation)
            self._join.complete_join()
        self._publish_update()
        self.phase = RoundPhase.AWAITING_PEERS

    def _learn_rows(self, offset: int) -> int:
        """Learn the available rows of this round, and return the source step at which the round ends."""
        learner, join, clock = self.learner, self._join, self._schedule.clock
        stop_step, stride = _MAX_STEP, 1
        if not self._schedule.is_live:
            first_step, end_step = clock.get_first_step(self.round), clock.get_first_step(self.round + 1)
            stop_step = max(end_step, join.sent_until if join.is_catching_up else 0) - offset
            stride = max(1, end_step - first_step)
        if join.may_overlap(self.round):
            join.extend_unshared_range(max(self.progress.step, learner.diffusion.total.step))
        if join.unshared_until and (unshared := list(learner.learn_rows(join.unshared_until - offset, 1, False))):
            self.new_predictions += unshared
            self.rebase.reasons.add(RebaseReason.ROWS_UNSHARED)
        self.new_predictions += learner.learn_rows(stop_step, stride)
        return stop_step

    def _publish_update(self) -> None:
        diffusion, self._published_round = self.learner.diffusion, self.round
        if targets := self._links.targets:
            update = Update(
                **self._header,
                round=self.round,
                generation=diffusion.generation,
                ledger=self.learner.ledger.digest,
                moments=diffusion.recent,
            )
            self._effects.append(SendToPeers(targets, update))

    def _finish_round_if_ready(self, now: float) -> None:
        """Go from AWAITING_PEERS to IDLE once every awaited update and snapshot has arrived or timed out."""
        if (deadline := self._get_update_deadline(now)) is not None:
            self.timer_deadline = deadline
            return
        received = self._neighbours.get_updates(self.round)
        updates = {name: received[name] for name in self._links.sources if name in received}
        generation = max([update.generation for update in updates.values()], default=0)
        if self.plan.evictions.names:  # an evicted agent may have started a generation, but sends no updates
            generation = max(generation, self.progress.generation)
        self.rebase.handle_peer_generation(generation, self.round)
        is_awaited = self.rebase.is_awaiting_snapshots
        if (deadline := self._synchronizer.request_missing_snapshots(updates, self.round, now, is_awaited)) is not None:
            self.timer_deadline = deadline
            return
        self._mix_updates(updates)
        self._finish_round()
        self.phase, self.timer_deadline = RoundPhase.IDLE, now

    def _get_update_deadline(self, now: float) -> float | None:
        """Return the time until which to wait for a missing update, or None if none is awaited.

        A replay waits as long as the neighbour is reachable. A paced round waits at most `network.deadline`.
        """
        neighbours = self._neighbours
        received = neighbours.get_updates(self.round)
        for name in self._links.sources:
            if name in received or neighbours[name].round >= self.round:
                continue
            deadline = neighbours.get_expiry_time(name)
            if self.plan.period is not None:
                # A neighbour far behind the network will skip rounds. If this agent is the one ahead, it must wait.
                is_lagging = neighbours[name].round < min(self.round, self.progress.round) - neighbours.max_round_lead
                deadline = now if is_lagging else min(deadline, self._start_time + self._welcome.deadline)
            if now < deadline:
                return deadline
        return None

    def _mix_updates(self, updates: dict[str, Update]) -> None:
        """Mix `updates` into the diffused moments. The weights of missing updates are added to the agent's own."""
        links, diffusion = self._links, self.learner.diffusion
        self_weight = links.self_weight
        if missing_names := links.sources.keys() - updates.keys():
            self_weight += sum(links.sources[name] for name in sorted(missing_names))
            self.counters["missed"] += len(missing_names)
            self.rebase.reasons.add(RebaseReason.UPDATES_MISSED)
        step = 0 if self._schedule.is_live else self._schedule.clock.get_first_step(self.round + 1)
        weighted_updates = [(links.sources[name], update) for name, update in updates.items()]
        diffusion.mix(self_weight, weighted_updates, step)
        squared_weights = self_weight**2 + sum([weight**2 for weight, _ in weighted_updates])
        diffusion.update_excess(max(squared_weights - 1 / len(self.plan.members), 0.0), self.plan.unevenness)

    def _finish_round(self) -> None:
        """Increment `round`, then rebase and relinearize if due."""
        learner, rebase = self.learner, self.rebase
        self.round += 1
        self._neighbours.discard_updates_before(self.round)
        if rebase.rebase_if_due(self.round):
            self.counters["rebases"] += 1
            self._join.handle_rebase()
        is_settled = self._welcome.settle and self.has_ended and not rebase.has_urgent_reason and learner.is_pooled
        if learner.estimator.relinearize_if_needed(self.plan, is_settled):
            rebase.reasons.add(RebaseReason.ROWS_RELINEARIZED)
