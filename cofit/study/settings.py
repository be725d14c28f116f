"""The settings of a study, from flags, a TOML file or Python."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from cofit.common.config.network import NamedTopology
from cofit.common.config.order import Order
from cofit.common.config.values import Section, wrap_in_list
from cofit.common.limits import MAX_LAG
from cofit.common.readings import Floats
from cofit.study.trial import MAX_AGENTS

_OUTPUT_NAME = "y"
_MAX_READINGS = 50_000_000
_MAX_REPEATS = 100_000
_ROUNDING_ERROR = 1e-16

Seed = Annotated[int, Field(ge=0)]
BoundedFloat = Annotated[float, Field(ge=-1e12, le=1e12)]


class GeometricSequence(Section):
    """The infinite sequence first, first * decay, first * decay^2, ..."""

    first: BoundedFloat
    decay: float = Field(ge=-0.99, le=0.99)

    def compute_values(self) -> Floats:
        """Return the sequence, truncated where its elements fall below rounding error relative to `first`."""
        element_count = math.ceil(math.log(_ROUNDING_ERROR) / math.log(abs(self.decay))) if self.decay else 1
        return self.first * self.decay ** np.arange(element_count)


class Settings(Section):
    """The keys of all studies; see docs/studies.md. Each study accepts a subset and has its own defaults."""

    agents: int = Field(ge=2, le=MAX_AGENTS)
    steps: int = Field(ge=20)
    repeats: int = Field(ge=1, le=_MAX_REPEATS)
    seed: Seed = 0
    seeds: Annotated[list[Seed], BeforeValidator(wrap_in_list)] | None = Field(
        None, min_length=1, max_length=_MAX_REPEATS
    )
    order: Annotated[list[int | str], BeforeValidator(wrap_in_list)] = Field(min_length=1)
    truth: dict[str, Annotated[list[BoundedFloat], Field(min_length=1, max_length=MAX_LAG)] | GeometricSequence] = (
        Field(min_length=1)
    )
    noise: Annotated[list[Annotated[BoundedFloat, Field(ge=0)]], BeforeValidator(wrap_in_list)] = Field(min_length=1)
    beta: float = Field(1.0, ge=1e-12, le=1e12)
    topology: NamedTopology | list[list[list[float]]] = "exponential"
    loss: float = Field(0.0, ge=0, lt=1)
    fade: float = Field(0.0, ge=0)
    gain: BoundedFloat = 0.0
    forgetting: float = Field(1.0, gt=0, le=1)
    layer: list[Annotated[list[float], Field(min_length=2)]] | None = Field(None, min_length=1)
    activation: Literal["tanh", "relu", "sigmoid"] = "tanh"
    system: Callable[..., Any] | None = Field(None, exclude=True)

    @field_validator("order")
    @classmethod
    def _validate_order(cls, rules: list[int | str]) -> list[int | str]:
        for rule in map(Order.from_setting, rules):
            if rule.rule == "auto" or rule.polynomial_orders:
                raise ValueError('a study sets p_t in advance; give a number, "log:1.5" or "power:0.3"')
        return list({str(rule): rule for rule in rules}.values())

    @field_validator("seeds")
    @classmethod
    def _validate_seeds(cls, seeds: list[int] | None) -> list[int] | None:
        if seeds and len(set(seeds)) < len(seeds):
            raise ValueError("a seed is given twice, which would count one run twice; give each once")
        return seeds

    @field_validator("truth", mode="before")
    @classmethod
    def _validate_truth(cls, truth: Any) -> Any:
        for name, values in truth.items() if isinstance(truth, dict) else ():
            if name in cls.model_fields:  # TOML puts every key after [truth] inside it
                raise ValueError(f"{name} is a setting, not an input; move it above [truth]")
            is_geometric = isinstance(values, dict) and values.keys() == GeometricSequence.model_fields.keys()
            if not is_geometric and not isinstance(values, list):
                raise ValueError(f"write {name} = [0.5, 0.2], or {name} = {{ first = 0.5, decay = 0.4 }}")
        return truth

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if len(self.noise) not in (1, self.agents):
            raise ValueError(f"{len(self.noise)} values of noise for {self.agents} agents; give one, or one for each")
        if self.steps * self.agents * (len(self.truth) + 1) > _MAX_READINGS:
            raise ValueError(f"a run would hold over {_MAX_READINGS:,} readings; lower the steps or the agents")
        return self

    @property
    def run_seeds(self) -> list[int]:
        return self.seeds or list(range(self.seed, self.seed + self.repeats))

    def build_true_coefficients(self) -> Floats:
        """Return `truth` as an array indexed by lag and column, with the output in column 0."""
        sequences = [
            self.truth.get(_OUTPUT_NAME, [0.0]),
            *(values for name, values in self.truth.items() if name != _OUTPUT_NAME),
        ]
        columns = [
            values.compute_values() if isinstance(values, GeometricSequence) else np.array(values)
            for values in sequences
        ]
        return np.column_stack([np.pad(column, (0, max(map(len, columns)) - len(column))) for column in columns])
