"""Parsing of records from incremental text (a followed file, standard input) and from message payloads."""

import logging
import re
from collections import Counter
from dataclasses import astuple
from typing import Any

import numpy as np

from cofit.agent.sources.formats.column_names import find_column, generate_column_names, normalize_column_name
from cofit.agent.sources.formats.csv_parser import CsvParser
from cofit.agent.sources.formats.decoder import get_required_columns
from cofit.agent.sources.formats.encoding import decode_text
from cofit.agent.sources.formats.json_records import Record, extract_records, parse_json
from cofit.agent.sources.formats.layout import MAX_SAMPLE_LINES, CsvLayout, detect_layout
from cofit.agent.sources.formats.numbers import parse_number_candidates
from cofit.agent.sources.formats.record_decoder import RecordDecoder
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError, format_suggestion
from cofit.common.storage.checkpoint import Checkpointable

_MAX_UNMATCHED_LINES = 10
"""Lines that look like data may still be a preamble. After this many, a missing column is an error."""
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_LINE_BREAK = re.compile(r"\r\n?|\n")

log = logging.getLogger(__name__)


class LineReader(Checkpointable):
    """Converts lines of CSV or JSON Lines to records. The first lines are buffered until the layout is detected."""

    checkpoint_layout = "_layout_state"

    def __init__(self, config: SourceConfig, columns: list[str], label: str, state: Any = None) -> None:
        self._config = config
        self._names = get_required_columns(config, columns)
        self._column_count = len(columns)
        self._label = label
        self._has_warned = False
        self._buffered_lines: list[str] = []
        self.first_error: str | None = None
        """The message for the first unreadable line."""
        self.set_state(state)

    @property
    def _layout_state(self) -> list[Any] | None:
        """None before the layout is detected, [] for JSON Lines, and otherwise the fields of the CSV layout."""
        if self._needs_layout:
            return None
        return list(astuple(self._layout)) if self._layout else []

    @_layout_state.setter
    def _layout_state(self, state: list[Any] | None) -> None:
        self._needs_layout: bool = state is None
        self._layout: CsvLayout | None = CsvLayout(*state) if state else None
        self._indices = self._find_columns(self._layout) if self._layout else []

    def reset(self) -> None:
        """Start a new file. If it has no header, the previous layout is kept."""
        self._needs_layout, self._buffered_lines = True, []

    def read(self, content: bytes, dropped: Counter[str], is_final: bool = False) -> list[Record]:
        """Return the records in `content`, which consists of complete lines, and count dropped lines in `dropped`.

        If `is_final` is true, no more text follows and nothing stays buffered.
        """
        if self._config.encoding is None and content.isascii():
            return self.parse_lines(_LINE_BREAK.split(content.decode()), dropped, is_final)
        # Lines are decoded separately, so that the result does not depend on how they were batched.
        lines = []
        for line in content.splitlines():
            try:
                lines.append(decode_text(line, self._config.encoding))
            except ValueError as error:
                self._drop_line(line, str(error), dropped, is_final)
        return self.parse_lines(lines, dropped, is_final)

    def parse_lines(self, lines: list[str], dropped: Counter[str], is_final: bool) -> list[Record]:
        """Return the records in decoded `lines`. If `is_final`, no more lines follow and errors are not logged."""
        lines = [line for line in lines if line.strip()]
        if self._needs_layout:
            self._buffered_lines += lines
            if not self._buffered_lines or (data_offset := self._detect_layout(is_final)) is None:
                return []
            lines, self._buffered_lines, self._needs_layout = self._buffered_lines[data_offset:], [], False

        def drop_line(index: int, message: str) -> None:
            self._drop_line(lines[index], message, dropped, is_final)

        if self._layout:
            chunk = CsvParser(self._layout, self._indices, dropped, drop_line).parse_lines(lines)
            decimal = self._config.decimal or self._layout.decimal
            return [self._create_record(list(cells), decimal) for cells in zip(*chunk.columns, strict=True)]
        records = []
        for index, line in enumerate(lines):
            try:
                records += extract_records(parse_json(line))
            except ValueError as error:
                drop_line(index, str(error))
        return records

    def _drop_line(self, line: str | bytes, message: str, dropped: Counter[str], is_final: bool) -> None:
        """Count `line` as unreadable. The first such line is stored in `first_error`, and logged unless `is_final`."""
        dropped["unreadable line"] += 1
        if self.first_error is None:
            self.first_error = f"{line[:60]!r}: {message}"
            if not is_final:
                log.warning("%s: dropped (unreadable line): %s", self._label, self.first_error)

    def _create_record(self, cells: list[Any], decimal: str | None) -> Record:
        # A record does not carry the table's decimal separator, so ambiguous numbers such as 1,234 are resolved here.
        if decimal and (decimal == "," or "," in "".join(cells)):
            cells[: self._column_count] = [
                parse_number_candidates(cell)[decimal] if _AMBIGUOUS_NUMBER.fullmatch(cell) else cell
                for cell in cells[: self._column_count]
            ]
        return dict(zip(self._names, cells, strict=True))

    def _detect_layout(self, is_final: bool) -> int | None:
        """Set the layout from the buffered lines and return the index of the first data line, or None if too few."""
        lines = self._buffered_lines
        if any(line.lstrip().startswith("{") for line in lines[:2]):
            self._layout = None
            return 0
        layout = detect_layout(lines[:MAX_SAMPLE_LINES], self._config.missing)
        if self._layout and layout.headers == [generate_column_names(len(self._layout.headers[0]))]:
            return layout.data_offset
        try:
            indices = self._find_columns(layout)
        except InputError as error:
            # In a new file, the preamble can outnumber the data rows. Discard it up to the line with the column names.
            has_all_names = [
                all(normalize_column_name(name) in line for name in self._names)
                for line in map(normalize_column_name, lines[:MAX_SAMPLE_LINES])
            ]
            if any(has_all_names[1:]):
                del lines[: has_all_names.index(True, 1)]
                return self._detect_layout(is_final)
            if is_final or len(lines) - layout.data_offset >= _MAX_UNMATCHED_LINES or len(lines) > MAX_SAMPLE_LINES:
                raise
            # Warn before the limit, which a slow logger takes hours to reach.
            if layout.has_values and not self._has_warned:
                self._has_warned = True
                log.warning("in the lines so far of %s", error)
            return None
        if not is_final and (layout.data_offset >= len(lines) or not layout.has_values):
            return None
        self._layout, self._indices = layout, indices
        return layout.data_offset

    def _find_columns(self, layout: CsvLayout) -> list[int]:
        return [find_column(name, layout.headers, self._label) for name in self._names]


