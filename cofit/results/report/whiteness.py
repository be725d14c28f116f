"""Tests whether a site's prediction errors are white."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from scipy.special import chdtrc

from cofit.common.protocol.monitoring import Whiteness

_WHITENESS_SIGNIFICANCE = 0.01
_MAX_NEGLIGIBLE_AUTOCORRELATION = 0.1


@dataclass(frozen=True)
class WhitenessResult:
    """The outcome of a whiteness test on one output's prediction errors."""

    verdict: Literal["white", "nearly white", "correlated"]
    lags: list[int]
    autocorrelation: list[float]
    band: float
    """The half-width of the 95% confidence band of the autocorrelations under a correct model."""
    p_value: float


def assess_whiteness(summary: Whiteness | None) -> WhitenessResult | None:
    """Apply the Ljung-Box test to `summary`, or return None if it has fewer than two rows per lag.

    No degrees of freedom are subtracted for the fit, because each error was computed before its row was learned.
    """
    if summary is None or summary.rows < 2 * len(summary.autocorrelation):
        return None
    row_count, horizon, autocorrelation = summary.rows, summary.first_lag, np.array(summary.autocorrelation)
    lags, max_autocorrelation = horizon + np.arange(len(autocorrelation)), float(np.abs(autocorrelation).max())
    # Bartlett's formula for overlapping `horizon`-step errors of a random walk.
    standard_error = math.sqrt((2 * horizon**2 + 1) / (3 * horizon) / row_count)
    if horizon == 1:
        q_statistic = row_count * (row_count + 2) * (autocorrelation**2 / (row_count - lags)).sum()
        p_value = float(chdtrc(len(lags), q_statistic))
    else:  # the lags are not independent, so only the maximum is tested, with a Bonferroni correction
        p_value = min(1.0, 2 * len(lags) * NormalDist().cdf(-max_autocorrelation / standard_error))
    is_negligible = max_autocorrelation < _MAX_NEGLIGIBLE_AUTOCORRELATION
    return WhitenessResult(
        "white" if p_value >= _WHITENESS_SIGNIFICANCE else "nearly white" if is_negligible else "correlated",
        lags.tolist(),
        autocorrelation.tolist(),
        1.96 * standard_error,
        p_value,
    )
