"""Monitors each column for outliers, silence, frozen values and drift."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cofit.agent.outputs.alarms.base import AlarmChange, Detector
from cofit.agent.outputs.alarms.drift import BlockMeans, DriftDetector
from cofit.agent.outputs.alarms.frozen import FrozenValueDetector
from cofit.agent.outputs.alarms.outlier import OutlierEpisodeDetector, OutlierReading
from cofit.agent.outputs.alarms.peer_blocks import PeerBlocks
from cofit.agent.outputs.alarms.peer_drift import PeerDriftDetector, is_shift_common
from cofit.agent.outputs.alarms.registry import AlarmRegistry
from cofit.agent.outputs.alarms.silent import SilenceDetector
from cofit.agent.outputs.durations import convert_to_steps
from cofit.agent.outputs.prediction_batch import PredictionBatch
from cofit.agent.outputs.records.streams import RecordValues, format_step_times
from cofit.common.config.output import AlarmKind, OutputConfig
from cofit.common.models.base import Model
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Floats
from cofit.common.storage.checkpoint import Checkpointable

type _ColumnChange = tuple[int, AlarmKind, AlarmChange]
"""The column index, the alarm kind, and the change."""


@dataclass
class _PendingFaults(Checkpointable):
    waiting: list[Any] = field(default_factory=list)
    """The (step, column, value) of each value that the guard rejected, until that step is learned."""


class AlarmMonitor:
    """Runs the detectors in `config.watch` on each column of `model`. `components` holds their checkpointed state."""

    def __init__(self, model: Model, config: OutputConfig) -> None:
        self._model, self._config, self._columns = model, config, model.config.columns
        self.registry, self.faults, self._blocks = AlarmRegistry(), _PendingFaults(), BlockMeans()
        self._outlier_detectors = [OutlierEpisodeDetector() for _ in self._columns]
        self._silence_detectors = [SilenceDetector() for _ in self._columns]
        self._frozen_detectors = [FrozenValueDetector() for _ in self._columns]
        self._drift_detectors = [DriftDetector() for _ in range(model.output_count)]
        self.peer_blocks = PeerBlocks()
        self._peer_detectors = [PeerDriftDetector() for _ in range(model.output_count)]
        self._detectors: dict[AlarmKind, list[Detector]] = {
            "outlier": [*self._outlier_detectors],
            "silent": [*self._silence_detectors],
            "frozen": [*self._frozen_detectors],
            "drift": [*self._drift_detectors, *self._peer_detectors],
        }
        self.components: dict[str, Checkpointable] = {
            "board": self.registry,
            "faults": self.faults,
            "blocks": self._blocks,
            "peer_blocks": self.peer_blocks,
        }
        for kind, detectors in self._detectors.items():
            self.components |= {f"{kind}{index}": detector for index, detector in enumerate(detectors)}

    def create_records(self, batch: PredictionBatch, metadata: SourceMetadata) -> list[RecordValues]:
        """Update the detectors with `batch`, and return a record for each alarm that is raised or cleared."""
        current_step, column_changes = int(batch.readings.steps[-1]), list[_ColumnChange]()
        faults = [fault for fault in self.faults.waiting if fault[0] <= current_step]
        self.faults.waiting = self.faults.waiting[len(faults) :]
        changes_by_kind = {
            "outlier": self._find_outliers(batch, faults),
            "silent": self._find_silence(batch, metadata),
            "frozen": self._find_frozen(batch, metadata),
            "drift": self._find_drift(batch),
        }
        for kind, detectors in self._detectors.items():
            if kind in self._config.watch:
                column_changes += changes_by_kind[kind]
            else:  # This kind may have been disabled while its alarm was active.
                column_count = self._model.output_count if kind == "drift" else len(self._columns)
                cleared = {
                    index % column_count: change
                    for index, detector in enumerate(detectors)
                    for change in detector.set_active(False, current_step)
                }
                column_changes += [(index, kind, change) for index, change in cleared.items()]
        return self._register_changes(column_changes, metadata)

    def create_silence_records(
        self, current_step: int, metadata: SourceMetadata, interval: float | None
    ) -> list[RecordValues]:
        """Return the silence alarm records for a live source that has sent no reading up to `current_step`."""
        if "silent" not in self._config.watch:
            return []
        configured_steps, no_steps = convert_to_steps("silent", self._config.silent, interval), np.empty(0, np.int64)
        changes = [
            detector.detect_changes(no_steps, 0, current_step, configured_steps) for detector in self._silence_detectors
        ]
        return self._register_changes(
            [
                (index, "silent", change)
                for index, detector_changes in enumerate(changes)
                for change in detector_changes
            ],
            metadata,
        )

    def create_peer_drift_records(self, current_step: int, metadata: SourceMetadata) -> list[RecordValues]:
        """Close the complete blocks of `peer_blocks`, and return the drift alarm records that result."""
        column_changes = list[_ColumnChange]()
        while self.peer_blocks.has_complete_block:
            self.peer_blocks.close_block()
        for index, detector in enumerate(self._peer_detectors):
            changes = detector.detect_changes(self.peer_blocks, index, self._config.drift, current_step)
            if not self._drift_detectors[index].is_active:  # an output has one alarm, active while either test is
                column_changes += [(index, "drift", change) for change in changes]
        return self._register_changes(column_changes, metadata)

    def _register_changes(self, column_changes: list[_ColumnChange], metadata: SourceMetadata) -> list[RecordValues]:
        """Register `column_changes` in step order, and return their records."""
        if not column_changes:
            return []
        column_changes.sort(key=lambda entry: (entry[2].step, *entry[:2]))
        timestamps = format_step_times(metadata, np.array([change.step for _, _, change in column_changes]))
        return [
            self.registry.register_change(self._columns[column], kind, change, timestamp)
            for (column, kind, change), timestamp in zip(column_changes, timestamps, strict=True)
        ]

    def _find_outliers(self, batch: PredictionBatch, faults: list[Any]) -> Iterator[_ColumnChange]:
        horizon, has_estimate = self._model.horizon, batch.term_counts > 0
        for index, detector in enumerate(self._outlier_detectors):
            outliers: list[OutlierReading] = [(step, value, None) for step, column, value in faults if column == index]
            if index < self._model.output_count:
                actual, predicted = batch.actual[has_estimate, index], batch.predicted[has_estimate, index]
                outliers += detector.find_outliers(
                    batch.steps[has_estimate], actual, predicted, self._config.outlier, horizon
                )
            for change in detector.detect_changes(outliers, int(batch.readings.steps[-1]), horizon):
                yield index, "outlier", change

    def _find_silence(self, batch: PredictionBatch, metadata: SourceMetadata) -> Iterator[_ColumnChange]:
        steps, configured_steps = (
            batch.readings.steps,
            convert_to_steps("silent", self._config.silent, metadata.interval),
        )
        for index, (detector, values) in enumerate(zip(self._silence_detectors, batch.readings.values.T, strict=True)):
            for change in detector.detect_changes(
                steps[~np.isnan(values)], int(steps[0]), int(steps[-1]), configured_steps
            ):
                yield index, "silent", change

    def _find_frozen(self, batch: PredictionBatch, metadata: SourceMetadata) -> Iterator[_ColumnChange]:
        steps, configured_steps = (
            batch.readings.steps,
            convert_to_steps("frozen", self._config.frozen, metadata.interval),
        )
        for index, (detector, values) in enumerate(zip(self._frozen_detectors, batch.readings.values.T, strict=True)):
            has_value = ~np.isnan(values)
            for change in detector.detect_changes(
                steps[has_value], values[has_value], index >= self._model.output_count, configured_steps
            ):
                yield index, "frozen", change

    def _find_drift(self, batch: PredictionBatch) -> Iterator[_ColumnChange]:
        model, blocks = self._model, self._blocks
        for rows in batch.slices:
            if rows.coefficients is None:
                continue
            # A filtered model's rows are gradients, from which a later estimate can't recompute errors.
            z = rows.z[:, :1] - rows.predictions if model.is_filtered else rows.z
            for _ in blocks.add_rows(rows.steps, z, model.horizon):
                if not any(detector.is_active for detector in self._drift_detectors):
                    blocks.store_estimate(rows.coefficients)
                coefficients = blocks.estimates[0]
                errors = blocks.compute_mean_errors(coefficients[:0] if model.is_filtered else coefficients)
                for index, detector in enumerate(self._drift_detectors):
                    rounding_error = 1e-9 * abs(float(rows.z[-1, index])) + 1e-300
                    is_common = partial(self._is_shift_common, coefficients, index)
                    for change in detector.detect_changes(
                        blocks.steps, errors[:, index], rounding_error, self._config.drift, is_common
                    ):
                        if not self._peer_detectors[index].is_active:
                            yield index, "drift", self._convert_to_output_shift(change, coefficients, index)

    def _is_shift_common(self, coefficients: Floats, output_index: int, reference_end_step: int, shift: float) -> bool:
        """Return whether the peers' errors under `coefficients` account for the `shift` of this site's."""
        if not len(self.peer_blocks.means):
            return False
        terms = self._model.list_terms(self._model.get_order_within(len(coefficients)))
        column_weights = -np.bincount(
            [term.column for term in terms], coefficients[:, output_index], len(self._columns)
        )
        column_weights[output_index] += 1
        return is_shift_common(self.peer_blocks, column_weights, reference_end_step, shift)

    def _convert_to_output_shift(self, change: AlarmChange, coefficients: Floats, output_index: int) -> AlarmChange:
        """Return `change` with its error shift divided by the steady-state gain, which is the output shift."""
        if change.value is None:
            return change
        model, order = self._model, self._model.get_order_within(len(coefficients))
        if polynomials := model.get_polynomials(coefficients, order):
            a, c, d = (sum(polynomials.get(name, [1.0])) for name in "ACD")
            gain = a * d / c
        else:
            gain = (
                1 - coefficients[[term.column == output_index for term in model.list_terms(order)], output_index].sum()
            )
        return change._replace(value=float(change.value / gain) if gain > 1e-6 else None)
