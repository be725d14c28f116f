"""Chooses the order for which rows have columns. All agents of a replay compute the same result."""

import math

from cofit.common.models import Model

_LOOKAHEAD_FACTOR = 4  # allocate for 4 times the current step, so that the rebase ends long before the columns are used
_INITIAL_STEPS = 4096


def compute_capacity_order(
    model: Model, current_order: int | None, capacity: int | None, step: int, last_step: int | None
) -> int:
    """Return the order to allocate as the network approaches `step`. `last_step` is the end of the run, if known.

    `capacity`, the configured number of terms, applies only to the first allocation (`current_order` is None).
    """
    if model.gaps == "drop":
        return max(current_order or 1, model.get_order_at(step))  # unused lags would drop usable rows
    max_order = model.highest_order if last_step is None else model.get_order_at(max(step, last_step))
    required_order = min(model.get_order_at(_LOOKAHEAD_FACTOR * step), max_order)
    if current_order is not None:
        if current_order >= required_order:
            return current_order
        return min(max(required_order, math.ceil(1.5 * current_order)), max_order)
    if capacity is not None:
        return max(required_order, min(model.get_order_within(capacity), max_order))
    return max(required_order, model.get_order_at(_INITIAL_STEPS)) if last_step is None else max_order
