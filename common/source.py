"""The interface between an agent and its source of readings."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings

BATCH_STEPS = 4096


@dataclass(frozen=True, slots=True)
class Batch:
    """At most BATCH_STEPS readings, all later than the previous batch. Steps are relative to the source's start."""

    readings: Readings
    position: Any
    """The state needed to resume after this batch, serializable by `pack_state`. It is journaled with the readings."""
    dropped: dict[str, int] = field(default_factory=dict)
    """The count of rows or values dropped since the previous batch, by reason."""
    ended: bool = False


class Source(Protocol):
    """Opened with the position of the last journaled batch, or None. Invalid input raises InputError."""

    @property
    def metadata(self) -> SourceMetadata: ...

    def read(self) -> Batch:
        """Return the next batch. It runs in a worker thread, and a live source blocks until a batch is available.

        Each call implies that the previous batch is committed, so the source may acknowledge it.
        """

    def close(self) -> None:
        """Close files and connections. May be called from another thread while `read` blocks."""
