"""Number formatting, and chart axes that map values to positions in percent of the chart size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


def format_number(value: float | None, digits: int = 3) -> str:
    """Return `value` with at least `digits` significant digits, or an en dash if it is None or not finite."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e9:
        text = f"{value:.{digits - 1}e}".replace("e+", "e").replace("e0", "e").replace("e-0", "e-")
    else:
        text = f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
    return text.replace("-", "\N{MINUS SIGN}")


class Tick(NamedTuple):
    """An axis label and its position in percent."""

    position: float
    label: str


@dataclass(frozen=True)
class Axis:
    """A linear scale that maps `low` to 0% and `high` to 100%."""

    low: float
    high: float

    @classmethod
    def from_values(cls, values: Iterable[float | None], margin: float = 0.06) -> Self:
        """Return an axis that spans the finite `values`, padded at each end by `margin` times their range."""
        finite_values = [value for value in values if value is not None and math.isfinite(value)] or [0.0]
        low, high = min(finite_values), max(finite_values)
        padding = max(margin * (high - low), 1e-9 * abs(high)) if high > low else 0.05 * abs(high) or 1.0
        return cls(low - padding, high + padding)

    def scale_value(self, value: float) -> float:
        """Return the position of `value` in percent, clamped to [-2, 102]."""
        return round(min(max(100 * (value - self.low) / (self.high - self.low), -2), 102), 2)

    def compute_ticks(self, max_intervals: int = 5) -> list[Tick]:
        """Return ticks spaced by 1, 2 or 5 times a power of ten, with at most `max_intervals` intervals."""
        min_spacing = (self.high - self.low) / max_intervals
        power = 10.0 ** math.floor(math.log10(min_spacing))
        spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_spacing)
        multiples = range(math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1)
        last_digit_exponent = math.floor(math.log10(spacing) + 1e-9)
        return [
            Tick(
                self.scale_value(value),
                format_number(value, 1 + math.floor(math.log10(abs(value or 1)) + 1e-9) - last_digit_exponent),
            )
            for value in (spacing * multiple for multiple in multiples)
        ]


def format_polyline(
    x_axis: Axis, y_axis: Axis, xs: Sequence[float], ys: Sequence[float | None], max_x_step: float = math.inf
) -> str:
    """Return an SVG path in a 100 by 100 box, with a break at each missing value and each x step above `max_x_step`."""
    commands, previous_x = [], None
    for x, y in zip(xs, ys, strict=True):
        if y is None or not math.isfinite(y):
            previous_x = None
            continue
        point = f"{x_axis.scale_value(x):g} {100 - y_axis.scale_value(y):.1f}"
        commands.append(f"L{point}" if previous_x is not None and x - previous_x <= max_x_step else f"M{point}h0")
        previous_x = x
    return "".join(commands)
