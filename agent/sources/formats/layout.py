"""Detection of a text table's separator, header and first data row."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from cofit.agent.sources.formats.column_names import clean_column_name, generate_column_names
from cofit.agent.sources.formats.dates import FORMAT, INVALID, parse_date_fields
from cofit.agent.sources.formats.numbers import (
    MISSING_MARKERS,
    detect_decimal_separator,
    normalize_cell,
    parse_number_candidates,
)

MAX_SAMPLE_LINES = 400
WHITESPACE = " "

_BLANK, _MARKER, _TEXT, _NUMBER, _TIMESTAMP = range(5)
_SPACE_BEFORE_TIME = re.compile(r"(?<=\d)[ \t]+(?=\d\d?:\d\d)")
_UNIT = re.compile(
    r"[(\[].*|.*[°%/].*|deg\w*|[kMmch]?(?:[smgAVW]|Wh|Pa|Hz|bar)|[CFKh-]|sec|min|pp[mb]|rpm|UTC|(?i:yy).*"
)
_DIGITS_TO_ONE = str.maketrans("23456789", "1" * 8)


@dataclass(frozen=True, slots=True)
class CsvLayout:
    """The dialect and header of a text table. The order of the fields is part of a followed file's stored position."""

    separator: str
    headers: list[list[str]]
    """The column names, followed by the other rows above the data, such as units."""
    data_offset: int
    """The number of lines before the first data row."""
    decimal: str | None = None
    joins_timestamps: bool = False
    """Whether a date and the time after it form one column although the separator is whitespace."""
    has_values: bool = True
    """Whether the sample had a column of numbers or timestamps. If not, it may be only a preamble."""

    def split_line(self, line: str) -> list[str]:
        """Return the cells of `line`. An unclosed quote ends with the line."""
        return _split_line(line, self.separator, self.joins_timestamps)

    def create_reader(self, lines: Iterable[str]) -> Any:
        """Return a `csv.reader` over `lines`, in which a quoted cell may span several lines."""
        return _create_reader(lines, self.separator, self.joins_timestamps)


