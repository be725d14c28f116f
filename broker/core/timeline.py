"""Aligns the agents' sources with the network's steps."""

from collections.abc import Sequence

from cofit.common.config.network_file import NetworkFile
from cofit.common.config.values import format_duration
from cofit.common.errors import InputError
from cofit.common.models import is_lagged_model
from cofit.common.protocol.messages import Status
from cofit.common.protocol.source_metadata import SourceMetadata

_MAX_START_LEAD = 86_400.0
"""A live source that starts more seconds than this ahead of the network is assumed to have a wrong clock."""


class Timeline:
    """The network's step interval and origin, chosen according to `network.align`."""

    def __init__(self, config: NetworkFile) -> None:
        self.interval: float | None = None
        self.origin: float | None = None
        """The timestamp of network step 0; None unless sources are aligned by timestamp."""
        self._alignment = config.network.align
        self._requires_equal_intervals = is_lagged_model(config.model) or self._alignment == "time"
        self._interval_source_name = ""

    def register_source(self, name: str, metadata: SourceMetadata) -> None:
        """Set `interval` from the first `metadata` that has one.

        Raises InputError if the source of agent `name` can't be aligned with the network's steps.
        """
        if self._alignment == "time" and metadata.start is None and metadata.length:
            raise InputError(f'network.align: "time" needs timestamps, and {name} has none; set source.time')
        if metadata.interval is None:
            return
        if self.interval is None:
            self.interval, self._interval_source_name = metadata.interval, name
        if self._requires_equal_intervals and not self._has_network_interval(metadata):
            raise InputError(
                f"{name} has a reading every {format_duration(metadata.interval)} and {self._interval_source_name} "
                f"every {format_duration(self.interval)}, but lags require equal intervals; resample both with "
                f'source.step = "{format_duration(max(metadata.interval, self.interval))}" (--step)'
            )

    def choose_origin(self, statuses: Sequence[Status]) -> None:
        """Set `origin` to the earliest start in `statuses`, or recover it from an offset that is already in use."""
        timestamped = [status for status in statuses if status.source.start is not None]
        if self.origin is not None or not timestamped or self._alignment == "start":
            return
        if not all(self._has_network_interval(status.source) for status in timestamped):
            return
        spans = sorted(self._compute_time_span(status.source) for status in timestamped)
        if self._alignment == "auto" and not _has_continuous_coverage(spans):
            return
        assigned = [status for status in timestamped if status.offset is not None]
        if assigned:
            self.origin = self._compute_time_span(assigned[0].source)[0] - (assigned[0].offset or 0) * (
                self.interval or 0
            )
        else:
            self.origin = spans[0][0]

    def compute_offset(
        self, metadata: SourceMetadata, network_step: int, total_steps: int | None, has_readings: bool
    ) -> int | None:
        """Return the network step of the source's step 0, for a source that joins at `network_step`.

        Returns None for a live source that has no readings yet.
        """
        if metadata.start is None:
            return (network_step if has_readings else None) if metadata.live else 0
        if self.origin is None or self.interval is None or not self._has_network_interval(metadata):
            return network_step if metadata.live else 0
        offset = round((metadata.start - self.origin) / self.interval)
        if self._alignment == "time":
            return offset
        if metadata.live:
            return (
                offset
                if (offset - network_step) * self.interval < max(_MAX_START_LEAD, 10 * self.interval)
                else network_step
            )
        has_overlap = offset + (metadata.length or 0) > 0 and (total_steps is None or offset < total_steps)
        return offset if has_overlap else 0

    def _has_network_interval(self, metadata: SourceMetadata) -> bool:
        return metadata.interval is not None and abs(metadata.interval / (self.interval or 1) - 1) < 1e-6

    def _compute_time_span(self, metadata: SourceMetadata) -> tuple[float, float]:
        start = metadata.start or 0.0
        return start, float("inf") if metadata.length is None else start + metadata.length * (metadata.interval or 0)


def _has_continuous_coverage(spans: list[tuple[float, float]]) -> bool:
    """Return whether each of the sorted (start, end) `spans` overlaps an earlier one."""
    covered_until = spans[0][1]
    for start, end in spans[1:]:
        if start >= covered_until:
            return False
        covered_until = max(covered_until, end)
    return True
