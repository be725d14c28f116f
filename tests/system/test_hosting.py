"""Tests many agents hosted in one process."""

import sys

import pytest

from support.networks import write_network
from support.processes import BackgroundCommand

DELAYED_ROUND_SCRIPT = """
import sys
import time
from collections import Counter
from cofit.agent.learning.diffusion import Diffusion
from cofit.cli import main

call_counts, original_mix = Counter(), Diffusion.mix

def mix_with_delay(self, *arguments):
    call_counts[id(self)] += 1
    if call_counts[id(self)] == 3:
        print("delaying one round", file=sys.stderr, flush=True)
        time.sleep(0.4)
    original_mix(self, *arguments)

Diffusion.mix = mix_with_delay
main()
"""


@pytest.mark.system
def test_heartbeats_continue_while_other_agents_in_process_compute(tmp_path):
    """The delayed round blocks for 16 * 0.4 = 6.4 s in total, and the broker's heartbeat timeout is 3 s."""
    path, frames = write_network(tmp_path, 16, 100, topology="alone", period=0.5, steps_per_round=20, deadline=2)
    with BackgroundCommand("broker", path, "--port", 0, "--json") as broker:
        flags = ["--broker", broker.socket, "--config", path, *(f"--name={name}" for name in frames)]
        with BackgroundCommand("agent", *flags, program=[sys.executable, "-P", "-c", DELAYED_ROUND_SCRIPT]) as agents:
            assert {agent["rows_used"] for agent in broker.wait_for_result()["agents"].values()} == {98}
            assert agents.log.count("delaying one round") == len(frames)
        assert " is down" not in broker.log[broker.log.index("agents, alone") :]
