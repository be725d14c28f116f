"""Reading of files in various dialects, and the errors for invalid ones."""

import bz2
import gzip
import json
import lzma
from compression import zstd

import numpy as np
import pandas as pd
import pytest

import cofit
from cofit.agent.sources import list_distinct_values, open_frame_source
from cofit.agent.sources.formats import csv_parser, scan
from cofit.agent.sources.formats.files import open_table
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError

from support.sample_table import ROWS, START, STEPS, TIMES, assert_expected_readings, format_table
from support.source_harness import SourceHarness, read_source

FILE_VARIANTS = {
    "clean": format_table(),
    "windows line ends": format_table(line_ending="\r\n"),
    "old mac line ends": format_table(line_ending="\r"),
    "no last line end": format_table().rstrip(),
    "tabs": format_table().replace(",", "\t"),
    "bars": format_table().replace(",", "|"),
    "spaces": format_table("time   y    u", "{t:%FT%T}   {y}  {u}", "MM"),
    "spaces, also in the timestamp": format_table("time y u", "{t:%F %T}   {y}  {u}", "NA"),
    "decimal commas": format_table("time;y;u", "{t:%F %T};{y};{u}", decimal=","),
    "quoted decimal commas": format_table(row='{t:%F %T},"{y}","{u}"', decimal=","),
    "thousands": format_table("time;y;u", "{t:%F %T};{y};{u}", decimal=",")
    .replace(";12", ";1.2")
    .replace(";1.2,", ";12,"),
    "excel's separator line": "sep=;\n" + format_table().replace(",", ";"),
    "title": "Boiler log, March\nExported by LogTool 2.1\n\n" + format_table(),
    "a title of three words": "Log u y\n" + format_table(),
    "a title of three words, tabs": "Log u y\n" + format_table().replace(",", "\t"),
    "a comment of three words, spaces": "# u y\n" + format_table("time y u", "{t:%FT%T} {y} {u}", "NA"),
    "spaces after commas": format_table(" time, y, u", " {t:%F %T}, {y}, {u}") * 2,
    "unit row": format_table("time,y,u\nUTC,degC,W"),
    "units in names": format_table('time,"y, °C",u (W)'),
    "case and spaces": format_table(" Time , Y ,U "),
    "comments": "# site 4\n" + format_table().replace("\n2024-03-13 09", "\n# battery changed\n2024-03-13 09"),
    "empty rows and columns": format_table("time,y,u,,", "{t:%F %T},{y},{u},,\n,,,,\n"),
    "concatenated exports": format_table() + format_table(),
    "totals": format_table() + "\nTotal,12.5,80000\n",
    "footer": format_table() + "\nEnd of report\n(39 rows)\n",
    "truncated last line": format_table() + "2024-03-14 12:00:00,1",
    "NUL padding": format_table() + "\0" * 500,
    "per cent": format_table(row="{t:%F %T},{y},{u} %"),
    "NA": format_table(missing="NA"),
    "spreadsheet error": format_table(missing="#N/A"),
    "newest first": format_table(direction=-1),
    "unicode minus": format_table().replace(",-", ",\u2212"),
    "bom": format_table("time,y (°C),u").encode("utf-8-sig"),
    "windows-1252": format_table("time,y (°C),u", missing="\u2013").encode("cp1252"),
    "utf-16": format_table().replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(format_table().encode()),
    "bzip2": bz2.compress(format_table().encode(), 1),
    "zstd": zstd.compress(format_table().encode()),
    "xz": lzma.compress(format_table().encode()),
    "json lines": format_table("", '{{"time": "{t:%FT%TZ}", "y": {y}, "u": "{u}"}}', "null"),
    "json lines with a comment": "// log\n" + format_table("", '{{"time": {s}, "y": {y}, "u": {u}}}', "null"),
    "json list": json.dumps([{"time": str(t), "y": y, "u": u} for t, (y, u) in zip(TIMES, ROWS, strict=True)]),
}


