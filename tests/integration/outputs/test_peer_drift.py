"""The drift alarm compares a site with the other sites, in files and live."""

from contextlib import ExitStack, closing

import numpy as np
import pandas as pd
import pytest

import cofit
from cofit.agent.core.effects import SiteTotals
from cofit.agent.core.events import BatchReceived
from cofit.agent.outputs.alarms.peer_blocks import PeerBlocks
from cofit.agent.outputs.pipeline import OutputPipeline
from cofit.broker.core.state_machine import Broker
from cofit.common.config.load import load_config
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings
from cofit.common.storage.packing import pack_state, unpack_state
from cofit.runners.in_process import InProcessNetwork

from support.array_source import ArraySource
from support.environment import ROOT
from support.output_readers import read_records

WEATHER = ROOT / "examples" / "weather"
STEPS_TO_TEN_DEGREES = 90 * 24
SECONDS_PER_STEP = 0.5


def read_weather(start_day=0, sign=0):
    """Return hourly tables in which EWR's temperature drifts by `sign` * 10 degrees per 90 days from `start_day`."""
    sites = {
        name: pd.read_csv(WEATHER / f"{name}.csv", index_col="time", parse_dates=True).asfreq("h").reset_index()
        for name in ("EWR", "JFK", "LGA")
    }
    sites["EWR"]["temp"] += sign * 10 * np.maximum(sites["EWR"].index - 24 * start_day, 0) / STEPS_TO_TEN_DEGREES
    return sites


def run_files(directory, sites):
    keys = {"outputs": "temp", "inputs": ["dewp", "wind_speed"], "time": "time", "watch": "drift"}
    result = cofit.fit(sites, alarms=directory / "alarms.jsonl", **keys)
    return read_records(directory / "alarms.jsonl"), result


class LiveNetwork(InProcessNetwork):
    """Delivers each batch of readings at its own time on the virtual clock."""

    def read_source(self, process):
        batch = process.source.read()
        delay = max(batch.position * SECONDS_PER_STEP - self.now, 0.001)
        self.schedule_call(delay, self.deliver_to_agent, process, BatchReceived(batch, process.source.metadata))


def run_live(directory, sites):
    text = (WEATHER / "network.toml").read_text() + '[output]\nwatch = "drift"\nalarms = "alarms.jsonl"\n'
    (directory / "network.toml").write_text(text)
    config = load_config(directory / "network.toml")
    network = LiveNetwork(Broker(config))
    with ExitStack() as resources:
        for name, table in sites.items():
            network.outputs[name] = resources.enter_context(closing(OutputPipeline(config.output, name, None)))
            values = table[list(config.model.columns)].to_numpy()
            source = ArraySource(Readings(np.arange(len(table)), values), batch_steps=4)
            source.metadata = SourceMetadata(live=True, start=0.0, interval=1.0)
            network.start(name, source)
        network.run(lambda: network.now >= (len(table) - 8) * SECONDS_PER_STEP)
    return read_records(directory / "alarms.jsonl")


def assert_only_ewr_drifts(alarms, start_day, sign):
    assert [(alarm["agent"], alarm["state"]) for alarm in alarms] == [("EWR", "raised")]
    assert 0 < alarms[0]["step"] - 24 * start_day < STEPS_TO_TEN_DEGREES
    assert 1 < sign * alarms[0]["value"] < 12


def test_clean_weather_raises_no_drift_alarm(tmp_path):
    assert run_files(tmp_path, read_weather())[0] == []


@pytest.mark.parametrize(("start_day", "sign"), [(60, 1), (30, -1), (210, -1)])
def test_drifting_airport_raises_alarm_and_is_named(tmp_path, start_day, sign):
    alarms, result = run_files(tmp_path, read_weather(start_day, sign))
    assert_only_ewr_drifts(alarms, start_day, sign)
    assert "EWR stands out: likely drift" in str(result)


@pytest.mark.system
def test_clean_live_weather_raises_no_drift_alarm(tmp_path):
    assert run_live(tmp_path, read_weather()) == []


@pytest.mark.system
@pytest.mark.parametrize(("start_day", "sign"), [(60, 1), (30, -1)])
def test_drifting_live_airport_raises_alarm(tmp_path, start_day, sign):
    stop_step = 24 * start_day + STEPS_TO_TEN_DEGREES
    sites = {name: table[:stop_step] for name, table in read_weather(start_day, sign).items()}
    assert_only_ewr_drifts(run_live(tmp_path, sites), start_day, sign)


def create_totals(name, values, stop_step, forgetting=1.0):
    weights = forgetting ** np.arange(stop_step)[::-1]
    mean = np.average(values[:stop_step], weights=weights, keepdims=True)
    return SiteTotals(name, "series", stop_step, float(stop_step), float(weights.sum()), mean, np.ones(1))


@pytest.mark.parametrize("forgetting", [1.0, 0.99])
def test_block_means_follow_from_snapshots_across_restarts(forgetting):
    values, blocks = np.repeat(np.arange(6.0), 20), PeerBlocks()
    for step in [20, 40, 60, 40, 60, 80, 100]:  # a restart repeats snapshots
        sites = [create_totals("a", values, step, forgetting), create_totals("b", -values, step, forgetting)]
        blocks.add_totals(sites, forgetting)
        while blocks.has_complete_block:
            blocks.close_block()
        state, blocks = unpack_state(pack_state(blocks.get_state())), PeerBlocks()
        blocks.set_state(state)
    np.testing.assert_allclose(blocks.means[:, :, 0], [[1, -1], [2, -2], [3, -3], [4, -4]])


def test_blocks_close_without_a_peer_that_has_stopped():
    values, blocks = np.ones(200), PeerBlocks()
    for step in range(20, 200, 20):
        blocks.add_totals([create_totals("a", values, step), create_totals("b", values, min(step, 40))], 1.0)
        while blocks.has_complete_block:
            blocks.close_block()
    np.testing.assert_array_equal(blocks.means[:, :, 0], [[1, 1], [1, np.nan], [1, np.nan], [1, np.nan]])
