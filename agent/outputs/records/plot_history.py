"""The data for a report's plots: the latest predictions, and the history of the coefficients."""

from typing import Any, ClassVar

import numpy as np

from cofit.agent.outputs.prediction_batch import PredictionBatch
from cofit.agent.outputs.records.streams import convert_to_json_numbers, format_step_times
from cofit.common.models.base import Model
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_MAX_ROWS = 500
_SAMPLE_GROWTH_FACTOR = 1.2


class PlotHistory(Checkpointable):
    """Keeps the last _MAX_ROWS predictions, and samples the coefficients at geometrically increasing row counts."""

    checkpoint_layout: ClassVar[CheckpointLayout] = {
        "steps": "_steps",
        "figures": "_values",
        "rows": "_row_count",
        "due": "_next_sample_row",
        "path": "_coefficient_samples",
    }

    def __init__(self, model: Model) -> None:
        self._model = model
        self._steps: Steps = np.empty(0, np.int64)
        self._values: Floats = np.empty((0, 2 * model.output_count))  # the outputs, then their predictions
        self._row_count, self._next_sample_row = 0, 0.0
        self._coefficient_samples: list[Any] = []

    def add_batch(self, batch: PredictionBatch) -> None:
        """Append the predictions of `batch`, and any coefficient samples that are due."""
        self._steps = np.concatenate([self._steps, batch.steps[-_MAX_ROWS:]])[-_MAX_ROWS:]
        new_values = np.hstack([batch.actual[-_MAX_ROWS:], batch.predicted[-_MAX_ROWS:]])
        self._values = np.concatenate([self._values, new_values])[-_MAX_ROWS:]
        for rows in batch.slices:
            self._row_count += len(rows.steps)
            if rows.coefficients is not None and self._row_count >= self._next_sample_row:
                self._coefficient_samples.append([int(rows.steps[0]), rows.coefficients])
                self._next_sample_row = _SAMPLE_GROWTH_FACTOR * self._row_count

    def create_document(self, metadata: SourceMetadata) -> dict[str, Any]:
        """Return the history as a JSON object, with timestamps on the grid of `metadata`."""
        model = self._model
        outputs, columns = model.config.outputs, convert_to_json_numbers(self._values.T)
        samples = []
        for step, coefficients in self._coefficient_samples:
            names = [term.name for term in model.list_terms(model.get_order_within(len(coefficients)))]
            by_output = zip(outputs, convert_to_json_numbers(coefficients.T), strict=True)
            values = {output: dict(zip(names, column, strict=True)) for output, column in by_output}
            timestamp = format_step_times(metadata, np.array([step]))[0]
            samples.append({"step": step, "time": timestamp, "coefficients": values})
        return {
            "steps": self._steps.tolist(),
            "times": format_step_times(metadata, self._steps),
            "actual": dict(zip(outputs, columns[: len(outputs)], strict=True)),
            "predicted": dict(zip(outputs, columns[len(outputs) :], strict=True)),
            "path": samples,
        }
