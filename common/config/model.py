"""The [model] table, which the broker sends to every agent."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from cofit.common.config.order import Order
from cofit.common.config.values import Names, Section, parse_duration
from cofit.common.errors import format_suggestion
from cofit.common.limits import MAX_LAG, MAX_OUTPUTS, MAX_TERMS

MAX_MU = 10
Lag = Annotated[int, Field(ge=0, le=MAX_LAG)]
Coefficients = dict[str, dict[str, float]]
_MAX_LAYER_WEIGHTS = 500_000  # the layer must fit in one control message


class ModelConfig(Section):
    """The structure of the model and the settings of its estimator."""

    outputs: Names = Field(min_length=1, max_length=MAX_OUTPUTS, description="A column to predict.")
    inputs: Names = Field([], max_length=MAX_TERMS, description="A column to predict from.")
    kind: Literal["arx", "fir", "linear", "features", "armax", "oe", "bj"] = Field(
        "arx", description="The model family."
    )
    order: int | str | None = Field(
        None,
        description='Lags: 6, "na=2,nb=3" (also nc, nd, nf), "log:1.5", "power:0.3" or "auto". '
        "Default: auto; all inputs for linear; 2 for armax, oe and bj.",
    )
    delay: Lag | list[Lag] = Field(1, description="The first input lag, or one for each input.")
    intercept: Literal["local", "shared", "none"] = Field("local", description="One per agent, one shared, or none.")
    gaps: Literal["drop", "hold", "zero"] | None = Field(
        None, description="How missing values are handled. Default: drop for a fixed order, else hold."
    )
    forgetting: float = Field(1.0, gt=0, le=1, description="A row's weight is forgetting^age, with age in steps.")
    beta: float | None = Field(None, gt=0, description="The paper's prior, P0 = beta I. Default: no prior.")
    initial: float | list[float] | list[list[float]] | Coefficients | None = Field(
        None, description="The prior's mean, Theta0: a number, a row for each leading term, or by output and term."
    )
    horizon: Annotated[int, Field(ge=1, le=MAX_LAG)] | str = Field(
        1, description='How far ahead to predict: steps, or a duration such as "2h".'
    )
    loss: Literal["squared", "huber"] = Field(
        "squared", description="The criterion: squared, or huber against outliers."
    )
    direction: Literal["gauss-newton", "pseudo-linear", "instrumental", "stochastic-gradient"] = Field(
        "gauss-newton", description="The search direction: gauss-newton, pseudo-linear or instrumental."
    )
    gain: Literal["auto", "startup"] | Annotated[float, Field(gt=0, le=MAX_MU)] = Field(
        "auto", description='For armax, oe, bj and huber: "auto", "startup", or the number mu for the gain mu/t.'
    )
    layer: list[list[float]] | None = Field(
        None,
        min_length=1,
        max_length=MAX_TERMS,
        description="For features: a CSV or .npy file with each unit's weights and bias in a row. Default: random.",
    )
    seed: int = Field(0, ge=0, lt=1 << 32, description="For features: the hidden layer's random seed.")
    activation: Literal["tanh", "relu", "sigmoid"] = Field("tanh", description="For features: the activation function.")
    ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = Field(
        {}, description="For features: an input's usual [low, high], which is scaled to [-1, 1]."
    )
    pooling: Literal["auto", "full"] = Field(
        "auto",
        description="What a site forecasts from. auto: its best mix of shared and own fit. full: the shared fit.",
    )
    guard: bool = Field(True, description="Set faulty readings aside, and quarantine a site that harms the others.")

    @property
    def columns(self) -> list[str]:
        return [*self.outputs, *self.inputs]

    @property
    def delays(self) -> list[int]:
        delays = self.delay if isinstance(self.delay, list) else [self.delay]
        return delays * len(self.inputs) if len(delays) == 1 else delays

    @property
    def is_filtered(self) -> bool:
        return self.kind in ("armax", "oe", "bj") or self.direction == "instrumental"

    @property
    def growth(self) -> Order:
        if self.order is None and self.is_filtered:
            return Order.from_setting(2)
        if self.order is None:
            return Order.from_setting(len(self.inputs) if self.kind == "linear" else "auto")
        return Order.from_setting(self.order)

    @field_validator("order", "horizon", mode="before")
    @classmethod
    def _parse_integer_string(cls, value: object) -> object:
        return int(value) if isinstance(value, str) and value.strip().isdecimal() else value

    @field_validator("order")
    @classmethod
    def _validate_order(cls, order: int | str | None) -> int | str | None:
        if order is not None:
            Order.from_setting(order)
        return order

    @field_validator("horizon")
    @classmethod
    def _validate_horizon(cls, horizon: int | str) -> int | str:
        if parse_duration(horizon) <= 0:
            raise ValueError("the horizon must be above 0")
        return horizon

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if len(set(self.columns)) < len(self.columns):
            duplicate = next(column for column in self.columns if self.columns.count(column) > 1)
            raise ValueError(f"column {duplicate!r} is named twice among outputs and inputs; name it once")
        if self.kind in ("fir", "linear", "features", "oe") and not self.inputs:
            raise ValueError(f"kind {self.kind!r} predicts from inputs alone; name at least one input")
        if isinstance(self.delay, list) and len(self.delay) not in (1, len(self.inputs)):
            raise ValueError(f"{len(self.delay)} delays for {len(self.inputs)} inputs; give one, or one for each")
        if self.initial is not None and self.beta is None:
            raise ValueError("`initial` is the mean of a prior; set `beta`, its variance, too")
        return self

    @model_validator(mode="after")
    def _validate_direction_and_gain(self) -> Self:
        if self.direction == "stochastic-gradient":
            raise ValueError(
                "a stochastic gradient keeps no information matrix, which is all that agents can pool; "
                "use it on one stream, with cofit.ARX, ARMAX, OE or BJ in Python"
            )
        if self.direction == "instrumental" and not (self.kind in ("arx", "armax", "oe", "bj") and self.inputs):
            raise ValueError(
                "instruments are outputs simulated from the inputs; they need arx, armax, oe or bj, and an input"
            )
        if self.gain != "auto" and not self.is_filtered and self.loss == "squared":
            raise ValueError(
                "least squares weighs its rows exactly, and takes no `gain`; to track a change, set `forgetting`"
            )
        return self

    @model_validator(mode="after")
    def _validate_layer(self) -> Self:
        if self.kind != "features" and (self.layer or self.ranges or self.seed or self.activation != "tanh"):
            raise ValueError(
                '`layer`, `seed`, `activation` and `ranges` describe a hidden layer; set kind = "features"'
            )
        if any(len(unit) != len(self.inputs) + 1 for unit in self.layer or []):
            raise ValueError(
                f"each row of `layer` needs {len(self.inputs) + 1} numbers: a weight per input, and a bias"
            )
        if len(self.layer or []) * (len(self.inputs) + 1) > _MAX_LAYER_WEIGHTS:
            raise ValueError(f"`layer` has more than {_MAX_LAYER_WEIGHTS:,} numbers; use fewer units")
        for name, (low, high) in self.ranges.items():
            if name not in self.inputs:
                raise ValueError(
                    f"`ranges` names {name!r}, which is not an input; {format_suggestion(name, self.inputs)}"
                )
            if low >= high:
                raise ValueError(f"the range of {name!r} is empty; write it as [low, high]")
        return self
