"""Authorization, request validation and shutdown of the broker's web server."""

import json
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from cofit.common.errors import InputError

from support.processes import BackgroundCommand, run_cofit
from support.web_server import (
    READ_PATHS,
    TOKEN,
    create_network,
    fetch_json,
    generate_readings,
    send_request,
    serve_network,
)

BEARER_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def served():
    with serve_network(create_network()) as served:
        served.run_for(12)
        yield served


@pytest.mark.parametrize("path", ["/api/evict", "/api/kill", "/api/restart", "/api/session"])
def test_post_requires_token(path):
    commands = []
    with serve_network(create_network(), control=lambda *command: commands.append(command)) as served:
        cookie = send_request(served, "/api/session", b"", BEARER_HEADERS)[2]["Set-Cookie"].partition(";")[0]
        invalid_headers = [
            "",
            "Bearer",
            "Bearer wrong",
            f"Bearer {TOKEN}x",
            "Bearer é",
            f"Bearer {cookie.partition('=')[2]}",
        ]
        for headers in ({}, {"Cookie": cookie}, *({"Authorization": value} for value in invalid_headers)):
            assert send_request(served, f"{path}?token={TOKEN}", {"name": "west"}, headers)[0] == 401
        assert not commands
        assert not served.network.broker.evictions.names
        assert send_request(served, path, {"name": "west"}, BEARER_HEADERS)[0] == 200
        assert commands == ([(path.removeprefix("/api/"), "west")] if path in ("/api/kill", "/api/restart") else [])


def test_trailing_newline_in_token_is_ignored():
    with serve_network(create_network(), token=f"{TOKEN}\n") as served:
        assert send_request(served, "/api/evict", {"name": "west"}, BEARER_HEADERS)[0] == 200


def test_post_is_rejected_if_no_token_is_configured():
    with serve_network(create_network(), token=None) as served:
        for authorization in ("Bearer ", "Bearer None"):
            assert send_request(served, "/api/evict", {"name": "west"}, {"Authorization": authorization})[0] == 401


def test_closed_reads_require_token_or_cookie():
    with serve_network(create_network(), open_reads=False) as served:
        session = send_request(served, "/api/session", b"", BEARER_HEADERS)[2]["Set-Cookie"]
        assert "HttpOnly" in session
        assert TOKEN not in session
        cookie = session.partition(";")[0]
        for path in READ_PATHS:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": cookie[:-1]}):
                status, text, _ = send_request(served, path, headers=headers)
                assert (status, "north" in text) == (401, False)
            assert (
                send_request(served, path, headers=BEARER_HEADERS)[0]
                == send_request(served, path, headers={"Cookie": cookie})[0]
                == 200
            )
        assert send_request(served, "/nowhere")[0] == 401


@pytest.mark.parametrize(("flags", "expected_status"), [((), 401), (("--open-reads",), 200)])
def test_broker_off_loopback_closes_reads_by_default(flags, expected_status):
    with BackgroundCommand("broker", "demo:", "--host", "0.0.0.0", "--port", 0, *flags) as broker:
        assert {send_request(broker, path)[0] for path in READ_PATHS} == {expected_status}
        assert send_request(broker, "/api/evict", {"name": "agent-1"})[0] == 401
        assert run_cofit("status", "--broker", broker.url).stdout.startswith("waiting")  # using the stored token


def test_open_reads_require_token_for_untrusted_host(served):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:8080", "192.0.2.7"):
        assert send_request(served, "/api/state", headers={"Host": host})[0] == 200
    for host in ("rebind.example", "localhost.example:80", "127.0.0.1.example", "broker:8080", "["):
        for path in READ_PATHS:
            status, text, _ = send_request(served, path, headers={"Host": host})
            assert (status, "north" in text) == (200 if path in ("/healthz", "/api/join") else 403, False)
        assert send_request(served, "/api/state", headers={"Host": host} | BEARER_HEADERS)[0] == 200


def test_kill_route_is_absent_without_process_control(served):
    assert send_request(served, "/api/kill", {"name": "west"}, BEARER_HEADERS)[0] == 404
    assert fetch_json(served, "/api/view")["controls"] is False


@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        ({"name": "wets"}, 400, "did you mean 'west'"),
        ({"name": "west", "undo": "false"}, 400, "undo"),
        ({"name": "west", "udno": True}, 400, "udno"),
        ({}, 400, "name"),
        (b"name=west", 400, "JSON"),
        (b"\xff", 400, "JSON"),
        (b"[" * 4000, 400, "JSON"),
        (b" " * 5000, 413, "4096"),
    ],
    ids=range(8),
)
def test_invalid_eviction_returns_error_and_changes_nothing(body, status, expected_text):
    with serve_network(create_network()) as served:
        response = send_request(served, "/api/evict", body, BEARER_HEADERS)
        assert response[0] == status
        assert expected_text in json.loads(response[1])["error"]
        assert not served.network.broker.evictions.names


def test_only_dashboard_files_are_served(served):
    for path in ("/static/../server.py", "/static/..%2Fserver.py", "/static/%2Fetc%2Fpasswd", "/static/"):
        assert send_request(served, path)[0] == 404
    assert "default-src 'self'" in send_request(served, "/")[2]["Content-Security-Policy"]


def test_malformed_requests_are_ignored_without_logging(served, caplog):
    address = urlsplit(served.url)
    truncated_request = (
        f"POST /api/evict HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n\r\n{{"
    )
    for data in (
        b"\xff\0\0\0\0\0\0\0\1\x7f",
        b"GET /" + b"a" * 20_000 + b" HTTP/1.1\r\n\r\n",
        truncated_request.encode(),
    ):
        with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
            connection.sendall(data)
            assert fetch_json(served, "/healthz") == {"status": "ok"}
    assert fetch_json(served, "/healthz") == {"status": "ok"}
    assert not caplog.records


def test_port_conflict_error_names_port_flag(served):
    with pytest.raises(InputError, match="--port"), serve_network(create_network(), port=urlsplit(served.url).port):
        pass


def test_long_poll_receives_final_state_at_shutdown(monkeypatch):
    monkeypatch.setattr("cofit.broker.web.server.LONG_POLL_TIMEOUT", 600)
    network = create_network(values=lambda index: generate_readings(index, 100))

    async def finish_run():
        network.run(until=lambda: network.broker.progress.finished)
        await served.web.close()

    with serve_network(network) as served:
        poller = HTTPConnection(urlsplit(served.url).netloc, timeout=60)
        poller.request("GET", "/api/view?wait")
        for _ in range(3):  # after these, the server has read the long-poll request
            assert fetch_json(served, "/api/state")["phase"] == "waiting"
        served.wait(finish_run())
        view = json.load(poller.getresponse())
        poller.close()
    assert (view["phase"], view["history"]["step"][-1]) == ("finished", 100)


def test_close_ends_open_connections(served):
    address = urlsplit(served.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"
        served.wait(served.web.close())
        with connection.makefile("rb") as stream:
            assert stream.read().endswith(b'{"status":"ok"}')
