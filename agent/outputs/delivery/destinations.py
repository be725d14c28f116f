"""Creates the destinations of each stream from the [output] settings."""

from contextlib import closing
from pathlib import Path

from cofit.agent.outputs.delivery.file import RecordFile
from cofit.agent.outputs.delivery.mqtt import TopicDestination, parse_topic_url
from cofit.agent.outputs.delivery.outbox import Outbox
from cofit.agent.outputs.delivery.worker import Destination
from cofit.common.config.network_file import NetworkFile
from cofit.common.config.output import OutputConfig, is_mqtt
from cofit.common.config.source import is_live
from cofit.common.errors import InputError
from cofit.common.storage.paths import encode_file_name, get_agent_directory


def resolve_destinations(config: OutputConfig, name: str) -> dict[str, list[str]]:
    """Return the MQTT URLs and absolute file paths of each stream of agent `name`."""
    templates_by_stream = {
        "forecasts": config.forecasts,
        "estimates": config.estimates,
        "alarms": config.alarms,
        "trace": [],
    }
    if config.trace:
        stem, _, extension = config.trace.rpartition(".")
        templates_by_stream |= {
            "trace": [config.trace],
            "estimates": [*config.estimates, f"{stem}.estimates.{extension}"],
        }
    return {
        stream: list(dict.fromkeys(target if is_mqtt(target) else _resolve_path(target, name) for target in targets))
        for stream, targets in templates_by_stream.items()
    }


def open_destinations(config: OutputConfig, name: str) -> dict[str, list[Destination]]:
    """Validate and create the files of agent `name`, and return the destinations of each stream."""
    targets_by_stream = resolve_destinations(config, name)
    for file in _create_record_files({name: targets_by_stream}):
        file.prepare_file()
    return {
        stream: [
            TopicDestination(parse_topic_url(target, name), stream)
            if is_mqtt(target)
            else RecordFile(Path(target), stream)
            for target in targets
        ]
        for stream, targets in targets_by_stream.items()
    }


def prepare_files(config: NetworkFile, fresh: bool) -> None:
    """Validate all agents' destinations and create their files before a run, or raise InputError.

    With `fresh`, files are truncated if all sources are replayed, because the run produces all records again.
    """
    files = _create_record_files(
        {name: resolve_destinations(config.get_output_config(name), name) for name in config.agents}
    )
    for file in files:
        file.prepare_file()
    if fresh and not any(
        is_live(source) and source.url != "-" for source in map(config.get_source_config, config.agents)
    ):
        for file in files:
            file.prepare_file(truncate=True)


def count_undelivered(config: NetworkFile, state_directory: Path) -> int:
    """Return the number of undelivered records in the outboxes of stopped agents in `state_directory`.

    The counts that the agents last reported to the broker may be out of date.
    """
    undelivered_count = 0
    for name in config.agents:
        targets_by_stream = resolve_destinations(config.get_output_config(name), name)
        directory = get_agent_directory(state_directory, name)
        if any(targets_by_stream.values()) and directory.exists():
            with closing(Outbox(name, directory)) as outbox:
                for stream, targets in targets_by_stream.items():
                    labels = [str(parse_topic_url(target, name)) if is_mqtt(target) else target for target in targets]
                    undelivered_count += sum(
                        outbox.last_serials[stream] - cursor.serial
                        for cursor in outbox.open_cursors(stream, labels).values()
                    )
    return undelivered_count


def _resolve_path(template: str, name: str) -> str:
    return str(Path(template.replace("{agent}", encode_file_name(name))).resolve())


def _create_record_files(targets_by_agent: dict[str, dict[str, list[str]]]) -> list[RecordFile]:
    """Return one RecordFile per distinct path. Raise InputError for an invalid URL or a path with two streams."""
    stream_by_path: dict[str, str] = {}
    for name, targets_by_stream in targets_by_agent.items():
        for stream, targets in targets_by_stream.items():
            for target in targets:
                if is_mqtt(target):
                    parse_topic_url(target, name)
                elif stream_by_path.setdefault(target, stream) != stream:
                    raise InputError(
                        f"{target}: it would get both {stream_by_path[target]} and {stream}; give each a file"
                    )
    return [RecordFile(Path(target), stream) for target, stream in stream_by_path.items()]
