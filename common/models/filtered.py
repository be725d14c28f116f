"""The model kinds whose regressors are filtered through the coefficients: armax, oe and bj."""

from typing import Any

import numpy as np

from cofit.common.config.model import ModelConfig
from cofit.common.errors import InputError
from cofit.common.estimation.rows import Rows, Term, forward_fill
from cofit.common.models.base import Model, RowBuilder
from cofit.common.models.equation import Equation, stack_polynomials
from cofit.common.models.regression import format_lag_name
from cofit.common.prediction_error.linearization import LinearizedRows, Linearizer
from cofit.common.prediction_error.polynomial import MAX_SIZE, PolynomialPredictor, make_monic
from cofit.common.prediction_error.stream import PredictorLinearizer, count_warmup_rows
from cofit.common.readings import Floats, Readings
from cofit.common.storage.checkpoint import Checkpointable

_ORDER_PARTS = {"arx": ["na", "nb"], "armax": ["na", "nb", "nc"], "oe": ["nb", "nf"], "bj": ["nb", "nc", "nd", "nf"]}


class FilteredModel(Model):
    """A y = B/F u + C/D e. As in arx, the coefficients of the lagged outputs are the negated entries of A."""

    is_filtered = True

    def __init__(self, config: ModelConfig, horizon: int, interval: float | None = None) -> None:
        super().__init__(config, horizon, interval)
        _validate_config(config, horizon)
        allowed_parts = [part for part in _ORDER_PARTS[config.kind] if config.inputs or part not in ("nb", "nf")]
        orders = self.growth.polynomial_orders or dict.fromkeys(allowed_parts, self.highest_order)
        if not orders.keys() <= set(allowed_parts) or (config.inputs and not orders.get("nb")):
            example = ",".join(f"{part}=2" for part in allowed_parts)
            raise InputError(
                f'model.order: this {config.kind} model takes "{example}", where a part that is left out is 0'
                + (" and nb is at least 1" if config.inputs else "")
            )
        na, nb, nc, nd, nf = (orders.get(part, 0) for part in ("na", "nb", "nc", "nd", "nf"))
        input_count = len(config.inputs)
        if (term_count := na + nc + nd + input_count * (nb + nf)) > MAX_SIZE:
            raise InputError(
                f"model.order: the model would have {term_count:,} terms, and the limit for {config.kind} is "
                f"{MAX_SIZE}; lower it"
            )
        self.predictor = PolynomialPredictor(
            na, [nb] * input_count, nc, nd, [nf] * input_count, config.delays, config.direction
        )
        self.uses_outputs, self._feedback_lag_count = na + nc + nd > 0, na + nd
        self._signs = np.where(np.arange(term_count) < na, -1.0, 1.0)
        self._terms = [Term(format_lag_name(config.outputs[0], lag), 0, lag) for lag in range(1, na + 1)]
        for column, (name, delay) in enumerate(zip(config.inputs, config.delays, strict=True), 1):
            self._terms += [Term(format_lag_name(name, lag), column, lag) for lag in range(delay, delay + nb)]
        for name, order in [("c{}", nc), ("d{}", nd)]:
            self._terms += [Term(name.format(lag), 0, lag) for lag in range(1, order + 1)]
        self._terms += [Term(f"f{lag}({name})", 0, lag) for name in config.inputs for lag in range(1, nf + 1)]

    def count_terms(self, order: int) -> int:
        return len(self._terms)

    def list_terms(self, order: int) -> list[Term]:
        return self._terms

    def _convert_to_theta(self, coefficients: Floats) -> Floats:
        """Return the predictor's parameter vector, in which the lagged outputs have the sign of A."""
        theta: Floats = coefficients[:, 0] * self._signs
        return theta

    def project_coefficients(self, coefficients: Floats) -> Floats:
        theta = self._convert_to_theta(coefficients)
        return (
            coefficients if self.predictor.contains(theta) else (self.predictor.project(theta) * self._signs)[:, None]
        )

    def create_row_builder(self, order: int) -> RowBuilder:
        return _RawRowBuilder()

    def create_linearizer(self, order: int) -> Linearizer:
        return _SignedLinearizer(self.predictor, self.config, self._signs)

    def convert_intercept(self, coefficients: Floats, intercept: Floats, linearizer: Linearizer | None) -> Floats:
        assert isinstance(linearizer, PredictorLinearizer)
        return np.array(
            [self.predictor.compute_constant(self._convert_to_theta(coefficients), linearizer.level, intercept[0])]
        )

    def count_feedback_lags(self, order: int) -> int:
        return self._feedback_lag_count

    def build_equation(self, coefficients: Floats, order: int) -> Equation:
        predictor, theta = self.predictor, self._convert_to_theta(coefficients)
        a, c, d, *f = (make_monic(theta[part]) for part in (predictor.a, predictor.c, predictor.d, *predictor.f))
        return Equation(a[:, None, None], stack_polynomials(list(predictor.get_numerators(theta))), c, d, f)

    def compute_free_run_rmse(
        self, rows: Rows, coefficients: Floats, intercept: Floats, linearizer: Linearizer
    ) -> float | None:
        assert isinstance(linearizer, PredictorLinearizer)
        if not self.config.inputs:
            return None
        with np.errstate(all="ignore"):  # an unstable model diverges
            errors = rows.z[:, 0] - linearizer.simulate_free_run(
                self._convert_to_theta(coefficients), intercept.item(), rows
            )
            errors = errors[~np.isnan(rows.z[:, 0])][count_warmup_rows(len(rows)) :]
            return float(np.sqrt(errors @ errors / len(errors)))

    def get_polynomials(self, coefficients: Floats, order: int) -> dict[str, Any]:
        predictor, theta, inputs = self.predictor, self._convert_to_theta(coefficients), self.config.inputs
        polynomials = {
            "A": make_monic(theta[predictor.a]).tolist(),
            "B": {name: b.tolist() for name, b in zip(inputs, predictor.get_numerators(theta), strict=True)},
            "C": make_monic(theta[predictor.c]).tolist(),
            "D": make_monic(theta[predictor.d]).tolist(),
            "F": {name: make_monic(theta[f]).tolist() for name, f in zip(inputs, predictor.f, strict=True)},
        }
        return polynomials if self.config.kind in ("oe", "bj") else {name: polynomials[name] for name in "ABC"}


