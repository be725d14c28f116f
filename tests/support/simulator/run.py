"""Runs one seed: injects faults, lets the network settle, and verifies that every agent has the pooled fit."""

import traceback
from dataclasses import dataclass

import numpy as np

from cofit.runners.in_process import BROKER

from support.simulator.network import FaultyNetwork
from support.simulator.world import DEADLINE, generate_quarantine_scenario, generate_scenario

TOLERANCE = 1e-9
WIDENED_TOLERANCE = 3.0
"""In standard errors. It applies if a departed agent's moments were extended to a higher order."""


@dataclass
class SeedOutcome:
    distance: float
    widened: bool
    history: list


def run_seed(seed, verbose=False, extra_agent_count=0, has_faulty_data=False):
    scenario = generate_quarantine_scenario(seed) if has_faulty_data else generate_scenario(seed, extra_agent_count)
    network = FaultyNetwork(scenario, seed)
    try:
        departed_names = _inject_faults(network)
        _run_until_settled(network, departed_names)
        quarantined_names = _verify_quarantine(network, departed_names)
        return _verify_estimates(network, departed_names, quarantined_names)
    except Exception as error:
        error.add_note(f"seed {seed}: {len(scenario.names)} agents, live = {scenario.live}, {scenario.options}")
        raise
    finally:
        if verbose:
            print(*network.history, sep="\n")


def try_seed(seed, has_faulty_data=False):
    """Run `seed` in a worker process. Return (widened, distance), or print the failure and return None."""
    try:
        outcome = run_seed(seed, has_faulty_data=has_faulty_data)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        print(f"{error.__notes__[-1]}\n    {frame.name}: {error!r}", flush=True)
        return None
    return outcome.widened, outcome.distance


def _inject_faults(network):
    """Run `network` under random faults, and return the names of the agents that depart permanently."""
    random, names = network.random, network.world.names
    network.loss = random.choice([0, 0, 0.3, random.uniform(0, 0.3)])
    network.duplication = random.choice([0, 0.5, random.uniform(0, 0.5)])
    network.delay = random.choice([0.001, 0.02, 0.1])
    duration = random.uniform(3, 10) * DEADLINE
    for name in names:
        network.schedule_call(
            random.uniform(0, duration if random.random() < 0.01 else 0.1), network.launch_agent, name
        )
    for _ in range(random.randrange(1, 8)):
        network.schedule_call(
            random.uniform(0.2, duration), random.choice(_FAULTS), network, random.uniform(0.05, 3) * DEADLINE
        )
    departed_names = {random.choice(names)} if random.random() < 0.25 else set()
    for name in departed_names:
        network.schedule_call(random.uniform(0.2, duration), _remove_agent, network, name)
    network.run_for(duration + 3 * DEADLINE)
    return departed_names


