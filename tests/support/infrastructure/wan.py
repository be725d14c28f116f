"""A simulated WAN: network namespaces connected by a router that delays packets and filters ports.

The router is a thread that forwards between TUN devices, because not every kernel has netem.
"""

import ctypes
import fcntl
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from support.environment import skip_unless
from support.infrastructure.namespaces import Namespace

_CLONE_NEWNET, _TUNSETIFF, _IFF_TUN_NO_PI = 0x40000000, 0x400454CA, 0x1001


def run_in_namespace(pid, function):
    """Return `function()`, called on a temporary thread in the network namespace of process `pid`."""

    def call_in_namespace():
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        return function()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(call_in_namespace).result()


class Wan(ExitStack):
    """Hosts whose packets are delayed by `delay` seconds. Only TCP packets from or to `ports` are forwarded."""

    def __init__(self, names, delay, ports):
        super().__init__()
        skip_unless(os.geteuid() == 0 and os.path.exists("/dev/net/tun"), "needs root and TUN devices")
        self.hosts, self.addresses, self.captured_bytes = {}, {}, bytearray()
        self._delay, self._ports, self._devices, self._tunnel_devices = delay, set(ports), {}, {}
        for host_number, name in enumerate(names, 1):
            host = self.hosts[name] = Namespace(self)
            address = self.addresses[name] = f"192.0.2.{host_number}"
            self._devices[address] = run_in_namespace(host.process.pid, self._open_device)
            host.run_ip_commands(f"address add {address}/24 dev wan", "link set wan up")
        self._closing, router = False, threading.Thread(target=self._route_packets, daemon=True)
        router.start()
        self.callback(router.join)
        self.callback(setattr, self, "_closing", True)

    def add_tunnel(self, name, peer):
        """Route host `name`'s traffic to `peer` from a second address that no other host can reach."""
        address, peer_address = f"198.51.100.{len(self._tunnel_devices) + 1}", self.addresses[peer]
        self._tunnel_devices[peer_address, address] = self._devices[self.addresses[name]]
        self.hosts[name].run_ip_commands(
            f"address add {address}/32 dev wan", f"route add {peer_address} dev wan src {address}"
        )
        for host in self.hosts.keys() - {name}:
            self.hosts[host].run_ip_commands(f"route add {address} dev wan")

    def run_on_host(self, name, function):
        return run_in_namespace(self.hosts[name].process.pid, function)

    def _open_device(self):
        device = os.open("/dev/net/tun", os.O_RDWR)
        self.callback(os.close, device)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"wan", _IFF_TUN_NO_PI))
        return device

    def _route_packets(self):
        """Forward packets after the delay, and append them to `captured_bytes`, until the context exits."""
        in_flight = deque()
        while not self._closing:
            timeout = max(0, in_flight[0][0] - time.monotonic()) if in_flight else 0.1
            for device in select.select(self._devices.values(), [], [], timeout)[0]:
                packet = os.read(device, 1 << 16)
                if target := self._find_target_device(packet):
                    in_flight.append((time.monotonic() + self._delay, target, packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                _, target, packet = in_flight.popleft()
                self.captured_bytes += packet
                with suppress(OSError):
                    os.write(target, packet)

    def _find_target_device(self, packet):
        """Return the TUN device that receives `packet`, or None if the firewall drops it."""
        if packet[0] != 0x45 or packet[9] != socket.IPPROTO_TCP:  # IPv4, with a header of 20 bytes
            return None
        sender, receiver, *ports = struct.unpack_from("!4s4sHH", packet, 12)
        sender, receiver = socket.inet_ntoa(sender), socket.inet_ntoa(receiver)
        target = self._devices.get(receiver) or self._tunnel_devices.get((sender, receiver))
        return target if self._ports.intersection(ports) else None
