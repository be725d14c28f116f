"""The production state machines under seeded faults."""

import numpy as np
import pytest

from cofit.agent.core.learner import Learner
from cofit.agent.learning.diffusion import Diffusion
from cofit.common.protocol.messages import HeartbeatResponse

from support.simulator.network import FaultyNetwork
from support.simulator.run import run_seed
from support.simulator.world import TRUE_COEFFICIENTS, Scenario, simulate_data

# Seeds above 200 that have exposed a bug.
REGRESSION_SEEDS = [353, 524, 869, 1407, 6400, 9392]


@pytest.mark.parametrize(
    "seed", [*range(40), *REGRESSION_SEEDS, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(40, 200))]
)
def test_every_agent_converges_to_pooled_fit(seed):
    run_seed(seed)


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.system) for seed in range(2, 60))])
def test_every_agent_converges_to_pooled_fit_without_quarantined_sites(seed):
    run_seed(seed, has_faulty_data=True)


@pytest.mark.system
@pytest.mark.parametrize("seed", range(3))
def test_large_network_converges_with_throttled_plans_and_heartbeats(seed):
    run_seed(seed, extra_agent_count=64)


def test_agent_receives_heartbeat_responses_before_first_plan():
    scenario = Scenario({}, simulate_data(np.random.default_rng(0), 2, 10), False, 1.0)
    network, events = FaultyNetwork(scenario, seed=0, traced=False), []
    network.launch_agent("a0")
    network.deliver_to_agent = lambda process, event: (
        FaultyNetwork.deliver_to_agent(network, process, event) or events.append(event)
    )
    network.run_for(3)
    assert network.broker.topology is None
    assert (
        sum(isinstance(event, HeartbeatResponse) for event in events)
        >= 3 / network.broker.create_welcome("a0").heartbeat - 1
    )


def test_seed_determines_history():
    assert run_seed(3).history == run_seed(3).history != run_seed(4).history


def _skip_rebase(monkeypatch):
    def report_success(learner):
        learner.diffusion.is_rebase_pending = False
        return True

    monkeypatch.setattr(Learner, "try_rebase", report_success)


def _retain_recent_rows(monkeypatch):
    enter_generation = Diffusion.enter_generation

    def enter_with_recent_rows(diffusion, *arguments):
        recent = diffusion.recent
        enter_generation(diffusion, *arguments)
        diffusion.recent = recent

    monkeypatch.setattr(Diffusion, "enter_generation", enter_with_recent_rows)


def _omit_first_snapshot(monkeypatch):
    replace_base = Diffusion.replace_base
    monkeypatch.setattr(
        Diffusion, "replace_base", lambda self, snapshots, *arguments: replace_base(self, snapshots[1:], *arguments)
    )


@pytest.mark.parametrize("inject_bug", [_skip_rebase, _retain_recent_rows, _omit_first_snapshot])
def test_simulator_detects_broken_rebase(inject_bug, monkeypatch):
    inject_bug(monkeypatch)
    failure_count = 0
    for seed in range(10):
        try:
            run_seed(seed)
        except AssertionError:
            failure_count += 1
    assert failure_count >= 8  # a run in which all agents restart after their last row needs no further rebase


AGENT_COUNT, STEP_COUNT, FAULT_TIME = 8, 1600, 10.0  # the faults begin after a quarter of the steps


def _measure_survivor_error(seed, survivors, inject_faults):
    """Return the mean coefficient error of `survivors` from FAULT_TIME to the end of the run."""
    options = {"order": 2, "intercept": "none", "gaps": "zero", "guard": False, "steps_per_round": 8, "period": 0.2}
    scenario = Scenario(options, simulate_data(np.random.default_rng(seed), AGENT_COUNT, STEP_COUNT), False, 0.0)
    network = FaultyNetwork(scenario, seed, traced=False)
    inject_faults(network, scenario)
    for name in scenario.names:
        network.launch_agent(name)
    network.run_for(FAULT_TIME)
    errors = []
    while not network.broker.progress.ending:
        network.run_for(0.5)
        for name in survivors:
            if (rounds := network.current[name].agent.rounds) is not None:
                errors.append(
                    np.linalg.norm(rounds.learner.estimate.coefficients[:, 0] - list(TRUE_COEFFICIENTS.values()))
                )
    return np.mean(errors)


def _drop_messages(network, _):
    network.schedule_call(FAULT_TIME, vars(network).update, {"loss": 0.3, "duplication": 0.5, "delay": 0.05})


def _crash_half(network, scenario):
    for name in scenario.names[4:]:
        network.schedule_call(FAULT_TIME, network.crash_agent, name)


def _partition_with_loss(network, scenario):
    _drop_messages(network, scenario)
    first_group, second_group = [*scenario.names[:4], ""], scenario.names[4:]
    network.schedule_call(
        FAULT_TIME,
        network.blocked_links.update,
        [pair for a in first_group for b in second_group for pair in ((a, b), (b, a))],
    )


def _inject_nothing(network, scenario):
    pass


def _truncate_half_of_sources(network, scenario):
    """End half of the sources at FAULT_TIME, so that a fault-free run has the rows available to the survivors."""
    get_all_readings = scenario.get_readings
    scenario.get_readings = lambda agent: get_all_readings(agent)[: STEP_COUNT if agent < 4 else STEP_COUNT // 4]


@pytest.mark.system
@pytest.mark.parametrize(
    ("faults", "fault_free"),
    [
        (_drop_messages, _inject_nothing),
        (_crash_half, _truncate_half_of_sources),
        (_partition_with_loss, _truncate_half_of_sources),
    ],
)
def test_survivors_stay_within_twice_the_fault_free_error(faults, fault_free):
    survivors = ["a0", "a1", "a2", "a3"]
    ratios = [
        _measure_survivor_error(seed, survivors, faults) / _measure_survivor_error(seed, survivors, fault_free)
        for seed in range(3)
    ]
    assert max(ratios) < 2
