"""The updates received from an agent's neighbours, and each neighbour's round and liveness."""

from dataclasses import dataclass

from cofit.common.errors import PeerError
from cofit.common.protocol.messages import Peer, PeerHeartbeat, PeerMessage, Update


@dataclass(slots=True)
class _Neighbour:
    """The known state of one incarnation of a neighbour."""

    incarnation: str
    last_seen: float
    round: int
    """The last round for which it has sent updates."""
    request_round: int = -1
    """The last round in which it was sent a snapshot request."""


class Neighbours:
    """Validates peer messages against the plan and `model_fingerprint`, and buffers updates by round."""

    def __init__(self, model_fingerprint: str, timeout: float) -> None:
        self.max_round_lead = 0
        """The number of rounds by which a neighbour can be ahead in a fault-free network."""
        self._model_fingerprint, self._timeout = model_fingerprint, timeout
        self._peers: dict[str, _Neighbour] = {}
        self._inbox: dict[int, dict[str, Update]] = {}

    def __getitem__(self, name: str) -> _Neighbour:
        return self._peers[name]

    @property
    def names(self) -> list[str]:
        return list(self._peers)

    def set_peers(self, peers: dict[str, Peer], propagation_rounds: int, round_: int, now: float) -> None:
        """Replace the neighbours by `peers`, keeping the state and updates of unchanged incarnations only."""
        self.max_round_lead = max(16, 2 * propagation_rounds + 2)
        retained = {
            name: neighbour
            for name, neighbour in self._peers.items()
            if name in peers and peers[name].incarnation == neighbour.incarnation
        }
        self._peers = {
            name: retained.get(name) or _Neighbour(peer.incarnation, now, round_ - 1) for name, peer in peers.items()
        }
        for updates in self._inbox.values():
            for name in updates.keys() - retained.keys():
                del updates[name]

    def handle_message(self, sender: str, message: PeerMessage, round_: int, now: float) -> None:
        """Record a `message` that arrived during `round_`, or raise PeerError if it must be dropped."""
        peer = self._peers.get(sender)
        if message.model != self._model_fingerprint:
            raise PeerError("model", f"{sender} has a different model fingerprint")
        if peer is None or peer.incarnation != message.incarnation:
            raise PeerError("stranger", f"this incarnation of {sender} is not in the plan")
        peer.last_seen = now
        if isinstance(message, PeerHeartbeat):
            peer.round = message.round  # not the maximum, so that one invalid round number does not persist
        elif isinstance(message, Update):
            if message.round < round_ or sender in self._inbox.get(message.round, ()):
                peer.round = max(peer.round, min(message.round, round_ - 1))
                raise PeerError("stale", f"round {message.round} from {sender} is late or a duplicate")
            peer.round = max(peer.round, message.round)
            if message.round > round_ + self.max_round_lead:
                raise PeerError("early", f"round {message.round} from {sender} is too far ahead")
            self._inbox.setdefault(message.round, {})[sender] = message

    def get_updates(self, round_: int) -> dict[str, Update]:
        return self._inbox.get(round_, {})

    def discard_updates_before(self, round_: int) -> None:
        for stale_round in [buffered_round for buffered_round in self._inbox if buffered_round < round_]:
            del self._inbox[stale_round]

    def get_expiry_time(self, name: str) -> float:
        """Return the time at which neighbour `name` is considered down unless it sends another message."""
        return self._peers[name].last_seen + self._timeout

    def has_any_started(self, round_: int, now: float) -> bool:
        """Return whether a reachable neighbour has already sent its updates of `round_`."""
        return any(peer.round >= round_ and now < peer.last_seen + self._timeout for peer in self._peers.values())
