"""Followed files and standard input."""

import gzip
import json
import os
import shutil

import pytest

from cofit.common.errors import InputError

from support.processes import run_cofit
from support.source_harness import SourceHarness, read_source

HEADER = "t,y,u\n"


def format_csv_lines(start, stop):
    return "".join(f"{60 * index},{index},1\n" for index in range(start, stop))


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def test_partial_line_is_read_once_complete(tmp_path):
    path = tmp_path / "log.csv"
    harness = SourceHarness(path, follow=True)
    with harness.run_in_background():
        append_text(path, "Boiler log\ny;u\ndegC;W\n1,5;10\n2,5;2")
        harness.wait_for_steps(1)
        append_text(path, "0\nnoise;30\n3,5;40;x\n4,5;50\n")
        harness.wait_for_steps(4)
    assert harness.rows == [[1.5, 10], [2.5, 20], [None, 30], [4.5, 50]]
    assert harness.dropped == {"not a number": 1, "unreadable line": 1}


def rotate_by_rename(path, rotation_index):
    path.rename(f"{path}.{rotation_index}")


def rotate_by_truncation(path, rotation_index):
    shutil.copy(path, f"{path}.{rotation_index}")
    path.write_text("")


def rotate_by_gzip(path, rotation_index):
    with gzip.open(f"{path}.{rotation_index}.gz", "wb") as file:
        file.write(path.read_bytes())
    path.unlink()


@pytest.mark.parametrize("header", [HEADER, ""])
@pytest.mark.parametrize("rotate", [rotate_by_rename, rotate_by_truncation, rotate_by_gzip])
def test_rotations_and_restarts_neither_lose_nor_repeat_rows(tmp_path, rotate, header):
    path = tmp_path / "log.csv"
    path.write_text(HEADER + format_csv_lines(0, 20))
    harness = SourceHarness(path, follow=True, time="t")
    with harness.run_in_background():
        harness.wait_for_steps(20)
        append_text(path, format_csv_lines(20, 30))
        rotate(path, 1)
        append_text(path, header + format_csv_lines(30, 40))
        harness.wait_for_steps(40)
    os.utime(next(tmp_path.glob("log.csv.1*")), (0, 0))
    for rotation_index in (2, 3):  # while the agent is down
        append_text(path, format_csv_lines(20 * rotation_index, 20 * rotation_index + 10))
        rotate(path, rotation_index)
        os.utime(next(tmp_path.glob(f"log.csv.{rotation_index}*")), (rotation_index, rotation_index))
        append_text(path, header + format_csv_lines(20 * rotation_index + 10, 20 * rotation_index + 20))
    with harness.run_in_background():
        harness.wait_for_steps(80)
    assert harness.steps == harness.first_column == list(range(80))
    assert not harness.dropped


def test_replacement_by_longer_copy_repeats_no_row(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(HEADER + format_csv_lines(0, 3) + "18")
    harness = SourceHarness(path, follow=True)
    with harness.run_in_background():
        harness.wait_for_steps(3)
        (tmp_path / "copy").write_text(HEADER + format_csv_lines(0, 5))
        (tmp_path / "copy").replace(path)
        harness.wait_for_steps(5)
    assert harness.first_column == [0, 1, 2, 3, 4] and not harness.dropped


def read_first_batch(path, expected_count, **settings):
    harness = SourceHarness(path, follow=True, **settings)
    with harness.open() as source:
        harness.commit_batch(source.read())
    assert len(harness.steps) == expected_count, harness.dropped
    return harness


@pytest.mark.parametrize("preamble", ["Setting {n}: off\n", "channel {n},{n}\n"])
def test_preamble_may_be_longer_than_data(tmp_path, preamble):
    (tmp_path / "log.csv").write_text(
        "".join(preamble.format(n=index) for index in range(15)) + HEADER + format_csv_lines(0, 2)
    )
    assert read_first_batch(tmp_path / "log.csv", 2).rows == [[0, 1], [1, 1]]


@pytest.mark.parametrize("row", ["1.234;0,5", "1,234;0.5"])
def test_thousands_separator_is_inferred_from_other_numbers(tmp_path, row):
    (tmp_path / "log.csv").write_text(f"y;u\n{row}\n")
    assert read_first_batch(tmp_path / "log.csv", 1).rows == [[1234, 0.5]]


@pytest.mark.parametrize(
    ("time", "timestamps", "expected_steps"),
    [
        ("t", [1710273600, "oops", 1710280800, 1710284400, 1710288000], [0, 2, 3]),
        ("t", ["2024-03-12T20:00Z", 1710277200, "2024-03-12T22:00Z", "2024-03-12T23:00Z", "?!"], [0, 1, 2]),
        ("year,doy,hour", ["2024,5,0", "2024,5,1", "2024,5,oops", "2024,5,3", "2024,5,4"], [0, 1, 3]),
    ],
)
def test_invalid_timestamp_drops_only_its_row(tmp_path, time, timestamps, expected_steps):
    (tmp_path / "log.csv").write_text(f"{time},y,u\n" + "".join(f"{timestamp},1,1\n" for timestamp in timestamps))
    harness = read_first_batch(tmp_path / "log.csv", 3, time=time.split(","), step="1h")
    assert (harness.steps, harness.dropped) == (expected_steps, {"bad stamp": 1})
    assert harness.source.metadata.start == (1710273600 if time == "t" else 1704412800)


@pytest.mark.parametrize(
    ("first_timestamp", "timestamp", "setting"),
    [("03/04/2024 09:00", "03/04/2024 10:0{}", {"date_order": "dmy"}), ("0", "1712138{}00000", {"time_format": "ms"})],
)
def test_setting_overrides_stored_timestamp_format(tmp_path, first_timestamp, timestamp, setting):
    path = tmp_path / "log.csv"
    path.write_text(f"{HEADER}{first_timestamp},1,1\n")
    harness = read_first_batch(path, 0, time="t", step="1min")
    append_text(path, "".join(f"{timestamp.format(index)},1,1\n" for index in range(5)))
    harness.config = harness.config.model_copy(update=setting)
    with harness.open() as source:
        harness.commit_batch(source.read())
    assert len(harness.steps) == 4


def test_uncommitted_rows_are_read_again(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"y": 1, "u": 2}\n')
    harness = SourceHarness(tmp_path / "log.jsonl", follow=True)
    with harness.open() as source:
        assert len(source.read().readings) == 1
    with harness.run_in_background():
        harness.wait_for_steps(1)
    assert harness.rows == [[1, 2]]


def test_missing_column_is_rejected(tmp_path, caplog):
    (tmp_path / "log.csv").write_text("t,why,u\n" + format_csv_lines(0, 2))
    with SourceHarness(tmp_path / "log.csv", follow=True).open():
        assert "no column 'y'" in caplog.text
    (tmp_path / "log.csv").write_text("t,why,u\n" + format_csv_lines(0, 20))
    with pytest.raises(InputError, match="no column 'y'"):
        read_source(tmp_path / "log.csv", follow=True)


def test_standard_input_is_read_to_end():
    text = HEADER + format_csv_lines(0, 5000).rstrip()
    completed = run_cofit("check", "-", "--output", "y", "--time", "t", "--wait", "100s", "--json", input=text)
    (agent,) = json.loads(completed.stdout)["agents"].values()
    assert (agent["steps"], agent["interval"], agent["columns"]["y"]["mean"]) == (5000, 60, 2499.5)
