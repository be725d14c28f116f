"""The saved model's file, and `cofit predict` on files as people have them."""

import csv
import errno
import io
import json
import os
import random

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import cofit
from cofit.cli import main
from cofit.common.errors import RunError

from support.environment import ROOT, get_shared_path

FIXTURES = ROOT / "tests/fixtures/models-1"
LAST_FORECASTS = json.loads((FIXTURES / "last-forecasts.json").read_text())
ARMAX_PATH, READINGS_PATH = FIXTURES / "armax.json", FIXTURES / "readings.csv"
FIT_ARGUMENTS = ["fit", "north.csv", "south.csv", "--time=time", "--output=temp", "--input=heater", "--order=1"]


def invoke_cli(*arguments, exit_code=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == exit_code, result.stderr
    return result


def run_predict(*arguments, **options):
    return pd.read_csv(io.StringIO(invoke_cli("predict", *arguments, **options).stdout))


def generate_room(seed, level, row_count=200, interval="10min"):
    rng = np.random.default_rng(seed)
    heater = rng.random(row_count)
    temp = level + 2 * np.roll(heater, 1) + 0.01 * rng.normal(size=row_count)
    times = pd.date_range("2024-03-13", periods=row_count, freq=interval)
    return pd.DataFrame({"time": times, "temp": temp.round(3), "heater": heater.round(3)})


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_room(1, 18).to_csv("north.csv", index=False)
    generate_room(2, 25).to_csv("south.csv", index=False)
    return tmp_path


@pytest.mark.parametrize("kind", LAST_FORECASTS)
def test_version_1_model_loads_and_reproduces_its_forecasts(kind, tmp_path):
    model = cofit.load(FIXTURES / f"{kind}.json")
    assert (model.kind, model.sites, model.interval) == (kind, ["north", "south"], 600)
    model.save(tmp_path / "again.json")
    for loaded in (model, cofit.load(tmp_path / "again.json")):
        *labels, forecast, low, high = list(loaded.predict(READINGS_PATH).rows())[-1]
        assert labels == LAST_FORECASTS[kind][:-3]
        assert [forecast, low, high] == pytest.approx(LAST_FORECASTS[kind][-3:], rel=1e-9)


def test_saved_model_matches_json_output(data_directory):
    agents = json.loads(invoke_cli(*FIT_ARGUMENTS, "--save=m.json", "--json").stdout)["agents"]
    model = cofit.load("m.json")
    assert (model.coefficients, model.stderr) == (agents["north"]["coefficients"], agents["north"]["stderr"])
    assert model.polynomials == agents["north"]["polynomials"]
    assert model.intercepts == {name: agent["intercept"] for name, agent in agents.items()}
    assert sorted(os.listdir()) == ["m.json", "north.csv", "south.csv"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reformatted_file_passes_the_checksum(tmp_path, encoding):
    text = json.dumps(json.loads(ARMAX_PATH.read_text()), indent=4, sort_keys=True).replace("600.0", "600")
    (tmp_path / "m.json").write_text(text, encoding=encoding, newline="\r\n")
    assert cofit.load(tmp_path / "m.json").coefficients == cofit.load(ARMAX_PATH).coefficients


def edit_model_json(change):
    document = json.loads(ARMAX_PATH.read_text())
    del document["checksum"]
    change(document)
    return json.dumps(document)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARMAX_PATH.read_text().replace('"version": 1', '"version": 2'), "format 2 by a later cofit"),
        (ARMAX_PATH.read_text()[:700], "damaged: it is not valid JSON"),
        ("", "damaged: it is not valid JSON"),
        (ARMAX_PATH.read_text().replace('"rows": 5', '"rows": 6'), "has changed since it was saved"),
        (READINGS_PATH.read_text(), "not a saved model"),
        ('{"schema": 1, "agents": {}}', "not a saved model"),
        ("[" * 100_000, "not a saved model"),
        (edit_model_json(lambda document: document.pop("version")), "no format version"),
        (edit_model_json(lambda document: document.pop("sites")), "sites: Field required"),
        (edit_model_json(lambda document: document["coefficients"]["temp"].pop("c1")), "'c1' is missing"),
        (edit_model_json(lambda document: document["coefficients"]["temp"].update(c1=float("nan"))), "finite number"),
        (
            edit_model_json(lambda document: document["sites"]["north"].update(intercept={})),
            "exactly the model's outputs",
        ),
        (edit_model_json(lambda document: document["model"].update(order="na=9999,nb=1")), "limit"),
    ],
    ids=lambda value: value if 0 < len(value) < 40 else "text",
)
def test_newer_or_damaged_file_is_rejected_with_one_line(tmp_path, text, message):
    (tmp_path / "m.json").write_text(text)
    result = invoke_cli("predict", tmp_path / "m.json", READINGS_PATH, exit_code=2)
    assert (
        message in result.stderr and "m.json" in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
    )


