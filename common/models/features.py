"""The kind `features`, the paper's Example 2.2: a fixed hidden layer with learned output weights."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cofit.common.config.model import ModelConfig
from cofit.common.errors import InputError
from cofit.common.estimation.rows import LagWindow, Rows, Term
from cofit.common.limits import MAX_TERMS
from cofit.common.models.base import Model, RowBuilder
from cofit.common.models.equation import Equation
from cofit.common.readings import Floats, Readings, Steps
from cofit.common.storage.checkpoint import Checkpointable, CheckpointLayout

_WEIGHT_NORM = 2.0  # the typical norm of a random unit's weights, so that it is nonlinear within the input range
_SATURATION_THRESHOLD = 20.0
_SCALE_CHECK_ROWS = 16
_ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {
    "tanh": np.tanh,
    "relu": lambda preactivations: np.maximum(preactivations, 0.0),
    "sigmoid": lambda preactivations: 0.5 + 0.5 * np.tanh(0.5 * preactivations),
}


class FeatureModel(Model):
    """Regresses y[t] on the hidden units sigma(A_q' x[t] + C_q), for q from 1 to the order."""

    is_lagged = False
    is_linear = False

    def __init__(self, config: ModelConfig, horizon: int, interval: float | None = None) -> None:
        super().__init__(config, horizon, interval)
        self._max_units = len(config.layer) if config.layer else MAX_TERMS + 1
        if self.growth.polynomial_orders:
            raise InputError("model.order: a features model's order counts its hidden units; give a number or a rule")
        if config.layer and not self.growth.grows and self.growth.value > self._max_units:
            raise InputError(f"model.order: model.layer has only {self._max_units} units; lower the order")
        self._lag = horizon if horizon > 1 else 0
        low, high = np.array([config.ranges.get(name, (-1.0, 1.0)) for name in config.inputs]).T
        self._centre, self._half_range = (low + high) / 2, (high - low) / 2

    def count_terms(self, order: int) -> int:
        return min(order, self._max_units)

    def list_terms(self, order: int) -> list[Term]:
        return [Term(f"h{unit + 1}", self.output_count, self._lag) for unit in range(self.count_terms(order))]

    @cached_property
    def layer(self) -> Floats:
        """One row [A_q', C_q] per unit. For the same seed, a smaller layer is a prefix of a larger one."""
        if self.config.layer:
            return np.array(self.config.layer)
        input_count = len(self.config.inputs)
        # Only RandomState guarantees the same stream in every numpy release, and therefore on every agent.
        layer = np.random.RandomState(self.config.seed).standard_normal((self.highest_order, input_count + 1))
        layer[:, :input_count] *= _WEIGHT_NORM / np.sqrt(input_count)
        return layer

    def compute_hidden_units(self, inputs: Floats, order: int) -> Floats:
        """Return the activations of the first `order` units for each row of `inputs`."""
        layer = self.layer[:order]
        preactivations = (inputs - self._centre) / self._half_range @ layer[:, :-1].T + layer[:, -1]
        outputs: Floats = _ACTIVATIONS[self.config.activation](preactivations)
        return outputs

    def transform_inputs(self, inputs: Floats, order: int) -> Floats:
        return self.compute_hidden_units(inputs, order)

    def build_regressors(self, values: Floats, rows: Steps, order: int) -> Floats:
        return self.compute_hidden_units(values[np.maximum(rows - self._lag, 0), self.output_count :], order)

    def build_equation(self, coefficients: Floats, order: int) -> Equation:
        terms = [term._replace(column=self.output_count + unit) for unit, term in enumerate(self.list_terms(order))]
        return Equation.from_terms(terms, coefficients, len(terms))

    def list_required_lags(self, order: int) -> list[tuple[int, int]]:
        return [(column, self._lag) for column in range(self.output_count, len(self.config.columns))]

    def freeze_config(self, order: int) -> dict[str, Any]:
        return super().freeze_config(order) | {
            "layer": self.layer[:order].tolist(),
            "activation": self.config.activation,
            "ranges": self.config.ranges,
        }

    def check_scale(self, inputs: Floats) -> None:
        """Raise InputError if a column of `inputs` saturates a random layer, which would silently fit a constant."""
        for name, min_magnitude in zip(self.config.inputs, np.abs(inputs).min(axis=0), strict=True):
            if min_magnitude > _SATURATION_THRESHOLD and not self.config.layer and name not in self.config.ranges:
                raise InputError(
                    f"model.ranges: input {name!r} is {min_magnitude:g} or more in size, and the hidden layer is "
                    f'drawn for -1 to 1; give its range: ranges = {{ "{name}" = [LOW, HIGH] }}'
                )

    def create_row_builder(self, order: int) -> RowBuilder:
        inputs = [Term(name, self.output_count + index, self._lag) for index, name in enumerate(self.config.inputs)]
        required_lags = [0] * self.output_count + [self._lag] * len(inputs)
        return _FeatureRowBuilder(
            self,
            order,
            LagWindow(inputs, self.output_count, self.horizon, self.gaps, required_lags, requires_origin_outputs=False),
        )


class _FeatureRowBuilder(Checkpointable):
    """Applies the hidden layer to the rows of `window`, and checks the scale of the first inputs."""

    checkpoint_layout: ClassVar[CheckpointLayout] = ["_window_state", "_first_inputs"]

    def __init__(self, model: FeatureModel, order: int, window: LagWindow) -> None:
        self._model, self._order, self._window = model, order, window
        self._first_inputs = np.empty((0, len(model.config.inputs)))

    @property
    def _window_state(self) -> Any:
        return self._window.get_state()

    @_window_state.setter
    def _window_state(self, state: Any) -> None:
        self._window.set_state(state)

    def build_rows(self, readings: Readings) -> Rows:
        rows, output_count = self._window.build_rows(readings), self._model.output_count
        inputs = rows.z[:, output_count:]
        if len(self._first_inputs) < _SCALE_CHECK_ROWS:
            self._first_inputs = np.vstack([self._first_inputs, inputs[:_SCALE_CHECK_ROWS]])[:_SCALE_CHECK_ROWS]
            if len(self._first_inputs) == _SCALE_CHECK_ROWS:
                self._model.check_scale(self._first_inputs)
        return Rows(
            rows.steps,
            np.hstack([rows.z[:, :output_count], self._model.compute_hidden_units(inputs, self._order)]),
            rows.baseline,
        )
