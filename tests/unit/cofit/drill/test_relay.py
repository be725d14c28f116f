"""The TCP relay that a drill uses to partition a network, and the reserved port that it forwards to."""

import asyncio
import socket

import pytest

from cofit.common.address import Address
from cofit.drill.relay import Relay
from cofit.runners.supervisor import reserve_port


async def test_blocked_relay_buffers_bytes_until_forwarding_resumes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        relay, loop = Relay(), asyncio.get_running_loop()
        relay.target = Address(*server.getsockname())
        await relay.start()
        _, writer = await asyncio.open_connection(*relay.address)
        with (await loop.sock_accept(server))[0] as connection:
            relay.forwarding.clear()
            writer.write(b"late")
            receive_task = asyncio.create_task(loop.sock_recv(connection, 9))
            assert not (await asyncio.wait([receive_task], timeout=0.2))[0]
            relay.forwarding.set()
            assert await receive_task == b"late"
        writer.close()
        await relay.close()


def test_reserved_port_accepts_listeners_and_stays_bound_between_them():
    with reserve_port() as port:
        for _ in range(2):
            socket.create_server(("127.0.0.1", port)).close()
            with socket.socket() as other_socket, pytest.raises(OSError, match="in use"):
                other_socket.bind(("127.0.0.1", port))
