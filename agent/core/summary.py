"""Builds the report of an agent's estimate: coefficients, standard errors and diagnostics."""

import math
from dataclasses import replace

import numpy as np

from cofit.agent.core.ingestion import Ingestor
from cofit.agent.core.learner import Learner
from cofit.agent.learning.site import SiteLearner
from cofit.common.models import Model
from cofit.common.models.named_values import compute_standard_errors, map_by_output, map_by_term
from cofit.common.models.solver import Estimate, compute_covariances, compute_excitation_ratio, solve_moments
from cofit.common.protocol.report import ByOutput, Report, SiteFit
from cofit.common.readings import Floats

_MAX_TERMS_FOR_EIGENVALUES = 512
_MIN_ROWS_FOR_COLUMN_STATISTICS = 30


def create_report(learner: Learner, ingestor: Ingestor) -> Report:
    """Return the report of `learner.estimate`, with the site's local fit and the drop counts of `ingestor`."""
    site, model, estimate = learner.site, learner.model, learner.estimate
    moments = estimate.moments
    names = [term.name for term in model.list_terms(estimate.order)]
    covariance, noise = compute_covariances(model, estimate, learner.list_pooled_moments())
    rmse = np.sqrt(site.squared_errors / site.rows_scored) if site.rows_scored else site.squared_errors + np.nan
    intercept, intercept_stderr = _estimate_intercept(site, estimate, covariance, noise)
    local_estimate = solve_moments(model, site.moments, 1, moments.step, order=estimate.order)
    local_covariance, local_noise = compute_covariances(model, local_estimate)
    column_mean, column_std = _compute_column_statistics(site)
    return Report(
        order=estimate.order,
        dimension=len(names),
        capacity=moments.width - model.output_count,
        step=moments.step,
        rows_used=site.rows_used,
        rows_scored=site.rows_scored,
        rmse=map_by_output(model, rmse[0]),
        baseline_rmse=map_by_output(model, rmse[1]),
        free_run_rmse=_compute_free_run_rmse(site, estimate),
        noise=map_by_output(model, np.sqrt(noise)),
        intercept=map_by_output(model, intercept),
        intercept_stderr=map_by_output(model, intercept_stderr),
        coefficients=map_by_term(model, estimate, estimate.coefficients),
        stderr=map_by_term(model, estimate, compute_standard_errors(covariance)),
        unidentified=[name for name, identified in zip(names, estimate.identified, strict=True) if not identified],
        polynomials=model.get_polynomials(estimate.coefficients, estimate.order),
        alone=map_by_term(model, local_estimate, local_estimate.coefficients),
        alone_stderr=map_by_term(model, local_estimate, compute_standard_errors(local_covariance)),
        alone_noise=map_by_output(model, np.sqrt(local_noise)),
        own_noise=map_by_output(model, np.sqrt(compute_covariances(model, estimate, [site.moments])[1])),
        column_mean=column_mean,
        column_std=column_std,
        site_fit=_summarize_site_fit(site, estimate),
        noise_correlation=estimate.compute_residual_correlation().tolist(),
        excitation=_compute_excitation(model, estimate, moments.step),
        own_excitation=_compute_excitation(model, local_estimate, moments.step),
        projections=0 if site.relinearizer is None else site.relinearizer.projection_count,
        dropped=ingestor.dropped_counts,
        set_aside=ingestor.set_aside_counts,
        quarantined=learner.quarantined.get(learner.name, False),
    )


def find_column_indices(site: SiteLearner) -> dict[int, int]:
    """Map each column of the readings to its first index in the site's moments, if they have its mean."""
    model = site.model
    if model.is_filtered or model.config.intercept == "none":
        return {}
    terms = [] if model.config.kind == "features" else model.list_terms(site.order)
    columns = [*range(model.output_count), *(term.column for term in terms)]
    return {column: columns.index(column) for column in sorted(set(columns))}


def _compute_column_statistics(site: SiteLearner) -> tuple[dict[str, float], dict[str, float]]:
    """Return the mean and the standard deviation of each non-constant column, if the site has enough rows."""
    moments, means, deviations = site.moments, {}, {}
    if moments.weight**2 >= _MIN_ROWS_FOR_COLUMN_STATISTICS * moments.squares > 0:
        for column, index in find_column_indices(site).items():
            if 0 < (variance := float(moments.scatter[index, index]) / moments.weight) < math.inf:
                name = site.model.config.columns[column]
                means[name], deviations[name] = float(moments.mean[index]), math.sqrt(variance)
    return means, deviations


