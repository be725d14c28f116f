"""Normalizes the `data` argument of `cofit.fit`: paths, tables and (X, y) pairs, singly or in a list or dict."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cofit.common.errors import InputError


def is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def is_network_file(item: Any) -> bool:
    return is_path(item) and Path(item).suffix.lower() == ".toml"


def get_file_stem(path: str | os.PathLike[str]) -> str:
    """Return the file name of `path` without its compression suffix and its extension."""
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", os.fspath(path))).stem


def name_sites(data: Any) -> dict[str, Any]:
    """Return each site in `data` by agent name: its dict key, its file stem, or "site-N" by position."""
    if isinstance(data, Mapping) and data and all(map(_is_site, data.values())):
        return {str(name): item for name, item in data.items()}
    if isinstance(data, list) and _is_pair(tuple(data)) and not _is_site(data[1]):  # fit(X, y)
        data = tuple(data)
    items: Sequence[Any] = [data] if _is_site(data) or not isinstance(data, Sequence) else data
    sites: dict[str, Any] = {}
    for number, item in enumerate(items, 1):
        if not _is_site(item):
            raise InputError(f"can't fit a {type(item).__name__}; give paths, data frames, dicts of columns or (X, y)")
        name = get_file_stem(item) if is_path(item) else f"site-{number}"
        if name in sites:
            raise InputError(
                f"{sites[name]} and {item} would both be agent {name!r}; rename one, or use a network.toml"
            )
        sites[name] = item
    return sites


def convert_to_table(item: Any, options: dict[str, Any]) -> Any:
    """Convert an (X, y) pair to a dict of columns, and return any other `item` unchanged.

    Sets `options["inputs"]` and `options["outputs"]` to the column names, unless they are already set.
    """
    if not _is_pair(item):
        return item
    table: dict[str, Any] = {}
    for key, prefix, values in (("inputs", "x", item[0]), ("outputs", "y", item[1])):
        columns = _split_columns(values, prefix)
        names = options.setdefault(key, list(columns))
        names = [names] if isinstance(names, str) else names
        if not columns.keys() & set(names):  # no name matches, so the columns are renamed by position
            if len(names) != len(columns):
                raise InputError(f"{key}: {len(names)} name(s) for {len(columns)} column(s); give one for each")
            columns = dict(zip(names, columns.values(), strict=True))
        table |= columns
    return table


def _get_column_names(table: Any) -> list[Any]:
    """Return the column names of `table`, or an empty list if it is not a table."""
    if isinstance(table, Mapping):
        return list(table)
    if isinstance(table, np.ndarray):
        return list(table.dtype.names or ())
    return list(table.column_names if hasattr(table, "column_names") else getattr(table, "columns", ()))


def _is_site(item: Any) -> bool:
    return is_path(item) or isinstance(item, Mapping) or bool(_get_column_names(item)) or _is_pair(item)


def _is_pair(item: Any) -> bool:
    """Return whether `item` is an (X, y) pair. Two tables with a common column name are two sites instead."""
    if not isinstance(item, tuple) or len(item) != 2:
        return False
    are_arrays = all(isinstance(part, list) or getattr(part, "shape", ()) for part in item)
    return are_arrays and not set(_get_column_names(item[0])) & set(_get_column_names(item[1]))


def _split_columns(values: Any, prefix: str) -> dict[str, Any]:
    """Return the columns of `values` by name. Unnamed columns are called `prefix`, plus an index if `values` is 2-D."""
    if (names := _get_column_names(values)) and all(isinstance(name, str) for name in names):
        return {name: values[name] for name in names}
    try:
        array = np.asanyarray(values)
    except ValueError:
        raise InputError(f"the rows of {prefix} differ in length; give each row one value for each column") from None
    if array.ndim == 1:
        name = getattr(values, "name", None)
        return {name if name and isinstance(name, str) else prefix: array}
    return {f"{prefix}{index}": array[:, index] for index in range(array.shape[1])}