def test_bit_flips_are_detected_or_have_no_effect(tmp_path):
    rng, data, path = random.Random(0), ARMAX_PATH.read_bytes(), tmp_path / "m.json"
    original, rejected_count = cofit.load(ARMAX_PATH), 0
    for _ in range(400):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            model = cofit.load(path)
        except cofit.InputError:
            rejected_count += 1
        else:
            assert (model.coefficients, model.intercepts) == (original.coefficients, original.intercepts)
    assert rejected_count > 380


def test_edited_file_without_checksum_loads(tmp_path):
    (tmp_path / "m.json").write_text(edit_model_json(lambda document: document["coefficients"]["temp"].update(c1=0.25)))
    assert cofit.load(tmp_path / "m.json").polynomials["C"] == [1, 0.25]


def test_failed_write_preserves_the_previous_model(data_directory, monkeypatch):
    invoke_cli(*FIT_ARGUMENTS, "--save=m.json")
    before = (data_directory / "m.json").read_bytes()

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    result = invoke_cli(*FIT_ARGUMENTS, "--order=2", "--save=m.json", exit_code=1)
    assert "No space left" in result.stderr and "temp[t-2]" in result.stdout
    with pytest.raises(RunError):
        cofit.load(ARMAX_PATH).save("m.json")
    assert (data_directory / "m.json").read_bytes() == before
    assert sorted(os.listdir()) == ["m.json", "north.csv", "south.csv"]


