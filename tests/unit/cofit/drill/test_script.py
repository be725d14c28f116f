"""Generation of fault scripts."""

import pytest

from cofit.drill.script import SCENARIOS, build_named_script, build_random_script

AGENTS = ["a", "b", "c"]


def test_random_script_is_determined_by_seed():
    scripts = [build_random_script(12, AGENTS, seed) for seed in range(30)]
    assert scripts == [build_random_script(12, AGENTS, seed) for seed in range(30)]
    assert len(set(map(tuple, scripts))) == 30
    assert {fault.kind for script in scripts for fault in script} == SCENARIOS.keys() - {"gone"}


@pytest.mark.parametrize("seed", range(10))
def test_removed_agent_is_not_targeted_again(seed):
    first, second, *later_faults = build_named_script(["gone", "gone", "freeze", "twin"], AGENTS, seed)
    assert {fault.agent for fault in later_faults} == set(AGENTS) - {first.agent, second.agent}


def test_single_agent_script_omits_multi_agent_scenarios():
    kinds = {fault.kind for fault in build_named_script([], ["a"], 0) + build_random_script(99, ["a"], 0)}
    assert SCENARIOS.keys() - kinds == {"one-way", "partition", "evict", "gone"}
