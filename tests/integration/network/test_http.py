"""The shared HTTP runner, and the token and Host checks."""

import asyncio
import gc
import socket
import ssl

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from cofit.common.network.http import (
    HttpRunner,
    create_listener,
    has_bearer_token,
    has_trusted_host,
    resolve_socket_address,
)


def read_until_closed(connection):
    """Return the number of bytes received. Blocks the event loop, so it times out unless the server has closed."""
    byte_count = 0
    try:
        while data := connection.recv(1 << 20):
            byte_count += len(data)
    except ConnectionResetError:
        pass
    return byte_count


@pytest.mark.parametrize("uses_tls", [False, True])
@pytest.mark.parametrize("iteration_count", range(6))
async def test_close_ends_connection_at_any_stage_of_accept(iteration_count, uses_tls):
    listener = create_listener(("127.0.0.1", 0))
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if uses_tls else None
    runner = HttpRunner(web.Application(), listener, tls_context)
    await runner.start()
    with socket.create_connection(listener.getsockname(), timeout=10) as connection:
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        await runner.close()
        assert read_until_closed(connection) == 0
    gc.collect()  # a leaked transport raises its ResourceWarning in this test


async def test_close_aborts_connection_with_unsent_response():
    body, handler_called = bytes(32 << 20), asyncio.Event()

    async def handle_request(_request):
        handler_called.set()
        return web.Response(body=body)

    application, listener = web.Application(), create_listener(("127.0.0.1", 0))
    application.router.add_get("/", handle_request)
    with socket.create_connection(listener.getsockname(), timeout=10) as connection:
        async with HttpRunner(application, listener):
            connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await handler_called.wait()
        assert read_until_closed(connection) < len(body)


async def test_close_without_start_closes_listener():
    listener = create_listener(resolve_socket_address("localhost", 0))
    assert listener.getsockname()[0] == "127.0.0.1"
    await HttpRunner(web.Application(), listener).close()
    assert listener.fileno() == -1


@pytest.mark.parametrize(
    ("header", "token", "expected"),
    [
        ("Bearer secret", "secret", True),
        ("bearer  secret", "secret", True),
        ("Bearer secre", "secret", False),
        ("Bearer é", "secret", False),
        ("Basic secret", "secret", False),
        ("secret", "secret", False),
        ("Bearer ", "", False),
    ],
)
async def test_bearer_token_must_match(header, token, expected):
    assert has_bearer_token(make_mocked_request("GET", "/", {"Authorization": header}), token) == expected


@pytest.mark.parametrize(
    ("host", "is_trusted", "is_loopback"),
    [
        ("LOCALHOST:80", True, True),
        ("127.0.0.1", True, True),
        ("[::1]:80", True, True),
        ("192.0.2.7:80", True, False),
        ("localhost.example", False, False),
        ("[", False, False),
    ],
)
async def test_host_must_be_localhost_or_ip_address(host, is_trusted, is_loopback):
    request = make_mocked_request("GET", "/", {"Host": host})
    assert has_trusted_host(request, loopback_only=False) == is_trusted
    assert has_trusted_host(request, loopback_only=True) == is_loopback
