"""Runs the broker's state machine on a ZeroMQ socket."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable

import zmq

from cofit.broker.core.effects import AgentMessageReceived, AllowListChanged, Event, Evict, Notice, SendToAgent
from cofit.broker.core.state_machine import Broker
from cofit.broker.runtime.state_file import StateFile
from cofit.common.address import Address
from cofit.common.errors import PeerError
from cofit.common.limits import MAX_AGENTS
from cofit.common.network.keys import Keys
from cofit.common.network.sockets import Socket, SocketContext
from cofit.common.protocol.messages import Hello, Refusal, Status
from cofit.common.protocol.wire import decode, encode

log = logging.getLogger(__name__)
_KEY_POLL_INTERVAL = 0.5  # seconds
_LOG_LEVELS = {"down": logging.WARNING, "refused": logging.WARNING, "absent": logging.WARNING, "rebase": logging.DEBUG}


class BrokerRuntime:
    """Binds a socket to `bind_address`, passes its messages to `broker`, and executes the effects."""

    def __init__(
        self,
        context: SocketContext,
        broker: Broker,
        state_file: StateFile | None,
        bind_address: Address,
        keys: Keys | None,
    ) -> None:
        self.broker = broker
        self.dropped = Counter[str]()
        self.on_notice: Callable[[Notice], None] = lambda notice: None
        self.finished = asyncio.Event()
        self._loop, self._state_file, self._keys = context.loop, state_file, keys
        # ZeroMQ assigns each connection's routing ID, so a peer can't claim the route of another.
        self._socket = Socket(context, zmq.ROUTER, self._receive_message, linger=0.5, dropped=self.dropped)
        self._socket.raw.backlog = MAX_AGENTS
        self._routes: dict[str, tuple[bytes, str]] = {}
        """The routing ID and agent name of each incarnation, least recently seen first."""
        self._names_by_key: dict[str, str] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._last_message_time = 0.0
        self.address = self._socket.bind(bind_address, keys)
        self._poll_allow_list()
        self._process_event(None)

    def set_evicted(self, name: str, undo: bool) -> None:
        """Evict agent `name`, or readmit it if `undo` is true. Raises InputError if the broker refuses."""
        self._process_event(Evict(name, undo))

    async def drain_connections(self) -> None:
        """Keep responding until no message arrives, so that every agent learns that the run has finished."""
        idle_timeout = 0.3 * self.broker.config.network.deadline
        deadline = self._loop.time() + self.broker.config.network.deadline
        while (delay := min(self._last_message_time + idle_timeout, deadline) - self._loop.time()) > 0:
            await asyncio.sleep(delay)

    def close(self) -> None:
        self._keys = None
        if self._timer:
            self._timer.cancel()
        self._socket.close()

    def _poll_allow_list(self) -> None:
        """Apply any change of the enrolled keys, and schedule the next poll."""
        if self._keys is None:
            return
        if (names_by_key := self._keys.read_enrolled_keys()) != self._names_by_key:
            self._names_by_key = names_by_key
            self._socket.set_allowed_keys(names_by_key)
            self._process_event(AllowListChanged(names_by_key))
        self._loop.call_later(_KEY_POLL_INTERVAL, self._poll_allow_list)

    def _receive_message(self, raw_socket: zmq.Socket[bytes]) -> None:
        route, frame, *_ = raw_socket.recv_multipart(copy=False)
        key = str(frame.get("User-Id")) if self._keys else None
        try:
            message = decode(frame.buffer)
            if not isinstance(message, Hello | Status):
                raise PeerError("malformed", "the broker accepts only hello and status messages")
            self._check_sender(message, key)
        except PeerError as error:
            self._refuse_message(route.bytes, error)
            return
        self._routes.pop(message.incarnation, None)
        self._routes[message.incarnation] = (route.bytes, message.name)
        if len(self._routes) > 4 * MAX_AGENTS:
            del self._routes[next(iter(self._routes))]
        self._last_message_time = self._loop.time()
        self._process_event(AgentMessageReceived(message, key))

    def _check_sender(self, message: Hello | Status, key: str | None) -> None:
        """Raise PeerError unless `key` and the incarnation of `message` belong to the agent that it names."""
        if key is not None and key not in self._names_by_key:
            raise PeerError("revoked", f"the key of {message.name!r} has been revoked")
        if key is not None and self._names_by_key[key] != message.name:
            raise PeerError(
                "name", f"its key is enrolled for {self._names_by_key[key]!r}, and not for {message.name!r}"
            )
        if self._routes.get(message.incarnation, (b"", message.name))[1] != message.name:
            raise PeerError("name", f"{message.name!r} uses the incarnation of another agent")

    def _refuse_message(self, route: bytes, error: PeerError) -> None:
        self.dropped[error.reason] += 1
        if self.dropped[error.reason].bit_count() == 1:  # Log at powers of two only, which bounds the log size.
            log.warning("refused a message (%s): %s", error.reason, error)
        self._socket.send_parts([route, encode(Refusal(reason=str(error)))])

    def _process_event(self, event: Event) -> None:
        """Pass `event` to the state machine, execute its effects, and reschedule the timer."""
        for effect in self.broker.handle_event(event, time.monotonic()):
            if isinstance(effect, SendToAgent):
                if route_entry := self._routes.get(effect.incarnation):
                    self._socket.send_parts([route_entry[0], encode(effect.message)])
            elif isinstance(effect, Notice):
                log_fields = {"fields": {"event": effect.kind, "agent": effect.agent}}
                log.log(_LOG_LEVELS.get(effect.kind, logging.INFO), "%s", effect.text, extra=log_fields)
                self.on_notice(effect)
            elif self._state_file:
                self._state_file.save(effect.state)
        if self.broker.progress.finished:
            self.finished.set()
        timer_deadline = self._loop.time() + self.broker.next_timeout
        if self._timer is None or timer_deadline < self._timer.when() - 1e-3:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(timer_deadline, self._handle_timer)

    def _handle_timer(self) -> None:
        self._timer = None
        self._process_event(None)
