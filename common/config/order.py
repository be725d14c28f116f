"""The setting `model.order`: the number of lags as a function of the step."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal, Self

_FORMAT_HINT = 'write "auto", a number such as 6, "na=2,nb=3", "log:1.5" or "power:0.3"'


@dataclass(frozen=True)
class Order:
    """A fixed order, or a growth rule with `value` as its exponent."""

    rule: Literal["fixed", "log", "power", "auto"]
    value: float
    polynomial_orders: dict[str, int] = field(default_factory=dict)
    """The orders of individual polynomials, such as na, if the setting specifies them."""

    @classmethod
    def from_setting(cls, order: int | str) -> Self:
        """Parse the setting `order`. Raises ValueError if it is invalid."""
        text = str(order).lower().replace(" ", "")
        if text == "auto":
            return cls("auto", 1.5)
        if text.isdecimal() and int(text) > 0:
            return cls("fixed", int(text))
        if growth := re.fullmatch(r"(log|power):(\d*\.?\d+)", text):
            exponent, max_exponent = float(growth[2]), 8 if growth[1] == "log" else 1
            if not 0 < exponent <= max_exponent:
                raise ValueError(f"the exponent in {order!r} must be above 0 and at most {max_exponent}")
            return cls("log" if growth[1] == "log" else "power", exponent)
        if re.fullmatch(r"n[abcdf]=\d+(,n[abcdf]=\d+)*", text):
            orders = {part[:2]: int(part[3:]) for part in text.split(",")}
            if len(orders) == text.count("=") and any(orders.values()):
                return cls("fixed", max(orders.values()), orders)
        raise ValueError(f"{order!r} is not an order; {_FORMAT_HINT}")

    @property
    def grows(self) -> bool:
        return self.rule != "fixed"

    def get_order_at(self, step: int) -> int:
        """Return the order after `step` network steps. For `auto`, this is the highest candidate."""
        if self.rule == "fixed":
            return int(self.value)
        base = max(step, 1) if self.rule == "power" else math.log(max(step, 1))
        return max(1, math.floor(base**self.value))
