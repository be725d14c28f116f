"""Converts the result of a run into the content of a saved model file."""

from collections.abc import Mapping
from typing import Any

from cofit.common.config.source import SourceConfig, is_live
from cofit.common.errors import InputError
from cofit.common.models import build_model
from cofit.common.protocol.document import ResultDocument
from cofit.common.protocol.report import ByTerm
from cofit.inputs.sites import get_file_stem
from cofit.results.saved.file import ModelFile

# `url` and `options` are never saved, because they can contain a password.
_GENERIC_SOURCE_KEYS = {"step", "hold", "missing", "valid"}
_FILE_FORMAT_KEYS = {"time", "columns", "where", "timezone", "date_order", "time_format", "decimal", "encoding"}


def create_model_file(document: ResultDocument, sources: Mapping[str, SourceConfig]) -> ModelFile:
    """Return the saved form of `document`, with the parsing settings of `sources` (by agent name).

    Raises InputError if no agent contributes a row.
    """
    agents = document.contributing_agents
    if not agents:
        raise InputError("there is no model yet, because no agent has learned a row")
    model, reference = build_model(document.model, document.interval), document.reference_agent
    sources = {name: sources.get(name, SourceConfig()) for name in agents}
    settings = {name: _get_parsing_settings(source) for name, source in sources.items()}
    site_column = _find_site_column(list(sources.values()))
    shared_settings = {
        key: value
        for key, value in next(iter(settings.values())).items()
        if all(other.get(key) == value for other in settings.values())
    }
    if "where" not in shared_settings and site_column:
        filters = next(iter(sources.values())).where
        shared_settings["where"] = {column: value for column, value in filters.items() if column != site_column}
    order = max([reference.order, *(agent.site_fit.order for agent in agents.values() if agent.site_fit)])
    term_names, sites = [term.name for term in model.list_terms(order)], {}
    for name, agent in agents.items():
        fit, noise = (agent.site_fit, agent.site_fit.noise) if agent.site_fit else (agent, agent.own_noise)
        site: dict[str, Any] = {"rows": agent.rows_used, "intercept": fit.intercept, "noise": noise}
        if fit.coefficients != reference.coefficients:
            site["coefficients"] = _pad_terms(fit.coefficients, term_names, 0.0)
        if (alias := _get_site_alias(sources[name], site_column)) not in ("", name):
            site["alias"] = alias
        if overrides := {key: value for key, value in settings[name].items() if key not in shared_settings}:
            site["source"] = overrides
        sites[name] = site
    return ModelFile.model_validate(
        reference.model_dump(include={"noise", "noise_correlation"})
        | {"coefficients": _pad_terms(reference.coefficients, term_names, 0.0)}
        | {"stderr": _pad_terms(reference.stderr, term_names, None)}
        | {"model": model.freeze_config(order), "interval": document.interval}
        | {"source": shared_settings, "site_column": site_column, "sites": sites}
    )


def _pad_terms(table: ByTerm, term_names: list[str], filler: float | None) -> ByTerm:
    """Return `table` with `filler` for each of `term_names` that is beyond its order."""
    return {output: dict.fromkeys(term_names, filler) | values for output, values in table.items()}


def _get_parsing_settings(source: SourceConfig) -> dict[str, Any]:
    """Return the non-default settings of `source` that also apply to the files given to `predict`."""
    is_tabular = not is_live(source.model_copy(update={"follow": False}))
    keys = _GENERIC_SOURCE_KEYS | _FILE_FORMAT_KEYS if is_tabular else _GENERIC_SOURCE_KEYS
    return source.model_dump(include=keys, exclude_defaults=True)


def _find_site_column(sources: list[SourceConfig]) -> str | None:
    """Return the `where` column whose value differs among `sources`, or None unless there is exactly one."""
    columns = [key for key in sources[0].where if len({source.where.get(key) for source in sources}) > 1]
    return columns[0] if len(columns) == 1 else None


def _get_site_alias(source: SourceConfig, site_column: str | None) -> str:
    """Return the name that identifies the site in its data: its `site_column` value, its file stem, or ""."""
    if site_column:
        return source.where.get(site_column, "")
    return get_file_stem(source.url) if source.url.startswith("/") else ""
