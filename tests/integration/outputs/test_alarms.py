"""Each alarm detects its fault, and is not raised for fault-free sensors."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import cofit
from cofit.agent.outputs.alarms.drift import BlockMeans
from cofit.agent.outputs.alarms.frozen import FrozenValueDetector
from cofit.agent.outputs.alarms.idle import IdleTimer
from cofit.agent.outputs.alarms.outlier import OutlierEpisodeDetector
from cofit.agent.outputs.alarms.silent import SilenceDetector
from cofit.common.errors import InputError

from support.environment import get_shared_path
from support.output_readers import read_records


def simulate_room(seed, step_count=1500):
    """Return a room's readings. An output offset of 2 shifts the one-step error by 0.8 standard deviations."""
    rng = np.random.default_rng(seed)
    u = lfilter([1], [1, -0.9], rng.normal(size=step_count))
    y = 21 + lfilter([0, 0.05], [1, -0.96], u) + lfilter([0.1], [1, -0.96], rng.normal(size=step_count))
    return pd.DataFrame({"y": y, "u": u, "t": 1_700_000_400 + 600 * np.arange(step_count)})


def fit_with_alarms(output_directory, sites, **options):
    options = {"outputs": "y", "inputs": "u", "time": "t", "steps_per_round": 25} | options
    agents = cofit.fit(sites, alarms=output_directory / "a.jsonl", **options).agents
    return read_records(output_directory / "a.jsonl"), agents


def summarize_alarms(alarms):
    return [(alarm["column"], alarm["kind"], alarm["state"], alarm["step"]) for alarm in alarms]


def test_fault_free_rooms_raise_no_alarm(tmp_path):
    alarms, agents = fit_with_alarms(tmp_path, {f"r{seed}": simulate_room(seed, 3000) for seed in range(8)})
    assert alarms == []
    assert max(map(abs, agents["r0"]["monitoring"]["whiteness"]["y"]["autocorrelation"])) < 4 / np.sqrt(3000)


def test_spike_and_sentinel_value_raise_outlier_alarms(tmp_path):
    frame = simulate_room(0)
    expected = frame.y[700]
    frame.loc[700, "y"] += 3
    frame.loc[900:904, "u"] = -9999
    alarms, agents = fit_with_alarms(tmp_path, frame)
    assert summarize_alarms(alarms) == [
        ("y", "outlier", "raised", 700),
        ("y", "outlier", "cleared", 712),
        ("u", "outlier", "raised", 900),
        ("u", "outlier", "cleared", 915),
    ]
    assert (alarms[0]["value"], alarms[0]["expected"]) == (expected + 3, pytest.approx(expected, abs=0.4))
    assert (alarms[2]["value"], alarms[2]["time"]) == (-9999, "2023-11-21T04:20:00Z")
    monitoring = agents["site-1"]["monitoring"]
    assert (monitoring["alarms"], monitoring["raised"]) == ([], {"outlier": 2})
    assert [(episode["step"], episode["cleared"]) for episode in monitoring["episodes"]] == [(700, 712), (900, 915)]
    assert summarize_alarms(fit_with_alarms(tmp_path, frame, outlier=100)[0]) == summarize_alarms(alarms)[2:]
    assert fit_with_alarms(tmp_path, frame, watch="none")[0] == []


@pytest.mark.parametrize(("options", "timeout_steps"), [({}, 10), ({"silent": "30min"}, 3), ({"silent": 20}, 20)])
def test_gap_and_missing_column_raise_silence_alarms(tmp_path, options, timeout_steps):
    frame = simulate_room(0).drop(index=range(500, 540))
    frame.loc[1400:, "u"] = np.nan
    alarms, agents = fit_with_alarms(tmp_path, frame, watch="silent", **options)
    gap_alarms = [
        (column, "silent", state, step)
        for state, step in (("raised", 499 + timeout_steps), ("cleared", 540))
        for column in "yu"
    ]
    assert summarize_alarms(alarms) == [*gap_alarms, ("u", "silent", "raised", 1399 + timeout_steps)]
    assert agents["site-1"]["monitoring"]["alarms"] == [f"u is silent (raised at {alarms[-1]['time']})"]


def test_duration_timeout_requires_time_grid(tmp_path):
    with pytest.raises(InputError, match=r"output\.silent: '1h' needs a time grid"):
        fit_with_alarms(tmp_path, simulate_room(0, 50), time=[], silent="1h")


def test_frozen_value_raises_alarm_and_is_omitted_from_report(tmp_path):
    frame = simulate_room(0)
    frame.loc[1200:, "y"] = 21.125
    frame["u"] = frame.u.clip(upper=1.0)  # A valve that is saturated for 200 steps.
    frame.loc[300:500, "u"] = 1.0
    alarms, agents = fit_with_alarms(tmp_path, frame, watch="frozen")
    assert summarize_alarms(alarms) == [("y", "frozen", "raised", 1223)]
    assert alarms[0]["message"] == "y is frozen at 21.125"
    assert "21.125" not in str(agents["site-1"]["monitoring"])
    assert summarize_alarms(fit_with_alarms(tmp_path, frame, watch="frozen", frozen="1h")[0]) == [
        ("y", "frozen", "raised", 1205)
    ]