@pytest.mark.parametrize("chunk_size", [16, 41, 8192])
@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_gives_expected_readings(write_file, monkeypatch, variant, chunk_size):
    monkeypatch.setattr(csv_parser, "compute_chunk_size", lambda _: chunk_size)
    assert_expected_readings(read_source(write_file(FILE_VARIANTS[variant]), time="time"))


@pytest.mark.parametrize(
    "preamble",
    [
        "Boiler log March\ntime y u",
        "Log u y\n\ntime y u",
        "Boiler room log\nExported by LogTool\ntime y u",
        "# Boiler log March\n# time y u",
        "Boiler log March\ntime y u\nUTC degC kW",
        "time y u\n[s] [furlong] [stone]",
        "time y u\n# battery was changed",
    ],
)
def test_whitespace_header_is_distinguished_from_titles_and_units(write_file, preamble):
    path = write_file(format_table(preamble, "{t:%FT%T} {y} {u}", "NA"))
    assert open_table(SourceConfig(), path, "log").headers[0] == ["time", "y", "u"]
    assert_expected_readings(read_source(path, time="time"))


def test_column_references_and_explicit_formats(write_file):
    assert_expected_readings(read_source(write_file(format_table("")), ["column2", "3"], time="column1"))
    assert_expected_readings(read_source(write_file(format_table("0,1,2")), ["1", "2"], time="0"))
    assert read_source(write_file(format_table("y,u\n-,-", "{y},{u}"))).rows == ROWS
    assert_expected_readings(
        read_source(write_file(format_table("when,a,b")), time="time", columns={"y": "a", "u": "b", "time": "when"})
    )
    assert_expected_readings(
        read_source(write_file(format_table(row="{t:%Hh %d %m %Y},{y},{u}")), time="time", time_format="%Hh %d %m %Y")
    )
    nested = format_table("", '{{"t": {s}, "air": {{"y": {y}}}, "power": [0, {u}]}}', "null")
    assert_expected_readings(read_source(write_file(nested), time="t", columns={"y": "air.y", "u": "$.power[1]"}))
    days = "".join(
        f"{t.timestamp() / 86400 + 25569:.8f},{y or ''},{u}\n" for t, (y, u) in zip(TIMES, ROWS, strict=True)
    )
    assert_expected_readings(read_source(write_file("time,y,u\n" + days), time="time"))
    assert_expected_readings(read_source(write_file(format_table(), "room1.csv").with_name("{agent}.csv"), time="time"))
    assert_expected_readings(
        read_source(write_file(format_table("time,т,u").encode("cp1251")), ["т", "u"], time="time", encoding="cp1251")
    )
    assert_expected_readings(read_source(write_file(FILE_VARIANTS["bom"]), time="time", encoding="utf-8-sig"))


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_parquet_and_data_frames_give_expected_readings(tmp_path, zone):
    frame = pd.DataFrame(ROWS, columns=["y", "u"]).assign(time=pd.DatetimeIndex(TIMES).tz_convert(zone))
    frame.to_parquet(tmp_path / "log.parquet")
    assert_expected_readings(read_source(tmp_path / "log.parquet", time="time"))
    source = open_frame_source(frame.set_index("time"), SourceConfig(time="time"), ["y", "u"], "a")
    assert (source.metadata.start, source.read().readings.steps.tolist()) == (START.timestamp(), STEPS)


def test_missing_marker_matches_float32_values():
    frame = {"y": np.array([1, -999.9], np.float32)}
    assert open_frame_source(frame, SourceConfig(missing=[-999.9]), ["y"], "a").read().dropped == {"missing marker": 1}


