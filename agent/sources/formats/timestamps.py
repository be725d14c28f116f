"""Parsing of a source's time columns into seconds since 1970."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cofit.agent.sources.formats import dates
from cofit.agent.sources.formats.cells import CellChunk, CellErrorHandler, Cells, Mask, quote_cell
from cofit.agent.sources.formats.column_names import normalize_column_name, strip_unit
from cofit.agent.sources.formats.dates import (
    DAY,
    DOTTED,
    FORMAT,
    INVALID,
    MONTH,
    NAMED_MONTH,
    OFFSET,
    TIME_ONLY,
    UNORDERED,
    YEAR,
)
from cofit.agent.sources.formats.numbers import MISSING_MARKERS, NumberParser, normalize_cell
from cofit.agent.sources.formats.time_zones import LocalClock
from cofit.common.config.source import TIME_UNITS, SourceConfig, parse_zone
from cofit.common.readings import Floats

TIMESTAMP_PART_NAMES = (
    ("year", "yyyy", "yy", "yr"),
    ("month", "mo", "mon", "mm"),
    ("day", "dd", "dy"),
    ("hour", "hh", "hr"),
    ("minute", "min", "mn", "mi", "mm"),
    ("second", "sec", "ss"),
)
"""The recognized column names for each timestamp field, from the year down."""
DAY_OF_YEAR_NAMES = ("doy", "dayofyear", "jday", "julianday")
_EXCEL_EPOCH_DAYS = 25569
_LEAP_YEAR = 1972  # the default year, so that 29 February is valid
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])((0[1-9]|[12]\d|3[01])(([01]\d|2[0-4])([0-5]\d){0,2})?)?")
_PROBE_ROW_COUNT = 16  # rows sampled to test whether a chunk is numeric


class TimestampParser:
    """Parses the time columns `names`, detecting the format from the first rows unless `config` sets it."""

    def __init__(self, config: SourceConfig, names: list[str], decimal: str | None = None) -> None:
        self.detected_format: dict[str, Any] = {"order": None, "clocks": {}}
        """The format detected so far, which a live source stores in its position. Settings take precedence."""
        self._configured_order = config.date_order
        self._names = [normalize_column_name(strip_unit(name)) for name in names]
        self._format = config.time_format
        self._number_parser = NumberParser((), config.decimal, decimal)
        header_zone = re.search(r"(?:GMT|UTC) ?[+-](?:0?\d|1[0-4])(?::?[0-5]\d)?\b", " ".join(names))
        zone = config.timezone or (header_zone and header_zone[0])
        self._zone = parse_zone(zone) if zone else None

    @property
    def _order(self) -> str | None:
        return self._configured_order or self.detected_format["order"]

    def detect_date_order(self, chunks: Iterable[list[Cells]]) -> None:
        """Consume `chunks` of the time columns until the dates determine whether 03/04 is in March or April."""
        distinct_dates = np.empty((3, 0))
        for columns in chunks:
            if self._order or self._format:
                return
            fields = dates.parse_date_fields(join_cells(columns))
            if not np.isin(fields[FORMAT], (UNORDERED, DOTTED)).any():
                return
            distinct_dates = self._update_date_order(fields, distinct_dates)

    def parse_columns(
        self, columns: list[Cells], on_error: CellErrorHandler, sites: NDArray[np.intp] | None = None
    ) -> Floats:
        """Return the UTC timestamps in `columns`, with NaN where one is missing or invalid.

        Invalid rows are passed to `on_error`. Rows with different codes in `sites` have separate local clocks.
        """
        first_column = columns[0]
        if len(columns) == 1 and isinstance(first_column, np.ndarray) and first_column.dtype.kind == "M":
            seconds = (first_column.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
            return self._convert_to_utc(seconds, np.full(len(first_column), np.nan), sites)
        if self._format and self._format not in TIME_UNITS:
            fields = _parse_with_format(join_cells(columns), self._format)
        else:
            numbers, is_text = self._parse_numbers(columns)
            if len(columns) == 1 and not is_text.any():
                return self._convert_numeric_timestamps(numbers[0], sites)
            if is_text.any() and not is_text.all():
                return self._parse_mixed_rows(columns, is_text, on_error, sites)
            fields = dates.parse_date_fields(join_cells(columns)) if is_text.any() else self._combine_parts(numbers)
        is_unordered = np.isin(fields[FORMAT], (UNORDERED, DOTTED))
        if is_unordered.any():
            if not self._order:
                self._update_date_order(fields, np.empty((3, 0)))
            order = self._order
            fields[:3, is_unordered] = fields[dates.DATE_ORDERS[order]][:, is_unordered] if order else np.nan
        if (has_month_name := fields[FORMAT] == NAMED_MONTH).any() and self._is_year_first(fields[:, has_month_name]):
            fields[:3, has_month_name] = fields[:3, has_month_name][::-1]
        seconds = dates.compute_epoch_days(*fields[:3]) * 86400 + dates.compute_seconds_of_day(fields)
        seconds[fields[FORMAT] == INVALID] = np.nan
        if (fields[FORMAT] == TIME_ONLY).any() and np.isnan(seconds).all():
            seconds = np.where(fields[FORMAT] == TIME_ONLY, dates.compute_seconds_of_day(fields), np.nan)
            for clock, rows in self._iterate_clocks(~np.isnan(seconds), sites):
                seconds[rows] = clock.unwrap_days(seconds[rows])
            fields[OFFSET] = 0
        for row in np.flatnonzero(np.isnan(seconds)).tolist():
            if not any(normalize_cell(cells[row]) in MISSING_MARKERS for cells in columns):
                on_error(
                    row, self._format_error(" ".join(str(cells[row]) for cells in columns), bool(is_unordered[row]))
                )
        return self._convert_to_utc(seconds, fields[OFFSET], sites)

    def _parse_mixed_rows(
        self, columns: list[Cells], is_text: Mask, on_error: CellErrorHandler, sites: NDArray[np.intp] | None
    ) -> Floats:
        """Parse numeric and text rows separately, so that one invalid timestamp does not invalidate the others."""
        seconds = np.empty(len(is_text))
        for rows in (~is_text, is_text):
            subset = CellChunk(columns, np.arange(len(is_text))).select_rows(rows)
            subset_sites = None if sites is None else sites[rows]
            seconds[rows] = self.parse_columns(
                subset.columns, partial(_report_subset_error, subset.line_numbers, on_error), subset_sites
            )
        return seconds

    def _format_error(self, text: str, is_unordered: bool) -> str:
        if is_unordered and not self._order:
            return f'{quote_cell(text)} could be day first or month first; set `date_order` to "dmy", "mdy" or "ymd"'
        if is_unordered:
            return f"{quote_cell(text)} is not a time in {self._order} order; correct it, or set `date_order`"
        if self._format:
            return f"{quote_cell(text)} does not match `time_format` {self._format!r}; correct one of them"
        return f'{quote_cell(text)} is not a time; correct it, or set `time_format` to a pattern like "%d/%m/%Y %H:%M"'

    def _update_date_order(self, fields: Floats, distinct_dates: Floats) -> Floats:
        """Return `distinct_dates` extended by those in `fields`, and store the date order if only one fits them."""
        new_dates = fields[:3, np.isin(fields[FORMAT], (UNORDERED, DOTTED))]
        distinct_dates = np.unique(np.hstack([distinct_dates, new_dates]), axis=1)
        is_subdaily = len(np.unique(dates.compute_seconds_of_day(fields))) > 1
        orders = dates.find_date_orders(distinct_dates, is_subdaily, is_dotted=bool((fields[FORMAT] == DOTTED).any()))
        if len(orders) == 1:
            self.detected_format["order"] = orders[0]
        return distinct_dates

    def _is_year_first(self, fields: Floats) -> bool:
        if "year first" not in self.detected_format:
            self.detected_format["year first"] = dates.is_year_first(fields)
        return self._configured_order == "ymd" if self._configured_order else bool(self.detected_format["year first"])

    def _parse_numbers(self, columns: list[Cells]) -> tuple[list[Floats], Mask]:
        """Return `columns` as numbers, and a mask of the rows to parse as text, including digits such as 20240131."""
        is_text = np.zeros(len(columns[0]), bool)
        # Parsing text as a number fails slowly, so probe a few rows first.
        for stride in (len(is_text) // _PROBE_ROW_COUNT, 1) if len(is_text) > _PROBE_ROW_COUNT else (1,):
            probed_is_text = is_text[::stride]
            on_error = partial(_mark_row, probed_is_text)
            numbers = [self._number_parser.parse_cells(cells[::stride], on_error) for cells in columns]
            finite_numbers = numbers[0][~probed_is_text & np.isfinite(numbers[0])]
            # Among text timestamps, a small number is an invalid cell and not a Unix time.
            if (
                probed_is_text.sum() > len(finite_numbers)
                and not (finite_numbers > 1e9).any()
                and "unit" not in self.detected_format
            ):
                return [], np.ones_like(is_text)
        if "compact" not in self.detected_format and len(finite_numbers):
            self.detected_format["compact"] = all(_COMPACT_DATE.fullmatch(f"{x:.15g}") for x in finite_numbers)
        return numbers, is_text | bool(self.detected_format.get("compact") and not self._format)

    def _convert_numeric_timestamps(self, numbers: Floats, sites: NDArray[np.intp] | None) -> Floats:
        """Return `numbers` in seconds.

        They are Unix times in a unit inferred from their magnitude, Excel serial days, or a counter.
        """
        numbers[~np.isfinite(numbers)] = np.nan
        if "unit" not in self.detected_format and not np.isnan(numbers).all():
            magnitude = np.nanmedian(np.abs(numbers))
            unit = "ns" if magnitude > 1e17 else "us" if magnitude > 1e14 else "ms" if magnitude > 1e11 else "s"
            is_excel = 20_000 < magnitude < 80_000 and ("date" in self._names[0] or _has_day_fractions(numbers))
            self.detected_format["unit"] = "excel" if is_excel else unit
        if (unit := self._format or self.detected_format.get("unit", "s")) == "excel":
            return self._convert_to_utc(np.round((numbers - _EXCEL_EPOCH_DAYS) * 86400, 1), numbers * np.nan, sites)
        return numbers / round(1 / TIME_UNITS[unit])

    def _combine_parts(self, numbers: list[Floats]) -> Floats:
        """Return the field array for one column of `numbers` per field.

        Columns are matched by name if all names are recognized, and otherwise by position from the year down.
        """
        fields = np.zeros((FORMAT + 1, len(numbers[0])))
        fields[[MONTH, DAY]], fields[OFFSET] = 1, np.nan
        field_indices: list[int | None] = []
        for name in self._names:
            matching_fields = (
                part for part, names in enumerate(TIMESTAMP_PART_NAMES) if name in names and part not in field_indices
            )
            field_indices.append(DAY if name in DAY_OF_YEAR_NAMES else next(matching_fields, None))
        for field_index, column in zip(
            range(len(TIMESTAMP_PART_NAMES)) if None in field_indices else field_indices, numbers, strict=False
        ):
            fields[field_index] = column
        if None not in field_indices and YEAR not in field_indices:
            fields[YEAR] = _LEAP_YEAR
            fields[FORMAT] = dates.ORDERED if DAY in field_indices else TIME_ONLY
            fields[MONTH] *= DAY in field_indices
        if None not in field_indices and set(self._names) & set(DAY_OF_YEAR_NAMES):
            days = dates.compute_epoch_days(fields[YEAR], fields[MONTH], fields[MONTH]) + fields[DAY] - 1
            day = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
            month = day.astype("datetime64[M]")
            fields[MONTH], fields[DAY] = month.astype(np.int64) % 12 + 1, (day - month).astype(np.int64) + 1 + days % 1
        return fields

    def _convert_to_utc(self, seconds: Floats, offsets: Floats, sites: NDArray[np.intp] | None) -> Floats:
        """Return `seconds` in UTC, using `offsets`, or the source's time zone where the offset is NaN."""
        if self._zone:
            for clock, rows in self._iterate_clocks(np.isnan(offsets) & ~np.isnan(seconds), sites):
                seconds[rows] = clock.convert_to_utc(seconds[rows], self._zone)
        return seconds - np.nan_to_num(offsets)

    def _iterate_clocks(
        self, mask: Any, sites: NDArray[np.intp] | None
    ) -> Iterable[tuple[LocalClock, NDArray[np.intp]]]:
        """Yield each site's local clock with the indices of its rows in `mask`."""
        rows = np.flatnonzero(mask)
        codes = np.zeros(len(rows), np.intp) if sites is None else sites[rows]
        for code in np.unique(codes):
            yield LocalClock(self.detected_format["clocks"].setdefault(str(code), {})), rows[codes == code]


