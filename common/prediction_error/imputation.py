"""Replaces each missing output and each spike (additive outlier) by its prediction, so that neither is fed back.

The filter is linear, so changing one reading adds a multiple of its impulse response to the later errors.
"""

from typing import NamedTuple

import numpy as np

from cofit.common.prediction_error.transient_weights import Flags
from cofit.common.readings import Floats

_SCAN_LENGTH = 256
_TEST_WINDOW_LENGTH = 16


class Imputation(NamedTuple):
    """The result of `impute_outputs`. Each array has one entry per step."""

    errors: Floats
    causal_errors: Floats
    """The original readings minus the predictions that were possible without later readings."""
    corrections: Floats
    """The amount to subtract from each output."""
    outliers: Flags
    jumps: Flags
    """True at the step after each retained outlier."""
    pending_was_spike: bool
    """Whether the `pending_outlier` argument was classified as a spike."""
    pending_outlier: float
    """The last error if it is an outlier, which needs later errors for its classification; otherwise 0."""


def impute_outputs(
    errors: Floats,
    response: Floats,
    imputed: Flags,
    missing_outputs: Flags,
    outlier_threshold: float,
    pending_outlier: float,
) -> Imputation:
    """Correct `errors` for spikes and for the `imputed` subset of `missing_outputs`, using the impulse `response`.

    An error above `outlier_threshold` is an outlier. `pending_outlier` is the outlier at the preceding step, or 0.
    """
    response = response[: max(2, np.flatnonzero(np.abs(response) > 1e-17)[-1] + 1)]
    errors, pending_was_spike, index = errors.copy(), False, 0
    (corrections, noncausal_terms), (outliers, jumps) = np.zeros((2, len(errors))), np.zeros((2, len(errors)), bool)

    def subtract_impulse(index: int, excess: float) -> None:
        later_errors = errors[index + 1 : index + len(response)]
        later_errors -= excess * response[1 : len(later_errors) + 1]
        if index >= 0:
            corrections[index] = excess

    while index < len(errors):
        if pending_outlier:
            test_window = slice(index, index + min(_TEST_WINDOW_LENGTH, len(response) - 1))
            if not _is_innovation_outlier(
                errors[test_window], pending_outlier * response[1:], missing_outputs[test_window], outlier_threshold
            ):
                subtract_impulse(index - 1, pending_outlier)
                pending_was_spike |= index == 0
            else:
                jumps[index] = True
                # The causal prediction preceded this test, and assumed a spike.
                noncausal_terms[index] = pending_outlier * response[1]
        else:
            scan_window = slice(index, index + _SCAN_LENGTH)
            is_flagged = imputed[scan_window] | (np.abs(errors[scan_window]) > outlier_threshold)
            if not is_flagged[offset := int(is_flagged.argmax())]:
                index += _SCAN_LENGTH
                continue
            index += offset
        pending_outlier = (
            float(errors[index]) if not missing_outputs[index] and abs(errors[index]) > outlier_threshold else 0.0
        )
        outliers[index] = bool(pending_outlier)
        if imputed[index]:
            subtract_impulse(index, errors[index])
        index += 1
    return Imputation(
        errors, errors - noncausal_terms, corrections, outliers, jumps, pending_was_spike, pending_outlier
    )


def _is_innovation_outlier(
    errors: Floats, spike_response: Floats, missing_outputs: Flags, outlier_threshold: float
) -> bool:
    """Return whether the `errors` after an outlier clearly lack `spike_response`, so the system's state has changed."""
    # A search may evaluate a divergent filter, whose squared errors would overflow.
    squares = np.minimum(np.abs([errors, errors - spike_response[: len(errors)]]), 1e150) ** 2
    # The later errors may contain outliers too.
    np.minimum(squares[:, 1:], outlier_threshold**2, out=squares[:, 1:])
    loss_if_retained, loss_if_removed = squares @ ~missing_outputs
    return bool(loss_if_removed > loss_if_retained + outlier_threshold**2)
