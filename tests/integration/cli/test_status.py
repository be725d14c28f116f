"""`cofit status`, `cofit evict` and `Client`."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from cofit.cli import main
from cofit.client import Client
from cofit.common.errors import InputError, RunError
from cofit.common.network.token import publish_token
from cofit.common.protocol.monitoring import Monitoring
from cofit.results.result import Result
from cofit.runners.supervisor import reserve_port

from support.processes import BackgroundCommand, wait_until
from support.web_server import TOKEN, create_network, generate_readings, serve_network


@pytest.fixture(autouse=True)
def isolated_token_storage(monkeypatch, tmp_path):
    monkeypatch.delenv("COFIT_TOKEN", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def invoke_cli(*arguments, **environment):
    return CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)


@contextmanager
def serve_fixed_response(status, headers=()):
    """Run an HTTP server that is not a broker, and yield (its URL, the requested paths)."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"<html>")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def test_status_shows_health_evictions_and_outlier_counts():
    def generate_readings_with_outlier(site_index):
        table = generate_readings(site_index)
        table[40, 1] += 1e30 * (site_index == 0)
        return table

    with serve_network(
        create_network(["[red]x[t-1]", "south", "west\x9b"], values=generate_readings_with_outlier)
    ) as served:
        served.run_for(10)
        Client(served.url, TOKEN).evict("south")
        served.network.silenced.add("west\x9b")
        served.run_for(8)
        heading, _, first, second, third, warning = invoke_cli("status", "--broker", served.url).stdout.splitlines()
        state = json.loads(invoke_cli("status", "--json", "--broker", served.url).stdout)
    agent = state["agents"]["[red]x[t-1]"]
    assert heading.startswith("running: 2 of 3 agents live")
    assert first.split()[:4] == ["[red]x[t-1]", "live", str(agent["round"]), str(agent["rows_used"])]
    assert second.split()[:3] == ["south", "live,", "evicted"]
    assert third.split()[:2] == ["west?", "down"]
    assert warning.strip() == "[red]x[t-1]: the guard set aside 1 reading of a"


def test_status_shows_delivery_backlog_and_replaces_control_characters():
    with serve_network(create_network()) as served:
        served.run_for(5)
        north = served.network.broker.members.by_name["north"]
        monitoring = Monitoring(alarms=["y\x9b2J drifts"], undelivered=1200)
        north.report = north.report.model_copy(update={"monitoring": monitoring})
        status_output, table = (
            invoke_cli("status", "--broker", served.url).stdout,
            str(Result(Client(served.url).state())),
        )
    assert "north: a destination is failing, with 1,200 records waiting" in status_output
    assert "y?2J drifts" in status_output and "y?2J drifts" in table


def test_status_does_not_wrap_or_truncate_piped_output():
    alarm = "y drifts " * 20 + "upward"
    with serve_network(create_network(["n" * 60, "south"])) as served:
        served.run_for(5)
        member = served.network.broker.members.by_name["south"]
        member.report = member.report.model_copy(update={"monitoring": Monitoring(alarms=[alarm])})
        lines = invoke_cli("status", "--broker", served.url, COLUMNS="20").stdout.splitlines()
    assert lines[2].startswith("n" * 60) and lines[-1] == f"south: alarm: {alarm}"


def test_evict_uses_local_token_file_and_supports_undo():
    with serve_network(create_network()) as served:
        broker = ("--broker", served.url)
        refused = invoke_cli("evict", "west", *broker)
        assert (refused.exit_code, "COFIT_TOKEN" in refused.stderr) == (2, True)
        assert "refused the token" in invoke_cli("evict", "west", *broker, COFIT_TOKEN="wrong").stderr
        with publish_token(TOKEN, urlsplit(served.url).port):
            assert invoke_cli("evict", "west", *broker).exit_code == 0
            assert served.network.broker.evictions.names == {"west"}
            unknown_name = invoke_cli("evict", "wets", *broker)
            assert (unknown_name.exit_code, "did you mean 'west'" in unknown_name.stderr) == (2, True)
        assert invoke_cli("evict", "west", "--undo", *broker, COFIT_TOKEN=TOKEN).exit_code == 0
        assert not served.network.broker.evictions.names


def test_client_accepts_url_without_scheme_or_with_token_fragment():
    with serve_network(create_network(), open_reads=False) as served:
        assert Client(f"{served.url}/#token={TOKEN}").fetch_socket_port() == 5570
        assert Client(served.url.removeprefix("http://"), TOKEN).fetch_socket_port() == 5570


def test_loopback_requests_bypass_proxy(monkeypatch):
    with serve_fixed_response(502) as (proxy, requested_paths), serve_network(create_network()) as served:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert Client(served.url, TOKEN).state()["phase"] == "waiting"
    assert not requested_paths


def test_client_does_not_follow_redirects():
    with (
        serve_fixed_response(302, [("Location", "/elsewhere")]) as (url, requested_paths),
        pytest.raises(RunError, match="302"),
    ):
        Client(url, TOKEN).state()
    assert requested_paths == ["/api/state"]


@pytest.mark.parametrize("status", [200, 404])
def test_non_broker_response_raises_run_error(status):
    with serve_fixed_response(status) as (url, _), pytest.raises(RunError, match="cofit broker"):
        Client(url).state()


@pytest.mark.parametrize("url", ["tcp://127.0.0.1:5570", "http://", "127.0.0.1:port", "a b", "http://[", "file:///x"])
def test_invalid_url_raises_input_error(url):
    with pytest.raises(InputError, match="not a broker's HTTP address"):
        Client(url)


def test_unreachable_broker_exits_with_status_1():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        invocation = invoke_cli("status", "--watch", "--broker", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert (invocation.exit_code, invocation.stdout) == (1, "")
    assert "no broker responds" in invocation.stderr


def test_watch_reconnects_after_broker_restart_and_exits_when_finished():
    network = create_network(values=lambda site_index: generate_readings(site_index, 100))
    network.run_for(3)
    with (
        reserve_port() as port,
        serve_network(network, port) as served,
        BackgroundCommand("status", "--watch", "--json", "--broker", served.url) as watcher,
    ):
        wait_until(lambda: watcher.output, description="the first state on stdout")
        served.wait(served.web.close())
        watcher.wait_for_log("no broker responds")
        network.run(until=lambda: network.broker.progress.finished)
        with serve_network(network, port):
            assert watcher.process.wait(90) == 0
        phases = [json.loads(line)["phase"] for line in watcher.output.splitlines()]
    assert (phases[0], phases[-1]) == ("running", "finished")
