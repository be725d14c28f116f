"""Inference of column types and timestamp columns from a table's first rows."""

import re
from collections import Counter
from contextlib import suppress

import numpy as np

from cofit.agent.sources.formats import dates
from cofit.agent.sources.formats.cells import Cells, Table
from cofit.agent.sources.formats.column_names import normalize_column_name, strip_unit
from cofit.agent.sources.formats.numbers import MISSING_MARKERS, NumberParser, normalize_cell
from cofit.agent.sources.formats.timestamps import DAY_OF_YEAR_NAMES, TIMESTAMP_PART_NAMES, TimestampParser, join_cells
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError
from cofit.common.readings import Floats

_NUMERIC_TIME_NAME = re.compile(
    r"(unix|epoch|utc)?(time|timestamp|datetime|date|ts|epoch|unix)(utc|[mun]?s|sec|seconds)?"
)


class TableSample:
    """The first `row_count` rows of a table. Methods identify columns by their index in `names`."""

    def __init__(self, table: Table, config: SourceConfig, row_count: int = 256) -> None:
        self.names = table.headers[0]
        self._config, self._decimal = config, table.decimal
        self._normalized_names = [normalize_column_name(strip_unit(name)) for name in self.names]
        self.cells: list[Cells] = [[] for _ in self.names]
        with suppress(InputError, StopIteration):  # errors are reported when the table is read in full
            chunk = next(table.iterate_chunks(list(range(len(self.names))), Counter()))
            self.cells = [cells[:row_count] for cells in chunk.columns]

    def parse_numbers(self, index: int) -> Floats | None:
        """Return the values of column `index`, or None if it has more invalid cells than numbers."""
        invalid_rows: list[int] = []
        parser = NumberParser(self._config.missing, self._config.decimal, self._decimal)
        numbers = parser.parse_cells(self.cells[index], lambda row, _: invalid_rows.append(row))
        return None if len(invalid_rows) > np.isfinite(numbers).sum() else numbers

    def find_timestamp_columns(self) -> list[int]:
        """Return the indices of the columns that form the timestamp, or an empty list if none is evident."""
        formats = {
            index: column_format for index in range(len(self.names)) if (column_format := self._classify_column(index))
        }
        time_only = [index for index, column_format in formats.items() if column_format == "time"]
        numeric = [index for index, column_format in formats.items() if column_format == "number"]
        parts = self._find_part_columns()
        time_of_day = time_only[:1] or [parts[part] for part in (dates.HOUR, dates.MINUTE) if part in parts]
        time_of_day = time_of_day or [index for index in numeric if self._normalized_names[index] == "time"]
        candidates = [[index] for index, column_format in formats.items() if column_format == "datetime"]
        candidates += [[index, *time_of_day] for index, column_format in formats.items() if column_format == "date"]
        if dates.YEAR in parts and (dates.MONTH in parts or dates.DAY in parts):
            candidates.append([*parts.values(), *time_only[: dates.HOUR not in parts]])
        candidates += [[index, *time_of_day] for index in numeric if self._normalized_names[index] == "date"]
        candidates += [[index] for index in numeric + time_only]
        # Take the first candidate with over half the maximum number of distinct values. This excludes columns such as
        # an installation date or the time of a daily maximum.
        distinct_counts = [self.count_distinct_rows(columns) for columns in candidates]
        return next(
            (
                columns
                for columns, count in zip(candidates, distinct_counts, strict=True)
                if count > max(1, max(distinct_counts) / 2)
            ),
            [],
        )

    def count_distinct_rows(self, columns: list[int]) -> int:
        """Return the number of distinct rows in `columns`."""
        return len(set(join_cells([self.cells[index] for index in columns])))

    def is_newest_first(self, time_columns: list[int]) -> bool:
        """Return whether the timestamps in `time_columns` are mostly descending."""
        # If the date order is ambiguous, either order gives the same direction.
        for order in (self._config.date_order, "dmy", "mdy"):
            config = self._config.model_copy(update={"date_order": order})
            parser = TimestampParser(config, [self.names[index] for index in time_columns], self._decimal)
            timestamps = parser.parse_columns(
                [self.cells[index] for index in time_columns], lambda _row, _message: None
            )
            if len(deltas := np.diff(timestamps[~np.isnan(timestamps)])):
                break
        return bool((deltas < 0).sum() > 4 * (deltas > 0).sum())

    def _classify_column(self, index: int) -> str | None:
        """Return "datetime", "date", "time" or "number" if column `index` can be part of a timestamp, else None."""
        texts = [text for text in join_cells([self.cells[index][:32]]) if normalize_cell(text) not in MISSING_MARKERS]
        if not texts:
            return None
        if self.parse_numbers(index) is not None:
            return "number" if _NUMERIC_TIME_NAME.fullmatch(self._normalized_names[index]) else None
        fields = dates.parse_date_fields(join_cells([self.cells[index]]))
        fields = fields[:, fields[dates.FORMAT] != dates.INVALID]
        if np.mean(dates.parse_date_fields(texts)[dates.FORMAT] == dates.INVALID) > 0.2:
            return None
        # The time 18.00.00 has the pattern of a dotted date, but month 0 does not exist.
        is_dotted_time = (fields[dates.FORMAT] == dates.DOTTED).all() and not fields[dates.MONTH].all()
        if is_dotted_time or (fields[dates.FORMAT] == dates.TIME_ONLY).all():
            return "time"
        return "datetime" if dates.compute_seconds_of_day(fields).any() or ":" in texts[0] else "date"

    def _find_part_columns(self) -> dict[int, int]:
        """Return the indices of the columns named after a timestamp field, keyed by field, from the year down."""
        columns_by_part: dict[int, int] = {}
        for part, names in enumerate(TIMESTAMP_PART_NAMES):
            part_names = (
                (*names, *DAY_OF_YEAR_NAMES) if part == dates.DAY and dates.MONTH not in columns_by_part else names
            )
            unassigned = [
                index
                for index, key in enumerate(self._normalized_names)
                if key in part_names and index not in columns_by_part.values()
            ]
            # "min" and "sec" often name other quantities, so they require the next larger field.
            if unassigned and (part <= dates.HOUR or part - 1 in columns_by_part):
                columns_by_part[part] = unassigned[0]
        return columns_by_part
