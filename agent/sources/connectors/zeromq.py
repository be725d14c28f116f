"""Readings over ZeroMQ: zmq+sub connects to a publisher, and zmq+pull and zmq+rep listen for senders.

Only zmq+rep can acknowledge: like an HTTP push, its reply waits for the commit.
"""

import asyncio
import json
import logging
import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import zmq

from cofit.agent.sources.connectors.feed import MAX_MESSAGE_BYTES, MAX_UNACKNOWLEDGED, Delivery, Feed, Inbox
from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.formats.lines import PayloadValidator, parse_payload
from cofit.common.address import Address
from cofit.common.errors import InputError
from cofit.common.network.keys import ENROLLED_DIRECTORY, SECRET_KEY_FILE, Keys, read_key
from cofit.common.network.resolver import resolve_address
from cofit.common.network.sockets import MonitoredSocket, Socket, SocketContext

KEYS_VARIABLE = "COFIT_ZMQ_KEYS"
PUBLISHER_KEY_FILE = "publisher.pub"
IDLE_TIMEOUT = 10.0  # seconds without a message, after which a second subscriber is connected
_POLL_INTERVAL = 0.1
_HIGH_WATER_MARK = 64

log = logging.getLogger(__name__)


class ZeromqFeed(Feed):
    """A SUB, PULL or ROUTER socket, for the schemes zmq+sub, zmq+pull and zmq+rep."""

    def __init__(self, spec: SourceSpec) -> None:
        config, columns, name = spec.config, spec.columns, spec.agent_name
        self.label = config.url.replace("{agent}", name)
        parts = re.fullmatch(r"zmq\+(\w+)://([^/]+:(?:\d+|\*))(?:/(.*))?", self.label, re.I)
        if not parts or (parts[3] and parts[1].lower() != "sub"):
            raise InputError(f"{self.label}: write it like zmq+sub://127.0.0.1:5556/topic or zmq+pull://127.0.0.1:5556")
        self._mode, self._address = parts[1].lower(), Address.from_string(parts[2])
        self._topic = unquote(parts[3] or "").encode()
        self.is_exclusive = self._mode != "sub"
        self._config, self._columns = config, columns
        self._validator = PayloadValidator(config, columns)
        directory = Path(os.environ[KEYS_VARIABLE]) if os.environ.get(KEYS_VARIABLE) else None
        for file_name in [SECRET_KEY_FILE] if self.is_exclusive else [SECRET_KEY_FILE, PUBLISHER_KEY_FILE]:
            if directory and not os.access(directory / file_name, os.R_OK):
                raise InputError(
                    f"{directory / file_name}: can't be read; "
                    f"{KEYS_VARIABLE} must name a directory that contains this key"
                )
        self._keys = Keys.load(directory) if directory else None
        if self._keys is None and not self._address.is_loopback:
            raise InputError(
                f"{self.label}: this is not loopback, so it must be encrypted; set {KEYS_VARIABLE} to its keys"
            )
        if self._keys and self.is_exclusive and not self._keys.read_enrolled_keys():
            raise InputError(
                f"{self._keys.directory / ENROLLED_DIRECTORY}: no sender may connect; add a NAME.pub for each"
            )
        self._publisher_key = (
            read_key(self._keys.directory / PUBLISHER_KEY_FILE) if self._keys and not self.is_exclusive else None
        )
        self._has_warned = False
        self._handshake_errors: set[str] = set()
        self._is_connected = self._has_received = False

    def run(self, inbox: Inbox) -> None:
        async def run_sockets() -> None:
            with closing(SocketContext()) as context:
                await (self._run_listener if self.is_exclusive else self._run_subscriber)(context, inbox)

        asyncio.run(run_sockets())

    def get_diagnostic_hint(self) -> str | None:
        if self.is_exclusive or self._has_received:
            return None
        if self._is_connected:
            return "the publisher has sent nothing" + " on this topic; check the end of the URL" * bool(self._topic)
        return None if self._handshake_errors else "no publisher answers; check the address"

    def _create_socket(
        self,
        context: SocketContext,
        socket_type: int,
        receive: Callable[[zmq.Socket[bytes]], None],
        linger: float = 0.0,
    ) -> Socket:
        options = {"max_message_bytes": MAX_MESSAGE_BYTES, "high_water": _HIGH_WATER_MARK, "linger": linger}
        return MonitoredSocket(context, socket_type, receive, self._handle_handshake, **options)

    def _handle_handshake(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._is_connected = True
        elif (message := self._describe_handshake_error(event)) not in self._handshake_errors:
            self._handshake_errors.add(message)
            log.warning("%s: %s", self.label, message)

    def _describe_handshake_error(self, event: int) -> str:
        """Return the likely cause and the fix for the failed handshake `event`."""
        if self._keys is None:
            return f"a handshake failed; check the other side's socket type, and if it uses CURVE, set {KEYS_VARIABLE}"
        directory, public_key = self._keys.directory, self._keys.public
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            if self.is_exclusive:
                key_path = directory / ENROLLED_DIRECTORY / "NAME.pub"
                return f"a sender's key is not enrolled; put its public key in {key_path}"
            return f"the publisher refuses this agent's key; have it allow {public_key}"
        if self.is_exclusive:
            return f"a handshake failed; the sender must use CURVE, with the server key {public_key}"
        key_path = directory / PUBLISHER_KEY_FILE
        return f"a handshake failed; the publisher must be a CURVE server, with its public key in {key_path}"

    async def _run_subscriber(self, context: SocketContext, inbox: Inbox) -> None:
        """Deliver published messages to `inbox` until it is closed.

        A SUB socket can stop receiving permanently. After IDLE_TIMEOUT a second one is connected, and the first of them
        to receive a message is kept.
        """
        sockets: list[Socket] = []
        idle_deadline = context.loop.time()

        def receive_message(raw: zmq.Socket[bytes]) -> None:
            nonlocal idle_deadline
            idle_deadline, frames = context.loop.time() + IDLE_TIMEOUT, raw.recv_multipart()
            for redundant_socket in [socket for socket in sockets if socket.raw is not raw]:
                sockets.remove(redundant_socket)
                redundant_socket.close()
            if (payload := self._extract_payload(frames)) is not None:
                self._has_received = True
                inbox.put(self._create_delivery(payload))

        while not inbox.closed.is_set():
            if context.loop.time() >= idle_deadline:
                idle_deadline = context.loop.time() + IDLE_TIMEOUT
                try:
                    address = await resolve_address(self._address)
                except OSError as error:
                    log.warning("%s: %s; retrying", self.label, error)
                    continue
                if len(sockets) > 1:
                    sockets.pop(0).close()
                sockets.append(self._create_socket(context, zmq.SUB, receive_message))
                sockets[-1].raw.reconnect_ivl_max = 2000
                sockets[-1].raw.subscribe(self._topic)
                sockets[-1].connect(address, self._keys, self._publisher_key)
            await asyncio.sleep(_POLL_INTERVAL)

    def _extract_payload(self, frames: list[bytes]) -> bytes | None:
        """Return the payload of `frames`, or None if the topic only shares a prefix, as room10 does with room1.

        The topic is the first frame, or the text before the JSON in a single frame.
        """
        if len(frames) > 1:
            topic, payload = frames[0], frames[-1]
        else:
            topic = re.split(rb"[{\[]", frames[0], maxsplit=1)[0]
            payload = frames[0][len(topic) :] or frames[0].removeprefix(self._topic)
        next_byte = topic[len(self._topic) :][:1]
        return None if self._topic[-1:].isalnum() and next_byte not in b" \0/" else payload

    async def _run_listener(self, context: SocketContext, inbox: Inbox) -> None:
        """Bind the address and deliver messages to `inbox` until it is closed. Enrolled keys are reloaded."""

        def receive_message(raw: zmq.Socket[bytes]) -> None:
            *envelope, payload = raw.recv_multipart(copy=False)
            if self._keys and payload.get("User-Id") not in socket.allowed_keys:
                inbox.put(Delivery([], dropped={"revoked key": 1}))
            elif self._mode == "pull":
                inbox.put(self._create_delivery(payload.bytes))
            else:
                self._handle_request(payload.bytes, partial(send_reply, [frame.bytes for frame in envelope]), inbox)

        def send_reply(envelope: list[bytes], response: dict[str, object]) -> None:
            with suppress(RuntimeError):  # the event loop is closed
                context.loop.call_soon_threadsafe(socket.send_parts, [*envelope, json.dumps(response).encode()])

        socket_type = zmq.PULL if self._mode == "pull" else zmq.ROUTER
        socket = self._create_socket(context, socket_type, receive_message, linger=0.2)
        socket.raw.sndhwm = MAX_UNACKNOWLEDGED
        try:
            log.info("send readings to %s", socket.bind(await resolve_address(self._address), self._keys))
        except (InputError, OSError) as error:
            raise InputError(f"{self.label}: {str(error).partition(';')[0]}; choose another address") from None
        while not inbox.closed.is_set():
            if self._keys:
                socket.set_allowed_keys(self._keys.read_enrolled_keys())
            await asyncio.sleep(3 * _POLL_INTERVAL)

    def _handle_request(self, payload: bytes, send_reply: Callable[[dict[str, object]], None], inbox: Inbox) -> None:
        """Deliver the records in `payload` and call `send_reply` after the commit, or at once with an error."""
        try:
            records = self._validator.parse_records(payload)
        except ValueError as error:
            send_reply({"error": str(error)})
        else:
            inbox.put(Delivery(records, acknowledge=partial(send_reply, {"committed": len(records)})))

    def _create_delivery(self, payload: bytes) -> Delivery:
        try:
            return Delivery(parse_payload(payload, self._config, self._columns))
        except ValueError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("%s: dropped (unreadable message): %s", self.label, error)
            return Delivery([], dropped={"unreadable message": 1})
