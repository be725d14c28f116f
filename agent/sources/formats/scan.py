"""Sequential decoding of a table, for one site or for all sites at once."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cofit.agent.sources.formats.cells import CellChunk, Table
from cofit.agent.sources.formats.column_names import clean_column_name, find_column, strip_unit
from cofit.agent.sources.formats.decoder import ChunkDecoder, check_keys, convert_to_site_names, get_required_columns
from cofit.agent.sources.formats.json_records import JsonTable
from cofit.agent.sources.formats.sample import TableSample
from cofit.agent.sources.formats.spool import Spool, regroup_blocks, reverse_rows
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError, format_suggestion
from cofit.common.limits import MAX_AGENTS
from cofit.common.readings import Floats

type SiteKey = tuple[str, ...]
"""The values of the `where` columns."""

log = logging.getLogger(__name__)


def find_columns(table: Table, names: list[str]) -> list[int]:
    """Return the indices of `names` in `table`. A JSON table is scanned in full before a name counts as missing."""
    try:
        return [find_column(name, table.headers, table.label) for name in names]
    except InputError:
        if not isinstance(table, JsonTable):
            raise
    table.scan_column_names()
    return [find_column(name, table.headers, table.label) for name in names]


def _list_column_values(table: Table, column: str, max_count: int = MAX_AGENTS) -> list[str]:
    """Return the distinct non-empty values of `column` in order of appearance. Raises InputError above `max_count`."""
    value_counts: Counter[str] = Counter()
    for chunk in table.iterate_chunks(find_columns(table, [column]), Counter()):
        value_counts.update(convert_to_site_names(chunk.columns[0]))
        if len(value_counts) - ("" in value_counts) > max_count:
            raise InputError(f"{table.label}: column {column!r} has over {max_count} values; name the site column")
    if (empty_count := value_counts.pop("", 0)) and value_counts:
        log.warning("%s: %d rows have no %r, and belong to no site", table.label, empty_count, column)
    if len({value.casefold() for value in value_counts}) < len(value_counts):
        log.warning("%s: some values of %r differ only in letter case, and are different sites", table.label, column)
    return list(value_counts)


def list_sites(table: Table, column: str) -> list[str]:
    """Return the site names in `column`, in order of appearance. Raises InputError if there are none."""
    if not (sites := _list_column_values(table, column)):
        raise InputError(f"{table.label}: column {column!r} has no values; name the site column")
    return sites


class TableScan:
    """Decodes a table into rows [timestamp, *values] of the model's `columns`."""

    def __init__(self, table: Table, config: SourceConfig, columns: list[str]) -> None:
        self._table = table
        self._config = config
        self._indices = find_columns(table, get_required_columns(config, columns))
        check_keys(config, columns, table.label, [*table.headers[0], *map(strip_unit, table.headers[0])])
        self._names = [table.headers[0][index] for index in self._indices]
        self._decoder = ChunkDecoder(config, columns, self._names, table.decimal)
        if config.time:
            time_chunks = table.iterate_chunks(self._indices[self._decoder.time_columns], Counter())
            self._decoder.timestamp_parser.detect_date_order(
                chunk.columns for chunk in time_chunks if len(chunk.line_numbers)
            )
        self._unused_time_columns, self._is_newest_first = ((), False) if config.time else self._detect_time_columns()
        self._width = 1 + len(columns)

    def iterate_rows(self, dropped: Counter[str]) -> Iterator[Floats]:
        """Yield blocks of the rows that match `where`, and count what is dropped in `dropped`."""
        return self.order_oldest_first(self._iterate_matching_rows(dropped))

    def order_oldest_first(self, rows: Iterator[Floats]) -> Iterator[Floats]:
        """Yield the blocks in `rows`, reversed if `time` is unset and the table has descending timestamps.

        Without `time` each row is a step, so the rows must be in chronological order.
        """
        yield from reverse_rows(rows, self._width) if self._is_newest_first else rows
        if self._unused_time_columns:
            warn_unused_timestamps(self._unused_time_columns, self._is_newest_first)

    def _detect_time_columns(self) -> tuple[tuple[str, ...], bool]:
        """Return the names of the timestamp columns that the model does not use, and whether they are descending."""
        sample = TableSample(self._table, self._config)
        time_columns = sample.find_timestamp_columns()
        if not time_columns or not set(time_columns).isdisjoint(self._indices):
            return (), False
        return tuple(sample.names[index] for index in time_columns), sample.is_newest_first(time_columns)

    def _iterate_matching_rows(self, dropped: Counter[str]) -> Iterator[Floats]:
        row_count = 0
        for chunk in self._table.iterate_chunks(self._indices, Counter() if self._config.where else dropped):
            rows, drop_counts = self._decode_chunk(
                chunk.select_rows(self._decoder.match_where(chunk)) if self._config.where else chunk
            )
            dropped.update({reason: int(counts.sum()) for reason, counts in drop_counts.items()})
            row_count += len(rows)
            yield rows[~np.isnan(rows[:, 0])]
        for column, value in {} if row_count else self._config.where.items():
            if (
                clean_column_name(value)
                not in (values := _list_column_values(self._table, self._config.columns.get(column, column), 100_000))
                and values
            ):
                raise InputError(
                    f"{self._table.label}: no row has {column} = {value!r}; {format_suggestion(value, values)}"
                )

    def iterate_coded_rows(self, codes: dict[SiteKey, int], dropped: dict[int, Counter[str]]) -> Iterator[Floats]:
        """Yield the rows of all sites as [site code, timestamp, *values], filling `codes` and `dropped` by site."""
        for chunk in self._table.iterate_chunks(self._indices, Counter()):
            keys = list(zip(*map(convert_to_site_names, chunk.columns[self._decoder.time_columns.stop :]), strict=True))
            for key in dict.fromkeys(keys):
                codes.setdefault(key, len(codes))
            sites = np.fromiter(map(codes.__getitem__, keys), np.intp, len(keys))
            rows, drop_counts = self._decode_chunk(chunk, sites)
            for reason, counts in drop_counts.items():
                counts_by_site = np.bincount(sites, counts)
                for code in np.flatnonzero(counts_by_site).tolist():
                    dropped[code][reason] += int(counts_by_site[code])
            yield np.column_stack([sites, rows])[~np.isnan(rows[:, 0])]

    def _decode_chunk(
        self, chunk: CellChunk, sites: NDArray[np.intp] | None = None
    ) -> tuple[Floats, dict[str, NDArray[np.intp]]]:
        """Return the rows and drop counts of `chunk`. Raises InputError with the location of an invalid cell."""

        def raise_error(column: int, _reason: str, row: int, message: str) -> None:
            location = f"{self._table.unit} {chunk.line_numbers[row]}, column {self._names[column]!r}"
            raise InputError(f"{self._table.label}, {location}: {message}")

        rows, drop_counts = self._decoder.decode_chunk(chunk, raise_error, sites)
        if (lacks_timestamp := np.isnan(rows[:, 0])).any():
            drop_counts["no stamp"] = lacks_timestamp.astype(np.intp)
        return rows, drop_counts


