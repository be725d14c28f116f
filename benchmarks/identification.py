"""The speed and the accuracy of recursive identification. `python benchmarks/identification.py [RUNS]`.

Speeds are per second of CPU time, with one BLAS thread. Each accuracy figure is over RUNS seeded runs; the default
is 2, and docs/identification.md reports the figures for more runs.
"""

import sys
import tempfile
import time
from pathlib import Path

from harness import print_table

# isort: split
import numpy as np

from support.systems import ARMAX, ARX, BJ, CASES, extract_theta

DIVERGENCE_THRESHOLD = 5
"""A run has diverged if its estimate ends this many standard errors from the offline fit."""


def measure_rate(sample_count, run_workload):
    durations = []
    for _ in range(3):
        start = time.process_time()
        run_workload()
        durations.append(time.process_time() - start)
    return sample_count / min(durations)


def measure_update_rate(system, sample_count=30_000, **options):
    data = system.generate_data(np.random.default_rng(0), sample_count)

    def run_workload():
        model = system.create_estimator(**options)
        for y, u in zip(data["y"].tolist(), data["u"].tolist(), strict=True):
            model.update(y, u)
        assert np.allclose(model.theta, system.theta, atol=0.05)

    return measure_rate(sample_count, run_workload)


def measure_fit_rate(system, sample_count=1_000_000):
    data = system.generate_data(np.random.default_rng(0), sample_count)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rig.csv")
        np.savetxt(path, np.c_[data["y"], data["u"]], "%.4f", ",", header="y,u", comments="")
        return measure_rate(
            sample_count, lambda: np.testing.assert_allclose(extract_theta(system.fit(path)), system.theta, atol=0.01)
        )


def generate_speed_rows():
    yield "ARMAX(2,2,2), one sample at a time", f"{measure_update_rate(ARMAX):,.0f}", "30,000"
    yield "BJ(2,1,1,2), one sample at a time", f"{measure_update_rate(BJ):,.0f}", ""
    yield "ARMAX(2,2,2), `fit` on a CSV file of a million lines", f"{measure_fit_rate(ARMAX):,.0f}", "300,000"
    yield "BJ(2,1,1,2), the same", f"{measure_fit_rate(BJ):,.0f}", "300,000"


def compare_with_offline_fit(system, seed):
    """Return (network squared error, offline squared error, their distance in standard errors, interval coverage)."""
    sites = system.generate_sites(seed)
    agent, (offline, stderr) = system.fit(sites), system.fit_offline(sites)
    theta = extract_theta(agent)
    covered = abs(theta - system.theta) < 1.96 * np.array(list(agent["stderr"]["y"].values()))
    squared_errors = [((actual - system.theta) ** 2).sum() for actual in (theta, offline)]
    return *squared_errors, abs((theta - offline) / stderr).max(), covered.mean()


def format_accuracy_row(name, outcomes):
    network_errors, offline, distances, coverage = np.transpose(outcomes)
    ratio, diverged = network_errors.mean() / offline.mean(), (~(distances < DIVERGENCE_THRESHOLD)).sum()
    return (
        name,
        str(len(network_errors)),
        f"{ratio:.2f}",
        f"{distances.max():.2f}",
        str(diverged),
        f"{coverage.mean():.1%}",
    )


def compare_with_clean_data(system, seed):
    """Return the squared parameter error of each trial. The first trial has no outliers."""
    trials = [
        ("squared", {}),
        ("huber", {"spike_rate": 0.05}),
        ("huber", {"shock_rate": 0.05}),
        ("squared", {"spike_rate": 0.05}),
    ]
    agents = [
        system.fit(system.generate_sites(seed, 2, **faults), loss=loss, steps_per_round=100) for loss, faults in trials
    ]
    return [((extract_theta(agent) - system.theta) ** 2).sum() for agent in agents]


def format_outlier_row(name, outcomes):
    clean_error, *outlier_errors = np.sqrt(np.mean(outcomes, axis=0))
    return name, str(len(outcomes)), *(f"{error / clean_error:.2f}" for error in outlier_errors)


def main(run_count=2):
    print_table(["Identification", "Samples/s", "Target"], generate_speed_rows())
    print_table(
        ["4 agents, 4,000 steps", "Runs", "MSE over offline (target 1.5)", "Farthest, in SE", "Diverged", "Coverage"],
        (
            format_accuracy_row(name, [compare_with_offline_fit(system, seed) for seed in range(run_count)])
            for name, system in CASES.items()
        ),
    )
    print_table(
        ["RMS error over the clean run's (target 2)", "Runs", "Huber, spikes", "Huber, shocks", "Squared, spikes"],
        (
            format_outlier_row(name, [compare_with_clean_data(system, seed) for seed in range(min(run_count, 20))])
            for name, system in ({"ARX": ARX} | CASES).items()
            if not system.feedback
        ),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
