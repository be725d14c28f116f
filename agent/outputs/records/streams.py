"""The fields of each record stream, and their JSON Lines and CSV encodings."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cofit.common.config.values import MONTH_SECONDS
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Steps

type RecordValues = Sequence[Any]
"""A record's values, in the order of its stream's fields. The outbox prepends `agent` and `serial`."""

_COMMON_FIELDS = ("agent", "serial", "time", "step")
FIELDS = {
    "forecasts": (*_COMMON_FIELDS, "output", "forecast", "low", "high", "level", "origin", "last_reading"),
    "estimates": (*_COMMON_FIELDS, "output", "order", "intercept", "coefficients", "stderr"),
    "alarms": (*_COMMON_FIELDS, "column", "kind", "state", "value", "expected", "message"),
    "trace": (*_COMMON_FIELDS, "output", "actual", "predicted", "baseline"),
}
SERVED_STREAMS = ("forecasts", "estimates", "alarms")
_CSV_FIELDS = FIELDS | {"estimates": (*_COMMON_FIELDS, "output", "term", "value", "stderr")}
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def format_step_times(metadata: SourceMetadata, steps: Steps) -> list[str | None]:
    """Return the ISO 8601 UTC timestamp of each of `steps`, or None for each if `metadata` has no time axis."""
    if metadata.start is None or metadata.interval is None:
        return [None] * len(steps)
    start = np.datetime64(round(metadata.start * 1e6), "us")
    if metadata.interval % MONTH_SECONDS == 0:
        month = start.astype("M8[M]")
        months = month + (steps * round(metadata.interval / MONTH_SECONDS)).astype("m8[M]")
        datetimes = np.minimum(
            months + (start - month),
            months + np.timedelta64(1, "M") - np.timedelta64(1, "D") + (start - start.astype("M8[D]")),
        )
    else:
        datetimes = start + np.round(steps * metadata.interval * 1e6).astype("m8[us]")
    has_whole_seconds = metadata.start.is_integer() and metadata.interval.is_integer()
    timestamps: list[str | None] = np.datetime_as_string(datetimes, "s" if has_whole_seconds else "us", "UTC").tolist()
    return timestamps


def convert_to_json_numbers(values: Any) -> list[Any]:
    """Return the array `values` as nested lists, with None in place of NaN and infinity."""
    is_finite = np.isfinite(values)
    json_values: list[Any] = (values if is_finite.all() else np.where(is_finite, values, np.array(None))).tolist()
    return json_values


def escape_csv_formula(cell: str) -> str:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def convert_record_to_dict(stream: str, record: RecordValues) -> dict[str, Any]:
    return dict(zip(FIELDS[stream], record, strict=True))


def encode_json_record(stream: str, record: RecordValues) -> str:
    return _encode_json(convert_record_to_dict(stream, record))


def encode_json_lines(stream: str, records: Iterable[RecordValues]) -> bytes:
    return "".join([encode_json_record(stream, record) + "\n" for record in records]).encode()


def encode_csv_header(stream: str) -> bytes:
    return _encode_csv([_CSV_FIELDS[stream]])


def encode_csv_lines(stream: str, records: Iterable[RecordValues]) -> bytes:
    return _encode_csv(_split_by_term(records) if stream == "estimates" else records)


def _split_by_term(records: Iterable[RecordValues]) -> Iterator[RecordValues]:
    """Yield one CSV record per term of each estimate. Terms can't be columns, because they change with the order."""
    for *common_values, _, intercept, coefficients, stderr in records:
        yield (*common_values, "(intercept)", intercept, None)
        yield from ((*common_values, term, value, stderr[term]) for term, value in coefficients.items())


def _encode_csv(records: Iterable[RecordValues]) -> bytes:
    buffer = io.StringIO()
    escaped_records = (
        [escape_csv_formula(cell) if type(cell) is str else cell for cell in record] for record in records
    )
    csv.writer(buffer, lineterminator="\n").writerows(escaped_records)
    return buffer.getvalue().encode()
