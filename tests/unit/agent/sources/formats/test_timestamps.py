"""Detection of timestamp formats, date orders and time zones."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pandas as pd
import pytest

from cofit.common.errors import InputError

from support.sample_table import assert_expected_readings, format_table
from support.source_harness import read_source


@pytest.mark.parametrize(
    ("names", "timestamp"),
    [
        ("time", "{t:%d/%m/%Y %H:%M}"),
        ("time", "{t:%m/%d/%y %I:%M:%S %p}"),
        ("time", "{t:%d.%m.%Y %H.%M.%S}"),
        ("time", "{t:%d-%b-%Y %H:%M}"),
        ("time", '"{t:%A, %B %d, %Y %I:%M %p}"'),
        ("time", "{t:%Y%m%d%H%M}"),
        ("time", "{t:%Y%m%dT%H%M%SZ}"),
        ("time", "{t:%FT%T}.000+00:00"),
        ("time", "{s:.0f}"),
        ("time", "{s:.0f}000"),
        ("time", "{s:.0f}000000000"),
        ("date,clock", "{t:%d/%m/%Y},{t:%H:%M}"),
        ("date,hour", "{t:%F},{t.hour}"),
        ("date,hour", "{t:%F},{t.hour}.0"),
        ("year,month,day,hour", "{t.year},{t.month},{t.day},{t.hour}"),
        ("hour,day,month,year", "{t.hour},{t.day},{t.month},{t.year}"),
        ("year,doy,hour", "{t.year},{t:%j},{t.hour}"),
    ],
)
def test_timestamp_format_is_detected(write_file, names, timestamp):
    assert_expected_readings(
        read_source(write_file(format_table(f"{names},y,u", timestamp + ",{y},{u}")), time=names.split(","))
    )


@pytest.mark.parametrize("minutes", [10, 60])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("day", [datetime(2023, 3, 25, tzinfo=UTC), datetime(2023, 10, 28, tzinfo=UTC)])
def test_daylight_saving_causes_no_gap_or_duplicate(write_file, day, direction, minutes):
    times = [(day + timedelta(minutes=minutes * n)).astimezone(ZoneInfo("Europe/Berlin")) for n in range(300)]
    for pattern, settings in (("%F %R", {"timezone": "Europe/Berlin"}), ("%FT%T%z", {}), ("%F %T %Z", {})):
        path = write_file("time,y\n" + "".join([f"{t:{pattern}},{n}\n" for n, t in enumerate(times)][::direction]))
        harness = read_source(path, ["y"], time="time", **settings)
        assert harness.steps == harness.first_column == list(range(300))
        assert harness.source.metadata.start == day.timestamp()


def test_time_format_may_omit_year_or_date(write_file):
    times = pd.date_range("2024-02-28", periods=60, freq="h")
    for pattern in ("%Hh%M", "%b %d %H:%M"):
        path = write_file("time,y\n" + "".join(f"{t:{pattern}},{n}\n" for n, t in enumerate(times)))
        harness = read_source(path, ["y"], time="time", time_format=pattern)
        assert harness.steps == harness.first_column == list(range(60))


def test_descending_order_is_detected_with_ambiguous_dates(write_file):
    path = write_file("time,y\n" + "".join(f"03/04/2024 10:0{n},{n}\n" for n in (3, 2, 1, 0)))
    assert read_source(path, ["y"]).first_column == [0, 1, 2, 3]


def test_ambiguous_date_requires_date_order(write_file):
    path = write_file("time,y\n03/04/2024 10:00,1\n03/04/2024 11:00,2\n")
    with pytest.raises(InputError, match=r"line 2, column 'time'.*day first or month first; set `date_order`"):
        read_source(path, ["y"], time="time")
    for date_order, month, day in (("dmy", 4, 3), ("mdy", 3, 4)):
        start = read_source(path, ["y"], time="time", date_order=date_order).source.metadata.start
        assert start == datetime(2024, month, day, 10, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("pattern", "start", "step", "options"),
    [
        ("%y-%b-%d %H:%M", "2024-03-01", "h", {}),
        ("%y%b%d", "2011-01-20", "D", {}),
        ("%y-%b-%d %H:%M", "2024-03-01", "min", {"date_order": "ymd"}),
        ("%d-%b-%y %H:%M", "2024-03-01", "h", {}),
        ("%d-%b-%y %H:%M", "2024-03-01", "min", {"date_order": "mdy"}),
        ("%d %b %y", "2011-01-20", "D", {}),
        ("%d-%b-%y", "2001-01-01", "MS", {}),
        ("%d-%b-%y", "2001-01-01", "YS", {}),
    ],
)
def test_two_digit_year_may_precede_or_follow_month_name(write_file, pattern, start, step, options):
    times = pd.date_range(start, periods=30, freq=step)
    harness = read_source(
        write_file("time,y\n" + "".join(f"{t},1\n" for t in times.strftime(pattern))), ["y"], time="time", **options
    )
    assert harness.source.metadata.start == pytest.approx(times[0].timestamp(), abs=3 * 86400 * (step in ("MS", "YS")))
    assert list(harness.steps) == list(range(30))


def test_date_order_is_detected_from_later_chunk(write_file):
    times = pd.date_range("2024-04-03", periods=20_000, freq="10s")
    harness = read_source(
        write_file("time,y\n" + "".join(f"{t},1\n" for t in times.strftime("%d/%m/%Y %T"))), ["y"], time="time"
    )
    assert (harness.source.metadata.start, harness.steps[-1]) == (times[0].timestamp(), 19_999)
