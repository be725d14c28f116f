"""Opens an agent's source of readings. `schemes` is the registry of connectors; docs/sources.md describes them.

The imports are lazy, so that a process loads only the connector that it uses.
"""

from typing import Any

from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.schemes import find_scheme, open_local_table
from cofit.common.config.source import SourceConfig, is_live
from cofit.common.errors import InputError
from cofit.common.source import Source
lazy from cofit.agent.sources.connectors.live import open_live_source
lazy from cofit.agent.sources.connectors.tables import open_table_source
lazy from cofit.agent.sources.formats.decoder import get_required_columns
lazy from cofit.agent.sources.formats.files import open_table
lazy from cofit.agent.sources.formats.frames import FrameTable
lazy from cofit.agent.sources.formats.scan import find_columns, list_sites


def open_source(
    config: SourceConfig, columns: list[str], name: str, position: Any = None, *, preview: float | None = None
) -> Source:
    """Open the source of agent `name` at `position`. `columns` are the model's outputs, then its inputs.

    With `preview`, a live source ends after that many seconds, and consumes nothing that the agent would receive.
    """
    if not config.url:
        raise InputError(f"agent {name} has no source; give it a path or a URL")
    scheme = find_scheme(config.url)
    spec = SourceSpec(scheme.expand_url(config, name), columns, name, position, preview)
    if is_live(config):
        assert scheme.create_feed is not None
        return open_live_source(spec, scheme.create_feed)
    assert scheme.create_source is not None
    return scheme.create_source(spec)


def get_source_column_names(config: SourceConfig, columns: list[str], name: str) -> list[str]:
    """Return the name that the source of agent `name` has for each of the model's `columns`."""
    required_columns = get_required_columns(config, columns)[: len(columns)]
    if is_live(config) or not (scheme := find_scheme(config.url)).fetch_table:
        return required_columns
    with open_local_table(scheme.expand_url(config, name)) as (path, label):
        table = open_table(config, path, label)
        return [table.headers[0][index] for index in find_columns(table, required_columns)]


def list_distinct_values(config: SourceConfig, column: str, frame: Any = None) -> list[str]:
    """Return the distinct values of `column` in the table file or in `frame`, in order, as `where` matches them."""
    if frame is not None:
        return list_sites(FrameTable("the table", frame), config.columns.get(column, column))
    with open_local_table(config) as (path, label):
        return list_sites(open_table(config, path, label), config.columns.get(column, column))


def open_frame_source(table: Any, config: SourceConfig, columns: list[str], name: str) -> Source:
    """Open `table`, a pandas or polars frame or a dictionary of arrays, by the same rules as a file."""
    return open_table_source(FrameTable(name, table), config, columns)
