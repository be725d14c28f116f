"""Detects a column that repeats one value for much longer than it did before."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cofit.agent.outputs.alarms.base import AlarmChange, Detector
from cofit.common.readings import Floats, Steps

_MIN_TIMEOUT_STEPS = 24
_TIMEOUT_FACTOR = 4
_WARMUP_RUNS, _WARMUP_TIMEOUT_STEPS = 16, 100


@dataclass
class FrozenValueDetector(Detector):
    """Tracks the lengths of runs of equal values."""

    checkpoint_layout: ClassVar = {
        "standing": "is_active",
        "value": "value",
        "length": "run_length",
        "runs": "run_count",
        "longest": "max_run_length",
        "low": "min_value",
        "high": "max_value",
    }

    value: float = math.nan
    run_length: int = 0
    """The length of the current run, which repeats `value`."""
    run_count: int = 0
    max_run_length: int = 1
    """The length of the longest run that was neither frozen nor saturated."""
    min_value: float = math.inf
    max_value: float = -math.inf

    def detect_changes(
        self, steps: Steps, values: Floats, is_input: bool, configured_steps: int | None
    ) -> list[AlarmChange]:
        """Return the alarm changes for `values` at `steps`. `configured_steps` overrides the adaptive timeout.

        A run at the column's minimum or maximum is normal for an input, such as a saturated valve. For an output it is
        normal only at 0, such as solar power at night.
        """
        if not len(values):
            return []
        starts = np.flatnonzero(values != np.concatenate([[self.value], values[:-1]]))
        starts = np.concatenate([[-self.run_length], starts])
        lengths = np.diff(starts, append=len(values))
        changes, counted_until = [], 0
        for run_index in np.flatnonzero(lengths >= (configured_steps or _MIN_TIMEOUT_STEPS)).tolist():
            self._record_run_lengths(lengths[counted_until:run_index])
            start, length = int(starts[run_index]), int(lengths[run_index])
            value, earlier_values = float(values[start]) if run_index else self.value, values[: max(start, 0)]
            is_extreme = (
                not earlier_values.min(initial=self.min_value) < value < earlier_values.max(initial=self.max_value)
            )
            is_saturated = is_extreme and (is_input or value == 0)
            timeout_steps = self._get_timeout_steps(configured_steps)
            is_frozen = length >= timeout_steps and not is_saturated
            if is_frozen:
                changes += self.set_active(True, steps[max(start + timeout_steps - 1, 0)], value)
            counted_until = run_index + 1
            if counted_until < len(starts):
                changes += self.set_active(False, steps[start + length])
                self._record_run_lengths(np.array([1 if is_frozen or is_saturated else length]))
        self._record_run_lengths(lengths[counted_until:-1])
        self.value, self.run_length = float(values[-1]), int(lengths[-1])
        self.min_value, self.max_value = (
            min(self.min_value, float(values.min())),
            max(self.max_value, float(values.max())),
        )
        return changes

    def _get_timeout_steps(self, configured_steps: int | None) -> int:
        min_timeout = _MIN_TIMEOUT_STEPS if self.run_count > _WARMUP_RUNS else _WARMUP_TIMEOUT_STEPS
        return configured_steps or max(min_timeout, _TIMEOUT_FACTOR * self.max_run_length)

    def _record_run_lengths(self, lengths: Steps) -> None:
        self.run_count += len(lengths)
        self.max_run_length = int(lengths.max(initial=self.max_run_length))
