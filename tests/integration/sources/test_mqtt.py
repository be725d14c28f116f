"""The MQTT source, against a mosquitto server."""

import json
import logging
import os
import resource
import subprocess
import threading
from contextlib import ExitStack

import pytest

from cofit.common.errors import InputError

from support.infrastructure.mosquitto import Mosquitto
from support.processes import wait_until
from support.source_harness import SourceHarness, wait_for_log_text

system = pytest.mark.system


@pytest.fixture
def server(tmp_path):
    with Mosquitto(tmp_path) as server:
        yield server


@pytest.fixture
def wait_for_log(caplog):
    """A function that waits until the log contains a text, and then clears the log."""
    caplog.set_level(logging.INFO, "cofit")

    def wait_for_log(text):
        wait_for_log_text(caplog, text)
        caplog.clear()

    return wait_for_log


def create_messages(start, stop):
    return [("rooms/room1", json.dumps({"y": index, "u": 1})) for index in range(start, stop)]


@system
def test_columns_are_combined_from_separate_topics(server, wait_for_log):
    settings = {"topics": {"u": "meters/+/{agent}"}, "columns": {"u": "energy.power[0]"}}
    harness = SourceHarness(server.url + "/rooms/{agent}/{column}", time="time", step=60, **settings)
    with harness.run_in_background():
        wait_for_log("subscribed")
        messages = [("rooms/room10/y", '{"time": 0, "value": 99}'), ("rooms/room1/y", "{oops")]
        for index in range(6):
            timestamp = f"2024-01-01T00:0{index}"
            messages += [
                ("rooms/room1/y", json.dumps({"time": f"{timestamp}:{second}Z", "value": index + second}))
                for second in (10, 30)
            ]
            messages += [("meters/a/room1", json.dumps({"time": f"{timestamp}:40Z", "energy": {"power": [-index]}}))]
        server.publish_message(messages)
        harness.wait_for_steps(5)
    assert harness.rows == [[index + 20, -index] for index in range(5)]
    assert harness.dropped == {"unreadable message": 1}


@system
def test_retained_bare_value_is_used_only_with_hold(server, wait_for_log):
    server.publish_message([("rooms/room1/y", "99"), ("rooms/room1/u", "ON")], retain=True)
    harness = SourceHarness(server.url + "/rooms/{agent}/{column}", step="100ms", hold={"u": "1h"})
    with harness.run_in_background():
        wait_for_log("subscribed")
        server.publish_message([("rooms/room1/y", "21.5")])
        wait_until(lambda: harness.rows, condition=lambda rows: [21.5, 1] in rows)
    assert 99 not in harness.first_column and harness.dropped == {"retained": 1}


@system
@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_readings_are_committed_once_across_agent_and_server_crashes(server, wait_for_log, version):
    harness = SourceHarness(f"{server.url}/rooms/{{agent}}?version={version}")
    with harness.run_in_background():
        wait_for_log("subscribed")
        server.publish_message(create_messages(0, 500))
        harness.wait_for_steps(200)
        server.stop()
        server.start()
        server.publish_message(create_messages(500, 1000))
        harness.wait_for_steps(700)
    server.publish_message(create_messages(1000, 3000))
    for is_committed in (False, True, False):  # the agent crashes before the commit, or before the acknowledgement
        with harness.open() as source:
            batch = source.read()
            if is_committed:
                harness.commit_batch(batch)
    server.stop()
    server.start()
    with harness.run_in_background():
        wait_until(lambda: harness.first_column, condition=lambda values: 2999 in values)
    assert harness.first_column == list(range(3000))
    assert set(harness.dropped) <= {"sent again"}


@system
def test_preview_does_not_consume_agent_messages(server, wait_for_log):
    harness = SourceHarness(server.url + "/rooms/{agent}?client_id=cofit-{agent}")
    with harness.run_in_background():
        wait_for_log("subscribed")
    preview = SourceHarness(harness.config.url)
    threading.Thread(target=lambda: preview.read_to_end(preview=5), daemon=True).start()
    wait_for_log("subscribed")
    server.publish_message(create_messages(0, 3))
    with harness.run_in_background():
        harness.wait_for_steps(3)
    wait_until(lambda: preview.ended)
    assert harness.first_column == [0, 1, 2] and set(preview.first_column) <= {0, 1, 2}


@system
def test_tls_and_credential_errors_are_diagnosed_until_connection_succeeds(tmp_path, monkeypatch, wait_for_log):
    certificate, key, passwords = (str(tmp_path / name) for name in ("cert.pem", "key.pem", "passwords"))
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, "ann", "sesame"], check=True)
    settings = [f"certfile {certificate}", f"keyfile {key}", f"password_file {passwords}"]

    def configure_credentials(client):
        client.tls_set(certificate)
        client.username_pw_set("ann", "sesame")

    with Mosquitto(tmp_path, *settings, anonymous=False) as server:
        with SourceHarness(f"mqtt://127.0.0.1:{server.port}/rooms/room1").run_in_background():
            wait_for_log("if the port is for TLS, write mqtts://")
        harness = SourceHarness(f"mqtts://127.0.0.1:{server.port}/rooms/room1")
        with harness.run_in_background():
            wait_for_log("; check COFIT_MQTT_CA")
        monkeypatch.setenv("COFIT_MQTT_CA", certificate)
        with harness.run_in_background():
            wait_for_log("check COFIT_MQTT_USERNAME")
        monkeypatch.setenv("COFIT_MQTT_USERNAME", "ann")
        monkeypatch.setenv("COFIT_MQTT_PASSWORD", "sesame")
        with harness.run_in_background():
            wait_for_log("subscribed")
            server.publish_message(create_messages(0, 2000), configure_client=configure_credentials)
            harness.wait_for_steps(2000)
    assert harness.first_column == list(range(2000))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mqtt://ann:sesame@127.0.0.1/a", "^mqtt://...@127.0.0.1: .*COFIT_MQTT_PASSWORD"),
        ("mqtt:///a", "no host"),
        ("mqtt://127.0.0.1:port/a", "write it like"),
        ("mqtt://127.0.0.1", "has no topic"),
        ("mqtt://127.0.0.1/{room}", "unknown field"),
        ("mqtt://127.0.0.1/a/#/b", "is not a topic"),
        ("mqtt://127.0.0.1/a?clientid=x", "did you mean 'client_id'"),
        ("mqtt://127.0.0.1/a/{column}", "set `step`"),
    ],
)
def test_invalid_url_is_rejected_before_connecting(url, message):
    with pytest.raises(InputError, match=message):
        SourceHarness(url).open()


@system
def test_connection_works_with_over_1024_open_descriptors(server, wait_for_log):
    """A process that hosts many agents has this many, and `select` fails for descriptors of 1,024 and above."""
    harness = SourceHarness(server.url + "/rooms/{agent}")
    with ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with ExitStack() as open_files:
            for _ in range(1100):
                open_files.enter_context(open(os.devnull))
            stack.enter_context(harness.run_in_background())
            wait_for_log("subscribed")
        server.publish_message(create_messages(0, 50))
        harness.wait_for_steps(50)
    assert harness.first_column == list(range(50))
