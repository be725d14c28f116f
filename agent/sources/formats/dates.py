"""Vectorized parsing of date and time strings into numeric fields.

strptime takes several microseconds per timestamp. A column has few patterns (its timestamps with every digit replaced
by 0), so the fields are located once per pattern, and numpy converts the digits.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cofit.common.readings import Floats

YEAR, MONTH, DAY, HOUR, MINUTE, SECOND, OFFSET, FORMAT = range(8)
"""Row indices of a field array. OFFSET is NaN for local time. FORMAT holds one of the constants below."""
ORDERED, UNORDERED, DOTTED, NAMED_MONTH, TIME_ONLY, INVALID = range(6)
"""UNORDERED and DOTTED dates, such as 03/04/24 and 03.04.24, keep their three numbers in the order of the text.
NAMED_MONTH dates, such as 03-Apr-24, are parsed as day first."""

DATE_ORDERS = {"dmy": [2, 1, 0], "mdy": [2, 0, 1], "ymd": [0, 1, 2]}

_MAX_TIMESTAMP_LENGTH = 64
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_MONTHS = "january february march april may june july august september october november december"
_ZONE_OFFSET_HOURS = {
    "z": 0,
    "utc": 0,
    "gmt": 0,
    "cet": 1,
    "cest": 2,
    "est": -5,
    "edt": -4,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
}
_IGNORED_WORD = re.compile(r"t|at|st|nd|rd|th|(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_OFFSET = re.compile(r"(?::00|t0{4,6})(?:[.,]0+)? ?(?:[ap]m ?)?(?:utc|gmt)?(([+-])(00?):?(00)?)(?: [a-z]+)? *$")
_TIME_OF_DAY = re.compile(r"(?<!0)(00?):(00?)(?::(00?)(?:[.,:](0+))?)?(?!0)")

type TextSpan = tuple[int, int]


@dataclass(frozen=True, slots=True)
class _DatePattern:
    """The affine map from the digits of a timestamp to its fields."""

    weights: Floats
    """The weight of each character's digit in each field."""
    constants: Floats
    meridiem_hours: int | None
    """0 for AM, 12 for PM."""


def parse_date_fields(texts: Sequence[str]) -> Floats:
    """Return the field array of `texts`, with one row per field (YEAR to FORMAT) and one column per text."""
    joined = "\n".join(texts)
    if not joined.isascii() or joined.count("\n") >= len(texts):
        texts = [re.sub(r"[^ -~]", " ", text) for text in texts]
        joined = "\n".join(texts)
    patterns = joined.translate(_DIGITS_TO_ZERO).split("\n")
    codes = {pattern: code for code, pattern in enumerate(dict.fromkeys(patterns))}
    pattern_codes = np.fromiter(map(codes.__getitem__, patterns), np.intp, len(patterns))
    lengths = np.array([len(pattern) + 1 for pattern in codes])[pattern_codes]
    starts = np.cumsum(lengths) - lengths
    characters = np.frombuffer(joined.encode(), np.uint8)
    fields = np.zeros((FORMAT + 1, len(texts)))
    for text, code in codes.items():
        indices = np.flatnonzero(pattern_codes == code)
        if (pattern := _compile_pattern(text)) is None:
            fields[FORMAT, indices] = INVALID
            continue
        digits = characters[starts[indices] + np.arange(len(text))[:, None]] - 48.0
        pattern_fields = pattern.weights @ digits + pattern.constants[:, None]
        if pattern.meridiem_hours is not None:
            pattern_fields[HOUR] = np.where(
                pattern_fields[HOUR] <= 12, pattern_fields[HOUR] % 12 + pattern.meridiem_hours, pattern_fields[HOUR]
            )
        fields[:, indices] = pattern_fields
    return fields


