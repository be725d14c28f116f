"""Names the sites that are at fault, and the likely cause, for the terminal output and the HTML report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high
from typing import Any, Literal, NamedTuple

from cofit.common.protocol.document import ResultDocument
from cofit.common.protocol.report import Report
from cofit.results.column_faults import (
    ColumnProfile,
    build_profiles,
    compute_spread,
    find_swapped_columns,
    find_unit_conversions,
)
from cofit.results.sharing_cost import (
    SharingCost,
    compute_noise_floor,
    compute_sharing_costs,
    find_isolated_sites,
    select_peers,
)

# With years of rows every difference is significant, so a site also needs this relative increase in its residuals.
_MIN_INCREASE_TO_DIFFER, _MIN_INCREASE_TO_STAND_OUT = 0.1, 0.03
_MIN_NOISE_RATIO = 30.0  # healthy sites may differ widely in noise
_MIN_NOISE_RATIO_IF_ISOLATED = 2.5
_MIN_INFLATION = 2.0  # the factor by which a column's scale must differ to be named
_MIN_MEAN_FOR_SIZE = 0.3  # in standard deviations; a smaller mean says nothing about a site's size

type SiteCategory = Literal["quarantined", "stands out", "differs", "affected", "fits", "too few rows"]
type CauseKind = Literal["different units", "swapped columns", "outliers", "noise", "different dynamics", "drift"]


class Cause(NamedTuple):
    """The likely cause of a fault, and a sentence that states the evidence."""

    kind: CauseKind
    description: str


@dataclass(frozen=True)
class SiteAssessment:
    """How well the shared model fits one site for one output, and why not."""

    standing: SiteCategory
    residual_increase: float | None
    """The relative increase of the residual standard deviation under the shared model: 0.1 is 10%."""
    cause: Cause | None = None


class Finding(NamedTuple):
    """A site that needs attention. `text` continues a sentence that starts with the site's name."""

    site: str
    text: str


def assess_sites(document: ResultDocument) -> dict[str, dict[str, SiteAssessment]]:
    """Return the assessment of each site that has rows and is not evicted, by output and site."""
    agents = {name: agent for name, agent in document.agents.items() if agent.rows_used}
    agents = {name: agent for name, agent in agents.items() if name not in document.evicted}
    return {output: classify_sites(agents, output, document.model.forgetting) for output in document.model.outputs}


def list_findings(document: ResultDocument, assessments: Mapping[str, Mapping[str, SiteAssessment]]) -> list[Finding]:
    """Return a finding for each site that is quarantined or stands out in `assessments`, for any output."""
    findings = []
    for name, agent in document.agents.items():
        causes = [sites[name].cause for sites in assessments.values() if name in sites]
        descriptions = " ".join(dict.fromkeys(cause.description for cause in causes if cause))
        if agent.quarantined:
            findings.append(Finding(name, f"is quarantined: {agent.quarantined.rstrip('.')}. {descriptions}".rstrip()))
        elif descriptions:
            findings.append(Finding(name, f"stands out: {descriptions[0].lower()}{descriptions[1:]}"))
    return findings


def classify_sites(
    agents: Mapping[str, Report | dict[str, Any]], output: str, forgetting: float
) -> dict[str, SiteAssessment]:
    """Return the assessment of each of `agents` for `output`. `forgetting` limits the effective row count.

    A site "stands out" if it has a cause. One that the shared model fits poorly is "affected" if a site that stands
    out is in the fit, and otherwise "differs".
    """
    reports = {name: Report.model_validate(agent) for name, agent in agents.items()}
    costs = compute_sharing_costs(reports, output, forgetting)
    # A quarantined site can be so far from the shared fit that it has no cost, but its own fit is valid.
    comparable = {
        name: report
        for name, report in reports.items()
        if name in costs or (report.quarantined and report.alone_noise.get(output) is not None)
    }
    causes = dict(_find_causes(comparable, costs, output))
    is_fit_corrupted = any(cause.kind != "drift" and not reports[name].quarantined for name, cause in causes.items())
    assessments = {}
    for name, report in reports.items():
        cost = costs.get(name)
        standing: SiteCategory = "fits" if cost else "too few rows"
        if report.quarantined:
            standing = "quarantined"
        elif name in causes:
            standing = "stands out"
        elif cost and cost.is_significant and cost.residual_increase > _MIN_INCREASE_TO_DIFFER:
            standing = "affected" if is_fit_corrupted else "differs"
        assessments[name] = SiteAssessment(standing, cost.residual_increase if cost else None, causes.get(name))
    return assessments


