"""Termination detection: when the network has settled on one final estimate, and when the run may finish."""

from collections.abc import Mapping
from dataclasses import dataclass

from cofit.broker.core.membership import Members
from cofit.common.protocol.messages import Plan, Status


@dataclass(frozen=True, slots=True)
class TerminationPolicy:
    """The conditions for the transitions to SETTLED and FINISHED. No method changes any state."""

    members: Members
    absence_timeout: float
    """Seconds that a settled network waits for absent agents: `network.patience`."""
    is_persistent: bool
    """The run never finishes, because more agents may join."""

    def has_settled(self, plans: Mapping[str, Plan]) -> bool:
        """Return whether every alive member runs its entry of `plans`, and all contributors have one final estimate.

        Requires at least one contributing member.
        """
        alive, contributing = self.members.live, self.members.contributing
        final_digests = {member.status.final for member in contributing.values()}
        if None in final_digests or len(final_digests) != 1:
            return False
        generation = max(member.status.generation for member in contributing.values())
        return all(
            member.status.plan == plans[name].serial
            and (name in contributing or _is_observer_done(member.status, generation))
            for name, member in alive.items()
        )

    def can_finish(self, settled_time: float, now: float) -> bool:
        """Return whether a network that has been settled since `settled_time` may finish at time `now`."""
        if self.is_persistent:
            return False
        return not self.members.list_absent_names() or now > settled_time + self.absence_timeout


def _is_observer_done(status: Status, generation: int) -> bool:
    """Return whether the evicted agent with `status` is final in `generation`, or has a live source that continues.

    Its estimate need not equal the contributors': no agent receives its ledger, which may have a newer snapshot of a
    departed agent.
    """
    return bool(status.final and status.generation >= generation) or (status.source.live and not status.ended)
