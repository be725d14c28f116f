"""The small model of one site's own readings by which the guard predicts each value."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cofit.agent.guard.sentinels import Mask
from cofit.common.estimation.rows import forward_fill
from cofit.common.readings import Floats, Readings, Steps
from cofit.common.storage.checkpoint import Checkpointable

LAG_COUNT = 2
_MIN_VALUES = 8  # a column with fewer has no error scale
_MIN_DISTINCT_VALUES = 5
_MIN_ROWS_PER_TERM = 3
_FULL_SAMPLE_SIZE = 128  # a smaller sample understates the tails, so its error scale is inflated
_SCALE_QUANTILE = 0.99
_SCALE_DECAY = 0.8  # per refit, so that a calm period does not make the next storm an outlier
_TRIM_LIMIT = 12.0  # median absolute errors: 8 standard deviations of a normal distribution
_TRIM_PASSES = 3
_RIDGE = 1e-10


class ModelStructure(NamedTuple):
    """How the columns of the network's model depend on each other."""

    output_count: int
    is_lagged: bool
    has_feedthrough: bool
    """An input can affect an output in the same step."""


def _create_empty() -> Floats:
    return np.empty(0)


@dataclass
class ScreeningModel(Checkpointable):
    """Predicts each output by an ARX model of order LAG_COUNT, and each input from its previous value.

    An output is predicted like an input while there are too few rows for the ARX model. Arrays are by column.
    """

    initial: Floats = field(default_factory=_create_empty)
    """Stands for the values before a column's first."""
    mean: Floats = field(default_factory=_create_empty)
    autocorrelation: Floats = field(default_factory=_create_empty)
    scale: Floats = field(default_factory=_create_empty)
    """The 99th percentile of the absolute prediction errors; infinite if the column's variation is unknown."""
    step_size: Floats = field(default_factory=_create_empty)
    """The same percentile of the absolute changes between consecutive values."""
    spread: Floats = field(default_factory=_create_empty)
    """Half the range of the fitted values."""
    value_count: Steps = field(default_factory=lambda: np.empty(0, np.int64))
    regressor_mean: Floats = field(default_factory=_create_empty)
    regressor_scale: Floats = field(default_factory=_create_empty)
    coefficients: Floats = field(default_factory=_create_empty)
    """Standardized regressors by outputs; empty without an ARX model."""
    inverse_gram: Floats = field(default_factory=_create_empty)

    def fit_initial(self, values: Floats, structure: ModelStructure) -> Floats:
        """Fit the model robustly to unscreened `values`, and return them with NaN for each value that it left out."""
        inliers = np.where(find_gross_outliers(values), np.nan, values)
        for _ in range(_TRIM_PASSES):
            self._fit_coefficients(values, inliers, structure)
            errors = np.abs(inliers - self.predict(inliers, structure))
            outliers = errors > _TRIM_LIMIT * _compute_quantile(_mask_repeats(errors, inliers), 0.5)
            outliers[1:] &= ~outliers[:-1]  # the error after an outlier comes from its lag
            if not outliers.any():
                break
            inliers = np.where(outliers, np.nan, inliers)
        inliers = self._fit_better_sample(values, inliers, structure)
        self._fit_scale(values, inliers, structure, np.fmax.reduce(inliers) - np.fmin.reduce(inliers))
        return inliers

    def refit_screened(self, values: Floats, structure: ModelStructure, value_range: Floats) -> None:
        """Fit the model to screened `values`. `value_range` is the width of all accepted values of each column."""
        is_established = np.isfinite(self.scale) & (self.value_count >= _FULL_SAMPLE_SIZE)
        min_scale = np.where(is_established, _SCALE_DECAY * self.scale, 0) if len(self.scale) else 0
        self._fit_better_sample(values, np.where(find_gross_outliers(values), np.nan, values), structure)
        self._fit_scale(values, values, structure, value_range)
        self.scale = np.maximum(self.scale, min_scale)

    @property
    def is_autocorrelated(self) -> Mask:
        return np.asarray(self.autocorrelation > np.maximum(0.3, 2.5 / np.sqrt(self.value_count)))

    def predict(self, values: Floats, structure: ModelStructure) -> Floats:
        """Return the one-step prediction of each of `values`. A missing lag takes the column's last value."""
        filled = self._fill_missing(values)
        predictions: Floats = self.mean + self.autocorrelation * (filled[LAG_COUNT - 1 : -1] - self.mean)
        if len(self.coefficients):
            outputs = slice(structure.output_count)
            # einsum rounds each row alike in any batch, which BLAS does not.
            responses = np.einsum("rt,to->ro", self._standardize_regressors(filled, structure), self.coefficients)
            predictions[:, outputs] = self.mean[outputs] + responses
        return predictions

    def compute_error_scales(self, readings: Readings, structure: ModelStructure) -> Floats:
        """Return the error scale of each value of `readings`, widened for stale lags and for leverage."""
        is_missing, steps = np.isnan(readings.values), readings.steps[:, None]
        present_steps = np.where(is_missing, steps[0] - 1, steps)
        last_steps = np.maximum.accumulate(np.insert(present_steps, 0, steps[0] - 1, axis=0))
        staleness = self._compute_staleness(steps - 1 - last_steps[:-1]) * structure.is_lagged
        scales = np.hypot(self.scale, self.autocorrelation * staleness)
        if len(self.coefficients):
            outputs, filled = slice(structure.output_count), self._fill_missing(readings.values)
            regressors = self._standardize_regressors(filled, structure)
            leverages = np.abs((regressors @ self.inverse_gram * regressors).sum(axis=1, keepdims=True))
            input_errors = self._compute_staleness(steps - last_steps[1:])
            padded = np.vstack([np.zeros((LAG_COUNT, len(self.scale))), input_errors])
            propagated = _build_regressors(padded, structure) / self.regressor_scale @ np.abs(self.coefficients)
            scales[:, outputs] = np.hypot(scales[:, outputs] * np.sqrt(1 + leverages), propagated)
        return np.asarray(np.nan_to_num(scales, nan=np.inf, posinf=np.inf))

    def _compute_staleness(self, ages: Floats) -> Floats:
        """Return the error scale of a value that is `ages` steps old: a random walk within the column's range."""
        return np.asarray(np.minimum(np.sqrt(ages) * self.step_size, np.maximum(self.step_size, self.spread)))

    def _fill_missing(self, values: Floats) -> Floats:
        """Return `values` forward-filled, after LAG_COUNT rows of `initial`."""
        return forward_fill(np.concatenate([[self.initial] * LAG_COUNT, values]))

    def _standardize_regressors(self, filled: Floats, structure: ModelStructure) -> Floats:
        standardized = (_build_regressors(filled, structure) - self.regressor_mean) / self.regressor_scale
        return np.asarray(standardized.clip(-1e100, 1e100))

    def _fit_better_sample(self, values: Floats, inliers: Floats, structure: ModelStructure) -> Floats:
        """Fit to `inliers`, or to all `values` if their extreme inputs explain the outputs. Return the sample used."""

        def fit_and_measure(sample: Floats) -> float:
            self._fit_coefficients(values, sample, structure)
            errors = np.abs(values - self.predict(sample, structure))[1:, : structure.output_count]
            return float(np.fmax.reduce(errors, axis=None, initial=0))

        has_trimmed_input = (np.isnan(inliers) & ~np.isnan(values))[:, structure.output_count :].any()
        if has_trimmed_input and fit_and_measure(inliers) > 4 * fit_and_measure(values):
            return values
        self._fit_coefficients(values, inliers, structure)
        return inliers

    def _fit_coefficients(self, untrimmed: Floats, values: Floats, structure: ModelStructure) -> None:
        """Fit to `values`, without the rows that have a lag which only `untrimmed` has."""
        is_present, output_count = ~np.isnan(values), structure.output_count
        self.initial = np.nan_to_num(values[is_present.argmax(axis=0), np.arange(values.shape[1])])
        filled = self._fill_missing(values)
        self.mean = self.initial + (filled - self.initial).mean(axis=0)  # exact for a constant column
        lagged, current = (is_present * (part - self.mean) for part in (filled[LAG_COUNT - 1 : -1], filled[LAG_COUNT:]))
        correlation = np.nan_to_num((lagged * current).sum(axis=0) / (lagged**2).sum(axis=0))
        self.autocorrelation = correlation.clip(-1, 1) * structure.is_lagged

        is_usable = is_present[:, :output_count].all(axis=1) & ~_has_trimmed_lag(untrimmed, values, structure)
        regressors, outputs = _build_regressors(filled, structure)[is_usable], values[is_usable, :output_count]
        if not 0 < regressors.shape[1] <= len(regressors) / _MIN_ROWS_PER_TERM - 1:
            self.regressor_mean = self.regressor_scale = self.coefficients = self.inverse_gram = _create_empty()
            return
        self.mean[:output_count] = outputs.mean(axis=0)
        self.regressor_mean = regressors[0] + (regressors - regressors[0]).mean(axis=0)
        centred = regressors - self.regressor_mean
        self.regressor_scale = np.maximum(np.linalg.norm(centred, axis=0), 1e-150)
        standardized = centred / self.regressor_scale
        self.inverse_gram = np.linalg.inv(standardized.T @ standardized + _RIDGE * np.eye(len(self.regressor_scale)))
        self.coefficients = self.inverse_gram @ (standardized.T @ (outputs - self.mean[:output_count]))

    def _fit_scale(self, untrimmed: Floats, values: Floats, structure: ModelStructure, value_range: Floats) -> None:
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        self.spread = np.nan_to_num(high - low) / 2
        changes = np.abs(values - self._fill_missing(values)[LAG_COUNT - 1 : -1])
        self.step_size = np.nan_to_num(_compute_quantile(changes, _SCALE_QUANTILE))
        value_count = self.value_count = np.count_nonzero(~np.isnan(values), axis=0)
        errors = np.abs(values - self.predict(values, structure))
        errors[_has_trimmed_lag(untrimmed, values, structure), : structure.output_count] = np.nan
        scale = _compute_quantile(errors, _SCALE_QUANTILE)
        resolution = np.fmin.reduce(np.where(changes > 0, changes, np.nan))
        scale = np.maximum(scale * np.sqrt(np.maximum(1, _FULL_SAMPLE_SIZE / value_count)), resolution)
        # The few events of a column that mostly rests at a bound, such as rain, say little about its next one.
        event_count = value_count - np.maximum((values == low).sum(axis=0), (values == high).sum(axis=0))
        intermittent_scale = value_range * _FULL_SAMPLE_SIZE / 4 / event_count
        scale = np.maximum(scale, np.where(3 * event_count < 2 * value_count, intermittent_scale, 1e-6 * value_range))
        self.scale = np.where((value_count >= _MIN_VALUES) & (scale > 0), scale, np.inf)


