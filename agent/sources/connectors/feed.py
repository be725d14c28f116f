"""The interface of live connectors: a feed runs in its own thread and puts deliveries into an inbox."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cofit.agent.sources.formats.json_records import Record
from cofit.common.source import BATCH_STEPS

MAX_MESSAGE_BYTES = 4 << 20
MAX_UNACKNOWLEDGED = 1024
"""The maximum number of messages that a sender may have in flight. This many keys are kept for deduplication."""


@dataclass(slots=True)
class Delivery:
    """The records of one message, request or chunk of a file."""

    records: list[Record]
    position: Any = None
    """The position at which the feed resumes after this delivery. None leaves the position unchanged."""
    acknowledge: Callable[[], object] | None = None
    """Called once the records are committed."""
    key: int | None = None
    """Identifies the message. With `may_be_duplicate`, a delivery whose key was seen recently is dropped."""
    may_be_duplicate: bool = False
    dropped: dict[str, int] | None = None
    arrival_time: float = 0.0
    """Monotonic time. It is set under the inbox's lock, so that no delivery is dated in a closed step."""


class Inbox:
    """A bounded queue from a feed's thread to the thread that calls `Source.read`."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._condition = threading.Condition()
        self._deliveries: deque[Delivery] = deque()
        self._record_count = 0
        self._is_finished = False
        self._error: BaseException | None = None

    def put(self, delivery: Delivery) -> None:
        """Append `delivery` and set its arrival time. Blocks while the inbox is full, which applies backpressure."""
        with self._condition:
            while self._record_count >= BATCH_STEPS and not self.closed.is_set():
                self._condition.wait()
            delivery.arrival_time = time.monotonic()
            self._deliveries.append(delivery)
            self._record_count += len(delivery.records) or 1
            self._condition.notify_all()

    def take_deliveries(self, timeout: float | None) -> tuple[list[Delivery], bool]:
        """Wait up to `timeout` seconds, and return all queued deliveries and whether the feed has ended.

        If the feed failed, its error is raised once all deliveries have been taken.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._deliveries or self._is_finished or self.closed.is_set(), timeout)
            if self._error and not self._deliveries:
                raise self._error
            deliveries, self._record_count = list(self._deliveries), 0
            self._deliveries.clear()
            self._condition.notify_all()
            return deliveries, self._is_finished and not self._error

    def mark_finished(self, error: BaseException | None = None) -> None:
        """Record that the feed has ended, with `error` if it failed."""
        with self._condition:
            self._is_finished, self._error = True, self._error or error
            self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self.closed.set()
            self._condition.notify_all()


class Feed(ABC):
    """A live connector. Its constructor takes a SourceSpec and validates the settings, but opens no connection."""

    label: str
    identity: str | None = None
    initial_position: Any = None
    """A position that must be committed before `run` is called, such as a generated client id."""
    uses_model_names = False
    """Whether records use the model's column names instead of the source's."""
    resends_readings = False
    """Whether deliveries repeat recent readings, so that readings for closed steps are expected."""
    is_exclusive = False
    """Whether a received message is unavailable to other receivers. A preview does not run such a feed."""

    @abstractmethod
    def run(self, inbox: Inbox) -> None:
        """Put deliveries into `inbox` until the stream ends or `inbox.closed` is set, reconnecting as needed."""

    def get_diagnostic_hint(self) -> str | None:
        """Return the likely cause of missing readings, if it is known. Called from the reading thread."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the constructor's resources. Called only if `run` was never called."""
