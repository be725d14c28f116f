"""Cholesky factorization that detects and excludes unidentifiable terms."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from cofit.common.readings import Floats

MAX_INFLATION = 1e11
"""A term that adds more than this to the sum of variance inflation factors is excluded: under 5 digits would remain."""

_MIN_SAFE_PIVOT = 1e-3


class CholeskyFactor(NamedTuple):
    """The factor L of a matrix L L'. A term that is not `identified` has the row and column of the identity."""

    lower: Floats
    identified: NDArray[np.bool_]

    def solve_forward(self, right_hand_side: Floats) -> Floats:
        """Return inverse(L) @ `right_hand_side`. Its first k rows also apply to the model of the first k terms."""
        solved: Floats = lapack.dtrtrs(self.lower, right_hand_side * self.identified[:, None], lower=1)[0]
        return solved

    def solve_backward(self, forward: Floats) -> Floats:
        """Return the coefficients of the first len(`forward`) terms, given leading rows of a `solve_forward` result."""
        size = len(forward)
        solved: Floats = lapack.dtrtrs(self.lower[:size, :size], forward, lower=1, trans=1)[0]
        return solved

    def compute_inverse(self, size: int) -> Floats:
        """Return the inverse of the leading `size` by `size` block, with zeros for excluded terms."""
        inverse_factor: Floats = lapack.dtrtri(self.lower[:size, :size], lower=1)[0] * self.identified[:size]
        inverse: Floats = inverse_factor.T @ inverse_factor
        return inverse


def factorize_information(information: Floats) -> CholeskyFactor:
    """Return the Cholesky factor of `information`. Of collinear terms the later is excluded, independently of scale."""
    diagonal = information.diagonal()
    identified = diagonal > 1e-290
    if not identified.all():
        information = information * np.outer(identified, identified) + np.diag(~identified)
        diagonal = information.diagonal()
    lower, failed = lapack.dpotrf(information.T, lower=1)
    if not failed and (
        (lower.diagonal() ** 2 / diagonal).min() > _MIN_SAFE_PIVOT
        or (lapack.dtrtri(lower, lower=1)[0] ** 2 @ diagonal).max() < MAX_INFLATION
    ):
        return CholeskyFactor(lower, identified)
    return _factorize_term_by_term(information, identified)


def is_positive_definite(matrix: Floats) -> bool:
    return not lapack.dpotrf(matrix.T, lower=1, clean=0)[1]


def _factorize_term_by_term(information: Floats, identified: NDArray[np.bool_]) -> CholeskyFactor:
    """Factorize one column at a time, and clear `identified` for each term that exceeds MAX_INFLATION."""
    scale = np.sqrt(information.diagonal())
    correlation = information / scale / scale[:, None]
    lower, inverse = np.zeros_like(correlation), np.zeros_like(correlation)
    for term in np.flatnonzero(identified):
        row = lower[term, :term]
        pivot = 1 - row @ row
        slopes = row @ inverse[:term, :term]
        if pivot * MAX_INFLATION <= 1 + slopes @ slopes:
            identified[term] = False
            continue
        pivot_root = np.sqrt(pivot)
        lower[term:, term] = (correlation[term:, term] - lower[term:, :term] @ row) / pivot_root
        inverse[term, :term], inverse[term, term] = -slopes / pivot_root, 1 / pivot_root
    return CholeskyFactor(lower * (scale * identified)[:, None] + np.diag(~identified), identified)
