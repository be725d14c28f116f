"""A source that replays in-memory readings."""

from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings
from cofit.common.source import BATCH_STEPS, Batch


class ArraySource:
    def __init__(self, readings: Readings, position: int | None = None, batch_steps: int = BATCH_STEPS) -> None:
        self.metadata = SourceMetadata(length=int(readings.steps[-1]) + 1 if len(readings) else 0)
        self._readings = readings
        self._position = position or 0
        self._batch_steps = batch_steps

    def read(self) -> Batch:
        readings = self._readings[self._position : self._position + self._batch_steps]
        self._position += len(readings)
        return Batch(readings, self._position, ended=self._position == len(self._readings))

    def close(self) -> None:
        pass
