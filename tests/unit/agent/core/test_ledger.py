"""The ledger's versions, digests and responses."""

from cofit.agent.core.ledger import Ledger
from cofit.common.protocol.messages import SnapshotRequest

from support.agent_core import PEER_HEADER, create_snapshot


def test_digest_depends_only_on_current_snapshots():
    first, second = create_snapshot("a", 1), create_snapshot("b")
    ledger = Ledger([create_snapshot("a"), second, first])
    assert ledger.digest == Ledger([first, second]).digest != Ledger([first]).digest
    assert ledger.compute_digest({"b"}) == Ledger([first]).digest


def test_versions_compare_by_generation_then_round():
    ledger = Ledger([create_snapshot("b", 2, 5)])
    versions = [(1, 9), (2, 5), (2, 6), (3, 0)]
    assert [ledger.is_newer(create_snapshot("b", *version)) for version in versions] == [False, False, True, True]


def test_only_inserted_snapshots_are_unsaved():
    ledger = Ledger([create_snapshot("a")])
    ledger.put_snapshot(create_snapshot("b"))
    assert [snapshot.name for snapshot in ledger.take_unsaved()] == ["b"]
    assert ledger.take_unsaved() == []


def test_response_omits_known_and_future_snapshots_and_is_truncated():
    known = create_snapshot("known")
    future = [create_snapshot("c", generation=2), create_snapshot("d", round_=6)]
    ledger = Ledger([known, *future, create_snapshot("e", 1, 5), create_snapshot("f")])
    request = SnapshotRequest(**PEER_HEADER, round=5, generation=1, versions={known.key: known.version})
    for max_elements, expected in [(8, (["e", "f"], False)), (1, (["e"], True))]:
        snapshots, has_more = ledger.select_snapshots(request, max_elements)
        assert ([snapshot.name for snapshot in snapshots], has_more) == expected