def compute_epoch_days(year: Floats, month: Floats, day: Floats) -> Floats:
    """Return the days since 1970, or NaN for an invalid date.

    Years 69 to 99 mean 1969 to 1999, and 0 to 68 mean 2000 to 2068.
    """
    year = np.where(year < 69, year + 2000, np.where(year < 100, year + 1900, year))
    is_valid = (year >= 100) & (year <= 9999) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_valid, (year - 1970) * 12 + month - 1, 0).astype(np.int64).astype("datetime64[M]")
    month_start, next_month_start = (
        boundary.astype("datetime64[D]").astype(np.float64) for boundary in (months, months + np.timedelta64(1, "M"))
    )
    return np.where(is_valid & (month_start + day - 1 < next_month_start), month_start + day - 1, np.nan)


def compute_seconds_of_day(fields: Floats) -> Floats:
    """Return the seconds since midnight for each column of `fields`, or NaN for an invalid time."""
    hour, minute, second = fields[HOUR : SECOND + 1]
    is_valid = (hour >= 0) & (hour < 25) & (minute >= 0) & (minute < 60) & (second >= 0) & (second < 61)
    seconds: Floats = np.where(is_valid, hour * 3600 + minute * 60 + second, np.nan)
    return seconds


def find_date_orders(dates: Floats, is_subdaily: bool, is_dotted: bool) -> list[str]:
    """Return the date orders that fit `dates`, a 3-row array of distinct UNORDERED dates.

    More than one result means that the dates are ambiguous. `is_subdaily` says that the time of day varies.
    """
    orders = [order for order in DATE_ORDERS if order != "ymd" or dates[2].max() < 100]
    days = {order: compute_epoch_days(*dates[DATE_ORDERS[order]]) for order in orders}
    min_invalid_count = min(np.isnan(days[order]).sum() for order in orders)
    orders = [order for order in orders if np.isnan(days[order]).sum() == min_invalid_count]
    # The wrong order turns consecutive days into large gaps. Without subdaily timestamps, up to 12 consecutive days
    # could also be the first days of consecutive months.
    if not min_invalid_count and dates.shape[1] > (1 if is_subdaily else 12):
        max_gaps = {order: np.diff(np.sort(days[order])).max() for order in orders}
        orders = [order for order in orders if max_gaps[order] < 5 * min(max_gaps.values())]
    return ["dmy"] if is_dotted and "dmy" in orders else orders


def is_year_first(fields: Floats) -> bool:
    """Return whether the NAMED_MONTH dates in `fields` are consecutive only with day and year swapped."""
    distinct_dates, is_subdaily = (
        np.unique(fields[[DAY, MONTH, YEAR]], axis=1),
        np.ptp(compute_seconds_of_day(fields)) > 0,
    )
    may_be_yearly = not is_subdaily and not np.ptp(fields[MONTH])
    return not may_be_yearly and find_date_orders(distinct_dates, bool(is_subdaily), is_dotted=False) == ["ymd"]


