"""Delivers one stream from the outbox to one destination, in order."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol

from cofit.agent.outputs.delivery.outbox import Cursor, Outbox
from cofit.agent.outputs.records.streams import RecordValues
from cofit.common.errors import RunError
from cofit.common.network.backoff import Backoff

MAX_PENDING_RECORDS = 1_000_000
"""The maximum number of records that are retained for a failing destination."""

log = logging.getLogger(__name__)


class Destination(Protocol):
    """A file or topic that receives the records of one stream. `label` identifies its cursor."""

    label: str
    max_batch_size: int
    """The maximum number of records in one call of `send`."""

    def send(self, records: list[RecordValues], attempt: Any, save_attempt: Callable[[Any], None]) -> None:
        """Deliver `records`, or raise OSError, after which the same records are sent again.

        `save_attempt` stores a value durably. A retry of the same records, also after a crash, receives it as
        `attempt`.
        """

    def close(self) -> None: ...


class DeliveryWorker:
    """Sends the records of `stream` after `cursor` to `destination`, and retries failures with backoff."""

    def __init__(self, outbox: Outbox, stream: str, destination: Destination, cursor: Cursor) -> None:
        self._outbox, self._stream, self._destination, self._cursor = outbox, stream, destination, cursor
        self._stop, self._records_available = threading.Event(), threading.Event()
        self._is_failing = False
        self._thread = threading.Thread(target=self._run_delivery_loop, name="cofit-output", daemon=True)

    @property
    def pending_count(self) -> int:
        return self._outbox.last_serials[self._stream] - self._cursor.serial

    @property
    def is_busy(self) -> bool:
        """Whether records are pending and the destination is not failing."""
        return self.pending_count > 0 and not self._is_failing

    @property
    def overdue_count(self) -> int:
        """The number of pending records if the destination is failing, otherwise 0."""
        return self.pending_count if self._is_failing else 0

    def deliver_pending(self) -> None:
        """Deliver all pending records in the calling thread, or raise RunError."""
        try:
            while self.pending_count:
                self._deliver_batch()
        except OSError as error:
            raise RunError(f"{self._destination.label}: can't deliver: {error.strerror or error}") from None

    def start(self) -> None:
        """Start the thread that delivers records after each `notify_pending`."""
        self._thread.start()

    def notify_pending(self) -> None:
        self._records_available.set()

    def close(self) -> None:
        self._stop.set()
        self._records_available.set()
        self._destination.close()
        if self.pending_count and self._thread.ident:
            log.warning(
                "%s: %s %s were not delivered; they remain in the state directory, unless it is temporary",
                *(self._destination.label, f"{self.pending_count:,}", self._stream),
            )

    def _run_delivery_loop(self) -> None:
        backoff = Backoff(self._destination.label, self._stop)
        while not self._stop.is_set():
            try:
                if self._is_failing:
                    self._drop_oldest_records()
                if self.pending_count:
                    self._deliver_batch()
                    self._is_failing = False
                    backoff.record_success()
                else:
                    self._records_available.wait()
                    self._records_available.clear()
            except (OSError, RunError) as error:
                self._is_failing = True
                backoff.wait_after_failure(f"can't deliver: {getattr(error, 'strerror', None) or error}")

    def _deliver_batch(self) -> None:
        serial, interrupted_attempt = self._cursor
        record_count, attempt = interrupted_attempt or (self._destination.max_batch_size, None)
        records = self._outbox.read_records_after(self._stream, serial, record_count)
        self._destination.send(records, attempt, lambda value: self._save_cursor(Cursor(serial, [len(records), value])))
        self._save_cursor(Cursor(records[-1][1]))

    def _drop_oldest_records(self) -> None:
        """If more than MAX_PENDING_RECORDS are pending, skip the oldest, down to 90% of that limit."""
        if self.pending_count > MAX_PENDING_RECORDS:
            dropped_count = self.pending_count - MAX_PENDING_RECORDS * 9 // 10
            self._save_cursor(Cursor(self._cursor.serial + dropped_count))
            log.error(
                "%s: too many records are pending; gave up the oldest %d %s",
                self._destination.label,
                dropped_count,
                self._stream,
            )

    def _save_cursor(self, cursor: Cursor) -> None:
        self._outbox.save_cursor(self._stream, self._destination.label, cursor)
        self._cursor = cursor
