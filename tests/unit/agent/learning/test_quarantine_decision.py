"""The quarantine decision, on snapshots of seeded data."""

import re

import numpy as np
import pytest

from cofit.agent.learning.quarantine import decide_quarantine
from cofit.agent.sources import open_source
from cofit.inputs.demo import build_demo_config

from support.faulty_sites import FAULTS, create_snapshots, fit_rooms, simulate_room, simulate_rooms


def decide_for_sites(sites, **model_keys):
    return decide_quarantine(*create_snapshots(sites, **model_keys))


def measure_bias(sites, fault_count, order):
    """Return the largest distance, in standard errors, of the retained sites' fit from the healthy sites' fit."""
    reasons, healthy_names = decide_for_sites(sites, order=order), list(sites)[fault_count:]
    assert reasons.keys().isdisjoint(healthy_names)
    expected, stderr = fit_rooms([sites[name] for name in healthy_names])
    coefficients, _ = fit_rooms([values for name, values in sites.items() if name not in reasons])
    return (abs(coefficients - expected) / stderr).max()


def measure_random_fault_bias(seed):
    generator = np.random.default_rng(seed)
    site_count = generator.integers(3, 13)
    faults = list(generator.choice(list(FAULTS), generator.integers(1, (site_count + 1) // 2)))
    faults = faults[:1] * len(faults) if seed % 3 == 0 else faults
    sites = simulate_rooms(seed, site_count, faults, severity=generator.uniform(0.3, 1.2))
    return measure_bias(sites, len(faults), order=[1, 10][seed % 2])


def read_demo_sites(seed, site_count, step_count):
    config, sites = build_demo_config(site_count, step_count), {}
    for name in config.agents:
        source_config = config.get_source_config(name).model_copy(update={"options": {"seed": seed}})
        source = open_source(source_config, config.model.columns, name)
        sites[name] = np.vstack([source.read().readings.values for _ in range(0, step_count, 512)])[:step_count]
    return sites, {"outputs": config.model.outputs, "inputs": config.model.inputs}


@pytest.mark.parametrize("fault", FAULTS)
def test_fit_stays_within_three_standard_errors_with_3_to_12_sites(fault):
    assert max(measure_bias(simulate_rooms(count, count, [fault]), 1, order=4) for count in range(3, 13)) < 3


def test_fit_stays_within_three_standard_errors_under_random_faults():
    assert max(map(measure_random_fault_bias, range(100))) < 3


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 1000), marks=pytest.mark.system)])
def test_clean_sites_are_never_quarantined(seeds):
    for seed in seeds:
        generator = np.random.default_rng(seed)
        site_count, order = int(generator.integers(3, 13)), int(generator.integers(1, 9))
        if seed % 2:
            sites, model_keys = read_demo_sites(seed, site_count, 3000)
        else:
            sites, model_keys = simulate_rooms(seed, site_count), {}
        model_keys |= {
            "intercept": str(generator.choice(["local", "local", "shared", "none"])),
            "forgetting": float(generator.choice([1, 1, 0.99])),
        }
        for row_count in (20, 40, 80, 200, 600, 3000):
            prefixes = {name: values[:row_count] for name, values in sites.items()}
            assert decide_for_sites(prefixes, order=order, **model_keys) == {}, (seed, row_count)


@pytest.mark.parametrize(
    ("site_count", "fault_count", "expected"), [(2, 1, []), (4, 2, []), (5, 2, ["s00", "s01"]), (3, 1, ["s00"])]
)
@pytest.mark.parametrize("fault", ["power x1000", "fahrenheit"])
@pytest.mark.parametrize("intercept", ["local", "shared", "none"])
def test_quarantine_requires_a_majority(site_count, fault_count, expected, fault, intercept):
    assert list(decide_for_sites(simulate_rooms(0, site_count, [fault] * fault_count), intercept=intercept)) == expected


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("power x1000", r"its power is 2\d\d,\d+ \+/- 14\d,\d+ against their 2\d\d \+/- 14\d: check its units"),
        ("fahrenheit", r"its temp is 63.\d \+/- 0.9\d+ against their 17.5 \+/- 0.5\d+: check its units"),
        ("sensor noise", r"its residuals are [\d.]+ times theirs: check temp for noise or outliers"),
        ("outlier", r"its residuals are [\d.]+ times theirs: check temp for noise or outliers"),
    ],
)
def test_reason_states_the_harm_and_the_likely_cause(fault, cause):
    reason = decide_for_sites(simulate_rooms(0, 3, [fault]), order=3)["s00"]
    assert re.fullmatch(r"it raises the other sites' residual variance of temp by [\d,.]+%; " + cause, reason)


def test_constant_output_is_quarantined():
    sites = simulate_rooms(0, 3)
    sites["s00"][:, 0] = 20
    assert decide_for_sites(sites)["s00"].endswith("its temp is constant")


@pytest.mark.parametrize("value", [1e6, 1e30, 1e140])
@pytest.mark.parametrize("row_count", [12, 3000])
def test_extreme_values_are_quarantined_without_overflow(value, row_count):
    sites = simulate_rooms(0, 4)
    sites["s00"] = sites["s00"][:row_count]
    sites["s00"][5] = value
    assert list(decide_for_sites(sites, order=2)) == ["s00"]


def test_site_that_alone_excites_a_term_beyond_the_search_block_is_retained():
    generator, sites = np.random.default_rng(0), {}
    for index in range(4):
        inputs = generator.standard_normal((2000, 40))
        inputs[:, -1] = (index == 0) * (inputs[:, 0] + inputs[:, -1])
        output = np.roll(inputs[:, 0] + 5 * inputs[:, -1], 1) + 0.1 * generator.standard_normal(2000)
        sites[f"s{index}"] = np.column_stack([output, inputs])
    assert decide_for_sites(sites, inputs=[f"x{index}" for index in range(40)]) == {}


def test_faulty_sites_are_found_among_1000():
    generator = np.random.default_rng(0)
    sites = {f"s{index:03}": simulate_room(generator, 200) for index in range(1000)}
    for name in ("s000", "s500"):
        sites[name][:, 1] *= 1000
    assert list(decide_for_sites(sites, order=2)) == ["s000", "s500"]
