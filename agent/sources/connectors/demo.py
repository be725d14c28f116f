"""The demo source: one ARX system of infinite order with three inputs, of which each agent excites only one."""

import re
import zlib

import numpy as np

from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.common.errors import InputError
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Floats, Readings
from cofit.common.source import Batch

OUTPUT, INPUTS = "temperature", ["heater", "fan", "sun"]
_GAIN_AND_DECAY = {OUTPUT: (0.4, 0.4), "heater": (1.0, 0.6), "fan": (-0.8, 0.5), "sun": (0.6, -0.55)}
_NOISE_SCALE = 0.5
_BLOCK_STEPS = 512  # also the length of the impulse responses, which decay below rounding error within it


def compute_true_coefficients(lag_count: int) -> dict[str, Floats]:
    """Return each column's true coefficients for lags 1 to `lag_count`."""
    return {column: gain * decay ** np.arange(lag_count) for column, (gain, decay) in _GAIN_AND_DECAY.items()}


class DemoSource:
    """Generates readings in independently seeded blocks, so it can resume at any step.

    `config.options` may set `steps` (default: unbounded) and `seed`.
    """

    def __init__(self, spec: SourceSpec) -> None:
        config, columns, name = spec.config, spec.columns, spec.agent_name
        if not set(columns) <= _GAIN_AND_DECAY.keys():
            raise InputError(f"the source demo: has only the columns {', '.join(_GAIN_AND_DECAY)}")
        numeric_suffix = re.search(r"\d{1,9}$", name)
        self._excited_input = INPUTS[
            (int(numeric_suffix[0]) - 1 if numeric_suffix else zlib.crc32(name.encode())) % len(INPUTS)
        ]
        self._seed = [config.options.get("seed", 0), zlib.crc32(name.encode())]
        self._columns, self._step = columns, spec.position or 0
        self.metadata = SourceMetadata(identity=f"demo {self._seed[0]}", length=config.options.get("steps"))
        coefficients = compute_true_coefficients(_BLOCK_STEPS - 1)
        self._noise_response = np.eye(1, _BLOCK_STEPS)[0]
        for lag in range(1, _BLOCK_STEPS):
            self._noise_response[lag] = coefficients[OUTPUT][:lag] @ self._noise_response[lag - 1 :: -1]
        self._input_response = np.convolve(self._noise_response, [0, *coefficients[self._excited_input]])[:_BLOCK_STEPS]

    def read(self) -> Batch:
        block_index, block_offset = divmod(self._step, _BLOCK_STEPS)
        excitation, noise = np.hstack([self._draw_samples(block_index), self._draw_samples(block_index + 1)])
        output = np.convolve(excitation, self._input_response, "valid") + _NOISE_SCALE * np.convolve(
            noise, self._noise_response, "valid"
        )
        signals = {OUTPUT: 20 + output[1:], self._excited_input: excitation[_BLOCK_STEPS:]}
        values = np.column_stack([signals.get(column, np.zeros(_BLOCK_STEPS)) for column in self._columns])
        readings = Readings(block_index * _BLOCK_STEPS + np.arange(_BLOCK_STEPS), values)[block_offset:]
        if self.metadata.length is not None:
            readings = readings[: max(0, self.metadata.length - self._step)]
        self._step += len(readings)
        return Batch(
            readings, self._step, ended=self.metadata.length is not None and self._step >= self.metadata.length
        )

    def close(self) -> None:
        pass

    def _draw_samples(self, block_index: int) -> Floats:
        return np.random.default_rng([*self._seed, block_index]).standard_normal((2, _BLOCK_STEPS))