def _validate_config(config: ModelConfig, horizon: int) -> None:
    """Raise InputError for the settings of `config`, or a `horizon`, that a filtered model does not support."""
    kind = "arx with instruments" if config.kind == "arx" else config.kind
    if config.growth.grows:
        raise InputError(
            f"model.order: {kind} needs a fixed order, because its rows are filtered through the whole estimate, so "
            'those of a lower order are no part of a higher one\'s; give one such as 2, or use kind = "arx"'
        )
    if len(config.outputs) > 1:
        raise InputError(f"model.outputs: {kind} has scalar polynomials, and so one output; fit each output on its own")
    if horizon > 1:
        raise InputError(
            f"model.horizon: {kind} is fitted to its one-step errors, which its filter feeds back; "
            'use kind = "arx" to fit a longer horizon directly'
        )
    if config.intercept == "shared":
        raise InputError(
            f"model.intercept: each {kind} agent filters its readings about their own level, so no two have the same "
            'intercept; use "local" or "none"'
        )
    if config.gaps is not None and config.gaps != "drop":
        raise InputError(
            f"model.gaps: {kind} would feed a filled-in value back as a measured error, so it imputes missing outputs "
            "itself; leave this key out"
        )


class _RawRowBuilder(Checkpointable):
    """Passes the readings through as rows, because the linearizer builds the regressors at learning time."""

    checkpoint_layout = "_last_output"

    def __init__(self) -> None:
        self._last_output = np.full((1, 1), np.nan)

    def build_rows(self, readings: Readings) -> Rows:
        held = forward_fill(np.vstack([self._last_output, readings.values[:, :1]]))
        self._last_output = held[-1:].copy()
        return Rows(readings.steps, readings.values, held[:-1])


class _SignedLinearizer(PredictorLinearizer):
    """A PredictorLinearizer that uses the sign convention of the model's coefficients instead of theta's."""

    def __init__(self, predictor: PolynomialPredictor, config: ModelConfig, signs: Floats) -> None:
        super().__init__(predictor, config.intercept != "none", config.loss == "huber")
        self._signs = signs

    def compute_initial_guesses(self, rows: Rows) -> list[Floats]:
        return [theta * self._signs[:, None] for theta in super().compute_initial_guesses(rows)]

    def linearize_rows(self, rows: Rows, coefficients: Floats, intercept: Floats | None) -> LinearizedRows:
        linearized = super().linearize_rows(rows, coefficients * self._signs[:, None], intercept)
        linearized.z[:, 1:] *= self._signs
        return linearized
