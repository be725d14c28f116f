"""`cofit init` and `cofit check`, invoked through the command line."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import cofit
from cofit.cli import main

from support.environment import get_shared_path
from support.infrastructure.mosquitto import find_free_port


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_command


def read_written_config():
    return tomllib.loads(Path("network.toml").read_text(encoding="utf-8"))


def generate_room_frame(seed, row_count=200):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "#": range(1, row_count + 1),
            "time": pd.date_range("2024-01-20", periods=row_count, freq="10min"),
            "temp": rng.normal(20, 1, row_count).round(2),
            "power": rng.normal(500, 9, row_count).round(),
        }
    )


def test_init_on_directory_writes_usable_config(run_command):
    Path("exports").mkdir()
    Path("exports/README.txt").write_text("Exported on Monday")
    frames = {"hall": generate_room_frame(1), 'Küche "1.OG"': generate_room_frame(2)}
    frames["hall"].loc[[5, 6], "temp"] = -9999
    frames["hall"].rename(columns={"temp": "Temp, °C (S/N: 1001, SEN: 7)"}).to_csv("exports/hall.csv", index=False)
    other = frames['Küche "1.OG"'].rename(columns={"temp": "Temp, °C (S/N: 1002, SEN: 8)", "time": "Zeit"})
    other[::-1].to_csv('exports/Küche "1.OG".csv', sep=";", decimal=",", encoding="cp1252", index=False)
    assert "2 agents, predicting Temp from power" in run_command("init", "exports").stdout
    assert read_written_config()["source"] == {"time": ["Zeit"], "missing": [-9999]}
    output = run_command("check").stdout
    assert "hall: 200 steps of 10min, 2024-01-20 00:00:00 to 2024-01-21 09:10:00 UTC, 0 of them gaps" in output
    assert "dropped: missing marker 2" in output and "Temp is read from 'Temp, °C (S/N: 1001, SEN: 7)'" in output
    file_coefficients = cofit.fit("network.toml", order=1).agents["hall"]["coefficients"]["Temp"]
    expected = cofit.fit(frames, outputs="temp", inputs="power", time="time", missing=-9999, order=1).agents["hall"]
    assert list(file_coefficients.values()) == pytest.approx(list(expected["coefficients"]["temp"].values()), rel=1e-9)


def test_flags_override_inference_and_commented_keys_are_valid(run_command):
    generate_room_frame(1).to_csv("a.csv", index=False)
    run_command("init", "a.csv", "--output", "power", "--valid", "power=0,900", "--topology", "ring")
    assert read_written_config()["model"] == {"outputs": ["power"], "inputs": ["temp"]}
    assert (read_written_config()["source"]["valid"], read_written_config()["network"]) == (
        {"power": [0, 900]},
        {"topology": "ring"},
    )
    lines = Path("network.toml").read_text().splitlines()
    Path("network.toml").write_text(
        "\n".join(line[2:] if line[:2] == "# " and " = " in line else line for line in lines)
    )
    assert "timezone" in read_written_config()["source"]
    run_command("check")


@pytest.mark.parametrize(("column", "interleaved"), [("Raum", True), ("Station ID", False)])
def test_site_column_is_detected(run_command, column, interleaved):
    frame = pd.concat([generate_room_frame(n, 5000).assign(**{column: f"r{n}"}) for n in range(3)])
    (frame.sort_values("time", kind="stable") if interleaved else frame).to_csv("all.csv", index=False)
    run_command("init", "all.csv")
    assert read_written_config()["agents"]["r2"]["source"] == {"url": "all.csv", "where": {column: "r2"}}
    assert read_written_config()["model"] == {"outputs": ["temp"], "inputs": ["power"]}


@pytest.mark.parametrize("direction", [1, -1])
def test_output_is_selected_by_granger_causality(run_command, direction):
    frames = [generate_room_frame(n).assign(room=f"r{n}") for n in range(3)]
    for n, frame in enumerate(frames):
        noise = np.random.default_rng([n, 1]).normal(size=(5, len(frame)))
        frame[["a", "b", "c", "d"]] = noise[:4].T
        frame["Battery"] = frame["temp"].shift() + 0.01 * noise[4]
        frame.loc[[50, 51], "c"] = np.finfo(float).max
        frame["flow"] = frame["d"].shift() + 0.5 * noise[4]
    pd.concat(frames).sort_values("time", kind="stable")[::direction].to_csv("all.csv", index=False)
    for flags in ([], ["--output", "flow"]):
        run_command("init", "all.csv", "--force", *flags)
        assert read_written_config()["model"] == {"outputs": ["flow"], "inputs": ["d", "temp", "power", "a"]}
    run_command("init", "all.csv", "--force", "--input", "d")
    assert read_written_config()["model"] == {"outputs": ["flow"], "inputs": ["d"]}


@pytest.mark.parametrize(
    ("name", "output", "first_input"),
    [
        ("sysid/dryer.dat", "column2", "column1"),
        ("sysid/gas-furnace.csv", "CO2", "InputGasRate"),
        ("loggers/Station_Daily.dat", "WaterLvl_Min", "Rain_Tot"),
    ],
)
def test_output_of_real_system_is_inferred(run_command, name, output, first_input):
    run_command("init", get_shared_path(f"data/{name}"))
    assert (read_written_config()["model"]["outputs"], read_written_config()["model"]["inputs"][0]) == (
        [output],
        first_input,
    )


def test_init_reports_file_without_measurements(run_command):
    for name in ("a.csv.xz", "b.csv.bz2"):
        generate_room_frame(1, 2).to_csv(name, index=False)
    Path("c.csv").write_text("time,serial\n")
    assert "c.csv has none of the measurements" in run_command("init", ".", exit_code=2).stderr
    assert "c.csv: it has no column of changing numbers" in run_command("init", "c.csv", exit_code=2).stderr
    run_command("init", "c.csv", "--output", "serial", "--to", "-")
    run_command("init", "a.csv.xz", "b.csv.bz2")
    assert list(read_written_config()["agents"]) == ["a", "b"]


def test_init_preserves_existing_file_and_reports_errors(run_command):
    generate_room_frame(1).to_csv("a.csv", index=False)
    Path("network.toml").write_text("mine")
    assert "add --force" in run_command("init", "a.csv", exit_code=2).stderr
    assert "did you mean 'temp'" in run_command("init", "a.csv", "--force", "--output", "tempp", exit_code=2).stderr
    assert "no such file" in run_command("init", "b.csv", "--force", exit_code=2).stderr
    assert tomllib.loads(run_command("init", "a.csv", "--to", "-").stdout)["agents"] == {"a": {"source": "a.csv"}}
    assert Path("network.toml").read_text() == "mine"
    Path("elsewhere").mkdir()
    assert "no tables" in run_command("init", "elsewhere", "--force", exit_code=2).stderr
    run_command("init", "a.csv", "--to", "elsewhere/network.toml")
    run_command("check", "elsewhere/network.toml")


@pytest.mark.parametrize(
    ("name", "source", "step_count"),
    [
        ("loggers/44013.txt", {"time": ["#YY", "MM", "DD", "hh", "mm"]}, 6559),
        ("loggers/Station_Daily.dat", {"time": ["TIMESTAMP"]}, 57),
        ("loggers/U23-001_HOBOware.csv", {"time": ["Date Time, GMT-08:00"]}, 1000),
        ("airquality_uci", {"time": ["Date", "Time"], "missing": [-200]}, 9357),
        ("beijing/PRSA_Data_Shunyi_20130301-20170228.csv", {"time": ["year", "month", "day", "hour"]}, 35064),
        ("wsn_suthaharan", {}, 4690),
        ("sysid/dryer.dat", {}, 1000),
        ("sysid/gas-furnace.csv", {}, 296),
    ],
)
def test_real_exports_need_no_flags(run_command, name, source, step_count):
    run_command("init", get_shared_path(f"data/{name}"))
    assert read_written_config()["source"] == source
    assert {agent["steps"] for agent in json.loads(run_command("check", "--json").stdout)["agents"].values()} == {
        step_count
    }


@pytest.mark.parametrize("name", ["log-12:00.csv", "~old log.csv"])
def test_file_name_may_resemble_url_or_home_directory(run_command, name):
    generate_room_frame(1).assign(room="hall").to_csv(Path(name).absolute(), index=False)
    run_command("check", name, "--output", "temp")
    run_command("init", name)
    assert "hall: 200 steps" in run_command("check").stdout


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("[source]\nvalid = { PM2.5 = [0, 1] }", [], 'source.valid.PM2: a name with a dot needs quotes: "PM2.5"'),
        ('[agents.room1.2]\nsource = "a.csv"', [], 'a name with a dot needs quotes: "room1.2"'),
        ("[source]\nvalid = { y = [0] }", [], "source.valid.y: got [0]; expected [low, high]"),
        ('[agents.a]\nurl = "a.csv"', [], 'agents.a.url: unknown key; write source = "..."'),
        ('[agents]\na = "a.csv"', [], "agents.a: got 'a.csv'; expected a table\n"),
        ('[truth.yy]\n"y[t-1]" = 1', [], "`truth` names 'yy', which is not an output; did you mean 'y'?"),
        ("forgetting = 1", ["--forgetting", 0], "cofit: model.forgetting: got 0"),
    ],
)
def test_config_error_has_location_and_hint(run_command, text, flags, message):
    Path("network.toml").write_text(f'[model]\noutputs = "y"\n{text}\n')
    assert message in run_command("check", *flags, exit_code=2).stderr


def test_check_statistics_match_pandas(run_command):
    frame = generate_room_frame(1, 9000).drop([7, 8])
    frame.loc[1, "temp"] = np.nan
    frame.to_csv("a.csv", index=False)
    agent = json.loads(run_command("check", "a.csv", "--output", "temp", "--time", "time", "--json").stdout)["agents"][
        "a"
    ]
    temp = frame["temp"]
    assert (agent["steps"], agent["gaps"], agent["interval"]) == (9000, 2, 600)
    assert agent["columns"]["temp"] == {
        "source": "temp",
        "values": 8997,
        "missing": 1,
        "min": temp.min(),
        "mean": pytest.approx(temp.mean()),
        "max": temp.max(),
        "first": [temp[0], None, temp[2]],
    }


def test_check_reports_errors_of_all_sources(run_command):
    Path("good.csv").write_text("y\n1\n2\n")
    Path("text.csv").write_text("y\n1\n2\nwarm\n")
    Path("quiet.csv").write_text("y\n")
    Path("network.toml").write_text(
        '[model]\noutputs = "y"\n[agents]\ntext.source = "text.csv"\nabsent.source = "nothing"\n'
        'good.source = "good.csv"\nquiet.source = { url = "quiet.csv", follow = true }\n'
        f'pushed.source = "push://127.0.0.1:{find_free_port()}"\n'
    )
    result = run_command("check", "--wait", "50ms", exit_code=2)
    assert "good: 2 rows" in result.stdout and "pushed: the settings are valid" in result.stdout
    assert "text.csv, line 4, column 'y'" in result.stderr and "nothing: no such file" in result.stderr
    assert "no readings for quiet" in run_command("check", "--agent", "quiet", "--wait", "50ms", exit_code=1).stderr
    run_command("check", "--agent", "good", "--agent", "pushed")
    assert "did you mean 'good'" in run_command("check", "--agent", "god", exit_code=2).stderr
    assert "--wait" in run_command("check", "--wait", "soon", exit_code=2).stderr
