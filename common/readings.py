"""Readings on a time grid: the output of sources and the input of models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Readings:
    """One row of `values` for each of the strictly increasing `steps`. A skipped step is a gap.

    The columns are the model's outputs, then its inputs. NaN marks a missing value; all others are finite.
    """

    steps: Steps
    values: Floats

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, row_slice: slice) -> Self:
        return type(self)(self.steps[row_slice], self.values[row_slice])

    @classmethod
    def create_empty(cls, column_count: int) -> Self:
        return cls(np.empty(0, np.int64), np.empty((0, column_count)))

    @classmethod
    def concatenate_all(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([row_slice.steps for row_slice in parts]),
            np.concatenate([row_slice.values for row_slice in parts]),
        )
