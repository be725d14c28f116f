"""Computes predictions at every dimension from one Cholesky factorisation per agent and step.

Let G and b be the two sums in (8), prior included, and let phi be the next regressor vector. The factor of

    | G     .    .   |
    | b'    big  .   |
    | phi'  0    big |

contains L^-1 b and L^-1 phi in its last rows, where G = L L'. The dot product of their first p elements is the
prediction of the model of dimension p, and the squared norm of the second is phi' P phi. `big` is a diagonal
value large enough to keep the matrix positive definite.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy, dger
from scipy.linalg.lapack import dpotrf

from cofit.common.errors import InputError
from cofit.common.estimation.cholesky import factorize_information
from cofit.common.readings import Floats
from cofit.study.trial import Trial

_LARGE_DIAGONAL = 1e300
_MAX_SPARSE_DENSITY = 0.25  # above this fraction of nonzero weights, a dense matrix product is faster


class PredictionFactors(NamedTuple):
    """The forward-substituted vectors of a block of rounds that begins at round `start`."""

    start: int
    forward: Floats
    """L^-1 b, indexed by round, agent, output and term."""
    regressors: Floats
    """L^-1 phi, indexed by round, agent and term."""

    def predict_by_dimension(self) -> Floats:
        """Return an array whose entry [k, i, output, p - 1] is the prediction (45) of the model with p terms."""
        return (self.forward * self.regressors[:, :, None]).cumsum(axis=3)


def predictions(trial: Trial, synchronized: bool = False) -> Floats:
    """Return the a priori predictions for `trial`, indexed by round, agent and output.

    All rounds use the final dimension, as in Algorithm 1. If `synchronized`, round k uses p_k, as a running agent does.
    """
    return np.concatenate(
        [
            select_current_dimension(trial, block.start, block.predict_by_dimension())
            if synchronized
            else np.einsum("kiop,kip->kio", block.forward, block.regressors)
            for block in iterate_prediction_factors(trial)
        ]
    )


def select_current_dimension(trial: Trial, start: int, by_dimension: Floats) -> Floats:
    """Select the entries for dimension p_k from `by_dimension`, whose first round is k = `start`."""
    term_indices = [trial.dimension(k) - 1 for k in range(start, start + len(by_dimension))]
    return by_dimension[np.arange(len(term_indices)), ..., term_indices]


def iterate_prediction_factors(trial: Trial, stops: Iterable[int] = ()) -> Iterator[PredictionFactors]:
    """Yield the `PredictionFactors` of consecutive blocks of rounds. A block ends at each of `stops`."""
    require_fixed_rule(trial)
    output_count, term_count, size = trial.output_count, trial.term_count, trial.column_count + 1
    # Each row of a graph sums to 1, so mixing preserves the prior. Only the upper triangle is read.
    prior = np.diag([1 / trial.beta] * term_count + [_LARGE_DIAGONAL] * (output_count + 1))
    prior[:term_count, term_count:-1] = trial.model.initial[:term_count] / trial.beta
    current, buffer = _MatrixStack(prior, trial.agent_count), _MatrixStack(prior, trial.agent_count)
    workspace = np.empty((size, size), order="F")  # shared by all agents to stay in the CPU cache
    last_rows = workspace[term_count:, :term_count]
    for start, z in trial.iterate_blocks(stops):
        rows = np.zeros((len(z), trial.agent_count, size))
        rows[..., :term_count], rows[..., term_count:-1] = z[..., output_count:], z[..., :output_count]
        solutions = np.empty((len(z), trial.agent_count, output_count + 1, term_count))
        for row, graph, results in zip(rows, trial.graphs.between(start, start + len(z)), solutions, strict=True):
            current.array[:, :term_count, -1] = row[:, :term_count]
            for agent, matrix in enumerate(current.matrices):
                workspace[...] = matrix
                if dpotrf(workspace, 1, 0, 1)[1]:  # rounding made G singular; use the agents' factorisation
                    last_rows[...] = (
                        factorize_information(matrix[:term_count, :term_count])
                        .solve_forward(matrix[term_count:, :term_count].T)
                        .T
                    )
                results[agent], vector = last_rows, row[agent]
                dger(1.0, vector, vector, 1, 1, matrix, 1, 1, 1)  # rank-one update (12)
            current.mix_into(buffer, graph)
            current, buffer = buffer, current
        yield PredictionFactors(start, solutions[:, :, :output_count], solutions[:, :, output_count])


def require_fixed_rule(trial: Trial) -> None:
    """Raise InputError if the order of `trial` is "auto"."""
    if trial.model.growth.rule == "auto":
        raise InputError(
            'order: the paper sets p_t in advance, and "auto" does not; give a number, "log:A" or "power:A"'
        )


class _MatrixStack:
    """One matrix per agent, with precomputed views in the layouts that BLAS requires."""

    def __init__(self, matrix: Floats, agent_count: int) -> None:
        self.array = np.tile(matrix, (agent_count, 1, 1))
        self.matrices = list(self.array.transpose(0, 2, 1))
        self._flat = self.array.reshape(agent_count, -1)
        self._vectors = list(self._flat)

    def mix_into(self, mixed: _MatrixStack, graph: Floats) -> None:
        """Write the combination (14) of these matrices, weighted by `graph`, to `mixed`."""
        if np.count_nonzero(graph) <= _MAX_SPARSE_DENSITY * graph.size:
            receivers, senders = np.nonzero(graph)
            size, weights, previous_receiver = self._flat.shape[1], graph[receivers, senders].tolist(), -1
            for receiver, sender, weight in zip(receivers.tolist(), senders.tolist(), weights, strict=True):
                if receiver == previous_receiver:
                    daxpy(self._vectors[sender], mixed._vectors[receiver], size, weight)
                else:
                    np.multiply(self._vectors[sender], weight, mixed._vectors[receiver])
                previous_receiver = receiver
        elif graph[0].all() and (graph == graph[0]).all():
            mixed._flat[:] = graph[0] @ self._flat
        else:
            np.matmul(graph, self._flat, out=mixed._flat)