def _mark_row(mask: Mask, row: int, _message: str) -> None:
    mask[row] = True


def _report_subset_error(rows: NDArray[np.int64], on_error: CellErrorHandler, row: int, message: str) -> None:
    on_error(int(rows[row]), message)


def _has_day_fractions(numbers: Floats) -> bool:
    """Return whether `numbers` advance by whole minutes in units of days, such as 1/24, unlike a counter."""
    deltas = np.abs(np.diff(numbers))
    median_delta = float(np.median(deltas[deltas > 0])) if (deltas > 0).any() else 0.0
    minutes = round(median_delta * 1440)
    return minutes % 9 != 0 and 1440 % minutes == 0 and abs(median_delta * 1440 - minutes) < 0.002


def join_cells(columns: list[Cells]) -> list[str]:
    """Return one string per row of `columns`, with the cells joined by spaces."""
    texts = []
    for cells in columns:
        if isinstance(cells, np.ndarray) and cells.dtype.kind == "M":
            cells = np.datetime_as_string(cells, unit="auto")
        cell_list = cells.tolist() if isinstance(cells, np.ndarray) else cells
        texts.append(
            cell_list if set(map(type, cell_list)) == {str} else [str(cell).removesuffix(".0") for cell in cell_list]
        )
    return list(texts[0] if len(texts) == 1 else map(" ".join, zip(*texts, strict=True)))


def _parse_with_format(texts: list[str], pattern: str) -> Floats:
    """Return the field array of `texts` parsed with the strptime `pattern`. Mismatches are marked INVALID."""
    fields = np.full((len(texts), FORMAT + 1), float(INVALID))
    date_format = dates.ORDERED if re.search("%[YyGcxmbBdj]", pattern) else TIME_ONLY
    # strptime's default year, 1900, has no 29 February.
    year, pattern = ("", pattern) if re.search("%[YyGcx]", pattern) else (f"{_LEAP_YEAR} ", f"%Y {pattern}")
    for row, text in enumerate(texts):
        try:
            parsed = datetime.strptime(year + text.strip(), pattern)
            if parsed.tzinfo:
                parsed = parsed.astimezone(UTC)
        except ValueError, OverflowError, re.error:
            continue
        second = parsed.second + parsed.microsecond / 1e6
        fields[row] = (*parsed.timetuple()[:5], second, 0 if parsed.tzinfo else np.nan, date_format)
    fields[:, MONTH] *= date_format != TIME_ONLY
    return fields.T
