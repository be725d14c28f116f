"""An external merge sort of timestamped rows, whose memory use is independent of their number."""

from collections.abc import Iterable

import numpy as np

from cofit.agent.sources.formats.spool import Spool, regroup_blocks
from cofit.common.readings import Floats


def deduplicate_rows(rows: Floats) -> Floats:
    """Return `rows` sorted by the timestamp in column 0, with the last non-missing values for each timestamp."""
    if (rows[1:, 0] > rows[:-1, 0]).all():
        return rows
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    starts = np.flatnonzero(np.diff(rows[:, 0], prepend=-np.inf))
    if len(starts) == len(rows):
        return rows
    present_indices = np.where(np.isnan(rows), -1, np.arange(len(rows), dtype=np.int32)[:, None])
    return np.take_along_axis(rows, np.maximum(np.maximum.reduceat(present_indices, starts), starts[:, None]), axis=0)


def sort_by_timestamp(blocks: Iterable[Floats], width: int) -> Spool:
    """Return a spool with the rows of `blocks` sorted and deduplicated, by merging sorted runs block by block."""
    runs, starts, is_sorted, max_timestamp = Spool(width), [], True, -np.inf
    for block in regroup_blocks(blocks, runs.block_rows):
        run = deduplicate_rows(block)
        is_sorted, max_timestamp = is_sorted and run[0, 0] > max_timestamp, run[-1, 0]
        starts.append(len(runs))
        runs.append_rows(run)
    if is_sorted:
        return runs
    merged, stops, rows_per_run = Spool(width), [*starts[1:], len(runs)], max(128, runs.block_rows // len(starts))
    heads, tails = np.full(len(starts), -np.inf), np.full(len(starts), -np.inf)

    def read_timestamp(index: int, row: int) -> float:
        return float(runs.read_rows(row, row + 1)[0, 0]) if row < stops[index] else np.inf

    while heads.min() < np.inf:
        # Each run has at most `rows_per_run` rows up to `bound`, so together they fit in memory.
        bound, selected = tails.min(), []
        for index in np.flatnonzero((heads <= bound) & (heads < np.inf)).tolist():
            rows = runs.read_rows(starts[index], min(stops[index], starts[index] + rows_per_run))
            selected.append(rows[: np.searchsorted(rows[:, 0], bound, side="right")])
            starts[index] += len(selected[-1])
            heads[index], tails[index] = (
                read_timestamp(index, starts[index]),
                read_timestamp(index, starts[index] + rows_per_run - 1),
            )
        merged.append_rows(deduplicate_rows(np.concatenate(selected)))
    runs.close()
    return merged
