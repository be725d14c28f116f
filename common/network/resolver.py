"""Host name resolution on the event loop."""

import asyncio
import ipaddress
import socket

from cofit.common.address import Address


async def resolve_address(address: Address) -> Address:
    """Return `address` with a numeric host, or raise OSError.

    libzmq resolves names on its I/O thread, where one unresolvable name would stall every socket.
    """
    try:
        ipaddress.ip_address(address.host)
        return address
    except ValueError:
        pass
    try:
        entries = await asyncio.get_running_loop().getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(str(error)) from None
    return address._replace(host=str(min(entries, key=lambda entry: entry[0] != socket.AF_INET)[4][0]))
