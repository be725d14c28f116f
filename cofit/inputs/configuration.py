"""Builds a network configuration from the arguments of `cofit.fit`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cofit.agent.sources import list_distinct_values
from cofit.common.config.load import build_config, load_config, resolve_url
from cofit.common.config.network_file import NetworkFile
from cofit.common.errors import InputError
from cofit.common.limits import MAX_AGENTS
from cofit.inputs.sites import convert_to_table, is_network_file, is_path, name_sites

_OPTION_ALIASES = {"output": "outputs", "input": "inputs"}


def configure_network(data: Any, site: str | None, options: Mapping[str, Any]) -> tuple[NetworkFile, dict[str, Any]]:
    """Return (configuration, in-memory tables by agent name) for the arguments of `cofit.fit`.

    If `site` names a column, each of its distinct values becomes an agent. `options` are keys of network.toml.
    """
    options = {_OPTION_ALIASES.get(key, key): _convert_numpy_value(value) for key, value in options.items()}
    sites = name_sites(data)
    network_files = [item for item in sites.values() if is_network_file(item)]
    if network_files and (len(sites) > 1 or site):
        raise InputError(
            f"{network_files[0]}: a network file lists its own agents; give it alone, without files or --site"
        )
    if network_files:
        return load_config(Path(network_files[0]), options), {}
    tables = {name: convert_to_table(item, options) for name, item in sites.items() if not is_path(item)}
    sources: dict[str, dict[str, Any]] = {
        name: {"url": resolve_url(os.fspath(item), Path()) if is_path(item) else ""} for name, item in sites.items()
    }
    config = build_config(options, {name: {"source": source} for name, source in sources.items()})
    if site is None:
        return config, tables
    agents: dict[str, Any] = {}
    split_tables = {}
    for name, source in sources.items():
        values = list_distinct_values(config.get_source_config(name), site, tables.get(name))
        if len(agents) + len(values) > MAX_AGENTS:
            raise InputError(f"{name}: column {site!r} names {len(values):,} sites, and the limit is {MAX_AGENTS:,}")
        for value in values:
            if value in agents:
                raise InputError(f"site {value!r} is in {name} and in another file; put each site's rows in one file")
            agents[value] = {"source": source | {"where": config.source.where | {site: value}}}
            if name in tables:
                split_tables[value] = tables[name]
    return build_config(options, agents), split_tables


def _convert_numpy_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
