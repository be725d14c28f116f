"""The column means of a site and its peers over common ranges of steps, derived from their snapshots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cofit.agent.core.effects import SiteTotals
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable

_MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 16, 256  # in steps; bounds of the minimum, as snapshots may be further apart
_BLOCKS_PER_HISTORY = 48
_MAX_BLOCKS = 128
_MAX_OPEN_BLOCKS = 4  # beyond this, a block closes without the peers that lag
_MAX_SEGMENTS = 512  # per site, while this site learns no rows
_MIN_COVERAGE = 0.75  # the fraction of a block's steps at which a site needs a row
_MAX_SEGMENT_SPAN = 2  # the length of the segments that overlap a block, relative to the block's


class _Segment(NamedTuple):
    """A site's rows between two consecutive snapshots. It is checkpointed as a list."""

    start_step: int
    stop_step: int
    row_count: float
    mean: Floats


@dataclass
class PeerBlocks(Checkpointable):
    """Blocks of steps that end at this site's snapshots, with each site's column means over them."""

    names: list[str] = field(default_factory=list)
    """This site, then its peers."""
    bounds: Steps = field(default_factory=lambda: np.empty(0, np.int64))
    """Block k covers the steps in [bounds[k], bounds[k + 1])."""
    means: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))
    """By closed block, site and column. NaN where a site has too few rows."""
    totals: dict[str, Any] = field(default_factory=dict)
    """The latest SiteTotals of each site."""
    segments: dict[str, list[Any]] = field(default_factory=dict)
    """Each site's segments after the last closed block."""

    def add_totals(self, sites: Sequence[SiteTotals], forgetting: float) -> None:
        """Add the rows that are new in `sites`, which has this site first."""
        self._select_sites([site.name for site in sites], len(sites[0].mean))
        for site in sites:
            previous = SiteTotals(*self.totals[site.name]) if site.name in self.totals else None
            if previous and previous.series == site.series:
                if site.step <= previous.step:
                    continue
                previous_weight = previous.weight * forgetting ** (site.step - previous.step)
                if (weight := site.weight - previous_weight) > 0:
                    mean = site.mean + (site.mean - previous.mean) * previous_weight / weight
                    segment = [previous.step, site.step, site.row_count - previous.row_count, mean]
                    self.segments = self.segments | {
                        site.name: [*self.segments.get(site.name, [])[-_MAX_SEGMENTS:], segment]
                    }
            self.totals = self.totals | {site.name: list(site)}
        if not len(self.bounds) or sites[0].step - self.bounds[-1] >= self.min_block_length:
            self.bounds = np.append(self.bounds, sites[0].step)

    @property
    def min_block_length(self) -> int:
        """The number of steps that the next block needs. It grows with the history."""
        history_length = int(self.bounds[-1] - self.bounds[0])
        return min(max(history_length // _BLOCKS_PER_HISTORY, _MIN_BLOCK_LENGTH), _MAX_BLOCK_LENGTH)

    @property
    def output_std(self) -> Floats:
        """The standard deviation of each of this site's outputs."""
        return SiteTotals(*self.totals[self.names[0]]).output_std

    @property
    def closed_bounds(self) -> Steps:
        return self.bounds[: len(self.means) + 1]

    @property
    def has_complete_block(self) -> bool:
        """True if every peer's snapshots cover the oldest open block, or too many blocks are open."""
        if (open_count := len(self.bounds) - 1 - len(self.means)) < 1:
            return False
        stop_step = self.bounds[len(self.means) + 1]
        return open_count > _MAX_OPEN_BLOCKS or all(
            SiteTotals(*site).step >= stop_step for site in self.totals.values()
        )

    def close_block(self) -> None:
        """Append the means of the oldest open block, and drop the oldest closed block beyond _MAX_BLOCKS."""
        start_step, stop_step = self.bounds[len(self.means) : len(self.means) + 2].tolist()
        segments = {name: [_Segment(*segment) for segment in self.segments.get(name, [])] for name in self.names}
        means = np.full(self.means.shape[1:], np.nan)
        for index, name in enumerate(self.names):
            means[index] = _compute_range_mean(segments[name], start_step, stop_step)
        self.segments = {
            name: [list(segment) for segment in segments[name] if segment.stop_step > stop_step] for name in self.names
        }
        self.means = np.concatenate([self.means, means[None]])
        if len(self.means) > _MAX_BLOCKS:
            self.bounds, self.means = self.bounds[1:], self.means[1:]

    def _select_sites(self, names: list[str], column_count: int) -> None:
        """Keep the history of the sites in `names`, and drop that of the others."""
        if names == self.names:
            return
        means = np.full((len(self.means), len(names), column_count), np.nan)
        for index, name in enumerate(names):
            if name in self.names:
                means[:, index] = self.means[:, self.names.index(name)]
        self.names, self.means = names, means
        self.totals = {name: totals for name, totals in self.totals.items() if name in names}


def _compute_range_mean(segments: Sequence[_Segment], start_step: int, stop_step: int) -> Floats | float:
    """Return the mean over [start_step, stop_step), or NaN if `segments` cover too little of it or far more."""
    overlapping = [segment for segment in segments if segment.start_step < stop_step and segment.stop_step > start_step]
    if not overlapping:
        return np.nan
    starts, stops, row_counts, means = map(np.array, zip(*overlapping, strict=True))
    weights = row_counts * (np.minimum(stops, stop_step) - np.maximum(starts, start_step)) / (stops - starts)
    length = stop_step - start_step
    if weights.sum() < _MIN_COVERAGE * length or stops[-1] - starts[0] > _MAX_SEGMENT_SPAN * length:
        return np.nan
    mean: Floats = weights @ means / weights.sum()
    return mean