def _build_regressors[T: np.generic](padded: NDArray[T], structure: ModelStructure) -> NDArray[T]:
    """Return the outputs' regressors for each row of `padded` after its first LAG_COUNT."""
    lags = range(1, 1 + LAG_COUNT * structure.is_lagged)
    inputs = padded[LAG_COUNT:, structure.output_count if structure.has_feedthrough else padded.shape[1] :]
    return np.concatenate([*(padded[LAG_COUNT - lag : -lag] for lag in lags), inputs], axis=1)


def _has_trimmed_lag(untrimmed: Floats, values: Floats, structure: ModelStructure) -> Mask:
    """Return the rows with a regressor that is before the first row, or that is in `untrimmed` but not in `values`."""
    is_trimmed = np.pad(np.isnan(values) & ~np.isnan(untrimmed), [(LAG_COUNT, 0), (0, 0)], constant_values=True)
    return np.asarray(_build_regressors(is_trimmed, structure).any(axis=1))


def _compute_quantile(values: Floats, level: float) -> Floats:
    """Return an order statistic of each column's non-missing values, or NaN for a column without any."""
    ranks = np.rint(level * (np.count_nonzero(~np.isnan(values), axis=0) - 1)).astype(int)
    quantiles: Floats = np.sort(values, axis=0)[ranks, np.arange(values.shape[1])]
    return quantiles


def _mask_repeats(array: Floats, values: Floats) -> Floats:
    """Return `array` with NaN where `values` repeats the row before, so that a stuck sensor counts once."""
    return np.where(np.diff(values, axis=0, prepend=np.nan) == 0, np.nan, array)


def find_gross_outliers(values: Floats) -> Mask:
    """Return which `values` are far outside their column's interquartile range, in which a run counts once."""
    distinct = _mask_repeats(values, values)
    low, high = _compute_quantile(distinct, 0.25), _compute_quantile(distinct, 0.75)
    has_spread = (high > low) & (np.count_nonzero(~np.isnan(distinct), axis=0) >= _MIN_DISTINCT_VALUES)
    return np.asarray(has_spread & (np.abs(2 * values - low - high) > _TRIM_LIMIT * (high - low)))
