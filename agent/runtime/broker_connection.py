"""An agent's connection to the broker."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import zmq

from cofit.common.address import Address
from cofit.common.errors import InputError, PeerError
from cofit.common.network.keys import Keys
from cofit.common.network.sockets import Socket, SocketContext
from cofit.common.protocol.messages import Message
from cofit.common.protocol.wire import decode, encode

log = logging.getLogger(__name__)
type BrokerLocator = Callable[[], Awaitable[Address]]
"""Returns the broker's current resolved address, or raises OSError."""


class BrokerConnection:
    """A DEALER socket that reconnects when the broker stops responding. Received messages go to `on_message`."""

    def __init__(
        self,
        context: SocketContext,
        name: str,
        locate_broker: BrokerLocator,
        keys: Keys | None,
        on_message: Callable[[Message], None],
    ) -> None:
        self.address: Address | None = None
        self.response_timeout = 2.0
        """The seconds without a response after which the socket is reopened."""
        self.connected = asyncio.Event()
        self._context, self._name, self._locate_broker, self._keys, self._on_message = (
            context,
            name,
            locate_broker,
            keys,
            on_message,
        )
        self._broker_key = keys.read_broker_key() if keys else None
        self._socket: Socket | None = None
        self._has_sent = self._has_received = self._is_unreachable = False

    async def maintain_connection(self) -> None:
        """Connect, and reconnect after each timeout, until cancelled. Log one warning per outage."""
        while True:
            hint = "is it running" + (", and is this agent's key enrolled?" if self._keys else "? Does it need --keys?")
            try:
                self._open_socket(await self._locate_broker())
                await self._wait_for_timeout()
            except OSError as error:
                hint = str(error)
                await asyncio.sleep(0.25)
            if not self._is_unreachable:
                log.warning("%s: no answer from the broker, and still trying; %s", self._name, hint)
            self._is_unreachable = True

    def send_message(self, message: Message) -> None:
        self._has_sent = True
        if self._socket:
            self._socket.send(encode(message))

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _open_socket(self, address: Address) -> None:
        self.close()
        self._socket = Socket(self._context, zmq.DEALER, self._receive_message, high_water=4)
        self._socket.connect(address, self._keys, self._broker_key)
        self.address = address
        self.connected.set()

    async def _wait_for_timeout(self) -> None:
        """Return after two half-timeouts in which a message was sent, with no message received in between."""
        unanswered_count = 0
        while unanswered_count < 2:
            self._has_sent = self._has_received = False
            await asyncio.sleep(self.response_timeout / 2)
            unanswered_count = 0 if self._has_received else unanswered_count + self._has_sent

    def _receive_message(self, socket: zmq.Socket[bytes]) -> None:
        try:
            message = decode(socket.recv())
        except PeerError as error:
            raise InputError(f"agent {self._name!r} can't use this broker: {error}") from None
        if self._is_unreachable:
            log.info("%s: the broker answers", self._name)
        self._has_received, self._is_unreachable = True, False
        self._on_message(message)