@pytest.mark.parametrize("flag", ["--save", "--report"])
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nowhere/out", "does not exist"),
        (".", "directory"),
        ("pipe", "not a regular file"),
        ("north.csv/out", "Not a directory"),
        ("x" * 300, "too long"),
        ("north.csv", "is a source of this run"),
        ("link", "is a source of this run"),
        ("east.csv", "did not write it"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_target_is_rejected_before_sources_are_read(data_directory, flag, target, message):
    os.mkfifo("pipe")
    os.symlink("north.csv", "link")
    (data_directory / "east.csv").write_text("precious")
    assert message in invoke_cli("fit", "north.csv", "absent.csv", "--output=temp", flag, target, exit_code=2).stderr
    assert (data_directory / "east.csv").read_text() == "precious"


def test_model_and_report_cannot_share_a_path(data_directory):
    assert "gets the saved model" in invoke_cli(*FIT_ARGUMENTS, "--save=out", "--report=out", exit_code=2).stderr


def test_overwriting_follows_symlinks_and_preserves_permissions(data_directory):
    invoke_cli(*FIT_ARGUMENTS, "--save=m.json")
    os.chmod("m.json", 0o600)
    os.symlink("m.json", "latest.json")
    invoke_cli(*FIT_ARGUMENTS, "--order=2", "--save=latest.json")
    assert len(cofit.load("m.json").coefficients["temp"]) == 4
    assert os.path.islink("latest.json") and os.stat("m.json").st_mode & 0o777 == 0o600


def test_predict_uses_the_saved_source_settings(data_directory):
    renamed = generate_room(2, 25).rename(columns={"temp": "T2"})
    renamed.loc[100, "T2"] = 3
    renamed.to_csv("logger 2.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    (data_directory / "network.toml").write_text(
        '[model]\noutputs = "temp"\ninputs = "heater"\norder = 1\n[source]\ntime = "time"\n[output]\nsave = "m.json"\n'
        '[agents.north]\nsource = "north.csv"\n'
        '[agents.south]\nsource = { url = "logger 2.csv", columns = { temp = "T2" }, missing = 3 }\n'
    )
    invoke_cli("fit", "network.toml")
    os.replace("logger 2.csv", "april.csv")
    forecasts = run_predict("m.json", "april.csv", "--as", "south")
    assert np.isnan(forecasts.actual[100]) and (forecasts.actual - forecasts.forecast).abs().max() < 0.05
    assert forecasts.time.iloc[-1] == "2024-03-14T09:20:00Z" and np.isnan(forecasts.actual.iloc[-1])
    os.replace("april.csv", "logger 2.csv")
    assert run_predict("m.json", "logger 2.csv").forecast.equals(forecasts.forecast)
    assert (
        run_predict("m.json", "network.toml").query("agent == 'south'").forecast.tolist()[1:]
        == forecasts.forecast.tolist()[1:]
    )
    assert "did you mean 'south'" in invoke_cli("predict", "m.json", "north.csv", "--as=suoth", exit_code=2).stderr


def test_all_file_formats_give_the_same_forecasts(data_directory):
    invoke_cli(*FIT_ARGUMENTS, "--save=m.json")
    frame, expected = generate_room(1, 18), run_predict("m.json", "north.csv")
    frame.to_parquet("north.parquet")
    frame[::-1].to_csv("north.tsv.gz", sep="\t", index=False)
    frame.to_json("north.jsonl", orient="records", lines=True, date_format="iso")
    for file in ("north.parquet", "north.tsv.gz", "north.jsonl", "-"):
        forecasts = run_predict("m.json", file, "--as=north", input=(data_directory / "north.csv").read_bytes())
        pd.testing.assert_frame_equal(forecasts.drop(columns="agent"), expected.drop(columns="agent"))
    document = json.loads(invoke_cli("predict", "m.json", "north.csv", "--json").stdout)
    pd.testing.assert_frame_equal(pd.DataFrame(document["forecasts"]), expected)
    assert document["scores"]["north"]["temp"]["rmse"] == pytest.approx(
        (expected.actual - expected.forecast).pow(2).mean() ** 0.5
    )
    np.testing.assert_allclose(cofit.load("m.json").predict({"north": frame})["forecast"], expected.forecast)


def test_site_column_splits_only_files_that_have_it(data_directory):
    pd.concat([generate_room(1, 18).assign(room="north"), generate_room(2, 25).assign(room="south")]).to_csv(
        "all.csv", index=False
    )
    invoke_cli("fit", "all.csv", *FIT_ARGUMENTS[3:], "--site=room", "--save=m.json")
    pd.testing.assert_frame_equal(run_predict("m.json", "all.csv"), run_predict("m.json", "north.csv", "south.csv"))
    assert set(run_predict("m.json", "all.csv", "--where=room=south", "--as=south").step) == set(range(201))


def test_finer_readings_are_resampled_and_coarser_ones_rejected(data_directory):
    invoke_cli(*FIT_ARGUMENTS, "--save=m.json")
    expected = run_predict("m.json", "north.csv")
    generate_room(1, 18).set_index("time").resample("5min").ffill().to_csv("north.csv")
    pd.testing.assert_frame_equal(run_predict("m.json", "north.csv"), expected)
    generate_room(1, 18, interval="1h").to_csv("north.csv")
    assert (
        "every 1h, and the model was fitted to steps of 10min"
        in invoke_cli("predict", "m.json", "north.csv", exit_code=2).stderr
    )


def test_output_column_is_required_by_predict_but_not_by_simulate(data_directory):
    invoke_cli(*FIT_ARGUMENTS, "--valid=temp=0,50", "--save=m.json")
    generate_room(1, 18).drop(columns="temp").to_csv("north.csv")
    assert (run_predict("m.json", "north.csv", "--simulate").forecast - generate_room(1, 18).temp).abs().max() < 0.05
    assert "no column 'temp'" in invoke_cli("predict", "m.json", "north.csv", exit_code=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--horizon=0"], "horizon"),
        (["--horizon=25min"], "whole number of steps of 10min"),
        (["--horizon=500"], "no step can be forecast"),
        (["--horizon=2", "--simulate"], "not both"),
        (["--level=95"], "level"),
        (["--follow"], "live source"),
    ],
)
def test_invalid_flag_reports_an_error(flags, message):
    assert message in invoke_cli("predict", ARMAX_PATH, READINGS_PATH, *flags, exit_code=2).stderr


