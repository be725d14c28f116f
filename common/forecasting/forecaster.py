"""The forecaster that agents, saved models and the report share."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cofit.common.forecasting.reading_grid import ReadingGrid
from cofit.common.forecasting.site_filter import MAX_WARMUP_ROWS, SiteFilter
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models import Model
from cofit.common.readings import Floats, Readings, Steps
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_MIN_INTERCEPT_ROWS = 10


class Prediction(NamedTuple):
    """One row per step and one column per output. NaN where there is no reading, or no forecast."""

    steps: Steps
    measured: Floats
    mean: Floats
    variance: Floats


class RollingForecasts(NamedTuple):
    """One row per target step and one column per output. The error's standard deviation is noise * gap_scale."""

    steps: Steps
    mean: Floats
    noise: Floats
    """The error's standard deviation if no output were missing."""
    gap_scale: Floats
    """The factor by which missing outputs increase it."""
    is_extrapolated: NDArray[np.bool_]
    """Whether the regressors have a high leverage for an estimate with few rows."""
    baseline: Floats
    """The last output known at the origin, other than the target itself."""


class Forecaster(Checkpointable):
    """Forecasts one site's outputs from `site_model`, which may be replaced between calls.

    A Kalman filter bridges missing outputs, and missing inputs are forward-filled. `update` and `forecast` serve a
    stream, and `forecast_batch` does both at every reading of a batch. `predict` and `simulate` evaluate a whole
    series, and neither use nor change the history.

    >>> from cofit.common.config.model import ModelConfig
    >>> from cofit.common.models import build_model
    >>> site_model = SiteModel(order=1, coefficients=np.array([[0.5]]), intercept=np.array([5.0]), noise=np.ones(1))
    >>> forecaster = Forecaster(build_model(ModelConfig(outputs=["y"], order=1)), site_model)
    >>> forecaster.update(Readings(np.array([0]), np.array([[26.0]])))
    >>> forecaster.forecast(3).mean.ravel().tolist()
    [18.0, 14.0, 12.0]
    """

    checkpoint_layout: ClassVar[CheckpointLayout] = {
        "steps": "_steps",
        "values": "_values",
        "held": "_previous",
        "fit": "_site_model_state",
        "correlation": "_noise_correlation",
    }

    def __init__(self, model: Model, site_model: SiteModel | None = None) -> None:
        self._model, self.site_model = model, site_model
        column_count = len(model.config.columns)
        self._steps: Steps = np.empty(0, np.int64)
        self._values: Floats = np.empty((0, column_count))
        self._previous: Floats = np.full((1, column_count), np.nan)  # each column's last value before the history

    def update(self, readings: Readings, max_order: int | None = None) -> None:
        """Append `readings` to the history, and keep enough of it for site models up to `max_order`.

        The default for `max_order` is the model's highest order.
        """
        if len(readings):
            self._append_readings(readings, max_order or self._model.highest_order, 0)

    def forecast(self, max_horizon: int, known_inputs: Readings | None = None) -> Prediction:
        """Forecast each of the `max_horizon` steps after the last reading.

        `known_inputs` has the input columns at any of those steps; the inputs are forward-filled over the others.
        """
        model, site_model = self._model, self._get_site_model()
        if not len(self._steps):
            raise ValueError("the forecaster has no readings; call update first")
        if max_horizon < 1 or (model.is_direct and max_horizon > model.horizon):
            limit = f"from 1 to model.horizon={model.horizon}" if model.is_direct else "at least 1"
            raise ValueError(f"max_horizon={max_horizon} must be {limit}")
        steps = self._steps[-1] + np.arange(1, max_horizon + 1)
        future = np.full((max_horizon, self._values.shape[1]), np.nan)
        if known_inputs is not None:
            is_in_range = (steps[0] <= known_inputs.steps) & (known_inputs.steps <= steps[-1])
            future[known_inputs.steps[is_in_range] - steps[0], model.output_count :] = known_inputs.values[is_in_range]
        readings = Readings.concatenate_all([Readings(self._steps, self._values), Readings(steps, future)])
        grid = self._build_grid(readings, site_model.order, model.forecast_lead, self._previous)
        rows = grid.reading_rows[-max_horizon:]
        mean, noise, gap_scale, _ = self._forecast_rows(grid, rows, [site_model], [0])
        return Prediction(steps, grid.outputs[rows], mean, (noise * gap_scale) ** 2)

    def forecast_batch(self, readings: Readings, site_models: Sequence[SiteModel], max_order: int) -> RollingForecasts:
        """Update with the non-empty `readings`, and forecast `model.forecast_lead` steps after each of them.

        Each of `site_models` replaces the current one from its `step` on. A reading gives no forecast if it lacks an
        output that the model regresses on, or, for a model that needs no current output, if it has no input.
        """
        model, lead = self._model, self._model.forecast_lead
        site_models = [self.site_model, *site_models] if self.site_model else site_models
        self.site_model = site_models[-1] if site_models else None
        grid = self._append_readings(readings, max_order, lead)
        is_present = ~np.isnan(readings.values)
        if model.uses_outputs and lead:
            is_origin = is_present[:, : model.output_count].all(axis=1)
        else:
            is_origin = is_present[:, model.output_count :].any(axis=1)
        origin_steps, origin_rows = readings.steps[is_origin], grid.reading_rows[-len(readings) :][is_origin]
        starts = origin_steps.searchsorted([site_model.step for site_model in site_models]).tolist()
        columns = self._forecast_rows(grid, origin_rows + lead, site_models, starts)
        baseline = grid.held[origin_rows - (lead == 0), : model.output_count]
        baseline[origin_rows < (lead == 0)] = np.nan
        is_valid = np.isfinite(columns[0] + columns[2]).all(axis=1)
        forecasts = RollingForecasts(origin_steps + lead, *columns, baseline)
        return RollingForecasts._make(column[is_valid] for column in forecasts)

    def predict(self, readings: Readings, horizon: int) -> Prediction:
        """Forecast each of `readings` from the outputs up to `horizon` steps before it.

        The result continues for up to `horizon` steps after the last reading, as far as the inputs allow.
        """
        model, site_model = self._model, self._get_site_model()
        grid, site_filter = self._build_grid(readings, site_model.order, horizon), SiteFilter(model, site_model)
        step_count = 1 if model.is_direct else horizon
        mean, variance = site_filter.kalman.forecast(grid.outputs, site_filter.compute_drive(grid.filled), step_count)
        is_unavailable = ~self._find_available_rows(grid, allow_fill=model.gaps != "drop")
        mean[_compute_rolling_any(is_unavailable, step_count if site_filter.kalman.lag_count else 1)] = np.nan
        last_row = grid.reading_rows[-1]
        offsets = 1 + np.flatnonzero(np.isfinite(mean[last_row + 1 :]).all(axis=1))
        steps = np.concatenate([readings.steps, readings.steps[-1] + offsets])
        rows = np.concatenate([grid.reading_rows, last_row + offsets])
        return Prediction(steps, grid.outputs[rows], mean[rows], variance[rows])

    def simulate(self, readings: Readings) -> Prediction:
        """Return the free run over the inputs of `readings`, from their first outputs or else from the steady state."""
        model, site_model = self._model, self._get_site_model()
        grid, site_filter = self._build_grid(readings, site_model.order, 0), SiteFilter(model, site_model)
        is_available, rows = self._find_available_rows(grid, allow_fill=model.is_lagged), grid.reading_rows
        drive = site_filter.compute_drive(grid.filled)
        mean, variance = site_filter.kalman.simulate(grid.outputs, drive, int(is_available.argmax()))
        mean[~is_available] = np.nan
        return Prediction(readings.steps, grid.outputs[rows], mean[rows], variance[rows])

    def estimate_intercept(self, readings: Readings) -> Floats | None:
        """Return the intercept that best fits `readings`, or None if too few of them can be forecast."""
        model, site_model = self._model, self._get_site_model()
        equation = model.build_equation(site_model.coefficients, site_model.order)
        for _ in range(2):  # one iteration is exact unless outputs are missing
            prediction = Forecaster(model, site_model).predict(readings, model.horizon)
            errors = prediction.measured - prediction.mean
            if (np.isfinite(errors).sum(axis=0) < _MIN_INTERCEPT_ROWS).any():
                return None
            weights = np.where(np.isfinite(errors), 1 / prediction.variance, 0)
            bias = np.nansum(weights * errors, axis=0) / weights.sum(axis=0)
            correction = bias * equation.c.sum() / equation.d.sum()
            site_model = site_model._replace(intercept=site_model.intercept + correction)
        return site_model.intercept

    def _get_site_model(self) -> SiteModel:
        if self.site_model is None:
            raise ValueError("the forecaster has no site_model")
        return self.site_model

    def _build_grid(
        self, readings: Readings, order: int, future_count: int, previous: Floats | None = None
    ) -> ReadingGrid:
        return ReadingGrid(readings, self._model.output_count, self._model.get_max_lag(order), future_count, previous)

    def _append_readings(self, readings: Readings, max_order: int, future_count: int) -> ReadingGrid:
        """Return the grid of the history and `readings`, and keep as history the part that later forecasts need."""
        model = self._model
        combined = Readings.concatenate_all([Readings(self._steps, self._values), readings])
        grid = self._build_grid(combined, max_order, future_count, self._previous)
        depth = MAX_WARMUP_ROWS if model.is_filtered else 2 * model.get_max_lag(max_order) + 1
        first = max(0, len(combined) - depth)
        if not model.is_filtered and model.count_feedback_lags(max_order):
            # The filter must be able to start before the recent missing outputs.
            complete_rows = np.flatnonzero(grid.complete_counts >= depth)
            start = int(grid.reading_rows.searchsorted(complete_rows[-1] - depth)) if len(complete_rows) else 0
            first = max(start, first - MAX_WARMUP_ROWS)
        self._steps, self._values = combined.steps[first:].copy(), combined.values[first:].copy()
        if first:
            self._previous = grid.held[grid.reading_rows[first - 1], None].copy()
        return grid

    def _forecast_rows(
        self, grid: ReadingGrid, rows: Steps, site_models: Sequence[SiteModel], starts: list[int]
    ) -> tuple[Floats, Floats, Floats, NDArray[np.bool_]]:
        """Return (mean, noise, gap_scale, is_extrapolated) for `rows` of `grid`, each given the outputs before it.

        site_models[i] applies from rows[starts[i]] on. Where no lagged output is missing, the Kalman filter of a
        regression reduces to a dot product, so the filter is built only for the other rows.
        """
        model = self._model
        mean, noise = np.full((2, len(rows), model.output_count), np.nan)
        gap_scale, is_extrapolated = np.ones_like(mean), np.zeros(len(rows), bool)
        if not (len(rows) and site_models):
            return mean, noise, gap_scale, is_extrapolated
        if not model.is_filtered:
            regressors = model.build_regressors(grid.held, rows, max(each.order for each in site_models))
            complete_counts = grid.complete_counts[rows].tolist()
        for site_model, start, stop in zip(site_models, starts, [*starts[1:], len(rows)], strict=True):
            if start >= stop:
                continue
            segment, coefficients = slice(start, stop), site_model.coefficients
            noise[segment] = site_model.noise
            if model.is_filtered:
                has_inputs = ~np.isnan(grid.held[rows[segment] - model.forecast_lead, model.output_count :]).any(axis=1)
                indices = start + np.flatnonzero(has_inputs)
            else:
                phi = regressors[segment, : len(coefficients)]
                if limiter := site_model.leverage_limiter:
                    limited = limiter.forecast(phi, coefficients, site_model.noise, model.dimensions)
                    mean[segment] = limited.deviations + limiter.mean_regressors @ coefficients + site_model.intercept
                    noise[segment], is_extrapolated[segment] = limited.noise, limited.is_extrapolated
                else:
                    mean[segment] = phi @ coefficients + site_model.intercept
                if min(complete_counts[segment]) >= (lag_count := model.count_feedback_lags(site_model.order)):
                    continue
                has_gap = np.less(complete_counts[segment], lag_count)
                indices = start + np.flatnonzero(has_gap & np.isfinite(mean[segment]).all(axis=1))
            if len(indices):
                filtered, gap_scale[indices] = self._filter_rows(grid, rows[indices], site_model)
                # The filter uses all terms, so it would undo the order reduction at a high leverage.
                mean[indices] = np.where(is_extrapolated[indices, None], mean[indices], filtered)
        return mean, noise, gap_scale, is_extrapolated

    def _filter_rows(self, grid: ReadingGrid, rows: Steps, site_model: SiteModel) -> tuple[Floats, Floats]:
        """Return the Kalman filter's mean and gap scale for `rows`. An unstable model may give non-finite values."""
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            site_filter = SiteFilter(self._model, site_model)
            mean, variance = site_filter.forecast_rows(grid, rows)
            return mean, np.sqrt(variance / site_filter.noise_covariance.diagonal())
        unknown = np.full((len(rows), self._model.output_count), np.nan)
        return unknown, unknown

    def _find_available_rows(self, grid: ReadingGrid, allow_fill: bool) -> NDArray[np.bool_]:
        """Mark the rows whose regressors are all present or, with `allow_fill`, lie between present values."""
        model, is_present = self._model, ~np.isnan(grid.values)
        if allow_fill:
            is_present = np.logical_or.accumulate(is_present) & np.logical_or.accumulate(is_present[::-1])[::-1]
        is_available = np.ones(len(is_present), bool)
        for column, lag in model.list_required_lags(self._get_site_model().order):
            is_available[:lag] = False
            is_available[lag:] &= is_present[: max(len(is_present) - lag, 0), column]
        if model.is_direct and model.uses_outputs:  # as in the fit, the origin must have measured outputs
            is_available &= np.roll(~np.isnan(grid.outputs).any(axis=1), model.horizon)
        return is_available

    @property
    def _site_model_state(self) -> list[Any]:
        """The site model in stored form, without its leverage limiter, which is too large to store."""
        if (current := self.site_model) is None:
            return []
        return [current.step, current.order, current.coefficients, current.intercept, current.noise, current.row_count]

    @_site_model_state.setter
    def _site_model_state(self, state: list[Any]) -> None:
        if state:
            step, order, coefficients, intercept, noise, row_count = state
            self.site_model = SiteModel(order, coefficients, intercept, noise, step=step, row_count=row_count)

    @property
    def _noise_correlation(self) -> Floats | None:
        return self.site_model.noise_correlation if self.site_model else None

    @_noise_correlation.setter
    def _noise_correlation(self, correlation: Floats | None) -> None:
        if self.site_model:
            self.site_model = self.site_model._replace(noise_correlation=correlation)


def _compute_rolling_any(flags: NDArray[np.bool_], window: int) -> NDArray[np.bool_]:
    """Return whether any of the `window` flags that end at each index is set."""
    counts = flags.cumsum()
    is_set: NDArray[np.bool_] = counts > np.concatenate([np.zeros(window, int), counts])[: len(counts)]
    return is_set
