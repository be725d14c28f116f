"""Seeded property tests of the paper's lemmas, and counterexamples to the statements that are false as printed."""

import numpy as np
import pytest
from scipy.linalg import block_diag

from cofit import InputError
from cofit.study import Graphs, Trial, algorithm_1, estimates

SEEDS = range(25)


def generate_balanced_graphs(generator, agent_count, graph_count):
    """Return `graph_count` convex combinations of the identity and a permutation: balanced and jointly connected."""
    graphs = []
    for index in range(graph_count):
        permutation, shift = generator.permutation(agent_count), np.eye(agent_count)
        members = permutation if index == 0 else permutation[: generator.integers(1, agent_count + 1)]
        shift[members] = shift[np.roll(members, 1)]
        weight = generator.uniform(0.1, 0.9)
        graphs.append(weight * shift + (1 - weight) * np.eye(agent_count))
    return np.array(graphs)


def generate_case(seed, round_count=14):
    """Return (phi, y, truth, noise, graphs, beta) for a random system with correlated regressors of unequal scale.

    The last three regressors affect y but are omitted from phi and truth.
    """
    generator = np.random.default_rng(seed)
    agent_count, term_count, output_count = generator.integers(2, 6), generator.integers(1, 6), generator.integers(1, 4)
    phi = generator.normal(size=(round_count, agent_count, term_count + 3)).cumsum(axis=0) * 10 ** generator.uniform(
        -1, 0.5, (agent_count, 1)
    )
    truth = (
        generator.normal(size=(term_count + 3, output_count))
        * generator.uniform(0.1, 0.9) ** np.arange(term_count + 3)[:, None]
    )
    noise = generator.standard_t(3, size=(round_count, agent_count, output_count)) * 10 ** generator.uniform(-2, 0)
    graphs, beta = (
        generate_balanced_graphs(generator, agent_count, generator.integers(1, 4)),
        10 ** generator.uniform(-1, 1),
    )
    return phi[..., :term_count], phi @ truth + noise, truth[:term_count], noise, graphs, beta


def compute_min_eigenvalue(matrix):
    return np.linalg.eigvalsh(matrix)[0] / np.abs(matrix).max(initial=1)


@pytest.mark.parametrize("seed", SEEDS)
def test_closed_form_8_and_9_matches_algorithm_1_and_estimates(seed):
    phi, y, _, _, cycle, beta = generate_case(seed)
    round_count, agent_count, term_count = phi.shape
    weights = np.array(
        [Graphs(cycle, agent_count).weights(round_count - 1, first_round) for first_round in range(round_count)]
    )
    covariance = np.linalg.inv(np.einsum("lij,ljp,ljq->ipq", weights, phi, phi) + np.eye(term_count) / beta)
    theta = covariance @ np.einsum("lij,ljp,ljo->ipo", weights, phi, y)

    reference = algorithm_1(phi, y, cycle, beta)
    trial = Trial(
        np.dstack([y, phi]), outputs=y.shape[2], kind="linear", order=int(term_count), beta=beta, topology=cycle
    )
    np.testing.assert_allclose(reference.covariance, covariance, atol=1e-9)
    np.testing.assert_allclose(reference.theta, theta, atol=1e-8)
    np.testing.assert_allclose(estimates(trial, [round_count])[0], theta, atol=1e-10)


def test_equation_8_as_printed_requires_zero_initial_estimate():
    phi = y = np.ones((1, 1, 1))
    as_printed = (1 + 1) ** -1 * 1
    assert algorithm_1(phi, y, np.ones((1, 1, 1)), beta=1.0, initial=0.0).theta.item() == pytest.approx(as_printed)
    assert algorithm_1(phi, y, np.ones((1, 1, 1)), beta=1.0, initial=1.0).theta.item() == pytest.approx(2 * as_printed)


