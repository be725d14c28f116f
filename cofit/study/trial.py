"""One simulated run of a network: its readings, model, graphs and optional true coefficients."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cofit.common.config.layer import load_hidden_layer
from cofit.common.config.load import validate_config
from cofit.common.config.model import ModelConfig
from cofit.common.errors import InputError, format_suggestion
from cofit.common.models import build_model
from cofit.common.readings import Floats, Readings
from cofit.study.conversion import convert_to_builtins
from cofit.study.graphs import Graphs

MAX_AGENTS = 256
_MAX_STATE_ELEMENTS = 1 << 26  # total elements in the matrices of all agents
MAX_BLOCK_ELEMENTS = 1 << 20
"""The maximum number of elements in the rows that are in memory at once."""
_FIXED_MODEL_KEYS = {"intercept": "none", "gaps": "zero", "guard": False}
_ALLOWED_MODEL_KEYS = ("kind", "order", "delay", "beta", "initial", "layer", "seed", "activation", "ranges")
_ALLOWED_KINDS = ("arx", "fir", "linear", "features")


class Trial:
    """The paper's setting: no intercept, no forgetting, a prior, and one row for each agent in each round.

    `readings[k, i]` holds agent i's `outputs` at step k, then its inputs. `truth` is Theta, with a row for each term
    in the model's order; trailing zero rows may be omitted. `mean[k, i]` is the conditional mean of the outputs, by
    default computed from `truth`.

    `keys` are keys of [model]: kind, order, delay, beta, initial and the hidden layer's.
    """

    def __init__(
        self,
        readings: ArrayLike,
        truth: ArrayLike | None = None,
        mean: ArrayLike | None = None,
        *,
        outputs: int = 1,
        topology: Any = "exponential",
        **keys: Any,
    ) -> None:
        self.readings = _convert_to_floats("readings", readings)
        if self.readings.ndim != 3 or not self.readings.size or not 1 <= outputs <= self.readings.shape[2]:
            raise InputError(f"readings: got shape {self.readings.shape}; expected (steps, agents, outputs + inputs)")
        self.step_count, self.agent_count, reading_column_count = self.readings.shape
        self.output_count, self.model_keys = outputs, {"order": "log:1.5", "beta": 1.0} | keys
        self.model = build_model(self._build_model_config(reading_column_count - outputs))
        self.order = self.model.get_order_at(self.step_count)
        self.column_count = self.model.count_columns(self.order)
        self.term_count = self.column_count - outputs
        if self.agent_count > MAX_AGENTS or self.agent_count * self.column_count**2 > _MAX_STATE_ELEMENTS:
            raise InputError(
                f"{self.agent_count:,} agents with {self.term_count:,} terms are too many: the limits are {MAX_AGENTS} "
                f"agents, and {_MAX_STATE_ELEMENTS:,} for agents * terms^2; "
                "lower the agents, the order or the steps"
            )
        self.graphs = topology if isinstance(topology, Graphs) else Graphs(topology, self.agent_count)
        if self.graphs.agent_count != self.agent_count:
            raise InputError(
                f"topology: it has {self.graphs.agent_count} agents, and the readings have {self.agent_count}"
            )
        self._truth = None if truth is None else _validate_shape("truth", truth, (-1,), outputs)
        self._mean = (
            None if mean is None else _validate_shape("mean", mean, (self.step_count, self.agent_count), outputs)
        )

    def _build_model_config(self, input_count: int) -> ModelConfig:
        """Return the validated model configuration for `model_keys` and `input_count` inputs."""
        for key in self.model_keys.keys() - set(_ALLOWED_MODEL_KEYS):
            raise InputError(f"a trial takes no {key!r}; {format_suggestion(key, _ALLOWED_MODEL_KEYS)}")
        if self.model_keys.get("kind", "arx") not in _ALLOWED_KINDS or self.model_keys["beta"] is None:
            raise InputError(f"a trial needs a number for beta, and one of the kinds {', '.join(_ALLOWED_KINDS)}")
        names = {
            "outputs": _generate_column_names("y", self.output_count),
            "inputs": _generate_column_names("u", input_count),
        }
        return validate_config(
            ModelConfig, load_hidden_layer(convert_to_builtins(self.model_keys), Path()) | names | _FIXED_MODEL_KEYS
        )

    def but(self, **changes: Any) -> Trial:
        """Return a trial with the same readings and truth, and with `changes` applied to the topology or model keys."""
        settings: dict[str, Any] = {"outputs": self.output_count, "topology": self.graphs} | self.model_keys | changes
        return Trial(self.readings, self._truth, self._mean, **settings)

    @property
    def beta(self) -> float:
        assert self.model.config.beta is not None
        return self.model.config.beta

    def dimension(self, t: int) -> int:
        """Return p_t, the number of terms at time `t`."""
        return self.model.count_terms(self.model.get_order_at(t))

    def validate_times(self, times: Iterable[int]) -> list[int]:
        """Return `times` as a list. Raise InputError unless they are increasing integers in [1, step_count]."""
        values = list(times)
        if (
            not values
            or values != sorted({int(t) for t in values})
            or not 1 <= values[0] <= values[-1] <= self.step_count
        ):
            raise InputError(f"times: give strictly increasing integers from 1 to {self.step_count:,}")
        return [int(t) for t in values]

    @cached_property
    def truth(self) -> Floats:
        """Theta, with at least as many rows as the model has terms."""
        if self._truth is None:
            raise InputError("errors and regrets need the true coefficients; give the trial a `truth`")
        return np.pad(self._truth, ((0, max(0, self.term_count - len(self._truth))), (0, 0)))

    @cached_property
    def mean(self) -> Floats:
        """The conditional mean of the outputs, indexed by step, agent and output."""
        if self._mean is not None:
            return self._mean
        unbounded_model = build_model(self.model.config.model_copy(update={"order": "power:1", "initial": None}))
        order = unbounded_model.get_order_within(len(self.truth))
        order += unbounded_model.count_terms(order) < len(self.truth)
        if unbounded_model.count_terms(order) < len(self.truth):
            raise InputError(
                f"truth: it has {len(self.truth)} rows, and the model at most {unbounded_model.count_terms(order)}"
            )
        blocks = self.but(order=order, initial=None).iterate_blocks()
        terms = slice(self.output_count, self.output_count + len(self.truth))
        return np.concatenate([z[..., terms] @ self.truth for _, z in blocks])

    def iterate_blocks(self, stops: Iterable[int] = ()) -> Iterator[tuple[int, Floats]]:
        """Yield (first round, z) for blocks of rounds, where z[k, i] = [y; phi] at the final dimension.

        A block ends at each of `stops`, and the last block at the largest.
        """
        row_builders = [self.model.create_row_builder(self.order) for _ in range(self.agent_count)]
        stops = list(stops) or [self.step_count]
        block_length, last_stop = (
            max(1, MAX_BLOCK_ELEMENTS // (self.agent_count * max(self.agent_count, self.column_count))),
            max(stops),
        )
        for start in range(0, last_stop, block_length):
            steps = np.arange(start, min(start + block_length, last_stop))
            z = np.empty((len(steps), self.agent_count, self.column_count))
            for agent, row_builder in enumerate(row_builders):
                z[:, agent] = row_builder.build_rows(
                    Readings(steps, self.readings[start : start + len(steps), agent])
                ).z
            split_indices = sorted({stop - start for stop in stops if 0 < stop - start < len(steps)})
            yield from zip((start + index for index in [0, *split_indices]), np.split(z, split_indices), strict=True)

    def compute_error(self, coefficients: Floats) -> Floats:
        """Return the squared spectral norm of each estimate in `coefficients` minus Theta. Absent terms are zero."""
        term_count = coefficients.shape[-2]
        difference, omitted_terms = coefficients - self.truth[:term_count], self.truth[term_count:]
        gram_matrix = difference.swapaxes(-1, -2) @ difference + omitted_terms.T @ omitted_terms
        if self.output_count == 1:
            return np.asarray(gram_matrix[..., 0, 0])
        is_finite = np.asarray(np.isfinite(gram_matrix).all(axis=(-1, -2)))
        return np.where(
            is_finite, np.linalg.eigvalsh(np.where(is_finite[..., None, None], gram_matrix, 0))[..., -1], np.inf
        )

    def compute_mean_errors(self, estimates: Iterable[Floats]) -> Floats:
        """Return the mean over agents of `compute_error` for each of `estimates`."""
        return np.array([self.compute_error(coefficients).mean() for coefficients in estimates])


def _generate_column_names(prefix: str, name_count: int) -> list[str]:
    return [prefix] if name_count == 1 else [f"{prefix}{number + 1}" for number in range(name_count)]


def _convert_to_floats(name: str, values: ArrayLike) -> Floats:
    """Return `values` as a float array. Raise InputError for the argument `name` if any is NaN or too large."""
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: {error}; give an array of numbers") from None
    if array.size and not -1e100 < array.min() <= array.max() < 1e100:
        raise InputError(f"{name}: some values are NaN or beyond 1e100; a study needs a stable system with no gaps")
    return array


def _validate_shape(name: str, values: ArrayLike, leading_shape: tuple[int, ...], output_count: int) -> Floats:
    """Return `values` with shape (*`leading_shape`, `output_count`). One output's last axis may be omitted."""
    array = _convert_to_floats(name, values)
    array = array[..., None] if array.ndim == len(leading_shape) else array
    expected_shape = (*leading_shape, output_count)
    if array.ndim != len(expected_shape) or any(
        expected_size not in (-1, size) for expected_size, size in zip(expected_shape, array.shape, strict=True)
    ):
        raise InputError(f"{name}: got shape {np.shape(values)}; expected {str(expected_shape).replace('-1', 'terms')}")
    return array
