"""Parsing and formatting of TCP addresses."""

import ipaddress
import socket
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from cofit.common.errors import InputError

BROKER_PORT = 5570
LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    """A TCP host and port. `str` returns the ZeroMQ endpoint."""

    host: str
    port: int
    """0 lets the operating system select a free port."""

    @classmethod
    def from_string(cls, text: str, default_port: int = 0) -> Self:
        """Parse `text` as [tcp://]HOST[:PORT], with `default_port` if it has no port, or raise InputError."""
        try:
            url = urlsplit((text if "://" in text else f"tcp://{text}").replace("//*", "//0.0.0.0").replace(":*", ":0"))
            if url.scheme != "tcp" or not url.hostname or url.path.strip("/"):
                raise ValueError
            return cls(
                LOOPBACK if url.hostname == "localhost" else url.hostname,
                default_port if url.port is None else url.port,
            )
        except ValueError:
            raise InputError(f"{text!r} is not an address; write one like tcp://{LOOPBACK}:{BROKER_PORT}") from None

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def find_local_host(self) -> str:
        """Return the local IP address that routes to this resolved address. No packet is sent."""
        with socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(self)
            return str(probe.getsockname()[0])
