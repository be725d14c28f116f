"""Room data in which chosen sites have faults, for the quarantine tests and benchmark."""

import numpy as np
from scipy.signal import lfilter

from cofit.common.config.model import ModelConfig
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.models import build_model
from cofit.common.protocol.messages import Snapshot

ROOM_MODEL = {"outputs": ["temp"], "inputs": ["power"], "order": 1}


def simulate_room(generator, row_count=3000, noise=0.1):
    """Return the columns temp = 0.8 temp[t-1] + 0.002 power[t-1] + 3 + `noise` e, and power."""
    power = generator.uniform(0, 500, row_count + 50)
    drive = 0.002 * (np.roll(power, 1) - 250) + noise * generator.standard_normal(len(power))
    return np.column_stack([17.5 + lfilter([1], [1, -0.8], drive), power])[50:]


def _scale_power(values, generator, severity):
    values[:, 1] *= 1000**severity


def _shrink_power(values, generator, severity):
    values[:, 1] /= 1000**severity


def _convert_to_fahrenheit(values, generator, severity):
    values[:, 0] = 1.8 * values[:, 0] + 32


def _add_process_noise(values, generator, severity):
    values[:] = simulate_room(generator, len(values), 0.1 * 100**severity)


def _add_sensor_noise(values, generator, severity):
    values[:, 0] += 0.1 * 100**severity * generator.standard_normal(len(values))


def _insert_error_code(values, generator, severity):
    length = int(len(values) * severity / 3)
    start = generator.integers(len(values) - length)
    values[start : start + length, 0] = -8888


def _insert_garbage(values, generator, severity):
    """Replace 3% of the outputs. They are too frequent and too small for screening."""
    rows = generator.random(len(values)) < 0.03
    values[rows, 0] += 10 * severity * generator.uniform(-1, 1, rows.sum())


def _insert_outlier(values, generator, severity):
    values[generator.integers(10, len(values) - 10), 0] += 67.5 * severity**3


def _reset_counter(values, generator, severity):
    """Replace the output by its cumulative sum, which restarts from 0 once."""
    values[:, 0] = values[:, 0].cumsum()
    reset_row = generator.integers(len(values) // 4, 3 * len(values) // 4)
    values[reset_row:, 0] -= values[reset_row, 0]


FAULTS = {
    "power x1000": _scale_power,
    "power /1000": _shrink_power,
    "fahrenheit": _convert_to_fahrenheit,
    "process noise": _add_process_noise,
    "sensor noise": _add_sensor_noise,
    "error code": _insert_error_code,
    "garbage": _insert_garbage,
    "outlier": _insert_outlier,
    "counter": _reset_counter,
}
"""Each function modifies `values` in place. A `severity` of 1 is the nominal fault."""


def simulate_rooms(seed, site_count, faults=(), row_count=3000, severity=1.0):
    """Return each site's values by name. The first sites have the `faults`, one each."""
    generator = np.random.default_rng(seed)
    sites = {f"s{index:02}": simulate_room(generator, row_count) for index in range(site_count)}
    for values, fault in zip(sites.values(), faults, strict=False):
        FAULTS[fault](values, generator, severity)
    return sites


def convert_to_tables(sites):
    return {name: {"temp": values[:, 0], "power": values[:, 1]} for name, values in sites.items()}


def fit_rooms(sites):
    """Return the order-1 pooled coefficients of `sites` and their standard errors, computed without cofit."""
    rows = [np.column_stack([values[1:, 0], values[:-1]]) for values in sites]
    z = np.vstack([site_rows - site_rows.mean(axis=0) for site_rows in rows])
    inverse = np.linalg.pinv(z[:, 1:])
    coefficients = inverse @ z[:, 0]
    return coefficients, (z[:, 0] - z[:, 1:] @ coefficients).std() * np.linalg.norm(inverse, axis=1)


def create_snapshots(sites, **model_keys):
    """Return the model and the snapshots of `sites`, whose columns are the outputs and then the inputs."""
    config = ModelConfig(**ROOM_MODEL | model_keys)
    accumulator, order = MomentAccumulator(config.forgetting, config.intercept), config.order
    snapshots = []
    for name, values in sorted(sites.items()):
        lags = [values[order - lag : len(values) - lag] for lag in range(1, order + 1)]
        z = np.hstack([values[order:, : len(config.outputs)], *lags])
        moments = accumulator.add_rows(accumulator.create_empty(z.shape[1]), np.arange(len(z)), z)[0]
        snapshots.append(Snapshot(name=name, stream="", generation=0, round=0, cut=True, moments=moments))
    return build_model(config, None), snapshots
