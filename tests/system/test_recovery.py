"""Kills real processes, and checks that the network still reaches the pooled fit."""

import os
import random
import shlex
import time

import pytest

from support.environment import skip_unless
from support.networks import fit_least_squares, has_expected_fit, write_network
from support.processes import COFIT, BackgroundCommand, has_settled, run_cofit, run_cofit_json, wait_until
from support.textbook import assert_same_fit, fit_pooled, list_lags

pytestmark = pytest.mark.system


def fetch_row_counts(command):
    return {name: agent["rows_used"] for name, agent in command.fetch_agents().items()}


def wait_for_rows(command, min_row_count):
    wait_until(
        lambda: fetch_row_counts(command),
        condition=lambda row_counts: min(row_counts.values(), default=0) >= min_row_count,
        description=f"rows_used >= {min_row_count} for all agents",
    )


def test_up_matches_fit_after_twelve_kills(tmp_path):
    growing_model = {"order": "power:0.3", "forgetting": 0.9995}
    path, _ = write_network(tmp_path, 4, 6000, growing_model, period=0.1, steps_per_round=25)
    rng = random.Random(int(os.environ.get("KILL_SEED", 0)))
    kill_targets = ["broker"] * 3 + rng.choices(["s0", "s1", "s2", "s3"], k=9)
    rng.shuffle(kill_targets)
    with BackgroundCommand("up", path, "--port", 0, "--json") as up:
        wait_for_rows(up, 100)
        killed, start_time = set(), time.monotonic()
        # The replay takes at least 24 s. Kill times are absolute, so delays cannot accumulate past its end.
        for target, kill_offset in zip(kill_targets, sorted(rng.uniform(0, 16) for _ in kill_targets), strict=True):
            time.sleep(max(0, start_time + kill_offset - time.monotonic()))
            child = wait_until(lambda target=target: {up.find_children().get(target)} - killed - {None}).pop()
            child.kill()
            killed.add(child)
        result = up.wait_for_result()
        assert up.log.count("was ended by SIGKILL") == 12
        assert up.log.count("starting it again") == 12
    assert_same_fit(result["agents"], run_cofit_json("fit", path)["agents"], 1e-8)


