"""The mapping from rounds to replayed steps, and a monotonic clock that ignores process suspensions."""

from bisect import bisect_left
from functools import lru_cache
from typing import Literal

_MAX_STRIDE = 4096


def compute_auto_stride(step_count: int, forgetting: float) -> int:
    """Return the steps per round after `step_count` steps, for the given `forgetting` factor.

    The stride is small enough that an estimate that is one round old predicts about as well as a current one.
    """
    forgetting_limit = 0.05 / (1 - forgetting) if forgetting < 1 else _MAX_STRIDE
    return max(1, min(step_count // 100, int(forgetting_limit), _MAX_STRIDE))


class StepClock:
    """Round k learns the steps in [get_first_step(k), get_first_step(k + 1)), identically in every process."""

    def __init__(self, steps_per_round: int | Literal["auto"], forgetting: float, total_steps: int | None) -> None:
        self.total_steps = total_steps
        self._ramp_starts, self._stride = (
            _compute_stride_ramp(forgetting) if steps_per_round == "auto" else ([0], steps_per_round)
        )

    def get_first_step(self, round_index: int) -> int:
        """Return the first step of round `round_index`, at most `total_steps`."""
        rounds_after_ramp = round_index - len(self._ramp_starts) + 1
        step = (
            self._ramp_starts[-1] + rounds_after_ramp * self._stride
            if rounds_after_ramp > 0
            else self._ramp_starts[round_index]
        )
        return step if self.total_steps is None else min(step, self.total_steps)

    def count_rounds(self, step_count: int) -> int:
        """Return the number of rounds that cover `step_count` steps."""
        if step_count <= self._ramp_starts[-1]:
            return bisect_left(self._ramp_starts, step_count)
        return len(self._ramp_starts) - 1 - (self._ramp_starts[-1] - step_count) // self._stride

    def is_past_end(self, round_index: int) -> bool:
        return self.get_first_step(round_index) == self.total_steps


@lru_cache(maxsize=8)
def _compute_stride_ramp(forgetting: float) -> tuple[list[int], int]:
    """Return the first steps of the rounds in which the automatic stride grows, and the final stride."""
    first_steps, max_stride = [0], compute_auto_stride(1 << 62, forgetting)
    while (stride := compute_auto_stride(first_steps[-1], forgetting)) < max_stride:
        first_steps.append(first_steps[-1] + stride)
    return first_steps, max_stride


class SuspendAwareClock:
    """A clock that advances by at most `max_increment` seconds per update.

    A process suspension or a clock jump therefore doesn't make peers time out.
    """

    def __init__(self, max_increment: float) -> None:
        self.now = 0.0
        self._max_increment = max_increment
        self._last_clock: float | None = None

    def update(self, clock: float) -> None:
        """Advance `now` by the time since the previous value of `clock`."""
        if self._last_clock is not None:
            self.now += min(max(clock - self._last_clock, 0.0), self._max_increment)
        self._last_clock = clock

    def get_delay_until(self, deadline: float) -> float:
        """Return the seconds until `deadline`, plus a microsecond so that rounding can't fire the timer early."""
        return deadline - self.now + 1e-6 if deadline > self.now else 0.0
