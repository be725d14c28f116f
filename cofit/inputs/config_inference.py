"""Inference of settings from the first rows of data files, for `cofit init`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cofit.agent.sources import list_distinct_values
from cofit.agent.sources.formats.column_names import find_column, normalize_column_name, strip_unit
from cofit.agent.sources.formats.decoder import convert_to_site_names
from cofit.agent.sources.formats.files import open_table
from cofit.agent.sources.formats.numbers import parse_numeric_markers
from cofit.agent.sources.formats.sample import TableSample
from cofit.common.config.load import build_config
from cofit.common.config.network_file import NetworkFile
from cofit.common.config.source import SourceConfig
from cofit.common.config.values import wrap_in_list
from cofit.common.errors import InputError
from cofit.common.readings import Floats
from cofit.inputs.granger_causality import compute_granger_gains
from cofit.inputs.sites import get_file_stem

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".log", ".json", ".jsonl", ".ndjson", ".parquet"}
_COMPRESSION_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}
_SITE_COLUMN_NAMES = {
    word + suffix for word in ("site", "station", "room", "device", "location") for suffix in ("", "id", "name")
}
_INDEX_COLUMN_NAMES = {"", "#", "no", "no.", "id", "index", "record", "row"}
_COMMON_MISSING_MARKERS = (
    -99,
    -99.9,
    -100,
    -127,
    -200,
    -999,
    -999.9,
    -6999,
    -7999,
    -9999,
    -9999.9,
    -32767,
    -32768,
    -99999,
)
_DIAGNOSTIC_COLUMN = re.compile(r"batt|rssi|label|flag|status", re.I)
_MAX_INPUTS = 4
_MAX_CANDIDATES = 24  # the run time is quadratic in this


@dataclass(frozen=True, slots=True)
class InferredConfig:
    """The settings for a set of files, with the sample values that they were inferred from."""

    config: NetworkFile
    inferred_keys: list[str]
    """The keys that were inferred because no option set them."""
    columns: dict[str, Floats]
    """The sampled values of each measurement column that all files have."""


def infer_config(paths: Sequence[Path], site: str | None, options: Mapping[str, Any]) -> InferredConfig:
    """Return the settings for the files or directories in `paths`, with one agent per file or per value of `site`.

    `options` are keys of network.toml and override the inferred values.
    """
    base_config = build_config(
        {"outputs": "y"} | {key: options[key] for key in options.keys() & SourceConfig.model_fields}
    )
    files = {path: _SampledFile(path, base_config.source) for path in _list_table_files(paths)}
    first_file = next(iter(files.values()))
    if site is None and len(files) == 1:
        site = first_file.find_site_column()
    markers = sorted({marker for file in files.values() for marker in file.detect_markers()})
    measurements = {
        index: np.where(np.isin(values, [*markers, *parse_numeric_markers(base_config.source.missing)]), np.nan, values)
        for index, values in first_file.parse_measurements(site).items()
    }
    names = _find_common_names(
        list(measurements), first_file, list(files.values()), is_required="outputs" not in options
    )
    columns = {name: measurements[index] for index, name in names.items()}
    inferred = _infer_model(names, measurements, first_file, first_file.get_first_site_rows(site), options)
    inferred |= {key: value for key, value in (("time", first_file.time), ("missing", markers)) if value}
    agents: dict[str, Any] = {}
    for path, file in files.items():
        overrides: dict[str, Any] = {"url": str(path)} | ({} if file.time == first_file.time else {"time": file.time})
        sources = {get_file_stem(path): overrides}
        if site is not None:
            values = list_distinct_values(
                base_config.source.model_copy(update=overrides | {"url": str(path.absolute())}), site
            )
            sources = {value: overrides | {"where": base_config.source.where | {site: value}} for value in values}
        for name, source in sources.items():
            if name in agents:
                raise InputError(f"{agents[name]['source']['url']} and {path} would both be agent {name!r}; rename one")
            agents[name] = {"source": source}
    config = build_config(inferred | dict(options), agents)
    for file in files.values():
        for name in (*config.model.columns, *file.time):
            file.get_column_index(name)
    return InferredConfig(config, [key for key in inferred if key not in options], columns)


class _SampledFile:
    """A data file with a sample of its first rows and the names of its time columns."""

    def __init__(self, path: Path, config: SourceConfig) -> None:
        self._config = config
        self.label = str(path)
        self._table = open_table(config, path, self.label)
        self.sample = TableSample(self._table, config, row_count=4096)
        self.time = config.time or [self.sample.names[index] for index in self.sample.find_timestamp_columns()]
        self._time_indices = [self.get_column_index(name) for name in self.time]

    def get_column_index(self, name: str) -> int:
        """Return the index of the column `name`. Raises InputError if it is absent or ambiguous."""
        return find_column(self._config.columns.get(name, name), self._table.headers, self.label)

    def find_column_index(self, name: str) -> int | None:
        """Return the index of the column `name`, or None if it is absent or ambiguous."""
        with suppress(InputError):
            return self.get_column_index(name)
        return None

    def parse_measurements(self, site: str | None = None) -> dict[int, Floats]:
        """Return the numeric columns by index, excluding the timestamp, the `site` column and row counters."""
        excluded = [*self._time_indices, *([] if site is None else [self.get_column_index(site)])]
        values_by_index = {}
        for index, name in enumerate(self.sample.names):
            values = (
                None
                if index in excluded or normalize_column_name(name) in _INDEX_COLUMN_NAMES
                else self.sample.parse_numbers(index)
            )
            if values is not None and np.isfinite(values).any() and set(np.diff(values)) not in ({1}, {-1}):
                values_by_index[index] = values
        return values_by_index

    def get_first_site_rows(self, site: str | None) -> NDArray[np.intp]:
        """Return the indices of the sampled rows of the first site, in chronological order."""
        rows = np.arange(len(self.sample.cells[0]))
        for column in [*self._config.where, *([] if site is None else [site])]:
            sites = np.array(convert_to_site_names(self.sample.cells[self.get_column_index(column)]))[rows]
            rows = rows[sites == sites[:1]]
        return rows[::-1] if self._time_indices and self.sample.is_newest_first(self._time_indices) else rows

    def detect_markers(self) -> list[float]:
        """Return the common missing-value markers that are far below all other values of some column."""
        markers = []
        for values in self.parse_measurements().values():
            distinct = np.unique(values[np.isfinite(values)])
            if len(distinct) > 5 and distinct[1] - distinct[0] > distinct[-1] - distinct[1]:
                markers += [marker for marker in _COMMON_MISSING_MARKERS if marker == distinct[0]]
        return markers

    def find_site_column(self) -> str | None:
        """Return a column with a typical site name, or a text column that distinguishes rows with equal timestamps."""
        row_count = len(self.sample.cells[0])
        has_duplicate_timestamps = (
            bool(self._time_indices) and self.sample.count_distinct_rows(self._time_indices) < 0.75 * row_count
        )
        for index, name in enumerate(self.sample.names):
            if index in self._time_indices:
                continue
            if (
                has_duplicate_timestamps
                and self.sample.parse_numbers(index) is None
                and self.sample.count_distinct_rows([index]) <= row_count / 2
            ):
                if self.sample.count_distinct_rows([*self._time_indices, index]) > 0.95 * row_count:
                    return name
            elif (
                normalize_column_name(name) in _SITE_COLUMN_NAMES
                and self.sample.count_distinct_rows([index]) <= row_count / 2
            ):
                return name
        return None


def _list_table_files(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by the data files in it."""
    table_paths = []
    for path in paths:
        files = [path]
        if path.is_dir():
            files = sorted(
                file
                for file in path.iterdir()
                if file.suffix.lower() in _TABLE_SUFFIXES | _COMPRESSION_SUFFIXES
                and not file.name.lower().startswith((".", "~", "readme", "licen"))
            )
        if not files:
            raise InputError(f"{path}: the directory has no tables, such as .csv files; name the files")
        table_paths += files
    return table_paths


