"""The built-in network: simulated rooms that share one model, which no single room can identify."""

from collections.abc import Mapping
from typing import Any

from cofit.agent.sources.connectors.demo import INPUTS, OUTPUT, compute_true_coefficients
from cofit.common.config.load import build_config
from cofit.common.config.network_file import NetworkFile
from cofit.common.models.regression import format_lag_name

_TRUE_LAG_COUNT = 64  # the coefficients of higher lags are below 1e-14


def build_demo_config(agents: int = 6, steps: int | None = None, options: Mapping[str, Any] = {}) -> NetworkFile:
    """Return a network of `agents` rooms with `steps` readings each, and its true coefficients.

    If `steps` is None, the sources are unbounded and the rounds are slower. `options` override the default keys.
    """
    timing_keys = {"period": 0.5, "steps_per_round": 10} if steps is None else {"period": 0.1, "steps_per_round": 25}
    keys = {"outputs": OUTPUT, "inputs": INPUTS, "order": "log:1.2", "capacity": 16, **timing_keys, **options}
    source = {"url": "demo:", "options": {} if steps is None else {"steps": steps}}
    config = build_config(keys, {f"agent-{number}": {"source": source} for number in range(1, agents + 1)})
    truth = {
        format_lag_name(column, lag): value
        for column, values in compute_true_coefficients(_TRUE_LAG_COUNT).items()
        for lag, value in enumerate(values.tolist(), 1)
    }
    return config.model_copy(update={"truth": {OUTPUT: truth}})
