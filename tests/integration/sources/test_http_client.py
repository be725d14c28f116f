"""Downloaded tables and polled HTTP endpoints."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cofit.agent.sources.connectors import tables
from cofit.common.errors import InputError

from support.processes import wait_until
from support.source_harness import SourceHarness, read_source

HEADER = "t,y,u\n"


def format_csv_lines(start, stop):
    return "".join(f"{60 * index},{index},1\n" for index in range(start, stop))


@contextmanager
def serve_http(create_response):
    """Serve GET requests on loopback with `create_response(request)`, which returns (status, body, headers)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = create_response(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_table_is_downloaded_from_url():
    pages = {
        "/room1.csv?key=k": (200, HEADER + format_csv_lines(0, 9), {}),
        "/cut": (200, HEADER, {"Content-Length": 99}),
    }
    with serve_http(lambda request: pages.get(request.path, (404, "", {}))) as url:
        assert read_source(url + "/{agent}.csv?key=k", time="t").first_column == list(range(9))
        with pytest.raises(InputError, match="truncated"):
            read_source(url + "/cut")
        with pytest.raises(InputError, match=r"/other: Not Found"):
            read_source(url + "/other?key=secret")


def test_download_is_not_cached_and_survives_concurrent_download(monkeypatch):
    def open_after_another(config, path, label):
        monkeypatch.undo()
        read_source(url + "/other")
        return tables.open_table(config, path, label)

    row_counts = iter([2, 3, 4, 5])
    with serve_http(lambda _: (200, HEADER + format_csv_lines(0, next(row_counts)), {})) as url:
        monkeypatch.setattr(tables, "open_table", open_after_another)
        assert [len(read_source(url).steps) for _ in range(3)] == [2, 4, 5]


def test_polling_retries_errors_and_deduplicates_timestamps(monkeypatch):
    monkeypatch.setenv("COFIT_HTTP_AUTHORIZATION", "Bearer sesame")
    end_index, statuses = [5], []

    def create_response(request):
        assert request.headers["Authorization"] == "Bearer sesame"
        recent = [{"t": 60 * index, "y": index, "u": 1} for index in range(end_index[0] - 5, end_index[0])]
        is_unchanged = request.headers["If-None-Match"] == f'"{end_index[0]}"'
        statuses.append(503 if len(statuses) == 2 else 304 if is_unchanged else 200)
        return statuses[-1], "" if is_unchanged else json.dumps({"data": recent}), {"ETag": f'"{end_index[0]}"'}

    with serve_http(create_response) as url:
        harness = SourceHarness(url + "/latest#data", poll="20ms", time="t", step=60)
        with harness.run_in_background():
            wait_until(
                lambda: statuses,
                condition=lambda _: statuses[-2:] == [304, 304] and 503 in statuses,
                description="a 503 and then two 304 responses",
            )
            end_index[0] = 8
            harness.wait_for_steps(7)
        end_index[0] = 12
        with harness.run_in_background():
            harness.wait_for_steps(11)
    assert harness.steps == harness.first_column == list(range(11))
    assert "late" not in harness.dropped
