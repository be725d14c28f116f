"""The pooled result of a drill, and the comparison of agents with it."""

import json
from dataclasses import asdict

import pytest

from cofit.common.config.load import load_config
from cofit.common.protocol.document import ResultDocument
from cofit.drill.verdict import compute_pooled_result, verify_agents

from support.networks import fit_least_squares, write_network
from support.textbook import assert_same_fit


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    path, frames = write_network(tmp_path_factory.mktemp("network"), 3, 400)
    return load_config(path, {}), frames


@pytest.fixture(scope="module")
def pooled(network):
    return compute_pooled_result(network[0], [])[0]


def list_failed_agents(document, pooled, exact=True):
    """Return the agents in the JSON `document` that fail verification, and assert that each verdict is valid JSON."""
    verdicts = verify_agents(ResultDocument.model_validate(document).agents, pooled, exact)
    json.dumps([asdict(verdict) for verdict in verdicts.values()], allow_nan=False)
    return [name for name, verdict in verdicts.items() if not verdict.passed]


def test_pooled_result_equals_least_squares_without_evicted_agents(network, pooled):
    config, frames = network
    assert_same_fit(pooled.to_dict()["agents"], fit_least_squares(frames))
    result, step_count = compute_pooled_result(config, ["s1"])
    assert_same_fit(result.to_dict()["agents"], fit_least_squares({name: frames[name] for name in ("s0", "s2")}))
    assert step_count == 400


@pytest.mark.parametrize(
    "corrupt_agent",
    [
        lambda agent: agent.update(rows_used=agent["rows_used"] + 1),
        lambda agent: agent["intercept"].update(y=agent["intercept"]["y"] + 1e-7),
        lambda agent: agent["coefficients"]["y"].update({"u[t-1]": agent["coefficients"]["y"]["u[t-1]"] + 1e-7}),
        lambda agent: agent["coefficients"]["y"].update({"u[t-1]": None}),
        lambda agent: agent["coefficients"]["y"].update({"u[t-3]": 0.0}),
        lambda agent: agent["coefficients"]["y"].pop("v[t-2]"),
    ],
)
def test_only_corrupted_agent_fails(pooled, corrupt_agent):
    document = pooled.to_dict()
    assert list_failed_agents(document, pooled) == []
    corrupt_agent(document["agents"]["s1"])
    assert list_failed_agents(document, pooled) == ["s1"]


def test_missing_agent_fails(pooled):
    document = pooled.to_dict()
    del document["agents"]["s1"]
    assert list_failed_agents(document, pooled) == ["s1"]


@pytest.mark.parametrize(
    ("offsets", "expected_failures"),
    [((2.9, 2.9, 2.9), []), ((3.1, 3.1, 3.1), ["s0", "s1", "s2"]), ((1, 1, 1.001), ["s2"])],
)
def test_inexact_agents_must_be_equal_and_within_three_standard_errors(pooled, offsets, expected_failures):
    document = pooled.to_dict()
    for agent, offset in zip(document["agents"].values(), offsets, strict=True):
        agent["coefficients"]["y"]["u[t-1]"] += offset * pooled.agents["s0"].stderr["y"]["u[t-1]"]
    assert list_failed_agents(document, pooled, exact=False) == expected_failures
