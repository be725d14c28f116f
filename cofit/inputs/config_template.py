"""Rendering of the commented network.toml that `cofit init` writes."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
from tomlkit.items import Item, Table

from cofit.common.config.load import SECTIONS
from cofit.common.readings import Floats
from cofit.inputs.config_inference import InferredConfig

_EXAMPLE_SETTINGS: dict[str, dict[str, Any]] = {
    "model": {"inputs": [], "kind": "arx", "order": "auto", "horizon": 1, "forgetting": 1.0},
    "network": {"topology": "exponential"},
    "source": {"time": ["time"], "step": "10min", "hold": "30min", "missing": [-9999], "timezone": "Europe/Berlin"},
}
"""The most commonly used keys. Those that are not set are written as comments with these values."""
_MAX_LISTED_COLUMNS = 100


def render_config(inferred: InferredConfig, directory: Path) -> str:
    """Return the text of network.toml for `inferred`, with paths relative to `directory`."""
    document = tomlkit.document()
    introduction = "`cofit check` shows what these settings read, and `cofit fit network.toml` fits the model."
    for line in (introduction, *_describe_columns(inferred.columns)):
        document.add(tomlkit.comment(line))
    document.add(tomlkit.nl())
    settings = inferred.config.model_dump(exclude_unset=True)
    for name in _EXAMPLE_SETTINGS:
        document[name] = _build_table(name, settings.get(name, {}), inferred.inferred_keys)
    agents = tomlkit.table(is_super_table=True)
    for name, agent in settings["agents"].items():
        source = agent["source"] | {"url": _format_relative_path(Path(agent["source"]["url"]), directory)}
        agents[name] = tomlkit.table().add("source", _create_inline_item(source if len(source) > 1 else source["url"]))
    document["agents"] = agents
    return tomlkit.dumps(document)


def _describe_columns(columns: dict[str, Floats]) -> list[str]:
    """Return comment lines with the range and the fraction of missing values of each of `columns`."""
    lines = ["The measurements that every file has, with their range in the first rows:"] if columns else []
    listed = {tomlkit.string(name).as_string(): columns[name] for name in list(columns)[:_MAX_LISTED_COLUMNS]}
    for name, values in listed.items():
        present = values[np.isfinite(values)]
        value_range = f"{present.min():g} to {present.max():g}, " if len(present) else ""
        missing_fraction = 1 - len(present) / len(values)
        lines.append(f"  {name.ljust(max(map(len, listed)))}  {value_range}{missing_fraction:.0%} missing")
    return lines


def _build_table(name: str, settings: dict[str, Any], inferred_keys: list[str]) -> Table:
    """Return the table `name` with `settings` and the commented-out examples, each below its description."""
    table, examples = tomlkit.table(), _EXAMPLE_SETTINGS[name]
    for key in settings | examples:
        note = " Inferred: review it." if key in inferred_keys else ""
        table.add(tomlkit.comment(f"{SECTIONS[name].model_fields[key].description}{note}"))
        if key in settings:
            table.add(key, _create_inline_item(settings[key]))
        else:
            table.add(tomlkit.comment(tomlkit.dumps({key: examples[key]}).strip()))
    return table


def _create_inline_item(value: Any) -> Item:
    """Return `value` as a single-line TOML item, with integral floats as integers."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _create_inline_item(item) for key, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_create_inline_item, value))
        return array
    is_integral = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    item: Item = tomlkit.item(int(value) if is_integral else value)
    return item


def _format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, or absolute if that would go up more than two levels."""
    path = path.parent.resolve() / path.name
    relative = Path(os.path.relpath(path, directory.resolve()))
    if relative.parts.count("..") > 2:
        return path.as_posix()
    # The prefix prevents the path from being parsed as a URL, a home directory or standard input.
    return ("./" if re.match(r"[~-]|[^/]*:", relative.as_posix()) else "") + relative.as_posix()