@lru_cache(4096)
def _compile_pattern(text: str) -> _DatePattern | None:
    """Locate the fields in `text`, a timestamp with every digit replaced by 0. Return None if it is not one."""
    if len(text) > _MAX_TIMESTAMP_LENGTH:
        return None
    text = text.lower()
    weights, constants = np.zeros((FORMAT + 1, len(text))), np.array([0, 0, 0, 0, 0, 0, np.nan, ORDERED])

    def set_weights(field: int, span: TextSpan, unit: float = 1) -> None:
        weights[field, span[0] : span[1]] = unit * 10.0 ** np.arange(span[1] - span[0])[::-1]

    if offset := _OFFSET.search(text):
        sign, constants[OFFSET] = int(offset[2] + "1"), 0
        set_weights(OFFSET, offset.span(3), sign * 3600)
        set_weights(OFFSET, offset.span(4), sign * 60)
        text = text[: offset.start(1)]
    meridiem_hours = None
    for word in re.findall("[a-z]+", re.sub(r"([ap])\. ?m\.?", r"\1m", text)):
        months = [number for number, name in enumerate(_MONTHS.split(), 1) if len(word) > 2 and name.startswith(word)]
        if months:
            constants[MONTH] = months[0]
        elif word in ("am", "pm"):
            meridiem_hours = 12 * (word == "pm")
        elif word in _ZONE_OFFSET_HOURS:
            constants[OFFSET] = _ZONE_OFFSET_HOURS[word] * 3600
        elif not _IGNORED_WORD.fullmatch(word):
            return None
    time_spans: list[TextSpan] = []
    if time_match := _TIME_OF_DAY.search(text):
        time_spans = [time_match.span(group) for group in range(1, 5) if time_match[group]]
        text = text[: time_match.start()] + " " * len(time_match[0]) + text[time_match.end() :]
    digit_spans = [run.span() for run in re.finditer("0+", text)]
    date_spans = _pop_date_spans(digit_spans, has_month_name=bool(constants[MONTH]))
    if date_spans is None or (time_match and digit_spans) or not (date_spans or time_match):
        return None
    time_spans = time_spans or _split_time_spans(digit_spans)
    if len(time_spans) > 4 or any(end - start > 2 for start, end in time_spans[:3]):
        return None
    for field, span in [*date_spans.items(), *zip((HOUR, MINUTE, SECOND), time_spans, strict=False)]:
        set_weights(field, span)
    if len(time_spans) == 2 and re.fullmatch("[.,]0", text[time_spans[0][1] : time_spans[1][1]]):
        set_weights(MINUTE, time_spans[1], 60)  # 18.5 could mean 18:30 or 18:50, so scale all but 18.0 out of range
    if len(time_spans) == 4:
        set_weights(SECOND, time_spans[3], 10.0 ** (time_spans[3][0] - time_spans[3][1]))
    if not date_spans:
        constants[FORMAT] = TIME_ONLY
    elif DAY not in date_spans:
        constants[DAY] = 1
    elif MONTH in date_spans and date_spans[YEAR][1] - date_spans[YEAR][0] < 4:
        constants[FORMAT] = DOTTED if text[date_spans[YEAR][1]] == "." else UNORDERED
    elif re.match(r"\W*00?\W*[a-z]+\W*00(?!0)", text):
        constants[FORMAT] = NAMED_MONTH
    return _DatePattern(weights, constants, meridiem_hours)


def _pop_date_spans(digit_spans: list[TextSpan], has_month_name: bool) -> dict[int, TextSpan] | None:
    """Remove the date's spans from the front of `digit_spans` and return them by field, or None if too few."""
    sizes = [end - start for start, end in digit_spans[:3]]
    if not digit_spans:
        return None if has_month_name else {}
    if has_month_name:
        order = [YEAR] if sizes == [4] else [YEAR, DAY] if sizes[0] == 4 else [DAY, YEAR]
    elif sizes[0] in (6, 8, 10, 12, 14):
        start, end = digit_spans.pop(0)
        digit_spans[:0] = [(start, start + 4), *((position, position + 2) for position in range(start + 4, end, 2))]
        order = [YEAR, MONTH, DAY][: len(digit_spans)]
    elif len(sizes) == 2 and 4 in sizes:
        order = [YEAR, MONTH] if sizes[0] == 4 else [MONTH, YEAR]
    else:
        order = [YEAR, MONTH, DAY]
    return {field: digit_spans.pop(0) for field in order} if len(digit_spans) >= len(order) else None


def _split_time_spans(digit_spans: list[TextSpan]) -> list[TextSpan]:
    """Return the spans of hour, minute, second and fraction in a time such as 18.00.00, 1800 or 180000."""
    if not digit_spans or digit_spans[0][1] - digit_spans[0][0] <= 2:
        return digit_spans
    start, end = digit_spans[0]
    return [(max(start, position - 2), position) for position in range(end, start, -2)][::-1] + digit_spans[1:]
