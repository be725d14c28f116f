"""Readings that are POSTed to the agent. The response waits for the commit, so 200 means that they are on disk."""

import asyncio
import hashlib
import ipaddress
import logging
import os
import ssl
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web

from cofit.agent.sources.connectors.feed import MAX_MESSAGE_BYTES, Delivery, Feed, Inbox
from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.formats.lines import PayloadValidator
from cofit.common.address import LOOPBACK
from cofit.common.errors import InputError
from cofit.common.network.http import (
    HttpRunner,
    create_error_response,
    create_listener,
    create_unauthorized_response,
    describe_listen_error,
    format_base_url,
    has_bearer_token,
    resolve_socket_address,
)

_COMMIT_TIMEOUT = 30.0  # seconds
_MAX_PENDING_REQUESTS = 256
_RETRY_HEADERS = {"Retry-After": "1"}

log = logging.getLogger(__name__)


class PushFeed(Feed):
    """An HTTP server at push://HOST:PORT/PATH. The constructor binds the port, to report a conflict early."""

    is_exclusive = True

    def __init__(self, spec: SourceSpec) -> None:
        url = spec.config.url
        self._validator = PayloadValidator(spec.config, spec.columns)
        self._token = os.environ.get("COFIT_PUSH_TOKEN", "").strip()
        self._tls_context = _create_tls_context(url)
        self._pending_count = 0
        try:
            parts = urlsplit(url)
            if parts.port is None:
                raise ValueError("there is no port")
            # A preview binds a free port, because a running agent may hold the configured one.
            address = resolve_socket_address(parts.hostname or LOOPBACK, 0 if spec.is_preview else parts.port)
        except (ValueError, OSError) as error:
            raise InputError(f"{url}: {error}; write it like push://127.0.0.1:9000/readings") from None
        if not self._token and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(f"{url}: anyone on the network could send readings; set COFIT_PUSH_TOKEN")
        try:
            self._listener = create_listener(address)
        except OSError as error:
            raise InputError(f"{url}: can't listen: {describe_listen_error(error)}; choose another port") from None
        self._path = parts.path or "/"
        host, port = self._listener.getsockname()[:2]
        self.label = format_base_url(host, port, uses_tls=self._tls_context is not None) + self._path

    def run(self, inbox: Inbox) -> None:
        asyncio.run(self._run_server(inbox))

    def close(self) -> None:
        self._listener.close()

    async def _run_server(self, inbox: Inbox) -> None:
        application = web.Application(client_max_size=MAX_MESSAGE_BYTES)
        application.router.add_route("*", "/{path:.*}", partial(self._handle_request, inbox))
        async with HttpRunner(application, self._listener, self._tls_context):
            log.info("POST readings to %s", self.label)
            while not inbox.closed.is_set():
                await asyncio.sleep(0.1)

    async def _handle_request(self, inbox: Inbox, request: web.Request) -> web.Response:
        """Check the authorization, path and method of `request`, and pass its readings to `inbox`."""
        if self._token and not has_bearer_token(request, self._token):
            return create_unauthorized_response()
        if not self._token and "Origin" in request.headers:
            return create_error_response(403, "a web page may send readings only with a token; set COFIT_PUSH_TOKEN")
        if request.path.rstrip("/") != self._path.rstrip("/"):
            return create_error_response(404, f"send readings to {self._path}")
        if request.method != "POST":
            return create_error_response(405, "use POST", {"Allow": "POST"})
        if self._pending_count >= _MAX_PENDING_REQUESTS:
            return create_error_response(503, "too many requests are pending; try again", _RETRY_HEADERS)
        self._pending_count += 1
        try:
            return await self._commit_request(request, inbox)
        finally:
            self._pending_count -= 1

    async def _commit_request(self, request: web.Request, inbox: Inbox) -> web.Response:
        """Put the records of `request` into `inbox`, and respond once they are committed or the timeout expires."""
        try:
            records = self._validator.parse_records(await request.read())
        except ValueError as error:
            return create_error_response(400, str(error))
        loop, committed = asyncio.get_running_loop(), asyncio.Event()

        def notify_committed() -> None:
            with suppress(RuntimeError):  # the event loop is closed
                loop.call_soon_threadsafe(committed.set)

        delivery = Delivery(records, acknowledge=notify_committed)
        if key := request.headers.get("Idempotency-Key"):
            digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=7).digest()
            delivery.key, delivery.may_be_duplicate = int.from_bytes(digest), True
        inbox.put(delivery)
        try:
            await asyncio.wait_for(committed.wait(), _COMMIT_TIMEOUT)
        except TimeoutError:
            return create_error_response(503, "not committed yet; try again", _RETRY_HEADERS)
        return web.json_response({"committed": len(records)})


def _create_tls_context(url: str) -> ssl.SSLContext | None:
    """Return the server context for COFIT_PUSH_CERT and COFIT_PUSH_KEY, or None if no certificate is set."""
    if not (certificate := os.environ.get("COFIT_PUSH_CERT")):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, os.environ.get("COFIT_PUSH_KEY") or None)
    except OSError as error:
        raise InputError(f"{url}: {error}; COFIT_PUSH_CERT and COFIT_PUSH_KEY must be paths of PEM files") from None
    return context