def _summarize_site_fit(site: SiteLearner, estimate: Estimate) -> SiteFit | None:
    """Return the mix that `site` forecasts from, or None if that is the shared `estimate`."""
    predictor = site.create_current_predictor(estimate)
    if predictor is None or (mix := predictor.mix) is None or mix.is_shared_fit:
        return None
    model, mixed, moments = site.model, mix.estimate, site.moments
    intercept, names = mixed.compute_intercept(mix.centre), [term.name for term in model.list_terms(mixed.order)]
    if not (moments.weight and np.isfinite(mixed.coefficients).all()):
        return None
    bias = mixed.compute_intercept(moments.mean) - intercept
    freedom = moments.weight - moments.squares / moments.weight * (1 + mix.own_weights * len(names))
    variance = (mixed.compute_residual_squares(moments) + moments.weight * bias**2) / np.where(
        freedom > 0, freedom, np.nan
    )
    columns = zip(model.config.outputs, mixed.coefficients.T.tolist(), strict=True)
    return SiteFit(
        order=mixed.order,
        coefficients={output: dict(zip(names, values, strict=True)) for output, values in columns},
        intercept=map_by_output(model, intercept),
        noise=map_by_output(model, np.sqrt(variance)),
        own_weight=map_by_output(model, mix.own_weights * (1 - mix.naive_weights)),
        naive_weight=map_by_output(model, mix.naive_weights),
    )


def _compute_free_run_rmse(site: SiteLearner, estimate: Estimate) -> ByOutput:
    """Return the simulation error over the site's latest rows, or an empty dictionary if the model defines none."""
    model, relinearizer, predictor = site.model, site.relinearizer, site.create_predictor(estimate)
    if relinearizer is None or predictor is None or not relinearizer.has_rows:
        return {}
    row_intercept = estimate.compute_intercept(predictor.centre)
    rmse = model.compute_free_run_rmse(
        relinearizer.latest_rows, estimate.coefficients, row_intercept, relinearizer.linearizer
    )
    return {} if rmse is None else map_by_output(model, np.array([rmse]))


def _estimate_intercept(
    site: SiteLearner, estimate: Estimate, covariance: Floats, noise: Floats
) -> tuple[Floats, Floats]:
    """Return the site's intercept and its standard error; both are NaN while no row determines them."""
    model, predictor = site.model, site.create_predictor(estimate)
    if model.config.intercept == "none":
        return np.zeros(model.output_count), np.zeros(model.output_count)
    moments, agent_count = (
        (site.moments, 1) if model.config.intercept == "local" else (estimate.moments, estimate.agent_count)
    )
    if predictor is None or not (moments.weight**2):
        return noise + np.nan, noise + np.nan
    gradient, gain = predictor.centre[model.output_count : model.count_columns(estimate.order)], 1.0
    intercept = predictor.compute_intercept()
    if model.is_filtered:
        # The intercept is nonlinear in a filter's coefficients, so use the delta method with finite differences.
        deltas = 1e-4 * compute_standard_errors(covariance)[:, 0] + 1e-200
        estimates = [replace(estimate, coefficients=estimate.coefficients + row[:, None]) for row in np.diag(deltas)]
        intercepts = np.array([replace(predictor, estimate=perturbed).compute_intercept() for perturbed in estimates])
        gradient = (intercepts[:, 0] - intercept) / deltas
        row_intercept = estimate.compute_intercept(predictor.centre) + np.sqrt(noise)
        shifted_intercept = model.convert_intercept(estimate.coefficients, row_intercept, predictor.linearizer)
        gain = (shifted_intercept - intercept)[0] ** 2 / (noise[0] + 1e-300)
    variance = gain * noise * moments.squares / moments.weight**2 / agent_count + covariance @ gradient @ gradient
    return intercept, np.sqrt(np.maximum(variance, 0))


def _compute_excitation(model: Model, estimate: Estimate, step: int) -> float | None:
    """Return the excitation ratio at `step`, or None if it is undefined or the model has too many terms."""
    if len(estimate.coefficients) > _MAX_TERMS_FOR_EIGENVALUES:
        return None
    block = slice(model.output_count, model.count_columns(estimate.order))
    information = estimate.agent_count * estimate.moments.scatter[block, block]
    if model.config.beta is not None:
        information = information + np.eye(len(information)) / model.config.beta
    ratio = compute_excitation_ratio(information, step)
    return ratio if ratio and math.isfinite(ratio) else None
