"""Anti-entropy synchronization of snapshots with neighbours whose ledger digest differs."""

import math
from typing import Any

from cofit.agent.core.effects import Effect, SendToPeers
from cofit.agent.core.learner import Learner
from cofit.agent.core.neighbours import Neighbours
from cofit.common.protocol.messages import SnapshotRequest, SnapshotResponse, Update


class SnapshotSynchronizer:
    """Requests and serves snapshots by appending to `effects`. `header` has the fields common to all peer messages."""

    def __init__(
        self, learner: Learner, neighbours: Neighbours, header: dict[str, Any], timeout: float, effects: list[Effect]
    ) -> None:
        self._learner, self._neighbours, self._header = learner, neighbours, header
        self._timeout, self._effects = timeout, effects
        self._request_target, self._request_round, self._response_deadline = "", -1, -math.inf

    def handle_request(self, sender: str, request: SnapshotRequest) -> None:
        """Send `sender` the snapshots that `request` lacks."""
        snapshots, has_more = self._learner.ledger.select_snapshots(request)
        response = SnapshotResponse(**self._header, round=request.round, snapshots=snapshots, more=has_more)
        self._effects.append(SendToPeers([sender], response))

    def handle_response(self, sender: str, response: SnapshotResponse, round_: int, now: float) -> None:
        """Merge the snapshots of `response`, and request the remainder if it was truncated."""
        self._learner.merge_snapshots(response.snapshots)
        is_awaited = sender == self._request_target and response.round == round_
        if response.more and (is_awaited or not self._is_replay):
            self._send_request(sender, round_, now)
        elif is_awaited:
            self._response_deadline = -math.inf

    def request_missing_snapshots(
        self, updates: dict[str, Update], round_: int, now: float, is_awaited: bool
    ) -> float | None:
        """Query one sender of `updates` whose ledger differs. Return the time until which `round_` must wait, or None.

        If `is_awaited`, a replay queries each such sender in turn and waits for it, so that runs are deterministic.
        """
        learner, neighbours = self._learner, self._neighbours
        is_blocking = is_awaited and self._is_replay
        if not (is_blocking and self._request_round == round_ and now < self._response_deadline):
            candidates = [
                name
                for name, update in updates.items()
                if update.ledger != learner.ledger.digest and neighbours[name].request_round < round_
            ]
            if not candidates:
                return None
            self._send_request(min(candidates, key=lambda name: neighbours[name].request_round), round_, now)
        return self._response_deadline if is_blocking else None

    @property
    def _is_replay(self) -> bool:
        return self._learner.plan.period is None

    def _send_request(self, target: str, round_: int, now: float) -> None:
        self._neighbours[target].request_round = round_
        self._request_target, self._request_round, self._response_deadline = target, round_, now + self._timeout
        generation, versions = self._learner.diffusion.generation, self._learner.ledger.get_versions()
        request = SnapshotRequest(**self._header, round=round_, generation=generation, versions=versions)
        self._effects.append(SendToPeers([target], request))
