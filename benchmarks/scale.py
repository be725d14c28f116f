"""Measures scaling with agents, terms and rounds. `scale.py soak` runs only the soak test, for a million rounds."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import cofit

from harness import BackgroundCommand, print_table, wait_until, write_network

ORDER, STEP_COUNT = 4, 300


def measure_in_process(agent_count):
    """Return the CPU microseconds per agent and round of `cofit.fit` with `agent_count` agents."""
    generator = np.random.default_rng(agent_count)
    sites = {
        f"a{index}": {"y": generator.standard_normal(STEP_COUNT), "u": generator.standard_normal(STEP_COUNT)}
        for index in range(agent_count)
    }
    start_time = time.process_time()
    result = cofit.fit(sites, outputs="y", inputs="u", order=ORDER, steps_per_round=1)
    return (time.process_time() - start_time) / agent_count / result["rounds"] * 1e6


def measure_over_sockets(directory, agent_count):
    """Run `cofit up` at 10 rounds/s with `agent_count` agents.

    Return CPU microseconds and bytes per agent and round, the broker's CPU utilisation, and the measured rounds/s.
    """
    path = write_network(
        directory, agent_count, 20_000, file_count=4, model={"order": 16}, network={"steps_per_round": 1, "period": 0.1}
    )
    with BackgroundCommand("up", path, "--port", 0, "--processes", 2) as up:

        def sample_usage():
            children = up.find_children()
            cpu_seconds = {name: sum(child.cpu_times()[:2]) for name, child in children.items()}
            round_count = np.median([agent["round"] for agent in up.fetch_agents().values()])
            sent_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            return np.array(
                [time.perf_counter(), round_count, cpu_seconds.pop("broker"), sum(cpu_seconds.values()), sent_bytes]
            )

        wait_until(
            lambda: (
                len(states := up.fetch_agents()) == agent_count
                and min(agent["round"] for agent in states.values()) > 30
            )
        )
        baseline = sample_usage()
        time.sleep(21)  # one full snapshot sync cycle at 200 agents
        wall_seconds, round_count, broker_cpu, cpu_seconds, sent_bytes = sample_usage() - baseline
        assert " is down" not in up.log
    return (
        cpu_seconds / agent_count / round_count * 1e6,
        sent_bytes / agent_count / round_count,
        broker_cpu / wall_seconds,
        round_count / wall_seconds,
    )


def measure_model_growth(directory):
    """Grow a model from 400 to 2,000 terms. Return the term count, wall time and number of heartbeat timeouts."""
    overrides = {"model": {"order": "power:0.36"}, "network": {"steps_per_round": 250, "capacity": 400}}
    path, start_time = write_network(directory, 2, 4200, input_count=99, **overrides), time.perf_counter()
    with BackgroundCommand("up", path, "--port", 0, "--json") as up:
        dimensions = {agent["dimension"] for agent in up.wait_for_result(900)["agents"].values()}
        return dimensions.pop(), time.perf_counter() - start_time, up.log.count(" is down")


def run_soak_test(directory, round_count):
    """Yield an agent's RSS, file descriptor count and CPU time per round, early and late in `round_count` rounds."""
    path = write_network(directory, 2, round_count + 20_000, model={"order": ORDER}, network={"steps_per_round": 1})
    with BackgroundCommand("up", path, "--port", 0) as up:

        def sample_usage(min_round):
            while (current_round := up.fetch_agents().get("a0", {}).get("round", 0)) < min_round:
                time.sleep(0.5)
            agent = up.find_children()["a0"]
            return current_round, sum(agent.cpu_times()[:2]), agent.memory_info().rss / 1e6, agent.num_fds()

        for title, start_round in (("early", round_count // 20), ("late", round_count - round_count // 4)):
            first_sample, last_sample = sample_usage(start_round), sample_usage(start_round + round_count // 4)
            microseconds_per_round = (last_sample[1] - first_sample[1]) / (last_sample[0] - first_sample[0]) * 1e6
            yield (
                f"Soak, {title}: round {last_sample[0]:,}",
                f"{last_sample[2]:.0f} MB, {last_sample[3]} descriptors, {microseconds_per_round:.0f} µs a round",
                "flat",
            )


def generate_table_rows(directory):
    # The first run includes import time, which would understate the ratio, so use the minimum of three.
    small_network, large_network = min(measure_in_process(8) for _ in range(3)), measure_in_process(1000)
    yield (
        "`fit`: CPU for each agent and round, 8 / 1,000 agents",
        f"{small_network:.0f} / {large_network:.0f} µs",
        "within 2x",
    )
    small_network, large_network = measure_over_sockets(directory, 8), measure_over_sockets(directory, 200)
    yield (
        "`up`: CPU for each agent and round, 8 / 200 agents",
        f"{small_network[0]:.0f} / {large_network[0]:.0f} µs",
        "within 2x",
    )
    yield (
        "`up`: bytes for each agent and round, 8 / 200 agents",
        f"{small_network[1]:,.0f} / {large_network[1]:,.0f}",
        "within 2x",
    )
    yield (
        "The broker at 200 agents",
        f"{large_network[2]:.0%} of a core at {large_network[3]:.1f} rounds/s",
        "under 10% at 10",
    )
    term_count, seconds, timeout_count = measure_model_growth(directory)
    yield (
        f"`up`, 2 agents growing to {term_count:,} terms",
        f"{seconds:.0f} s, marked down {timeout_count} times",
        "never down",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_table(
            ["Work", "Measured", "Target"],
            run_soak_test(Path(temporary_directory), 1_000_000)
            if "soak" in sys.argv
            else generate_table_rows(Path(temporary_directory)),
        )
