"""The records of the forecasts stream: at each reading, a forecast that uses no later data."""

from collections.abc import Sequence
from itertools import dropwhile

import numpy as np

from cofit.agent.outputs.records.streams import RecordValues, convert_to_json_numbers, format_step_times
from cofit.common.forecasting.forecaster import Forecaster
from cofit.common.forecasting.intervals import ConformalIntervals
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models.base import Model
from cofit.common.protocol.monitoring import Score
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings
from cofit.common.storage.checkpoint import Checkpointable

_MIN_RESTORED_ROW_FRACTION = 0.9


class ForecastRecorder:
    """Turns batches of readings into forecast records whose intervals have the coverage `level`."""

    def __init__(self, model: Model, level: float) -> None:
        self._outputs, self._lead, self._level = model.config.outputs, model.forecast_lead, level
        self._forecaster = Forecaster(model)
        self._intervals = [ConformalIntervals(index, self._lead, level) for index in range(model.output_count)]
        self._has_new_site_model = False
        self.components: dict[str, Checkpointable] = {
            **{f"intervals{index}": intervals for index, intervals in enumerate(self._intervals)},
            "past": self._forecaster,
        }

    def get_scores(self) -> dict[str, Score]:
        """Return the score of each output that has a scored forecast."""
        scores = zip(self._outputs, (intervals.get_score() for intervals in self._intervals), strict=True)
        return {output: score for output, score in scores if score}

    def create_records(
        self, readings: Readings, site_models: Sequence[SiteModel], capacity: int, metadata: SourceMetadata
    ) -> list[RecordValues]:
        """Return the records of the forecasts made at `readings`, and score earlier forecasts against them.

        Each of `site_models` applies from its `step` on. `capacity` is the highest order that later ones may have.
        """
        forecasts = self._forecaster.forecast_batch(readings, self._skip_immature_models(site_models), capacity)
        mean, steps = forecasts.mean, forecasts.steps
        widths = np.column_stack([intervals.compute_half_widths(forecasts, readings) for intervals in self._intervals])
        values = convert_to_json_numbers(np.stack([mean, mean - widths, mean + widths, forecasts.baseline], axis=2))
        times, origin_times = format_step_times(metadata, steps), format_step_times(metadata, steps - self._lead)
        return [
            (time, step, output, forecast, low, high, self._level, origin_time, last_reading)
            for time, step, origin_time, by_output in zip(times, steps.tolist(), origin_times, values, strict=True)
            for output, (forecast, low, high, last_reading) in zip(self._outputs, by_output, strict=True)
        ]

    def _skip_immature_models(self, site_models: Sequence[SiteModel]) -> Sequence[SiteModel]:
        """After a restart, drop the leading `site_models` that are leverage-limited and worse than the restored one.

        Until the network has rebased, a restarted agent has only the ledger's rows, which may be few.
        """
        if not self._has_new_site_model and (restored := self._forecaster.site_model):
            min_row_count = _MIN_RESTORED_ROW_FRACTION * restored.row_count
            site_models = list(
                dropwhile(lambda new: new.leverage_limiter and new.row_count < min_row_count, site_models)
            )
        self._has_new_site_model |= bool(site_models)
        return site_models
