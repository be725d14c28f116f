"""A test peer on plain ZeroMQ sockets, which tries to join a network, receive its updates and send one."""

import secrets
from contextlib import suppress

import numpy as np
import zmq

from cofit.common.estimation.moments import Moments
from cofit.common.protocol.messages import Evictions, Hello, Plan, Status, Update
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.protocol.wire import decode, encode

# No agent has this model fingerprint, so each recipient counts the update as "dropped model" and ignores it.
MARKER_UPDATE = Update(
    incarnation="raw-peer",
    model="marked",
    round=0,
    generation=0,
    ledger=0,
    moments=Moments(0, 1, 1, 1, np.ones(5), np.eye(5)),
)


class RawPeer:
    """Knows the public data: the `model` fingerprint, and each process's (address, public key). `keys` may be None."""

    def __init__(self, name, keys, model, broker, agents):
        self.name, self.keys, self.model, self.agents = name, keys, model, agents
        self.responses, self.updates, self.topics = [], [], set()
        self._context, self._incarnation = zmq.Context(), secrets.token_hex(8)
        self._broker_socket = self._connect(zmq.DEALER, *broker)
        self._subscribers = []
        self.subscribe_to_agents()
        self._publisher = self._context.socket(zmq.XPUB)
        if keys:
            self._publisher.curve_server, self._publisher.curve_secretkey = True, keys.secret.encode()
        self.address = f"tcp://127.0.0.1:{self._publisher.bind_to_random_port('tcp://127.0.0.1')}"
        self.advertised_address = self.address

    def close(self):
        self._context.destroy(linger=0)

    def subscribe_to_agents(self):
        """Subscribe to every topic of every agent on new connections. Existing connections stay open."""
        for address, key in self.agents:
            self._subscribers.append(self._connect(zmq.XSUB, address, key))
            self._subscribers[-1].send(b"\1")

    def exchange_messages(self):
        """Receive all pending messages, publish MARKER_UPDATE on each topic, and send a hello and a status."""
        while self._broker_socket.poll(0):
            self.responses.append(decode(self._broker_socket.recv()))
        for subscriber in self._subscribers:
            while subscriber.poll(0):
                self.updates += [
                    message
                    for message in [decode(subscriber.recv().partition(b"\0")[2])]
                    if isinstance(message, Update)
                ]
        while self._publisher.poll(0):
            self.topics.add(self._publisher.recv()[1:])
        for topic in self.topics:
            self._publisher.send(topic + encode(MARKER_UPDATE))
        for message in (Hello(name=self.name, incarnation=self._incarnation), self._build_status()):
            with suppress(zmq.Again):  # A refusal may close the connection at any time.
                self._broker_socket.send(encode(message), zmq.NOBLOCK)

    def _connect(self, socket_type, address, server_key):
        socket = self._context.socket(socket_type)
        if self.keys:
            socket.curve_serverkey = server_key.encode()
            socket.curve_publickey, socket.curve_secretkey = self.keys.public.encode(), self.keys.secret.encode()
        socket.connect(address)
        return socket

    def _build_status(self):
        plan = next((response for response in reversed(self.responses) if isinstance(response, Plan)), None)
        return Status(
            **dict.fromkeys(["start_count", "round", "step", "generation"], 0),
            **dict.fromkeys(["has_run", "has_readings", "ended"], False),
            **dict.fromkeys(["offset", "final", "report"]),
            name=self.name,
            incarnation=self._incarnation,
            journal=self._incarnation,
            address=self.advertised_address,
            model=self.model,
            source=SourceMetadata(),
            plan=plan and plan.serial,
            evictions=Evictions(),
            counters={},
        )
