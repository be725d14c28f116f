"""Converts a source's batches to the readings that are written to the journal."""

import logging
from collections import Counter
from typing import Any, ClassVar

from cofit.agent.core.effects import SetAsideValue
from cofit.agent.guard import Guard
from cofit.common.config.model import ModelConfig
from cofit.common.models import is_lagged_model
from cofit.common.readings import Readings
from cofit.common.source import Batch
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

log = logging.getLogger(__name__)
_MAX_WARNINGS_PER_COLUMN = 3


class Ingestor(Checkpointable):
    """Runs the guard on each batch, and tracks the source position and the counts of dropped values."""

    checkpoint_layout: ClassVar[CheckpointLayout] = {
        "position": "position",
        "supplied": "ingested_until",
        "stream": "stream",
        "dropped": "dropped_counts",
        "set_aside": "set_aside_counts",
        "guard": "_guard_state",
    }

    def __init__(self, name: str, config: ModelConfig, state: Any, *, live: bool = False) -> None:
        self.position: Any = None
        self.ingested_until = 0
        """Every reading before this step has been journaled."""
        self.stream: str | None = None
        # The checkpoint refers to these two dictionaries, so they are replaced and never modified in place.
        self.dropped_counts: dict[str, int] = {}
        self.set_aside_counts: dict[str, int] = {}
        self.last_set_aside: list[SetAsideValue] = []
        """The values that the guard removed from the latest batch."""
        self.newest_step = -1
        """The last step received from the source in this incarnation. The guard may still be buffering it."""
        self.ended = False  # not stored, because a file may grow between runs
        self._name, self._config, self._is_live = name, config, live
        self._guard: Guard | None = None
        self.set_state(state or {})

    def get_state(self) -> Any:
        """Return the checkpoint, which has the key `guard` only while a guard is in use."""
        state = super().get_state()
        if self._guard is None:
            del state["guard"]
        return state

    @property
    def _guard_state(self) -> Any:
        return None if self._guard is None else self._guard.get_state()

    @_guard_state.setter
    def _guard_state(self, state: Any) -> None:
        self._guard = self._create_guard(state)

    @property
    def has_readings(self) -> bool:
        """True once the source has produced a reading or ended. Before that, a live source may have no time grid."""
        return self.ingested_until > 0 or self.newest_step >= 0 or self.ended

    def ingest_batch(self, batch: Batch) -> Readings:
        """Return the screened readings that are ready after `batch`, and update the position and the counts."""
        readings, self.last_set_aside = batch.readings, []
        if len(readings):
            self.newest_step = int(readings.steps[-1])
        if self._config.guard:
            if self._guard is None:
                self._guard = self._create_guard(None)
            readings = self._screen_readings(self._guard, readings, batch.ended)
        elif self._guard is not None:
            # The guard was disabled between runs: flush the readings that it has buffered.
            buffered = self._screen_readings(self._guard, readings[:0], has_ended=True)
            readings, self._guard = Readings.concatenate_all([buffered, readings]), None
        self.position, self.ended = batch.position, batch.ended
        if batch.dropped:
            counts = Counter(self.dropped_counts)
            counts.update(batch.dropped)
            self.dropped_counts = dict(counts)
        if len(readings):
            self.ingested_until = int(readings.steps[-1]) + 1
        return readings

    def _create_guard(self, state: Any) -> Guard:
        config = self._config
        is_lagged = is_lagged_model(config)
        return Guard(
            len(config.outputs),
            len(config.inputs),
            lagged=is_lagged,
            feedthrough=0 in config.delays,
            live=self._is_live,
            state=state,
        )

    def _screen_readings(self, guard: Guard, readings: Readings, has_ended: bool) -> Readings:
        readings, outliers = guard.screen_readings(readings, ended=has_ended)
        self.last_set_aside += outliers
        for step, column_index, value in outliers:
            column = self._config.columns[column_index]
            count = self.set_aside_counts.get(column, 0) + 1
            self.set_aside_counts = self.set_aside_counts | {column: count}
            if count <= _MAX_WARNINGS_PER_COLUMN:
                log.warning("%s: set aside %s = %g at step %d as a sensor fault", self._name, column, value, step)
        return readings
