"""The base class of the alarm detectors."""

from dataclasses import dataclass
from typing import NamedTuple

from cofit.common.storage.checkpoint import Checkpointable


class AlarmChange(NamedTuple):
    """An alarm is raised or cleared at `step`."""

    step: int
    is_raised: bool
    value: float | None = None
    """The faulty value, or the magnitude of a drift."""
    expected: float | None = None


@dataclass
class Detector(Checkpointable):
    """Monitors one column. Its results don't depend on how the stream is split into batches."""

    is_active: bool = False

    def set_active(
        self, is_active: bool, step: float, value: float | None = None, expected: float | None = None
    ) -> list[AlarmChange]:
        """Set the alarm state at `step`, and return the change as a list that is empty if the state is the same."""
        if is_active == self.is_active:
            return []
        self.is_active = is_active
        return [AlarmChange(int(step), is_active, value, expected)]
