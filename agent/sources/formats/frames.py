"""Tables with typed columns: data frames, dictionaries of arrays and Parquet files."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cofit.agent.sources.formats.cells import CellChunk, compute_chunk_size
from cofit.common.errors import InputError


class FrameTable:
    """A pandas or polars frame, an Arrow table, a record array or a dictionary of arrays."""

    unit = "row"
    decimal: str | None = None

    def __init__(self, label: str, frame: Any) -> None:
        self.label = label
        fields = getattr(getattr(frame, "dtype", None), "names", None)
        keys = fields or getattr(frame, "column_names", None) or list(getattr(frame, "columns", frame))
        self._columns = [frame[key] for key in keys]
        self.headers = [[str(key) for key in keys]]
        index = getattr(frame, "index", None)
        for level, name in enumerate(getattr(index, "names", [])):
            if index is not None and str(name or "index") not in self.headers[0]:
                self._columns.append(index.get_level_values(level))
                self.headers[0].append(str(name or "index"))

    def iterate_chunks(self, indices: list[int], dropped: Counter[str]) -> Iterator[CellChunk]:
        arrays = [_convert_to_array(self._columns[index]) for index in indices]
        for index, array in zip(indices, arrays, strict=True):
            if array.shape != arrays[0].shape or array.ndim != 1:
                raise InputError(
                    f"{self.label}: column {self.headers[0][index]!r} has shape {array.shape}; "
                    "give each column one value for each row"
                )
        row_count = len(arrays[0])
        for start in range(0, row_count, 65536):
            stop = min(row_count, start + 65536)
            yield CellChunk([array[start:stop] for array in arrays], np.arange(start, stop))


class ParquetTable:
    """A Parquet file, read in batches. Requires pyarrow."""

    unit = "row"
    decimal: str | None = None

    def __init__(self, label: str, path: Path) -> None:
        try:
            import pyarrow.parquet
        except ImportError:
            raise InputError(f"{label}: Parquet needs pyarrow; run `pip install 'cofit[parquet]'`") from None
        self.label = label
        self._open: Callable[[], Any] = partial(
            pyarrow.parquet.ParquetFile, path, buffer_size=1 << 20, pre_buffer=False
        )
        self._read_errors = (pyarrow.ArrowException, OSError)
        try:
            with self._open() as file:
                self.headers = [list(file.schema_arrow.names)]
        except self._read_errors as error:
            raise InputError(f"{label}: the file is damaged ({error}); export it again") from None

    def iterate_chunks(self, indices: list[int], dropped: Counter[str]) -> Iterator[CellChunk]:
        names, start = [self.headers[0][index] for index in indices], 1
        try:
            with self._open() as file:
                for batch in file.iter_batches(
                    compute_chunk_size(len(names)), columns=list(set(names)), use_threads=False
                ):
                    yield CellChunk(
                        [_convert_to_array(batch[name]) for name in names], np.arange(start, start + len(batch))
                    )
                    start += len(batch)
        except self._read_errors as error:
            raise InputError(f"{self.label}: the file is damaged ({error}); export it again") from None


def _convert_to_array(column: Any) -> NDArray[Any]:
    """Return `column` as a numpy array, with None for masked values and durations in seconds."""
    dtype = getattr(column, "dtype", None) or getattr(column, "type", None)
    if getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None):
        # Zone-aware timestamps become strings with a Z suffix, so that `timezone` is not applied to them.
        return np.asarray(np.datetime_as_string(np.asarray(column, "datetime64[us]"), timezone="UTC"))
    array = np.asarray(column)
    if isinstance(column, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(column), None, array)  # type: ignore[call-overload, no-any-return]
    return array / np.timedelta64(1, "s") if array.dtype.kind == "m" else array
