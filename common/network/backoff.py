"""Exponential backoff between attempts to reach an unavailable service."""

import logging
import random
import threading

MIN_DELAY, MAX_DELAY = 0.25, 30.0  # seconds

log = logging.getLogger(__name__)


class Backoff:
    """The retry delay for the service named `label`. Setting `stop` interrupts a wait."""

    def __init__(self, label: str, stop: threading.Event) -> None:
        self._label = label
        self._stop = stop
        self._delay = MIN_DELAY
        self._last_error: str | None = None

    def wait_after_failure(self, error: object) -> None:
        """Log `error` if it differs from the last one, sleep for the current delay, and double the delay."""
        if str(error) != self._last_error and not self._stop.is_set():
            log.warning("%s: %s; retrying", self._label, error)
        self._last_error = str(error)
        # Jitter keeps agents that lost the same server from reconnecting simultaneously.
        self._stop.wait(self._delay * random.uniform(0.5, 1))
        self._delay = min(2 * self._delay, MAX_DELAY)

    def record_success(self) -> None:
        """Reset the delay, and log the recovery if the last attempt failed."""
        if self._last_error is not None:
            log.info("%s: recovered", self._label)
        self._delay, self._last_error = MIN_DELAY, None
