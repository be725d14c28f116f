"""Conversion of cells to numeric rows, applying the settings `columns`, `where`, `missing` and `valid`."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cofit.agent.sources.formats.cells import CellChunk, Cells, Mask
from cofit.agent.sources.formats.column_names import clean_column_name, normalize_column_name
from cofit.agent.sources.formats.numbers import NumberParser, parse_numeric_markers
from cofit.agent.sources.formats.timestamps import TimestampParser
from cofit.common.config.source import EVERY_COLUMN, SourceConfig
from cofit.common.errors import InputError, format_suggestion
from cofit.common.readings import Floats

DecodeErrorHandler = Callable[[int, str, int, str], None]
"""Called with the index in `get_required_columns`, the drop reason, the row index and the error message."""


def get_required_columns(config: SourceConfig, columns: list[str]) -> list[str]:
    """Return the source's names for the model's `columns`, then for the `time` and `where` columns."""
    return [config.columns.get(name, name) for name in (*columns, *config.time, *config.where)]


def find_model_column(key: str, config: SourceConfig, columns: list[str]) -> int | None:
    """Return the index in `columns` that `key` refers to, by its model name or source name, or None."""
    for names in (columns, get_required_columns(config, columns)[: len(columns)]):
        for normalize in (str, normalize_column_name):
            if normalize(key) in (normalized_names := [normalize(name) for name in names]):
                return normalized_names.index(normalize(key))
    return None


def check_keys(config: SourceConfig, columns: list[str], label: str, source_columns: list[str]) -> None:
    """Raise InputError for a key of `valid`, `hold`, `topics` or `columns` that names no column.

    A misspelled key would otherwise be ignored silently. Keys that name an unused column in `source_columns` are
    allowed.
    """
    allowed_names = {
        normalize_column_name(name) for name in (*source_columns, *config.time, *config.where, EVERY_COLUMN)
    }
    for table, keys in (("valid", config.valid), ("hold", config.hold), ("topics", config.topics)):
        for key in keys:
            if find_model_column(key, config, columns) is None and normalize_column_name(key) not in allowed_names:
                raise InputError(
                    f"{label}: `{table}` names {key!r}, which is not a column; {format_suggestion(key, columns)}"
                )
    # If the source also has a column with the model's name, a misspelled key would silently select that column.
    for name in {*columns, *config.time} - config.columns.keys():
        for key in config.columns.keys() - {*columns, *config.time, *config.where}:
            if normalize_column_name(key) == normalize_column_name(name):
                raise InputError(f"{label}: `columns` names {key!r}, which is not a column; did you mean {name!r}?")


def convert_to_site_names(cells: Cells) -> list[str]:
    """Return `cells` as the strings that `where` is compared with. A missing value becomes the empty string."""
    cell_list = cells.tolist() if isinstance(cells, np.ndarray) else cells
    names = {
        cell: "" if cell is None or str(cell) in ("nan", "<NA>") else clean_column_name(cell) for cell in set(cell_list)
    }
    return list(map(names.__getitem__, cell_list))


class ChunkDecoder:
    """Decodes chunks that have the columns of `get_required_columns`. `names` are their names in the source."""

    def __init__(self, config: SourceConfig, columns: list[str], names: list[str], decimal: str | None = None) -> None:
        self._column_count = len(columns)
        self.time_columns = slice(self._column_count, self._column_count + len(config.time))
        self.timestamp_parser = TimestampParser(config, names[self.time_columns], decimal)
        self._where_values = [clean_column_name(value) for value in config.where.values()]
        self._parsers = [NumberParser(config.missing, config.decimal, decimal) for _ in columns]
        markers = np.array(parse_numeric_markers(config.missing))
        with np.errstate(over="ignore"):  # a marker such as -999.9 has a different value in a float32 column
            self._markers = np.concatenate([markers, markers.astype(np.float32)])
        self._low, self._high = np.full(self._column_count, -np.inf), np.full(self._column_count, np.inf)
        for key, (low, high) in config.valid.items():
            if (index := find_model_column(key, config, columns)) is not None:
                self._low[index], self._high[index] = low, high

    def match_where(self, chunk: CellChunk) -> Mask:
        """Return a mask of the rows of `chunk` that match `where`."""
        mask = np.ones(len(chunk.line_numbers), bool)
        for cells, value in zip(chunk.columns[self.time_columns.stop :], self._where_values, strict=True):
            mask &= np.fromiter(map(value.__eq__, convert_to_site_names(cells)), bool, len(mask))
        return mask

    def decode_chunk(
        self, chunk: CellChunk, on_error: DecodeErrorHandler, sites: NDArray[np.intp] | None = None
    ) -> tuple[Floats, dict[str, NDArray[np.intp]]]:
        """Return the rows [timestamp, *values] of `chunk`, and the number of dropped values per row, by reason.

        The timestamp is 0 without `time`, and NaN where it is missing. `sites` holds each row's site code.
        """
        rows = np.zeros((len(chunk.line_numbers), 1 + self._column_count))
        if not len(rows):
            return rows, {}
        if chunk.columns[self.time_columns]:
            rows[:, 0] = self.timestamp_parser.parse_columns(
                chunk.columns[self.time_columns], partial(on_error, self._column_count, "bad stamp"), sites
            )
        values = rows[:, 1:]
        for index, parser in enumerate(self._parsers):
            values[:, index] = parser.parse_cells(chunk.columns[index], partial(on_error, index, "not a number"))
        drop_counts = {}
        for reason, predicate in (
            ("infinite value", np.isinf),
            ("missing marker", lambda values: np.isin(values, self._markers)),
            ("out of range", lambda values: (values < self._low) | (values > self._high)),
        ):
            if (is_invalid := predicate(values)).any():
                values[is_invalid] = np.nan
                drop_counts[reason] = is_invalid.sum(axis=1)
        return rows, drop_counts
