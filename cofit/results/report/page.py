"""Builds the template context of the HTML report and renders it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from cofit.common.config.model import ModelConfig
from cofit.common.config.values import format_duration
from cofit.common.models import build_model
from cofit.common.models.base import Model
from cofit.common.protocol.document import AgentResult, ResultDocument
from cofit.results.diagnosis import SiteAssessment, assess_sites, list_findings
from cofit.results.report import charts
from cofit.results.report.axes import format_number
from cofit.results.report.whiteness import WhitenessResult, assess_whiteness
from cofit.results.result import PlotData

_MAX_PLOTTED_SITES = 60  # summed over all outputs, to bound the page size
_MAX_PLOTTED_TERMS = 48
_CSS_CLASSES = {
    "quarantined": "outlier",
    "stands out": "outlier",
    "differs": "warning",
    "affected": "local",
    "fits": "local",
    "too few rows": "local",
}


@dataclass(frozen=True)
class SiteSummary:
    """What the report shows about one site for one output."""

    name: str
    agent: AgentResult
    assessment: SiteAssessment
    css_class: str
    whiteness: WhitenessResult | None


def render_report(document: ResultDocument, plot_data: Mapping[str, PlotData], finished: bool) -> str:
    """Return the HTML page for `document`, which must have a contributing agent.

    Agents absent from `plot_data` get no prediction chart. If `finished` is False, the page says the run was stopped.
    """
    config, agents, reference = document.model, document.contributing_agents, document.reference_agent
    model = build_model(ModelConfig(**build_model(config, document.interval).freeze_config(reference.order)))
    assessments = assess_sites(document)
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": format_number, "count": "{:,}".format, "duration": format_duration}
    return environment.get_template("page.html").render(
        document=document,
        config=config,
        settings=config.model_dump(exclude_defaults=True, exclude={"layer", "initial", "outputs", "inputs", "kind"}),
        horizon=model.horizon,
        agents=agents,
        reference=reference,
        has_converged=all(agent.coefficients == reference.coefficients for agent in agents.values()),
        finished=finished,
        findings=list_findings(document, assessments),
        sections=[_build_section(model, document, plot_data, output, assessments[output]) for output in config.outputs],
        format_time=charts.format_time,
        version=version("cofit"),
        creation_time=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )


def _build_section(
    model: Model,
    document: ResultDocument,
    plot_data: Mapping[str, PlotData],
    output: str,
    assessments: Mapping[str, SiteAssessment],
) -> dict[str, Any]:
    """Return the context of section.html for `output`, with outlier sites listed first."""
    agents, reference = document.contributing_agents, document.reference_agent
    css_classes = {name: _CSS_CLASSES[assessment.standing] for name, assessment in assessments.items()}
    sites = [
        SiteSummary(
            name, agent, assessments[name], css_classes[name], assess_whiteness(agent.monitoring.whiteness.get(output))
        )
        for name, agent in agents.items()
    ]
    sites.sort(key=lambda site: list(_CSS_CLASSES.values()).index(site.css_class))
    plotted_sites = sites[: max(3, _MAX_PLOTTED_SITES // model.output_count)]
    # The order is reversed so that outlier sites are drawn last, above the others.
    site_entries = {site.name: site.agent.document() for site in reversed(plotted_sites)} if len(agents) > 1 else {}
    reference_entry = reference.document()
    reference_name = next(name for name, agent in agents.items() if agent is reference)
    terms = list(reference.coefficients[output])
    return {
        "output": output,
        "sites": sites,
        "rmse": _pool_rmse((agent.rows_scored, agent.rmse[output]) for agent in agents.values()),
        "baseline": _pool_rmse((agent.rows_scored, agent.baseline_rmse[output]) for agent in agents.values()),
        "terms": terms,
        "strips": {
            term: charts.build_strip_chart(term, output, reference_entry, site_entries, css_classes)
            for term in terms[:_MAX_PLOTTED_TERMS]
        },
        "responses": charts.build_response_charts(model, reference_entry, site_entries, css_classes, output),
        "path": charts.build_path_chart(plot_data.get(reference_name, {}), output),
        "fits": [(site, charts.build_fit_chart(plot_data.get(site.name, {}), output)) for site in plotted_sites],
    }


def _pool_rmse(scores: Iterable[tuple[int, float | None]]) -> float | None:
    """Return the RMSE over all rows from each site's (row count, RMSE), or None if no row was scored."""
    known_scores = [(row_count, rmse) for row_count, rmse in scores if rmse is not None]
    if not (total_row_count := sum(row_count for row_count, _ in known_scores)):
        return None
    return math.hypot(*(math.sqrt(row_count / total_row_count) * rmse for row_count, rmse in known_scores))
