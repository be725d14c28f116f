"""A bounded log of recent joins, failures and rebases."""

from collections import Counter, deque
from dataclasses import dataclass, field

from cofit.broker.core.effects import Notice

MAX_EVENTS = 100
_MERGE_WINDOW = 5.0  # seconds
_MAX_TEXT_LENGTH = 500


@dataclass(slots=True)
class EventEntry:
    """One notice, or several consecutive notices that were merged."""

    time: float
    kind: str
    agent: str | None
    text: str
    others: set[str] = field(default_factory=set)
    """Further agents with the same notice within _MERGE_WINDOW."""
    run: int = 1
    """The number of consecutive rebases merged into this entry."""


class EventLog:
    """The last MAX_EVENTS entries, and the total count of notices by kind."""

    def __init__(self) -> None:
        self.entries = deque[EventEntry](maxlen=MAX_EVENTS)
        self.counts = Counter[str]()

    def add_notice(self, notice: Notice, now: float) -> None:
        """Append `notice` with timestamp `now`.

        Consecutive similar notices are merged, so that a burst of joins or rebases doesn't displace a failure.
        """
        self.counts[notice.kind] += 1
        text, last = notice.text[:_MAX_TEXT_LENGTH], self.entries[-1] if self.entries else None
        if (
            last
            and last.agent
            and notice.agent
            and now < last.time + _MERGE_WINDOW
            and _has_same_text(last, notice.agent, text)
        ):
            last.others |= {notice.agent} - {last.agent}
        elif last and last.kind == notice.kind == "rebase":
            last.time, last.text, last.run = now, text, last.run + 1
        else:
            self.entries.append(EventEntry(now, notice.kind, notice.agent, text))


def _has_same_text(entry: EventEntry, agent: str, text: str) -> bool:
    """Return whether `text` equals the text of `entry`, apart from the leading `agent` name."""
    return text.startswith(agent) and entry.text == f"{entry.agent}{text.removeprefix(agent)}"
