"""The interface of all table formats: chunks of unparsed cells, stored by column."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Cells = Sequence[Any] | NDArray[Any]
Mask = NDArray[np.bool_]

CellErrorHandler = Callable[[int, str], None]
"""Called with the row index and error message of each invalid cell. A file raises; a live source counts it."""


@dataclass(frozen=True, slots=True)
class CellChunk:
    """Consecutive rows of a table, as one sequence of cells per column."""

    columns: list[Cells]
    line_numbers: NDArray[np.int64]
    """The line or row number of each row in its source, for error messages."""

    def select_rows(self, mask: Mask) -> CellChunk:
        """Return a chunk with the rows for which `mask` is true."""
        indices = np.flatnonzero(mask)
        index_list = indices.tolist()
        columns = [
            cells[indices] if isinstance(cells, np.ndarray) else [cells[i] for i in index_list]
            for cells in self.columns
        ]
        return CellChunk(list(columns), self.line_numbers[indices])


class Table(Protocol):
    """A file or data frame whose rows can be read repeatedly."""

    label: str
    unit: str
    """What `CellChunk.line_numbers` counts, such as "line" or "row"."""
    headers: list[list[str]]
    """The column names, followed by any other rows above the data."""
    decimal: str | None

    def iterate_chunks(self, indices: list[int], dropped: Counter[str]) -> Iterator[CellChunk]:
        """Yield the columns at `indices` from the first row on, and count rows without readings in `dropped`."""


def compute_chunk_size(column_count: int) -> int:
    """Return the rows per chunk for `column_count` columns: enough to amortize numpy's overhead, in a few MB."""
    return min(8192, max(16, 65536 // max(column_count, 1)))


def quote_cell(cell: object) -> str:
    """Return `cell` in quotes for an error message, truncated to 60 characters."""
    text = str(cell)
    return repr(text if len(text) <= 60 else text[:57] + "...")
