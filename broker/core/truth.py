"""The error of an estimate relative to known true coefficients."""

import math

from cofit.common.config.model import Coefficients
from cofit.common.protocol.report import ByTerm


def compute_coefficient_error(estimate: ByTerm, truth: Coefficients) -> float | None:
    """Return the Frobenius norm of `estimate` minus `truth` over their common outputs. A missing term counts as 0.

    Returns None if there is no term to compare or the norm is not finite.
    """
    errors: list[float] = []
    for output, true_terms in truth.items():
        if estimated_terms := estimate.get(output):
            unmatched_terms = true_terms.copy()
            errors += [(value or 0.0) - unmatched_terms.pop(term, 0.0) for term, value in estimated_terms.items()]
            errors += unmatched_terms.values()
    return norm if errors and math.isfinite(norm := math.hypot(*errors)) else None
