"""The fault scenarios of a drill, and the scripts that schedule them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from cofit.common.errors import InputError, format_suggestion

MAX_DRILL_AGENTS = 64
SCENARIOS = {
    "kill-agent": "kill -9 an agent, and restart it later.",
    "kill-broker": "kill -9 the broker, and restart it later.",
    "freeze": "Suspend an agent's process, and resume it later.",
    "freeze-broker": "Suspend the broker's process, and resume it later.",
    "one-way": "Block an agent's messages to other agents; it still receives theirs.",
    "partition": "Block an agent's messages to other agents, and its broker connection.",
    "twin": "Start a second agent under a name that is in use.",
    "lost-disk": "kill -9 an agent, and restart it without its state.",
    "evict": "Evict an agent, and readmit it later.",
    "blackout": "kill -9 every process at once, and resume from the state directory.",
    "gone": "kill -9 an agent permanently, and evict it.",
}
_UNTARGETED_SCENARIOS = ("kill-broker", "freeze-broker", "blackout")
_MULTI_AGENT_SCENARIOS = ("one-way", "partition", "evict", "gone")
_BROKER_DEPENDENT_SCENARIOS = ("twin", "evict", "gone")
_NAMED_FAULT_DURATION = 2.5  # in deadlines; the broker marks an agent as down after 1.5


@dataclass(frozen=True)
class Fault:
    """One scheduled fault. Its times are multiples of `network.deadline`."""

    kind: str
    agent: str | None
    duration: float
    next_fault_delay: float | None = None
    """The time from the start of this fault to the start of the next, or None to wait for recovery."""

    @property
    def requires_healthy_network(self) -> bool:
        """Whether the fault needs a response from the broker, so that no other fault may overlap it."""
        return self.kind in _BROKER_DEPENDENT_SCENARIOS

    @property
    def is_followed_by_recovery(self) -> bool:
        """Whether the network must recover before the next fault starts."""
        return self.next_fault_delay is None or self.requires_healthy_network


def build_named_script(kinds: Sequence[str], agents: Sequence[str], seed: int) -> list[Fault]:
    """Return sequential faults of `kinds` (default: all applicable except "gone"). `seed` selects the target agents."""
    rng, remaining_agents, script = random.Random(seed), list(agents), []
    for kind in kinds or [kind for kind in _list_applicable_scenarios(agents) if kind != "gone"]:
        if kind not in SCENARIOS:
            raise InputError(f"there is no scenario {kind!r}; {format_suggestion(kind, SCENARIOS)}")
        if kind not in _list_applicable_scenarios(remaining_agents):
            raise InputError(
                f"the scenario {kind!r} needs two agents or more, and there is only {remaining_agents[0]!r}"
            )
        script.append(Fault(kind, _choose_target(kind, remaining_agents, rng), _NAMED_FAULT_DURATION))
        if kind == "gone":
            remaining_agents = [name for name in remaining_agents if name != script[-1].agent]
    return script


def build_random_script(fault_count: int, agents: Sequence[str], seed: int) -> list[Fault]:
    """Return `fault_count` random faults, of which about 60% let the next one start before the network has recovered.

    The others wait for recovery; otherwise most faults would be injected into a network that is already down.
    """
    rng = random.Random(seed)
    script = []
    for kind in rng.choices([kind for kind in _list_applicable_scenarios(agents) if kind != "gone"], k=fault_count):
        duration, delay = rng.uniform(0.2, 3), rng.uniform(0.2, 3)
        script.append(Fault(kind, _choose_target(kind, agents, rng), duration, delay if rng.random() < 0.6 else None))
    return script


def _list_applicable_scenarios(agents: Sequence[str]) -> list[str]:
    return [kind for kind in SCENARIOS if len(agents) > 1 or kind not in _MULTI_AGENT_SCENARIOS]


def _choose_target(kind: str, agents: Sequence[str], rng: random.Random) -> str | None:
    return None if kind in _UNTARGETED_SCENARIOS else rng.choice(agents)
