"""Down-weights the rows after a stream's start, a long run of missing outputs, a missing input or a jump.

Each event causes a filter transient that would bias the estimate. A row therefore has weight 1 / (1 + penalty), where
the penalty decays with the predictor's slowest pole.
"""

from copy import copy

import numpy as np
from numpy.typing import NDArray

from cofit.common.prediction_error.predictor import Predictor
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable

Flags = NDArray[np.bool_]
UNKNOWN_OUTPUT, FILLED_INPUT, JUMP = range(3)
"""Event types: an unknown output, as before the first step; a forward-filled input; and an outlier that was fed back,
which gives the next rows high leverage.
"""

_INITIAL_PENALTIES = np.array([[1e6], [1e4], [1e2]])
_MAX_POLE_RADIUS = 0.97
_MIN_PENALTY = 1e-3
_INFINITE_AGE = 1 << 40


class TransientWeighter(Checkpointable):
    """Tracks the age of each event type, and computes row weights from it."""

    checkpoint_layout = "_event_ages"

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._event_ages = np.array([0, _INFINITE_AGE, _INFINITE_AGE])
        """The number of steps since the last event of each type."""

    @property
    def is_steady(self) -> bool:
        """Whether all transients have decayed, so that every row has weight 1 until the next event."""
        return bool(self._event_ages.min() == _INFINITE_AGE)

    def preview_weights(self, theta: Floats, events: Flags, missing_outputs: Flags) -> Floats:
        """Return the weights that `weigh_rows` would return, without advancing the state."""
        return copy(self).weigh_rows(theta, events, missing_outputs)[1]

    def weigh_rows(self, theta: Floats, events: Flags, missing_outputs: Flags) -> tuple[Flags, Floats]:
        """Return (usable, weights) for the next steps, and advance the state. `events` has one row per event type."""
        if self.is_steady and not events.any():
            return ~missing_outputs, (~missing_outputs).astype(float)
        ages = count_steps_since_events(events, self._event_ages)
        # An output affects only later predictions; an input may affect the prediction of its own step.
        steps_past_window = np.column_stack([self._event_ages, ages[:, :-1]]) + 1 - max(self._predictor.memory)
        steps_past_window[JUMP] = ages[JUMP]
        usable = ~(missing_outputs | events[FILLED_INPUT] | (steps_past_window[:JUMP] <= 0).any(axis=0))
        decay = min(self._predictor.radius(theta), _MAX_POLE_RADIUS) ** 2
        penalty = (_INITIAL_PENALTIES * decay ** np.clip(steps_past_window, 0, 2000)).sum(axis=0)
        self._event_ages = (
            np.full(len(events), _INFINITE_AGE)
            if penalty[-1] < _MIN_PENALTY and not events[:, -1].any()
            else ages[:, -1]
        )
        return usable, usable / (1 + penalty * (penalty >= _MIN_PENALTY))


def count_steps_since_events(events: Flags, initial_ages: Steps) -> Steps:
    """Return the steps since the last True in each row of `events`. `initial_ages` applies just before column 0."""
    indices = np.arange(events.shape[1])
    ages: Steps = indices - np.maximum.accumulate(np.where(events, indices, -1 - initial_ages[:, None]), axis=1)
    return ages
