"""A loopback TCP relay that can block traffic, to partition a network without root privileges."""

import asyncio
from contextlib import suppress

from cofit.common.address import LOOPBACK, Address


class Relay:
    """Forwards connections from `address` to `target`. While `forwarding` is clear, they stay open but stall."""

    def __init__(self) -> None:
        self.target = self.address = Address(LOOPBACK, 0)
        self.forwarding = asyncio.Event()
        self.forwarding.set()
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Listen on a free loopback port, and store it in `address`."""
        self._server = await asyncio.start_server(self._accept_connection, *self.address)
        self.address = Address(*self._server.sockets[0].getsockname())

    async def close(self) -> None:
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(connection := asyncio.create_task(self._connect_to_target(reader, writer)))
        connection.add_done_callback(self._connections.remove)
        connection.add_done_callback(lambda _: writer.close())

    async def _connect_to_target(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            target_reader, target_writer = await asyncio.open_connection(*self.target)
            await asyncio.gather(self._forward_bytes(reader, target_writer), self._forward_bytes(target_reader, writer))

    async def _forward_bytes(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                while data := await reader.read(1 << 16):
                    await self.forwarding.wait()
                    writer.write(data)
                    await writer.drain()
        finally:
            writer.close()
