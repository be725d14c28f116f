"""The interface for regression rows that depend on the coefficients at which they are linearized."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cofit.common.estimation.rows import Rows
from cofit.common.readings import Floats, Steps


class LinearizedRows(NamedTuple):
    """The criterion linearized at one estimate: a weighted least-squares problem with rows [e + eta' theta; eta]."""

    steps: Steps
    z: Floats
    weights: Floats
    errors: Floats
    """Each row's outputs minus their predictions."""
    usable: NDArray[np.bool_]
    """True for rows with outputs and a complete lag window. The other rows have weight 0."""
    intercept: Floats
    predictions: Floats

    @classmethod
    def concatenate_all(cls, parts: list[LinearizedRows]) -> LinearizedRows:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def effective_row_count(self) -> float:
        """The effective sample size of `weights`."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights + 1e-300))


class Linearizer(Protocol):
    """Linearizes a stream's rows in order. State is never modified in place, so `set_state` can roll it back."""

    def linearize_rows(self, rows: Rows, coefficients: Floats, intercept: Floats | None) -> LinearizedRows:
        """Return one row per entry of `rows`, linearized at `coefficients`. An `intercept` of None is estimated."""

    def compute_initial_guesses(self, rows: Rows) -> list[Floats]:
        """Return coefficients estimated from `rows`, as starting points for a search."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...