def test_names_are_escaped_against_csv_formula_injection(data_directory):
    generate_room(1, -18).rename(columns={"temp": '=1+1,"x"'}).to_csv("@site.csv")
    invoke_cli("fit", "@site.csv", '--output==1+1,"x"', "--save=m.json", "--order=1")
    agent, _, _, output, actual, *_ = list(
        csv.reader(io.StringIO(invoke_cli("predict", "m.json", "@site.csv").stdout))
    )[1]
    assert (agent, output) == ("'@site", '\'=1+1,"x"') and float(actual) < 0


def test_logger_exports_produce_model_report_and_forecasts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("exports")
    lines = get_shared_path("data/loggers/U23-001_HOBOware.csv").read_bytes().splitlines(keepends=True)
    half = len(lines) // 2
    (tmp_path / "exports/early.csv").write_bytes(b"".join(lines[:half]))
    (tmp_path / "exports/late.csv").write_bytes(b"".join(lines[:2] + lines[half:]))
    invoke_cli("init", "exports")
    invoke_cli("check")
    invoke_cli("fit", "network.toml", "--save=model.json", "--report=report.html")
    assert "Each site, and the shared model" in (tmp_path / "report.html").read_text()
    forecasts = run_predict("model.json", "exports/late.csv")
    assert (forecasts.actual - forecasts.forecast).std() < forecasts.actual.diff().std()
    assert (
        np.isnan(forecasts.actual.iloc[-1])
        and forecasts.low.iloc[-1] < forecasts.actual.iloc[-2] < forecasts.high.iloc[-1]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", LAST_FORECASTS)
def test_short_input_with_missing_values_gives_valid_intervals_or_input_error(kind):
    rng, model, success_count = np.random.default_rng(0), cofit.load(FIXTURES / f"{kind}.json"), 0
    for trial in range(24):
        row_count = rng.integers(1, 12)
        table = {
            name: np.where(rng.random(row_count) < rng.choice([0, 0, 0.3, 1]), np.nan, rng.random(row_count))
            for name in model.outputs + model.inputs
        }
        table["time"] = 1.7e9 + 600 * rng.choice([1, 1, 1, 1, 3, 5000], row_count).cumsum()
        try:
            forecasts = (model.predict if trial % 2 else model.simulate)(table, step=600, as_site="north")
        except cofit.InputError as error:
            assert "no step can be forecast" in str(error) or "ahead directly" in str(error)
        else:
            assert ((forecasts["low"] < forecasts["high"]) == np.isfinite(forecasts["forecast"])).all()
            success_count += 1
    assert success_count


def test_forecasts_are_utf_8_in_any_locale(data_directory):
    generate_room(1, 18).assign(room="Küche").to_csv("all.csv")
    invoke_cli("fit", "all.csv", *FIT_ARGUMENTS[3:], "--site=room", "--save=m.json")
    result = CliRunner(charset="ascii").invoke(
        main, ["predict", "m.json", "all.csv", "--site=room", "--log-level=error"]
    )
    assert result.stdout_bytes.splitlines()[1].startswith("Küche,".encode())
