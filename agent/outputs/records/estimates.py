"""The records of the `estimates` stream, and their schedule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from cofit.agent.outputs.records.streams import RecordValues
from cofit.common.models import Model
from cofit.common.models.named_values import compute_standard_errors, map_by_output, map_by_term
from cofit.common.models.solver import Estimate, compute_covariances
from cofit.common.protocol.report import ByTerm, Report
from cofit.common.readings import Floats
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_DEFAULT_INTERVAL_DIVISOR = 20  # without `output.every`, the interval is row_count / 20 steps


@dataclass
class EstimateSchedule(Checkpointable):
    """Tracks which estimates have been emitted."""

    checkpoint_layout: ClassVar[CheckpointLayout] = {"step": "last_step", "rows": "row_count", "final": "final_key"}

    last_step: int | None = None
    row_count: int = 0
    final_key: str = ""
    """The digest and step of the last final estimate."""

    def is_due(self, step: int, interval_steps: int | None) -> bool:
        default_interval = max(1, self.row_count // _DEFAULT_INTERVAL_DIVISOR)
        return self.last_step is None or step >= self.last_step + (interval_steps or default_interval)


def create_interim_records(
    model: Model, estimate: Estimate, intercept: Floats, timestamp: str | None, step: int
) -> list[RecordValues]:
    """Return one record per output for the `estimate` and site `intercept` in force at `step`."""
    stderr = map_by_term(model, estimate, compute_standard_errors(compute_covariances(model, estimate)[0]))
    coefficients = map_by_term(model, estimate, estimate.coefficients)
    return _create_records(timestamp, step, estimate.order, map_by_output(model, intercept), coefficients, stderr)


def create_final_records(report: Report, timestamp: str | None, step: int) -> list[RecordValues]:
    """Return one record per output for the final estimate in `report`."""
    return _create_records(timestamp, step, report.order, report.intercept, report.coefficients, report.stderr)


def _create_records(
    timestamp: str | None,
    step: int,
    order: int,
    intercept: Mapping[str, float | None],
    coefficients: ByTerm,
    stderr: ByTerm,
) -> list[RecordValues]:
    return [
        (timestamp, step, output, order, intercept[output], values, stderr[output])
        for output, values in coefficients.items()
    ]
