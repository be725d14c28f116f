"""Converts an agent's output effects to records. It does no I/O, and buffers batches to keep a replay fast."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cofit.agent.core.effects import BatchLearned, EstimateFinalized, LearnedRows, ProgressUpdated, SiteTotalsUpdated
from cofit.agent.outputs.alarms import AlarmMonitor
from cofit.agent.outputs.alarms.idle import IdleTimer
from cofit.agent.outputs.durations import convert_to_steps
from cofit.agent.outputs.prediction_batch import PredictedRows, PredictionBatch
from cofit.agent.outputs.records.estimates import EstimateSchedule, create_final_records, create_interim_records
from cofit.agent.outputs.records.forecasts import ForecastRecorder
from cofit.agent.outputs.records.plot_history import PlotHistory
from cofit.agent.outputs.records.streams import FIELDS, RecordValues, convert_to_json_numbers, format_step_times
from cofit.agent.outputs.records.whiteness import Autocorrelation
from cofit.common.config.output import OutputConfig
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models import Model
from cofit.common.protocol.monitoring import Episode, Monitoring
from cofit.common.readings import Readings
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_LIVE_ESTIMATE_INTERVAL = 60.0  # seconds
_MIN_ROWS_PER_TERM = 10  # errors of an estimate with fewer rows are excluded from the whiteness test


@dataclass
class _MonitorPosition(Checkpointable):
    """The extent of the readings whose records have been created."""

    checkpoint_layout: ClassVar[CheckpointLayout] = {"done": "next_step", "rows": "row_count"}

    next_step: int = 0
    row_count: int = 0


class Monitor:
    """Creates the records of `streams`. Alarms are evaluated even if their stream is not requested."""

    progress: ProgressUpdated
    """The latest such effect. The caller assigns it before it passes the other effects of an event."""

    def __init__(self, model: Model, config: OutputConfig, streams: Collection[str], now: float) -> None:
        self._model, self._config, self._streams = model, config, streams
        self.alarms, self._idle_timer = AlarmMonitor(model, config), IdleTimer(now)
        self.plot_history = PlotHistory(model)
        self._forecasts = ForecastRecorder(model, config.level) if "forecasts" in streams else None
        self._position, self._schedule = _MonitorPosition(), EstimateSchedule()
        self._whiteness = {output: Autocorrelation(model.horizon) for output in model.config.outputs}
        self.components = self.alarms.components | (self._forecasts.components if self._forecasts else {})
        """The parts of the checkpoint, by stored name."""
        self.components |= {f"whiteness{index}": test for index, test in enumerate(self._whiteness.values())}
        self.components |= {"progress": self._position, "schedule": self._schedule, "sketch": self.plot_history}
        self._readings: list[Readings] = []
        self._slices: list[PredictedRows] = []
        self._site_models: list[SiteModel] = []
        self._records: dict[str, list[RecordValues]] = {stream: [] for stream in FIELDS}
        self._last_estimate_time = now
        self.buffered_element_count = 0
        """The number of array elements that await `flush_buffer`."""

    def handle_batch(self, batch: BatchLearned, now: float) -> None:
        """Buffer `batch`, except for steps whose records an earlier incarnation has already created."""
        next_step, readings = self._position.next_step, batch.readings
        self.alarms.faults.waiting += batch.set_aside
        if not len(readings) or readings.steps[-1] < next_step:
            return
        site_models = list(batch.site_models)
        if readings.steps[0] < next_step:
            readings = readings[readings.steps.searchsorted(next_step) :]
            site_models = self._trim_site_models(batch, next_step)
        self._readings.append(readings)
        self._site_models += site_models
        self.buffered_element_count += sum(site_model.element_count for site_model in site_models)
        for learned in batch.learned_rows:
            if learned.rows.steps[-1] >= next_step:
                rows = PredictedRows.from_learned_rows(learned, next_step)
                self._slices.append(rows)
                self.buffered_element_count += rows.z.size
                self._record_estimate_if_due(learned, int(rows.steps[0]), now)
                self._schedule.row_count += len(rows.steps)

    @staticmethod
    def _trim_site_models(batch: BatchLearned, next_step: int) -> list[SiteModel]:
        """Return the site models of `batch` that apply from `next_step` on, each starting at its first new row."""
        first_new_steps = {
            int(steps[0]): int(steps[steps.searchsorted(next_step)])
            for steps in (learned.rows.steps for learned in batch.learned_rows)
            if steps[-1] >= next_step
        }
        return [
            site_model._replace(step=first_new_steps.get(site_model.step, next_step))
            for site_model in batch.site_models
            if site_model.step in first_new_steps or not batch.learned_rows
        ]

    def flush_buffer(self, now: float) -> None:
        """Create the records of the buffered batches. If there are none, check for a silent source."""
        if not self._readings:
            self._check_source_silence(now)
            return
        readings = Readings.concatenate_all(self._readings)
        self._process_batch(PredictionBatch.from_slices(readings, self._slices, self._model.output_count))
        self._position.next_step = int(readings.steps[-1]) + 1
        self._readings, self._slices, self._site_models, self.buffered_element_count = [], [], [], 0

    def handle_site_totals(self, update: SiteTotalsUpdated, now: float) -> None:
        """Compare the site with its peers if `update` completes a block of steps."""
        self.alarms.peer_blocks.add_totals(update.sites, self._model.config.forgetting)
        if self.alarms.peer_blocks.has_complete_block:
            self.flush_buffer(now)  # earlier rows must not be tested against this block
            step = self._position.next_step - 1
            self._records["alarms"] += self.alarms.create_peer_drift_records(step, self.progress.metadata)

    def handle_final_estimate(self, final: EstimateFinalized) -> None:
        """Create the records of `final`, unless an earlier incarnation has. Call `flush_buffer` first."""
        step = self._position.next_step
        if (key := f"{final.digest} {step}") != self._schedule.final_key:
            self._schedule.final_key = key
            self._records["estimates"] += create_final_records(final.report, self._format_step_time(step), step)

    def take_records(self) -> dict[str, list[RecordValues]]:
        """Return the records created since the last call, by stream."""
        new_records = {stream: records for stream, records in self._records.items() if records}
        self._records |= {stream: [] for stream in new_records}
        return new_records

    def create_summary(self) -> Monitoring:
        """Return the alarms, whiteness tests and forecast scores for the agent's report."""
        registry = self.alarms.registry
        whiteness = {output: test.create_summary() for output, test in self._whiteness.items()}
        return Monitoring(
            alarms=[message for message, _ in registry.standing.values()],
            raised=registry.raised,
            episodes=[Episode(**episode) for episode in registry.episodes],
            whiteness={output: summary for output, summary in whiteness.items() if summary},
            forecasts=self._forecasts.get_scores() if self._forecasts else {},
        )

    def _process_batch(self, batch: PredictionBatch) -> None:
        progress, position = self.progress, self._position
        self._records["alarms"] += self.alarms.create_records(batch, progress.metadata)
        if self._forecasts:
            self._records["forecasts"] += self._forecasts.create_records(
                batch.readings, self._site_models, progress.capacity_order, progress.metadata
            )
        if "trace" in self._streams:
            self._records["trace"] += self._create_trace_records(batch)
        network_row_counts = progress.member_count * (position.row_count + np.arange(len(batch.steps)))
        is_tested = (batch.term_counts > 0) & (network_row_counts >= _MIN_ROWS_PER_TERM * batch.term_counts)
        for whiteness, errors in zip(self._whiteness.values(), (batch.actual - batch.predicted).T, strict=True):
            whiteness.add_errors(batch.steps[is_tested], errors[is_tested])
        self.plot_history.add_batch(batch)
        position.row_count += len(batch.steps)

    def _create_trace_records(self, batch: PredictionBatch) -> list[RecordValues]:
        row_values = convert_to_json_numbers(np.stack([batch.actual, batch.predicted, batch.baseline], axis=2))
        timestamps = format_step_times(self.progress.metadata, batch.steps)
        return [
            (timestamp, step, output, *values)
            for timestamp, step, by_output in zip(timestamps, batch.steps.tolist(), row_values, strict=True)
            for output, values in zip(self._model.config.outputs, by_output, strict=True)
        ]

    def _record_estimate_if_due(self, learned: LearnedRows, step: int, now: float) -> None:
        if "estimates" not in self._streams or learned.estimate is None or learned.intercept is None:
            return
        metadata = self.progress.metadata
        interval_steps = convert_to_steps("every", self._config.every, metadata.interval)
        is_stale = metadata.live and not interval_steps and now >= self._last_estimate_time + _LIVE_ESTIMATE_INTERVAL
        if is_stale or self._schedule.is_due(step, interval_steps):
            self._schedule.last_step, self._last_estimate_time = step, now
            self._records["estimates"] += create_interim_records(
                self._model, learned.estimate, learned.intercept, self._format_step_time(step), step
            )

    def _check_source_silence(self, now: float) -> None:
        """Create `silent` alarms from the elapsed time if a live source has stopped producing readings."""
        progress, metadata = self.progress, self.progress.metadata
        if not metadata.live or progress.has_source_ended:
            return
        interval, is_strict = metadata.interval or progress.network_interval, self._config.silent is not None
        if idle_steps := self._idle_timer.count_idle_steps(progress.newest_step, now, interval, is_strict=is_strict):
            current_step = self._position.next_step - 1 + idle_steps
            self._records["alarms"] += self.alarms.create_silence_records(current_step, metadata, interval)

    def _format_step_time(self, step: int) -> str | None:
        return format_step_times(self.progress.metadata, np.array([step]))[0]
