"""A literal implementation of the paper's Algorithm 1, with explicit inverses. It shares no code with cofit."""

import json
import math

import numpy as np


def run_algorithm_1(phi, y, graphs, beta, initial=None):
    """Return each agent's Theta after all rounds, and its predictions.

    phi[k, i] and y[k, i] are agent i's regressors and outputs in round k; graphs[k % len(graphs)] is A_k.
    """
    round_count, agent_count, term_count = phi.shape
    theta = [np.zeros((term_count, y.shape[2])) if initial is None else np.array(initial, float)] * agent_count
    covariance = [beta * np.eye(term_count)] * agent_count
    predictions = np.empty_like(y)
    for k in range(round_count):
        adapted, information = [], []
        for i in range(agent_count):  # Step 1
            p, column = covariance[i], phi[k, i][:, None]
            b = 1 / (1 + column.T @ p @ column)
            predictions[k, i] = phi[k, i] @ theta[i]
            adapted.append(theta[i] + b * p @ column * (y[k, i] - predictions[k, i]))
            information.append(np.linalg.inv(p - b * p @ column @ column.T @ p))
        theta, covariance = [], []
        for a in graphs[k % len(graphs)]:  # Step 2
            covariance.append(np.linalg.inv(sum(a[j] * information[j] for j in range(agent_count))))
            theta.append(covariance[-1] @ sum(a[j] * information[j] @ adapted[j] for j in range(agent_count)))
    return np.array(theta), predictions


def build_arx_regressors(readings, lag_count):
    """Return the regressors of Example 2.1: row k has the `lag_count` readings before k, newest first, zero-padded."""
    padded = np.concatenate([np.zeros((lag_count, *readings.shape[1:])), readings])
    return np.concatenate([padded[lag_count - lag : -lag] for lag in range(1, lag_count + 1)], axis=-1)


def build_directed_cycle(agent_count):
    """Return three weight-balanced digraphs with unequal weights. Only their union is strongly connected."""
    graphs = []
    for members, weight in (([0, 1, 2], 0.3), (range(2, agent_count), 0.6), ([agent_count - 1, 1, 0], 0.45)):
        members, graph = list(members), np.eye(agent_count)
        graph[members, members] = 1 - weight
        graph[members, np.roll(members, 1)] = weight
        graphs.append(graph)
    return graphs


def build_paper_case(directory, steps=400, agent_count=5, seed=0):
    """Write CSV files and a network.toml for Algorithm 1 to `directory`. The order exceeds `capacity` several times.

    Returns the path of network.toml, and the expected coefficients by agent, output and term.
    """
    rng = np.random.default_rng(seed)
    columns, names = ["y1", "y2", "u"], [f"site{i}" for i in range(agent_count)]
    readings = rng.normal(size=(steps, agent_count, 3))
    dynamics = np.array([[0.5, -0.2], [0.3, 0.4], [1.0, -0.7]])
    for k in range(2, steps):
        readings[k, :, :2] += readings[k - 1] @ dynamics - 0.3 * readings[k - 2] @ dynamics
    for i, name in enumerate(names):
        np.savetxt(directory / f"{name}.csv", readings[:, i], "%.17g", ",", header=",".join(columns), comments="")

    graphs, beta, initial = build_directed_cycle(agent_count), 10.0, 0.1
    path = directory / "network.toml"
    path.write_text(
        f"""[model]
outputs = ["y1", "y2"]
inputs = ["u"]
order = "log:1.5"
intercept = "none"
gaps = "zero"
beta = {beta}
initial = {initial}

[network]
topology = {json.dumps([graph.tolist() for graph in graphs])}
steps_per_round = 1
settle = false
capacity = 3
"""
        + "".join(f'\n[agents.{name}]\nsource = "{name}.csv"\n' for name in names)
    )

    lag_count = math.floor(math.log(steps) ** 1.5)
    terms = [f"{column}[t-{lag}]" for lag in range(1, lag_count + 1) for column in columns]
    initial_theta = np.full((len(terms), 2), initial)
    theta, _ = run_algorithm_1(
        build_arx_regressors(readings, lag_count), readings[:, :, :2], graphs, beta, initial_theta
    )
    return path, {
        name: {output: dict(zip(terms, theta[i, :, o].tolist(), strict=True)) for o, output in enumerate(columns[:2])}
        for i, name in enumerate(names)
    }


def compute_distance(agents, expected):
    """Return the largest coefficient difference between `agents` and `expected`, which must have the same terms."""
    assert agents.keys() == expected.keys()
    differences = []
    for name, outputs in expected.items():
        for output, terms in outputs.items():
            actual = agents[name]["coefficients"][output]
            assert list(actual) == list(terms)
            differences += [abs(actual[term] - value) for term, value in terms.items()]
    return max(differences)
