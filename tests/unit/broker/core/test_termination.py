"""The conditions for settling and finishing, and the broker's state transitions."""

from types import SimpleNamespace

import pytest

from cofit.broker.core.effects import AgentMessageReceived, SendToAgent
from cofit.broker.core.state_machine import Broker, BrokerState
from cofit.broker.core.termination import TerminationPolicy
from cofit.common.protocol.source_metadata import SourceMetadata

from support.statuses import build_members, build_network_file, build_status

PLANS = dict.fromkeys("ab", SimpleNamespace(serial="current"))
FINAL_FIELDS = {"plan": "current", "final": "digest", "generation": 5, "ended": True}


@pytest.mark.parametrize(
    ("fields", "is_evicted", "expected"),
    [
        ({}, False, True),
        ({"final": None}, False, False),
        ({"final": "other"}, False, False),
        ({"plan": "outdated"}, False, False),
        ({"final": "other"}, True, True),
        ({"final": None}, True, False),
        ({"generation": 4}, True, False),
        ({"plan": "outdated"}, True, False),
        ({"final": None, "ended": False, "source": SourceMetadata(live=True)}, True, True),
    ],
)
def test_settling_requires_current_plans_and_equal_final_estimates(fields, is_evicted, expected):
    members = build_members(build_status("a", **FINAL_FIELDS), build_status("b", **FINAL_FIELDS | fields))
    members.set_evicted("b", is_evicted)
    assert TerminationPolicy(members, 10.0, is_persistent=False).has_settled(PLANS) is expected


def test_finish_waits_for_absent_agent_until_timeout_or_eviction():
    members = build_members(build_status("a"), listed_names="ab")
    policy = TerminationPolicy(members, 10.0, is_persistent=False)
    assert [policy.can_finish(5.0, now) for now in (15.0, 15.1)] == [False, True]
    members.set_evicted("b", True)
    assert policy.can_finish(5.0, 5.0)


def test_persistent_network_never_finishes():
    assert not TerminationPolicy(build_members(build_status("a")), 10.0, is_persistent=True).can_finish(0.0, 1e9)


def deliver_status(broker, name, **fields):
    """Pass a status and a timer event to `broker`, and return the last message that it sends to each incarnation."""
    effects = broker.handle_event(AgentMessageReceived(build_status(name, **fields)), 0.0)
    effects += broker.handle_event(None, 0.0)
    return {effect.incarnation: effect.message for effect in effects if isinstance(effect, SendToAgent)}


@pytest.mark.parametrize(("stay", "final_state"), [(False, BrokerState.FINISHED), (True, BrokerState.SETTLED)])
def test_broker_runs_after_all_agents_join_and_stops_after_all_are_final(stay, final_state):
    broker = Broker(build_network_file("ab"), stay=stay)
    deliver_status(broker, "a")
    assert broker.state is BrokerState.WAITING
    plans = deliver_status(broker, "b")
    for name in "ab":
        assert broker.state is BrokerState.RUNNING
        responses = deliver_status(broker, name, **FINAL_FIELDS | {"plan": plans[f"{name}-1"].serial})
    assert broker.state is final_state
    assert [(response.ending, response.finished) for response in responses.values()] == [(True, not stay)] * 2


def test_join_resumes_settled_network():
    broker = Broker(build_network_file())
    plan = deliver_status(broker, "a")["a-1"]
    deliver_status(broker, "a", **FINAL_FIELDS | {"plan": plan.serial})
    assert broker.state is BrokerState.SETTLED
    deliver_status(broker, "b")
    assert broker.state is BrokerState.RUNNING
