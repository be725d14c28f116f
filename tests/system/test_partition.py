"""Tests network partitions, with five agents and a broker in separate network namespaces."""

import json
import subprocess
import sys

import pytest

from support.infrastructure.namespaces import Lan
from support.networks import fit_least_squares, write_network
from support.processes import BackgroundCommand, has_settled, run_cofit, wait_until
from support.textbook import assert_same_fit

pytestmark = pytest.mark.system
_FETCH_SCRIPT = (
    "import sys, urllib.request as r; print(r.build_opener(r.ProxyHandler({})).open(sys.argv[1]).read().decode())"
)


def test_network_reaches_pooled_fit_after_partitions(tmp_path):
    path, frames = write_network(tmp_path, 5, 5000, period=0.1, steps_per_round=20)
    run_cofit("keys", "make", tmp_path / "keys", *frames).check_returncode()
    with Lan(["broker", *frames]) as lan:

        def start_on_host(name, *arguments):
            key_directory = tmp_path / "keys" / ("broker" if name == "broker" else f"agents/{name}")
            return lan.enter_context(
                BackgroundCommand(*arguments, "--keys", key_directory, prefix=lan.hosts[name].prefix)
            )

        def fetch_state():
            command = [
                *lan.hosts["broker"].prefix,
                sys.executable,
                "-S",
                "-c",
                _FETCH_SCRIPT,
                f"{broker.url}/api/state",
            ]
            return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

        def wait_for_progress(names):
            """Wait until exactly the agents `names` are live and each has advanced by more than 5 rounds."""

            def fetch_live_rounds():
                return {
                    name: agent["round"] for name, agent in fetch_state()["agents"].items() if agent["status"] == "live"
                }

            baseline = wait_until(fetch_live_rounds, condition=lambda live_rounds: live_rounds.keys() == set(names))
            wait_until(
                fetch_live_rounds,
                condition=lambda live_rounds: (
                    live_rounds.keys() == set(names) and all(live_rounds[name] > baseline[name] + 5 for name in names)
                ),
            )

        def count_missed_updates(names):
            return sum(fetch_state()["agents"][name]["counters"].get("missed", 0) for name in names)

        broker_address = f"tcp://{lan.addresses['broker']}:5570"
        broker = start_on_host("broker", "broker", path, "--bind", broker_address, "--port", 0, "--stay")
        agents = [
            start_on_host(name, "agent", "--broker", broker_address, "--name", name, "--config", path)
            for name in frames
        ]
        wait_for_progress(frames)

        lan.move_hosts(["s3", "s4"], "island")
        wait_for_progress(["s0", "s1", "s2"])
        lan.move_hosts(["s3", "s4"], "main")
        wait_for_progress(frames)
        assert count_missed_updates(["s3", "s4"]), "s3 and s4 ran no rounds during the partition"

        receivers = ["s1", "s2", "s3", "s4"]
        baseline = count_missed_updates(receivers)
        lan.block_traffic("s0", receivers)  # all agents can still reach the broker
        wait_until(lambda: count_missed_updates(receivers), condition=lambda missed_count: missed_count > baseline + 10)
        lan.block_traffic("s0", receivers, "delete")

        lan.move_hosts(frames, "island")
        wait_until(lambda: fetch_state()["phase"], condition=lambda phase: phase == "waiting")
        lan.assign_address("s1", 99)
        lan.move_hosts(frames, "main")
        wait_for_progress(frames)

        result = wait_until(fetch_state, condition=lambda document: has_settled(document, frames))
        assert all(agent.process.poll() is None for agent in agents)
    assert_same_fit(result["agents"], fit_least_squares(frames))