def test_network_resumes_from_state_after_all_processes_are_killed(tmp_path):
    path, frames = write_network(tmp_path, 3, 9000, period=0.05, steps_per_round=50)
    command = ("up", path, "--port", 0, "--state", tmp_path / "state")
    with BackgroundCommand(*command) as up:
        wait_for_rows(up, 4500)
    with BackgroundCommand(*command, "--json", "--period", 0.1) as up:
        initial_row_counts = wait_until(lambda: [row_count for row_count in fetch_row_counts(up).values() if row_count])
        assert min(initial_row_counts) > 3000, "the agents did not resume from their state"
        result = up.wait_for_result()
    assert_same_fit(result["agents"], fit_least_squares(frames))

    journal = tmp_path / "state" / "agents" / "s1" / "journal.sqlite"
    journal_bytes = journal.read_bytes()
    completed = run_cofit(*command, "--order", 3)
    assert completed.returncode == 2 and "another model, with order = 2 and not 3" in completed.stderr
    assert journal.read_bytes() == journal_bytes

    journal.write_bytes(journal_bytes[: len(journal_bytes) // 2])
    completed = run_cofit(*command)
    assert completed.returncode == 2 and f"{journal}: the journal is damaged" in completed.stderr
    assert "Traceback" not in completed.stderr and not completed.stdout

    journal.parent.rename(tmp_path / "damaged")  # as the error message suggests
    assert_same_fit(run_cofit_json(*command)["agents"], fit_least_squares(frames))


def test_live_readings_survive_kills_and_file_rotation(tmp_path):
    path, frames = write_network(tmp_path, 2, 600, {"guard": False}, {"follow": True}, period=0.05)
    command = ("up", path, "--port", 0, "--state", tmp_path / "state")
    for first_row in (0, 200, 400):
        for name, frame in frames.items():  # after this rotation, earlier readings exist only in the journal
            frame[first_row : first_row + 100].to_csv(tmp_path / "next.csv", index=False)
            (tmp_path / "next.csv").replace(tmp_path / f"{name}.csv")
        with BackgroundCommand(*command) as up:
            wait_for_rows(up, first_row + 98)
            for row_index in range(first_row + 100, first_row + 200):
                for name, frame in frames.items():
                    frame[row_index : row_index + 1].to_csv(
                        tmp_path / f"{name}.csv", mode="a", header=False, index=False
                    )
                if row_index == first_row + 150:
                    up.find_children()["s0"].kill()
                time.sleep(0.005)
            wait_for_rows(up, first_row + 198)
            if first_row == 400:
                wait_until(lambda: has_expected_fit(up, fit_least_squares(frames)))


def test_rows_of_absent_agent_count_until_eviction(tmp_path):
    path, frames = write_network(tmp_path, 3, 16_000, {"order": "power:0.25"})
    command = ("up", path, "--port", 0, "--state", tmp_path / "state")
    for name, frame in frames.items():
        frame[:1500].to_csv(tmp_path / f"{name}.csv", index=False)
    departed_agent = run_cofit_json(*command)["agents"]["s2"]

    # The other files and the model order grow. The new configuration does not list s2.
    survivors = {name: frames[name] for name in ("s0", "s1")}
    for name, frame in survivors.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    path.write_text(path.read_text().partition("[agents.s2]")[0])
    terms = list_lags(y=range(1, 12), u=range(1, 12), v=range(1, 12))
    with BackgroundCommand(*command, "--stay") as up:
        settled = wait_until(up.fetch_state, condition=lambda state: has_settled(state, survivors))["agents"]
        assert departed_agent["capacity"] < settled["s0"]["dimension"] == len(terms)

        with_s2 = fit_pooled(survivors | {"s2": frames["s2"][:1500]}, ["y"], terms, "hold")["s0"]["coefficients"]["y"]
        without_s2 = fit_pooled(survivors, ["y"], terms, "hold")
        actual, stderr = settled["s0"]["coefficients"]["y"], settled["s0"]["stderr"]["y"]
        assert max(abs(actual[term] - with_s2[term]) / stderr[term] for term in terms) < 1
        assert not has_expected_fit(up, without_s2)

        run_cofit("evict", "s2", "--broker", up.url).check_returncode()
        assert settled["s2"]["status"] == "down"
        up.wait_for_log("s2 is not running, and its rows still count")
        wait_until(lambda: has_expected_fit(up, without_s2))
        up.find_children()["broker"].kill()
        up.wait_for_log("starting it again")
        wait_until(lambda: has_expected_fit(up, without_s2))
        run_cofit("evict", "s2", "--undo", "--broker", up.url).check_returncode()
        wait_until(lambda: has_expected_fit(up, {name: settled[name] for name in survivors}))


def test_fixed_order_bounds_journal_size(tmp_path):
    path, frames = write_network(tmp_path, 1, 1000)
    frames["s0"].iloc[list(range(1000)) * 500].round(2).to_csv(tmp_path / "s0.csv", index=False)
    assert run_cofit_json("up", path, "--port", 0, "--state", tmp_path)["agents"]["s0"]["rows_used"] == 499_998
    assert (tmp_path / "agents" / "s0" / "journal.sqlite").stat().st_size < 4e6  # the readings take 16 MB


def test_full_disk_stops_run_without_data_loss(tmp_path):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    skip_unless(os.system(shlex.join([*unshare_command, "true"])) == 0, "needs a mount namespace")
    path, frames = write_network(tmp_path, 1, 30_000, {"order": "log:0.3"})
    (disk := tmp_path / "disk").mkdir()
    up = shlex.join([*COFIT, "up", str(path), "--port=0", "--json", "--state=disk"])
    script = (
        f"mount -t tmpfs -o size=500k none disk; {up} 2>full; echo $? >status; mount -o remount,size=50m disk; {up}"
    )
    with BackgroundCommand(program=[*unshare_command, "sh", "-c", script], cwd=tmp_path) as shell:
        result = shell.wait_for_result()
    assert (tmp_path / "status").read_text() == "1\n"
    last_line = (tmp_path / "full").read_text().splitlines()[-1]
    assert last_line.startswith(f"cofit: {disk}") and "free space" in last_line
    assert_same_fit(result["agents"], fit_pooled(frames, ["y"], list_lags(y=(1, 2), u=(1, 2), v=(1, 2)), "hold"))
