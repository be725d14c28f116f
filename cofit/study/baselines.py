"""Baseline methods for comparison with diffusion. Each returns the mean error over agents by time and setting."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import lapack

from cofit.common.estimation.cholesky import factorize_information
from cofit.common.readings import Floats
from cofit.study.diffusion import iterate_diffused_moments, iterate_local_moments, solve_agents, solve_central
from cofit.study.trial import Trial

ErrorsBySetting = dict[str, Floats]
"""Maps the description of each hyperparameter setting to its error series."""

_PRIOR_SCALES = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)
_STEP_SIZES = (1.9, 1.4, 1.0, 0.7, 0.5, 0.25, 0.1)
_HALVING_TIMES = (1 / 64, 1 / 16, 1 / 4, 1.0, np.inf)  # fractions of the step count
_MEMORY_LENGTHS = (np.inf, 1.0, 1 / 4, 1 / 8, 1 / 16, 1 / 32)  # fractions of the step count
_ORDER_FRACTIONS = (1.0, 1 / 3)  # fractions of the final order
_GAIN_BLOCK_ROWS = 64


def evaluate_methods(trial: Trial, times: Sequence[int]) -> dict[str, ErrorsBySetting]:
    """Return the errors at `times` of diffusion, as configured in `trial`, and of every baseline, by method name."""
    errors_by_method = evaluate_least_squares(
        trial, times, lambda coefficients: trial.compute_error(coefficients).mean()
    )
    orders = sorted({math.ceil(fraction * trial.order) for fraction in _ORDER_FRACTIONS})
    for name, evaluate_baseline in (("diffusion_lms", evaluate_diffusion_lms), ("averaged_rls", evaluate_averaged_rls)):
        errors_by_method[name] = {
            f"order {order}, {setting}": errors
            for order in orders
            for setting, errors in evaluate_baseline(trial.but(order=order), times).items()
        }
    return errors_by_method


def evaluate_least_squares(
    trial: Trial, times: Sequence[int], compute_error: Callable[[Floats], float]
) -> dict[str, ErrorsBySetting]:
    """Return the errors at `times` of diffusion and the least-squares baselines, by method name.

    `compute_error` maps an array of coefficients, indexed by agent, to one error.
    """
    models_by_prior = {
        f"beta {trial.beta * scale:g}": trial.but(beta=trial.beta * scale).model for scale in _PRIOR_SCALES
    }
    orders = sorted({*np.geomspace(1, trial.order, 16).round().astype(int).tolist()})
    auto_order_model = trial.but(order="auto").model
    errors: dict[str, dict[str, list[float]]] = {}

    def record_error(name: str, setting: str, coefficients: Floats) -> None:
        errors.setdefault(name, {}).setdefault(setting, []).append(compute_error(coefficients))

    for diffused_moments, local_moments, padded_moments in zip(
        iterate_diffused_moments(trial, times),
        iterate_local_moments(trial, times),
        iterate_diffused_moments(trial, times, padded=True),
        strict=True,
    ):
        record_error("diffusion", "", solve_agents(trial.model, diffused_moments))
        for setting, model in models_by_prior.items():
            record_error("central", setting, solve_central(model, local_moments))
            record_error("alone", setting, solve_agents(model, local_moments, 1))
            record_error("zero_padding", setting, solve_agents(model, padded_moments))
        for order in orders:
            record_error("fixed_order", f"order {order}", solve_agents(trial.model, diffused_moments, order=order))
        record_error("auto_order", "", solve_agents(auto_order_model, diffused_moments))
    return {
        name: {setting: np.array(series) for setting, series in errors_by_setting.items()}
        for name, errors_by_setting in errors.items()
    }


def evaluate_diffusion_lms(trial: Trial, times: Sequence[int]) -> ErrorsBySetting:
    """Return the errors of normalised diffusion LMS at the final order, for constant and 1/k step sizes."""
    initial_step_sizes, halving_times = (
        grid.ravel() for grid in np.meshgrid(_STEP_SIZES, np.multiply(_HALVING_TIMES, trial.step_count))
    )

    def compute_gains(start: int, phi: Floats) -> Floats:
        step_sizes = initial_step_sizes / (1 + np.arange(start, start + len(phi))[:, None] / halving_times)
        normalised = phi / (1 / trial.beta + (phi**2).sum(axis=2, keepdims=True))
        return np.asarray(normalised[:, :, None] * step_sizes[:, None, :, None])

    settings = [
        f"step {size:g}" + (f" / (1 + k/{time:g})" if time < np.inf else "")
        for size, time in zip(initial_step_sizes, halving_times, strict=True)
    ]
    return _run_adapt_then_combine(trial, times, settings, compute_gains)


def evaluate_averaged_rls(trial: Trial, times: Sequence[int]) -> ErrorsBySetting:
    """Return the errors, by forgetting factor, of local RLS at the final order with averaging of the estimates."""
    term_count = trial.term_count
    factors = sorted({max(0.9, 1 - 1 / (fraction * trial.step_count)) for fraction in _MEMORY_LENGTHS})
    information = np.tile(np.eye(term_count) / trial.beta, (trial.agent_count, len(factors), 1, 1))

    def compute_gains(start: int, phi: Floats) -> Floats:
        gains = np.empty((len(phi), trial.agent_count, len(factors), term_count))
        for agent, factor_index in np.ndindex(information.shape[:2]):
            gains[:, agent, factor_index] = _compute_rls_gains(
                information[agent, factor_index], phi[:, agent], factors[factor_index]
            )
        return gains

    return _run_adapt_then_combine(trial, times, [f"forgetting {factor:.6g}" for factor in factors], compute_gains)


def _compute_rls_gains(information: Floats, phi: Floats, forgetting: float) -> Floats:
    """Return the RLS gain P phi after each row of `phi`, and add the rows to `information` in place.

    All gains are computed from one Cholesky factor of I + Phi P Phi'.
    """
    scale = forgetting ** -(np.arange(1, len(phi) + 1)[:, None] / 2)
    rows, factor = phi * scale, factorize_information(information)
    forward = factor.solve_forward(rows.T)
    lower, lapack_status = lapack.dpotrf(np.eye(len(phi)) + forward.T @ forward, lower=1)
    information += rows.T @ rows
    information *= forgetting ** len(phi)
    if lapack_status:  # covariance wind-up exceeded floating-point precision; NaN excludes this setting
        return np.full(phi.shape, np.nan)
    gains: Floats = (
        lapack.dtrtrs(lower, factor.solve_backward(forward).T, lower=1)[0] * scale / lower.diagonal()[:, None]
    )
    return gains


def _run_adapt_then_combine(
    trial: Trial, times: Sequence[int], settings: list[str], compute_gains: Callable[[int, Floats], Floats]
) -> ErrorsBySetting:
    """Run theta_i <- sum_j a_ij (theta_j + gain_j error_j) for all `settings`, and return the errors at `times`.

    `compute_gains(start, phi)` returns the gains by round, agent, setting and term.
    """
    output_count, term_count = trial.output_count, trial.term_count
    theta, errors = np.tile(trial.model.initial[:term_count].T, (trial.agent_count, len(settings), 1, 1)), []
    with np.errstate(over="ignore", invalid="ignore"):  # a setting may diverge
        for start, z in trial.iterate_blocks([*range(_GAIN_BLOCK_ROWS, times[-1], _GAIN_BLOCK_ROWS), *times]):
            y, phi = z[:, :, None, :output_count, None], z[..., output_count:]
            graphs = trial.graphs.between(start, start + len(z))
            for k, gain in enumerate(compute_gains(start, phi)):
                predicted = theta.reshape(trial.agent_count, -1, term_count) @ phi[k, :, :, None]
                theta += (y[k] - predicted.reshape(*theta.shape[:3], 1)) * gain[:, :, None]
                theta = (graphs[k] @ theta.reshape(trial.agent_count, -1)).reshape(theta.shape)
            if start + len(z) in times:
                errors.append(trial.compute_error(theta.swapaxes(2, 3)).mean(axis=0))
    return dict(zip(settings, np.array(errors).T, strict=True))
