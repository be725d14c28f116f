"""Compares `cofit.study.predictions` with Algorithm 1 as printed, vectorised in numpy.

Times are CPU microseconds per agent and step, including set-up, with one BLAS thread. Runs are interleaved and the
minimum is reported. All predictions must agree.
"""

import time

from harness import print_table  # imported first, because it sets the BLAS thread count

# isort: split
import numpy as np

from cofit.study import Trial, algorithm_1, predictions

TARGET_SPEEDUPS = {32: 3, 128: 10}
AGENT_STEP_COUNTS = {32: 12_800, 128: 3_840}
NETWORKS = ((12, "exponential"), (64, "exponential"), (32, "ring"), (32, "complete"))
REPEAT_COUNT = 3


def time_call(function):
    """Return the CPU seconds and the result of `function()`."""
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def measure_simulation(term_count, agent_count, topology):
    step_count = AGENT_STEP_COUNTS[term_count] // agent_count
    readings = np.random.default_rng(0).normal(size=(step_count, agent_count, 1 + term_count))
    graphs = Trial(readings, kind="linear", order=term_count, topology=topology).graphs.cycle
    cofit_seconds = reference_seconds = np.inf
    for _ in range(REPEAT_COUNT):
        seconds, actual = time_call(
            lambda: predictions(Trial(readings, kind="linear", order=term_count, topology=topology))
        )
        cofit_seconds = min(cofit_seconds, seconds)
        seconds, expected = time_call(lambda: algorithm_1(readings[..., 1:], readings[..., :1], graphs, 1.0))
        reference_seconds = min(reference_seconds, seconds)
    np.testing.assert_allclose(actual, expected.predictions, atol=1e-8)
    scale = 1e6 / (step_count * agent_count)
    cells = [
        f"{cofit_seconds * scale:.1f}",
        f"{reference_seconds * scale:.0f}",
        f"{reference_seconds / cofit_seconds:.1f}x",
        f"{TARGET_SPEEDUPS[term_count]}x",
    ]
    return [str(term_count), str(agent_count), topology, *cells]


if __name__ == "__main__":
    print_table(
        ["Terms", "Agents", "Graph", "cofit, us", "Algorithm 1, us", "Ratio", "Target"],
        (measure_simulation(term_count, *network) for term_count in TARGET_SPEEDUPS for network in NETWORKS),
    )
