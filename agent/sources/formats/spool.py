"""Disk-backed arrays of rows, so that memory use is independent of a file's length."""

import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from cofit.common.errors import RunError
from cofit.common.readings import Floats

MAX_MEMORY_BYTES = 2 << 20


class Spool:
    """An append-only array of float rows with `width` columns, which spills to a temporary file."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.block_rows = max(64, MAX_MEMORY_BYTES // (8 * width))
        """The maximum number of rows to hold in memory at once."""
        self._file = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES, prefix="cofit-")  # noqa: SIM115
        self._start_row = self._length = 0

    def __len__(self) -> int:
        return self._length

    def append_rows(self, rows: Floats) -> None:
        try:
            self._file.seek(8 * self.width * (self._start_row + self._length))
            self._file.write(rows.tobytes())
            self._file.flush()
        except OSError as error:
            raise RunError(f"can't write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR") from None
        self._length += len(rows)

    def read_rows(self, start: int, stop: int) -> Floats:
        """Return the rows from `start` up to `stop` (exclusive) as a read-only array."""
        self._file.seek(8 * self.width * (self._start_row + start))
        content = self._file.read(8 * self.width * max(0, min(stop, self._length) - start))
        return np.frombuffer(content).reshape(-1, self.width)

    def trim_rows(self, leading_count: int, trailing_count: int) -> None:
        """Discard `leading_count` rows at the start and `trailing_count` rows at the end."""
        self._start_row, self._length = self._start_row + leading_count, self._length - leading_count - trailing_count

    def iterate_blocks(self, stop: int | None = None) -> Iterator[Floats]:
        """Yield the first `stop` rows, or all of them, in blocks of `block_rows`."""
        stop = self._length if stop is None else stop
        for start in range(0, stop, self.block_rows):
            yield self.read_rows(start, min(stop, start + self.block_rows))

    def close(self) -> None:
        self._file.close()

    __del__ = close


def regroup_blocks(blocks: Iterable[Floats], min_row_count: int) -> Iterator[Floats]:
    """Yield the rows of `blocks` in blocks of at least `min_row_count` rows, except for the last."""
    pending, row_count = [], 0
    for block in blocks:
        pending.append(block)
        row_count += len(block)
        if row_count >= min_row_count:
            yield np.concatenate(pending)
            pending, row_count = [], 0
    if row_count:
        yield np.concatenate(pending)


def reverse_rows(blocks: Iterable[Floats], width: int) -> Iterator[Floats]:
    """Yield the rows of `blocks`, which have `width` columns, in reverse order."""
    spool = Spool(width)
    for block in blocks:
        spool.append_rows(block)
    for stop in range(len(spool), 0, -spool.block_rows):
        yield spool.read_rows(max(0, stop - spool.block_rows), stop)[::-1]
