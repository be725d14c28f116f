"""A source that reads a whole table when it is opened, resamples it, and returns it in batches from a spool."""

import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import astuple
from itertools import compress
from typing import Any

import numpy as np

from cofit.agent.sources.formats.spool import Spool
from cofit.agent.sources.resampling.grid import (
    ForwardFiller,
    Grid,
    choose_grid,
    compute_means,
    convert_to_totals,
    find_isolated_timestamps,
    get_hold_durations,
    sum_by_step,
)
from cofit.agent.sources.resampling.spool import sort_by_timestamp
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Floats, Readings
from cofit.common.source import BATCH_STEPS, Batch
from cofit.common.storage.checkpoint import Checkpointable

MAX_GAPS = 50_000_000
"""The limit on steps without a reading, since a replay spends time on every step."""
_INTERVAL_SAMPLE_SIZE = 1 << 16

log = logging.getLogger(__name__)


class ReplaySource(Checkpointable):
    """Replays `blocks` of rows (timestamp, values) in the table's order, and counts discarded rows in `dropped`."""

    checkpoint_layout = {
        "lines": "_next_index",
        "checked": "_checksummed_count",
        "checksum": "_checksum",
        "grid": "_grid_fields",
        "dropped": "_reported_drops",
    }

    def __init__(
        self,
        blocks: Iterable[Floats],
        dropped: Counter[str],
        config: SourceConfig,
        columns: list[str],
        label: str,
        position: Any = None,
    ) -> None:
        self._spool = Spool(1 + len(columns))
        self._dropped = dropped
        self._grid: Grid | None = None
        hold_durations = get_hold_durations(config, columns, label, bool(config.time))
        if position is not None and not (isinstance(position, dict) and "checksum" in position):
            raise _create_changed_error(label, "this agent read another kind of source before")
        blocks = _warn_empty_columns(blocks, columns, label)
        if config.time:
            with closing(sort_by_timestamp(self._count_input_rows(blocks), self._spool.width)) as sorted_rows:
                if not len(sorted_rows):
                    raise _create_empty_error(label, dropped)
                dropped["duplicate stamp"] -= len(sorted_rows)
                _warn_duplicates(dropped["duplicate stamp"], len(sorted_rows), label)
                dropped["stray stamp"] += _drop_isolated_rows(sorted_rows, label)
                identity = repr(float(sorted_rows.read_rows(0, 1)[0, 0]))
                self._grid = _restore_grid(position, config, label) or _infer_grid(sorted_rows, config.step)
                self._resample_rows(sorted_rows, self._grid, ForwardFiller(hold_durations, self._grid.interval), label)
        elif config.step:
            raise InputError(f"{label}: `step` needs timestamps; set `time` to their column")
        else:
            identity = ""
            for block in blocks:
                self._spool.append_rows(np.column_stack([len(self._spool) + np.arange(len(block)), block[:, 1:]]))
            if not len(self._spool):
                raise _create_empty_error(label, dropped)
        self.metadata = SourceMetadata(
            identity=identity,
            start=self._grid.start if self._grid else None,
            interval=self._grid.interval if self._grid else None,
            length=int(self._spool.read_rows(len(self._spool) - 1, len(self._spool))[0, 0]) + 1,
        )
        self._next_index, self._checksummed_count, self._checksum = 0, 0, 0
        self._reported_drops: dict[str, int] = {}
        if position is not None:
            self._restore_position(position, label)

    def read(self) -> Batch:
        rows = self._spool.read_rows(self._next_index, self._next_index + BATCH_STEPS)
        self._next_index += len(rows)
        # The last row is excluded from the checksum, because a growing file may extend its last step or line.
        checksummed_count = min(self._next_index, len(self._spool) - 1)
        self._checksum = _compute_checksum(
            [self._spool.read_rows(self._checksummed_count, checksummed_count)], self._checksum
        )
        self._checksummed_count = checksummed_count
        dropped, self._reported_drops = self._dropped - Counter(self._reported_drops), dict(+self._dropped)
        readings = Readings(rows[:, 0].astype(np.int64), rows[:, 1:].copy())
        return Batch(readings, self.get_state(), dict(dropped), ended=self._next_index == len(self._spool))

    def close(self) -> None:
        self._spool.close()

    @property
    def _grid_fields(self) -> list[Any] | None:
        return list(astuple(self._grid)) if self._grid else None

    @_grid_fields.setter
    def _grid_fields(self, _fields: list[Any] | None) -> None:
        """Do nothing: the constructor needs the stored grid earlier, and restores it with `_restore_grid`."""

    def _count_input_rows(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        """Yield `blocks`, and count every row as a duplicate. The caller subtracts the number of unique rows."""
        for block in blocks:
            self._dropped["duplicate stamp"] += len(block)
            yield block

    def _resample_rows(self, sorted_rows: Spool, grid: Grid, filler: ForwardFiller, label: str) -> None:
        """Average `sorted_rows` per step of `grid`, forward-fill with `filler`, and append the result to the spool."""
        first_timestamp, last_timestamp = (
            float(sorted_rows.read_rows(row, row + 1)[0, 0]) for row in (0, len(sorted_rows) - 1)
        )
        if grid.compute_steps(first_timestamp) < 0:
            raise _create_changed_error(label, "it now has rows from before those that this agent has learned")
        if not grid.compute_steps(last_timestamp) < len(sorted_rows) + MAX_GAPS:
            raise InputError(
                f"{label}: with a step of {grid.interval:g} s, its timestamps leave more than {MAX_GAPS:,} gaps; "
                "correct the first or last timestamp, raise `step`, or split the file at the gaps"
            )
        open_step_totals = np.empty((0, 2 * sorted_rows.width - 1))
        for start in range(0, len(sorted_rows), block_size := min(sorted_rows.block_rows, 4 * BATCH_STEPS)):
            rows = sorted_rows.read_rows(start, start + block_size)
            totals = sum_by_step(
                np.vstack([open_step_totals, convert_to_totals(grid.compute_steps(rows[:, 0]), rows[:, 1:])])
            )
            stop = int(totals[-1, 0]) + (start + block_size >= len(sorted_rows))
            readings, open_step_totals = compute_means(totals[totals[:, 0] < stop]), totals[-1:]
            while filler.next_step < stop:
                filled = filler.fill_missing(readings[int(np.searchsorted(readings.steps, filler.next_step)) :], stop)
                self._spool.append_rows(np.column_stack([filled.steps, filled.values]))

    def _restore_position(self, position: dict[str, Any], label: str) -> None:
        """Resume at `position`, or raise InputError if the rows before it have changed."""
        self.set_state(position)
        if self._next_index > len(self._spool):
            raise _create_changed_error(
                label, f"it has {len(self._spool)} steps, and this agent has learned {self._next_index} from it"
            )
        if _compute_checksum(self._spool.iterate_blocks(self._checksummed_count)) != self._checksum:
            raise _create_changed_error(
                label, f"its first {self._next_index} steps are no longer those that this agent has learned"
            )


def _warn_empty_columns(blocks: Iterable[Floats], columns: list[str], label: str) -> Iterator[Floats]:
    """Yield `blocks`, then log each of `columns` that had only missing values."""
    is_empty, row_count = np.ones(len(columns), bool), 0
    for block in blocks:
        if is_empty.any():
            is_empty, row_count = is_empty & np.isnan(block[:, 1:]).all(axis=0), row_count + len(block)
        yield block
    for column in compress(columns, is_empty & (row_count > 0)):
        log.warning("%s: column %r has no values, or none that `missing` and `valid` accept", label, column)


def _warn_duplicates(duplicate_count: int, unique_count: int, label: str) -> None:
    if duplicate_count > unique_count / 4:
        hint = "name every column of the timestamp in `time`, or the column of the sites with --site"
        log.warning("%s: %d rows are dropped as their timestamps are duplicates; %s", label, duplicate_count, hint)


def _drop_isolated_rows(sorted_rows: Spool, label: str) -> int:
    """Trim rows with isolated timestamps, at most 1% at each end, and return their count.

    Such rows would add years of gaps to the grid.
    """
    if (row_count := len(sorted_rows)) < 10:
        return 0
    candidate_count = 2 + min(row_count // 100, sorted_rows.block_rows)
    median_interval = float(np.median(np.diff(sorted_rows.read_rows(row_count // 4, row_count // 4 + 1024)[:, 0])))
    leading_count = find_isolated_timestamps(sorted_rows.read_rows(0, candidate_count)[:, 0], median_interval)
    trailing_count = find_isolated_timestamps(
        sorted_rows.read_rows(row_count - candidate_count, row_count)[::-1, 0], median_interval
    )
    if leading_count + trailing_count:
        log.warning(
            "%s: %d rows are dropped as their timestamps are years from all the others",
            label,
            leading_count + trailing_count,
        )
    sorted_rows.trim_rows(leading_count, trailing_count)
    return leading_count + trailing_count


def _infer_grid(sorted_rows: Spool, step: float | None) -> Grid:
    """Choose the grid from `step` and a sample of the intervals between the timestamps of `sorted_rows`."""
    sample_length = min(1024, sorted_rows.block_rows)
    starts = range(0, len(sorted_rows), max(sample_length, len(sorted_rows) * sample_length // _INTERVAL_SAMPLE_SIZE))
    intervals = np.concatenate(
        [np.diff(sorted_rows.read_rows(start, start + sample_length + 1)[:, 0]) for start in starts]
    )
    return choose_grid(sorted_rows.read_rows(0, sample_length)[:, 0], intervals, step)


def _restore_grid(position: dict[str, Any] | None, config: SourceConfig, label: str) -> Grid | None:
    """Return the grid stored in `position`, if any, so that appended rows can't shift steps already learned."""
    grid = Grid(*position["grid"]) if position and position["grid"] else None
    if grid and config.step not in (None, grid.interval):
        raise _create_changed_error(label, f"this agent has learned from it with a step of {grid.interval:g} s")
    return grid


def _compute_checksum(blocks: Iterable[Floats], checksum: int = 0) -> int:
    for block in blocks:
        checksum = zlib.crc32(np.where(np.isnan(block), np.inf, block).tobytes(), checksum)
    return checksum


def _create_changed_error(label: str, reason: str) -> InputError:
    return InputError(f"{label}: {reason}; restore the source, or use an empty --state directory")


def _create_empty_error(label: str, dropped: Counter[str]) -> InputError:
    if dropped["no stamp"]:
        return InputError(f"{label}: no row has a timestamp; set `time` to the column that has them")
    return InputError(f"{label}: there are no rows of data; export it again")
