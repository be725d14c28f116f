"""ZeroMQ sockets for asyncio. All workarounds for libzmq's behaviour are in this package."""

from cofit.common.network.sockets.base import Socket, SocketContext
from cofit.common.network.sockets.monitor import MonitoredSocket
from cofit.common.network.sockets.pubsub import Publisher, create_subscriber, encode_topic

__all__ = ["MonitoredSocket", "Publisher", "Socket", "SocketContext", "create_subscriber", "encode_topic"]
