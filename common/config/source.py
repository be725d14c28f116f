"""The [source] table, and each agent's own `source`."""

import codecs
import re
from datetime import timedelta, timezone, tzinfo
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, field_validator

from cofit.common.config.values import Duration, Names, Section, parse_duration, wrap_in_list

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "excel": 86400.0}
EVERY_COLUMN = "*"


def parse_zone(name: str) -> tzinfo:
    """Return the time zone for an IANA `name` or an offset such as "-08:00". Raises ValueError if it is unknown."""
    if match := re.fullmatch(r"(?:UTC|GMT)? ?([+-])(\d\d?):?(\d\d)?", name):
        return timezone(int(match[1] + "1") * timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError(f'{name!r} is not a time zone; write one like "Europe/Berlin" or "-08:00"') from None


def _expand_to_all_columns(value: Any) -> Any:
    return value if isinstance(value, dict) else {EVERY_COLUMN: value}


class SourceConfig(Section):
    """The location of a source, and the settings for parsing and resampling its readings."""

    url: str = Field("", description="A path or URL.")
    time: Names = Field([], description="The column(s) of the timestamp. Without it each row is a step.")
    step: Duration | None = Field(None, description="The grid interval. Default: the most frequent interval.")
    missing: Annotated[list[float | str], BeforeValidator(wrap_in_list)] = Field(
        [], description="Extra markers of a missing value, such as -200."
    )
    valid: dict[str, tuple[float, float]] = Field({}, description="The range of valid values, by column.")
    columns: dict[str, str] = Field({}, description="The source's name for a column of the model.")
    where: dict[str, str] = Field({}, description="Read only the rows that have these values, by column.")
    hold: Annotated[dict[str, Duration], BeforeValidator(_expand_to_all_columns)] = Field(
        {}, description="How long to forward-fill missing values: one duration, or one per column."
    )
    late: Annotated[float, BeforeValidator(parse_duration), Field(ge=0)] | None = Field(
        None, description="How long a live step waits for late readings. Default: for each column, up to one step."
    )
    timezone: str | None = Field(None, description="The time zone of timestamps without an offset. Default: UTC.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = Field(
        None, description="The field order of dates such as 03/04/24. Default: inferred from the other dates."
    )
    time_format: str | None = Field(
        None, description="A strptime pattern, or the unit of numeric timestamps: s, ms, us, ns or excel."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal separator. Default: inferred.")
    encoding: str | None = Field(None, description="The text encoding. Default: UTF-8, UTF-16 or Windows-1252.")
    follow: bool = Field(False, description="Keep reading the file as it grows and is rotated.")
    poll: Duration | None = Field(None, description="The polling interval of an http(s) URL. Default: fetch once.")
    topics: dict[str, str] = Field({}, description="The MQTT topic of a column, if it differs from the URL's.")
    options: dict[str, Any] = Field({}, description="Keyword arguments for a Python source.")

    @field_validator("valid")
    @classmethod
    def _validate_ranges(cls, ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        for column, (low, high) in ranges.items():
            if low > high:
                raise ValueError(f"the range of {column!r} is empty; write it as [{high:g}, {low:g}]")
        return ranges

    @field_validator("where", "columns", mode="before")
    @classmethod
    def _convert_integers_to_strings(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return {key: str(value) if isinstance(value, int) else value for key, value in table.items()}

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        if name is not None:
            parse_zone(name)
        return name

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, text: str | None) -> str | None:
        if text is not None and text not in TIME_UNITS and "%" not in text:
            raise ValueError(f'{text!r} is neither a pattern like "%d/%m/%Y %H:%M" nor one of {", ".join(TIME_UNITS)}')
        return text

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f'{name!r} is not a text encoding; write one like "utf-8" or "cp1251"') from None
        return name and codecs.lookup(name).name


def is_live(config: SourceConfig) -> bool:
    """Return whether `config` describes a live source, without opening it. Equal to the source's `metadata.live`."""
    scheme = get_scheme(config.url)
    return {"file": config.follow, "http": bool(config.poll), "https": bool(config.poll), "demo": False}.get(
        scheme, True
    )


def get_scheme(url: str) -> str:
    """Return the lower-case scheme of `url`: "stdin" for "-", and "file" for a path."""
    if url == "-":
        return "stdin"
    match = re.match(r"([A-Za-z][\w.+-]+):", url)
    return match[1].lower() if match else "file"
