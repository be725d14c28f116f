"""Network statistics derived from the agents' reports."""

import math
from collections.abc import Iterable

from cofit.broker.core.document import collect_reports
from cofit.broker.core.state_machine import Broker
from cofit.common.protocol.report import ByTerm, Report


def compute_pooled_rmse(reports: Iterable[Report], output: str) -> tuple[float | None, float | None]:
    """Return the (model, baseline) RMSE of `output` over the scored rows of all `reports`."""
    scored = [
        (report.rows_scored, model_rmse, baseline_rmse)
        for report in reports
        if (model_rmse := report.rmse.get(output)) is not None
        and (baseline_rmse := report.baseline_rmse.get(output)) is not None
    ]
    total_rows = sum(row_count for row_count, _, _ in scored if row_count > 0)
    if not total_rows:
        return None, None
    weighted = [
        (model_rmse * (weight := math.sqrt(row_count / total_rows)), baseline_rmse * weight)
        for row_count, model_rmse, baseline_rmse in scored
        if row_count > 0
    ]
    pooled_model, pooled_baseline = (_replace_non_finite(math.hypot(*errors)) for errors in zip(*weighted, strict=True))
    return pooled_model, pooled_baseline


def resolve_excitation_ratio(ratio: float | None, estimate: ByTerm) -> float | None:
    """Return `ratio`, or infinity if it is None because `estimate` has unidentified terms.

    A report also omits the ratio if its matrix is too large to compute it; the result is then None.
    """
    return math.inf if ratio is None and any(None in terms.values() for terms in estimate.values()) else ratio


def collect_contributing_reports(broker: Broker) -> dict[str, Report]:
    """Return the non-empty reports of the agents in the fit that are alive or have finished."""
    alive, evicted = broker.members.live, broker.evictions.names
    return {
        name: report
        for name, report in collect_reports(broker).items()
        if report.dimension
        and not (name in evicted or report.quarantined)
        and (name in alive or broker.progress.finished)
    }


def _replace_non_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
