"""The interface of every model kind."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from cofit.common.config.model import ModelConfig
from cofit.common.errors import InputError, format_suggestion
from cofit.common.estimation.rows import Rows, Term
from cofit.common.limits import MAX_TERMS
from cofit.common.models.equation import Equation
from cofit.common.prediction_error.linearization import Linearizer
from cofit.common.prediction_error.robust import HuberLinearizer
from cofit.common.readings import Floats, Readings, Steps

_SAVED_CONFIG_KEYS = {"outputs", "inputs", "kind", "delay", "intercept", "direction", "guard"}


class RowBuilder(Protocol):
    """Builds regression rows from consecutive batches of readings, and keeps the lags between them."""

    def build_rows(self, readings: Readings) -> Rows: ...

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


class Model(ABC):
    """A nested family of models: the terms of each order are a prefix of those of the next."""

    is_lagged = True
    """Rows contain earlier readings, so the order of the readings matters."""
    is_filtered = False
    """The regressors are filtered through the coefficients, so they can't be built from the readings alone."""
    is_linear = True
    """The outputs are linear in the inputs, so the model has a state-space form."""
    uses_outputs = False
    """Predictions depend on earlier outputs."""

    def __init__(self, config: ModelConfig, horizon: int, interval: float | None = None) -> None:
        """`horizon` is in steps, and `interval` in seconds per step, or None for data without timestamps."""
        self.config = config
        self.horizon = horizon
        self.interval = interval
        self.is_direct = horizon > 1
        """The model is fitted to `horizon` steps ahead, so its predictions can't be fed back."""
        self.output_count = len(config.outputs)
        self.growth = config.growth
        self.gaps = config.gaps or ("hold" if self.growth.grows else "drop")

    @abstractmethod
    def count_terms(self, order: int) -> int:
        """Return the number of terms of `order`, the paper's p."""

    @abstractmethod
    def list_terms(self, order: int) -> list[Term]:
        """Return the terms of `order`, in the order of the coefficients."""

    @abstractmethod
    def create_row_builder(self, order: int) -> RowBuilder:
        """Return a new builder of the rows that are learned at `order`."""

    def build_regressors(self, values: Floats, rows: Steps, order: int) -> Floats:
        """Return the regressors of `order` for `rows` of `values`, which has one row per step. Not if `is_filtered`.

        A lag that reaches before the first row takes that row's value.
        """
        terms = self.list_terms(order)
        lagged_rows = np.maximum(rows[:, None] - [term.lag for term in terms], 0)
        regressors: Floats = values[lagged_rows, [term.column for term in terms]]
        return regressors

    def transform_inputs(self, inputs: Floats, order: int) -> Floats:
        """Return the signals u of the model's equation, for each row of `inputs`."""
        return inputs

    def build_equation(self, coefficients: Floats, order: int) -> Equation:
        """Return the polynomial form of `coefficients`, which has a row for each term of `order`."""
        return Equation.from_terms(self.list_terms(order), coefficients, len(self.config.inputs))

    def list_required_lags(self, order: int) -> list[tuple[int, int]]:
        """Return the (column, lag) of each value that a forecast needs and that a Kalman filter can't estimate."""
        terms = self.list_terms(order)
        return [(term.column, term.lag) for term in terms if self.is_direct or term.column >= self.output_count]

    def count_feedback_lags(self, order: int) -> int:
        """Return the number of lags over which outputs feed back into the following outputs."""
        return 0

    def get_max_lag(self, order: int) -> int:
        return max(term.lag for term in self.list_terms(order))

    @cached_property
    def forecast_lead(self) -> int:
        """The steps from a live forecast's origin to its target: 0 if it needs an input of the target's own step."""
        return 0 if any(term.lag == 0 for term in self.list_terms(self.get_order_at(0))) else self.horizon

    def freeze_config(self, order: int) -> dict[str, Any]:
        """Return the [model] table that reproduces this model at `order`, with no automatic or random setting."""
        return self.config.model_dump(include=_SAVED_CONFIG_KEYS) | {
            "order": self.config.order if self.growth.polynomial_orders else order,
            "horizon": self.horizon,
            "gaps": self.gaps,
        }

    def create_linearizer(self, order: int) -> Linearizer | None:
        """Return what completes the rows when they are learned, or None if they don't depend on the estimate."""
        if self.config.loss == "squared":
            return None
        return HuberLinearizer(self.list_terms(order), self.output_count, self.config.intercept != "none")

    def project_coefficients(self, coefficients: Floats) -> Floats:
        """Project `coefficients` onto the model set (M1). Returns the same object if they are already in it."""
        return coefficients

    def convert_intercept(self, coefficients: Floats, intercept: Floats, linearizer: Linearizer | None) -> Floats:
        """Convert `intercept` from the linearized rows to the units of the readings."""
        return intercept

    def compute_free_run_rmse(
        self, rows: Rows, coefficients: Floats, intercept: Floats, linearizer: Linearizer
    ) -> float | None:
        """Return the RMSE of simulating `rows` with the rows' `intercept`; None unless filtered and with inputs."""
        return None

    def get_polynomials(self, coefficients: Floats, order: int) -> dict[str, Any] | None:
        """Return the polynomials in MATLAB's convention, A y = B/F u + C/D e, or None if there is no such form."""
        return None

    @cached_property
    def highest_order(self) -> int:
        """The order at which growth stops."""
        return self.get_order_within(MAX_TERMS) if self.growth.grows else self.growth.get_order_at(0)

    def get_order_at(self, step: int) -> int:
        return min(self.growth.get_order_at(step), self.highest_order)

    def get_order_within(self, max_terms: float) -> int:
        """Return the highest order with at most `max_terms` terms, or the lowest order if there is none."""
        if not self.growth.grows:
            return self.highest_order
        return max(1, bisect_right(self.dimensions, max_terms))

    @cached_property
    def dimensions(self) -> list[int]:
        """The term count of each order from 1 on, for as long as it increases."""
        dimensions = [self.count_terms(1)]
        while dimensions[-1] < (next_dimension := self.count_terms(len(dimensions) + 1)) <= MAX_TERMS:
            dimensions.append(next_dimension)
        return dimensions

    def count_columns(self, order: int) -> int:
        return self.output_count + self.count_terms(order)

    @cached_property
    def initial(self) -> Floats:
        """The prior mean Theta0, with a row for each term of the highest order."""
        names = [term.name for term in self.list_terms(self.highest_order)]
        initial, setting = np.zeros((len(names), self.output_count)), self.config.initial
        if isinstance(setting, dict):
            for output, values in setting.items():
                for name, value in values.items():
                    initial[_find_name_index(name, names), _find_name_index(output, self.config.outputs)] = value
        elif isinstance(setting, list):
            rows = [row if isinstance(row, list) else [row] for row in setting]
            if len(rows) > len(names) or any(len(row) != self.output_count for row in rows):
                raise InputError(
                    f"model.initial: give at most {len(names)} rows, one for each term, "
                    f"of {self.output_count} number(s)"
                )
            initial[: len(rows)] = np.reshape(rows, (-1, self.output_count))
        else:
            initial[:] = setting or 0.0
        return initial


def _find_name_index(name: str, names: list[str]) -> int:
    if name not in names:
        raise InputError(f"model.initial: the model has no {name!r}; {format_suggestion(name, names)}")
    return names.index(name)
