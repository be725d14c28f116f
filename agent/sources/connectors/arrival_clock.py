"""The clock that assigns timestamps to live readings on arrival."""

import logging
import time

log = logging.getLogger(__name__)
_WARNING_THRESHOLD = 1.0  # seconds


class ArrivalClock:
    """Wall-clock time that never decreases. Otherwise a clock adjustment would make each new reading late."""

    def __init__(self) -> None:
        self.offset = time.time() - time.monotonic()
        """The difference between this clock and `time.monotonic()`."""
        self._has_warned = False

    def get_time(self) -> float:
        """Return the current time in seconds since 1970, and warn once if the system clock is behind it."""
        wall_time = time.time()
        now = self.advance_to(wall_time)
        if now - time.time() > _WARNING_THRESHOLD and not self._has_warned:
            self._has_warned = True
            log.warning(
                "this machine's clock was set back by %.0f s; arrivals are timed as if it was not", now - wall_time
            )
        return now

    def advance_to(self, timestamp: float) -> float:
        """Move the clock forward to `timestamp` if it is behind, and return the current time."""
        monotonic_time = time.monotonic()
        self.offset = max(self.offset, timestamp - monotonic_time)
        return monotonic_time + self.offset
