"""An agent's connections to its neighbours: one publisher, and a subscriber for each of them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cofit.agent.core.effects import SendToPeers
from cofit.agent.core.events import PeerMessageReceived
from cofit.common.address import Address
from cofit.common.errors import InputError, PeerError
from cofit.common.network.keys import Keys, is_key
from cofit.common.network.resolver import resolve_address
from cofit.common.network.sockets import Publisher, Socket, SocketContext, create_subscriber, encode_topic
from cofit.common.protocol.messages import Peer, PeerMessage, Plan
from cofit.common.protocol.wire import decode, encode

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Subscription:
    """The subscriber socket for one neighbour."""

    peer: Peer
    topic: bytes
    has_received: bool = True
    """True if a message has arrived since the last call of `reconnect_silent_peers`."""
    socket: Socket | None = None
    connect_task: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self.connect_task:
            self.connect_task.cancel()
        if self.socket:
            self.socket.close()


class PeerConnections:
    """Passes decoded peer messages to `on_message`, and counts the others by reason in `dropped_counts`."""

    def __init__(
        self,
        context: SocketContext,
        name: str,
        incarnation: str,
        bind_address: Address,
        keys: Keys | None,
        on_message: Callable[[PeerMessageReceived], None],
    ) -> None:
        self.dropped_counts = Counter[str]()
        self.publisher = Publisher(context, bind_address, keys, self.dropped_counts)
        self._context, self._name, self._keys, self._on_message = context, name, keys, on_message
        self._topic = encode_topic(incarnation)
        self._subscriptions: dict[str, _Subscription] = {}
        self._allow_list_digest: str | None = None

    def apply_plan(self, plan: Plan) -> None:
        """Subscribe and publish to `plan.peers` only. Disconnect all subscribers if the allow-list has changed."""
        for name, subscription in list(self._subscriptions.items()):
            if plan.peers.get(name) != subscription.peer:
                self._subscriptions.pop(name).close()
        for name in plan.peers.keys() - self._subscriptions.keys():
            self._subscriptions[name] = _Subscription(plan.peers[name], encode_topic(plan.peers[name].incarnation))
            self._reopen_subscription(name)
        keys = {peer.key for peer in plan.peers.values() if peer.key}
        self.publisher.set_recipients([subscription.topic for subscription in self._subscriptions.values()], keys)
        if self._allow_list_digest not in (None, plan.enrolled):
            self.publisher.disconnect_subscribers()
        self._allow_list_digest = plan.enrolled

    def send_message(self, effect: SendToPeers) -> None:
        message = encode(effect.message)
        for target in effect.targets:
            if subscription := self._subscriptions.get(target):
                self.publisher.send(subscription.topic, message)

    def reconnect_silent_peers(self) -> None:
        """Reopen sockets that were silent since the last call. ZeroMQ may not retry after a refusal or an outage."""
        for name, subscription in self._subscriptions.items():
            if not subscription.has_received and (
                subscription.connect_task is None or subscription.connect_task.done()
            ):
                self._reopen_subscription(name)
                self.publisher.discard_pending(subscription.topic)  # the queued updates are stale
            subscription.has_received = False

    def close(self) -> None:
        for subscription in self._subscriptions.values():
            subscription.close()
        self.publisher.close()

    def _reopen_subscription(self, name: str) -> None:
        subscription = self._subscriptions[name]
        subscription.close()
        subscription.connect_task = asyncio.create_task(self._connect_subscription(name, subscription))

    async def _connect_subscription(self, name: str, subscription: _Subscription) -> None:
        try:
            address = await resolve_address(Address.from_string(subscription.peer.address))
            if self._keys and not is_key(subscription.peer.key or ""):
                raise InputError("the peer has no key")
            subscription.socket = create_subscriber(
                self._context, self._topic, partial(self._receive_message, name, subscription)
            )
            subscription.socket.connect(address, self._keys, subscription.peer.key)
        except (OSError, InputError) as error:
            self._count_drop(name, PeerError("unreachable", f"{subscription.peer.address}: {error}"))

    def _receive_message(self, name: str, subscription: _Subscription, data: memoryview) -> None:
        subscription.has_received = True
        try:
            message = decode(data)
            if not isinstance(message, PeerMessage):
                raise PeerError("malformed", "the message type is not a peer message")
        except PeerError as error:
            self._count_drop(name, error)
        else:
            self._on_message(PeerMessageReceived(name, message))

    def _count_drop(self, name: str, error: PeerError) -> None:
        self.dropped_counts[error.reason] += 1
        if self.dropped_counts[error.reason] == 1:
            log.warning("%s: can't receive from %s (%s): %s", self._name, name, error.reason, error)
