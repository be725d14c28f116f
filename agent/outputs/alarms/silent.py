"""Detects a column that has stopped reporting values."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cofit.agent.outputs.alarms.base import AlarmChange, Detector
from cofit.common.readings import Steps

_MIN_TIMEOUT_STEPS = 10
_TIMEOUT_PER_MISSING_STEP = 20  # With Poisson arrivals, a gap this long has a probability of about e^-20.
_WARMUP_VALUES, _WARMUP_TIMEOUT_STEPS = 8, 100


@dataclass
class SilenceDetector(Detector):
    """Raises an alarm after a gap that is long relative to the column's mean gap."""

    checkpoint_layout: ClassVar = {
        "standing": "is_active",
        "last": "last_step",
        "count": "value_count",
        "span": "gap_sum",
    }

    last_step: int | None = None
    """The step of the last value."""
    value_count: int = 0
    gap_sum: int = 0
    """The sum of the gaps before the `value_count` values, each clipped to the timeout that applied to it."""

    def get_timeout_steps(self, configured_steps: int | None) -> int:
        """Return the number of steps without a value that raises the alarm: `configured_steps`, if it is set."""
        if configured_steps or self.value_count < _WARMUP_VALUES:
            return configured_steps or _WARMUP_TIMEOUT_STEPS
        return round(_MIN_TIMEOUT_STEPS + _TIMEOUT_PER_MISSING_STEP * (self.gap_sum / self.value_count - 1))

    def detect_changes(
        self, steps: Steps, first_step: int, current_step: int, configured_steps: int | None
    ) -> list[AlarmChange]:
        """Return the alarm changes from `first_step` to `current_step`, given the `steps` that have a value."""
        changes: list[AlarmChange] = []
        if self.last_step is None:
            self.last_step = first_step - 1
        if len(steps):
            changes += self.set_active(False, steps[0]) if self.is_active else []
            gaps, counted_until = np.diff(steps, prepend=self.last_step), 0
            for index in np.flatnonzero(gaps > (configured_steps or _MIN_TIMEOUT_STEPS)).tolist():
                self._record_gaps(gaps[counted_until:index])
                timeout_steps, counted_until = self.get_timeout_steps(configured_steps), index + 1
                if gaps[index] > timeout_steps and (index or not changes):
                    changes += self.set_active(True, steps[index] - gaps[index] + timeout_steps)
                    changes += self.set_active(False, steps[index])
                self._record_gaps(np.minimum(gaps[index:counted_until], timeout_steps))
            self._record_gaps(gaps[counted_until:])
            self.last_step = int(steps[-1])
        if current_step >= (alarm_step := self.last_step + self.get_timeout_steps(configured_steps)):
            changes += self.set_active(True, alarm_step)
        return changes

    def _record_gaps(self, gaps: Steps) -> None:
        self.value_count += len(gaps)
        self.gap_sum += int(gaps.sum())
