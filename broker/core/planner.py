"""Computes each agent's plan: its source offset, its edges in each round, and the round period."""

from typing import Any

from cofit.broker.core.membership import Members
from cofit.broker.core.timeline import Timeline
from cofit.broker.core.topology import Topology, build_topology
from cofit.common.config.network_file import NetworkFile
from cofit.common.errors import InputError
from cofit.common.limits import MAX_TERMS
from cofit.common.models import build_model
from cofit.common.protocol.messages import HeartbeatResponse, Links, Peer, Plan, compute_digest

LIVE_PERIOD = 1.0
"""The default round period in seconds while a live source is running."""
REPLAY_PERIOD = 0.001
"""The round period in seconds once every live source has ended and only files remain."""


class Planner:
    """Derives the plans from `members`, and tracks whether they are outdated."""

    def __init__(self, config: NetworkFile, members: Members) -> None:
        self.timeline = Timeline(config)
        self.topology: Topology | None = None
        self.total_steps: int | None = None
        """The network step at which the last replayed source ends; None if that is unknown."""
        self.plans: dict[str, Plan] = {}
        self.is_outdated = False
        """An input of the plans changed after the last `create_plans`."""
        self.next_plan_time = 0.0
        """The earliest time for the next `create_plans`."""
        self.allow_list_digest = ""
        self._config, self._members = config, members
        self._planned_period: float | None = None
        self._initial_epoch: str | None = None
        """The epoch in which all members start from round 0; None if one has run before, or the epoch has changed."""

    @property
    def is_endless(self) -> bool:
        """Whether some source is live or of unknown length."""
        return self.total_steps is None or any(member.status.source.live for member in self._members.by_name.values())

    @property
    def period(self) -> float | None:
        """Seconds per round, or None for no pacing. Files follow the period of live sources while one is running."""
        if self._config.network.period or not self.is_endless:
            return self._config.network.period
        statuses = (member.status for member in self._members.by_name.values())
        has_only_files_left = self.total_steps and all(status.ended for status in statuses if status.source.live)
        return REPLAY_PERIOD if has_only_files_left else LIVE_PERIOD

    def invalidate_plans(self) -> None:
        self.is_outdated = True

    def invalidate_if_period_changed(self) -> None:
        self.is_outdated |= self._planned_period != self.period

    def is_waiting_for_interval(self) -> bool:
        """Return whether `model.horizon` needs a step interval that a live source has yet to report."""
        statuses = (member.status for member in self._members.live.values())
        return self._lacks_interval() and any(status.source.live and not status.has_readings for status in statuses)

    def check_horizon(self) -> None:
        """Raise InputError if `model.horizon` is a duration and no source has a step interval."""
        if self._lacks_interval():
            build_model(self._config.model, None)

    def create_plans(self, progress: HeartbeatResponse, now: float) -> None:
        """Assign missing offsets, update `topology`, and replace `plans` with a plan for each alive member.

        Raises InputError on the first call if the model would exceed MAX_TERMS.
        """
        network, listed_names = self._config.network, self._members.listed_names
        alive, contributing, evictions = self._members.live, self._members.contributing, self._members.evictions
        # Planning is quadratic in the member count, so large networks are rate-limited.
        self.next_plan_time = now + network.deadline * (len(alive) // 32) / 8
        names = [name for name in listed_names if name in contributing]
        names += sorted(contributing.keys() - set(listed_names))
        is_first_plan = self.topology is None
        self._assign_offsets(progress.step, is_first_plan)
        if self.topology is None or self.topology.names != names:
            self.topology = build_topology(network, names, listed_names)
        epoch = compute_digest([[(name, alive[name].status.incarnation) for name in sorted(alive)], evictions.serial])
        if is_first_plan:
            self._check_term_count()
            self._initial_epoch = None if any(member.status.has_run for member in alive.values()) else epoch
        elif epoch != self._initial_epoch:
            self._initial_epoch = None
        self.is_outdated, self._planned_period = False, self.period

        is_alone = network.topology == "alone"
        evicted_names = sorted(alive.keys() - contributing.keys())
        cycles = self.topology.links if is_alone else self.topology.build_links_with_observers(evicted_names)
        peers = {
            name: Peer(address=member.status.address, incarnation=member.status.incarnation, key=member.key)
            for name, member in alive.items()
        }
        shared_fields: dict[str, Any] = {
            "epoch": epoch,
            "fresh": epoch == self._initial_epoch,
            "enrolled": self.allow_list_digest,
            "propagation_rounds": self.topology.propagation_rounds,
            "unevenness": self.topology.unevenness,
            "evictions": evictions,
            "period": self._planned_period,
            "interval": self.timeline.interval,
            "total_steps": self.total_steps,
            "endless": self.is_endless,
        }
        shared_digest = compute_digest([shared_fields | {"evictions": None}, peers])
        self.plans = {}
        for name, member in alive.items():
            cycle = cycles.get(name, [Links(self_weight=1.0, sources={}, targets=[])])
            self.plans[name] = Plan(
                **shared_fields,
                serial=compute_digest([shared_digest, member.offset]),
                members=[name] if is_alone else names,
                cycle=cycle,
                peers={peer: peers[peer] for links in cycle for peer in (*links.sources, *links.targets)},
                offset=member.offset,
                progress=progress,
            )

    def _lacks_interval(self) -> bool:
        return isinstance(self._config.model.horizon, str) and self.timeline.interval is None

    def _assign_offsets(self, network_step: int, is_first_plan: bool) -> None:
        """Assign an offset to each member that has none, and update `total_steps`."""
        members = self._members.by_name.values()
        if is_first_plan or all(member.status.source.live for member in members):
            self.timeline.choose_origin([member.status for member in members])
        total_steps = None if is_first_plan else self.total_steps
        for member in members:
            if member.offset is None:
                status = member.status
                member.offset = self.timeline.compute_offset(
                    status.source, network_step, total_steps, status.has_readings
                )
        replays = [
            (member.offset or 0, member.status.source.length) for member in members if not member.status.source.live
        ]
        end_steps = [offset + length for offset, length in replays if length is not None]
        self.total_steps = max(0, self.total_steps or 0, *end_steps) if len(end_steps) == len(replays) else None

    def _check_term_count(self) -> None:
        model = build_model(self._config.model, self.timeline.interval)
        term_count = model.count_terms(model.growth.get_order_at(self.total_steps or 0))
        if term_count > MAX_TERMS and model.growth.rule != "auto":
            raise InputError(
                f"model.order: over {self.total_steps:,} steps the model would grow to {term_count:,} terms, and the "
                f"limit is {MAX_TERMS:,}; choose a slower growth"
            )
