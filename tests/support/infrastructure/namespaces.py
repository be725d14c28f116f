"""Network namespaces connected by bridges. The host's network is not modified, and all resources end with the test."""

import os
import shutil
import subprocess
from contextlib import ExitStack

from support.environment import skip_unless


class Namespace:
    """A network namespace that exists while `process` runs. The process exits when its stdin is closed."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
        self.process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        skip_unless(self.process.stdout.readline() == b"ready\n", "requires permission to create network namespaces")
        self.prefix = ["nsenter", f"--net=/proc/{self.process.pid}/ns/net"]

    def run_ip_commands(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Lan(ExitStack):
    """One namespace per name, attached to the bridge `main`. Hosts on the bridge `island` can reach only each other."""

    def __init__(self, names):
        super().__init__()
        skip_unless(
            os.geteuid() == 0 and all(map(shutil.which, ["ip", "unshare", "nsenter"])), "needs root and iproute2"
        )
        self._switch = Namespace(self)
        self._switch.run_ip_commands(*(f"link add name {bridge} up type bridge" for bridge in ("main", "island")))
        self.hosts, self.addresses = {}, {}
        for host_number, name in enumerate(names, 1):
            host = self.hosts[name] = Namespace(self)
            self._switch.run_ip_commands(
                f"link add name to-{name} up master main type veth peer name eth0 netns {host.process.pid}"
            )
            host.run_ip_commands("link set eth0 up")
            self.assign_address(name, host_number)

    def assign_address(self, name, host_number):
        """Replace the address of host `name` with 192.0.2.`host_number`."""
        self.addresses[name] = f"192.0.2.{host_number}"
        self.hosts[name].run_ip_commands("address flush dev eth0", f"address add {self.addresses[name]}/24 dev eth0")

    def move_hosts(self, names, bridge):
        self._switch.run_ip_commands(*(f"link set to-{name} master {bridge}" for name in names))

    def block_traffic(self, sender, receivers, action="add"):
        """Add blackhole routes from `sender` to `receivers`, in one direction. `action` "delete" removes them."""
        self.hosts[sender].run_ip_commands(*(f"route {action} blackhole {self.addresses[name]}" for name in receivers))
