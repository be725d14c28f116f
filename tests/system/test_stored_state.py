"""Tests resuming from the stored state of every format. support/make_state_fixture.py describes the archives."""

import shutil

import pandas as pd
import pytest

from cofit import fit
from cofit.agent.runtime.journal import FORMAT

from support.environment import ROOT
from support.networks import TERMS, has_expected_fit
from support.processes import BackgroundCommand, run_cofit_json, wait_until
from support.textbook import assert_same_fit, fit_pooled, list_lags


@pytest.fixture(params=range(1, FORMAT + 1))
def archive_directory(request, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / f"state-{request.param}.tar.xz", tmp_path, filter="data")
    return tmp_path


def build_up_arguments(directory):
    return "up", directory / "network.toml", "--state", directory / "state", "--port", 0, "--processes", 1


def complete_source_files(directory, *names):
    """Replace the files of agents `names` with the complete ones, and return their readings by name."""
    return {name: pd.read_csv(shutil.copy(directory / "whole" / f"{name}.csv", directory)) for name in names}


def remove_agents(directory, first_name):
    """Remove agent `first_name` and all later agents from network.toml, so that their rows exist only in ledgers."""
    path = directory / "network.toml"
    path.write_text(path.read_text().partition(f"[agents.{first_name}]")[0])


def test_replay_resumes_with_ledger_and_eviction(archive_directory):
    directory = archive_directory / "replay"
    frames = complete_source_files(directory, "s0", "s1") | {"s2": pd.read_csv(directory / "s2.csv")}
    remove_agents(directory, "s2")
    expected = fit_pooled(frames, ["y"], TERMS, forgetting=0.999)
    assert_same_fit(
        run_cofit_json(*build_up_arguments(directory))["agents"], {name: expected[name] for name in ("s0", "s1")}
    )


def test_live_model_grows_from_journal_readings(archive_directory):
    directory, frames = archive_directory / "live", {}
    for name in ("s0", "s1"):
        frames[name], file = pd.read_csv(directory / "whole" / f"{name}.csv"), directory / f"{name}.csv"
        frames[name][len(pd.read_csv(file)) :].to_csv(
            file, index=False
        )  # simulates a rotation that deleted the old file
    expected = fit_pooled(frames, ["y"], list_lags(y=range(1, 9), u=range(1, 9), v=range(1, 9)), "hold")
    with BackgroundCommand(*build_up_arguments(directory)) as command:
        wait_until(lambda: has_expected_fit(command, expected))


def test_filtered_model_resumes_with_stored_rows(archive_directory):
    directory = archive_directory / "filtered"
    complete_source_files(directory, "s0")
    expected = fit(directory / "network.toml").agents["s0"]
    remove_agents(directory, "s1")
    actual = run_cofit_json(*build_up_arguments(directory))["agents"]["s0"]
    assert actual["rows_used"] == expected["rows_used"]
    # The stored rows of s1 were linearised at an earlier estimate, so the result only approximates the fit.
    for term, value in expected["coefficients"]["y"].items():
        assert actual["coefficients"]["y"][term] == pytest.approx(value, abs=0.2 * expected["stderr"]["y"][term])


SOURCE_MODULE = """
def read(slope, position=0):
    print(f"starts at {position}", file=open("starts", "a"), flush=True)
    for x in range(position, 50):
        yield {"x": x, "y": slope * x}
"""


@pytest.mark.system
def test_default_state_directory_is_distinct_per_network_and_survives_move(tmp_path):
    def fit_slope(directory, name):
        return run_cofit_json("up", f"{name}.toml", "--port", 0, cwd=directory)["agents"]["a"]["coefficients"]["y"]["x"]

    (directory := tmp_path / "plants").mkdir()
    (directory / "plant.py").write_text(SOURCE_MODULE)
    for name, slope in {"north": 2, "south": -3}.items():
        (directory / f"{name}.toml").write_text(
            '[model]\nkind = "linear"\noutputs = ["y"]\ninputs = ["x"]\n'
            f'[agents.a]\nsource = {{ url = "python:plant.py:read", options = {{ slope = {slope} }} }}\n'
        )
        assert fit_slope(directory, name) == pytest.approx(slope)
    directory = directory.rename(tmp_path / "moved")
    assert fit_slope(directory, "north") == pytest.approx(2)
    assert (directory / "starts").read_text().count("starts at 0") == 2
