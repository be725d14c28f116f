"""The ZAP handler, which authenticates CURVE clients by their public keys."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from typing import Protocol

from zmq.utils import z85

_MAX_PENDING_REQUESTS = 256
_GRACE_PERIOD = 2.0  # seconds


class CurveServer(Protocol):
    """A listening socket whose clients are authenticated."""

    allowed_keys: Collection[str]
    dropped: Counter[str]


class ZapAuthenticator:
    """Accepts a client whose key is allowed by the server of its ZAP domain, and replies through `send_reply`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, send_reply: Callable[[list[bytes]], None]) -> None:
        self.servers_by_domain: dict[bytes, CurveServer] = {}
        self._loop, self._send_reply = loop, send_reply
        self._pending_requests: list[tuple[float, list[bytes]]] = []
        self._timer: asyncio.TimerHandle | None = None

    def handle_request(self, frames: list[bytes]) -> None:
        self._pending_requests.append((self._loop.time(), frames))
        self.process_pending()

    def process_pending(self) -> None:
        """Reply to the pending requests.

        An unknown key stays pending for a grace period, because a peer may receive a new plan before this process.
        """
        requests, self._pending_requests = self._pending_requests, []
        for index, (arrival_time, request) in enumerate(requests):
            route, _, version, request_id, domain, _, _, mechanism, *credentials = request
            server = self.servers_by_domain.get(domain)
            key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
            is_allowed = server is not None and key.decode() in server.allowed_keys
            if server and not is_allowed:
                if self._loop.time() < arrival_time + _GRACE_PERIOD and len(requests) - index < _MAX_PENDING_REQUESTS:
                    self._pending_requests.append((arrival_time, request))
                    continue
                server.dropped["unknown key"] += 1
            self._send_reply([route, b"", version, request_id, b"200" if is_allowed else b"400", b"", key, b""])
        self.cancel_timer()
        if self._pending_requests:
            self._timer = self._loop.call_later(_GRACE_PERIOD / 4, self.process_pending)

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
