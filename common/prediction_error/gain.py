"""The gain alpha(t), expressed as the weight w(t) of step t: alpha(t) = w(t) / (w(1) + ... + w(t))."""

import math
from typing import Literal

Gain = Literal["auto", "startup"] | float
"""A number is mu in mu/t. "startup" applies initial forgetting and tends to 1/t; "auto" also relinearizes recent rows.
"""

_INITIAL_FORGETTING = 0.95
_DECAY_RATE = 0.99


def compute_weight(gain: Gain, step: int) -> float:
    """Return w(`step`). For "startup" and "auto" it approximates the forgetting factor 1 - 0.05 * 0.99^t."""
    if isinstance(gain, str):
        return math.exp(-(1 - _INITIAL_FORGETTING) / (1 - _DECAY_RATE) * _DECAY_RATE ** max(step, 0))
    return float(max(step + 1, 1) ** (gain - 1))
