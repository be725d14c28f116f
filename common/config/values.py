"""Value types that several sections of network.toml share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


class Section(BaseModel):
    """A table of network.toml. Each field's description is also the help of its command-line flag."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def parse_duration(value: Any) -> Any:
    """Return the seconds in a `value` such as "250ms" or "2h". The default unit is s; a non-string is unchanged."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]*)\s*", value.lower())
    if not match or (match[2] or "s") not in _SECONDS_PER_UNIT:
        raise ValueError(f'{value!r} is not a duration; write one like "250ms", "10s", "5min", "2h" or "1d"')
    return float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest of the units d, h and min that divides it, or else in s."""
    unit = next((unit for unit in ("d", "h", "min") if seconds % _SECONDS_PER_UNIT[unit] == 0), "s")
    return f"{seconds / _SECONDS_PER_UNIT[unit]:g}{unit}"


def wrap_in_list(value: Any) -> Any:
    """Return a scalar `value` as a one-element list, and any other value unchanged."""
    return [value] if isinstance(value, str | int | float) else value


Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Names = Annotated[list[str], BeforeValidator(wrap_in_list)]


MONTH_SECONDS = 2_629_746.0
"""The mean month length. Monthly timestamps stay within three days of its multiples, so no calendar is needed."""
