"""`cofit drill`: argument validation, and complete drills on real processes."""

import json
import re
import signal

import psutil
import pytest
from click.testing import CliRunner

from cofit.cli.drill import command
from cofit.common.errors import InputError
from cofit.drill import run
from cofit.drill.script import SCENARIOS
from cofit.drill.verdict import compute_pooled_result

from support.environment import ROOT
from support.networks import write_network
from support.processes import BackgroundCommand, run_cofit, run_cofit_json


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return write_network(tmp_path_factory.mktemp("network"), 3, 400)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["frieze"], "no scenario 'frieze'.*'freeze'"),
        (["freeze", "--faults", "3"], "either that or scenarios"),
        (["--agents", "1", "partition"], "needs two agents"),
        (["--agents", "2", "gone", "gone"], "needs two agents"),
        (["--deadline", "soon"], "deadline"),
        (["absent.toml"], "absent.toml"),
        (["a.toml", "b.toml"], "one such file"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    error = CliRunner().invoke(command, arguments).exception
    assert isinstance(error, InputError) and re.search(message, str(error))


@pytest.mark.parametrize(
    ("site_count", "settings", "message"),
    [
        (2, {"source": {"follow": True}}, "no known end"),
        (2, {"model": {"order": 9}}, "usable row"),
        (65, {}, "64 at most"),
    ],
)
def test_unsupported_network_raises_input_error(tmp_path, site_count, settings, message):
    error = CliRunner().invoke(command, [str(write_network(tmp_path, site_count, 5, **settings)[0])]).exception
    assert isinstance(error, InputError) and message in str(error)


def test_every_scenario_and_flag_is_documented():
    scenarios = json.loads(CliRunner().invoke(command, ["--list", "--json"]).stdout)
    flags = [flag for option in command.params for flag in option.opts if flag.startswith("--")]
    page = (ROOT / "docs" / "drills.md").read_text()
    assert [name for name in [*scenarios, *flags] if f"`{name}" not in page] == []


def get_event_texts(document, kind):
    return [entry["text"] for entry in document["timeline"] if entry["kind"] == kind]


@pytest.mark.system
def test_network_recovers_from_every_scenario(tmp_path):
    path, _ = write_network(tmp_path, 3, 5000, {"order": "log:0.8"})
    path.write_text(path.read_text() + 'output = { trace = "own.csv" }\n[output]\nestimates = "all.csv"\n')
    initial_files = set(tmp_path.iterdir())
    document = run_cofit_json("drill", path, *SCENARIOS, cwd=tmp_path)
    assert document["passed"] and set(tmp_path.iterdir()) == initial_files
    assert len(get_event_texts(document, "fault")) == len(get_event_texts(document, "repair")) == len(SCENARIOS)
    assert [verdict["rows_used"] for verdict in document["agents"].values()] == [4999, 4999]
    assert max(verdict["distance"] for verdict in document["agents"].values()) < 1e-9
    for expected_text in ("is down", "restarted", "returned", "already has this name", "evicted", "readmitted"):
        assert any(expected_text in text for text in get_event_texts(document, "seen"))


@pytest.mark.system
def test_drill_fails_if_one_reading_differs(tmp_path, monkeypatch):
    path, frames = write_network(tmp_path, 2, 2000)

    def compute_result_then_modify_source(*arguments):
        result = compute_pooled_result(*arguments)
        frames["s1"].loc[1000, "y"] += 0.01
        frames["s1"].to_csv(tmp_path / "s1.csv", index=False)
        return result

    monkeypatch.setattr(run, "compute_pooled_result", compute_result_then_modify_source)
    invocation = CliRunner().invoke(command, [str(path), "--seed", "1", "--faults", "1", "--replay", "1"])
    assert invocation.exit_code == 1 and invocation.stdout.count("WRONG") == 2
    assert "Failed: not every agent holds the pooled answer" in invocation.stdout


@pytest.mark.system
def test_drill_fails_if_process_exits_unexpectedly(network):
    with BackgroundCommand("drill", network[0], "freeze-broker", "--json") as drill:
        drill.wait_for_log("freeze the broker")
        drill.find_children()["s0"].terminate()
        assert drill.process.wait(200) == 1
        document = json.loads(drill.output)
    assert not document["passed"] and get_event_texts(document, "error")[0].startswith("s0 exited unexpectedly")


@pytest.mark.system
def test_drill_fails_on_recovery_timeout(network):
    completed = run_cofit("drill", network[0], "freeze", "--timeout", 0.01)
    assert completed.returncode == 1 and "raise --timeout" in completed.stderr and "Traceback" not in completed.stderr


@pytest.mark.system
def test_sigint_terminates_suspended_processes(network):
    with BackgroundCommand("drill", network[0], "freeze", "--deadline", 60, "--json") as drill:
        drill.wait_for_log("fault +freeze")
        children = list(drill.find_children().values())
        drill.process.send_signal(signal.SIGINT)
        assert drill.process.wait(60) == 1 and "stopped before its verdict" in drill.log
        assert len(children) == 4 and not psutil.wait_procs(children, 30)[1]
