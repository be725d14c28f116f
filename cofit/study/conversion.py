"""Converts settings passed from Python to the built-in types that validation expects."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def convert_to_builtins(value: Any) -> Any:
    """Return `value` with arrays, tuples and ranges converted to lists, and numpy scalars to Python numbers."""
    if isinstance(value, Mapping):
        return {key: convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [convert_to_builtins(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
