"""MQTT connections for sources and outputs: URL parsing, TLS, credentials and reconnection."""

import os
import select
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from cofit.common.errors import InputError, format_suggestion
from cofit.common.network.backoff import Backoff

SESSION_EXPIRY_SECONDS = 7 * 86400
"""How long an MQTT 5 server queues messages for a disconnected agent."""
_KEEPALIVE_SECONDS = 30
_URL_OPTIONS = ("client_id", "version")


@dataclass(frozen=True, slots=True)
class MqttUrl:
    """A parsed mqtt[s]://host[:port]/topic[?client_id=...&version=3.1.1], with `{agent}` substituted."""

    host: str
    port: int
    uses_tls: bool
    topic: str
    client_id: str | None
    version: str

    @classmethod
    def from_string(cls, url: str, agent_name: str) -> MqttUrl:
        """Parse `url` for the agent `agent_name`, or raise InputError."""
        try:
            # "#" is MQTT's wildcard here, not the start of a fragment.
            parts = urlsplit(url, allow_fragments=False)
            if parts.username or parts.password:
                raise InputError(
                    f"{parts.scheme}://...@{parts.hostname}: credentials in a URL appear in logs and process lists; "
                    "set COFIT_MQTT_USERNAME and COFIT_MQTT_PASSWORD instead"
                )
            port = parts.port
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{url}: {error}; write it like mqtt://host:1883/rooms/{{agent}}") from None
        if not parts.hostname:
            raise InputError(f"{url}: there is no host; write it like mqtt://host:1883/rooms/{{agent}}")
        options = dict(parse_qsl(parts.query))
        for key in options.keys() - set(_URL_OPTIONS):
            raise InputError(f"{url}: unknown option {key!r}; {format_suggestion(key, _URL_OPTIONS)}")
        if (version := options.get("version", "5")) not in ("5", "3.1.1"):
            raise InputError(f"{url}: MQTT {version} is not supported; use version=5 or version=3.1.1")
        uses_tls = parts.scheme == "mqtts"
        client_id = options.get("client_id", "").replace("{agent}", agent_name) or None
        topic = expand_topic(unquote(parts.path[1:]), agent_name)
        return cls(parts.hostname, port or (8883 if uses_tls else 1883), uses_tls, topic, client_id, version)

    def __str__(self) -> str:
        return f"mqtt{'s' * self.uses_tls}://{self.host}:{self.port}/{self.topic}"


def expand_topic(template: str, agent_name: str) -> str:
    """Return `template` with `{agent}` replaced by `agent_name`, which must contain no MQTT wildcard."""
    if "{agent}" in template and set(agent_name) & set("+#"):
        raise InputError(f"{agent_name!r} can't be part of an MQTT topic; give the agent a name without + or #")
    return template.replace("{agent}", agent_name)


