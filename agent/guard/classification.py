"""Decides whether a value that the screening model did not predict is a sensor fault or a real event."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cofit.agent.guard.screening_model import LAG_COUNT, ModelStructure, ScreeningModel
from cofit.common.readings import Floats, Readings

# A score is a prediction error in multiples of its error scale, the 99th percentile of the recent errors.
OUTLIER_SCORE = 20.0
INPUT_CANDIDATE_SCORE = 4.0  # from here on, an input is checked against the outputs' response
_RESPONSE_SCORE, _MISMATCH_SCORE = 2.0, 6.0
_RESPONSE_ROWS = 8
VOLATILITY_ROWS = 6
_EXTREME_RANGES = 16.0  # rain has been 14 ranges beyond its range, and a faulty anemometer 24
_MAX_TAIL_FACTOR = 16.0
_MIN_STUCK_LENGTH = 4
_RETURN_ROWS = 2
_JITTER_SCORE, _MAX_ORDINARY_MAGNITUDE = 1e7, 1e8
CONTEXT_ROWS = 64


@dataclass(frozen=True)
class OutlierCandidate:
    """The value `window.values[row, column]`. The earlier rows are screened, and lie within `low` and `high`."""

    window: Readings
    row: int
    column: int
    model: ScreeningModel
    structure: ModelStructure
    low: float
    high: float
    has_faulty_output: bool = False
    """It is an input, and an output failed in the same row, which suggests a common cause."""

    @property
    def series(self) -> Floats:
        return self.window.values[:, self.column]

    @property
    def value(self) -> float:
        return float(self.series[self.row])

    @property
    def is_input(self) -> bool:
        return self.column >= self.structure.output_count

    @cached_property
    def errors(self) -> Floats:
        """The absolute prediction errors in the window."""
        return np.asarray(np.abs(self.window.values - self.model.predict(self.window.values, self.structure)))

    @cached_property
    def scores(self) -> Floats:
        """The scores in the window; 0 for a missing value. Large errors just before the candidate widen the scale."""
        volatility = np.fmax.reduce(self.errors[max(0, self.row - VOLATILITY_ROWS) : self.row], initial=0.0)
        scales = np.maximum(self.model.compute_error_scales(self.window, self.structure), volatility / 2)
        return np.asarray(np.nan_to_num(self.errors / scales))

    @property
    def score(self) -> float:
        return float(self.scores[self.row, self.column])

    @property
    def is_suspect(self) -> bool:
        return self.score > (INPUT_CANDIDATE_SCORE if self.is_input else OUTLIER_SCORE)

    def mask_values(self, rows: slice, columns: int | list[int]) -> OutlierCandidate:
        """Return the candidate with the values in `rows` and `columns` missing."""
        values = self.window.values.copy()
        values[rows, columns] = np.nan
        return replace(self, window=Readings(self.window.steps, values))


@dataclass(frozen=True)
class _Excursion:
    """The values from the candidate until its column returns to the earlier level."""

    deviations: Floats
    """From the last value before the candidate. Missing values are left out."""
    end_row: int
    """The row of the first value after the excursion, or the length of the window."""
    has_returned: bool
    tolerance: float
    """The deviation that counts as a return."""

    @property
    def is_constant(self) -> bool:
        return bool((self.deviations == self.deviations[0]).all())

    @property
    def is_stuck(self) -> bool:
        return self.is_constant and len(self.deviations) >= _MIN_STUCK_LENGTH

    @property
    def is_continuous(self) -> bool:
        """The column keeps measuring at its new level, or decays from it."""
        if self.is_constant or len(self.deviations) < 3:
            return False
        ratios = self.deviations[1:] / self.deviations[:-1]
        decays = ((ratios > 0) & (ratios < 1.1)).all() and abs(self.deviations[-1]) < 4 * self.tolerance
        return bool(decays or (np.abs(ratios - 1) < 0.3).mean() > 0.7)


def count_faulty_rows(candidate: OutlierCandidate, is_final: bool) -> int | None:
    """Return for how many rows from the candidate on its column is faulty; 0 if the value is real.

    Unless the window `is_final`, return None if a longer window is needed.
    """
    if candidate.row < LAG_COUNT and candidate.low <= candidate.value <= candidate.high:
        return 0  # its lags are unknown, so only its size could count against it
    excursion = _find_excursion(candidate)
    if excursion.is_continuous:
        return 0
    without_excursion = candidate.mask_values(slice(candidate.row, excursion.end_row), candidate.column)
    response, mismatch = _score_response(candidate, without_excursion)
    is_refuted = candidate.has_faulty_output or mismatch > max(_MISMATCH_SCORE / (1 + excursion.is_stuck), 4 * response)
    if not is_refuted and candidate.score <= OUTLIER_SCORE:
        return 0
    if response > _RESPONSE_SCORE and mismatch < min(response / 2, OUTLIER_SCORE):
        return 0
    if not (excursion.has_returned or is_final):
        return None
    if not (excursion.has_returned or excursion.is_constant):
        return 0  # a lasting change of level or variance
    if is_refuted or _has_abrupt_return(candidate, without_excursion, excursion):
        return excursion.end_row - candidate.row
    if not is_final:
        return None
    return excursion.end_row - candidate.row if _is_implausible(candidate, excursion) else 0


def _find_excursion(candidate: OutlierCandidate) -> _Excursion:
    series, model, column = candidate.series, candidate.model, candidate.column
    rows = np.flatnonzero(~np.isnan(series))
    earlier, rows = rows[rows < candidate.row], rows[rows >= candidate.row]
    deviations = series[rows] - (series[earlier[-1]] if len(earlier) else model.initial[column])
    tolerance = min(max(OUTLIER_SCORE / 2 * model.scale[column], 2 * model.spread[column]), abs(deviations[0]) / 2)
    is_away = (np.abs(deviations) > tolerance) & candidate.structure.is_lagged
    is_away |= np.logical_and.accumulate(series[rows] == candidate.value)
    # The return must last, so that a noisy signal that crosses its earlier level does not count.
    is_back = np.convolve(is_away, np.ones(_RETURN_ROWS))[_RETURN_ROWS - 1 :] == 0
    if not is_back.any():
        return _Excursion(deviations, len(series), False, tolerance)
    length = int(is_back.argmax())
    return _Excursion(deviations[:length], int(rows[length]), True, tolerance)


def _score_response(candidate: OutlierCandidate, without_excursion: OutlierCandidate) -> tuple[float, float]:
    """Return the outputs' largest score after an input candidate, if the excursion is left out and if it is real."""
    if not candidate.is_input:
        return 0.0, 0.0
    row_count = _RESPONSE_ROWS if candidate.structure.is_lagged else 1
    cells = slice(candidate.row, candidate.row + row_count), slice(candidate.structure.output_count)
    return float(without_excursion.scores[cells].max()), float(candidate.scores[cells].max())


