"""Converts settings that are either a step count or a duration."""

import math

from cofit.common.config.values import parse_duration
from cofit.common.errors import InputError


def convert_to_steps(key: str, value: int | str | None, interval: float | None) -> int | None:
    """Return the `value` of `output.key` in steps of `interval` seconds, rounded up. None stays None."""
    if not isinstance(value, str):
        return value
    if interval is None:
        raise InputError(f"output.{key}: {value!r} needs a time grid; set source.time or source.step, or give steps")
    return max(1, math.ceil(float(parse_duration(value)) / interval - 1e-9))
