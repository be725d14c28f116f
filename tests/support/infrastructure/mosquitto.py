"""Runs a mosquitto server on a free loopback port."""

import atexit
import getpass
import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack

from paho.mqtt import client as paho

from cofit.runners.supervisor import reserve_port

from support.environment import skip_unless
from support.processes import wait_until

_reservations = ExitStack()
atexit.register(_reservations.close)


def find_free_port():
    """Return a port that stays reserved until the tests end, so no other socket gets it while its server is down."""
    return _reservations.enter_context(reserve_port())


class Mosquitto:
    """A server that persists its sessions in `directory` across restarts. `settings` are extra config lines."""

    def __init__(self, directory, *settings, anonymous=True):
        self._program = shutil.which("mosquitto", path=os.environ["PATH"] + ":/usr/sbin")
        skip_unless(self._program, "needs mosquitto")
        self.port, self._config_path = find_free_port(), directory / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        lines = [f"user {getpass.getuser()}", "persistence true", f"persistence_location {directory}/"]
        lines += ["max_queued_messages 0", f"allow_anonymous {str(anonymous).lower()}", "set_tcp_nodelay true"]
        self._config_path.write_text("\n".join([*lines, f"listener {self.port} 127.0.0.1", *settings, ""]))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._process = subprocess.Popen([self._program, "-c", self._config_path], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening, description=f"mosquitto listens on port {self.port}")

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def _is_listening(self):
        assert self._process.poll() is None, "mosquitto did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def publish_message(self, messages, retain=False, configure_client=lambda client: None):
        """Publish the (topic, payload) pairs in `messages` at QoS 1, and wait until all are acknowledged."""
        client, connected = paho.Client(paho.CallbackAPIVersion.VERSION2), threading.Event()
        client.on_connect = lambda *_: connected.set()
        configure_client(client)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            assert connected.wait(60)
            for message_info in [client.publish(topic, payload, 1, retain) for topic, payload in messages]:
                message_info.wait_for_publish(60)
        finally:
            client.disconnect()
            client.loop_stop()
