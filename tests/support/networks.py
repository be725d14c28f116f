"""Writes small seeded networks for the fault tests, and computes their expected fit."""

import json
from contextlib import suppress

from support.textbook import assert_same_fit, fit_pooled, list_lags, simulate_site

TERMS = list_lags(y=(1, 2), u=(1, 2), v=(1, 2))


def write_network(directory, site_count, step_count, model=(), source=(), **network):
    """Write a network.toml and one CSV file per site to `directory`. Return its path and the readings by site.

    `model`, `source` and `network` override the keys of those tables.
    """
    frames = simulate_site(site_count, step_count, seed=4)
    tables = {
        "model": {"outputs": ["y"], "inputs": ["u", "v"], "order": 2, **dict(model)},
        "source": dict(source),
        "network": {"deadline": 1, "patience": 600, **network},
    }
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
        tables[f"agents.{name}"] = {"source": f"{name}.csv"}
    path = directory / "network.toml"
    path.write_text(
        "".join(
            f"[{table}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
            for table, keys in tables.items()
        )
    )
    return path, frames


def fit_least_squares(frames):
    """Return the pooled order-2 fit of `frames`, to which the network must converge."""
    return fit_pooled(frames, ["y"], TERMS)


def has_expected_fit(command, expected):
    """Return whether the agents of the running `command` currently have the fit `expected`."""
    with suppress(AssertionError, KeyError, TypeError):
        agents = command.fetch_agents()
        assert_same_fit({name: agents[name] for name in expected}, expected)
        return True
    return False