def test_poll_on_path_logs_warning(write_file, caplog):
    assert len(read_source(write_file("y\n1\n2\n"), ["y"], poll=5).steps) == 2
    assert "`follow` is for a path" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "log.csv: the file is empty"),
        ("\ufeff\r\n\r\n", "the file is empty"),
        ("time,y,u\n", "no rows of data"),
        (format_table("time,y,uu"), "no column 'u'; did you mean 'uu'"),
        (format_table("time,y,y"), "'y' could be column2 .* or column3"),
        (format_table(""), "there is no header; the columns are column1 to column3"),
        (format_table(missing="broken"), "log.csv, line 5, column 'y': 'broken' is not a number; .*`missing`"),
        (format_table().replace("-4.25", "broken"), "line 2, column 'y': 'broken' is not a number"),
        ("Title\n\n" + format_table(missing="1,5"), "line 7: 4 fields for 3 columns"),
        (format_table(missing='"1'), "line 5: a quoted field includes the following rows"),
        (format_table().replace("2024-03-13 01", "2024-02-30 01"), "line 7, column 'time': .* is not a time"),
        (
            format_table(row="{s},{y},{u}").replace(str(TIMES[5].timestamp()), "reboot"),
            "line 7, column 'time': 'reboot'",
        ),
        (format_table().replace("2024-03-13 01:00:00", "5"), "line 7, column 'time': '5' is not a time"),
        ("time,y,u\n2024-03-12 0.0,1,1\n2024-03-12 0.5,1,1\n", "line 3, column 'time': .* is not a time"),
        (format_table("time y u", "{t:%FT%T} {y} {u}"), "line 5: 2 fields for 3 columns; write NA"),
        ('time,y,u\n1,"1,234",5\n2,"2,345",6\n', "could be 1234 or 1.234; set `decimal`"),
        ('{"time": 1, "y": 1, "u": 1}\n{"time": 2, y}\n', "line 2: .* is not JSON"),
        ('[{"time": 1, "y": 1, "u": 1},\n{"time": 2, y}]', "line 2, column 13: this is not JSON"),
        (gzip.compress(format_table().encode())[:-30], "the file is damaged"),
        (zstd.compress(format_table().encode())[:-30], "the file is damaged"),
        (zstd.compress(format_table().encode())[:4] + bytes(range(255, 0, -1)), "the file is damaged"),
        (
            "time,y,u\n1,1,1\n2,1,1\n3,1,1\n99999999,1,1\n",
            "step of 1 s, its timestamps leave more than 50,000,000 gaps",
        ),
        (b"PAR1 and no more", "the file is damaged"),
        (b"PK\x03\x04", "workbook or an archive"),
        (bytes(range(256)) * 20, "not a text table"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_file_error_has_location_and_hint(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_source(write_file(content), time="time")


def test_invalid_path_or_key_is_reported(write_file):
    path = write_file(format_table())
    for url, settings, message in (
        (path.with_name("lag.csv"), {}, "no such file; did you mean 'log.csv'"),
        (path.parent, {}, "this is a directory"),
        (path, {"valid": {"yy": (0, 1)}}, "`valid` names 'yy'.*did you mean 'y'"),
        (path, {"columns": {"Y": "u"}}, "`columns` names 'Y'.*did you mean 'y'"),
        (path, {"step": "1h"}, "`step` needs timestamps"),
        (path, {"hold": "1h"}, "`hold` is a duration"),
        ("mqqt://host/topic", {}, "no kind of source; did you mean 'mqtt'"),
    ):
        with pytest.raises(InputError, match=message):
            read_source(url, **settings)


def test_error_line_number_is_correct_in_later_chunk(write_file):
    valid_lines = ["1,2,"] * 20_000
    for inserted_lines, line in (([], 40002), (['1,2,"two\nlines"', ""], 40005)):
        with pytest.raises(InputError, match=f"line {line}, column 'u'"):
            read_source(
                write_file(
                    "\n".join(["y,u,note", *valid_lines, *inserted_lines, *valid_lines, "1,oops,", *valid_lines])
                )
            )


def test_json_keys_and_errors_are_found_in_later_chunk(write_file):
    lines = ['{"y": 1, "u": 2}'] * 9000 + ["", '{"y": 3, "air": {"u": 4}}']
    assert read_source(write_file("\n".join(lines)), ["y", "air.u"]).rows[-2:] == [[1, None], [3, 4]]
    with pytest.raises(InputError, match="line 9003, column 'y'"):
        read_source(write_file("\n".join([*lines, '{"y": "oops"}'])))


def test_empty_column_logs_warning(write_file, caplog):
    read_source(write_file("y,u\n1,\n2,-200\n"), missing=-200)
    assert "column 'u' has no values" in caplog.text and "'y'" not in caplog.text


def test_drops_are_counted_by_reason(write_file):
    path = write_file("t,y,u\n0,1,1\n1,-200,1\n,,\n# note\n2,99,1\nt,y,u\n3,inf,1\n,5,5\n4,1,1\n4,2,2\n5,ERR,1\n")
    harness = read_source(path, time="t", missing=[-200, "err"], valid={"y": (0, 50)})
    assert harness.rows == [[1, 1], [None, 1], [None, 1], [None, 1], [2, 2], [None, 1]]
    reasons = "missing marker, empty row, comment, out of range, repeated header, infinite value, no stamp"
    assert harness.dropped == dict.fromkeys([*reasons.split(", "), "duplicate stamp"], 1)


@pytest.mark.parametrize("direction", [1, -1])
def test_unused_timestamps_log_warning_and_order_rows(write_file, caplog, direction):
    scan.warn_unused_timestamps.cache_clear()
    path = write_file(format_table(direction=direction))
    assert read_source(path).rows == read_source(path).rows == ROWS
    assert [record.getMessage().endswith("add --time 'time'") for record in caplog.records] == [True]
    caplog.clear()
    assert read_source(write_file(format_table("y,u", "{y},{u}", direction=direction))).rows == ROWS[::direction]
    assert not caplog.records


@pytest.mark.parametrize("time", [[], ["time"]])
@pytest.mark.parametrize("sites", [["north", "Süd", "=A1"], ["1", "2", "10"], ["007", "7", "7.0"]])
def test_site_column_matches_one_file_per_site(tmp_path, sites, time):
    rng = np.random.default_rng(1)
    frames = {
        site: pd.DataFrame(rng.normal(size=(len(TIMES), 2)), columns=["y", "u"]).assign(time=TIMES, Room=site)
        for site in sites
    }
    for number, frame in enumerate(frames.values()):
        frame.to_csv(tmp_path / f"{number}.csv", index=False)
    mixed = pd.concat(frames.values()).sort_values("time", ascending=False, kind="stable")
    mixed.to_csv(tmp_path / "all.csv", index=False)
    settings = {"outputs": "y", "inputs": "u", "order": 1, "time": time}
    separate_results = cofit.fit(
        {site: tmp_path / f"{number}.csv" for number, site in enumerate(sites)}, **settings
    ).agents
    combined_results = cofit.fit(tmp_path / "all.csv", site="room", **settings).agents
    assert list(combined_results) == sites
    for site in sites:
        for key in ("coefficients", "intercept", "rows_used", "rmse"):
            assert combined_results[site][key] == separate_results[site][key]


def test_invalid_row_fails_only_its_site(write_file, caplog):
    path = write_file("site,y,u\na,1,1\nb ,2,2\nc,oops,3\n,4,4\nb,5,5\n")
    assert list_distinct_values(SourceConfig(url=str(path)), "site") == ["a", "b", "c"]
    assert "1 rows have no 'site'" in caplog.text
    assert [read_source(path, where={"site": site}).first_column for site in "abb"] == [[1], [2, 5], [2, 5]]
    with pytest.raises(InputError, match="line 4, column 'y'"):
        read_source(path, where={"site": "c"})
    with pytest.raises(InputError, match="no row has site = 'd'"):
        read_source(path, where={"site": "d"})


def test_file_resumes_at_position_and_rejects_changed_rows(write_file):
    lines = ["t,y,u\n", *(f"{n},{n},1\n" for n in range(9000))]
    harness = SourceHarness(write_file("".join(lines[:6000])), time="t")
    with harness.open() as source:
        harness.commit_batch(source.read())
    assert len(harness.read_to_end().steps) == 5999
    write_file("".join(lines))
    assert harness.read_to_end().first_column == list(range(9000))
    for changed in (lines[:100], [lines[0], "0,7,1\n", *lines[2:]], [lines[0], "-5,0,1\n", *lines[1:]]):
        write_file("".join(changed))
        with pytest.raises(InputError, match="restore the source"):
            harness.read_to_end()
