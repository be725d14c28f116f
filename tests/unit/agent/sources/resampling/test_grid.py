"""Resampling of files and live streams, compared with pandas."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from cofit.agent.sources.formats import spool
from cofit.agent.sources.resampling.grid import get_hold_durations
from cofit.agent.sources.resampling.window import StepWindow
from cofit.common.config.source import SourceConfig
from cofit.common.readings import Readings
from cofit.common.storage.packing import pack_state, unpack_state

from support.source_harness import read_source

START_TIME = 1_700_000_000 - 1_700_000_000 % 3600


def generate_irregular_rows(seed, row_count=1500):
    """Return rows [timestamp, y, u] at irregular intervals with long gaps, each with one missing value."""
    rng = np.random.default_rng(seed)
    timestamps = START_TIME + np.cumsum(
        1 + rng.exponential(12, row_count).round() + 200 * (rng.random(row_count) < 0.02)
    )
    values = rng.normal(size=(row_count, 2)).round(3)
    values[np.arange(row_count), rng.integers(2, size=row_count)] = np.nan
    return np.column_stack([timestamps, values])


def resample_with_pandas(rows, hold_steps):
    frame = pd.DataFrame(rows[:, 1:], pd.to_datetime(rows[:, 0], unit="s")).resample("60s").mean()
    return (frame.ffill(limit=hold_steps) if hold_steps else frame).to_numpy()


def expand_to_all_steps(steps, values):
    expanded = np.full((steps[-1] + 1, values.shape[1]), np.nan)
    expanded[steps] = values
    return expanded


def write_csv(directory, rows):
    pd.DataFrame(rows, columns=["t", "y", "u"][: np.shape(rows)[1]]).to_csv(directory / "log.csv", index=False)
    return directory / "log.csv"


@pytest.mark.parametrize(("seed", "hold_steps"), [(1, 0), (2, 1), (3, 3)])
def test_shuffled_file_is_resampled_and_filled_like_pandas(tmp_path, monkeypatch, seed, hold_steps):
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", 4096)  # forces sorting and averaging across many blocks
    rows = generate_irregular_rows(seed, 30_000)
    path = write_csv(tmp_path, np.random.default_rng(seed).permutation(rows))
    harness = read_source(path, time="t", step="1min", hold=60 * hold_steps or {})
    np.testing.assert_allclose(
        expand_to_all_steps(harness.steps, harness.values), resample_with_pandas(rows, hold_steps), atol=1e-12
    )
    assert harness.source.metadata.start == rows[0, 0] // 60 * 60


@pytest.mark.parametrize(("interval", "jitter"), [(60, 4), (0.1, 0.004), (1 / 3, 0), (900, 0), (86400, 600)])
def test_regular_timestamps_map_to_one_step_each(tmp_path, interval, jitter):
    rng = np.random.default_rng(4)
    steps = np.flatnonzero((rng.random(3000) < 0.9) | (np.arange(3000) == 0))
    timestamps = (START_TIME + interval * steps + rng.uniform(-jitter, jitter, len(steps))).round(3)
    harness = read_source(write_csv(tmp_path, np.column_stack([timestamps, steps])), ["y"], time="t")
    assert harness.source.metadata.interval == pytest.approx(interval, rel=1e-9)
    assert harness.steps == harness.first_column == steps.tolist()


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS", "YS", "W"])
def test_calendar_periods_map_to_one_step_each(tmp_path, frequency):
    pd.DataFrame({"t": pd.date_range("1950", periods=70, freq=frequency), "y": range(70)}).to_csv(tmp_path / "log.csv")
    harness = read_source(tmp_path / "log.csv", ["y"], time="t")
    assert harness.steps == harness.first_column == list(range(70))


def test_long_hold_fills_only_its_column(tmp_path):
    harness = read_source(write_csv(tmp_path, [[0, 1, 5], [10_000, 2, np.nan]]), time="t", step=1, hold={"u": 9000})
    assert harness.steps == [*range(9001), 10_000]
    assert harness.rows == [[1, 5], *[[None, 5]] * 9000, [2, None]]


class RestartingWindow:
    """A StepWindow that is restored from its stored state for every delivery."""

    def __init__(self, **settings):
        self._config, self._state = SourceConfig(**settings), None
        self.batches, self.dropped = [], Counter()

    def deliver_rows(self, rows, now=START_TIME + 1e7, ended=False, idle_seconds=0):
        """Add `rows`, close steps `idle_seconds` later, and return the first column of all closed steps by step."""
        hold_durations = get_hold_durations(self._config, ["y", "u"], "", True)
        window = StepWindow(self._config, hold_durations, now, self._state)
        window.add_rows(np.array(rows, float).reshape(-1, 3), now, self.dropped, ended)
        self.batches.append(window.close_steps(now + idle_seconds, ended))
        while window.has_more:
            self.batches.append(window.close_steps(now + idle_seconds, ended))
        self._state = unpack_state(pack_state(window.get_state()))
        readings = Readings.concatenate_all(self.batches)
        return dict(zip(readings.steps.tolist(), readings.values[:, 0].tolist(), strict=True))


@pytest.mark.parametrize(("seed", "hold_steps", "late"), [(1, 0, None), (2, 2, None), (3, 0, 90), (4, 3, 90)])
def test_stream_matches_pandas_for_any_batching(seed, hold_steps, late):
    rows, rng = generate_irregular_rows(seed), np.random.default_rng(seed)
    delays = rng.uniform(0, late or 0, len(rows)) * (np.arange(len(rows)) > 20)
    stream = RestartingWindow(time="t", step=60, hold=60 * hold_steps or {}, late=late)
    for block in np.split(rows[np.argsort(rows[:, 0] + delays)], np.sort(rng.integers(len(rows), size=300))):
        stream.deliver_rows(block)
    stream.deliver_rows([], ended=True)
    readings = Readings.concatenate_all(stream.batches)
    assert not +stream.dropped
    np.testing.assert_allclose(
        expand_to_all_steps(readings.steps, readings.values), resample_with_pandas(rows, hold_steps), atol=1e-12
    )


def test_readings_after_late_timeout_are_dropped():
    stream = RestartingWindow(time="t", step=60, late=30)
    assert stream.deliver_rows([[START_TIME, 1, 1], [START_TIME + 80, 5, 1]]) == {}
    assert stream.deliver_rows([[START_TIME + 10, 3, 1], [START_TIME + 95, 7, 1]]) == {0: 2}
    assert stream.deliver_rows([[START_TIME + 20, 100, 1]]) == {0: 2}
    assert stream.deliver_rows([], idle_seconds=91) == {0: 2, 1: 6}
    assert +stream.dropped == {"late": 1}


def test_missing_column_delays_closing_by_one_step():
    stream = RestartingWindow(time="t", step=60)
    assert stream.deliver_rows([[START_TIME + 60 * n, n, np.nan] for n in range(5)]) == {0: 0, 1: 1, 2: 2}


@pytest.mark.parametrize("offset", [3600, 1e9])
@pytest.mark.parametrize("index", [0, 1, 4])
def test_single_future_timestamp_is_dropped(offset, index):
    stream, rows = RestartingWindow(time="t", step=60), [[START_TIME + 60 * n, n, 1] for n in range(10)]
    for row in [*rows[:index], [START_TIME + offset, 99, 1], *rows[index:]]:
        stream.deliver_rows(row, now=START_TIME + 7200)
    assert list(stream.deliver_rows([], ended=True).values()) == list(range(10))
    assert +stream.dropped == {"future stamp": 1}


def test_isolated_timestamps_are_dropped(tmp_path):
    rows = [[12, 99, 1], *([START_TIME + 60 * n, n, 1] for n in range(20))]
    stream = RestartingWindow(time="t", step=60)
    for row in rows:
        stream.deliver_rows(row)
    assert stream.deliver_rows([], ended=True) == {n: n for n in range(20)}
    assert +stream.dropped == {"stray stamp": 1}
    harness = read_source(write_csv(tmp_path, [*rows, [2 * START_TIME, 99, 1]]), time="t")
    assert harness.steps == harness.first_column == list(range(20))
    assert harness.dropped == {"stray stamp": 2}


def test_stream_resumes_after_long_outage():
    stream, steps = RestartingWindow(time="t"), [*range(10), *range(5000, 5010)]
    for step in steps:
        stream.deliver_rows([START_TIME + 60 * step, step, 1])
    assert stream.deliver_rows([], ended=True) == {step: step for step in steps}


def test_readings_without_timestamps_use_arrival_time():
    stream = RestartingWindow(step=10)
    assert stream.deliver_rows([[START_TIME + 1, 1, 1], [START_TIME + 8, 3, 1]], now=START_TIME + 9) == {}
    assert stream.deliver_rows([START_TIME + 35, 7, 1], now=START_TIME + 41) == {0: 2, 3: 7}
