"""At-least-once delivery of JSON records to an MQTT topic, at QoS 1. A duplicate has the same serial."""

import re
import threading
from collections.abc import Callable
from typing import Any

from cofit.agent.outputs.records.streams import RecordValues, encode_json_record
from cofit.common.errors import InputError
from cofit.common.network.mqtt import MqttConnection, MqttUrl

ACKNOWLEDGEMENT_TIMEOUT = 15.0  # seconds without a response, after which a delivery fails
_COLUMN_INDEX = 4


def parse_topic_url(url: str, agent_name: str) -> MqttUrl:
    """Parse the destination `url` for `agent_name`. Raise InputError if it has a wildcard or a client id."""
    parsed = MqttUrl.from_string(url, agent_name)
    template = MqttUrl.from_string(url, "agent").topic.replace("{column}", "column")
    if not template or re.search(r"[+#{\x00-\x1f]", template):
        raise InputError(
            f"{url}: can't publish to that topic; end the URL with one that has no + or #, "
            "like /cofit/{agent}/{column}"
        )
    if parsed.client_id:
        raise InputError(f"{url}: each output has a connection of its own, which needs no client_id; remove it")
    return parsed


class TopicDestination:
    """The destination that publishes the records of `stream` to `url`, on its own connection."""

    max_batch_size = 100

    def __init__(self, url: MqttUrl, stream: str) -> None:
        self.label, self._topic, self._stream = str(url), url.topic, stream
        self._connection = MqttConnection(url)
        self._stop, self._condition = threading.Event(), threading.Condition()
        self._last_published_serial = 0  # paho itself resends messages up to this serial after a reconnect
        self._unacknowledged_count = 0
        self._rejection_reason: str | None = None
        self._connection.on_connect = self._handle_connect
        self._connection.client.on_publish = self._handle_puback
        threading.Thread(target=self._connection.run, args=[self._stop], name="cofit-mqtt", daemon=True).start()

    def send(self, records: list[RecordValues], attempt: Any, save_attempt: Callable[[Any], None]) -> None:
        """Publish `records` and wait for their acknowledgements. Raise OSError on a timeout or a rejection."""
        client = self._connection.client
        self._wait_until(client.is_connected, "there is no connection")
        new_records = [record for record in records if record[1] > self._last_published_serial]
        with self._condition:
            self._unacknowledged_count += len(new_records)
        for record in new_records:
            topic = self._topic.replace("{column}", re.sub(r"[+#\x00-\x1f]", "_", record[_COLUMN_INDEX]))
            client.publish(topic, encode_json_record(self._stream, record), qos=1)
            self._last_published_serial = record[1]
        self._wait_until(
            lambda: not self._unacknowledged_count or bool(self._rejection_reason), "the server does not respond"
        )
        if reason := self._rejection_reason:
            # paho holds none of the records any more, so all must be published again
            if not self._unacknowledged_count:
                self._last_published_serial, self._rejection_reason = 0, None
            raise OSError(f"the server refuses the topic ({reason}); check its access list")

    def close(self) -> None:
        self._stop.set()

    def _wait_until(self, condition: Callable[[], bool], timeout_message: str) -> None:
        with self._condition:
            if not self._condition.wait_for(condition, ACKNOWLEDGEMENT_TIMEOUT):
                raise OSError(timeout_message)

    def _handle_connect(self, _session_present: bool) -> None:
        with self._condition:
            self._condition.notify()

    def _handle_puback(self, _client: Any, _data: Any, _mid: int, reason: Any, _properties: Any) -> None:
        with self._condition:
            self._unacknowledged_count -= 1
            if reason.is_failure:
                self._rejection_reason = str(reason)
            self._condition.notify()
