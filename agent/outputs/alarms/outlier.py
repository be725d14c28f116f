"""Detects readings with a large prediction error."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from cofit.agent.outputs.alarms.base import AlarmChange, Detector
from cofit.common.readings import Floats, Steps

type OutlierReading = tuple[int, float, float | None]
"""The step and value of an outlier, and its prediction, which is None if the guard rejected the value."""
_CLEAR_DELAY_STEPS = 10  # An episode ends after the horizon plus this many steps without an outlier.
_WINDOW_LENGTH = 1024
_WARMUP_ERRORS = 48
_QUANTILE, _SIGMAS_AT_QUANTILE = 0.99, 2.576
_MIN_RESOLUTION_MULTIPLE = 3


@dataclass
class OutlierEpisodeDetector(Detector):
    """Raises one alarm for each episode of outliers.

    `scale` is the 99th percentile of recent absolute errors, converted to the standard deviation of a normal
    distribution. Heavy tails increase it.
    """

    checkpoint_layout: ClassVar = {
        "standing": "is_active",
        "sizes": "absolute_errors",
        "count": "error_count",
        "due": "next_update_count",
        "scale": "scale",
        "tick": "resolution",
        "reading": "last_value",
        "until": "clear_step",
    }

    absolute_errors: Floats = field(default_factory=lambda: np.empty(0))
    error_count: int = 0
    next_update_count: int = 0
    """The `error_count` at which `scale` is next estimated."""
    scale: float = math.inf
    resolution: float = math.inf
    """The smallest non-zero difference between consecutive values."""
    last_value: float = math.nan
    clear_step: int = 0
    """The step at which an active alarm is cleared."""

    def find_outliers(
        self, steps: Steps, actual: Floats, predicted: Floats, threshold: float, horizon: int
    ) -> list[OutlierReading]:
        """Update the scale, and return the `actual` values that are over `threshold` scales from `predicted`."""
        if not len(steps):
            return []
        absolute_errors, differences = np.abs(actual - predicted), np.abs(np.diff(actual, prepend=self.last_value))
        resolutions = np.minimum(np.minimum.accumulate(np.where(differences > 0, differences, np.inf)), self.resolution)
        self.last_value, self.resolution = float(actual[-1]), float(resolutions[-1])
        is_outlier = absolute_errors > np.maximum(
            threshold * self._update_scales(absolute_errors, horizon), _MIN_RESOLUTION_MULTIPLE * resolutions
        )
        is_outlier &= absolute_errors > 1e-9 * np.abs(actual)
        return list(
            zip(steps[is_outlier].tolist(), actual[is_outlier].tolist(), predicted[is_outlier].tolist(), strict=True)
        )

    def detect_changes(self, outliers: list[OutlierReading], current_step: int, horizon: int) -> list[AlarmChange]:
        """Return the alarm changes up to `current_step`. Each of `outliers` raises the alarm or extends it."""
        changes = []
        for step, value, expected in sorted(outliers, key=lambda outlier: outlier[0]):
            changes += self._clear_if_due(step) + self.set_active(True, step, value, expected)
            self.clear_step = step + horizon + _CLEAR_DELAY_STEPS
        return changes + self._clear_if_due(current_step)

    def _clear_if_due(self, current_step: int) -> list[AlarmChange]:
        return self.set_active(False, self.clear_step) if current_step >= self.clear_step else []

    def _update_scales(self, absolute_errors: Floats, horizon: int) -> Floats:
        """Record `absolute_errors`, and return the scale for each, estimated from earlier errors only."""
        history, previous_count = np.concatenate([self.absolute_errors, absolute_errors]), self.error_count
        scales = np.full(len(absolute_errors), self.scale)
        self.error_count += len(absolute_errors)
        # Errors less than one horizon apart are correlated, so a longer horizon needs a longer warm-up.
        self.next_update_count = self.next_update_count or _WARMUP_ERRORS + 4 * min(horizon - 1, _WINDOW_LENGTH)
        while self.next_update_count < self.error_count:
            recent = history[: len(self.absolute_errors) + self.next_update_count - previous_count][-_WINDOW_LENGTH:]
            rank = math.ceil(_QUANTILE * (len(recent) - 1))
            self.scale = float(np.partition(recent, rank)[rank]) / _SIGMAS_AT_QUANTILE
            scales[self.next_update_count - previous_count :] = self.scale
            self.next_update_count += min(self.next_update_count // 8, _WINDOW_LENGTH // 4)
        self.absolute_errors = history[-_WINDOW_LENGTH:].copy()
        return scales
