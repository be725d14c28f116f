"""Recognizes the numbers that loggers write in place of a reading."""

import numpy as np
from numpy.typing import NDArray

from cofit.common.readings import Floats

type Mask = NDArray[np.bool_]

OVERFLOW_MAGNITUDE = 1e150  # sums of squares overflow from about here
_SENTINEL_MAGNITUDE = 1e20
# 999 is not listed, because real counts and concentrations reach it.
_SENTINEL_CODES = np.sort(
    [-999999, -99999.9, -99999, -32768, -32767, -9999.99, -9999.9, -9999, -999.99, -999.9, -999, 9999, 9999.9, 999999]
)
_MIN_DISTINCT_LARGE_VALUES = 4


def find_sentinels(values: Floats, low: Floats, high: Floats) -> Mask:
    """Return which `values` are sentinels that a column with the range [`low`, `high`] does not approach."""
    magnitudes = np.abs(values)
    is_code = _SENTINEL_CODES.take(_SENTINEL_CODES.searchsorted(values), mode="clip") == values
    sentinels: Mask = is_code | (magnitudes >= _SENTINEL_MAGNITUDE)
    if np.count_nonzero(sentinels):
        reaches_code = np.where(values < 0, low <= values / 2, high >= values / 2)
        reaches_magnitude = (np.maximum(-low, high) >= magnitudes / 1e3) & (magnitudes < OVERFLOW_MAGNITUDE)
        sentinels &= ~np.where(is_code, reaches_code, reaches_magnitude)
    return sentinels


def find_initial_sentinels(values: Floats) -> Mask:
    """Return which `values` are sentinels or too large to square, in a stream whose ranges are not known yet."""
    unknown = np.full(values.shape[1], np.inf)
    sentinels = find_sentinels(values, unknown, -unknown)
    for column in np.flatnonzero(sentinels.any(axis=0)):
        series = values[:, column]
        is_large = (np.abs(series) >= _SENTINEL_MAGNITUDE) & (np.abs(series) < OVERFLOW_MAGNITUDE)
        # A column that has several different large values, or nothing else, really is that large.
        if len(np.unique(series[is_large])) >= (2 if is_large.all() else _MIN_DISTINCT_LARGE_VALUES):
            sentinels[is_large, column] = False
    return sentinels
