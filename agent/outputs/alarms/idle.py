"""Measures how long a live source has sent nothing. No reading arrives in that case, so it uses the wall clock."""

_MIN_IDLE_SECONDS = 30.0  # A shorter gap is treated as network delay.
_WARMUP_ARRIVALS = 8


class IdleTimer:
    """Tracks the arrival times of a live source's readings, starting at time `now`."""

    def __init__(self, now: float) -> None:
        self._last_arrival_time, self._last_step = now, -1
        self._arrival_count = 0
        self._max_recent_gap = 0.0  # In seconds. It spans many steps for a source that sends in bursts.

    def count_idle_steps(self, last_step: int, now: float, interval: float | None, is_strict: bool) -> int:
        """Return the number of steps of `interval` seconds between the arrival of `last_step` and time `now`.

        Unless `is_strict`, return 0 for a gap that is typical of this source.
        """
        idle_seconds = now - self._last_arrival_time
        if last_step != self._last_step:
            self._max_recent_gap = max(idle_seconds, 0.9 * self._max_recent_gap) if self._arrival_count else 0.0
            self._last_arrival_time, self._last_step, self._arrival_count = now, last_step, self._arrival_count + 1
            return 0
        if not is_strict and idle_seconds < max(_MIN_IDLE_SECONDS, 3 * self._max_recent_gap):
            return 0
        step_seconds = interval or (self._max_recent_gap if self._arrival_count >= _WARMUP_ARRIVALS else 0.0)
        return int(idle_seconds / step_seconds) if step_seconds else 0
