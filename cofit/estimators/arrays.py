"""Converts user-supplied arrays to floats."""

from typing import Any

import numpy as np

from cofit.common.errors import InputError
from cofit.common.readings import Floats


def convert_to_floats(values: Any, name: str) -> Floats:
    """Return `values` as floats, with NaN for masked or missing values; `name` labels errors. May return `values`
    itself.
    """
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float), np.nan)
        elif hasattr(values, "iloc"):  # numpy cannot convert pandas.NA to a float.
            values = values.to_numpy(na_value=np.nan)
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"it has type {array.dtype}")
        return array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from None
