"""Separately started brokers and agents, and peers that violate the protocol."""

from contextlib import ExitStack

import numpy as np
import pytest
import zmq

import cofit
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.limits import MAX_CONTROL_MESSAGE
from cofit.common.network.sockets import encode_topic
from cofit.common.protocol.messages import Evictions, Hello, Plan, Status, compute_fingerprint
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.protocol.wire import decode, encode
from cofit.runners.supervisor import reserve_port

from support.literal_algorithm import compute_distance
from support.messages import build_frame, build_update, compute_moments, split_message
from support.processes import BackgroundCommand, run_cofit, wait_until

MODEL = '[model]\noutputs = ["y"]\ninputs = ["u"]\norder = "power:0.3"\n'


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def data_directory(tmp_path):
    generator = np.random.default_rng(1)
    for name in "abc":
        u = generator.standard_normal(3000)
        y = np.convolve(u, 0.7 ** np.arange(20))[:3000] + 0.1 * generator.standard_normal(3000)
        np.savetxt(tmp_path / f"{name}.csv", np.c_[y, u], "%.6f", ",", header="y,u", comments="")
    return tmp_path


def start_broker(stack, data_directory, config_text=MODEL, *flags):
    (data_directory / "network.toml").write_text(config_text)
    return stack.enter_context(
        BackgroundCommand("broker", data_directory / "network.toml", "--port", 0, "--json", *flags)
    )


def start_agent(stack, data_directory, name, url):
    return stack.enter_context(
        BackgroundCommand("agent", "--broker", url, "--name", name, "--source", data_directory / f"{name}.csv")
    )


def test_agent_joins_after_model_growth(stack, data_directory):
    broker = start_broker(stack, data_directory, MODEL, "--period", "20ms", "--steps-per-round", 10, "--capacity", 2)
    start_agent(stack, data_directory, "a", broker.socket)
    start_agent(stack, data_directory, "b", broker.url)
    wait_until(lambda: broker.fetch_agents().get("b", {}).get("order", 0), condition=lambda order: order >= 5)
    start_agent(stack, data_directory, "c", broker.socket)
    pooled = cofit.fit([data_directory / f"{name}.csv" for name in "abc"], outputs="y", inputs="u", order="power:0.3")
    expected = {name: agent["coefficients"] for name, agent in pooled.agents.items()}

    def has_pooled_fit(agents):
        orders = [agent.get("order") for agent in agents.values()]
        return orders == [11] * 3 and compute_distance(agents, expected) < 1e-9

    wait_until(broker.fetch_agents, condition=has_pooled_fit, description="every agent has the pooled fit")


def test_listed_network_finishes_when_agent_starts_before_broker(stack, data_directory):
    address = f"tcp://127.0.0.1:{stack.enter_context(reserve_port())}"
    first_agent = start_agent(stack, data_directory, "a", address)
    first_agent.wait_for_log("still trying")
    broker = start_broker(stack, data_directory, MODEL + "[agents.a]\n[agents.b]\n", "--bind", address)
    second_agent = start_agent(stack, data_directory, "b", address)
    assert [agent["rows_used"] for agent in broker.wait_for_result()["agents"].values()] == [2999, 2999]
    assert (first_agent.process.wait(60), second_agent.process.wait(60)) == (0, 0)


def test_agent_joins_through_token_protected_dashboard_url(stack, data_directory, monkeypatch):
    monkeypatch.setenv("COFIT_TOKEN", "sesame")
    broker = start_broker(stack, data_directory, MODEL, "--host", "0.0.0.0")
    start_agent(stack, data_directory, "a", broker.url)
    monkeypatch.setenv("COFIT_TOKEN", "wrong")
    start_agent(stack, data_directory, "b", f"{broker.url}/#token=sesame")
    start_agent(stack, data_directory, "c", broker.url).wait_for_log("still trying; .* refused the token")
    broker.wait_for_log("a joined")
    broker.wait_for_log("b joined")


def open_socket(stack, socket_type):
    context = stack.enter_context(zmq.Context())
    socket = stack.enter_context(context.socket(socket_type))
    socket.linger, socket.rcvtimeo = 0, 60_000
    return socket


def build_status(model, **fields):
    empty_fields = {
        "offset": None,
        "plan": None,
        "final": None,
        "report": None,
        "evictions": Evictions(),
        "counters": {},
    }
    zero_fields = dict.fromkeys(["start_count", "has_run", "has_readings", "round", "step", "generation", "ended"], 0)
    identity_fields = {"name": "z", "incarnation": "z", "journal": "z", "address": "tcp://127.0.0.1:0", "model": model}
    return Status(**empty_fields | zero_fields | identity_fields | fields, source=SourceMetadata(length=3000))


