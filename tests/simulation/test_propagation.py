"""Estimates before the newest rows have propagated, which is the normal state of a live network."""

import numpy as np
import pytest

import cofit

INPUTS = [f"x{index}" for index in range(12)]


@pytest.mark.parametrize(
    ("agent_count", "step_count", "options"),
    [
        (32, 12, {"steps_per_round": 1}),
        (20, 120, {"steps_per_round": 10, "topology": "random"}),
        (16, 400, {"steps_per_round": 10, "topology": "ring"}),
        (32, 120, {"steps_per_round": 4, "forgetting": 0.95}),
    ],
)
def test_standard_errors_match_the_errors_before_settling(agent_count, step_count, options):
    outputs, z_scores = [f"y{index}" for index in range(10)], []
    for seed in range(2):
        generator = np.random.default_rng(seed)
        sites = {
            f"a{agent}": {name: generator.standard_normal(step_count) for name in outputs + INPUTS}
            for agent in range(agent_count)
        }
        fit_options = {"kind": "linear", "settle": False, "guard": False, "intercept": "none"} | options
        for agent in cofit.fit(sites, outputs=outputs, inputs=INPUTS, **fit_options).agents.values():
            # Every true coefficient is 0.
            z_scores += [agent["coefficients"][y][x] / agent["stderr"][y][x] for y in outputs for x in INPUTS]
    assert 0.85 < np.std(z_scores) < 1.1


def test_order_selection_excludes_unpropagated_rows():
    """Multiplying an agent's first row count by the agent count would permit an order that overfits those rows."""
    generator = np.random.default_rng(0)
    sites = {f"a{agent}": {name: generator.standard_normal(16) for name in "yuv"} for agent in range(64)}
    result = cofit.fit(sites, outputs="y", inputs=["u", "v"], steps_per_round=8, settle=False, guard=False)
    assert np.mean([agent["order"] > 1 for agent in result.agents.values()]) < 0.2
