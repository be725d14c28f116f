"""Pairwise Granger causality, from which `cofit init` selects an output and its inputs."""

from itertools import permutations

import numpy as np

from cofit.common.estimation.rows import forward_fill
from cofit.common.readings import Floats

_LAG_COUNT = 3


def compute_granger_gains(rows: Floats) -> Floats:
    """Return the matrix whose entry [i, j] measures how much column j's lags improve the prediction of column i.

    The measure is the log ratio of the residual variances minus the BIC penalty, clipped at 0. `rows` are in
    chronological order, with NaN for missing values.
    """
    row_count, column_count = rows.shape
    gains = np.zeros((column_count, column_count))
    rows = np.where(np.abs(rows) < 1e30, rows, np.nan)  # some loggers write the largest float on a failure
    is_present = np.isfinite(rows)
    filled = forward_fill(rows)
    lags = np.stack(
        [filled[_LAG_COUNT - lag : max(row_count, _LAG_COUNT) - lag] for lag in range(1, _LAG_COUNT + 1)], axis=2
    )
    has_all_lags = np.asarray(np.isfinite(lags).all(axis=2))
    for i, j in permutations(range(column_count), 2):
        is_usable = is_present[_LAG_COUNT:, i] & has_all_lags[:, i] & has_all_lags[:, j]
        if (sample_count := int(is_usable.sum())) > 10 * _LAG_COUNT:
            output, own_lags, other_lags = rows[_LAG_COUNT:, i][is_usable], lags[is_usable, i], lags[is_usable, j]
            gain = np.log(
                _compute_residual_squares(output, own_lags)
                / _compute_residual_squares(output, np.hstack([own_lags, other_lags]))
            )
            gains[i, j] = max(0, gain - _LAG_COUNT * np.log(sample_count) / sample_count)
    return gains


def _compute_residual_squares(output: Floats, regressors: Floats) -> float:
    """Return the residual sum of squares of `output` on `regressors`, with all columns scaled by their range.

    A small constant is added so that rounding errors do not count as a gain.
    """
    table = np.column_stack([output, regressors])
    table = (table - table.mean(axis=0)) / np.maximum(np.ptp(table, axis=0), 1e-300)
    residuals = table[:, 0] - table[:, 1:] @ np.linalg.lstsq(table[:, 1:], table[:, 0])[0]
    return float(residuals @ residuals) + 1e-12
