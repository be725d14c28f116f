"""A socket that reports the results of its handshakes."""

import secrets
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from cofit.common.network.sockets.base import Socket, SocketContext

_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class MonitoredSocket(Socket):
    """Calls `on_handshake` with the event that ends each handshake, since ZeroMQ raises no error for a wrong key."""

    def __init__(
        self,
        context: SocketContext,
        socket_type: int,
        receive: Callable[[zmq.Socket[bytes]], None],
        on_handshake: Callable[[int], None],
        **options: Any,
    ) -> None:
        def receive_event(raw: zmq.Socket[bytes]) -> None:
            on_handshake(parse_monitor_message(raw.recv_multipart())["event"])

        super().__init__(context, socket_type, receive, **options)
        endpoint = f"inproc://{secrets.token_hex(8)}"
        self.raw.monitor(endpoint, _HANDSHAKE_EVENTS)
        # libzmq blocks on an event that it can't deliver. So the event socket has no high-water mark, and is closed
        # only by `close`, after monitoring is disabled.
        self._event_socket = Socket(context, zmq.PAIR, receive_event, high_water=0)
        context.sockets.remove(self._event_socket)
        self._event_socket.raw.connect(endpoint)
        self._event_socket.schedule_drain()

    def close(self) -> None:
        if not self.raw.closed:
            self.raw.disable_monitor()
        self._event_socket.close()
        super().close()
