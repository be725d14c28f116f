"""Moments that track the weight of every row they contain."""

from dataclasses import dataclass, fields

import numpy as np

from cofit.common.estimation.moments import MomentAccumulator, Moments

_FIELD_NAMES = [field.name for field in fields(Moments)]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TracedMoments(Moments):
    row_weights: np.ndarray
    """The weight of each agent's row of each step, before forgetting."""


class TracingAccumulator:
    """Wraps an accumulator, applies each operation to the row weights too, and asserts that none exceeds 1."""

    def __init__(self, accumulator: MomentAccumulator, agent_index, shape):
        self._accumulator, self._agent_index, self._zero_weights = accumulator, agent_index, np.zeros(shape)

    def __getattr__(self, name):
        return getattr(self._accumulator, name)

    def create_empty(self, *arguments):
        return _attach_weights(self._accumulator.create_empty(*arguments), self._zero_weights)

    def add_rows(self, moments, steps, *arguments):
        updated, increment = self._accumulator.add_rows(moments, steps, *arguments)
        new_weights = self._zero_weights.copy()
        new_weights[self._agent_index, steps] = 1
        return _attach_weights(updated, moments.row_weights + new_weights), _attach_weights(increment, new_weights)

    def sum_weighted(self, terms, *arguments):
        row_weights = self._zero_weights
        for weight, moments in terms:
            if moments.count:
                row_weights = row_weights + weight * moments.row_weights
        return _attach_weights(self._accumulator.sum_weighted(terms, *arguments), row_weights)


def _attach_weights(moments, row_weights):
    assert row_weights.max() <= 1 + 1e-12, f"a row has weight {row_weights.max()}"
    return TracedMoments(*[getattr(moments, name) for name in _FIELD_NAMES], row_weights=row_weights)
