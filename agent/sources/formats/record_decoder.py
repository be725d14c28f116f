"""Selection and decoding of the model's columns from the records of a live source."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from cofit.agent.sources.formats.cells import CellChunk
from cofit.agent.sources.formats.column_names import normalize_column_name
from cofit.agent.sources.formats.decoder import ChunkDecoder, get_required_columns
from cofit.agent.sources.formats.json_records import Record
from cofit.common.config.source import SourceConfig
from cofit.common.errors import format_suggestion
from cofit.common.readings import Floats

DropHandler = Callable[[str, str], None]
"""Called with the drop reason and an error message."""


class RecordDecoder:
    """Converts records to numeric rows. If `renamed`, the records use the model's column names, not the source's."""

    def __init__(self, config: SourceConfig, columns: list[str], renamed: bool = False) -> None:
        self._config = config
        self._names = [*columns, *config.time, *config.where] if renamed else get_required_columns(config, columns)
        self._column_count = len(columns)
        self.decoder = ChunkDecoder(config, columns, self._names)
        self._find_keys_cached = lru_cache(256)(self._find_keys)

    def decode_records(
        self, records: list[Record], arrival_times: Floats, dropped: Counter[str], on_drop: DropHandler
    ) -> Floats:
        """Return the rows [timestamp, *values] of `records`.

        Without `time`, the timestamps are `arrival_times`. Drops are counted in `dropped`, and those caused by an error
        are also passed to `on_drop`.
        """

        def report_drop(reason: str, message: str) -> None:
            dropped[reason] += 1
            on_drop(reason, message)

        keys = [self._find_keys_cached(tuple(record)) for record in records]
        selected_cells = [tuple(map(record.get, key)) for record, key in zip(records, keys, strict=True)]
        chunk = CellChunk(list(zip(*selected_cells, strict=True)) or [()] * len(self._names), np.arange(len(records)))
        mask = self.decoder.match_where(chunk)
        if missing_columns := {key: missing for key in set(keys) if (missing := self._find_missing_column(key))}:
            for row in np.flatnonzero(mask).tolist():
                if keys[row] in missing_columns:
                    reason, name = missing_columns[keys[row]]
                    report_drop(reason, f"a record has no {name!r}; {format_suggestion(name, map(str, records[row]))}")
                    mask[row] = False
        chunk = chunk if mask.all() else chunk.select_rows(mask)
        previous_invalid_count = dropped["bad stamp"]
        rows, drop_counts = self.decoder.decode_chunk(
            chunk, lambda i, reason, _, text: report_drop(reason, f"{self._names[i]!r}: {text}")
        )
        dropped.update({reason: int(counts.sum()) for reason, counts in drop_counts.items()})
        if not self._config.time:
            rows[:, 0] = arrival_times[chunk.line_numbers]
        for _ in range(int(np.isnan(rows[:, 0]).sum()) - (dropped["bad stamp"] - previous_invalid_count)):
            report_drop("no stamp", f"a record's {self._names[self._column_count]!r} is empty; send a timestamp")
        return rows[~np.isnan(rows[:, 0])]

    def _find_keys(self, record_keys: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the matching key among `record_keys` for each required column, or None where there is none."""
        keys_by_name = {normalize_column_name(str(key)): key for key in record_keys}
        return tuple(
            name if name in record_keys else keys_by_name.get(normalize_column_name(name)) for name in self._names
        )

    def _find_missing_column(self, keys: tuple[Any, ...]) -> tuple[str, str] | None:
        """Return the drop reason and the name of a missing column if a record with `keys` is unusable, else None."""
        if not any(key is not None for key in keys[: self._column_count]):
            return "no known column", self._names[0]
        if None in keys[self.decoder.time_columns]:
            return "no stamp", self._names[keys.index(None, self._column_count)]
        return None
