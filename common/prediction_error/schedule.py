"""The relinearization schedule, shared by the single-stream recursion and the network's agents.

A row that was linearized at a poor estimate biases the fit until it is forgotten or replaced. Recent rows are
therefore retained, and linearized again when the estimate has moved. Distances are in squared standard errors.
"""

import math
from dataclasses import dataclass, field

SEGMENT_ROWS = 1024
"""The default length of a segment. The last two segments are retained."""
MIN_TRACKING_ROWS = 400
"""With fewer rows the estimate changes so fast that a filter which tracked it could diverge. Until then the filter
keeps the coefficients of the last relinearization."""
CONVERGENCE_TOLERANCE = 1e-8
"""An offline fit has converged when a step is shorter than this distance."""
RESTART_DISTANCE = 25
"""An estimate that has moved by more than this distance per term may have left a local minimum."""
_MIN_DUE_ROWS = 16


@dataclass(slots=True)
class Segment[State, Batch]:
    """Consecutive batches of rows, and the estimator's state before the first of them."""

    initial_state: State
    batches: list[Batch] = field(default_factory=list)
    row_count: int = 0


class RelinearizationSchedule[State, Batch]:
    """Retains the latest segments of rows, and decides when to relinearize them, first after `min_row_count` rows."""

    def __init__(self, min_row_count: int = 0) -> None:
        self.segments: list[Segment[State, Batch]] = []
        self.row_count = 0
        """The number of rows added, including those that are no longer retained."""
        self.due_row_count = max(_MIN_DUE_ROWS, min_row_count)

    @property
    def is_due(self) -> bool:
        return self.row_count >= self.due_row_count and bool(self.segments)

    @property
    def retained_row_count(self) -> int:
        return sum(segment.row_count for segment in self.segments)

    @property
    def has_all_rows(self) -> bool:
        """Whether every row so far is retained."""
        return self.retained_row_count == self.row_count

    def is_stale(self, distance: float, term_count: int) -> bool:
        """Return whether to relinearize, given the `distance` that the estimate has moved since the last time."""
        return self.has_all_rows or distance > term_count

    def is_segment_full(self, max_row_count: int = SEGMENT_ROWS) -> bool:
        """Return whether the next rows need a new segment. `max_row_count` can only lower the segment length."""
        return not self.segments or self.segments[-1].row_count >= min(max_row_count, SEGMENT_ROWS)

    def start_segment(self, initial_state: State) -> None:
        """Start an empty segment at `initial_state`, and discard all earlier segments except the last."""
        self.segments = [*self.segments[-1:], Segment(initial_state)]

    def add_batch(self, batch: Batch, row_count: int) -> None:
        """Append `batch`, which has `row_count` rows, to the last segment."""
        segment = self.segments[-1]
        segment.batches.append(batch)
        segment.row_count += row_count
        self.row_count += row_count

    def merge_segments(self, current_state: State) -> None:
        """Merge the segments, for a caller that has invalidated every initial state except the first.

        If they hold two full segments of rows or more, they are replaced by an empty segment at `current_state`.
        """
        if (row_count := self.retained_row_count) < 2 * SEGMENT_ROWS:
            batches = [batch for segment in self.segments for batch in segment.batches]
            self.segments = [Segment(self.segments[0].initial_state, batches, row_count)]
        else:
            self.segments = [Segment(current_state)]

    def schedule_next(self) -> None:
        """Set `due_row_count`. The interval grows with `row_count`, up to half a segment."""
        self.due_row_count = max(_MIN_DUE_ROWS, self.row_count + min(self.row_count // 2, SEGMENT_ROWS // 2))

    def reset(self, initial_state: State, row_count: int) -> None:
        """Discard all segments, and continue from `initial_state`, the state after `row_count` rows."""
        self.segments, self.row_count = [Segment(initial_state)], row_count
        self.schedule_next()


@dataclass(slots=True)
class PassController:
    """Counts repeated passes over the same rows, adapts their step size, and detects convergence."""

    max_passes: int
    tolerance: float
    is_robust: bool
    pass_count: int = 0
    step_size: float = 1.0
    """The fraction of the full step to take."""
    last_distance: float = math.inf

    @property
    def is_exhausted(self) -> bool:
        return self.pass_count >= self.max_passes

    def has_converged(self, distance: float) -> bool:
        """Return whether a step of length `distance` is within the tolerance, or is short and no longer shrinking.

        Outliers and missing values cause small discontinuities in the loss, at which the steps stop shrinking.
        """
        return not distance > self.tolerance or 0.8 * self.last_distance < distance < (1.0 if self.is_robust else 0.05)

    def record_pass(self, distance: float) -> None:
        """Count a pass with a full step of length `distance`. A growing step, as in oscillation, halves `step_size`."""
        is_growing = distance > self.last_distance
        self.step_size = max(self.step_size / 2, 0.1) if is_growing else min(1.25 * self.step_size, 1.0)
        self.pass_count, self.last_distance = self.pass_count + 1, distance

    def reset(self) -> None:
        self.pass_count, self.step_size, self.last_distance = 0, 1.0, math.inf
