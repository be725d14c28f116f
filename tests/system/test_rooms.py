"""End-to-end test of examples/rooms, with a restart of mosquitto and killed agents."""

import json
import runpy
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby, takewhile

import numpy as np
import pandas as pd
import pytest
import yaml

from cofit.agent.runtime.journal import DiskJournal
from cofit.common.config.load import load_config
from cofit.common.readings import Readings

from support.environment import ROOT
from support.infrastructure.mosquitto import Mosquitto
from support.output_readers import MqttSubscriber, read_records
from support.processes import BackgroundCommand, wait_until

EXAMPLE = ROOT / "examples" / "rooms"
BUILDING = runpy.run_path(str(EXAMPLE / "building.py"))
ROOMS, DAY, DRIFTING_ROOM = BUILDING["ROOMS"], BUILDING["DAY"], BUILDING["DRIFTING_ROOM"]
START_TIMESTAMP, DAY_COUNT, STEP_SECONDS, HORIZON = 19_700 * DAY, 15, 900, 8
WARMUP_STEPS = 4 * DAY // STEP_SECONDS  # An early estimate may omit a forecast.
LAST_CLOSED_STEP = DAY_COUNT * DAY // STEP_SECONDS - 4  # Later steps may still be open.


def test_compose_file_lists_same_rooms_as_network_file():
    command = yaml.safe_load((EXAMPLE / "compose.yaml").read_text())["services"]["agents"]["command"]
    agent_names = [argument.removeprefix("--name=") for argument in command.split() if argument.startswith("--name=")]
    assert agent_names == list(load_config(EXAMPLE / "network.toml").agents) == ROOMS


@pytest.mark.system
@pytest.mark.timeout(1200)
def test_all_rooms_get_forecasts_and_only_drifting_room_raises_alarm(tmp_path):
    messages = list(
        takewhile(
            lambda message: message[0] < START_TIMESTAMP + DAY_COUNT * DAY,
            BUILDING["generate_messages"](START_TIMESTAMP),
        )
    )
    messages_by_day = [
        [message[1:] for message in day] for _, day in groupby(messages, lambda message: message[0] // DAY)
    ]
    config_path, state_directory = tmp_path / "network.toml", tmp_path / "state"
    with Mosquitto(tmp_path) as server, MqttSubscriber(server, "cofit/#") as subscriber:
        config_path.write_text((EXAMPLE / "network.toml").read_text().replace("1883", str(server.port)))
        flags = ["--forecasts", f"{server.url}/cofit/{{agent}}/forecast", "--forecasts", tmp_path / "{agent}.jsonl"]
        with BackgroundCommand(
            "up", config_path, "--port=0", "--processes=2", "--state", state_directory, "--json", *flags
        ) as command:
            wait_until(
                lambda: command.log.count(": subscribed") >= len(ROOMS) or command.process.poll() is not None, 300
            )
            assert command.process.poll() is None
            for day_index, day in enumerate(messages_by_day):
                with ThreadPoolExecutor() as publisher:
                    published = publisher.submit(server.publish_message, day)
                    if day_index == 11:  # The drift has begun, but its alarm is not raised yet.
                        command.find_children()["room-01"].kill()  # This process also hosts the drifting room.
                    published.result()
                if day_index == 5:
                    server.stop()
                    server.start()
                elif day_index % 4 == 2:
                    _wait_for_forecasts(tmp_path, (day_index + 1) * DAY // STEP_SECONDS - 4)
            _wait_for_forecasts(tmp_path, LAST_CLOSED_STEP)
            wait_until(lambda: _list_undelivered_rooms(subscriber, tmp_path), 300, condition=lambda rooms: not rooms)
            wait_until(lambda: command.fetch_agents().get(DRIFTING_ROOM, {}).get("monitoring", {}).get("alarms"))
            assert "starting it again" in command.log
            command.process.send_signal(signal.SIGINT)
            result = command.wait_for_result()["agents"]
    received, step_means = subscriber.get_distinct_records(), _compute_step_means(messages)

    for room in ROOMS:
        expected = (
            step_means[[f"rooms/{room}/temp", f"rooms/{room}/valve", "site/outside"]]
            .ffill(limit=1)
            .loc[:LAST_CLOSED_STEP]
        )
        with closing(DiskJournal(state_directory / "agents" / room, room, load_config(config_path).model)) as journal:
            journaled = Readings.concatenate_all(list(journal.iterate_readings(stop=LAST_CLOSED_STEP + 1)))
        np.testing.assert_allclose(journaled.values, expected.to_numpy(), rtol=1e-12, err_msg=room)
        assert result[room]["dropped"].keys() <= {"sent again"}

        written = read_records(tmp_path / f"{room}.jsonl")
        assert [record["serial"] for record in written] == list(range(1, len(written) + 1))
        assert received[f"cofit/{room}/forecast"][: len(written) - 4] == written[:-4]
        forecasts, temperature = pd.DataFrame(written).set_index("step").loc[:LAST_CLOSED_STEP], expected.iloc[:, 0]
        assert forecasts.index.is_unique
        assert list(forecasts.loc[WARMUP_STEPS:].index) == list(range(WARMUP_STEPS, LAST_CLOSED_STEP + 1))
        errors, baseline_errors = (
            (forecasts.forecast - temperature).dropna(),
            temperature.diff(HORIZON)[forecasts.index],
        )
        assert (errors**2).mean() < (baseline_errors**2).mean(), room

    assert [topic for topic in received if topic.endswith("/alarm")] == [f"cofit/{DRIFTING_ROOM}/alarm"]
    (alarm,) = received[f"cofit/{DRIFTING_ROOM}/alarm"]
    assert (alarm["kind"], alarm["column"], alarm["state"]) == ("drift", "temp", "raised")
    assert alarm["step"] > BUILDING["DRIFT_START_DAY"] * DAY / STEP_SECONDS
    assert {room for room, agent in result.items() if agent["monitoring"]["raised"]} == {DRIFTING_ROOM}
    scores = pd.DataFrame([agent["monitoring"]["forecasts"]["temp"] for agent in result.values()])
    print(len(messages), "messages;", alarm, scores.describe(), sep="\n")
    assert 0.93 < scores.coverage.mean() < 0.97


def _wait_for_forecasts(output_directory, origin):
    def has_forecast(room):
        lines = (output_directory / f"{room}.jsonl").read_bytes()[-1000:].split(b"\n")
        return len(lines) > 2 and json.loads(lines[-2])["step"] >= origin + HORIZON

    wait_until(
        lambda: [room for room in ROOMS if not has_forecast(room)],
        200,
        condition=lambda rooms: not rooms,
        description=f"every room has a forecast from step {origin}",
    )


def _list_undelivered_rooms(subscriber, output_directory):
    received = Counter(topic for topic, _ in set(subscriber.messages.copy()))
    written = {room: (output_directory / f"{room}.jsonl").read_bytes().count(b"\n") for room in ROOMS}
    return [room for room, count in written.items() if received[f"cofit/{room}/forecast"] < count]


def _compute_step_means(messages):
    """Return the mean value of the published `messages` by step and topic."""
    rows = [
        ((timestamp - START_TIMESTAMP) // STEP_SECONDS, topic, json.loads(payload)["value"])
        for timestamp, topic, payload in messages
    ]
    return pd.DataFrame(rows, columns=["step", "topic", "value"]).pivot_table("value", "step", "topic")
