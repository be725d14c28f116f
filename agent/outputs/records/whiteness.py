"""The autocorrelation of a stream of errors that has gaps."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from cofit.common.protocol.monitoring import Whiteness
from cofit.common.readings import Floats, Steps
from cofit.common.storage.checkpoint import Checkpointable

LAG_COUNT = 20


@dataclass
class Autocorrelation(Checkpointable):
    """The autocorrelation at LAG_COUNT lags from `first_lag`.

    Errors are not centred, so that a bias is detected too.
    """

    checkpoint_layout: ClassVar = {
        "first_lag": "first_lag",
        "rows": "row_count",
        "squares": "squared_error_sum",
        "products": "lagged_products",
        "steps": "steps",
        "errors": "errors",
    }

    first_lag: int
    row_count: int = 0
    squared_error_sum: float = 0.0
    lagged_products: Floats = field(default_factory=lambda: np.zeros(LAG_COUNT))
    steps: Steps = field(default_factory=lambda: np.empty(0, np.int64))
    errors: Floats = field(default_factory=lambda: np.empty(0))
    """The most recent errors, which cover the longest lag."""

    def add_errors(self, steps: Steps, errors: Floats) -> None:
        """Accumulate `errors` at the increasing `steps`. A skipped step counts as an error of 0."""
        if not len(steps):
            return
        self.row_count += len(steps)
        self.squared_error_sum += float(errors @ errors)
        history_length, window_length = len(self.steps), self.first_lag + LAG_COUNT
        steps, errors = np.concatenate([self.steps, steps]), np.concatenate([self.errors, errors])
        indices = np.minimum(np.diff(steps, prepend=steps[0] - window_length), window_length).cumsum()
        dense_errors = np.zeros(indices[-1] + 1)
        dense_errors[indices] = errors
        start = int(indices[history_length])
        lagged_errors = dense_errors[start - window_length + 1 : len(dense_errors) - self.first_lag]
        self.lagged_products = self.lagged_products + np.correlate(lagged_errors, dense_errors[start:])[::-1]
        self.steps, self.errors = steps[-window_length:].copy(), errors[-window_length:].copy()

    def create_summary(self) -> Whiteness | None:
        """Return the autocorrelations, or None if the sum of squared errors is 0 or not finite."""
        if not 0 < self.squared_error_sum < np.inf:
            return None
        correlations = (self.lagged_products / self.squared_error_sum).round(6).tolist()
        return Whiteness(rows=self.row_count, first_lag=self.first_lag, autocorrelation=correlations)