@pytest.mark.parametrize("seed", SEEDS)
def test_lemma_4_1_holds_at_every_t(seed):
    phi, y, truth, noise, graphs, beta = generate_case(seed)
    initial = np.random.default_rng(seed).normal(size=truth.shape)
    truncation_error = y - noise - phi @ truth
    left_sum = right_sum = 0.0
    for k in range(len(phi) + 1):
        theta, covariance, _ = algorithm_1(phi[:k], y[:k], graphs, beta, initial)
        lyapunov = np.einsum("ipo,ipq,iqo->", truth - theta, np.linalg.inv(covariance), truth - theta)
        if k == 0:
            initial_lyapunov = lyapunov
        assert lyapunov + left_sum / 2 <= (initial_lyapunov + right_sum) * (1 + 1e-9)
        if k < len(phi):
            leverage = np.einsum("ip,ipq,iq->i", phi[k], covariance, phi[k])[:, None]
            b, prediction_error = 1 / (1 + leverage), np.einsum("ip,ipo->io", phi[k], truth - theta)
            left_sum += (b * prediction_error**2).sum()
            right_sum += (
                4 * truncation_error[k] ** 2 - 2 * b * prediction_error * noise[k] + 2 * b * leverage * noise[k] ** 2
            ).sum()


def compute_lemma_7_1_slack(graph, information):
    """Return right side minus left side for the first inequality as printed, for its transpose, and for the second."""
    expanded_graph = np.kron(graph, np.eye(information.shape[1]))
    before, after = block_diag(*information), block_diag(*np.tensordot(graph, information, 1))
    return (
        after - expanded_graph.T @ before @ expanded_graph,
        after - expanded_graph @ before @ expanded_graph.T,
        np.linalg.inv(before) - expanded_graph.T @ np.linalg.inv(after) @ expanded_graph,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_lemma_7_1_holds_with_its_first_inequality_transposed(seed):
    phi, _, _, _, graphs, beta = generate_case(seed)
    information = np.einsum("kip,kiq->ipq", phi, phi) + np.eye(phi.shape[2]) / beta
    _, transposed, second = compute_lemma_7_1_slack(graphs[0], information)
    assert min(compute_min_eigenvalue(transposed), compute_min_eigenvalue(second)) > -1e-10
    as_printed, _, _ = compute_lemma_7_1_slack((graphs[0] + graphs[0].T) / 2, information)
    assert compute_min_eigenvalue(as_printed) > -1e-10


def test_lemma_7_1_as_printed_fails_on_a_directed_ring():
    graph = (np.eye(3) + np.roll(np.eye(3), 1, axis=1)) / 2
    Graphs([graph], 3)  # raises unless the graph satisfies Assumption 4.1
    as_printed, transposed, _ = compute_lemma_7_1_slack(graph, np.array([9.0, 1.0, 1.0]).reshape(3, 1, 1))
    assert as_printed[1, 1] == 1 - 2.5
    assert compute_min_eigenvalue(transposed) > -1e-15


@pytest.mark.parametrize("seed", SEEDS)
def test_bound_32_holds_after_mixing_rounds(seed):
    generator = np.random.default_rng(seed)
    agent_count = int(generator.integers(2, 7))
    topology = (
        generate_balanced_graphs(generator, agent_count, 3) if seed % 5 else ["ring", "exponential", "random"][seed % 3]
    )
    graphs = Graphs(topology, agent_count, seed=seed)
    mixing_rounds = agent_count * graphs.joint_rounds
    for t in range(mixing_rounds + 2, mixing_rounds + 8):
        for first_round in range(t - mixing_rounds - 1):
            assert graphs.weights(t - 1, first_round).min() >= graphs.delta**mixing_rounds


def test_bound_32_requires_positive_diagonal():
    swap = np.array([[0.0, 1.0], [1.0, 0.0]])  # weight-balanced and strongly connected
    assert all(np.linalg.matrix_power(swap, round_count).min() == 0 for round_count in range(1, 50))
    with pytest.raises(InputError, match="make the diagonal positive"):
        Graphs([swap], 2)