@lru_cache(64)
def warn_unused_timestamps(names: tuple[str, ...], is_reversed: bool) -> None:
    """Warn that the timestamp columns `names` are unused. The cache limits this to once per set of columns."""
    log.warning(
        "each row is one step%s, so missing or duplicate timestamps are not detected; to use the timestamps, add %s",
        ", in reverse order because the newest is first" if is_reversed else "",
        " ".join(f"--time {name!r}" for name in names),
    )


class MultiSiteScan:
    """A table partitioned by site on disk, so that reading another site costs only that site's rows."""

    def __init__(self, scan: TableScan, width: int) -> None:
        self._scan = scan
        self._spool = Spool(width)
        self._codes: dict[SiteKey, int] = {}
        self._dropped: dict[int, Counter[str]] = defaultdict(Counter)
        self._extents: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for block in regroup_blocks(scan.iterate_coded_rows(self._codes, self._dropped), 2 * self._spool.block_rows):
            block = block[np.argsort(block[:, 0], kind="stable")]
            codes, starts, counts = np.unique(block[:, 0], return_index=True, return_counts=True)
            for code, start, count in zip(
                codes.tolist(), (starts + len(self._spool)).tolist(), counts.tolist(), strict=True
            ):
                self._extents[int(code)].append((start, start + count))
            self._spool.append_rows(block[:, 1:])

    def __contains__(self, site: SiteKey) -> bool:
        return site in self._codes

    def iterate_rows(self, site: SiteKey, dropped: Counter[str]) -> Iterator[Floats]:
        """Yield blocks of the rows of `site`, and add its drop counts to `dropped`."""
        dropped.update(self._dropped[self._codes[site]])
        return self._scan.order_oldest_first(
            self._spool.read_rows(*extent) for extent in self._extents[self._codes[site]]
        )
