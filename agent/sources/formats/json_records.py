"""Parsing of readings from JSON objects, in files and in the messages of live sources."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from typing import IO, Any

import numpy as np
from pydantic_core import from_json

from cofit.agent.sources.formats.cells import CellChunk, compute_chunk_size, quote_cell
from cofit.common.errors import InputError

Record = dict[str, Any]

_CONTAINER_TYPES = frozenset({dict, list, tuple})
_MAX_DOCUMENT_LENGTH = 4 << 20


def flatten_record(record: Mapping[Any, Any], prefix: str = "") -> Record:
    """Return the values of a nested `record` keyed by their paths: {"a": {"b": [5]}} gives {"a.b.0": 5}."""
    if not prefix and type(record) is dict and _CONTAINER_TYPES.isdisjoint(map(type, record.values())):
        return record
    flat = {}
    for key, value in record.items():
        if type(value) in _CONTAINER_TYPES:
            flat.update(flatten_record(value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def extract_records(document: Any) -> list[Record]:
    """Return the flattened records of `document`. Raises ValueError unless it is an object or a list of objects."""
    if type(document) is dict:
        return [flatten_record(document)]
    items = document if isinstance(document, list) else [document]
    for record in items:
        if not isinstance(record, Mapping):
            raise ValueError(f'{quote_cell(record)} is not an object; write readings like {{"temp": 21.5}}')
    return [flatten_record(record) for record in items]


def parse_json(text: str | bytes) -> Any:
    """Return the JSON document in `text`. Raises ValueError if it is malformed."""
    try:
        return from_json(text)
    except ValueError as error:
        raise ValueError(f"this is not JSON ({error})") from None


class JsonTable:
    """A file of JSON Lines or, with `is_list`, of one JSON list of objects."""

    decimal: str | None = None

    def __init__(self, label: str, open_text: Callable[[], AbstractContextManager[IO[str]]], is_list: bool) -> None:
        self.label = label
        self.unit = "item" if is_list else "line"
        self._open_text = open_text
        self._is_list = is_list
        self.headers: list[list[str]] = [[]]
        self.scan_column_names(1000)

    def scan_column_names(self, max_records: int | None = None) -> None:
        """Set `headers` to the keys of the first `max_records` records, or of all. Records may differ in their keys."""
        names: Record = {}
        for record in islice(
            chain.from_iterable(records for _, records in self._iterate_blocks(100, Counter())), max_records
        ):
            names.update(record)
        self.headers = [list(names)]

    def iterate_chunks(self, indices: list[int], dropped: Counter[str]) -> Iterator[CellChunk]:
        names = [self.headers[0][index] for index in indices]
        for lines, records in self._iterate_blocks(compute_chunk_size(2 * len(self.headers[0])), dropped):
            if records:
                yield CellChunk([[record.get(name) for record in records] for name in names], np.array(lines))

    def _iterate_blocks(self, block_size: int, dropped: Counter[str]) -> Iterator[tuple[Sequence[int], list[Record]]]:
        """Yield the line numbers and records of up to `block_size` lines or list items at a time."""
        with self._open_text() as file:
            items, first_number = iter(self._parse_list(file)) if self._is_list else file, 1
            while block := list[Any](islice(items, block_size)):
                line_numbers = range(first_number, first_number + len(block))
                yield (line_numbers, block) if self._is_list else self._parse_lines(line_numbers, block, dropped)
                first_number = line_numbers.stop

    def _parse_lines(
        self, line_numbers: range, lines: list[str], dropped: Counter[str]
    ) -> tuple[Sequence[int], list[Record]]:
        """Return the line numbers and records of those `lines` that hold a record."""
        with suppress(ValueError):  # fast path for blocks in which every line is an object
            documents, text = list(map(from_json, lines)), "".join(lines)
            if set(map(type, documents)) == {dict}:
                is_flat = "[" not in text and text.count("{") == len(lines)
                return line_numbers, documents if is_flat else list(map(flatten_record, documents))
        parsed = {
            line_number: self._parse_line(line_number, line, dropped)
            for line_number, line in zip(line_numbers, lines, strict=True)
        }
        records = {line_number: record for line_number, record in parsed.items() if record is not None}
        return list(records), list(records.values())

    def _parse_line(self, line_number: int, line: str, dropped: Counter[str]) -> Record | None:
        """Return the record in `line`, or None for a blank line, a comment or a truncated last line."""
        try:
            document = from_json(line)
        except ValueError:
            if not line.strip() or line.startswith(("```", "#", "//")):
                return None
            if not line.endswith("\n") and line_number > 1:
                dropped["half-written line"] += 1
                return None
            raise InputError(
                f"{self.label}, line {line_number}: {quote_cell(line.strip())} is not JSON; write one object per line"
            ) from None
        if type(document) is not dict:
            raise InputError(f"{self.label}, line {line_number}: this is not an object; write one on each line")
        return flatten_record(document)

    def _parse_list(self, file: IO[str]) -> list[Record]:
        text = file.read(_MAX_DOCUMENT_LENGTH + 1)
        if len(text) > _MAX_DOCUMENT_LENGTH:
            raise InputError(
                f"{self.label}: a JSON list is limited to 4 MB; convert it to JSON Lines with `jq -c '.[]'`"
            )
        try:
            return extract_records(json.loads(text))
        except json.JSONDecodeError as error:
            location = f"{self.label}, line {error.lineno}, column {error.colno}"
            raise InputError(f"{location}: this is not JSON ({error.msg}); correct it, or export it again") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.label}: {error}") from None
