"""Computes each agent's estimate from the closed form (8)-(9), with the moments and solver that agents use."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cofit.common.estimation.moments import MomentAccumulator, Moments
from cofit.common.models.base import Model
from cofit.common.models.solver import solve_moments
from cofit.common.readings import Floats
from cofit.study.trial import Trial

_ACCUMULATOR = MomentAccumulator(1.0, "none")


def estimates(trial: Trial, times: Iterable[int]) -> list[Floats]:
    """Return the output of Algorithm 1, Theta_{t,i}(t), for each t in `times`, indexed by agent, term and output."""
    return [
        solve_agents(trial.model, agent_moments)
        for agent_moments in iterate_diffused_moments(trial, trial.validate_times(times))
    ]


def solve_agents(
    model: Model, agent_moments: Sequence[Moments], agent_count: int | None = None, order: int | None = None
) -> Floats:
    """Return the coefficients for each of `agent_moments`, zero-padded to the highest order among them.

    `agent_count` is the number of agents averaged in each, by default their number.
    """
    fits = [
        solve_moments(model, moments, agent_count or len(agent_moments), moments.step, order=order).coefficients
        for moments in agent_moments
    ]
    coefficients = np.zeros((len(fits), max(map(len, fits)), model.output_count))
    for padded, fit in zip(coefficients, fits, strict=True):
        padded[: len(fit)] = fit
    return coefficients


def solve_central(model: Model, local_moments: Sequence[Moments]) -> Floats:
    """Return the fit to the `local_moments` of all n agents, each with the weight 1/n to which diffusion converges."""
    return solve_agents(model, [pool_moments(local_moments, 1 / len(local_moments))], len(local_moments))


def iterate_diffused_moments(trial: Trial, times: Sequence[int], padded: bool = False) -> Iterator[list[Moments]]:
    """Yield each agent's matrix G at each of `times`, by applying (10) and (11) to blocks of rounds.

    If `padded`, each term is zero in the rows from before it was added to the model, as if G were zero-padded.
    """
    agent_moments = [_ACCUMULATOR.create_empty(trial.column_count)] * trial.agent_count
    for start, z in trial.iterate_blocks(times):
        stop = start + len(z)
        if padded:
            column_counts = np.array([trial.output_count + trial.dimension(k) for k in range(start, stop)])
            z = z * (np.arange(trial.column_count) < column_counts[:, None, None])
        consensus_weights, recent_weights = trial.graphs.compute_products(start, stop)
        block_product = (
            np.tile(consensus_weights[0], (trial.agent_count, 1)) if len(consensus_weights) else recent_weights[0]
        )
        consensus_moments = _compute_weighted_moments(z[: len(consensus_weights)], stop, consensus_weights)
        agent_moments = [
            _ACCUMULATOR.sum_weighted(
                [
                    (1.0, consensus_moments),
                    (1.0, _compute_weighted_moments(z[len(consensus_weights) :], stop, recent_weights[:, agent])),
                ]
                + [
                    (weight, moments)
                    for weight, moments in zip(block_product[agent].tolist(), agent_moments, strict=True)
                    if weight
                ]
            )
            for agent in range(trial.agent_count)
        ]
        if stop in times:
            yield agent_moments


def iterate_local_moments(trial: Trial, times: Sequence[int]) -> Iterator[list[Moments]]:
    """Yield, for each of `times`, the moments of each agent's own rows before that time."""
    local_moments = [_ACCUMULATOR.create_empty(trial.column_count)] * trial.agent_count
    if times[0] == 0:
        yield local_moments
    for start, z in trial.iterate_blocks(times):
        steps = np.arange(start, start + len(z))
        local_moments = [
            _ACCUMULATOR.add_rows(moments, steps, z[:, agent])[0] for agent, moments in enumerate(local_moments)
        ]
        if start + len(z) in times:
            yield local_moments


def pool_moments(local_moments: Sequence[Moments], weight: float = 1.0) -> Moments:
    """Return the sum of `local_moments`, each multiplied by `weight`."""
    return _ACCUMULATOR.sum_weighted([(weight, moments) for moments in local_moments])


def _compute_weighted_moments(z: Floats, stop: int, weights: Floats) -> Moments:
    """Return the moments at step `stop` - 1 of the rows z[k, i], each weighted by weights[k, i]."""
    rows, weights = z.reshape(-1, z.shape[2]), weights.ravel()
    if not weights.all():
        rows, weights = rows[weights > 0], weights[weights > 0]
    return _ACCUMULATOR.add_rows(_ACCUMULATOR.create_empty(z.shape[2]), np.array([stop - 1]), rows, weights)[1]
