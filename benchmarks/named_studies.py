"""Measures the end-to-end time of `cofit study NAME` for every study, at its default size and on all cores."""

import os
import time

from cofit.study import STUDIES

from harness import print_table, run_cofit


def measure_study(name):
    start_time, start_cpu_times = time.perf_counter(), os.times()
    run_cofit("study", name, "--json", check=True, timeout=None)
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, sum(os.times()[2:4]) - sum(start_cpu_times[2:4])
    return [name, f"{wall_seconds:.1f}", f"{cpu_seconds:.1f}", "20" if name == "cooperation" else "60"]


if __name__ == "__main__":
    print_table([f"Study, on {os.cpu_count()} cores", "Wall, s", "CPU, s", "Target, s"], map(measure_study, STUDIES))
