"""The active alarms and recent alarm episodes, for the alarm records and the agent's report."""

from dataclasses import dataclass, field
from typing import Any

from cofit.agent.outputs.alarms.base import AlarmChange
from cofit.agent.outputs.records.streams import RecordValues
from cofit.common.config.output import AlarmKind
from cofit.common.storage.checkpoint import Checkpointable

_MAX_EPISODES = 10
_DESCRIPTIONS = {"outlier": "has outliers", "silent": "is silent", "frozen": "is frozen", "drift": "has drifted"}


@dataclass
class AlarmRegistry(Checkpointable):
    """The active alarms, the count of raised alarms by kind, and the last _MAX_EPISODES episodes."""

    standing: dict[str, list[Any]] = field(default_factory=dict)
    """For each active alarm, its text in the report and the record that raised it."""
    raised: dict[AlarmKind, int] = field(default_factory=dict)
    episodes: list[dict[str, Any]] = field(default_factory=list)

    def get_active_records(self) -> list[RecordValues]:
        """Return the record that raised each active alarm."""
        return [record for _, record in self.standing.values()]

    def register_change(self, column: str, kind: AlarmKind, change: AlarmChange, timestamp: str | None) -> RecordValues:
        """Apply `change` to the `kind` alarm of `column`, and return its record."""
        key, (step, is_raised, value, expected) = f"{kind} {column}", change
        if not is_raised:
            self.standing.pop(key, None)
            for episode in self.episodes:
                if (episode["kind"], episode["column"], episode["cleared"]) == (kind, column, None):
                    episode["cleared"] = max(step, episode["step"])
            return (timestamp, step, column, kind, "cleared", None, None, f"{column}: the {kind} alarm has cleared")
        description = f"{column} {_DESCRIPTIONS[kind]}" + (
            f" by about {value:+.2g}" if kind == "drift" and value else ""
        )
        record = (
            timestamp,
            step,
            column,
            kind,
            "raised",
            value,
            expected,
            description + _format_values(kind, value, expected),
        )
        # The report is sent to the broker, so its text must not contain a reading.
        self.standing[key] = [f"{description} (raised at {timestamp or f'step {step}'})", record]
        self.raised[kind] = self.raised.get(kind, 0) + 1
        episode = {"kind": kind, "column": column, "step": step, "time": timestamp, "cleared": None}
        self.episodes = [*self.episodes[1 - _MAX_EPISODES :], episode]
        return record


def _format_values(kind: AlarmKind, value: float | None, expected: float | None) -> str:
    """Return the suffix of an alarm message that quotes `value` and `expected`, if `kind` has one."""
    if kind == "frozen":
        return f" at {value:g}"
    if kind == "outlier":
        return f": it read {value:g}, " + ("which was set aside" if expected is None else f"not about {expected:.4g}")
    return ""
