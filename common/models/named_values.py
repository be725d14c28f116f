"""Converts arrays of per-output or per-term values to dictionaries for JSON. A non-finite value becomes None."""

import math
from collections.abc import Iterable

import numpy as np

from cofit.common.models.base import Model
from cofit.common.models.solver import Estimate
from cofit.common.readings import Floats


def compute_standard_errors(covariances: Floats) -> Floats:
    """Return the standard errors, terms by outputs, from one covariance matrix per output."""
    stderr: Floats = np.sqrt(np.maximum(covariances.diagonal(axis1=1, axis2=2), 0)).T
    return stderr


def map_by_output(model: Model, values: Floats) -> dict[str, float | None]:
    """Return `values` keyed by the output names of `model`."""
    return _map_by_name(model.config.outputs, values)


def map_by_term(model: Model, estimate: Estimate, values: Floats) -> dict[str, dict[str, float | None]]:
    """Return `values` (terms by outputs) keyed by output and term, with None for unidentified terms of `estimate`."""
    names = [term.name for term in model.list_terms(estimate.order)]
    masked = np.where(estimate.identified[:, None], values, np.nan)
    return {output: _map_by_name(names, column) for output, column in zip(model.config.outputs, masked.T, strict=True)}


def _map_by_name(names: Iterable[str], values: Floats) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in zip(names, values.tolist(), strict=True)}