def _find_causes(
    reports: Mapping[str, Report], costs: Mapping[str, SharingCost], output: str
) -> Iterator[tuple[str, Cause]]:
    """Yield the name and the most specific cause of each site of `reports` that has one."""
    isolated, peer_names = find_isolated_sites(reports, output), select_peers(list(reports))
    poorly_fitted = {
        name
        for name, cost in costs.items()
        if cost.is_significant and cost.residual_increase > _MIN_INCREASE_TO_STAND_OUT
    }
    for name, site in reports.items():
        peers = [reports[peer] for peer in peer_names if peer != name]
        # A site with most of the rows pulls the shared fit to itself, so that the cost appears at the other sites.
        is_harmful = name in isolated and (name in poorly_fitted or 2 * len(poorly_fitted) > len(reports))
        profiles = build_profiles(site, peers)
        cause = _find_column_cause(site, profiles, name in isolated or name not in costs or costs[name].is_significant)
        cause = cause or _find_noise_cause(site, peers, profiles, output, name in isolated)
        if not cause and any(alarm.startswith(f"{output} has drifted") for alarm in site.monitoring.alarms):
            cause = Cause("drift", f"Likely drift: {output} has moved away from its inputs or from the other sites.")
        if not cause and is_harmful:
            cause = _describe_dynamics(site, profiles, output)
        if cause:
            yield name, cause


def _find_column_cause(site: Report, profiles: dict[str, ColumnProfile], has_own_model: bool) -> Cause | None:
    """Return a swap or a unit conversion. `has_own_model` means that the coefficients differ beyond chance."""
    # Sites that excite different inputs look swapped, so the coefficients must differ too.
    if has_own_model and (pair := find_swapped_columns(site, profiles)):
        evidence = f"{pair[0]} has the mean and spread that {pair[1]} has at the other sites, and the reverse"
        return Cause("swapped columns", f"Likely swapped columns: {evidence}.")
    if conversions := find_unit_conversions(site, profiles):
        evidence = "; ".join(
            f"{column} has mean {site.column_mean[column]:.4g} against {profiles[column].mean:.4g} at the other "
            f"sites, as if {conversion}"
            for column, conversion in conversions.items()
        )
        return Cause("different units", f"Likely different units: {evidence}.")
    return None


def _find_noise_cause(
    site: Report, peers: Sequence[Report], profiles: dict[str, ColumnProfile], output: str, is_isolated: bool
) -> Cause | None:
    """Return a cause if the residuals of the site's own model are far above its peers', allowing for its size."""
    if len(peers) < 2:
        return None
    log_noise, *peer_log_noises = (
        math.log(max(report.alone_noise[output] or 0, compute_noise_floor(report, output))) for report in (site, *peers)
    )
    log_ratio = log_noise - median_high(peer_log_noises)
    size, log_size_ratio = abs(site.column_mean.get(output, 0)), 0.0
    peer_sizes = [math.hypot(peer.column_mean.get(output, 0), peer.column_std.get(output, 0)) for peer in peers]
    if size > _MIN_MEAN_FOR_SIZE * site.column_std.get(output, 0) and median(peer_sizes) > 0:
        log_size_ratio = max(0.0, math.log(size) - math.log(median(peer_sizes)))
    if (log_excess := log_ratio - log_size_ratio) < 3 * compute_spread(peer_log_noises):
        return None
    ratio = math.exp(min(log_ratio, 700))
    evidence = f"its own model of {output} leaves residuals {_format_factor(ratio)} times the other sites'"
    # Errors in the readings bias the site's coefficients, whereas noise in the process leaves them unchanged.
    if is_isolated and log_excess > math.log(_MIN_NOISE_RATIO_IF_ISOLATED):
        inflated = [name for name, profile in profiles.items() if site.column_std[name] > _MIN_INFLATION * profile.std]
        return Cause("outliers", f"Likely outliers or sensor noise in {', '.join(inflated) or output}: {evidence}.")
    return Cause("noise", f"Likely noise: {evidence}.") if log_excess > math.log(_MIN_NOISE_RATIO) else None


def _describe_dynamics(site: Report, profiles: dict[str, ColumnProfile], output: str) -> Cause:
    """Return the cause for a site whose coefficients differ, with any column that is on another scale."""
    ratios = {column: site.column_std[column] / profile.std for column, profile in profiles.items()}
    scales = "".join(
        f"; {column} varies {_format_factor(ratio)} times as much"
        for column, ratio in ratios.items()
        if not 1 / _MIN_INFLATION < ratio < _MIN_INFLATION
    )
    evidence = f"its own model of {output} is unlike the other sites'{scales}"
    return Cause("different dynamics", f"Likely different dynamics: {evidence}.")


def _format_factor(factor: float) -> str:
    return f"{factor:,.0f}" if 10 <= factor < 1e9 else f"{factor:.2g}"
