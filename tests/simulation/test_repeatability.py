"""A fault-free replay gives bit-identical results regardless of the latency of messages, reads and rebuilds."""

import random
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

import cofit
from cofit.agent.core.effects import ReadSource, RebuildMoments
from cofit.agent.core.events import PeerMessageReceived
from cofit.common.protocol.wire import decode, encode
from cofit.runners import fitting
from cofit.runners.in_process import InProcessNetwork

from support.faulty_sites import convert_to_tables, simulate_rooms
from support.textbook import simulate_site

ARMAX = {"kind": "armax", "order": "na=2,nb=2,nc=1"}
MODELS = [
    ARMAX,
    ARMAX | {"forgetting": 0.995},
    {"kind": "oe", "order": 2},
    {"order": 2, "loss": "huber"},
    {"order": "power:0.3", "capacity": 2, "loss": "huber"},
    {"order": "power:0.3", "capacity": 2, "gaps": "zero"},
    {"order": "power:0.4", "gaps": "drop"},
    {"order": "auto", "forgetting": 0.99},
]


class VariableLatencyNetwork(InProcessNetwork):
    """Like TCP, each link has its own latency, preserves order, and buffers messages until the receiver is ready."""

    def __init__(self, seed, broker):
        super().__init__(broker)
        self._random = random.Random(seed)
        self._delay = defaultdict(lambda: 10 ** self._random.uniform(-4, -0.5))
        self._busy_until = defaultdict(float)
        self._buffered_events = defaultdict(list)

    def transmit_message(self, sender, receiver, action, *arguments):
        link = sender, receiver
        arrival = self.now + self._delay[link] * self._random.expovariate(1)
        self._busy_until[link] = max(self._busy_until[link] + 1e-9, arrival)
        self.schedule_call(self._busy_until[link] - self.now, action, *arguments)

    def perform_effects(self, process, effects):
        for effect in effects:
            if isinstance(effect, ReadSource | RebuildMoments):
                self.transmit_message("disk", process.name, super().perform_effects, process, [effect])
            else:
                super().perform_effects(process, [effect])

    def deliver_to_agent(self, process, event):
        buffered = self._buffered_events[process]
        if isinstance(event, PeerMessageReceived) and process.agent.rounds is None:
            buffered.append(event)
            return
        super().deliver_to_agent(process, event)
        while buffered and process.agent.rounds:
            super().deliver_to_agent(process, buffered.pop(0))


def extract_estimates(result):
    keys = ("coefficients", "stderr", "intercept", "rmse")
    return {name: {key: agent[key] for key in keys} for name, agent in result.agents.items()}


@pytest.mark.parametrize("seed", range(24))
def test_replay_is_bit_identical_under_random_latency(seed, monkeypatch):
    choose_value = random.Random(seed).choice
    frames = simulate_site(choose_value([2, 3, 5, 6]), 240, seed=seed)
    frames = {name: frame[: choose_value([240, 240, 225, 150])] for name, frame in frames.items()}
    options = MODELS[seed % len(MODELS)] | {
        "outputs": "y",
        "inputs": ["u", "v"],
        "topology": choose_value(["exponential", "ring", "random", "complete"]),
        "steps_per_round": choose_value([3, 8, 20, 100]),
        "deadline": 30,
    }
    expected = extract_estimates(cofit.fit(frames, **options))
    monkeypatch.setattr(fitting, "InProcessNetwork", partial(VariableLatencyNetwork, seed))
    np.testing.assert_equal(extract_estimates(cofit.fit(frames, **options)), expected)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(2, 24))])
def test_replay_with_quarantine_is_bit_identical_under_random_latency(seed, monkeypatch):
    choose_value = random.Random(seed).choice
    sites = simulate_rooms(seed, choose_value([3, 5, 6]), row_count=600)
    sites["s00"][choose_value([0, 150, 250]) :, 1] *= 10
    options = {
        "outputs": "temp",
        "inputs": "power",
        "topology": choose_value(["exponential", "ring", "random", "complete"]),
        "steps_per_round": choose_value([3, 5]),
        "deadline": 30,
    } | choose_value([{"order": 2}, {"order": "power:0.3", "capacity": 2}, {"order": 1, "forgetting": 0.995}])
    expected = cofit.fit(convert_to_tables(sites), **options)
    assert expected.agents["s00"]["quarantined"]
    monkeypatch.setattr(fitting, "InProcessNetwork", partial(VariableLatencyNetwork, seed))
    np.testing.assert_equal(
        extract_estimates(cofit.fit(convert_to_tables(sites), **options)), extract_estimates(expected)
    )


class EncodingNetwork(InProcessNetwork):
    def deliver_to_agent(self, process, event):
        is_peer_message = isinstance(event, PeerMessageReceived)
        super().deliver_to_agent(
            process, PeerMessageReceived(event.sender, decode(encode(event.message))) if is_peer_message else event
        )


@pytest.mark.parametrize("seed", range(len(MODELS)))
def test_settled_agents_are_bit_identical_with_triangular_encoding(seed, monkeypatch):
    monkeypatch.setattr(fitting, "InProcessNetwork", EncodingNetwork)
    options = MODELS[seed] | {"outputs": "y", "inputs": ["u", "v"], "steps_per_round": 5}
    first, *others = cofit.fit(simulate_site(3, 60, seed=seed), **options).agents.values()
    for other in others:
        assert (other["coefficients"], other["stderr"]) == (first["coefficients"], first["stderr"])
