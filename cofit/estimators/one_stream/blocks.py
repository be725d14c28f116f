"""Exact one-step predictions for a block of rows from one Cholesky factor, with no loop over the rows.

Let G and b be the sums of phi phi' and phi y' up to the end of the block, and let Phi and y hold its rows, newest
first. Factorising

    | G  Phi'  b |
    | .  I     y |
    | .  .   big |

downdates the fit by these rows, one at a time. Row k's pivot is sqrt(1 - h), where h is its leverage just after it
was learned, and its entry in the last column is its residual at that time divided by the pivot. Their ratio is the
residual divided by 1 - h, which is the row's a priori prediction error.
"""

import numpy as np
from scipy.linalg.lapack import dpotrf

from cofit.common.readings import Floats
from cofit.estimators.one_stream.normal_equations import MAX_LEVERAGE, NormalEquations, compute_noise_floor

_MAX_BATCH_ELEMENTS = 1 << 16  # Keeps each batch of matrices within the CPU cache.
_LARGE_DIAGONAL = 1e308


def compute_block_predictions(equations: NormalEquations, x: Floats, y: Floats, weights: Floats | None) -> Floats:
    """Return predictions for the rows of `x` up to the first that requires solving the normal equations again.

    `weights` are relative to the newest row in `equations`, which has weight 1.
    """
    row_count, output_count, term_count = len(x), equations.output_count, equations.term_count
    block_length = _choose_block_length(term_count + output_count)
    z = np.empty((row_count + -row_count % block_length, term_count + output_count))
    z[row_count:] = 0.0
    if equations.intercept_count:
        z[:row_count, 0] = 1.0
        np.subtract(x, equations.x_mean, z[:row_count, 1:term_count])
    else:
        z[:row_count, :term_count] = x
    z[:row_count, term_count:] = y - equations.y_mean
    scale = 1.0 if weights is None else np.sqrt(weights)[:, None]
    if weights is not None:
        z[:row_count] *= scale
    normal, predictable_count = equations.normal, row_count
    if len(equations.null_directions):
        is_excited = (
            abs(z[:, :term_count] @ equations.null_directions.T)
            > compute_noise_floor(equations.null_directions, normal.diagonal())
        ).any(axis=1)
        predictable_count = int(is_excited.argmax()) if is_excited.any() else row_count
        identified_terms = np.flatnonzero(equations.factor.identified)
        columns = np.concatenate([identified_terms, term_count + np.arange(output_count)])
        z, normal = (
            z[: predictable_count + -predictable_count % block_length].take(columns, axis=1),
            normal[np.ix_(identified_terms, columns)],
        )
        z[predictable_count:] = 0.0
    errors = _compute_block_errors(normal, z.reshape(-1, block_length, z.shape[1]))[:predictable_count]
    predicted_count = len(errors)
    return y[:predicted_count] - (errors if isinstance(scale, float) else errors / scale[:predicted_count])


def _choose_block_length(width: int) -> int:
    """Return the rows per block. `width` / 2 minimizes operations; narrow rows need more to amortize call overhead."""
    block_length = max(20, width // 2)
    # BLAS kernels are fastest on multiples of their tile size.
    return block_length + -(width + block_length) % 16


def _compute_block_errors(normal: Floats, blocks: Floats) -> Floats:
    """Return the prediction errors of `blocks`, up to the first block that fails or exceeds MAX_LEVERAGE."""
    _, block_length, width = blocks.shape
    term_count, output_count = len(normal), width - len(normal)
    size, row_columns = width + block_length, slice(term_count, term_count + block_length)
    batch_size = max(1, min(len(blocks), _MAX_BATCH_ELEMENTS // size**2))
    workspace = np.zeros((batch_size, size, size))
    diagonals = workspace.reshape(batch_size, -1)[:, :: size + 1]
    transposes = list(workspace.transpose(0, 2, 1))
    running_sum = np.tri(batch_size)
    errors = np.empty((len(blocks), block_length, output_count))
    for start in range(0, len(blocks), batch_size):
        z = blocks[start : start + batch_size]
        block_count = len(z)
        matrices = workspace[:block_count]
        matrices[:, :term_count, row_columns] = z[:, ::-1, :term_count].transpose(0, 2, 1)
        sums = z[:, :, :term_count].transpose(0, 2, 1) @ z
        sums[0] += normal
        if block_count > 1:
            sums = (running_sum[:block_count, :block_count] @ sums.reshape(block_count, -1)).reshape(sums.shape)
        normal = sums[-1]
        matrices[:, :term_count, :term_count], matrices[:, :term_count, -output_count:] = (
            sums[:, :, :term_count],
            sums[:, :, term_count:],
        )
        matrices[:, term_count:, term_count:] = 0.0
        matrices[:, row_columns, -output_count:] = z[:, ::-1, term_count:]
        diagonals[:, row_columns], diagonals[:, -output_count:] = 1.0, _LARGE_DIAGONAL
        failures = [dpotrf(matrix, 1, 0, 1)[1] for matrix in transposes[:block_count]]
        pivots = diagonals[:block_count, row_columns]
        valid_count = block_count
        if any(failures) or not pivots.min() > MAX_LEVERAGE**-0.5:
            valid_count = int(((pivots.min(axis=1) > MAX_LEVERAGE**-0.5) & np.equal(failures, 0)).argmin())
        errors[start : start + valid_count, ::-1] = (
            matrices[:valid_count, row_columns, -output_count:] / pivots[:valid_count, :, None]
        )
        if valid_count < block_count:
            return errors[: start + valid_count].reshape(-1, output_count)
    return errors.reshape(-1, output_count)
