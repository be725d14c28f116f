"""The inputs of the single-stream recursion: its options and its validated readings."""

from typing import NamedTuple

import numpy as np

from cofit.common.errors import InputError
from cofit.common.estimation.rows import Rows
from cofit.common.prediction_error.gain import Gain
from cofit.common.prediction_error.polynomial import Direction
from cofit.common.prediction_error.predictor import MAX_MAGNITUDE
from cofit.common.readings import Floats


class RecursionOptions(NamedTuple):
    """The validated options of `cofit.Identifier`."""

    direction: Direction
    is_robust: bool
    gain: Gain
    forgetting: float
    intercept: bool
    beta: float | None
    bounds: tuple[Floats, Floats] | None


def convert_to_rows(first_step: int, readings: Floats) -> Rows:
    """Validate `readings`, and return them as rows at consecutive steps from `first_step`."""
    check_readings(readings)
    return Rows(np.arange(first_step, first_step + len(readings)), readings, readings[:, :0])


def check_readings(readings: Floats) -> None:
    """Raise InputError if a value in `readings` has a magnitude of MAX_MAGNITUDE or more."""
    if (is_out_of_range := np.abs(readings) >= MAX_MAGNITUDE).any():
        index, column = np.argwhere(is_out_of_range)[0]
        raise InputError(
            f"{'u' if column else 'y'} is {readings[index, column]:g} in sample {index}; mark a missing value with NaN"
        )
