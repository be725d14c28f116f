"""Writes tests/fixtures/state-N.tar.xz: state directories in the current format, and readings to resume with.

Run it once for each new format. Never regenerate the archive of a released format.
"""

import shutil
import tempfile
from pathlib import Path

from cofit.agent.runtime.journal import FORMAT

from support.environment import ROOT
from support.networks import write_network
from support.processes import BackgroundCommand, run_cofit, wait_until

INITIAL_ROW_COUNT = 300


def prepare_network(directory, site_count, step_count, *settings, **network):
    """Write a network to `directory` and return the `cofit up` arguments for it.

    Each agent's file has the first INITIAL_ROW_COUNT rows; whole/ has the complete files.
    """
    (directory / "whole").mkdir(parents=True)
    path, frames = write_network(directory, site_count, step_count, *settings, **network)
    for name, frame in frames.items():
        frame = frame.round(3).assign(second=1_700_000_000 + frame.index)
        frame.to_csv(directory / "whole" / f"{name}.csv", index=False)
        frame[:INITIAL_ROW_COUNT].to_csv(directory / f"{name}.csv", index=False)
    return "up", path, "--port", 0, "--state", directory / "state"


def write_replay_state(directory):
    """Write the state of a replay with timestamps, forgetting and an eviction, after a graceful shutdown."""
    with BackgroundCommand(
        *prepare_network(directory, 4, 400, {"forgetting": 0.999}, {"time": "second"}), "--stay"
    ) as up:
        up.wait_for_log("every live source has ended")
        run_cofit("evict", "s3", "--broker", up.url).check_returncode()
        wait_until(lambda: up.log.count("every live source has ended") == 2)
        up.process.terminate()
        up.process.wait()


def write_live_state(directory):
    """Write the state of followed files with a growing order. After SIGKILL, the last commits are in the WAL."""
    with BackgroundCommand(
        *prepare_network(directory, 2, 1500, {"order": "power:0.3"}, {"follow": True}, period=0.05, capacity=3)
    ) as up:
        wait_until(
            lambda: (
                [
                    agent["rows_used"] == INITIAL_ROW_COUNT - 1 and agent["round"] > 50
                    for agent in up.fetch_agents().values()
                ]
                == [1, 1]
            )
        )


def write_filtered_state(directory):
    """Write the state of an ARMAX model, whose rows depend on the estimate."""
    run_cofit(*prepare_network(directory, 2, 400, {"kind": "armax"})).check_returncode()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_replay_state(Path(temporary_directory, "replay"))
        write_live_state(Path(temporary_directory, "live"))
        write_filtered_state(Path(temporary_directory, "filtered"))
        print(shutil.make_archive(ROOT / "tests" / "fixtures" / f"state-{FORMAT}", "xztar", temporary_directory))
