"""Readings from MQTT: a persistent session at QoS 1, in which a message is acknowledged once it is committed."""

import logging
import secrets
import zlib
from functools import lru_cache, partial
from typing import Any

lazy from paho.mqtt.client import topic_matches_sub

from cofit.agent.sources.connectors.feed import MAX_MESSAGE_BYTES, MAX_UNACKNOWLEDGED, Delivery, Feed, Inbox
from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.formats.column_names import normalize_column_name
from cofit.agent.sources.formats.decoder import find_model_column, get_required_columns
from cofit.agent.sources.formats.json_records import Record, extract_records, parse_json
from cofit.agent.sources.resampling.grid import get_hold_durations
from cofit.common.errors import InputError, format_suggestion
from cofit.common.network.mqtt import MqttConnection, MqttUrl, expand_topic

log = logging.getLogger(__name__)


class MqttFeed(Feed):
    """Subscribes to one topic per column.

    Its records use the model's column names, because columns on different topics may have the same JSON path.
    """

    uses_model_names = True

    def __init__(self, spec: SourceSpec) -> None:
        config, columns, name = spec.config, spec.columns, spec.agent_name
        url = MqttUrl.from_string(config.url, name)
        self.label = str(url)
        self._json_paths = get_required_columns(config, columns)
        self._model_names = [*columns, *config.time, *config.where]
        self._has_timestamps = bool(config.time)
        topic_overrides = {
            find_model_column(key, config, columns): expand_topic(topic, name) for key, topic in config.topics.items()
        }
        self._topics = [
            topic_overrides.get(index, url.topic).replace("{column}", column) for index, column in enumerate(columns)
        ]
        for column, topic in zip(columns, self._topics, strict=True):
            _check_topic(topic, column, self.label)
        if len(set(self._topics)) > 1 and not (config.step or config.time):
            raise InputError(f"{self.label}: the columns come in separate messages; set `step` to combine them")
        # A retained message has an unknown age, so it is used only with a timestamp or for a column with `hold`.
        self._accepts_retained = (get_hold_durations(config, columns, self.label, True) > 0) | self._has_timestamps
        # Clients with the same id disconnect each other, so the id is random. It is stored as the feed's position.
        self.initial_position = url.client_id or spec.position or f"cofit{secrets.token_hex(9)}"
        self._expects_session = self.initial_position == spec.position
        client_id = f"cofit{secrets.token_hex(9)}" if spec.is_preview else self.initial_position
        self._connection = MqttConnection(
            url, client_id, keep_session=not spec.is_preview, max_in_flight=MAX_UNACKNOWLEDGED
        )
        self._get_topic_columns = lru_cache(1024)(self._find_columns)
        self._get_payload_keys = lru_cache(1024)(self._find_keys)
        self._warned_topics: set[str] = set()
        self._is_subscribed = False
        self._received_columns: set[int] = set()

    def run(self, inbox: Inbox) -> None:
        self._connection.on_connect = self._subscribe_topics
        self._connection.client.on_subscribe = self._handle_suback
        self._connection.client.on_message = lambda _client, _data, message: inbox.put(self._create_delivery(message))
        self._connection.run(inbox.closed)

    def get_diagnostic_hint(self) -> str | None:
        idle_topics = dict.fromkeys(
            repr(topic) for index, topic in enumerate(self._topics) if index not in self._received_columns
        )
        if self._is_subscribed and idle_topics:
            return f"no message was received on {', '.join(idle_topics)}; check the topic, and the server's access list"
        return None

    def _subscribe_topics(self, session_present: bool) -> None:
        if self._expects_session and not session_present:
            log.warning("%s: the server discarded this agent's session and its queued messages", self.label)
        self._expects_session = True
        self._connection.client.subscribe([(topic, 1) for topic in dict.fromkeys(self._topics)])

    def _handle_suback(self, _client: Any, _data: Any, _mid: int, reasons: list[Any], _properties: Any) -> None:
        for topic, reason in zip(dict.fromkeys(self._topics), reasons, strict=False):
            if reason.is_failure:
                raise InputError(f"{self.label}: the server refuses topic {topic!r} ({reason}); check its access list")
        self._is_subscribed = True
        log.info("%s: subscribed", self.label)

    def _create_delivery(self, message: Any) -> Delivery:
        """Convert a paho `message` to a delivery. An unusable message has no records, but is still acknowledged."""
        delivery, topic = Delivery([]), message.topic
        if message.qos:
            delivery.acknowledge = partial(
                self._acknowledge_message, self._connection.connection_count, message.mid, message.qos
            )
            delivery.key, delivery.may_be_duplicate = message.mid << 32 | zlib.crc32(message.payload), bool(message.dup)
        columns = self._get_topic_columns(topic)
        self._received_columns.update(columns)
        if not columns or (message.retain and not self._accepts_retained[columns].all()):
            delivery.dropped = {"retained" if columns else "other topic": 1}
            return delivery
        try:
            delivery.records = self._parse_records(message.payload, columns)
        except ValueError as error:
            delivery.dropped = {"unreadable message": 1}
            if topic not in self._warned_topics and len(self._warned_topics) < 100:
                self._warned_topics.add(topic)
                log.warning("%s: dropped (unreadable message) on %r: %s", self.label, topic, error)
        return delivery

    def _parse_records(self, payload: bytes, columns: list[int]) -> list[Record]:
        """Parse `payload`, which is JSON or a bare value, for the column indices `columns`, or raise ValueError."""
        if len(payload) > MAX_MESSAGE_BYTES:
            raise ValueError(f"it is longer than {MAX_MESSAGE_BYTES} bytes")
        if len(columns) == 1 and payload.lstrip()[:1] not in (b"{", b"["):
            return [{self._model_names[columns[0]]: payload.decode().strip().strip('"')}]
        records = extract_records(parse_json(payload))
        return [
            {name: record[key] for name, key in self._get_payload_keys(tuple(record), *columns)} for record in records
        ]

    def _find_keys(self, payload_keys: tuple[str, ...], *columns: int) -> list[tuple[str, str]]:
        """Return (model name, payload key) for each of `columns`, and for the timestamp and `where` columns."""
        keys_by_normalized_name = {normalize_column_name(key): key for key in payload_keys}
        keys_by_index = {}
        for index in (*columns, *range(len(self._topics), len(self._model_names))):
            path = self._json_paths[index]
            if key := path if path in payload_keys else keys_by_normalized_name.get(normalize_column_name(path)):
                keys_by_index[index] = key
        if len(columns) == 1 and columns[0] not in keys_by_index and "value" in keys_by_normalized_name:
            keys_by_index[columns[0]] = keys_by_normalized_name["value"]
        if keys_by_index.keys().isdisjoint(columns):
            path = self._json_paths[columns[0]]
            raise ValueError(f"it has no {path!r}; {format_suggestion(path, payload_keys)} (set it in `columns`)")
        keys = [(self._model_names[index], key) for index, key in keys_by_index.items()]
        # pass the other keys on, as suggestions for the missing-timestamp warning
        if self._has_timestamps and len(self._topics) not in keys_by_index:
            keys += [
                (key, key)
                for key in payload_keys
                if normalize_column_name(key) not in map(normalize_column_name, self._model_names)
            ]
        return keys

    def _acknowledge_message(self, connection_number: int, message_id: int, qos: int) -> None:
        if connection_number == self._connection.connection_count:
            self._connection.client.ack(message_id, qos)

    def _find_columns(self, topic: str) -> list[int]:
        return [index for index, pattern in enumerate(self._topics) if topic_matches_sub(pattern, topic)]


def _check_topic(topic: str, column: str, label: str) -> None:
    """Raise InputError unless `topic` is a valid MQTT topic filter."""
    levels = topic.split("/")
    if not topic:
        raise InputError(f"{label}: {column!r} has no topic; end the URL with one, like /rooms/{{agent}}/{{column}}")
    if "{" in topic:
        raise InputError(f"{label}: topic {topic!r} has an unknown field; use {{agent}} and {{column}}")
    if "#" in levels[:-1] or any(len(level) > 1 and set(level) & set("+#") for level in levels):
        raise InputError(f"{label}: {topic!r} is not a topic; + must be a whole level, and # the whole last level")