def _sample_names(network):
    names = network.world.names
    return network.random.sample(names, network.random.choice([1, 1, 2, len(names) // 2]))


def _crash_agents(network, seconds):
    for name in _sample_names(network):
        network.crash_agent(name)
        network.schedule_call(seconds, network.launch_agent, name)


def _lose_disk(network, seconds):
    name = _sample_names(network)[0]
    network.crash_agent(name)
    network.schedule_call(seconds, network.launch_agent, name, False)


def _crash_broker(network, seconds):
    network.crash_broker()
    network.schedule_call(seconds, network.launch_broker, network.random.random() < 0.5)


def _crash_all_processes(network, seconds):
    _crash_broker(network, seconds)
    for name in network.world.names:
        network.crash_agent(name)
        network.schedule_call(seconds * network.random.random(), network.launch_agent, name)


def _suspend_process(network, seconds):
    network.suspend_process(network.random.choice([*_sample_names(network), BROKER]), seconds)


def _partition_network(network, seconds):
    random = network.random
    group = {*_sample_names(network), *([BROKER] if random.random() < 0.3 else [])}
    complement = {*network.world.names, *([BROKER] if random.random() < 0.7 else [])} - group
    outward, inward = {(a, b) for a in group for b in complement}, {(b, a) for a in group for b in complement}
    cut = random.choice([outward, inward, outward | inward])
    network.log_event(f"partition of {sorted(group)}: {len(cut)} edges")
    network.blocked_links |= cut
    network.schedule_call(seconds, network.blocked_links.difference_update, cut)


def _jump_clock(network, _):
    network.jump_clock(
        network.random.choice([*_sample_names(network), BROKER]), network.random.choice([-3600, 5, 3600])
    )


def _change_address(network, _):
    network.change_address(_sample_names(network)[0])


def _start_duplicate(network, _):
    if (name := _sample_names(network)[0]) in network.current:
        network.launch_agent(name, is_duplicate=True)


def _evict_agent(network, seconds):
    network.set_evicted(name := _sample_names(network)[0])
    if network.random.random() < 0.6:
        network.schedule_call(seconds, network.set_evicted, name, True)


_FAULTS = [
    *[_crash_agents, _partition_network] * 2,
    *[
        _lose_disk,
        _crash_broker,
        _crash_all_processes,
        _suspend_process,
        _jump_clock,
        _change_address,
        _start_duplicate,
        _evict_agent,
    ],
]


def _remove_agent(network, name):
    network.log_event(f"{name} departs permanently")
    launch = network.launch_agent
    network.launch_agent = lambda other, *arguments, **options: (
        None if other == name else launch(other, *arguments, **options)
    )
    for process in network.processes.values():
        process.is_running &= process.name != name


def _run_until_settled(network, departed_names):
    network.log_event("faults end")
    network.loss = network.duplication = network.delay = 0.0
    for name in departed_names:
        _remove_agent(network, name)
    names = [name for name in network.world.names if name not in departed_names]
    for _ in range(400):
        for name in names:
            if not any(process.is_running for process in network.processes.values() if process.name == name):
                network.launch_agent(name)
        running = [process for process in network.processes.values() if process.is_running]
        broker = network.broker
        if broker.evictions.names.issuperset(names):
            network.set_evicted(names[0], undo=True)
        members = {member.status.incarnation for member in broker.members.live.values()}
        if broker.settled and members == {process.agent.identity.incarnation for process in running}:
            return
        network.run_for(DEADLINE / 4)
    for process in running:
        rounds = process.agent.rounds
        state = rounds and (
            rounds.round,
            rounds.learner.diffusion.generation,
            rounds.learner.diffusion.is_rebase_pending,
            rounds.learner.diffusion.recent.count,
            rounds.has_ended,
            rounds.final_digest,
        )
        network.log_event(f"{process.name}: round, generation, is_rebase_pending, recent rows, ended, final = {state}")
    raise AssertionError("the network never settled")


def _verify_quarantine(network, departed_names):
    """Verify that all agents quarantine the faulty sites and no others. Return the quarantined names."""
    scenario, evicted = network.world, network.broker.evictions.names
    decisions = {
        frozenset(process.agent.rounds.learner.quarantined)
        for process in network.processes.values()
        if process.is_running
    }
    assert len(decisions) == 1, f"the agents disagree on the quarantine: {decisions}"
    quarantined_names, counted_names = decisions.pop(), set(scenario.names) - evicted
    assert quarantined_names <= scenario.faulty_names, f"healthy sites are among {sorted(quarantined_names)}"
    # A departed agent may have too few rows in its last snapshot to be a reference, or to be found harmful.
    if 2 * len(counted_names - scenario.faulty_names - departed_names) > len(counted_names):
        missed_names = (scenario.faulty_names & counted_names) - departed_names - quarantined_names
        assert not missed_names, f"{sorted(missed_names)} are not quarantined"
    return quarantined_names


def _verify_estimates(network, departed_names, quarantined_names):
    scenario, evicted = network.world, network.broker.evictions.names
    excluded = evicted | quarantined_names
    order = scenario.config.model.growth.get_order_at(scenario.values.shape[1])
    learners = {
        process.name: process.agent.rounds.learner for process in network.processes.values() if process.is_running
    }
    members = [learner for name, learner in learners.items() if name not in evicted]
    expected_fits, outcome = {}, SeedOutcome(0.0, False, network.history)
    for name, learner in learners.items():
        estimate = learner.estimate
        # A departed agent contributes the rows of its newest snapshot in any ledger.
        counted = scenario.get_usable_mask(order) & ~np.isin(scenario.names, [*excluded, *departed_names])[:, None]
        departed_snapshots = [
            snapshot
            for member in [*members, learner]
            for snapshot in member.ledger.list_snapshots(excluded)
            if snapshot.name in departed_names
        ]
        if latest_snapshot := max(departed_snapshots, key=lambda snapshot: snapshot.version, default=None):
            counted |= latest_snapshot.moments.row_weights > 0
        weights = estimate.moments.row_weights * estimate.agent_count
        for row in np.argwhere(abs(weights - counted) > 1e-9)[:1]:
            raise AssertionError(f"{name} gives the row of agent and step {row} the weight {weights[tuple(row)]:.3g}")
        assert learner.site.rows_used == scenario.get_usable_mask(order)[0].sum()
        assert estimate.order == order, f"{name} has order {estimate.order}, not {order}"
        if counted.tobytes() not in expected_fits:
            expected_fits[counted.tobytes()] = scenario.fit_pooled(order, counted)
        coefficients, stderr = expected_fits[counted.tobytes()]
        error = abs(estimate.coefficients[:, 0] - coefficients)
        widened = bool(
            latest_snapshot and latest_snapshot.moments.count and latest_snapshot.moments.width < estimate.moments.width
        )
        distance = (error / stderr).max() if widened else error.max()
        assert distance < (WIDENED_TOLERANCE if widened else TOLERANCE), f"{name} is {distance:.3g} from pooled"
        outcome.widened, outcome.distance = max((outcome.widened, outcome.distance), (widened, distance))
    return outcome