def detect_layout(lines: list[str], markers: Iterable[object] = ()) -> CsvLayout:
    """Return the layout of a table from its first `lines`. `markers` are additional missing-value markers."""
    numbered_lines = [
        (line_number, line) for line_number, line in enumerate(lines) if re.search(r"[^\s,;|\0\x1a]", line)
    ] or [(0, "")]
    data_lines = [line for _, line in numbered_lines if not line.startswith(("#", "```"))] or [numbered_lines[-1][1]]
    data_lines = data_lines[len(data_lines) // 2 :][-20:]
    separator = _detect_separator(data_lines, numbered_lines[0][1])
    layout = _detect_header(
        separator, False, numbered_lines, data_lines, {normalize_cell(marker) for marker in markers}
    )
    if separator == WHITESPACE and len(_split_line(data_lines[-1], WHITESPACE)) > len(layout.headers[0]):
        return _detect_header(
            separator, True, numbered_lines, data_lines, {normalize_cell(marker) for marker in markers}
        )
    return layout


def _detect_header(
    separator: str,
    joins_timestamps: bool,
    numbered_lines: list[tuple[int, str]],
    data_lines: list[str],
    markers: set[str],
) -> CsvLayout:
    """Return the layout for `separator`, locating the header and the first data row.

    `numbered_lines` are the non-blank lines with their indices, and `data_lines` are lines from the end of the sample,
    assumed to be data.
    """

    def classify_row(row: list[str]) -> list[int]:
        return [
            _MARKER
            if markers and normalize_cell(cell) in markers and _classify_cell(cell) == _TEXT
            else _classify_cell(cell)
            for cell in row
        ]

    rows = [_split_line(line, separator, joins_timestamps) for line in data_lines]
    column_count = Counter(map(len, rows)).most_common(1)[0][0]
    types_by_column = zip(*(classify_row(row) for row in rows if len(row) == column_count), strict=True)
    value_columns = [
        i
        for i, cell_types in enumerate(types_by_column)
        if sum(cell_type > _TEXT for cell_type in cell_types) > cell_types.count(_TEXT) / 2
    ]

    candidates: list[tuple[int, list[str], list[int]]] = []
    data_run_length, space_separated = 0, set()
    for line_number, line in numbered_lines:
        row = _split_line(line, separator, joins_timestamps)
        if separator == "\t" and len(row) == 1 and len(line.split()) == column_count:
            row = line.split()
            space_separated.add(line_number)
        if separator == WHITESPACE and row[:1] in (["#"], ["%"]) and len(row) > column_count:
            row = row[1:]
        cell_types = classify_row(row)
        candidates.append((line_number, row, [cell_types[i] for i in value_columns if i < len(row)]))
        data_run_length = data_run_length + 1 if _TEXT not in candidates[-1][2] and len(row) == column_count else 0
        if value_columns and data_run_length == 20:
            break

    def score_header(index: int) -> tuple[int, int]:
        """Return the sort key of candidate `index` as the header.

        Column names are text above numbers and, unlike units and group titles, are all distinct.
        """
        line_number, row, cell_types = candidates[index]
        names = {cell for cell in row if _classify_cell(cell) in (_TEXT, _MARKER)}
        is_eligible = not any(row[column_count:]) or not line_number or len(value_columns) > 1
        if value_columns and (_TEXT not in cell_types or _TIMESTAMP in cell_types or (len(row) == 1 < column_count)):
            return (0, 0)
        has_full_width = len(row) == column_count or (len(row) > column_count and not any(row[column_count:]))
        if has_full_width and line_number in space_separated:  # could be a title with one word per column
            return (2, len(names))
        # With whitespace as the separator, a comment can also have one word per column.
        return (1 + 2 * has_full_width, len(names - {"#"} if separator == WHITESPACE else names) * is_eligible)

    def is_data_row(row: list[str], cell_types: list[int]) -> bool:
        value_count, text_count = sum(cell_type > _TEXT for cell_type in cell_types), cell_types.count(_TEXT)
        if row[0].startswith("#") and _classify_cell(row[0]) == _TEXT:
            return False
        if not "".join(row).strip("- "):  # placeholders for units, or a horizontal rule
            return False
        return not value_columns or _TIMESTAMP in cell_types or (value_count >= text_count and any(cell_types))

    header_index = max(range(len(candidates)), key=score_header)
    # Text below a complete data row is an invalid cell or a note, unless there is also text above that row.
    is_headerless = score_header(header_index) == (0, 0) or (
        header_index > 0
        and all(
            _TEXT not in cell_types and len(row) == column_count for _, row, cell_types in candidates[:header_index]
        )
    )
    is_headerless = is_headerless and bool(value_columns)
    if is_headerless and _has_index_header([row for _, row, _ in candidates[:2]]):
        is_headerless, header_index = False, 0
    if separator == WHITESPACE and not is_headerless:
        # A title with one word per column scores like the header. Prefer the lower row, unless it holds units or is a
        # comment.
        is_comment = [line.startswith(("#", "%")) for _, line in numbered_lines]
        for index in takewhile(lambda i: not is_data_row(*candidates[i][1:]), range(header_index + 1, len(candidates))):
            if (
                score_header(index) >= score_header(header_index)
                and is_comment[index] <= is_comment[header_index]
                and not _is_unit_row(candidates[index][1])
            ):
                header_index = index
    search_start = 0 if is_headerless else header_index + 1
    data_index = next(
        (i for i in range(search_start, len(candidates)) if is_data_row(*candidates[i][1:])), len(candidates)
    )
    data_offset = candidates[data_index][0] if data_index < len(candidates) else candidates[-1][0] + 1
    if is_headerless:
        ends_in_separator = column_count > 1 and all(
            line.rstrip("\r\n ").endswith(separator) for _, line in numbered_lines
        )
        headers = [generate_column_names(column_count - ends_in_separator)]
    else:
        other_headers = [
            row for i, (_, row, _) in enumerate(candidates[:data_index]) if i != header_index and len(row) > 1
        ]
        headers = [
            [clean_column_name(cell) for cell in row] for row in (candidates[header_index][1], *other_headers[-8:])
        ]
        if len(headers[0]) < column_count and not any(cell for row in rows for cell in row[len(headers[0]) :]):
            headers[0] += [""] * (column_count - len(headers[0]))
    cells = [cell for row in rows for cell in row][:2000]
    decimal = detect_decimal_separator(cells)
    if decimal is None and separator == ";" and any("," in cell and _classify_cell(cell) == _NUMBER for cell in cells):
        decimal = ","
    return CsvLayout(separator, headers, data_offset, decimal, joins_timestamps, bool(value_columns))


def _is_unit_row(row: list[str]) -> bool:
    """Return whether at least half of the cells in `row` look like units."""
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in row) >= len(row)


