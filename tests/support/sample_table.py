"""A small table with a gap and a missing value, for tests of the file formats."""

from datetime import UTC, datetime, timedelta

START = datetime(2024, 3, 12, 20, tzinfo=UTC)
TIMES = [START + timedelta(hours=hour) for hour in range(40) if hour != 7]
STEPS = [hour for hour in range(40) if hour != 7]
ROWS = [[None if n == 3 else round(-4.25 + 0.37 * n, 2), 1200.5 + 31 * n] for n in range(len(TIMES))]


def format_table(
    header="time,y,u", row="{t:%Y-%m-%d %H:%M:%S},{y},{u}", missing="", decimal=".", line_ending="\n", direction=1
):
    """Return TIMES and ROWS as text, with `row` as the format string of each line."""

    def format_cell(value):
        return missing if value is None else str(value).replace(".", decimal)

    lines = [
        row.format(t=t, s=t.timestamp(), y=format_cell(y), u=format_cell(u))
        for t, (y, u) in zip(TIMES, ROWS, strict=True)
    ]
    return line_ending.join([*filter(None, [header]), *lines[::direction]]) + line_ending


def assert_expected_readings(harness):
    assert (harness.steps, harness.rows) == (STEPS, ROWS)
    assert (harness.source.metadata.start, harness.source.metadata.interval) == (START.timestamp(), 3600)