class MqttConnection:
    """A paho client that reconnects automatically. Use `client` to subscribe, publish and set `on_message`.

    With `keep_session`, the server keeps the subscriptions and messages of `client_id` while it is disconnected. With
    `max_in_flight`, the server sends at most that many unacknowledged messages, and each needs a `client.ack`.
    """

    def __init__(
        self, url: MqttUrl, client_id: str = "", keep_session: bool = False, max_in_flight: int | None = None
    ) -> None:
        try:
            from paho.mqtt import client as paho
            from paho.mqtt.enums import CallbackAPIVersion
            from paho.mqtt.packettypes import PacketTypes
            from paho.mqtt.properties import Properties
        except ImportError:
            raise InputError(f"{url}: MQTT needs paho-mqtt; run `pip install 'cofit[mqtt]'`") from None
        self.url = url
        self.connection_count = 0
        """Identifies the current connection. A message can be acknowledged only on the one that delivered it."""
        self.on_connect: Callable[[bool], None] = lambda _: None
        """Called on each connection, with whether the server still had the session."""
        is_version_5 = url.version == "5"
        self.client = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if is_version_5 else not keep_session,
            protocol=paho.MQTTv5 if is_version_5 else paho.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=max_in_flight is not None,
        )
        self._connect_options: dict[str, Any] = {}
        if is_version_5:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = SESSION_EXPIRY_SECONDS if keep_session else 0
            if max_in_flight:
                properties.ReceiveMaximum = max_in_flight
            self._connect_options = {"clean_start": not keep_session, "properties": properties}
        if username := os.environ.get("COFIT_MQTT_USERNAME"):
            self.client.username_pw_set(username, os.environ.get("COFIT_MQTT_PASSWORD"))
        if url.uses_tls:
            self.client.tls_set_context(_create_tls_context(url))

    def run(self, stop: threading.Event) -> None:
        """Connect, and reconnect after each failure, until `stop` is set. Blocks the calling thread."""
        backoff = Backoff(str(self.url), stop)
        errors: list[str] = []
        connack_received = threading.Event()

        def handle_connack(_client: Any, _data: Any, flags: Any, reason: Any, _properties: Any) -> None:
            connack_received.set()
            if not reason.is_failure:
                backoff.record_success()
                self.on_connect(flags.session_present)
            elif "protocol version" in str(reason):
                errors.append("the server does not support MQTT 5; add ?version=3.1.1 to the URL")
            else:
                errors.append(f"refused: {reason}; check COFIT_MQTT_USERNAME and COFIT_MQTT_PASSWORD")

        wakeup_reader, wakeup_writer = socket.socketpair()
        wakeup_writer.setblocking(False)

        def wake_poller(*_: Any) -> None:
            with suppress(OSError):  # a wakeup is already pending, or the socket is closed
                wakeup_writer.send(b"!")

        def wake_on_stop() -> None:
            stop.wait()
            wake_poller()

        self.client.on_connect = handle_connack
        # With this callback set, paho leaves all writes to `_run_network_loop`, which other threads only wake.
        self.client.on_socket_register_write = wake_poller
        threading.Thread(target=wake_on_stop, daemon=True).start()
        with wakeup_reader, wakeup_writer:
            while not stop.is_set():
                self.connection_count += 1
                try:
                    self.client.connect(self.url.host, self.url.port, _KEEPALIVE_SECONDS, **self._connect_options)
                    self._run_network_loop(wakeup_reader, stop)
                except ssl.SSLCertVerificationError as error:
                    errors.append(f"its certificate is not trusted: {error.verify_message}; check COFIT_MQTT_CA")
                except (OSError, UnicodeError) as error:
                    errors.append(f"can't connect: {error}")
                hint = (
                    "" if self.url.uses_tls or connack_received.is_set() else "; if the port is for TLS, write mqtts://"
                )
                backoff.wait_after_failure(errors[0] if errors else f"the connection was lost{hint}")
                errors.clear()

    def _run_network_loop(self, wakeup_reader: socket.socket, stop: threading.Event) -> None:
        """Read and write on the current connection until it fails or `stop` is set.

        This replaces paho's loop, whose `select` call fails for descriptors of 1,024 and above.
        """
        client, poller = self.client, select.poll()
        server_socket: Any = client.socket()
        poller.register(wakeup_reader, select.POLLIN)
        while client.socket() and not stop.is_set():
            poller.register(server_socket, select.POLLIN | select.POLLOUT * client.want_write())
            has_decrypted_data = self.url.uses_tls and server_socket.pending()
            ready = dict(poller.poll(0 if has_decrypted_data else 200))
            if wakeup_reader.fileno() in ready:
                wakeup_reader.recv(4096)
            is_readable = has_decrypted_data or ready.get(server_socket.fileno(), 0) & ~select.POLLOUT
            if (
                (is_readable and client.loop_read())
                or (client.want_write() and client.loop_write())
                or client.loop_misc()
            ):
                return
        client.disconnect()
        client.loop_write()


class _ClosingTlsSocket(ssl.SSLSocket):
    """Closes itself if the handshake fails, because paho would leave the socket open until garbage collection."""

    def do_handshake(self, block: bool = False) -> None:
        try:
            super().do_handshake(block)
        except OSError:
            self.close()
            raise


def _create_tls_context(url: MqttUrl) -> ssl.SSLContext:
    """Return the client context for COFIT_MQTT_CA, COFIT_MQTT_CERT and COFIT_MQTT_KEY."""
    ca_file, certificate, key = (os.environ.get(f"COFIT_MQTT_{name}") or None for name in ("CA", "CERT", "KEY"))
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if certificate:
            context.load_cert_chain(certificate, key)
    except OSError as error:
        raise InputError(f"{url}: {error}; COFIT_MQTT_CA, _CERT and _KEY must be paths of PEM files") from None
    context.sslsocket_class = _ClosingTlsSocket
    return context
