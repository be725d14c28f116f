"""Reads the data to forecast with the fit's source settings, and matches it to the saved sites."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cofit.agent.core.ingestion import Ingestor
from cofit.agent.sources import get_source_column_names, open_frame_source, open_source
from cofit.agent.sources.formats.frames import FrameTable
from cofit.agent.sources.formats.scan import find_columns
from cofit.common.config.load import resolve_url, validate_config
from cofit.common.config.source import SourceConfig, is_live
from cofit.common.config.values import format_duration
from cofit.common.errors import InputError, format_suggestion
from cofit.common.models import is_lagged_model
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings
from cofit.common.source import Source
from cofit.inputs.configuration import configure_network
from cofit.inputs.sites import convert_to_table, is_network_file, is_path, name_sites
from cofit.results.saved.file import ModelFile

log = logging.getLogger(__name__)


class SiteData(NamedTuple):
    """All readings of one site."""

    name: str
    site: str | None
    """The matching site of the saved model, or None for a new site."""
    readings: Readings
    metadata: SourceMetadata


def read_site_data(
    saved: ModelFile, data: Any, column: str | None, as_site: str | None, keys: Mapping[str, Any], require_outputs: bool
) -> Iterator[SiteData]:
    """Yield the readings of each site in `data`, split by `column`. The [source] `keys` override the saved ones."""
    if as_site is not None and as_site not in saved.sites:
        raise InputError(f"the model has no site {as_site!r}; {format_suggestion(as_site, saved.sites)}")
    overrides = validate_config(SourceConfig, keys).model_dump(exclude_unset=True)
    data_by_name = _name_data(saved, data)
    has_network_file = any(map(is_network_file, data_by_name.values()))
    options = overrides
    if not has_network_file:
        options = saved.model.model_dump(include={"outputs", "inputs"}) | _get_explicit_keys(saved.source) | overrides
        column = column or _find_site_column(saved, data_by_name, options)
    config, tables = configure_network(data_by_name, column, options)
    for name in config.agents:
        site = as_site or _find_saved_site(saved, name)
        site_keys = _get_explicit_keys(saved.sites[site].source) if site and not has_network_file else {}
        source = validate_config(
            SourceConfig,
            site_keys | _get_explicit_keys(config.get_source_config(name)) | {"follow": overrides.get("follow", False)},
        )
        if is_live(source):
            raise InputError(f"{name}: this is a live source, and predict reads files; use [output] forecasts instead")
        yield SiteData(name, site, *_read_readings(saved, source, name, tables.get(name), require_outputs))


def _get_explicit_keys(source: SourceConfig) -> dict[str, Any]:
    return source.model_dump(exclude_unset=True)


def _name_data(saved: ModelFile, data: Any) -> dict[str, Any]:
    """Return `data` by site name. A single table is named "table", so that it does not match the fit's first site."""
    if isinstance(data, np.ndarray) and not data.dtype.names:
        inputs = saved.model.inputs
        if data.shape[1:] != (len(inputs),) and not (data.ndim == len(inputs) == 1):
            raise InputError(f"an array of shape {data.shape} can't be the inputs; give a column for each of {inputs}")
        data = dict(zip(inputs, np.atleast_2d(data.T), strict=True))
    data_by_name = name_sites(data)
    return (
        {"table": data} if not is_path(data) and any(item is data for item in data_by_name.values()) else data_by_name
    )


def _find_saved_site(saved: ModelFile, name: str) -> str | None:
    """Return the saved site with this `name`, or else the only one with it as alias, or else the only site."""
    aliased = [site for site, entry in saved.sites.items() if entry.alias == name]
    if name in saved.sites:
        return name
    return next(iter(aliased or saved.sites)) if len(aliased or saved.sites) == 1 else None


def _find_site_column(saved: ModelFile, data_by_name: Mapping[str, Any], options: dict[str, Any]) -> str | None:
    """Return the fit's site column if all of `data_by_name` has it and `where` does not select on it."""
    if saved.site_column is None or saved.site_column in options.get("where", {}):
        return None
    source = SourceConfig(**{key: options[key] for key in ("columns", "encoding") if key in options})
    for name, item in data_by_name.items():
        url, table = (
            (resolve_url(str(item), Path()), None) if is_path(item) else ("", convert_to_table(item, dict(options)))
        )
        if not _has_columns(source.model_copy(update={"url": url}), [saved.site_column], name, table):
            return None
    return saved.site_column


def _has_columns(source: SourceConfig, columns: list[str], name: str, table: Any) -> bool:
    """Return whether `table`, or `source` if `table` is None, has all `columns`."""
    try:
        if table is None:
            get_source_column_names(source, columns, name)
        else:
            find_columns(FrameTable(name, table), [source.columns.get(column, column) for column in columns])
    except InputError:
        return False
    return True


def _read_readings(
    saved: ModelFile, source: SourceConfig, name: str, table: Any, require_outputs: bool
) -> tuple[Readings, SourceMetadata]:
    """Read and screen all of `source` or `table`. Without `require_outputs`, absent output columns become NaN."""
    model = saved.model
    missing_outputs = (
        [] if require_outputs or not model.inputs or _has_columns(source, model.outputs, name, table) else model.outputs
    )
    if missing_outputs:
        log.info(
            "%s has no column %s, so there is nothing to compare with", name, " or ".join(map(repr, missing_outputs))
        )
        rules = {
            key: {column: rule for column, rule in getattr(source, key).items() if column not in missing_outputs}
            for key in ("valid", "hold")
        }
        source = source.model_copy(update=rules)
    ingestor, batches = Ingestor(name, model, None, live=False), []
    with closing(_open_at_model_interval(saved, source, model.columns[len(missing_outputs) :], name, table)) as opened:
        if opened.metadata.length is None:
            raise InputError(f"{name}: this source has no end, and predict reads files")
        while not ingestor.ended:
            batch = opened.read()
            values = np.pad(batch.readings.values, [(0, 0), (len(missing_outputs), 0)], constant_values=np.nan)
            batches.append(ingestor.ingest_batch(replace(batch, readings=Readings(batch.readings.steps, values))))
    return Readings.concatenate_all(batches), opened.metadata


def _open_at_model_interval(
    saved: ModelFile, source: SourceConfig, columns: list[str], name: str, table: Any
) -> Source:
    """Open the source at the fit's interval, which the lags refer to: average finer data, and reject coarser."""
    opened = open_source(source, columns, name) if table is None else open_frame_source(table, source, columns, name)
    source_interval, model_interval = opened.metadata.interval, saved.interval
    ignores_time = not is_lagged_model(saved.model) and saved.model.horizon == 1
    if (
        ignores_time
        or source_interval is None
        or model_interval is None
        or abs(source_interval / model_interval - 1) < 1e-6
    ):
        return opened
    opened.close()
    if source.step or source_interval > model_interval:
        raise InputError(
            f"{name} has a reading every {format_duration(source_interval)}, and the model was fitted to steps of "
            f"{format_duration(model_interval)}; fit a model with --step {format_duration(source_interval)}, or give "
            f"--step {format_duration(model_interval)} here, with --hold to fill the steps between"
        )
    log.info("%s: averaging its readings over the model's steps of %s", name, format_duration(model_interval))
    return _open_at_model_interval(saved, source.model_copy(update={"step": model_interval}), columns, name, table)
