"""Communication graphs, and the paper's Assumption 4.1."""

from functools import reduce

import numpy as np
import pytest

import cofit
from cofit.broker.core.topology import build_topology
from cofit.common.config.network import NetworkConfig

from support.literal_algorithm import build_arx_regressors, build_directed_cycle, run_algorithm_1
from support.textbook import assert_same_fit, fit_pooled, list_lags, simulate_site

CONNECTED_TOPOLOGIES = ["exponential", "ring", "complete", "random"]
MODEL = {"outputs": "y", "inputs": "u", "order": 1}


def build_weight_matrices(topology):
    """Return the matrices A_k reconstructed from `topology.links`, which is what agents receive."""
    names, links = topology.names, topology.links
    cycle = np.zeros((len(topology.cycle), len(names), len(names)))
    for k, matrix in enumerate(cycle):
        for i, name in enumerate(names):
            matrix[i, i] = links[name][k].self_weight
            for source, weight in links[name][k].sources.items():
                matrix[i, names.index(source)] = weight
            assert links[name][k].targets == [other for other in names if name in links[other][k].sources]
    return cycle


def list_windows(cycle, length):
    return [[cycle[(start + k) % len(cycle)] for k in range(length)] for start in range(len(cycle))]


def assert_assumption_4_1(topology):
    cycle, agent_count = build_weight_matrices(topology), len(topology.names)
    assert np.allclose(cycle.sum(axis=1), 1, atol=1e-12) and np.allclose(cycle.sum(axis=2), 1, atol=1e-12)
    assert cycle.min() >= 0 and cycle.diagonal(axis1=1, axis2=2).min() >= topology.delta == cycle[cycle > 0].min()

    def is_jointly_connected(length):
        return all(np.linalg.matrix_power(sum(window), agent_count).all() for window in list_windows(cycle, length))

    def is_fully_propagated(length):
        return all(reduce(np.matmul, window[::-1], np.eye(agent_count)).all() for window in list_windows(cycle, length))

    joint_rounds, propagation_rounds = topology.joint_rounds, topology.propagation_rounds
    assert is_jointly_connected(joint_rounds) and (joint_rounds == 1 or not is_jointly_connected(joint_rounds - 1))
    assert is_fully_propagated(propagation_rounds) and (
        agent_count == 1 or not is_fully_propagated(propagation_rounds - 1)
    )


@pytest.mark.parametrize("kind", CONNECTED_TOPOLOGIES)
@pytest.mark.parametrize("agent_count", [1, 2, 3, 4, 5, 8, 12, 17])
def test_named_topologies_satisfy_assumption_4_1(kind, agent_count):
    names = [f"a{i}" for i in range(agent_count)]
    assert_assumption_4_1(build_topology(NetworkConfig(topology=kind), names, names))


@pytest.mark.parametrize("seed", range(20))
def test_custom_topology_satisfies_assumption_4_1_after_membership_changes(seed):
    generator, listed_names = np.random.default_rng(seed), list("abcdef")
    config = NetworkConfig(topology=[graph.tolist() for graph in build_directed_cycle(6)])
    alive_names = generator.permutation([*listed_names, "unlisted"])[: generator.integers(1, 8)].tolist()
    assert_assumption_4_1(build_topology(config, alive_names, listed_names))


def test_default_topology_has_out_degree_one_and_random_is_directed_and_seeded():
    names = list("abcdefgh")
    default = build_topology(NetworkConfig(), names, names)
    assert {len(links.targets) for cycle in default.links.values() for links in cycle} == {1}
    assert np.allclose(reduce(np.matmul, build_weight_matrices(default)), 1 / 8)
    first, same_seed, other = (
        build_weight_matrices(build_topology(NetworkConfig(topology="random", graph_seed=seed), names, names))
        for seed in (1, 1, 2)
    )
    assert (
        (first == same_seed).all()
        and (first != other).any()
        and (first[0] != first[1]).any()
        and (first[0] != first[0].T).any()
    )


@pytest.mark.parametrize("kind", [*CONNECTED_TOPOLOGIES, "alone"])
def test_unsettled_estimates_match_algorithm_1(kind):
    frames = simulate_site(5, 40)
    readings = np.stack([frame[["y", "u"]] for frame in frames.values()], axis=1)
    graphs = build_weight_matrices(build_topology(NetworkConfig(topology=kind), list(frames), list(frames)))
    theta, _ = run_algorithm_1(build_arx_regressors(readings, 1), readings[:, :, :1], graphs, beta=5.0)
    paper_options = {"intercept": "none", "gaps": "zero", "beta": 5.0, "steps_per_round": 1, "settle": False}
    agents = cofit.fit(frames, **MODEL, **paper_options, topology=kind).agents.values()
    np.testing.assert_allclose([list(agent["coefficients"]["y"].values()) for agent in agents], theta[..., 0], 1e-9)


@pytest.mark.parametrize("beta", [None, 0.05])
def test_alone_topology_matches_single_site_fits(beta):
    frames = simulate_site(steps=100)
    for name, agent in cofit.fit(frames, **MODEL, beta=beta, topology="alone").agents.items():
        assert_same_fit({name: agent}, fit_pooled({name: frames[name]}, ["y"], list_lags(y=[1], u=[1]), beta=beta))
        single = cofit.fit(frames[name], **MODEL, beta=beta).agents["site-1"]
        assert agent["stderr"]["y"] == pytest.approx(single["stderr"]["y"])
        assert agent["rmse"] == pytest.approx(single["rmse"])


def test_custom_topology_settles_and_reports_delta_and_l():
    frames = simulate_site(5, 60)
    result = cofit.fit(frames, **MODEL, topology=np.array(build_directed_cycle(5)))
    assert_same_fit(result.agents, fit_pooled(frames, ["y"], list_lags(y=[1], u=[1])))
    assert (result["topology"]["delta"], result["topology"]["L"]) == (pytest.approx(0.3), 3)


def test_rounded_weights_are_accepted_within_tolerance():
    frames = simulate_site(3, 60)
    result = cofit.fit(frames, **MODEL, topology=[[[0.3333333333] * 3] * 3])
    assert_same_fit(result.agents, fit_pooled(frames, ["y"], list_lags(y=[1], u=[1])))


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ([], "at least one"),
        ([[[1.0]]], "matrix 1: it must be 2 by 2"),
        ([[[0.5, 0.5], [1.0]]], "2 by 2"),
        ([[[0.5, 0.5], [0.5, 0.5]], [[1.5, -0.5], [-0.5, 1.5]]], "matrix 2, row 1, column 1: 1.5"),
        ([[[0, 1], [1, 0]]], "s0 gives itself no weight"),
        ([[[0.5, 0.5], [0.5, 0.4]]], r"row 2 \(s1\): it sums to 0.9"),
        ([[[0.5, 0.5], [0.1, 0.9]]], r"column 1 \(s0\): it sums to 0.6"),
        ([[[1, 0], [0, 1]]], "not strongly connected"),
        ([[[float("nan"), 0.5], [0.5, 0.5]]], "topology"),
        ("star", "exponential"),
    ],
)
def test_topologies_that_violate_assumption_4_1_are_rejected(topology, message):
    with pytest.raises(cofit.InputError, match=message):
        cofit.fit(simulate_site(2, 20), **MODEL, topology=topology)
