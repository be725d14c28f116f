"""The parts that all HTTP servers share: the listening socket, the runner, and the token and Host checks.

Importing this module loads aiohttp, so import it only from modules that are loaded on first use.
"""

import asyncio
import hmac
import logging
import os
import socket
import ssl
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

SHUTDOWN_TIMEOUT = 0.1
"""Seconds that each stage of the shutdown waits for running handlers and unsent responses."""

type SocketAddress = tuple[Any, ...]

log = logging.getLogger(__name__)
# aiohttp logs a traceback for each malformed request and early disconnect, which would let any client flood the log.
log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))
)


def resolve_socket_address(host: str, port: int) -> SocketAddress:
    """Return the numeric socket address of `host` and `port`, preferring IPv4, or raise OSError."""
    try:
        entries = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except UnicodeError as error:
        raise OSError(str(error)) from None
    return min(entries, key=lambda entry: entry[0] != socket.AF_INET)[4]


def create_listener(address: SocketAddress) -> socket.socket:
    """Return a TCP socket that listens on the numeric `address`, or raise OSError. Port 0 selects a free port."""
    return socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)


def describe_listen_error(error: OSError) -> str:
    """Return the cause of an `error` from `resolve_socket_address` or `create_listener`, without the address."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror or error)


def format_base_url(host: str, port: int, *, uses_tls: bool = False) -> str:
    """Return http[s]://HOST:PORT, with an IPv6 `host` in brackets."""
    return f"{'https' if uses_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


class HttpRunner:
    """Serves `application` on `listener` from `start` until `close`, or as an async context manager.

    The runner owns `listener` and closes it.
    """

    def __init__(
        self, application: web.Application, listener: socket.socket, tls_context: ssl.SSLContext | None = None
    ) -> None:
        self._listener, self._tls_context = listener, tls_context
        self._runner = web.AppRunner(application, access_log=None, logger=log, shutdown_timeout=SHUTDOWN_TIMEOUT)
        self._server: asyncio.Server | None = None

    async def __aenter__(self) -> None:
        await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Start to accept connections on the running event loop."""
        try:
            await self._runner.setup()
            assert self._runner.server is not None
            self._server = await asyncio.get_running_loop().create_server(
                self._runner.server, sock=self._listener, ssl=self._tls_context, backlog=128, start_serving=False
            )
            await self._server.start_serving()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Close the listener and every accepted connection, and return once their sockets are closed."""
        server, self._server = self._server, None
        if server is None:
            self._listener.close()
            return
        # asyncio creates a transport one loop iteration after the accept, and leaks it if the server is closed by then.
        asyncio.get_running_loop().remove_reader(self._listener)
        try:
            await asyncio.sleep(0)
            server.close()
            await self._runner.cleanup()
            with suppress(TimeoutError):
                await asyncio.wait_for(server.wait_closed(), SHUTDOWN_TIMEOUT)
        finally:
            # aiohttp leaves a connection open during its TLS handshake, and while the client reads no response data.
            server.close()
            server.abort_clients()
        await server.wait_closed()


def get_bearer_token(request: web.Request) -> str:
    """Return the token in the header `Authorization: Bearer TOKEN` of `request`, or "" if there is none."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def has_bearer_token(request: web.Request, token: str) -> bool:
    """Return whether `request` carries `token`. No request matches an empty `token`."""
    return is_same_secret(get_bearer_token(request), token)


def is_same_secret(actual: str, expected: str) -> bool:
    """Compare two secrets in constant time. Nothing matches an empty `expected`."""
    return bool(expected) and hmac.compare_digest(encode_secret(actual), encode_secret(expected))


def encode_secret(secret: str) -> bytes:
    """Return the bytes of a `secret` from a header or an environment variable, which need not be valid UTF-8."""
    return secret.encode(errors="surrogateescape")


def has_trusted_host(request: web.Request, *, loopback_only: bool) -> bool:
    """Return whether the Host header is localhost or an IP address; with `loopback_only`, a loopback address.

    A web page can resolve its own host name to this machine (DNS rebinding), but can't send one of these as Host.
    """
    host = request.host.lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return ip_address(name).is_loopback or not loopback_only
    except ValueError:
        return name == "localhost"


def create_error_response(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    """Return a response with `status` and the JSON body {"error": message}."""
    return web.json_response({"error": message}, status=status, headers=headers)


def create_unauthorized_response() -> web.Response:
    """Return the 401 response for a request without the required bearer token."""
    return create_error_response(401, "send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})
