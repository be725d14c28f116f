"""Screens a stream of readings, and buffers rows until each suspect value in them is classified."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cofit.agent.guard.classification import (
    CONTEXT_ROWS,
    INPUT_CANDIDATE_SCORE,
    OUTLIER_SCORE,
    VOLATILITY_ROWS,
    OutlierCandidate,
    count_faulty_rows,
)
from cofit.agent.guard.screening_model import LAG_COUNT, ModelStructure, ScreeningModel, find_gross_outliers
from cofit.agent.guard.sentinels import Mask, find_initial_sentinels, find_sentinels
from cofit.common.estimation.rows import forward_fill
from cofit.common.readings import Floats, Readings, Steps
from cofit.common.storage.checkpoint import Checkpointable

MAX_LOOKAHEAD_ROWS = 32
_LOOKAHEAD_ROWS = (3, MAX_LOOKAHEAD_ROWS)  # most suspects are classified from the shorter window
_HISTORY_ROWS = 256
_MAX_REFIT_INTERVAL = 1024
MAX_INITIAL_ROWS = {True: 256, False: 4096}
"""By whether the source is live: how many rows the first fit waits for while a column is constant."""
_MIN_INITIAL_CHANGES = 16


class SetAside(NamedTuple):
    step: int
    column: int
    value: float


class Guard(Checkpointable):
    """The stage between an agent's source and its journal. Its results depend neither on batching nor on restarts.

    `lagged=False` is for a static regression, whose rows may be in any order. With `feedthrough`, an input of a
    lagged model can affect the outputs in the same step. `state` is a result of `get_state`.

    >>> wind = np.array([[9.0], [21.0], [-9999.0], [13.0]])
    >>> Guard(1, 0, lagged=True).screen_readings(Readings(np.arange(4), wind), ended=True)[1]
    [SetAside(step=2, column=0, value=-9999.0)]
    """

    checkpoint_layout = {
        "low": "_low",
        "high": "_high",
        "stuck": "_stuck_values",
        "held": "_pending_arrays",
        "history": "_history_arrays",
        "model": "_model",
        "rows": "_row_count",
        "refit": "_refit_row",
        "faulty": "_faulty_row_counts",
    }

    def __init__(
        self,
        output_count: int,
        input_count: int,
        *,
        lagged: bool,
        feedthrough: bool = False,
        live: bool = True,
        state: Any = None,
    ) -> None:
        column_count = output_count + input_count
        self._structure, self._is_live = ModelStructure(output_count, lagged, feedthrough or not lagged), live
        self._candidate_scores = np.repeat([OUTLIER_SCORE, INPUT_CANDIDATE_SCORE], [output_count, input_count])
        self._model = ScreeningModel()
        self._row_count = self._refit_row = 0
        self._low, self._high = np.full(column_count, np.inf), np.full(column_count, -np.inf)
        """The range of each column's accepted values."""
        self._stuck_values = np.full(column_count, np.nan)
        """Each column's last value, if that was set aside. Its repeats are set aside too."""
        self._faulty_row_counts = np.zeros(column_count, np.int64)
        """For each column, how many of the pending rows are already classified as faulty."""
        self._history = self._pending = Readings.create_empty(column_count)
        if state is not None:
            self.set_state(state)

    @property
    def _pending_arrays(self) -> list[Any]:
        return [self._pending.steps, self._pending.values]

    @_pending_arrays.setter
    def _pending_arrays(self, arrays: list[Any]) -> None:
        self._pending = Readings(*arrays)

    @property
    def _history_arrays(self) -> list[Any]:
        return [self._history.steps, self._history.values]

    @_history_arrays.setter
    def _history_arrays(self, arrays: list[Any]) -> None:
        self._history = Readings(*arrays)

    @np.errstate(all="ignore")  # columns may be empty, constant or near overflow
    def screen_readings(self, readings: Readings, *, ended: bool) -> tuple[Readings, list[SetAside]]:
        """Return the rows that are fully classified, with NaN for each fault, and the faults. Buffer the other rows.

        Once the source has `ended`, no row stays in the buffer.
        """
        self._pending = rows = Readings.concatenate_all([self._pending, readings])
        faults: list[SetAside] = []
        while len(self._pending) and self._refit_if_due(ended):
            faults += self._release_rows(self._find_known_faults())
            if len(self._pending) and self._row_count < self._refit_row:
                if (is_faulty := self._classify_first_row(ended)) is None:
                    break
                faults += self._release_rows(is_faulty[None])
        return rows[: len(rows) - len(self._pending)], faults

    def _refit_if_due(self, ended: bool) -> bool:
        """Fit the model if it is due. Return False if the first fit needs more rows."""
        if self._row_count < self._refit_row:
            return True
        if len(self._history):
            self._model.refit_screened(self._history.values, self._structure, self._high - self._low)
            self._refit_row = self._row_count + min(self._row_count + len(self._history), _MAX_REFIT_INTERVAL)
            return True
        if (row_count := self._count_initial_rows()) > len(self._pending) and not ended:
            return False
        values = self._pending.values[:row_count]
        values = np.where(find_initial_sentinels(values), np.nan, values)
        self._widen_ranges(self._model.fit_initial(values, self._structure))
        self._refit_row = row_count
        return True

    def _count_initial_rows(self) -> int:
        """Return the number of rows for the first fit, or a number above the pending rows if more are needed.

        A column that starts with a constant may be a stuck sensor, which only its later values show. A live stream
        waits for that in an input only if the constant is negative, since set points and schedules start constant.
        """
        max_row_count, values = MAX_INITIAL_ROWS[self._is_live], self._pending.values
        min_row_count = MAX_LOOKAHEAD_ROWS + 1 if self._is_live else _HISTORY_ROWS
        if len(values) < min_row_count:
            return min_row_count
        first_rows = values[: MAX_LOOKAHEAD_ROWS + 1]
        medians = np.sort(first_rows, axis=0)[len(first_rows) // 2]
        is_repeat = (first_rows == medians) & (first_rows != 0) & ~find_initial_sentinels(first_rows)
        is_constant = 2 * is_repeat.sum(axis=0) > len(first_rows)
        if self._is_live:
            is_constant[self._structure.output_count :] &= medians[self._structure.output_count :] < 0
        change_counts = (np.abs(np.diff(forward_fill(values[:max_row_count, is_constant]), axis=0)) > 0).cumsum(axis=0)
        has_changed = (change_counts >= _MIN_INITIAL_CHANGES).all(axis=1)
        row_count = max(min_row_count, int(has_changed.argmax()) + 2 if has_changed.any() else max_row_count)
        # Classifying an outlier takes a better model than the first few rows give.
        return max(row_count, _HISTORY_ROWS // 2) if find_gross_outliers(values[:row_count]).any() else row_count

    def _find_known_faults(self) -> Mask:
        """Return the faults of the pending rows, up to the next refit or the first row that has a candidate."""
        values = self._pending.values[: self._refit_row - self._row_count]
        is_faulty = np.arange(len(values))[:, None] < self._faulty_row_counts
        if not np.isnan(self._stuck_values).all():
            is_faulty |= np.logical_and.accumulate((values == self._stuck_values) | np.isnan(values) | is_faulty)
        is_faulty &= ~np.isnan(values)
        values = np.where(is_faulty, np.nan, values)
        is_candidate = self._find_large_errors(values)
        is_candidate |= find_sentinels(values, self._low, self._high)
        return is_faulty[: is_candidate.argmax() // values.shape[1]] if is_candidate.any() else is_faulty

    def _find_large_errors(self, values: Floats) -> Mask:
        """Return which of the pending `values` may be suspects. This is a cheap upper bound on their scores."""
        context = self._history.values[-LAG_COUNT - VOLATILITY_ROWS :]
        if np.isnan(context[:1]).any():
            context = np.vstack([forward_fill(self._history.values)[-len(context)], context[1:]])
        values = np.concatenate([context, values])
        errors = np.abs(values - self._model.predict(values, self._structure))
        is_large: Mask = errors > self._candidate_scores * self._model.scale
        if is_large[len(context) :].any():
            padded = np.pad(errors[:-1], [(VOLATILITY_ROWS, 0), (0, 0)])
            volatility = np.fmax.reduce(sliding_window_view(padded, VOLATILITY_ROWS, axis=0), axis=2, initial=0)
            is_large &= errors > self._candidate_scores * volatility / 2
        return is_large[len(context) :]

    def _classify_first_row(self, ended: bool) -> Mask | None:
        """Return which values of the first pending row are faults, or None if that needs more rows."""
        for lookahead in _LOOKAHEAD_ROWS:
            is_complete = ended or len(self._pending) > lookahead
            row_counts = self._count_faulty_rows(lookahead, is_complete)
            if row_counts is not None:
                self._faulty_row_counts = row_counts
                return np.asarray((row_counts > 0) & ~np.isnan(self._pending.values[0]))
            if not is_complete:
                break
        return None

    def _count_faulty_rows(self, lookahead: int, is_complete: bool) -> Steps | None:
        """Return for how many pending rows each column is faulty, judged with `lookahead` rows after the first."""
        history, pending = self._history[-CONTEXT_ROWS:], self._pending[: 1 + lookahead]
        is_faulty = np.arange(len(pending))[:, None] < self._faulty_row_counts
        is_faulty |= np.logical_and.accumulate(pending.values == self._stuck_values)
        is_faulty |= find_sentinels(pending.values, self._low, self._high)
        row_counts: Steps = np.maximum(self._faulty_row_counts, is_faulty[0])
        window = Readings.concatenate_all(
            [history, Readings(pending.steps, np.where(is_faulty, np.nan, pending.values))]
        )
        row, output_count = len(history), self._structure.output_count
        candidate = OutlierCandidate(window, row, 0, self._model, self._structure, 0.0, 0.0)
        suspects = np.flatnonzero(candidate.scores[row] > self._candidate_scores).tolist()
        has_new_fault = False
        # Outputs come first, so that a faulty output can't pass for the response to a faulty input.
        for column in suspects:
            low, high = self._low[column], self._high[column]
            has_faulty_output = column >= output_count and has_new_fault
            candidate = replace(candidate, column=column, low=low, high=high, has_faulty_output=has_faulty_output)
            suspect_inputs = [other for other in suspects if other >= output_count > column]
            if not (candidate.is_suspect and candidate.mask_values(slice(row, row + 1), suspect_inputs).is_suspect):
                continue
            row_count = count_faulty_rows(candidate, lookahead == MAX_LOOKAHEAD_ROWS) if is_complete else None
            if row_count is None:
                return None
            has_new_fault |= column < output_count and row_count > 0
            row_counts[column], candidate = row_count, candidate.mask_values(slice(row, row + row_count), column)
        return row_counts

    def _release_rows(self, is_faulty: Mask) -> list[SetAside]:
        """Move `len(is_faulty)` pending rows to the history, set their faults to NaN in place, and return those."""
        if not (row_count := len(is_faulty)):
            return []
        released, self._pending = self._pending[:row_count], self._pending[row_count:]
        faults: list[SetAside] = []
        if np.count_nonzero(is_faulty) or not np.isnan(self._stuck_values).all():
            rows, columns = np.nonzero(is_faulty)
            steps, values = released.steps[rows].tolist(), released.values[is_faulty].tolist()
            faults = list(map(SetAside, steps, columns.tolist(), values, strict=True))
            # Infinity marks an accepted value, which ends a stuck run.
            marked = np.where(is_faulty | np.isnan(released.values), released.values, np.inf)
            last_values = forward_fill(np.vstack([self._stuck_values, marked]))[-1]
            self._stuck_values = np.where(np.isinf(last_values), np.nan, last_values)
            released.values[is_faulty] = np.nan
        self._faulty_row_counts = np.maximum(self._faulty_row_counts - row_count, 0)
        self._history = Readings.concatenate_all([self._history, released])[-_HISTORY_ROWS:]
        self._row_count += row_count
        self._widen_ranges(released.values)
        return faults

    def _widen_ranges(self, values: Floats) -> None:
        self._low, self._high = np.fmin(self._low, np.fmin.reduce(values)), np.fmax(self._high, np.fmax.reduce(values))
