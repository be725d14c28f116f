"""ZeroMQ sockets and publishers on loopback."""

import asyncio
import inspect
import time
from collections import Counter

import pytest
import zmq

from cofit.common.address import Address
from cofit.common.errors import InputError
from cofit.common.network.sockets import Publisher, Socket, SocketContext, create_subscriber, encode_topic

ANY_PORT = Address("127.0.0.1", 0)
AGENT1_TOPIC, AGENT10_TOPIC = encode_topic("agent1"), encode_topic("agent10")


@pytest.fixture
async def context():
    yield (context := SocketContext())
    context.close()


@pytest.fixture
async def publisher(context):
    publisher = Publisher(context, ANY_PORT, None, dropped := Counter())
    publisher.set_recipients([AGENT1_TOPIC, AGENT10_TOPIC], [])
    publisher.dropped = dropped
    yield publisher
    publisher.close()


def connect_subscriber(context, publisher, topic):
    received = []
    socket = create_subscriber(context, topic, lambda data: received.append(bytes(data)))
    socket.connect(publisher.address, None, None)
    return received, socket


async def poll_until(probe, *, condition=bool, timeout=60):
    """Like `wait_until`, but lets the event loop run between calls of `probe`."""
    deadline = time.monotonic() + timeout
    while not condition(value := probe()):
        if time.monotonic() > deadline:
            description = inspect.getsource(probe).strip()
            raise TimeoutError(f"{description} was not met within timeout={timeout} s; last value: {value!r}")
        await asyncio.sleep(0.002)


async def test_messages_sent_before_subscription_arrive_in_order(context, publisher):
    sent = [b"%d" % index for index in range(200)]  # far above the high-water mark
    for message in sent:
        publisher.send(AGENT1_TOPIC, message)
    received, _ = connect_subscriber(context, publisher, AGENT1_TOPIC)
    await poll_until(lambda: len(received), condition=lambda count: count == len(sent))
    assert received == sent


async def test_topic_prefix_does_not_match_longer_topic(context, publisher):
    (agent1_messages, _), (agent10_messages, _) = (
        connect_subscriber(context, publisher, AGENT1_TOPIC),
        connect_subscriber(context, publisher, AGENT10_TOPIC),
    )
    publisher.send(AGENT10_TOPIC, b"ten")
    await poll_until(lambda: agent10_messages)
    publisher.send(AGENT1_TOPIC, b"one")
    await poll_until(lambda: agent1_messages)
    assert (agent1_messages, agent10_messages) == ([b"one"], [b"ten"])


async def test_stalled_subscriber_causes_counted_drops_without_blocking_others(context, publisher):
    with context.context.socket(zmq.SUB) as stalled_socket:
        stalled_socket.rcvhwm, stalled_socket.linger = 1, 0
        stalled_socket.subscribe(AGENT10_TOPIC)
        stalled_socket.connect(str(publisher.address))
        publisher.send(AGENT10_TOPIC, b"")
        await poll_until(lambda: stalled_socket.poll(0))
        received, _ = connect_subscriber(context, publisher, AGENT1_TOPIC)
        for index in range(200):
            publisher.send(AGENT10_TOPIC, bytes(1 << 20))
            publisher.send(AGENT1_TOPIC, b"%d" % index)
        await poll_until(lambda: len(received), condition=lambda count: count == 200)
        assert publisher.dropped["unsent"] > 130  # fewer than 70 of the 200 MB are buffered


async def test_discarded_messages_are_counted_and_not_delivered(context, publisher):
    publisher.send(AGENT1_TOPIC, b"stale")
    publisher.discard_pending(AGENT1_TOPIC)
    publisher.send(AGENT1_TOPIC, b"fresh")
    received, _ = connect_subscriber(context, publisher, AGENT1_TOPIC)
    await poll_until(lambda: received)
    assert received == [b"fresh"] and publisher.dropped == {"unsent": 1}


async def test_draining_a_busy_socket_yields_to_other_tasks(context):
    received = []
    pull = Socket(context, zmq.PULL, lambda raw: received.append(raw.recv()), high_water=0)
    pull.raw.bind("inproc://busy")
    with context.context.socket(zmq.PUSH) as push:
        push.connect("inproc://busy")
        for _ in range(900):
            push.send(b"")
        observed_counts = {0}
        while len(received) < 900:
            await asyncio.sleep(0)
            observed_counts.add(len(received))
    assert len(observed_counts) > 20


async def test_subscribers_reconnect_after_disconnect(context, publisher):
    received, _ = connect_subscriber(context, publisher, AGENT1_TOPIC)
    publisher.send(AGENT1_TOPIC, b"before")
    await poll_until(lambda: received)
    publisher.disconnect_subscribers()
    publisher.send(AGENT1_TOPIC, b"after")
    await poll_until(lambda: len(received), condition=lambda count: count == 2)
    assert received == [b"before", b"after"]


async def test_oversized_message_is_not_delivered(context):
    received = []
    pull = Socket(context, zmq.PULL, lambda raw: received.append(len(raw.recv())), max_message_bytes=1000)
    address = pull.bind(ANY_PORT, None)
    with context.context.socket(zmq.PUSH) as push, push.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        push.linger = 0
        push.connect(str(address))
        push.send(bytes(1001))
        await poll_until(lambda: monitor.poll(0))
        push.disable_monitor()
    with context.context.socket(zmq.PUSH) as push:
        push.linger = 5000
        push.connect(str(address))
        push.send(bytes(1000))
    await poll_until(lambda: received)
    assert received == [1000]


async def test_binding_off_loopback_requires_keys(context):
    with pytest.raises(InputError, match="cofit keys"):
        Publisher(context, Address.from_string("tcp://*:*"), None, Counter())
