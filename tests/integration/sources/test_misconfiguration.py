"""Common configuration errors of live sources, and the messages that diagnose them."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import zmq

from cofit.agent.sources.connectors import live, zeromq
from cofit.common.errors import InputError

from support.infrastructure.mosquitto import Mosquitto, find_free_port
from support.processes import wait_until
from support.source_harness import SourceHarness, read_source, wait_for_log_text


def assert_logs(harness, caplog, text):
    with harness.run_in_background():
        wait_for_log_text(caplog, text)


@pytest.fixture
def endpoint():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401 if self.path == "/private" else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": {"items": [{"y": 1, "u": 2}]}}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/private", "Unauthorized; check COFIT_HTTP_AUTHORIZATION"),
        ("/#data.item", "in place of 'item', did you mean 'items'?"),
        ("/", "end the URL with #data.items;"),
        ("/#data", "end the URL with #data.items;"),
    ],
)
def test_poll_error_is_diagnosed(endpoint, caplog, path, message):
    assert_logs(SourceHarness(endpoint + path, poll=60), caplog, message)


def test_download_error_is_diagnosed(endpoint, caplog):
    with pytest.raises(InputError, match="check COFIT_HTTP_AUTHORIZATION"):
        read_source(endpoint + "/private")
    with pytest.raises(InputError, match="no column 'y'"):
        read_source(endpoint + "/#data.items")
    assert "#data.items is ignored without `poll`" in caplog.text


def test_preview_logs_column_without_values(tmp_path, caplog):
    (tmp_path / "meter.py").write_text("def read():\n    yield {'y': 1, 'power': 2}\n")
    url = f"python:{tmp_path / 'meter.py'}:read"
    SourceHarness(url, columns={"u": "power"}).read_to_end(preview=600)
    assert "no value" not in caplog.text
    SourceHarness(url).read_to_end(preview=600)
    assert caplog.text.count("no value of 'u' so far; check the source's names against `columns`") == 1


def test_unreachable_publisher_is_logged(monkeypatch, caplog):
    monkeypatch.delenv(zeromq.KEYS_VARIABLE, raising=False)
    monkeypatch.setattr(live, "MISSING_COLUMN_TIMEOUT", 0.01)
    assert_logs(
        SourceHarness(f"zmq+sub://127.0.0.1:{find_free_port()}"), caplog, "'y', 'u' so far; no publisher answers"
    )


@pytest.mark.system
def test_mqtt_logs_idle_topic_and_suggests_timestamp_key(tmp_path, caplog):
    with Mosquitto(tmp_path) as server:
        server.publish_message([("rooms/y", '{"time": 60, "value": 1}')], retain=True)
        harness = SourceHarness(server.url + "/rooms/{column}", time="times", topics={"u": "rof"})
        with harness.run_in_background() as source:
            wait_for_log_text(caplog, "no 'times'; did you mean 'time'?")
            source.missing_column_deadline = 0
            wait_for_log_text(caplog, "no message was received on 'rof'; check the topic")


@pytest.fixture
def create_socket():
    with zmq.Context() as context, ExitStack() as sockets:
        context.linger = 0
        yield lambda socket_type: sockets.enter_context(context.socket(socket_type))


@pytest.fixture
def key_pairs(tmp_path, monkeypatch):
    """The (public, secret) keys by name. The agent's key directory trusts `known`."""
    key_pairs = {name: zmq.curve_keypair() for name in ("agent", "known", "unknown")}
    (tmp_path / "enrolled").mkdir()
    (tmp_path / "secret.key").write_bytes(key_pairs["agent"][1])
    for file_name in ("publisher.pub", "enrolled/known.pub"):
        (tmp_path / file_name).write_bytes(key_pairs["known"][0])
    monkeypatch.setenv(zeromq.KEYS_VARIABLE, str(tmp_path))
    return key_pairs


@pytest.mark.parametrize(
    ("key_name", "server_key_name", "message"),
    [
        ("unknown", "agent", "a sender's key is not enrolled"),
        ("known", "unknown", "must use CURVE, with the server key {}"),
        (None, None, "must use CURVE, with the server key {}"),
    ],
)
def test_listener_diagnoses_wrong_sender_key(create_socket, key_pairs, caplog, key_name, server_key_name, message):
    address, sender = f"127.0.0.1:{find_free_port()}", create_socket(zmq.PUSH)
    if key_name:
        sender.curve_publickey, sender.curve_secretkey, sender.curve_serverkey = (
            *key_pairs[key_name],
            key_pairs[server_key_name][0],
        )
    sender.connect(f"tcp://{address}")
    assert_logs(SourceHarness(f"zmq+pull://{address}"), caplog, message.format(key_pairs["agent"][0].decode()))


@pytest.mark.parametrize(
    ("key_name", "has_keys", "message"),
    [
        ("unknown", True, "must be a CURVE server, with its public key in"),
        (None, True, "must be a CURVE server, with its public key in"),
        ("known", False, "if it uses CURVE, set COFIT_ZMQ_KEYS"),
    ],
)
def test_subscriber_diagnoses_wrong_publisher_key(
    create_socket, key_pairs, monkeypatch, caplog, key_name, has_keys, message
):
    address, publisher = f"127.0.0.1:{find_free_port()}", create_socket(zmq.PUB)
    if key_name:
        publisher.curve_server, publisher.curve_secretkey = True, key_pairs[key_name][1]
    if not has_keys:
        monkeypatch.delenv(zeromq.KEYS_VARIABLE)
    publisher.bind(f"tcp://{address}")
    assert_logs(SourceHarness(f"zmq+sub://{address}"), caplog, message)


def test_connected_subscriber_without_messages_suggests_checking_topic(create_socket, monkeypatch):
    monkeypatch.delenv(zeromq.KEYS_VARIABLE, raising=False)
    address, publisher = f"127.0.0.1:{find_free_port()}", create_socket(zmq.PUB)
    publisher.bind(f"tcp://{address}")
    with SourceHarness(f"zmq+sub://{address}/hal").run_in_background() as source:
        wait_until(
            source.feed.get_diagnostic_hint,
            condition=lambda hint: "nothing on this topic" in hint,
            description="the hint names the topic",
        )


@pytest.mark.parametrize("file_name", ["secret.key", "publisher.pub"])
def test_missing_key_file_error_names_environment_variable(key_pairs, tmp_path, file_name):
    (tmp_path / file_name).unlink()
    with pytest.raises(InputError, match=f"{file_name}: can't be read; COFIT_ZMQ_KEYS must name"):
        SourceHarness("zmq+sub://127.0.0.1:1").open()