def _find_common_names(
    indices: list[int], first_file: _SampledFile, files: list[_SampledFile], is_required: bool
) -> dict[int, str]:
    """Return a name that matches in all `files` for each of the columns `indices` of `first_file` that has one.

    If `is_required`, raise InputError when no column is common to all files.
    """
    names = {index: first_file.sample.names[index] for index in indices}
    # For a long name, prefer the variant without the unit, which may include the logger's serial number.
    variants_by_index = {
        index: [name, strip_unit(name)][:: 1 if len(name) <= 24 else -1] for index, name in names.items()
    }
    for file in files:
        variants_by_index = {
            index: [variant for variant in variants if file.find_column_index(variant) is not None]
            for index, variants in variants_by_index.items()
        }
        if is_required and variants_by_index and not any(variants_by_index.values()):
            raise InputError(
                f"{file.label} has none of the measurements of the files before it, such as {first_file.label}; "
                "one model needs the same columns at every site, so name only the files that are alike"
            )
    return {index: variants[0] for index, variants in variants_by_index.items() if variants}


def _infer_model(
    names: dict[int, str],
    measurements: dict[int, Floats],
    file: _SampledFile,
    rows: NDArray[np.intp],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """Return `outputs` and `inputs` by Granger causality over the sampled `rows`, respecting `options`.

    The output is the column with the largest gain from another, and the inputs are those that give it the largest
    gains. Ties are resolved by column order.
    """
    configured = {
        key: [file.get_column_index(name) for name in wrap_in_list(options.get(key, []))]
        for key in ("outputs", "inputs")
    }
    usable = {
        index: name
        for index, name in names.items()
        if index not in (*configured["outputs"], *configured["inputs"])
        and np.isfinite(measurements[index]).mean() > 0.5
        and np.nanmin(measurements[index]) < np.nanmax(measurements[index])
    }
    usable = {index: name for index, name in usable.items() if not _DIAGNOSTIC_COLUMN.search(name)} or usable
    if not usable and not configured["outputs"]:
        raise InputError(f"{file.label}: it has no column of changing numbers to predict; name one with --output")
    candidates = list(usable)[:_MAX_CANDIDATES]
    compared = [*candidates, *configured["outputs"][:1], *configured["inputs"][:_MAX_CANDIDATES]]
    table = np.full((len(file.sample.cells[0]), len(compared)), np.nan)
    for position, index in enumerate(compared):
        table[:, position] = measurements.get(index, np.nan)
    gains = compute_granger_gains(table[rows])
    inferred = {}
    if configured["outputs"]:
        output = len(candidates)
    else:
        output = int(gains[: len(candidates), len(candidates) if configured["inputs"] else 0 :].max(axis=1).argmax())
        inferred["outputs"] = [usable[candidates[output]]]
    ranking = [
        position
        for position in np.argsort(-gains[output, : len(candidates)], kind="stable").tolist()
        if position != output
    ]
    return inferred | {"inputs": [usable[candidates[position]] for position in ranking[:_MAX_INPUTS]]}
