"""Command-line parsing, help, terminal output and input errors."""

import errno
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from cofit.cli import main
from cofit.common.config.load import SECTIONS

from support.processes import COFIT, run_cofit


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for name in ("a", "b"):
        u = generator.standard_normal(300)
        y = 2 * np.roll(u, 1) + 0.01 * generator.standard_normal(300)
        np.savetxt(f"{name}.csv", np.c_[y, u, np.ones(300)], "%.6f", ",", header="y,u,1", comments="")
    write_config('outputs = ["y"]\ninputs = ["u"]')
    return tmp_path


def write_config(model, extra_tables="", second_source="b.csv"):
    with open("network.toml", "w") as file:
        file.write(
            f'[model]\n{model}\n{extra_tables}\n[agents.a]\nsource = "a.csv"\n[agents.b]\nsource = "{second_source}"\n'
        )


def run_fit(*arguments):
    completed = CliRunner().invoke(main, ["fit", *arguments, "--log-level", "error"], catch_exceptions=False)
    assert completed.exit_code == 0, completed.stderr
    return json.loads(completed.stdout) if "--json" in arguments else completed.stdout


def test_table_preserves_brackets_in_term_names(project_directory):
    table = run_fit("a.csv", "b.csv", "--output", "y", "--input", "u", "--order", "1")
    assert float(next(line for line in table.splitlines() if line.startswith("u[t-1]")).split()[1]) == pytest.approx(
        2, abs=0.01
    )
    assert "Every agent holds these." in table


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--order", "na=2,nb=3"], "order", "na=2,nb=3"),
        (["--order", "6"], "order", 6),
        (["--delay", "2"], "delay", 2),
        (["--input", "u", "--input", "1", "--delay", "0,3"], "delay", [0, 3]),
        (["--input", "u", "--input", "1", "--delay", "0", "--delay", "3"], "delay", [0, 3]),
        (["--input", "1"], "inputs", ["1"]),
        (["--forgetting", ".99"], "forgetting", 0.99),
        (["--beta", "1e3", "--initial", "-0.5"], "initial", -0.5),
        (["--guard", "false"], "guard", False),
        (["--no-guard"], "guard", False),
        (["--guard"], "guard", True),
    ],
)
def test_flag_overrides_config_key(project_directory, flags, key, value):
    assert run_fit("network.toml", "--json", *flags)["model"][key] == value


def test_flags_parse_tables_and_matrices(project_directory):
    result = run_fit(
        "network.toml", "--json", "--topology", "[[[0.75,0.25],[0.25,0.75]]]", "--valid", "u=-1,1", "--missing", "-200"
    )
    assert result["topology"] == {"kind": "matrices", "delta": 0.25, "L": 1}
    assert (
        sum(result["agents"]["a"]["dropped"].values())
        == (abs(np.loadtxt("a.csv", delimiter=",", skiprows=1)[:, 1]) > 1).sum()
    )


def test_config_keys_are_unique_and_have_descriptions():
    fields = [(key, field) for table in SECTIONS.values() for key, field in table.model_fields.items()]
    assert len(dict(fields)) == len(fields)
    assert [key for key, field in fields if not field.description] == []


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_command_has_help(name):
    completed = CliRunner().invoke(main, [name, "--help"], catch_exceptions=False)
    assert completed.exit_code == 0
    assert completed.stdout.startswith("Usage:")


def test_help_loads_no_numerical_library():
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", *COFIT[1:], "--help"], capture_output=True, text=True
    )
    assert "click" in completed.stderr
    assert not [name for name in ("numpy", "pydantic", "zmq", "rich") if name in completed.stderr]


def read_until_hangup(master_fd):
    """Return everything written to a pseudo-terminal until its last writer closes it."""
    chunks = []
    try:
        while chunk := os.read(master_fd, 1 << 16):
            chunks.append(chunk)
    except OSError as error:
        if error.errno != errno.EIO:  # Linux reports the hangup as EIO instead of end of file
            raise
    return b"".join(chunks)


def test_progress_bar_goes_to_terminal_and_json_to_stdout(project_directory):
    master_fd, slave_fd = pty.openpty()
    arguments, environment = [*COFIT, "fit", "network.toml", "--json"], os.environ | {"TERM": "xterm"}
    with (
        open("result.json", "w") as stdout,
        subprocess.Popen(arguments, stdout=stdout, stderr=slave_fd, env=environment) as process,
    ):
        os.close(slave_fd)
        try:
            terminal_output = read_until_hangup(master_fd)
        finally:
            os.close(master_fd)
    assert process.returncode == 0
    assert b"of 300 steps" in terminal_output
    assert json.loads((project_directory / "result.json").read_text())["schema"] == 1


def test_json_log_format_applies_to_child_processes(project_directory):
    completed = run_cofit("up", "network.toml", "--port", 0, "--log-format", "json")
    entries = [json.loads(line) for line in completed.stderr.splitlines()]
    assert {entry["agent"] for entry in entries if entry.get("event") == "joined"} == {"a", "b"}


def append_non_numeric_value():
    with open("b.csv", "a") as file:
        file.write("1.0,broken,1\n2,2,1\n")


MODEL = 'outputs = ["y"]\ninputs = ["u"]'
INPUT_ERRORS = {
    "missing file": (lambda: write_config(MODEL, second_source="c.csv"), ["c.csv", "no such file"]),
    "missing column": (lambda: write_config('outputs = ["y"]\ninputs = ["uu"]'), [".csv", "'uu'"]),
    "misspelt key": (
        lambda: write_config(MODEL + "\nforgeting = 0.9"),
        ["network.toml", "line 4", "did you mean 'forgetting'"],
    ),
    "text": (append_non_numeric_value, ["b.csv", "line 302", "'u'", "broken"]),
    "empty file": (lambda: os.truncate("b.csv", 0), ["b.csv", "empty"]),
    "weights": (
        lambda: write_config(MODEL, "[network]\ntopology = [[[0.5, 0.5], [0.4, 0.6]]]"),
        ["matrix 1", "column 1", "sum to 1"],
    ),
}


@pytest.mark.parametrize("command", [["fit"], ["up", "--port", 0]], ids=["fit", "up"])
@pytest.mark.parametrize("error_case", INPUT_ERRORS)
def test_input_error_prints_one_line_and_exits_with_status_2(project_directory, command, error_case):
    create_error, expected_fragments = INPUT_ERRORS[error_case]
    create_error()
    completed = run_cofit(*command, "network.toml", "--log-level", "warning")
    assert (completed.returncode, completed.stdout, completed.stderr.count("\n")) == (2, "", 1), completed.stderr
    assert [text for text in expected_fragments if text not in completed.stderr] == [], completed.stderr


@pytest.mark.parametrize("command", [["fit"], ["up", "--port=0"]], ids=["fit", "up"])
def test_model_is_saved_after_broken_pipe(project_directory, command):
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([*COFIT, *command, "network.toml", "--save=model.json"], stdout=writer, stderr=writer)
    os.close(writer)
    assert (project_directory / "model.json").exists()


def test_model_is_saved_after_terminal_hangup(project_directory):
    master_fd, slave_fd = pty.openpty()
    arguments = ["demo", "--endless", "--agents=1", "--port=0", "--save=model.json"]
    with subprocess.Popen(
        [*COFIT, *arguments], stdout=slave_fd, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(slave_fd)
        try:
            terminal_output = b""
            while not re.search(rb"[3-9]\d steps", terminal_output):
                terminal_output += os.read(master_fd, 1 << 16)
        finally:
            os.close(master_fd)
            process.terminate()
    assert (project_directory / "model.json").exists()
