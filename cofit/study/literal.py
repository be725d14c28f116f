"""A reference implementation of Algorithm 1 as printed, with explicit inverses, vectorised over the agents."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cofit.common.readings import Floats


class Algorithm1Result(NamedTuple):
    """The final state and the predictions of Algorithm 1."""

    theta: Floats
    """Theta_{t,i}(t), by agent, term and output."""
    covariance: Floats
    """P_{t,i}(t), by agent."""
    predictions: Floats
    """The predictions (45), by round, agent and output."""


def algorithm_1(phi: Floats, y: Floats, graphs: Floats, beta: float, initial: ArrayLike = 0.0) -> Algorithm1Result:
    """Run Algorithm 1 from the estimate `initial` and the covariance `beta` I.

    phi[k, i] and y[k, i] are agent i's regressors and outputs in round k, and A_k is graphs[k % len(graphs)].

    >>> phi, y = np.ones((50, 2, 1)), np.full((50, 2, 1), 3.0)
    >>> algorithm_1(phi, y, np.full((1, 2, 2), 0.5), beta=1e6).theta.round(6).tolist()
    [[[3.0]], [[3.0]]]
    """
    round_count, agent_count, term_count = phi.shape
    theta = np.zeros((agent_count, term_count, y.shape[2])) + np.asarray(initial, float)
    covariance = np.tile(beta * np.eye(term_count), (agent_count, 1, 1))
    predictions = np.empty(y.shape)
    for k in range(round_count):
        # Step 1
        row = phi[k][:, None, :]
        gain = covariance @ row.transpose(0, 2, 1)
        b = 1 / (1 + row @ gain)
        predictions[k] = (row @ theta)[:, 0]
        theta_bar = theta + b * gain * (y[k] - predictions[k])[:, None]
        information_bar = np.linalg.inv(covariance - (b * gain) * (row @ covariance))
        # Step 2
        graph = graphs[k % len(graphs)]
        covariance = np.linalg.inv(np.tensordot(graph, information_bar, 1))
        theta = covariance @ np.tensordot(graph, information_bar @ theta_bar, 1)
    return Algorithm1Result(theta, covariance, predictions)