def test_output_saturated_at_zero_is_not_frozen():
    steps = np.arange(5000)
    assert (
        FrozenValueDetector().detect_changes(steps, np.maximum(np.sin(steps * 2 * np.pi / 1440), 0), False, None) == []
    )


@pytest.mark.parametrize(
    ("room_count", "options"), [(6, {}), (1, {}), (3, {"horizon": "2h"}), (3, {"kind": "armax", "order": 1})], ids=str
)
def test_drift_alarm_is_raised_once_and_clears_when_drift_ends(tmp_path, room_count, options):
    sites = {f"r{seed}": simulate_room(seed, 2600) for seed in range(room_count)}
    drift_size = 6 if "horizon" in options else 3  # Unknown future inputs increase the errors at a long horizon.
    sites["r0"]["y"] -= np.interp(np.arange(2600), [1500, 1700, 2000, 2100], [0, drift_size, drift_size, 0])
    alarms, _ = fit_with_alarms(tmp_path, sites, **options)
    assert [(alarm["agent"], alarm["kind"], alarm["state"]) for alarm in alarms] == [
        ("r0", "drift", "raised"),
        ("r0", "drift", "cleared"),
    ]
    assert 1500 < alarms[0]["step"] < 2000 < alarms[1]["step"]
    assert -1.5 < alarms[0]["value"] / drift_size < -1 / 3


def test_drift_detector_uses_estimate_from_reference_period():
    """The rooms' drift begins in block 60 of 88. An estimate from block 72 had learned half of it."""
    blocks = BlockMeans()
    for _ in blocks.add_rows(np.arange(88 * 16), np.zeros((88 * 16, 2)), horizon=8):
        blocks.store_estimate(np.array([[len(blocks.steps)]]))
    assert blocks.estimates[0] < 60


@pytest.mark.parametrize("seed", range(20))
def test_alarm_changes_are_independent_of_batch_boundaries(seed):
    rng = np.random.default_rng(seed)
    steps = np.cumsum(np.where(rng.random(1200) < 0.01, rng.integers(2, 60, 1200), 1))
    values = np.repeat(rng.standard_t(1.5, 1200).round(1), np.where(rng.random(1200) < 0.01, 60, 1))[:1200]
    values[100:450] = 0.5

    def run_detectors(batches):
        outlier, silent, frozen, changes = (
            OutlierEpisodeDetector(),
            SilenceDetector(),
            FrozenValueDetector(),
            ([], [], []),
        )
        for indices in batches:
            batch_steps, batch_values = steps[indices], values[indices]
            changes[0].extend(
                outlier.detect_changes(
                    outlier.find_outliers(batch_steps, batch_values, 0 * batch_values, 2.0, 3), batch_steps[-1], 3
                )
            )
            changes[1].extend(silent.detect_changes(batch_steps, batch_steps[0], batch_steps[-1], None))
            changes[2].extend(frozen.detect_changes(batch_steps, batch_values, False, None))
        return changes

    all_indices = np.arange(1200)
    assert all(run_detectors([all_indices]))
    assert run_detectors([all_indices]) == run_detectors(np.split(all_indices, np.unique(rng.integers(1, 1200, 60))))


def test_idle_timer_tolerates_bursty_source():
    timer = IdleTimer(0.0)
    for burst in range(3):
        assert timer.count_idle_steps(300 * burst, 300.0 * burst, 1.0, is_strict=False) == 0
    assert timer.count_idle_steps(600, 600 + 890.0, 1.0, is_strict=False) == 0
    assert timer.count_idle_steps(600, 600 + 890.0, 1.0, is_strict=True) == 890
    assert timer.count_idle_steps(600, 600 + 910.0, 1.0, is_strict=False) == 910


def test_default_alarms_detect_both_labelled_sensor_events(tmp_path):
    files = sorted(get_shared_path("data/wsn_suthaharan").glob("*.txt"))
    cofit.fit(files, outputs=["Humidity", "Temperature"], alarms=tmp_path / "a.jsonl")
    raised = [alarm for alarm in read_records(tmp_path / "a.jsonl") if alarm["state"] == "raised"]
    labels = {file.stem: np.loadtxt(file, skiprows=1)[:, 4] for file in files}
    event_starts = {(name, int(label.argmax())) for name, label in labels.items() if label.any()}
    assert len(event_starts) == 2
    assert event_starts <= {(alarm["agent"], alarm["step"]) for alarm in raised}
    false_alarms = [alarm for alarm in raised if not labels[alarm["agent"]][alarm["step"]]]
    print(
        len(raised),
        "alarms; false:",
        *sorted((alarm["step"], alarm["agent"], alarm["kind"]) for alarm in false_alarms),
        sep="\n",
    )
    assert len(false_alarms) <= 15