def test_broker_refuses_other_version_or_model_with_reason(stack, data_directory):
    broker, dealer = start_broker(stack, data_directory), open_socket(stack, zmq.DEALER)
    dealer.connect(broker.socket)
    for data, reason in (
        (build_frame({"version": [2, 0], "type": "hello"}), "protocol version 2 is incompatible with version 1"),
        (encode(build_status("another")), "another model"),
        (b"\xff\x00", "truncated"),
    ):
        dealer.send(data)
        assert reason in decode(dealer.recv()).reason
        broker.wait_for_log(reason)
    oversized_sender = open_socket(stack, zmq.DEALER)
    oversized_sender.connect(broker.socket)
    oversized_sender.send(bytes(MAX_CONTROL_MESSAGE + 1))
    dealer.send(build_frame(split_message(Hello(name="z", incarnation="z"))[0] | {"version": [1, 9], "mood": "new"}))
    assert decode(dealer.recv()).model.order == "power:0.3"


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ({"version": [2, 0], "type": "refusal", "reason": "too old for me"}, "too old for me"),
        ({"version": [2, 0], "type": "welcome"}, "protocol version 2 is incompatible with version 1"),
    ],
)
def test_agent_logs_refusal_reason(stack, data_directory, response, reason):
    router = open_socket(stack, zmq.ROUTER)
    agent = start_agent(stack, data_directory, "a", f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}")
    router.send_multipart([router.recv_multipart()[0], build_frame(response)])
    assert agent.process.wait(60) == 2
    assert reason in agent.log
    assert "Traceback" not in agent.log


def test_invalid_peer_messages_are_counted_and_ignored(stack, data_directory):
    config_text = MODEL.replace('"power:0.3"', "1") + "[agents.a]\n[agents.z]\n"
    broker = start_broker(
        stack, data_directory, config_text, "--period", "20ms", "--deadline", 1, "--patience", 60, "--stay"
    )
    start_agent(stack, data_directory, "a", broker.socket)
    dealer, publisher = open_socket(stack, zmq.DEALER), open_socket(stack, zmq.XPUB)
    address = f"tcp://127.0.0.1:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
    dealer.connect(broker.socket)
    dealer.send(encode(Hello(name="z", incarnation="z")))
    model, plans = compute_fingerprint(decode(dealer.recv()).model), []

    def send_heartbeat():
        dealer.send(encode(build_status(model, address=address)))
        while dealer.poll(50):
            plans.extend(message for message in [decode(dealer.recv())] if isinstance(message, Plan) and message.peers)
        return plans and publisher.poll(0)

    wait_until(send_heartbeat)
    sender_fields = {"incarnation": "z", "model": model}
    header, body = split_message(build_update(**sender_fields))
    empty_update = encode(build_update(MomentAccumulator(1.0, "local").create_empty(3), **sender_fields, round=0))
    invalid_messages = {
        "malformed": [
            b"junk",
            encode(Hello(name="z", incarnation="z")),
            encode(build_update(compute_moments(np.eye(7)), **sender_fields)),
        ],
        "oversized": [build_frame(header | {"padding": bytes(MAX_CONTROL_MESSAGE)}, body)],
        "non-finite": [build_frame(header, body * np.nan)],
        "indefinite": [build_frame(header, -body)],
        "version": [build_frame(header | {"version": [2, 0]}, body)],
        "model": [build_frame(header | {"model": "another"}, body)],
        "stranger": [build_frame(header | {"incarnation": "an earlier incarnation"}, body)],
        "early": [build_frame(header | {"round": 1 << 50}, body)],
        "stale": [empty_update, empty_update],
    }
    for messages in invalid_messages.values():
        for message in messages:
            publisher.send(encode_topic(plans[-1].peers["a"].incarnation) + message)

    def fetch_counters():
        send_heartbeat()
        return broker.fetch_agents().get("a", {}).get("counters", {})

    def has_all_drops(counters):
        return (
            all(counters.get(f"dropped {reason}") for reason in invalid_messages) and counters["dropped malformed"] == 3
        )

    wait_until(fetch_counters, condition=has_all_drops, description="every drop reason is counted")
    local_fit = cofit.fit(data_directory / "a.csv", outputs="y", inputs="u", order=1).agents["a"]
    wait_until(
        lambda: broker.fetch_agents()["a"]["coefficients"]["y"],
        condition=lambda coefficients: coefficients == pytest.approx(local_fit["coefficients"]["y"], abs=1e-12),
    )


def test_agent_without_keys_binds_only_to_loopback(stack, data_directory):
    broker = start_broker(stack, data_directory)
    completed = run_cofit(
        "agent",
        "--broker",
        broker.socket,
        "--name",
        "a",
        "--source",
        data_directory / "a.csv",
        "--bind",
        "tcp://0.0.0.0:0",
    )
    assert completed.returncode == 2
    assert "cofit keys" in completed.stderr
