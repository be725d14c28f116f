"""The HTTP push source."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from cofit.common.errors import InputError

from support.infrastructure.mosquitto import find_free_port
from support.processes import BackgroundCommand, wait_until
from support.source_harness import SourceHarness


def send_post(url, body, **headers):
    request = urllib.request.Request(url, body.encode(), {key.replace("_", "-"): text for key, text in headers.items()})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


@pytest.fixture
def push_source():
    address = f"127.0.0.1:{find_free_port()}/readings"
    return SourceHarness(f"push://{address}"), f"http://{address}"


def test_response_waits_for_commit(push_source):
    harness, url = push_source
    with ThreadPoolExecutor() as pool, harness.open() as source:
        response = pool.submit(send_post, url, '{"y": 1, "u": 2}')
        assert source.read().readings.values.tolist() == [[1, 2]]
        with pytest.raises(TimeoutError):
            response.result(0.3)
        pool.submit(source.read)
        assert response.result(60) == (200, '{"committed": 1}')


def test_valid_payloads_are_committed_and_invalid_requests_rejected(push_source):
    harness, url = push_source
    with harness.run_in_background():
        for body in ('[{"y": 1, "u": 0}, {"Y": 2}]', '{"y": 3, "u": 0}\n{"y": 4, "u": 0}', "y;u\n5,0;0\n"):
            assert send_post(url, body)[0] == 200
        for body, expected_message in (
            ('[{"y": 9}, {"y": "warm"}]', "'warm' is not a number"),
            ('{"temp": 9}', "has no 'y'"),
            ('{"y": 9', "not JSON"),
            ("[1, 2]", "not an object"),
            ("", "no readings"),
        ):
            status, text = send_post(url, body)
            assert status == 400 and expected_message in text
        assert send_post(url + "x", '{"y": 9}')[0] == 404
        assert send_post(url, '{"y": 9}', Origin="http://127.0.0.1")[0] == 403
        assert send_post(url, " " * (4 << 20) + '{"y": 9}')[0] == 413
        assert send_post(url, '{"y": 6}', Idempotency_Key="a")[0] == 200
        with pytest.raises(InputError, match="can't listen: Address already in use"):
            SourceHarness(harness.config.url).open()
        assert SourceHarness(harness.config.url).read_to_end(preview=60).steps == []
    with harness.run_in_background():
        assert send_post(url, '{"y": 6}', Idempotency_Key="a")[0] == 200
    assert harness.first_column == [1, 2, 3, 4, 5, 6]


def test_listening_off_loopback_requires_token(monkeypatch, push_source):
    monkeypatch.delenv("COFIT_PUSH_TOKEN", raising=False)
    with pytest.raises(InputError, match="set COFIT_PUSH_TOKEN"):
        SourceHarness("push://0.0.0.0:0").open()
    monkeypatch.setenv("COFIT_PUSH_TOKEN", "sesame")
    harness, url = push_source
    with harness.run_in_background():
        assert send_post(url, '{"y": 1}')[0] == send_post(url, '{"y": 2}', Authorization="Bearer sesam")[0] == 401
        assert send_post(url, '{"y": 3}', Authorization="Bearer sesame")[0] == 200
    assert harness.first_column == [3]


@pytest.mark.system
def test_acknowledged_readings_are_learned_once_across_agent_kills(tmp_path):
    port, rng = find_free_port(), np.random.default_rng(3)
    u = rng.normal(size=300)
    y = 2 * u + rng.normal(size=300)
    model = '[model]\noutputs = "y"\ninputs = "u"\nkind = "linear"\nguard = false\n[network]\nperiod = "100ms"\n'
    (tmp_path / "network.toml").write_text(model + f'[agents.a]\nsource = "push://127.0.0.1:{port}"')

    def is_accepted(index):
        with suppress(OSError):
            return (
                send_post(
                    f"http://127.0.0.1:{port}", json.dumps({"y": y[index], "u": u[index]}), Idempotency_Key=str(index)
                )[0]
                == 200
            )

    with BackgroundCommand("up", tmp_path / "network.toml", "--port", 0, "--state", tmp_path / "state") as up:
        for index in range(300):
            wait_until(partial(is_accepted, index), description=f"reading {index} is accepted")
            if index in (100, 200):
                threading.Timer(0.01, up.find_children()["a"].kill).start()
        agent = wait_until(
            lambda: up.fetch_agents().get("a"),
            condition=lambda agent: agent and agent["rows_used"] >= 300,
            description="agent a has used 300 rows",
        )
    assert agent["rows_used"] == 300
    assert agent["coefficients"]["y"]["u"] == pytest.approx(np.polyfit(u, y, 1)[0], rel=1e-9)
