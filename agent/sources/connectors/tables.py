"""Opens tables and table files as replay sources. The sites of one file share a single scan of it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

from cofit.agent.sources.connectors.replay import ReplaySource
from cofit.agent.sources.formats.cells import Table
from cofit.agent.sources.formats.column_names import clean_column_name
from cofit.agent.sources.formats.files import open_table
from cofit.agent.sources.formats.scan import MultiSiteScan, TableScan
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError

_scan_cache_lock = threading.Lock()
_scan_cache: dict[str, Iterator[MultiSiteScan | None]] = {}
"""At most one entry, for the last table that was read with `where`."""


def open_table_source(table: Table, config: SourceConfig, columns: list[str], position: Any = None) -> ReplaySource:
    """Read `columns` from `table`, and return a source that resumes at `position`."""
    dropped: Counter[str] = Counter()
    blocks = TableScan(table, config, columns).iterate_rows(dropped)
    return ReplaySource(blocks, dropped, config, columns, table.label, position)


def open_file_source(config: SourceConfig, columns: list[str], path: Path, label: str, position: Any) -> ReplaySource:
    """Like `open_table_source` for the file at `path`. With `config.where`, use the shared scan if there is one."""
    if config.where:
        with _scan_cache_lock:
            scan = _get_shared_scan(config, columns, path, label)
            site = tuple(map(clean_column_name, config.where.values()))
            if scan and site in scan:
                dropped: Counter[str] = Counter()
                return ReplaySource(scan.iterate_rows(site, dropped), dropped, config, columns, label, position)
    return open_table_source(open_table(config, path, label), config, columns, position)


def _get_shared_scan(config: SourceConfig, columns: list[str], path: Path, label: str) -> MultiSiteScan | None:
    """Return the cached scan of all sites for this version of the file and these settings, or None."""
    status = path.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    key = repr((path, version, columns, list(config.where), config.model_dump(exclude={"where"})))
    if key not in _scan_cache:
        _scan_cache.clear()
        _scan_cache[key] = _generate_shared_scans(config, columns, path, label)
    return next(_scan_cache[key], None)


def _generate_shared_scans(
    config: SourceConfig, columns: list[str], path: Path, label: str
) -> Iterator[MultiSiteScan | None]:
    """Yield None, then one scan of all sites repeatedly. A process that reads one site thus never scans the others."""
    yield None
    # After an invalid row, each site scans the file separately, so that only the affected site reports the error.
    with suppress(InputError):
        yield from repeat(MultiSiteScan(TableScan(open_table(config, path, label), config, columns), 1 + len(columns)))
