"""Plans: member order, epochs, source offsets and the round period."""

import pytest

from cofit.broker.core.planner import LIVE_PERIOD, REPLAY_PERIOD, Planner
from cofit.common.errors import InputError
from cofit.common.protocol.messages import HeartbeatResponse
from cofit.common.protocol.source_metadata import SourceMetadata

from support.statuses import build_members, build_network_file, build_status

LIVE_SOURCE = SourceMetadata(live=True)


def create_plans(planner, step=0):
    planner.create_plans(HeartbeatResponse(round=0, step=step, generation=0), 0.0)
    return planner.plans


def test_listed_agents_precede_unlisted_agents_in_name_order():
    members = build_members(*map(build_status, "dacb"), listed_names="cb")
    plans = create_plans(Planner(build_network_file("cb"), members))
    assert [plan.members for plan in plans.values()] == [list("cbad")] * 4


def test_unchanged_members_get_identical_plans():
    planner = Planner(build_network_file(), build_members(*map(build_status, "ab")))
    first_plans = create_plans(planner)
    planner.invalidate_plans()
    assert planner.is_outdated
    assert create_plans(planner) == first_plans
    assert not planner.is_outdated


def test_join_starts_new_epoch_that_is_not_fresh():
    members = build_members(build_status("a"))
    planner = Planner(build_network_file(), members)
    first_plan = create_plans(planner)["a"]
    members.record_status(build_status("b"), None, 0.0)
    second_plan = create_plans(planner)["a"]
    assert (first_plan.fresh, second_plan.fresh) == (True, False)
    assert first_plan.epoch != second_plan.epoch


def test_first_plan_is_not_fresh_if_member_has_run():
    members = build_members(build_status("a"), build_status("b", has_run=True))
    assert not create_plans(Planner(build_network_file(), members))["a"].fresh


def test_evicted_agent_receives_but_does_not_send():
    members = build_members(*map(build_status, "abc"))
    members.set_evicted("c", True)
    plan = create_plans(Planner(build_network_file(), members))["c"]
    assert plan.members == ["a", "b"]
    assert [(links.self_weight, links.sources, links.targets) for links in plan.cycle] == [(0.0, {"a": 1.0}, [])]


@pytest.mark.parametrize(("start", "offset", "total_steps"), [(600.0, 10, 110), (60_000.0, 0, 100)])
def test_files_are_aligned_by_timestamp_only_if_they_overlap(start, offset, total_steps):
    sources = {"a": SourceMetadata(start=0.0, interval=60.0, length=100)}
    sources["b"] = sources["a"].model_copy(update={"start": start})
    members = build_members(*(build_status(name, source=source) for name, source in sources.items()))
    planner = Planner(build_network_file(), members)
    planner.timeline.register_source("a", sources["a"])
    plans = create_plans(planner)
    assert (plans["a"].offset, plans["b"].offset, planner.total_steps) == (0, offset, total_steps)


def test_live_source_gets_offset_at_first_reading():
    members = build_members(build_status("a", source=LIVE_SOURCE))
    planner = Planner(build_network_file(), members)
    assert create_plans(planner, step=5)["a"].offset is None
    members.record_status(build_status("a", source=LIVE_SOURCE, has_readings=True), None, 0.0)
    assert create_plans(planner, step=9)["a"].offset == 9


def test_period_change_invalidates_plans_when_live_source_ends():
    members = build_members(build_status("a"), build_status("b", source=LIVE_SOURCE))
    planner = Planner(build_network_file(), members)
    assert create_plans(planner)["a"].period == LIVE_PERIOD
    planner.invalidate_if_period_changed()
    assert not planner.is_outdated
    members.record_status(build_status("b", source=LIVE_SOURCE, ended=True), None, 0.0)
    planner.invalidate_if_period_changed()
    assert (planner.is_outdated, planner.period) == (True, REPLAY_PERIOD)


@pytest.mark.parametrize(("agent_count", "next_plan_time"), [(31, 0.0), (32, 0.25)])
def test_planning_is_rate_limited_for_large_networks(agent_count, next_plan_time):
    planner = Planner(build_network_file(), build_members(*(build_status(f"a{i}") for i in range(agent_count))))
    create_plans(planner)
    assert planner.next_plan_time == next_plan_time


def test_duration_horizon_waits_for_live_source_and_fails_without_timestamps():
    config = build_network_file(model={"horizon": "1h"})
    assert Planner(config, build_members(build_status("a", source=LIVE_SOURCE))).is_waiting_for_interval()
    planner = Planner(config, build_members(build_status("a")))
    assert not planner.is_waiting_for_interval()
    with pytest.raises(InputError, match="horizon"):
        planner.check_horizon()


def test_growth_above_term_limit_is_rejected():
    members = build_members(build_status("a", source=SourceMetadata(length=10**15)))
    with pytest.raises(InputError, match="choose a slower growth"):
        create_plans(Planner(build_network_file(model={"order": "power:0.3"}), members))