def _has_abrupt_return(candidate: OutlierCandidate, without_excursion: OutlierCandidate, excursion: _Excursion) -> bool:
    """Return whether the value after the excursion follows from the values before it, and not from the excursion.

    This separates an additive outlier from an innovation outlier, in a column that is autocorrelated.
    """
    if not excursion.has_returned:
        return False
    cell = excursion.end_row, candidate.column
    error = np.nanmax(candidate.errors[candidate.row + 1 : excursion.end_row + 1, candidate.column])
    scale = candidate.model.scale[candidate.column]
    is_autocorrelated = candidate.model.is_autocorrelated[candidate.column]
    return bool(is_autocorrelated and error > max(OUTLIER_SCORE / 2 * scale, 4 * without_excursion.errors[cell]))


def _is_implausible(candidate: OutlierCandidate, excursion: _Excursion) -> bool:
    """Return whether an excursion that the model neither explains nor refutes is a fault by its shape or its size."""
    value, low, high, series = candidate.value, candidate.low, candidate.high, candidate.series
    is_autocorrelated, earlier = candidate.model.is_autocorrelated[candidate.column], series[: candidate.row]
    usually_repeats = 2 * np.count_nonzero(np.diff(earlier) == 0) > len(earlier)
    if excursion.is_stuck and not usually_repeats and (is_autocorrelated or not candidate.is_input):
        return True
    is_step = excursion.is_stuck and not excursion.has_returned and not is_autocorrelated
    if candidate.is_input and abs(value) < _MAX_ORDINARY_MAGNITUDE and (is_step or candidate.score > _JITTER_SCORE):
        return False  # a step or a pulse from an input at rest
    if candidate.row == 0 and not is_autocorrelated and abs(value) < min(abs(low), abs(high)):
        return False  # a start from rest
    return max(low - value, value - high) > _EXTREME_RANGES * _compute_tail_factor(candidate) * (high - low)


def _compute_tail_factor(candidate: OutlierCandidate) -> float:
    """Return a factor from 1 up that grows with the column's skew toward the candidate, and with its kurtosis."""
    low, high, series = candidate.low, candidate.high, candidate.series
    usual = np.append(series[(series >= low) & (series <= high)], (low + high) / 2)
    median = np.median(usual)
    skew = (high - median) / (median - low) if candidate.value > high else (median - low) / (high - median)
    peakedness = (high - low) / np.median(np.abs(usual - median))
    return float(np.clip(np.fmax(skew / 8, (peakedness / 16) ** 2), 1, _MAX_TAIL_FACTOR))
