"""Predictions for a stream's first rows, each of which identifies one more term, from one Gaussian elimination.

The first k terms fit the first k rows exactly, for any weights. After those rows are eliminated from the next row, its
remaining y is therefore its prediction error.
"""

import numpy as np
from scipy.linalg.blas import dger
from scipy.linalg.lapack import dtrtri

from cofit.common.readings import Floats
from cofit.estimators.one_stream.normal_equations import compute_noise_floor


def compute_initial_predictions(x: Floats, y: Floats, intercept: bool) -> Floats:
    """Return predictions for the rows of `x` up to the first that identifies no term. Requires len(x) <= term count."""
    row_count = len(x)
    phi = (np.column_stack([np.ones(row_count), x - x[0]]) if intercept else x)[:, :row_count]
    z = np.ascontiguousarray(np.concatenate([phi, y], axis=1))
    for row in range(row_count - 1):
        if not (pivot := z.item(row, row)):
            row_count = row
            break
        dger(-1 / pivot, z[row], z[row + 1 :, row].copy(), 1, 1, z[row + 1 :].T, 0, 0, 1)
    if not row_count:
        return y[:0]
    pivots, squares = z.diagonal()[:row_count], (phi[:row_count, :row_count] ** 2).cumsum(axis=0)
    # Values after a near-zero pivot are meaningless, and are discarded below.
    with np.errstate(all="ignore"):
        null_directions = np.triu(dtrtri(z[:row_count, :row_count] / pivots[:, None], unitdiag=1)[0], 1).T + np.eye(
            row_count
        )
        is_identified = abs(pivots) > compute_noise_floor(null_directions, squares)
    row_count = row_count if is_identified.all() else int(is_identified.argmin())
    return y[:row_count] - z[:row_count, len(x) :]
