"""The weight matrix A_k of each round, and the matrix products A(k, l)."""

from typing import Any

import numpy as np

from cofit.broker.core.topology import build_topology, check_topology
from cofit.common.config.load import validate_config
from cofit.common.config.network import NetworkConfig
from cofit.common.errors import InputError
from cofit.common.readings import Floats
from cofit.study.conversion import convert_to_builtins

_CONSENSUS_TOLERANCE = 1e-15  # weights that differ by less than this are equal up to rounding
_CONSENSUS_CHECK_INTERVAL = 16


def convert_to_cycle(topology: Any) -> Any:
    """Return `topology` as a list of matrices if it is a single matrix, and unchanged otherwise."""
    match topology:
        case [[int() | float(), *_], *_]:
            return [topology]
    return topology


class Graphs:
    """The weight matrices that the broker would build for `topology` and a network of `agents` agents.

    Each message is lost with probability `loss`, and its weight is then added to the receiver's self-weight.

    >>> Graphs("exponential", 4).weights(1, 0)[0].tolist()
    [0.25, 0.25, 0.25, 0.25]
    """

    def __init__(self, topology: Any, agents: int, loss: float = 0.0, seed: int = 0) -> None:
        config = validate_config(
            NetworkConfig, {"topology": convert_to_cycle(convert_to_builtins(topology)), "graph_seed": seed}
        )
        if not 0 <= loss < 1:
            raise InputError(f"loss: got {loss!r}; expected a probability from 0 to below 1")
        names = [f"agent {number + 1}" for number in range(agents)]
        check_topology(config, names)
        schedule = build_topology(config, names, names)
        self.agent_count, self.loss, self._seed = agents, loss, seed
        self.delta, self.joint_rounds = schedule.delta, schedule.joint_rounds
        """The paper's delta and L, without loss. L is None if the graphs are not jointly connected."""
        self.cycle = np.zeros((len(schedule.cycle), agents, agents))
        for matrix, graph in zip(self.cycle, schedule.cycle, strict=True):
            for row, weights in zip(matrix, graph, strict=True):
                row[list(weights)] = list(weights.values())

    def between(self, start: int, stop: int) -> Floats:
        """Return A_k for `start` <= k < `stop`. The messages lost in round k do not depend on the requested range."""
        matrices: Floats = self.cycle[np.arange(start, stop) % len(self.cycle)]
        if self.loss:
            generator = np.random.Generator(np.random.PCG64([self._seed, 1]).advance(start * self.agent_count**2))
            lost_weights = matrices * (generator.random(matrices.shape) < self.loss)
            matrices -= lost_weights
            diagonal = np.arange(self.agent_count)
            matrices[:, diagonal, diagonal] += lost_weights.sum(axis=2)
        return matrices

    def weights(self, last: int, first: int) -> Floats:
        """Return A(`last`, `first`). Entry (i, j) is agent i's weight, after round `last`, for j's row of round
        `first`.
        """
        product = np.eye(self.agent_count)
        for round_index in range(first, last + 1):
            product = self.between(round_index, round_index + 1)[0] @ product
        return product

    def compute_products(self, start: int, stop: int) -> tuple[Floats, Floats]:
        """Return A(`stop` - 1, l) for `start` <= l < `stop`, split into rounds that have reached consensus and the
        rest.

        At consensus all rows of the matrix are equal, so the first array holds only one row per round.
        """
        matrices = self.between(start, stop)
        product, consensus_round_count = np.eye(self.agent_count), len(matrices)
        while consensus_round_count and (
            consensus_round_count % _CONSENSUS_CHECK_INTERVAL or np.ptp(product, axis=0).max() > _CONSENSUS_TOLERANCE
        ):
            consensus_round_count -= 1
            product = matrices[consensus_round_count] = product @ matrices[consensus_round_count]
        consensus_weights = np.tile(row := product[0], (consensus_round_count, 1))
        if self.loss:  # the columns no longer sum to 1, so the weights do not stay at 1/n
            for round_index in reversed(range(consensus_round_count)):
                row = consensus_weights[round_index] = row @ matrices[round_index]
        return consensus_weights, matrices[consensus_round_count:]
