"""Parsing of numbers with either decimal separator, digit grouping and missing-value markers."""

import math
import re
from collections.abc import Iterable

import numpy as np

from cofit.agent.sources.formats.cells import CellErrorHandler, Cells, quote_cell
from cofit.common.readings import Floats

MISSING_MARKERS = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "none", "nil", "mm", "missing", "unknown", "unavailable"}
    | {"-", "--", "---", "----", "\u2013", "\u2014", "?", ".", "\\n"}
    | {"#n/a", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
_BOOLEANS = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0}
_FULLWIDTH_PUNCTUATION = {"\uff0e": ".", "\uff0c": ",", "\uff0d": "-", "\uff0b": "+"}
_ASCII_PUNCTUATION = str.maketrans(
    {"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'", "\0": None} | _FULLWIDTH_PUNCTUATION
)
_NUMBER_PATTERNS = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?(e[-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d*)?(e[-+]?\d+)?"),
}


def normalize_cell(cell: object) -> str:
    """Return `cell` as stripped lower-case text, with Unicode signs and spaces replaced by ASCII ones."""
    return str(cell).translate(_ASCII_PUNCTUATION).strip().lower()


def parse_number_candidates(text: str) -> dict[str, float]:
    """Return the value of normalized `text` under each decimal separator that parses it. `1,234` has two."""
    text = text.removesuffix("%").rstrip()
    if not any(map(str.isdigit, text.partition("e")[0])):
        return {}
    return {
        separator: float(re.sub(rf"[^-+\de{separator}]", "", text).replace(",", "."))
        for separator, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }


def parse_numeric_markers(markers: Iterable[object]) -> list[float]:
    """Return the values of those missing-value `markers` that are numeric."""
    return [
        next(iter(candidates.values()))
        for marker in markers
        if (candidates := parse_number_candidates(normalize_cell(marker)))
    ]


def detect_decimal_separator(cells: Iterable[object]) -> str | None:
    """Return the decimal separator of most unambiguous numbers in `cells`, or None if there are none."""
    votes = [
        next(iter(candidates))
        for cell in cells
        if len(candidates := parse_number_candidates(normalize_cell(cell))) == 1
    ]
    return max(".,", key=votes.count) if votes else None


class NumberParser:
    """Parses one column. `decimal` is the configured separator, and `hint` the one detected in the whole table."""

    def __init__(self, markers: Iterable[object] = (), decimal: str | None = None, hint: str | None = None) -> None:
        self._markers = MISSING_MARKERS | {normalize_cell(marker) for marker in markers if isinstance(marker, str)}
        self._separator = decimal
        self._hint = hint

    def parse_cells(self, cells: Cells, on_error: CellErrorHandler) -> Floats:
        """Return the values of `cells`, with NaN for missing ones.

        Each invalid cell is NaN and passed to `on_error`.
        """
        if isinstance(cells, np.ndarray):
            if cells.dtype.kind in "biuf":
                return cells.astype(np.float64)
            cells = (cells if cells.dtype.kind == "O" else cells.astype(str)).tolist()
        if (self._separator or self._hint) != ",":
            try:
                return np.fromiter(map(float, cells), np.float64, len(cells))
            except ValueError, TypeError, OverflowError:
                pass
        try:
            values_by_cell = dict.fromkeys(cells)
        except TypeError:
            values_by_cell = dict.fromkeys(cells := [str(cell) for cell in cells])
        if self._separator is None:
            punctuated = [cell for cell in values_by_cell if isinstance(cell, str) and ("," in cell or "." in cell)]
            self._separator = detect_decimal_separator(punctuated[:50]) or (
                detect_decimal_separator(punctuated) if self._hint is None else None
            )
        has_decimal_comma, errors = (self._separator or self._hint) == ",", {}
        for cell in values_by_cell:
            try:
                values_by_cell[cell] = float(cell.replace(".", "!").replace(",", ".") if has_decimal_comma else cell)
            except ValueError, TypeError, OverflowError, AttributeError:
                try:
                    values_by_cell[cell] = self._parse_special_cell(cell)
                except ValueError as error:
                    values_by_cell[cell], errors[cell] = math.nan, str(error)
        if errors:
            for row, cell in enumerate(cells):
                if cell in errors:
                    on_error(row, errors[cell])
        return np.fromiter(map(values_by_cell.__getitem__, cells), np.float64, len(cells))

    def _parse_special_cell(self, cell: object) -> float:
        """Return the value of a `cell` that `float` rejects. Raises ValueError if it is invalid or ambiguous."""
        text = normalize_cell(cell)
        if text in self._markers:
            return math.nan
        if text in _BOOLEANS:
            return _BOOLEANS[text]
        if isinstance(cell, int | float):
            return float(text)
        candidates = parse_number_candidates(text)
        if not candidates:
            raise ValueError(
                f"{quote_cell(cell)} is not a number; correct it, or add it to `missing` if it marks a missing value"
            )
        if len(set(candidates.values())) == 1:
            return next(iter(candidates.values()))
        if separator := self._separator or self._hint or ("." if "," not in text else None):
            return candidates[separator]
        raise ValueError(
            f'{quote_cell(cell)} could be {candidates["."]:g} or {candidates[","]:g}; set `decimal` to "." or ","'
        )
