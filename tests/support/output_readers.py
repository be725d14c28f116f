"""Consumers of an agent's outputs: an MQTT subscriber and a JSON Lines reader."""

import json
import threading

from paho.mqtt import client as paho


def read_records(path):
    """Return the records in the complete lines of `path`, or [] if it doesn't exist."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class MqttSubscriber:
    """Collects the messages on `topic` in a persistent session, which survives a restart of `server`."""

    def __init__(self, server, topic):
        self.messages, subscribed = [], threading.Event()
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2, "listener", clean_session=False)
        client.on_connect = lambda *_: client.subscribe(topic, 1)
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_message = lambda _client, _data, message: self.messages.append((message.topic, message.payload))
        client.reconnect_delay_set(1, 2)
        client.connect("127.0.0.1", server.port)
        client.loop_start()
        assert subscribed.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def get_distinct_records(self):
        """Return each topic's records in serial order, without byte-identical duplicates."""
        records_by_topic = {}
        for topic, payload in dict.fromkeys(self.messages.copy()):
            records_by_topic.setdefault(topic, []).append(json.loads(payload))
        return {
            topic: sorted(records, key=lambda record: record["serial"]) for topic, records in records_by_topic.items()
        }
