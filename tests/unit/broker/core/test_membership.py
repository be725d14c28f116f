"""Joins, failure detection, name conflicts, revocations and evictions."""

import pytest

from cofit.broker.core.membership import MembershipChange
from cofit.common.errors import InputError
from cofit.common.limits import MAX_AGENTS

from support.statuses import build_members, build_status


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, MembershipChange.UNCHANGED),
        ({"name": "b"}, MembershipChange.JOINED),
        ({"address": "inproc://other"}, MembershipChange.RETURNED),
        ({"incarnation": "a-2", "start_count": 1}, MembershipChange.RESTARTED),
        ({"incarnation": "a-2"}, MembershipChange.IGNORED),
        ({"incarnation": "a-2", "start_count": 1, "journal": "other"}, MembershipChange.IGNORED),
    ],
)
def test_record_status_classifies_change(fields, expected):
    members, status = build_members(build_status("a")), build_status(**{"name": "a"} | fields)
    assert members.record_status(status, None, 1.0) is expected
    assert (members.by_name[status.name].status is status) == (expected is not MembershipChange.IGNORED)


def test_member_expires_once_after_failure_timeout_and_can_return():
    members = build_members(build_status("a"))
    assert [members.expire_members(now) for now in (3.0, 3.1, 3.2)] == [[], ["a"], []]
    assert members.list_absent_names() == ["a"]
    assert members.record_status(build_status("a"), None, 4.0) is MembershipChange.RETURNED
    assert list(members.live) == ["a"]


def test_new_journal_replaces_expired_member_and_resets_offset():
    members = build_members(build_status("a", offset=7))
    members.expire_members(4.0)
    replacement = build_status("a", incarnation="a-2", journal="other")
    assert members.record_status(replacement, None, 4.0) is MembershipChange.RESTARTED
    assert members.by_name["a"].offset is None


def test_duplicate_name_is_rejected_only_if_holder_outlasts_failure_timeout():
    members, duplicate = build_members(build_status("a")), build_status("a", incarnation="a-2", journal="other")
    assert members.record_status(duplicate, None, 1.0) is MembershipChange.IGNORED
    assert members.record_status(duplicate, None, 4.5) is MembershipChange.IGNORED
    members.record_status(build_status("a"), None, 4.5)
    with pytest.raises(InputError, match="already has this name"):
        members.record_status(duplicate, None, 4.6)


def test_join_above_agent_limit_is_rejected():
    members = build_members(*(build_status(f"a{index}") for index in range(MAX_AGENTS)))
    with pytest.raises(InputError, match="the network is full"):
        members.record_status(build_status("b"), None, 0.0)


def test_allow_list_marks_down_missing_and_reassigned_keys():
    members = build_members(*map(build_status, "abc"))
    assert members.apply_allow_list({"a-key": "a", "b-key": "other"}) == ["b", "c"]
    assert list(members.live) == ["a"]


def test_eviction_is_idempotent_and_reversible():
    members = build_members(*map(build_status, "ab"))
    for _ in range(2):
        members.set_evicted("b", True)
        assert (members.evictions.serial, list(members.contributing), list(members.live)) == (1, ["a"], ["a", "b"])
    members.set_evicted("b", False)
    assert (members.evictions.serial, list(members.contributing)) == (2, ["a", "b"])


@pytest.mark.parametrize(("name", "message"), [("norht", "did you mean 'north'"), ("north", "the last agent")])
def test_eviction_of_unknown_or_last_agent_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        build_members(build_status("north")).set_evicted(name, True)


def test_departed_agent_is_recorded_once_and_can_be_evicted():
    members = build_members(build_status("a"))
    assert [members.record_departed(["a", "b"]) for _ in range(2)] == [["b"], []]
    members.set_evicted("b", True)
    assert members.evictions.names == {"b"}
