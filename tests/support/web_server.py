"""Serves a broker over HTTP, with in-process agents on a virtual clock."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest

from cofit.agent.core.state_machine import Agent
from cofit.broker.core.effects import Evict
from cofit.broker.core.state_machine import Broker
from cofit.broker.web import WebServer
from cofit.common.config.network_file import NetworkFile
from cofit.common.readings import Readings
from cofit.runners.in_process import InProcessNetwork

from support.array_source import ArraySource

TOKEN = "open-sesame"
READ_PATHS = ["/", "/static/app.js", "/healthz", "/metrics", "/api/state", "/api/view", "/api/join"]
TRUTH = {"a": 2.0, "b": -1.0, "beyond": 0.5}


class ReportingNetwork(InProcessNetwork):
    """An in-process network that drops all messages from and to the agents in `silenced`."""

    def __init__(self, broker):
        super().__init__(broker)
        self.silenced = set()

    def make_agent(self, identity, welcome, source, journal):
        return Agent(identity, welcome, source.metadata, journal.load())

    def transmit_message(self, sender, receiver, action, *arguments):
        if not {sender, receiver} & self.silenced:
            super().transmit_message(sender, receiver, action, *arguments)

    def run_for(self, seconds):
        end_time = self.now + seconds
        self.run(until=lambda: self.now >= end_time)


def generate_readings(site_index, step_count=2000):
    """Return columns y, a, b with y = 2a - b + noise.

    At site 0, b is constant, so that site can't identify the model.
    """
    generator = np.random.default_rng(site_index)
    inputs = generator.normal(size=(step_count, 2)) * [1, site_index > 0]
    return np.column_stack([inputs @ [2, -1] + 0.1 * generator.normal(size=step_count), inputs])


def create_network(names=("north", "south", "west"), truth=TRUTH, values=generate_readings, **network_settings):
    """Return a network that has not run yet. A round takes one second and learns ten steps."""
    model = {"outputs": ["y"], "inputs": ["a", "b"], "kind": "linear"}
    settings = {"period": 1, "steps_per_round": 10, **network_settings}
    tables = {"model": model, "network": settings, "agents": {name: {} for name in names}}
    network = ReportingNetwork(Broker(NetworkFile.model_validate(tables | {"truth": {"y": truth} if truth else {}})))
    for site_index, name in enumerate(names):
        table = values(site_index)
        network.start(name, ArraySource(Readings(np.arange(len(table)), table)))
    return network


class ServedNetwork:
    """A WebServer for `network` on `loop`, which runs in another thread."""

    def __init__(self, network, loop, port, options):
        self.network, self._loop = network, loop
        self.dropped = Counter()
        defaults = {"evict": self._evict_agent, "zmq_port": 5570, "token": TOKEN, "open_reads": True}
        self.web = WebServer(network.broker, dropped=self.dropped, **defaults | options)
        network.on_notice = self.web.record_notice
        self.url = self.wait(self.web.start("127.0.0.1", port))

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def run_for(self, seconds):
        """Advance the network by `seconds` in the server's thread, so that no request sees a partial update."""

        async def run():
            self.network.run_for(seconds)

        self.wait(run())

    def _evict_agent(self, name, undo):
        self.network.deliver_to_broker(Evict(name, undo))


@contextmanager
def serve_network(network, port=0, **options):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        served = ServedNetwork(network, loop, port, options)
        try:
            yield served
        finally:
            served.wait(served.web.close())
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def send_request(served, path, body=None, headers=None):
    """Return the status, body and headers of the response. The request is a POST if it has a `body`."""
    connection = HTTPConnection(urlsplit(served.url).netloc, timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    with connection.getresponse() as response:
        result = response.status, response.read().decode(), response.headers
    connection.close()
    return result


def fetch_json(served, path):
    status, text, _ = send_request(served, path)
    assert status == 200, text
    return json.loads(text, parse_constant=pytest.fail)
