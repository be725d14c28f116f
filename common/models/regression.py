"""The model kinds that regress on the readings directly: arx, fir and linear."""

from typing import Any

from cofit.common.config.model import ModelConfig
from cofit.common.errors import InputError
from cofit.common.estimation.rows import LagWindow, Term
from cofit.common.models.base import Model, RowBuilder
from cofit.common.readings import Floats


def format_lag_name(column: str, lag: int) -> str:
    return f"{column}[t-{lag}]" if lag else f"{column}[t]"


class LagModel(Model):
    """arx, the paper's Example 2.1, and fir, which has no lags of the outputs."""

    def __init__(self, config: ModelConfig, horizon: int, interval: float | None = None) -> None:
        super().__init__(config, horizon, interval)
        allowed_parts = ["nb"] if config.kind == "fir" else ["na", "nb"] if config.inputs else ["na"]
        if self.growth.polynomial_orders and sorted(self.growth.polynomial_orders) != allowed_parts:
            raise InputError(
                f"model.order: this {config.kind} model takes {' and '.join(allowed_parts)}, and nothing else"
            )
        # At a horizon above 1, no regressor may be later than the origin, whatever the input's delay.
        self._first_lags = [horizon] * self.output_count + [
            max(delay, horizon) if horizon > 1 else delay for delay in config.delays
        ]
        self.uses_outputs = self._get_lag_counts(1)[0] > 0

    def _get_lag_counts(self, order: int) -> tuple[int, int]:
        """Return (na, nb): the number of lags of each output and of each input at `order`."""
        orders = self.growth.polynomial_orders
        return 0 if self.config.kind == "fir" else orders.get("na", order), orders.get("nb", order)

    def count_terms(self, order: int) -> int:
        na, nb = self._get_lag_counts(order)
        return na * self.output_count + nb * len(self.config.inputs)

    def list_terms(self, order: int) -> list[Term]:
        na, nb = self._get_lag_counts(order)
        return [
            Term(format_lag_name(name, first_lag + offset), column, first_lag + offset)
            for offset in range(order)
            for column, (name, first_lag) in enumerate(zip(self.config.columns, self._first_lags, strict=True))
            if offset < (na if column < self.output_count else nb)
        ]

    def create_row_builder(self, order: int) -> RowBuilder:
        required_lags = [min(first_lag, self.horizon) for first_lag in self._first_lags]
        return LagWindow(
            self.list_terms(order),
            self.output_count,
            self.horizon,
            self.gaps,
            required_lags,
            requires_origin_outputs=True,
        )

    def count_feedback_lags(self, order: int) -> int:
        return 0 if self.is_direct else self._get_lag_counts(order)[0]

    def get_polynomials(self, coefficients: Floats, order: int) -> dict[str, Any] | None:
        if self.output_count > 1:
            return None
        by_column = [[1.0], *([0.0] for _ in self.config.inputs)]
        for term, value in zip(self.list_terms(order), coefficients[:, 0].tolist(), strict=True):
            by_column[term.column] += [0.0] * (term.lag + 1 - len(by_column[term.column]))
            by_column[term.column][term.lag] = value if term.column else -value
        return {"A": by_column[0], "B": dict(zip(self.config.inputs, by_column[1:], strict=True)), "C": [1.0]}


class StaticModel(Model):
    """linear: y[t] from x[t]. The order is the number of leading inputs."""

    is_lagged = False

    def __init__(self, config: ModelConfig, horizon: int, interval: float | None = None) -> None:
        super().__init__(config, horizon, interval)
        if self.growth.polynomial_orders or (not self.growth.grows and self.growth.value > len(config.inputs)):
            raise InputError(
                f"model.order: a linear model's order counts its leading inputs, 1 to {len(config.inputs)}"
            )
        self._lag = horizon if horizon > 1 else 0

    def count_terms(self, order: int) -> int:
        return min(order, len(self.config.inputs))

    def list_terms(self, order: int) -> list[Term]:
        return [
            Term(name, self.output_count + index, self._lag) for index, name in enumerate(self.config.inputs[:order])
        ]

    def create_row_builder(self, order: int) -> RowBuilder:
        used_count = self.count_terms(self.highest_order)
        required_lags = (
            [0] * self.output_count + [self._lag] * used_count + [None] * (len(self.config.inputs) - used_count)
        )
        return LagWindow(
            self.list_terms(order),
            self.output_count,
            self.horizon,
            self.gaps,
            required_lags,
            requires_origin_outputs=False,
        )
