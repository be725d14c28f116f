"""Tests whether the shared model fits each site, and whether a site's own model is unlike most other sites'."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
lazy from scipy.special import fdtrc

from cofit.common.protocol.report import Report

_FAMILY_ERROR_RATE = 0.001  # the probability of flagging any site when all sites follow one model
_MIN_DEGREES_OF_FREEDOM = 10
_MIN_SQUARED_DISTANCE = 9.0  # in squared standard errors, beyond the largest that chance gives among the terms
_MIN_DISTANCE_RATIO = 4.0  # a site's squared distance from its peers over theirs from each other
_MAX_PEERS = 64  # bounds the quadratic work in a large network


class SharingCost(NamedTuple):
    """How much worse the shared coefficients fit a site's rows than its own."""

    residual_increase: float
    """The relative increase of the residual standard deviation: 0.1 is 10%."""
    is_significant: bool


def compute_sharing_costs(reports: Mapping[str, Report], output: str, forgetting: float) -> dict[str, SharingCost]:
    """Return the cost for `output` at each site that has enough rows. `forgetting` limits the effective row count."""
    costs, total_row_count = {}, sum(report.rows_used for report in reports.values())
    for name, report in reports.items():
        shared_noise, local_noise = report.own_noise.get(output), report.alone_noise.get(output)
        term_count = max(1, sum(value is not None for value in report.alone.get(output, {}).values()))
        row_count = min(report.rows_used, math.inf if forgetting == 1 else (1 + forgetting) / (1 - forgetting))
        residual_dof = row_count - term_count - 1
        if shared_noise is None or local_noise is None or residual_dof < _MIN_DEGREES_OF_FREEDOM:
            continue
        noise_floor = compute_noise_floor(report, output)
        noise_ratio, pooled_ratio = (
            min(max(noise or 0, noise_floor) / max(local_noise, noise_floor), 1e9)
            for noise in (shared_noise, report.noise.get(output))
        )
        # Chow test. The other sites' noise adds variance to the shared estimate, which matters at a low-noise site.
        variance_inflation = 1 + pooled_ratio**2 * report.rows_used / total_row_count
        f_statistic = (noise_ratio**2 * (residual_dof + term_count) - residual_dof) / term_count / variance_inflation
        is_significant = fdtrc(term_count, residual_dof, max(0.0, f_statistic)) * len(reports) < _FAMILY_ERROR_RATE
        costs[name] = SharingCost(noise_ratio - 1, bool(is_significant))
    return costs


def compute_noise_floor(report: Report, output: str) -> float:
    """Return the size below which residuals are the rounding errors of an exact fit, whose ratio is meaningless."""
    return 1e-6 * (report.baseline_rmse.get(output) or 0) + 1e-150


def select_peers(names: list[str]) -> list[str]:
    """Return `names`, or an evenly spaced sample of at most _MAX_PEERS of them."""
    return names[:: max(1, math.ceil(len(names) / _MAX_PEERS))]


def find_isolated_sites(reports: Mapping[str, Report], output: str) -> set[str]:
    """Return the sites whose own coefficients are far from most other sites', which agree with each other.

    The distance of two sites is the largest difference in a coefficient that both identify, in standard errors.
    """
    names, terms = list(reports), sorted({term for report in reports.values() for term in report.alone[output]})
    if len(names) < 3 or not terms:
        return set()
    values, errors = (
        np.array([[table.get(output, {}).get(term) for term in terms] for table in tables], float)
        for tables in zip(*[(report.alone, report.alone_stderr) for report in reports.values()], strict=True)
    )
    errors = np.maximum(errors, 1e-6 * np.abs(values))  # an exact fit has no standard error
    peers = np.array([names.index(name) for name in select_peers(names)])
    with np.errstate(all="ignore"):
        scores = ((values - values[peer]) / np.hypot(errors, errors[peer]) for peer in peers)
        distances = np.array([np.nan_to_num(score**2, posinf=1e300).max(axis=1) for score in scores]).T
    isolated, min_distance = set(), _MIN_SQUARED_DISTANCE + 2 * math.log(len(terms))
    for index, name in enumerate(names):
        others = np.flatnonzero(peers != index)
        distance = np.quantile(distances[index, others], 0.5, method="lower")
        peer_distances = distances[np.ix_(peers[others], others)][np.triu_indices(len(others), 1)]
        if distance > max(min_distance, _MIN_DISTANCE_RATIO * np.quantile(peer_distances, 0.5, method="lower")):
            isolated.add(name)
    return isolated
