"""The ZeroMQ sources, on loopback sockets."""

import itertools

import pytest
import zmq

from cofit.agent.sources.connectors import zeromq
from cofit.common.errors import InputError

from support.infrastructure.mosquitto import find_free_port
from support.processes import wait_until
from support.source_harness import SourceHarness


@pytest.fixture
def address(monkeypatch):
    monkeypatch.delenv(zeromq.KEYS_VARIABLE, raising=False)
    return f"127.0.0.1:{find_free_port()}"


@pytest.fixture
def create_socket():
    context, sockets = zmq.Context(), []

    def create_socket(socket_type, **options):
        sockets.append(context.socket(socket_type))
        for name, value in ({"rcvtimeo": 60_000, "sndtimeo": 60_000, "linger": 0} | options).items():
            setattr(sockets[-1], name, value)
        return sockets[-1]

    yield create_socket
    context.destroy(0)


@pytest.fixture
def agent_keys(tmp_path, monkeypatch, address):
    """The agent's key directory and its public key."""
    public, secret = zmq.curve_keypair()
    (tmp_path / "secret.key").write_bytes(secret)
    (tmp_path / "enrolled").mkdir()
    monkeypatch.setenv(zeromq.KEYS_VARIABLE, str(tmp_path))
    return tmp_path, public


def test_subscriber_ignores_topics_that_share_a_prefix(create_socket, address):
    (publisher := create_socket(zmq.XPUB)).bind(f"tcp://{address}")
    harness = SourceHarness(f"zmq+sub://{address}/{{agent}}")
    with harness.run_in_background():
        assert publisher.recv() == b"\1room1"
        publisher.send_multipart([b"room1", b'{"y": 1, "u": 0}'])
        publisher.send_multipart([b"room10", b'{"y": 99}'])
        for frame in (b'room10 {"y": 99}', b'room1 {"y": 2}', b"room1 {oops", b'room1/air [{"y": 3}]'):
            publisher.send(frame)
        harness.wait_for_steps(3)
    assert (harness.first_column, harness.dropped) == ([1, 2, 3], {"unreadable message": 1})


def test_subscriber_is_replaced_after_protocol_error(create_socket, address, monkeypatch):
    monkeypatch.setattr(zeromq, "IDLE_TIMEOUT", 0.3)
    monkeypatch.setattr(zeromq, "MAX_MESSAGE_BYTES", 100)
    (publisher := create_socket(zmq.XPUB, xpub_verbose=1)).bind(f"tcp://{address}")
    harness, counter = SourceHarness(f"zmq+sub://{address}"), itertools.count()
    with harness.run_in_background():
        publisher.recv()
        publisher.send(b" " * 200)  # a protocol error, after which a socket never reconnects
        wait_until(lambda: publisher.send_json({"y": next(counter)}) or harness.steps)
        for _ in range(3):  # replacing an idle subscriber neither loses nor repeats a message
            while publisher.poll(0):
                publisher.recv()
            wait_until(publisher.recv, condition=lambda frame: frame == b"\1", description="a new subscription")
            publisher.send_json({"y": (last_value := next(counter))})
        wait_until(lambda: harness.first_column[-1], condition=lambda value: value == last_value)
    assert harness.first_column == list(range(int(harness.first_column[0]), last_value + 1))


def test_pull_receives_entire_burst(create_socket, address):
    (sender := create_socket(zmq.PUSH)).connect(f"tcp://{address}")
    harness = SourceHarness(f"zmq+pull://{address}")
    with harness.run_in_background():
        for index in range(3000):
            sender.send_json({"y": index, "u": 1})
        harness.wait_for_steps(3000)
        with pytest.raises(InputError, match="Address already in use; choose another address"):
            SourceHarness(harness.config.url).read_to_end()
        assert not SourceHarness(harness.config.url).read_to_end(preview=60).steps
    assert harness.first_column == list(range(3000))


def test_reply_waits_for_commit(create_socket, address):
    (sender := create_socket(zmq.REQ)).connect(f"tcp://{address}")
    with SourceHarness(f"zmq+rep://{address}").open() as source:
        sender.send_json({"y": 1, "u": 2})
        assert source.read().readings.values.tolist() == [[1, 2]]
        assert not sender.poll(300)
        (second_sender := create_socket(zmq.REQ)).connect(f"tcp://{address}")
        second_sender.send_json({"y": "warm"})
        assert "'warm' is not a number" in second_sender.recv_json()["error"]
        second_sender.send_json({"y": 3})
        source.read()
        assert sender.recv_json() == {"committed": 1}


@pytest.mark.parametrize("mode", ["sub", "pull", "rep"])
def test_address_off_loopback_requires_keys(address, mode):
    with pytest.raises(InputError, match="must be encrypted; set COFIT_ZMQ_KEYS"):
        SourceHarness(f"zmq+{mode}://0.0.0.0:0").open()


def test_listener_accepts_only_enrolled_senders(create_socket, address, agent_keys):
    directory, server_key = agent_keys
    harness = SourceHarness(f"zmq+pull://{address}")
    with pytest.raises(InputError, match="no sender may connect"):
        harness.open()
    key_pairs = {name: zmq.curve_keypair() for name in ("meter", "unknown")}
    (directory / "enrolled" / "meter.pub").write_bytes(key_pairs["meter"][0] + b"\n")
    senders = {
        name: create_socket(zmq.PUSH, curve_serverkey=server_key, curve_publickey=public, curve_secretkey=secret)
        for name, (public, secret) in key_pairs.items()
    } | {"plain": create_socket(zmq.PUSH)}
    for name, sender in senders.items():
        sender.connect(f"tcp://{address}")
        sender.send_json({"y": 1 if name == "meter" else 99})
    with harness.run_in_background():
        harness.wait_for_steps(1)
        (directory / "enrolled" / "meter.pub").unlink()
        wait_until(lambda: senders["meter"].send_json({"y": 1}) or harness.dropped["revoked key"])
    assert set(harness.first_column) == {1}


def test_subscriber_accepts_only_pinned_publisher(create_socket, address, agent_keys):
    public, secret = zmq.curve_keypair()
    (publisher := create_socket(zmq.XPUB, curve_server=True, curve_secretkey=secret)).bind(f"tcp://{address}")
    harness = SourceHarness(f"zmq+sub://{address}")
    (agent_keys[0] / "publisher.pub").write_bytes(zmq.curve_keypair()[0])
    with harness.run_in_background():
        assert not publisher.poll(400)
    (agent_keys[0] / "publisher.pub").write_bytes(public)
    with harness.run_in_background():
        publisher.recv()
        publisher.send_json({"y": 1})
        harness.wait_for_steps(1)
