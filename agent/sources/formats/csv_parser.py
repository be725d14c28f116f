"""The parser for CSV and other delimited text, and the table that applies it to a file."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice, repeat
from operator import itemgetter
from typing import IO, NoReturn

import numpy as np
from numpy.typing import NDArray

from cofit.agent.sources.formats.cells import CellChunk, compute_chunk_size
from cofit.agent.sources.formats.column_names import clean_column_name
from cofit.agent.sources.formats.layout import WHITESPACE, CsvLayout
from cofit.agent.sources.formats.numbers import MISSING_MARKERS
from cofit.common.errors import InputError

type LineErrorHandler = Callable[[int, str], None]
"""Called with the line number and error message of an invalid row. The row is skipped if the handler returns."""

_MAX_FOOTER_ROWS = 8
"""The last rows of a chunk are deferred to the next one, because a footer is recognized only at the end of a file."""
_SUMMARY_LABEL = re.compile(r"(grand |sub)?(totals?|sum|summe|average|avg|mean|min(imum)?|max(imum)?|count):?", re.I)


class CsvParser:
    """Converts the data lines of a table with `layout` to chunks of the columns at `indices`.

    Rows without readings are counted in `dropped`, and invalid rows are passed to `on_error`.
    """

    def __init__(
        self, layout: CsvLayout, indices: list[int], dropped: Counter[str], on_error: LineErrorHandler
    ) -> None:
        self._layout = layout
        self._indices = indices
        self._dropped = dropped
        self._on_error = on_error
        self._column_count = len(layout.headers[0])

    def parse_lines(self, lines: list[str]) -> CellChunk:
        """Parse each of `lines` as one row, numbered from 0, so that an unclosed quote affects only its own line."""
        return self._parse_rows(list(map(self._layout.split_line, lines)), np.arange(len(lines)))

    def parse_file(self, file: Iterable[str]) -> Iterator[CellChunk]:
        """Yield the chunks of a complete `file`, which may have a preamble, multi-line cells and a footer.

        Unquoted lines are split in bulk, at twice the speed of the csv module. That parses the rest of the file from
        the first chunk with any other line.
        """
        line_offset, chunk_size = self._layout.data_offset, compute_chunk_size(self._column_count)
        remaining = islice(file, line_offset, None)
        lines, row_count = list(islice(remaining, chunk_size)), chunk_size - _MAX_FOOTER_ROWS
        while len(lines) == chunk_size and (cells := self._split_unquoted_lines(lines[:row_count])):
            columns = [cells[index :: self._column_count] for index in self._indices]
            yield CellChunk(list(columns), line_offset + 1 + np.arange(row_count))
            lines, line_offset = [*lines[row_count:], *islice(remaining, row_count)], line_offset + row_count
        yield from self._parse_remaining_lines(chain(lines, remaining), line_offset, chunk_size)

    def _split_unquoted_lines(self, lines: list[str]) -> list[str] | None:
        """Return the cells of `lines` in row-major order, or None unless all are complete, unquoted data rows."""
        separator, column_count, text = self._layout.separator, self._column_count, "".join(lines)
        if separator == WHITESPACE or '"' in text:
            return None
        if set(map(str.count, lines, repeat(separator))) != {column_count - 1}:
            return None
        cells = text[:-1].replace("\n", separator).split(separator)
        return cells if self._has_only_data_rows(cells[::column_count]) else None

    def _parse_remaining_lines(self, lines: Iterable[str], line_offset: int, chunk_size: int) -> Iterator[CellChunk]:
        """Yield the chunks of `lines`, which follow line number `line_offset` and extend to the end of the file."""
        reader = self._layout.create_reader(lines)
        rows: list[list[str]] = []
        while True:
            chunk_offset = line_offset + reader.line_num - sum(map(_count_lines, rows))
            try:
                rows += islice(reader, chunk_size)
            except csv.Error:
                self._on_error(chunk_offset + sum(map(_count_lines, rows)) + 1, "a field never ends; close its quote")
                return
            line_numbers = np.arange(chunk_offset + 1, line_offset + reader.line_num + 1)
            if len(line_numbers) != len(rows):
                line_numbers = self._number_multiline_rows(rows, chunk_offset)
            is_last_chunk = len(rows) < chunk_size
            row_count = self._find_footer_start(rows) if is_last_chunk else len(rows) - _MAX_FOOTER_ROWS
            yield self._parse_rows(rows[:row_count], line_numbers[:row_count])
            if is_last_chunk:
                return
            rows = rows[row_count:]

    def _parse_rows(self, rows: list[list[str]], line_numbers: NDArray[np.int64]) -> CellChunk:
        """Return the chunk of those `rows` that hold readings."""
        if set(map(len, rows)) != {self._column_count} or not self._has_only_data_rows(map(itemgetter(0), rows)):
            data_indices = []
            for index, row in enumerate(rows):
                if drop_reason := self._get_drop_reason(row):
                    if row:
                        self._dropped[drop_reason] += 1
                elif message := self._get_field_count_error(row):
                    self._on_error(int(line_numbers[index]), message)
                else:
                    row += [""] * (self._column_count - len(row))
                    data_indices.append(index)
            rows, line_numbers = [rows[index] for index in data_indices], line_numbers[data_indices]
        return CellChunk([list(map(itemgetter(index), rows)) for index in self._indices], line_numbers)

    def _has_only_data_rows(self, first_cells: Iterable[str]) -> bool:
        """Return whether the `first_cells` of some rows rule out empty rows, comments and repeated headers."""
        text = "\n" + "\n".join(map(str.strip, first_cells)) + "\n"
        patterns = ["\n\n", "\n#", "\n`", "\ufeff", "\0", *(f"\n{header[0]}\n" for header in self._layout.headers)]
        return not any(pattern in text for pattern in patterns)

    def _get_drop_reason(self, row: list[str]) -> str | None:
        """Return why `row` holds no readings, or None for a data row."""
        if not "".join(row).strip(" \t\0\x1a"):
            is_missing_value = row == [""] and self._column_count == 1 and self._layout.separator != WHITESPACE
            return None if is_missing_value else "empty row"
        first_cell = clean_column_name(row[0])
        is_comment = first_cell.startswith(("#", "```")) and first_cell.lower() not in MISSING_MARKERS
        if is_comment and not re.fullmatch(r"#\d+", first_cell):
            return "comment"
        for header in self._layout.headers:
            if first_cell == header[0] and list(map(clean_column_name, row)) == header[: len(row)]:
                return "repeated header"
        return None

    def _get_field_count_error(self, row: list[str]) -> str | None:
        """Return an error message if the cells of `row` can't be assigned to the columns, else None."""
        if len(row) > self._column_count and "".join(row[self._column_count :]).strip():
            hint = "quote values that contain the separator"
        elif len(row) < self._column_count and self._layout.separator == WHITESPACE:
            hint = "write NA for a missing value"
        else:
            return None
        return f"{len(row)} fields for {self._column_count} columns; {hint}"

    def _number_multiline_rows(self, rows: list[list[str]], line_offset: int) -> NDArray[np.int64]:
        """Return the first line number of each of `rows`, and report a quoted cell that contains data rows."""
        line_counts = np.array([_count_lines(row) for row in rows], np.int64)
        line_numbers = line_offset + 1 + np.cumsum(line_counts) - line_counts
        separator, separator_count = self._layout.separator, max(1, self._column_count - 1)
        for index in np.flatnonzero(line_counts > 1):
            inner_lines = [line for cell in rows[index] for line in cell.split("\n")[1:]]
            if any(line.count(separator) >= separator_count and re.search(r"\d", line) for line in inner_lines):
                self._on_error(int(line_numbers[index]), "a quoted field includes the following rows; close its quote")
        return np.asarray(line_numbers)

    def _find_footer_start(self, rows: list[list[str]]) -> int:
        """Return the number of `rows` before any trailing summary rows, footer text or truncated row."""
        footer_start = len(rows)
        for index in reversed(range(len(rows))):
            label = next(filter(None, map(clean_column_name, rows[index])), "")
            if _SUMMARY_LABEL.fullmatch(label) and not any(label in row for row in rows[:index]):
                self._dropped["summary row"] += 1
                footer_start = index
            elif label and len(rows[index]) == 1 < self._column_count and index:
                self._dropped["footer"] += 1
                footer_start = index
            elif label:
                if index == len(rows) - 1 > 0 and len(rows[index]) < min(map(len, rows[-_MAX_FOOTER_ROWS:-1])):
                    self._dropped["half-written line"] += 1
                    footer_start = index
                break
        return footer_start


class CsvTable:
    """A delimited text file. An invalid row raises InputError with its line number."""

    unit = "line"

    def __init__(self, label: str, open_text: Callable[[], AbstractContextManager[IO[str]]], layout: CsvLayout) -> None:
        self.label = label
        self.headers = layout.headers
        self.decimal = layout.decimal
        self._open_text = open_text
        self._layout = layout

    def iterate_chunks(self, indices: list[int], dropped: Counter[str]) -> Iterator[CellChunk]:
        with self._open_text() as file:
            yield from CsvParser(self._layout, indices, dropped, self._raise_error).parse_file(file)

    def _raise_error(self, line_number: int, message: str) -> NoReturn:
        raise InputError(f"{self.label}, line {line_number}: {message}") from None


def _count_lines(row: list[str]) -> int:
    return 1 + sum(cell.count("\n") for cell in row)
