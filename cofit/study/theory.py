"""The quantities in the paper's theorems. Each bound is the expression inside its O(), with every constant 1."""

from collections.abc import Iterable, Sequence

import numpy as np

from cofit.common.models.solver import compute_excitation_ratio
from cofit.common.readings import Floats
from cofit.study.diffusion import estimates, iterate_local_moments, pool_moments
from cofit.study.prediction import iterate_prediction_factors, require_fixed_rule, select_current_dimension
from cofit.study.trial import Trial

Series = dict[str, Floats]


def quantities(trial: Trial, times: Iterable[int]) -> Series:
    """Return the series of Theorems 5.1 to 5.4 at `times`, by name.

    The names are p, error (mean over agents), worst_error, lambda_min, r, s, gamma, bound_30, bound_38, ratio_42 and
    ratio_43 (of the best agent). Series that depend on L are NaN if the graphs are not jointly connected.
    """
    require_fixed_rule(trial)
    times = trial.validate_times(times)
    dimensions = [trial.dimension(t) for t in times]
    errors = np.array([trial.compute_error(theta) for theta in estimates(trial, times)])
    lambda_min, r, local_ratio = _compute_excitation(trial, times)
    p, s = np.array(dimensions, float), _compute_truncation_error(trial, times)
    gamma = np.array([np.linalg.norm(trial.truth[term_count:], axis=1).sum() ** 2 for term_count in dimensions])
    ratio = p * np.log(times) / lambda_min
    return {
        "p": p,
        "error": errors.mean(axis=1),
        "worst_error": errors.max(axis=1),
        "lambda_min": lambda_min,
        "r": r,
        "s": s,
        "gamma": gamma,
        "bound_30": (p * np.log(r) + s + _compute_noise_term(trial, times)) / lambda_min + gamma,
        "bound_38": ratio,
        "ratio_42": ratio,
        "ratio_43": local_ratio,
    }


def regrets(trial: Trial, times: Iterable[int]) -> Series:
    """Return the regret series at `times`, summed over agents and rounds, by name.

    `regret` is R(t), as if rerun at dimension p_t, and `synchronized` is R(k). Their bounds are bound_5_7, bound_5_9
    and bound_5_10. `leverage` is the maximum of phi' P phi, divided by p_t.
    """
    return compute_regrets_by_order([trial], times)[0]


def compute_regrets_by_order(trials: Sequence[Trial], times: Iterable[int]) -> list[Series]:
    """Return `regrets` for each of `trials`, which differ only in order, from one pass at the largest order."""
    largest_trial = max(trials, key=lambda trial: trial.column_count)
    times, term_count = largest_trial.validate_times(times), largest_trial.term_count
    rerun_regret, leverage, regressor_energy = np.zeros((3, term_count))
    synchronized_regret, rows = np.zeros(len(trials)), []
    for (start, z), block in zip(
        largest_trial.iterate_blocks(times), iterate_prediction_factors(largest_trial, times), strict=True
    ):
        stop = start + len(z)
        squared_errors = (block.predict_by_dimension() - largest_trial.mean[start:stop, :, :, None]) ** 2
        rerun_regret += squared_errors.sum(axis=(0, 1, 2))
        synchronized_regret += [select_current_dimension(trial, start, squared_errors).sum() for trial in trials]
        leverage = np.maximum(leverage, (block.regressors**2).cumsum(axis=2).max(axis=(0, 1)))
        regressor_energy += np.einsum("kip,kip->p", z, z)[largest_trial.output_count :]
        if stop in times:
            p = np.array([trial.dimension(stop) for trial in trials])
            rows.append(
                [
                    p,
                    rerun_regret[p - 1],
                    synchronized_regret.copy(),
                    leverage[p - 1] / p,
                    1 + regressor_energy.cumsum()[p - 1],
                ]
            )
    return [
        {
            "regret": regret,
            "synchronized": synchronized,
            "leverage": max_leverage,
            "bound_5_7": p
            * (_compute_truncation_error(trial, times) + p * np.log(r) + _compute_noise_term(trial, times)),
            "bound_5_9": p**2 * np.log(times),
            "bound_5_10": p**3 * np.log(times),
        }
        for trial, (p, regret, synchronized, max_leverage, r) in zip(trials, np.array(rows).T, strict=True)
    ]


def _compute_excitation(trial: Trial, times: list[int]) -> Floats:
    """Return lambda_min(t), r_t and the minimum over agents of ratio (43) at `times`, as the rows of one array."""
    joint_rounds = trial.graphs.joint_rounds
    # lambda_min(t) sums over k = 0 to t - nL - 2, which is t - nL - 1 rounds.
    delayed_times = [max(0, t - trial.agent_count * (joint_rounds or 0) - 1) for t in times]
    stops, values = sorted({*times, *delayed_times}), np.full((3, len(times)), np.nan)
    for stop, local_moments in zip(stops, iterate_local_moments(trial, stops), strict=True):
        pooled_scatter = pool_moments(local_moments).scatter
        for index, t in enumerate(times):
            term_count = trial.dimension(t)
            block = (slice(trial.output_count, trial.output_count + term_count),) * 2
            if stop == delayed_times[index] and joint_rounds:
                values[0, index] = max(np.linalg.eigvalsh(pooled_scatter[block])[0], 0.0) + 1 / trial.beta
            if stop == t:
                values[1, index] = 1 + pooled_scatter[block].trace()
                ratios = [
                    compute_excitation_ratio(site.scatter[block] + np.eye(term_count) / trial.beta, t)
                    for site in local_moments
                ]
                values[2, index] = min(filter(None, ratios), default=np.nan)
    return values


def _compute_truncation_error(trial: Trial, times: list[int]) -> Floats:
    """Return s_t at `times`: the sum of squares of the output contributions of the terms beyond p_t."""
    term_count = trial.term_count
    dimensions, dimension_indices = np.unique([trial.dimension(t) for t in times], return_inverse=True)
    truncated = trial.truth[:term_count, :, None] * (np.arange(term_count)[:, None, None] < dimensions)
    cumulative_sum, values = np.zeros(len(dimensions)), list[float]()
    for start, z in trial.iterate_blocks(times):
        stop = start + len(z)
        remainder = trial.mean[start:stop, :, :, None] - np.tensordot(z[..., trial.output_count :], truncated, 1)
        cumulative_sum += np.einsum("kiop,kiop->p", remainder, remainder)
        if stop in times:
            values.append(cumulative_sum[dimension_indices[len(values)]])
    return np.array(values)


def _compute_noise_term(trial: Trial, times: list[int]) -> Floats:
    """Return [d(t) log log t]^2 at `times`, with d_i(t) = log t as for Gaussian noise.

    For power growth, log t replaces log log t.
    """
    log_t = np.log(times)
    growth_factor = log_t if trial.model.growth.rule == "power" else np.log(np.maximum(log_t, 1.0))
    term: Floats = trial.agent_count * (log_t * growth_factor) ** 2
    return term
