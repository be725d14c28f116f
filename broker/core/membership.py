"""Network membership: joins, failure detection, name conflicts, revocations and evictions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from cofit.common.errors import InputError, format_suggestion
from cofit.common.limits import MAX_AGENTS
from cofit.common.protocol.messages import Evictions, Status
from cofit.common.protocol.report import Report

FAILURE_TIMEOUT_DEADLINES = 1.5
"""A member is marked down after this multiple of `network.deadline` without a status."""
_MAX_CONFLICTING_INCARNATIONS = 16


class MembershipChange(Enum):
    """The result of `Members.record_status`. The first three values are also notice kinds."""

    JOINED = "joined"
    RESTARTED = "restarted"
    RETURNED = "returned"
    """The same incarnation was marked down, or has a new address."""
    UNCHANGED = "unchanged"
    IGNORED = "ignored"
    """The status was not recorded, because another incarnation holds the name."""


@dataclass(slots=True)
class Member:
    """The broker's record of one agent."""

    status: Status
    last_seen: float
    key: str | None
    live: bool = True
    offset: int | None = None
    """The network step of the agent's step 0; None until the planner assigns it."""
    report: Report | None = None
    conflicting_incarnations: dict[str, float] = field(default_factory=dict)
    """Other incarnations that claim this name, with the time of their first claim."""


class Members:
    """Every agent that has joined, and the evictions. `listed_names` are the agents in the network file."""

    def __init__(self, deadline: float, listed_names: Iterable[str] = ()) -> None:
        self.by_name: dict[str, Member] = {}
        self.listed_names = list(listed_names)
        self.evictions = Evictions()
        self.departed: set[str] = set()
        """Agents that left before this broker started, and whose rows are in the other agents' ledgers."""
        self.failure_timeout = FAILURE_TIMEOUT_DEADLINES * deadline

    @property
    def live(self) -> dict[str, Member]:
        """The members that are not marked down."""
        return {name: member for name, member in self.by_name.items() if member.live}

    @property
    def contributing(self) -> dict[str, Member]:
        """The members that are neither marked down nor evicted."""
        evicted_names = self.evictions.names
        return {name: member for name, member in self.by_name.items() if member.live and name not in evicted_names}

    def list_absent_names(self) -> list[str]:
        """Return the listed or joined agents that are neither alive nor evicted, listed agents first."""
        excluded_names = self.live.keys() | self.evictions.names
        return [name for name in dict.fromkeys([*self.listed_names, *self.by_name]) if name not in excluded_names]

    def record_status(self, status: Status, key: str | None, now: float) -> MembershipChange:
        """Store `status` and the sender's public `key` as received at time `now`, and return the resulting change.

        Raises InputError if the network is full or another running agent has the name.
        """
        member = self.by_name.get(status.name)
        if member is None:
            if len(self.by_name) >= MAX_AGENTS:
                raise InputError(f"the network is full: it has {MAX_AGENTS:,} agents, which is the limit")
            self.by_name[status.name] = Member(status, now, key, offset=status.offset, report=status.report)
            return MembershipChange.JOINED
        previous = member.status
        if status.incarnation != previous.incarnation:
            is_successor = status.journal == previous.journal and status.start_count > previous.start_count
            if member.live and not is_successor:
                self._record_name_conflict(member, status.incarnation, now)
                return MembershipChange.IGNORED
            member.offset, member.conflicting_incarnations = status.offset, {}
            change = MembershipChange.RESTARTED
        elif not member.live or status.address != previous.address:
            change = MembershipChange.RETURNED
        else:
            change = MembershipChange.UNCHANGED
        member.status, member.last_seen, member.key, member.live = status, now, key, True
        member.report = status.report or member.report
        return change

    def record_departed(self, names: Iterable[str]) -> list[str]:
        """Add the unknown agents among `names` to `departed`, and return those that were added."""
        added_names = []
        for name in names:
            if name not in self.by_name and name not in self.departed and len(self.departed) < MAX_AGENTS:
                self.departed.add(name)
                added_names.append(name)
        return added_names

    def expire_members(self, now: float) -> list[str]:
        """Mark down the members whose failure timeout has passed at time `now`, and return their names."""
        timeout = self.failure_timeout
        return self._mark_down([name for name, member in self.live.items() if now > member.last_seen + timeout])

    def apply_allow_list(self, names_by_key: Mapping[str, str]) -> list[str]:
        """Mark down the members whose key is not enrolled under their name, and return their names."""
        return self._mark_down(
            [name for name, member in self.live.items() if names_by_key.get(member.key or "") != name]
        )

    def set_evicted(self, name: str, is_evicted: bool) -> None:
        """Evict or readmit agent `name`, and increment the serial of `evictions` if that changes them.

        Raises InputError if `name` is unknown, or if no agent would remain.
        """
        evicted_names = self.evictions.names
        known_names = [*self.listed_names, *self.by_name, *evicted_names, *sorted(self.departed)]
        if name not in known_names:
            raise InputError(
                f"the broker knows no agent {name!r}; {format_suggestion(name, dict.fromkeys(known_names))}"
            )
        new_names = evicted_names | {name} if is_evicted else evicted_names - {name}
        if new_names.issuperset(known_names):
            raise InputError(f"{name!r} is the last agent in the fit, and can't be evicted")
        if new_names != evicted_names:
            self.evictions = Evictions(serial=self.evictions.serial + 1, names=new_names)

    def _mark_down(self, names: list[str]) -> list[str]:
        for name in names:
            self.by_name[name].live = False
        return names

    def _record_name_conflict(self, member: Member, incarnation: str, now: float) -> None:
        """Record that `incarnation` claims the name of `member`, and raise InputError once both are known to run.

        The sender may be a second agent, the same agent without its journal, or a delayed message of a terminated
        process. It is a second agent only if `member` still sends statuses one failure timeout after the first claim.
        """
        claims = dict(list(member.conflicting_incarnations.items())[-_MAX_CONFLICTING_INCARNATIONS:])
        member.conflicting_incarnations = claims
        if member.last_seen > claims.setdefault(incarnation, now) + self.failure_timeout:
            raise InputError("a running agent already has this name; choose another --name")