def parse_payload(body: bytes, config: SourceConfig, columns: list[str], path: str = "") -> list[Record]:
    """Return the records in `body`: a JSON object or list, JSON Lines, or CSV. Raises ValueError if it is malformed.

    `path` selects the readings inside a JSON document.
    """
    try:
        document = parse_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        if body.lstrip()[:1] in (b"[", b"<") or path:
            raise
        reader = LineReader(config, columns, "the text")
        records = reader.parse_lines(_LINE_BREAK.split(decode_text(body, config.encoding)), Counter(), is_final=True)
        if reader.first_error:
            raise ValueError(reader.first_error) from None
        return records
    for key in re.findall(r"[^.\[\]$]+", path):
        try:
            document = document[int(key) if isinstance(document, list) else key]
        except LookupError, TypeError, ValueError:
            has_keys = document and isinstance(document, dict)
            hint = f"; in place of {key!r}, {format_suggestion(key, document)}" if has_keys else ""
            raise ValueError(f"the JSON has nothing at {path!r}{hint}") from None
    return extract_records(document)


class PayloadValidator:
    """Parses the payloads of a sender that receives a reply. A payload with any error is rejected entirely."""

    def __init__(self, config: SourceConfig, columns: list[str]) -> None:
        self._config, self._columns = config, columns
        self._decoder = RecordDecoder(config, columns)

    def parse_records(self, body: bytes) -> list[Record]:
        """Return the records in `body`. Raises ValueError if there are none, or if any is invalid."""

        def raise_error(_reason: str, message: str) -> None:
            raise ValueError(message)

        records = parse_payload(body, self._config, self._columns)
        if not records:
            raise ValueError("there are no readings; send JSON, JSON Lines or CSV")
        self._decoder.decode_records(records, np.zeros(len(records)), Counter(), raise_error)
        return records
