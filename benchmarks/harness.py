"""Shared code of the network benchmarks: seeded data, process control and Markdown tables."""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import numpy as np

from support.processes import BackgroundCommand, run_cofit, wait_until

__all__ = ["BackgroundCommand", "print_table", "run_cofit", "wait_until", "write_network"]


def write_network(directory, agent_count, step_count, input_count=1, file_count=None, **overrides):
    """Write a network.toml and seeded CSV files to `directory`, and return its path.

    `overrides` holds additional keys by table. The agents share `file_count` files round-robin; by default each has
    one.
    """
    input_names = [f"u{index}" for index in range(input_count)]
    generator, file_count = np.random.default_rng(7), file_count or agent_count
    for file_index in range(file_count):
        u = generator.standard_normal((step_count, input_count))
        y = np.convolve(u.sum(axis=1), [0, *0.8 ** np.arange(30)])[:step_count] + generator.standard_normal(step_count)
        np.savetxt(
            directory / f"{file_index}.csv", np.c_[y, u], "%.4f", ",", header=",".join(["y", *input_names]), comments=""
        )
    tables = overrides | {"model": {"outputs": ["y"], "inputs": input_names} | overrides.get("model", {})}
    tables |= {
        f"agents.a{agent_index}": {"source": f"{agent_index % file_count}.csv"} for agent_index in range(agent_count)
    }
    path = directory / "network.toml"
    path.write_text(
        "".join(
            f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
            for name, values in tables.items()
        )
    )
    return path


def print_table(heading, rows):
    """Print a Markdown table with the column names in `heading`, flushing after each of `rows`."""
    print("| " + " | ".join(heading) + " |\n" + "|---" * len(heading) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()