def _has_index_header(rows: list[list[str]]) -> bool:
    """Return whether `rows` are 0,1,2,... above non-integers, as in a data frame saved without column names."""
    names = [cell for cell in rows[0] if cell]
    is_sequence = any(names == [str(first + n) for n in range(len(names))] for first in (0, 1))
    return is_sequence and len(names) > 1 and not all(cell.lstrip("-").isdecimal() for cell in rows[-1])


def _detect_separator(data_lines: list[str], first_line: str) -> str:
    """Return the separator that occurs in most `data_lines` and yields the most numbers and timestamps."""
    scores = {}
    for separator in "\t;|,":
        rows = [_split_line(line, separator) for line in data_lines]
        if 2 * sum(len(row) > 1 for row in rows) > len(rows):
            scores[separator] = sum(_classify_cell(cell) > _TEXT for row in rows for cell in row)
    if not scores:
        is_single_column = len(_split_line(first_line, WHITESPACE)) > 1 and all(
            len(line.split()) == 1 for line in data_lines
        )
        return ";" if is_single_column else WHITESPACE
    best = max(scores, key=scores.__getitem__)
    if best == "," and "," not in first_line and _classify_cell(first_line.split()[0]) == _TEXT:
        words = [word for line in data_lines for word in line.split()]
        if all(_classify_cell(word) == _NUMBER for word in words if "," in word) and len(words) == len(
            data_lines
        ) * len(first_line.split()):
            return WHITESPACE
    if best == "," and all(re.search(r"\d,\d+\s+[-+]?\d+,\d", line) for line in data_lines):
        return WHITESPACE
    return best


def _create_reader(lines: Iterable[str], separator: str, joins_timestamps: bool) -> Any:
    if joins_timestamps:
        lines = (_SPACE_BEFORE_TIME.sub("T", line) for line in lines)
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _split_line(line: str, separator: str, joins_timestamps: bool = False) -> list[str]:
    if separator != WHITESPACE and '"' not in line and " " not in line:
        return line.split(separator)
    try:
        return next(_create_reader([line], separator, joins_timestamps), None) or [""]
    except csv.Error:
        return [line]


def _classify_cell(cell: str) -> int:
    """Return the type of `cell`. Digits are collapsed first, so that few patterns need to be classified."""
    return _classify_pattern(cell[:80].translate(_DIGITS_TO_ONE))


@lru_cache(4096)
def _classify_pattern(cell: str) -> int:
    text = normalize_cell(cell)
    if text in MISSING_MARKERS or text.lstrip("+-") in ("inf", "infinity"):
        return _MARKER if text else _BLANK
    if parse_number_candidates(text) or text in ("true", "false"):
        return _NUMBER
    may_be_timestamp = re.fullmatch(r"[^;|\t]*\d[-/.: ][^;|\t]*", text) and not re.search(r"[\d,],|,\d", text[:10])
    return _TIMESTAMP if may_be_timestamp and parse_date_fields([text])[FORMAT, 0] != INVALID else _TEXT
