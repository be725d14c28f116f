"""The registry of source URL schemes. To add a source, write a module in `connectors` and an entry in `SCHEMES`.

The entries refer to lazy imports from inside functions, so a connector and its libraries load on first use.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
lazy from importlib.metadata import entry_points

from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.common.config.source import SourceConfig, get_scheme
from cofit.common.errors import InputError, format_suggestion
from cofit.common.source import Source
lazy from cofit.agent.sources.connectors.demo import DemoSource
lazy from cofit.agent.sources.connectors.feed import Feed
lazy from cofit.agent.sources.connectors.follow import FollowFeed, StdinFeed
lazy from cofit.agent.sources.connectors.http_client import PollFeed, download_table
lazy from cofit.agent.sources.connectors.mqtt import MqttFeed
lazy from cofit.agent.sources.connectors.push import PushFeed
lazy from cofit.agent.sources.connectors.python import PythonFeed, load_function
lazy from cofit.agent.sources.connectors.tables import open_file_source
lazy from cofit.agent.sources.connectors.zeromq import ZeromqFeed
lazy from cofit.agent.sources.formats.files import translate_io_errors

ENTRY_POINT_GROUP = "cofit.sources"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Scheme:
    """How to open the URLs of one scheme. `is_live(config)` selects `create_feed`, otherwise `create_source`."""

    create_feed: Callable[[SourceSpec], Feed] | None = None
    create_source: Callable[[SourceSpec], Source] | None = None
    fetch_table: Callable[[SourceConfig], AbstractContextManager[tuple[Path, str]]] | None = None
    """For a scheme that names a table file: provides its local path, and its label for messages."""
    encode_agent_name: Callable[[str], str] | None = None
    """Returns the text that replaces `{agent}` in the URL. If None, the connector substitutes it."""

    def expand_url(self, config: SourceConfig, agent_name: str) -> SourceConfig:
        """Return `config` with `{agent}` in its URL replaced by the encoded `agent_name`."""
        if not (self.encode_agent_name and agent_name):
            return config
        return config.model_copy(update={"url": config.url.replace("{agent}", self.encode_agent_name(agent_name))})


def find_scheme(url: str) -> Scheme:
    """Return the built-in or installed scheme of `url`, or raise InputError."""
    if (name := get_scheme(url)) in SCHEMES:
        return SCHEMES[name]
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise InputError(f"{name}: is no kind of source; {format_suggestion(name, [*SCHEMES, *installed.names])}")
    return Scheme(lambda spec: PythonFeed(spec, installed[name].load()))


@contextmanager
def open_local_table(config: SourceConfig) -> Iterator[tuple[Path, str]]:
    """Provide the local path and the label of the table at `config.url`. I/O errors inside become InputError."""
    scheme = SCHEMES.get(get_scheme(config.url))
    if not (scheme and scheme.fetch_table):
        raise InputError(f"{config.url}: this needs a file, and not a live source")
    with scheme.fetch_table(config) as (path, label), translate_io_errors(path, label):
        yield path, label


def _open_table_source(spec: SourceSpec) -> Source:
    if spec.config.poll or spec.config.follow:
        log.warning(
            "%s reads its source only once: `follow` is for a path, and `poll` for an http(s) URL", spec.agent_name
        )
    with open_local_table(spec.config) as (path, label):
        return open_file_source(spec.config, spec.columns, path, label, spec.position)


def _convert_to_path(url: str) -> str:
    return unquote(urlsplit(url).path) if url.lower().startswith("file:") else url


@contextmanager
def _locate_file(config: SourceConfig) -> Iterator[tuple[Path, str]]:
    label = _convert_to_path(config.url)
    yield Path(label), label


def _create_follow_feed(spec: SourceSpec) -> Feed:
    return FollowFeed(replace(spec, config=spec.config.model_copy(update={"url": _convert_to_path(spec.config.url)})))


SCHEMES: dict[str, Scheme] = {
    "file": Scheme(_create_follow_feed, _open_table_source, _locate_file, encode_agent_name=str),
    **dict.fromkeys(
        ["http", "https"],
        Scheme(
            lambda spec: PollFeed(spec),
            _open_table_source,
            lambda config: download_table(config),
            encode_agent_name=partial(quote, safe=""),
        ),
    ),
    "stdin": Scheme(lambda spec: StdinFeed(spec)),
    **dict.fromkeys(["mqtt", "mqtts"], Scheme(lambda spec: MqttFeed(spec))),
    "push": Scheme(lambda spec: PushFeed(spec)),
    **dict.fromkeys(["zmq+sub", "zmq+pull", "zmq+rep"], Scheme(lambda spec: ZeromqFeed(spec))),
    "python": Scheme(lambda spec: PythonFeed(spec, load_function(spec.config.url))),
    "demo": Scheme(create_source=lambda spec: DemoSource(spec)),
}
