"""Publish and subscribe between agents, with one topic and one bounded queue per subscriber."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Collection

import zmq

from cofit.common.address import Address
from cofit.common.errors import InputError
from cofit.common.limits import MAX_AGENTS, MAX_MATRIX_MESSAGE
from cofit.common.network.keys import Keys
from cofit.common.network.sockets.base import Socket, SocketContext

_MAX_QUEUED_MESSAGES, _MAX_QUEUED_BYTES = 256, 16 << 20
_RETRY_INTERVAL = 0.005  # seconds


class Publisher:
    """Sends each message to one subscriber's topic, and queues it until that subscriber is connected and ready."""

    def __init__(self, context: SocketContext, address: Address, keys: Keys | None, dropped: Counter[str]) -> None:
        self._context, self._keys, self._dropped = context, keys, dropped
        self._queues: dict[bytes, deque[bytes]] = {}
        self._subscribed_topics: set[bytes] = set()
        self._allowed_keys: Collection[str] = ()
        self._retry_timer: asyncio.TimerHandle | None = None
        self.address = self._bind_socket(address)

    def set_recipients(self, topics: Collection[bytes], keys: Collection[str]) -> None:
        """Replace the `topics` that have a queue, and the public `keys` that may connect."""
        self._queues = {topic: self._queues.get(topic) or deque() for topic in topics}
        self._allowed_keys = keys
        self._socket.set_allowed_keys(keys)

    def disconnect_subscribers(self) -> None:
        """Close all connections, since ZeroMQ can't close a single one. Subscribers with allowed keys reconnect."""
        self._socket.close()
        self._subscribed_topics.clear()
        self._rebind_socket()

    def send(self, topic: bytes, message: bytes) -> None:
        """Send or queue `message` for `topic`. A full queue drops its oldest messages and counts them as "unsent"."""
        queue, frame = self._queues.get(topic), topic + message
        if queue is None or (not queue and topic in self._subscribed_topics and self._socket.send(frame)):
            return
        queue.append(frame)
        while len(queue) > _MAX_QUEUED_MESSAGES or (len(queue) > 4 and sum(map(len, queue)) > _MAX_QUEUED_BYTES):
            queue.popleft()
            self._dropped["unsent"] += 1
        self._flush_queues()

    def discard_pending(self, topic: bytes) -> None:
        """Drop the messages queued for `topic`, and count them as "unsent"."""
        if queue := self._queues.get(topic):
            self._dropped["unsent"] += len(queue)
            queue.clear()

    def close(self) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
        self._subscribed_topics.clear()
        self._socket.close()

    def _bind_socket(self, address: Address) -> Address:
        self._socket = Socket(
            self._context, zmq.XPUB, self._receive_subscription, max_message_bytes=4096, dropped=self._dropped
        )
        self._socket.raw.xpub_verbose = self._socket.raw.xpub_nodrop = 1
        self._socket.allowed_keys = self._allowed_keys
        try:
            return self._socket.bind(address, self._keys)
        except InputError:
            self._socket.close()
            raise

    def _rebind_socket(self) -> None:
        try:
            self._bind_socket(self.address)
        except InputError:  # libzmq releases the port asynchronously
            self._retry_timer = self._context.loop.call_later(_RETRY_INTERVAL, self._rebind_socket)

    def _receive_subscription(self, raw: zmq.Socket[bytes]) -> None:
        frame = raw.recv()
        if frame[:1] == b"\0":
            self._subscribed_topics.discard(frame[1:])
        elif frame[:1] == b"\1" and len(self._subscribed_topics) < 4 * MAX_AGENTS:
            self._subscribed_topics.add(frame[1:])
            self._flush_queues()

    def _flush_queues(self) -> None:
        """Send queued messages to subscribed topics, and schedule a retry if the socket's queue is full."""
        has_backlog = False
        for topic, queue in self._queues.items():
            if topic in self._subscribed_topics:
                while queue and self._socket.send(queue[0]):
                    queue.popleft()
                has_backlog |= bool(queue)
        if has_backlog and not (self._retry_timer and self._retry_timer.when() > self._context.loop.time()):
            self._retry_timer = self._context.loop.call_later(_RETRY_INTERVAL, self._retry_flush)

    def _retry_flush(self) -> None:
        self._retry_timer = None
        self._flush_queues()


def encode_topic(incarnation: str) -> bytes:
    """Return the topic of `incarnation`, terminated by NUL because ZeroMQ matches topics by prefix."""
    return incarnation.encode() + b"\0"


def create_subscriber(context: SocketContext, topic: bytes, receive: Callable[[memoryview], None]) -> Socket:
    """Return a SUB socket for one publisher, which passes each message on `topic` to `receive`.

    Close it to end the subscription: `disconnect` and ZMTP heartbeats on a SUB socket can abort the process.
    """

    def receive_frame(raw: zmq.Socket[bytes]) -> None:
        receive(memoryview(raw.recv())[len(topic) :])

    socket = Socket(context, zmq.SUB, receive_frame, max_message_bytes=MAX_MATRIX_MESSAGE)
    socket.raw.subscribe(topic)
    return socket
