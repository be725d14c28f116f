"""Sends overdue heartbeats in a process with many agents, where one event loop iteration can take seconds."""

import time
from collections.abc import Callable

_MIN_CHECK_INTERVAL = 0.05  # seconds


class HeartbeatScheduler:
    """Shared by all agents of one process."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[float], None]] = []
        """Each takes the monotonic time, and sends one agent's heartbeat if it is overdue."""
        self._next_check_time = 0.0

    def send_overdue_heartbeats(self) -> None:
        """Run the callbacks, rate-limited. Call this between work items: a timer would queue behind all of them."""
        if (now := time.monotonic()) >= self._next_check_time:
            for callback in self.callbacks:
                callback(now)
            self._next_check_time = time.monotonic() + _MIN_CHECK_INTERVAL
