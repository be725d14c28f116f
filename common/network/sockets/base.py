"""Non-blocking ZeroMQ sockets that are drained from the event loop.

Every message is one frame, so the size limit applies to the whole message, and no socket is closed between frames.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import zmq

from cofit.common.address import Address
from cofit.common.errors import InputError
from cofit.common.limits import MAX_AGENTS, MAX_CONTROL_MESSAGE
from cofit.common.network.keys import Keys
from cofit.common.network.sockets.authenticator import ZapAuthenticator

# Plain integers, because arithmetic on pyzmq's enums costs more than a send.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_get_option = zmq.backend.Socket.get
_send = zmq.backend.Socket.send

_MAX_MESSAGES_PER_DRAIN = 32  # then other tasks run
_DEFAULT_HIGH_WATER_MARK = 16


class SocketContext:
    """The ZeroMQ context of a process, with its open sockets and its ZAP authenticator."""

    def __init__(self) -> None:
        self.context: zmq.Context[Any] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 16 * MAX_AGENTS)
        self.loop = asyncio.get_running_loop()
        self.sockets: set[Socket] = set()
        zap_socket = Socket(self, zmq.ROUTER, self._receive_zap_request, high_water=0)
        self.authenticator = ZapAuthenticator(self.loop, zap_socket.send_parts)
        zap_socket.raw.bind("inproc://zeromq.zap.01")

    def close(self) -> None:
        self.authenticator.cancel_timer()
        for socket in list(self.sockets):
            socket.close()
        self.context.term()

    def _receive_zap_request(self, raw: zmq.Socket[bytes]) -> None:
        self.authenticator.handle_request(raw.recv_multipart())


class Socket:
    """A socket that calls `receive` with the raw socket for each ready message. `receive` must consume it."""

    def __init__(
        self,
        context: SocketContext,
        socket_type: int,
        receive: Callable[[zmq.Socket[bytes]], None],
        *,
        max_message_bytes: int = MAX_CONTROL_MESSAGE,
        high_water: int = _DEFAULT_HIGH_WATER_MARK,
        linger: float = 0.0,
        dropped: Counter[str] | None = None,
    ) -> None:
        self.raw: zmq.Socket[bytes] = context.context.socket(socket_type)
        self.raw.sndhwm = self.raw.rcvhwm = high_water
        self.raw.maxmsgsize, self.raw.linger = max_message_bytes, int(1000 * linger)
        self.raw.reconnect_ivl = 50
        self.allowed_keys: Collection[str] = ()
        self.dropped = Counter[str]() if dropped is None else dropped
        self._context, self._receive, self._zap_domain = context, receive, secrets.token_hex(8).encode()
        self._descriptor, self._is_open, self._is_drain_scheduled = self.raw.fileno(), True, False
        context.sockets.add(self)
        context.loop.add_reader(self._descriptor, self._drain_messages)

    def bind(self, address: Address, keys: Keys | None) -> Address:
        """Listen on `address` and return it with the actual port. With `keys`, accept only `allowed_keys`."""
        if keys is None and not address.is_loopback:
            raise InputError(_format_encryption_error(address))
        if keys is not None:
            self.raw.curve_server, self.raw.curve_secretkey = True, keys.secret.encode()
            self.raw.zap_domain = self._zap_domain
            self._context.authenticator.servers_by_domain[self._zap_domain] = self
        self.raw.ipv6 = ":" in address.host
        try:
            self.raw.bind(str(address))
        except zmq.ZMQError as error:
            raise InputError(
                f"can't listen on {address}: {zmq.strerror(error.errno or 0)}; choose another address with --bind"
            ) from None
        self.schedule_drain()
        return address._replace(port=int(self.raw.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))

    def connect(self, address: Address, keys: Keys | None, server_key: str | None) -> None:
        """Connect to the resolved `address`. With `keys`, use CURVE and accept only the owner of `server_key`."""
        if keys is None and not address.is_loopback:
            raise InputError(_format_encryption_error(address))
        if keys is not None:
            assert server_key is not None
            self.raw.curve_serverkey = server_key.encode()
            self.raw.curve_publickey, self.raw.curve_secretkey = keys.public.encode(), keys.secret.encode()
        self.raw.ipv6 = ":" in address.host
        self.raw.connect(str(address))
        self.schedule_drain()

    def set_allowed_keys(self, keys: Collection[str]) -> None:
        """Replace the public keys that may connect, and re-evaluate pending handshakes."""
        self.allowed_keys = keys
        self._context.authenticator.process_pending()

    def send(self, frame: bytes) -> bool:
        """Send `frame` without blocking. Return False if the send queue is full."""
        try:
            _send(self.raw, frame, _NOBLOCK)
        except zmq.Again:
            return False
        finally:
            self.schedule_drain()
        return True

    def send_parts(self, frames: list[bytes]) -> None:
        """Send `frames` on a ROUTER socket, which drops messages that it can't deliver."""
        self.raw.send_multipart(frames, _NOBLOCK)
        self.schedule_drain()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._context.loop.remove_reader(self._descriptor)
            self._context.sockets.discard(self)
            self._context.authenticator.servers_by_domain.pop(self._zap_domain, None)
            self.raw.close()

    def schedule_drain(self) -> None:
        """Schedule a drain if a message is ready. Call this after any direct operation on `raw`.

        The descriptor is edge-triggered, and any operation on the socket may consume the edge.
        """
        if not self._is_drain_scheduled and _get_option(self.raw, _EVENTS) & _POLLIN:  # type: ignore[operator]
            self._is_drain_scheduled = True
            self._context.loop.call_soon(self._drain_messages)

    def _drain_messages(self) -> None:
        self._is_drain_scheduled = False
        for _ in range(_MAX_MESSAGES_PER_DRAIN):
            if not (self._is_open and _get_option(self.raw, _EVENTS) & _POLLIN):  # type: ignore[operator]
                return
            self._receive(self.raw)
        if self._is_open:
            self.schedule_drain()


def _format_encryption_error(address: Address) -> str:
    return f"{address} is not loopback, so it must be encrypted; make keys with `cofit keys`, and give --keys"
