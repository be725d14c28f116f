"""The arguments with which every connector is opened."""

from dataclasses import dataclass
from typing import Any

from cofit.common.config.source import SourceConfig


@dataclass(frozen=True, slots=True)
class SourceSpec:
    """Which source to open, for which agent, and where to resume."""

    config: SourceConfig
    columns: list[str]
    """The model's outputs, then its inputs."""
    agent_name: str
    position: Any = None
    """The last committed position of the source or feed that receives this spec, or None on the first start."""
    preview_seconds: float | None = None
    """If set, a live source ends after this time, and acknowledges and consumes nothing."""

    @property
    def is_preview(self) -> bool:
        return self.preview_seconds is not None
