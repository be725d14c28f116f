"""The newest known snapshot of each agent's moments."""

from collections.abc import Collection, Iterable
from functools import reduce
from operator import xor

from cofit.common.protocol.messages import Snapshot, SnapshotRequest

MAX_RESPONSE_ELEMENTS = 1 << 20  # about 4 MB on the wire


class Ledger:
    """Snapshots by key (agent name and stream). The initial `snapshots` count as saved."""

    def __init__(self, snapshots: Iterable[Snapshot]) -> None:
        self.snapshots: dict[str, Snapshot] = {}
        self.digest = 0
        """The XOR of the snapshots' digests. Neighbours with equal digests exchange no snapshots."""
        self._unsaved: dict[str, Snapshot] = {}
        for snapshot in snapshots:
            self.put_snapshot(snapshot)
        self._unsaved.clear()

    def put_snapshot(self, snapshot: Snapshot) -> None:
        """Insert `snapshot`, replacing any with the same key, and mark it as unsaved."""
        if previous := self.snapshots.get(snapshot.key):
            self.digest ^= previous.digest
        self.digest ^= snapshot.digest
        self.snapshots[snapshot.key] = self._unsaved[snapshot.key] = snapshot

    def compute_digest(self, excluded_names: Collection[str]) -> int:
        """Return the digest of the ledger without the snapshots of `excluded_names`."""
        digests = (snapshot.digest for snapshot in self.snapshots.values() if snapshot.name in excluded_names)
        return reduce(xor, digests, self.digest) if excluded_names else self.digest

    def is_newer(self, snapshot: Snapshot) -> bool:
        previous = self.snapshots.get(snapshot.key)
        return previous is None or previous.version < snapshot.version

    def take_unsaved(self) -> list[Snapshot]:
        """Return the snapshots inserted since the last call."""
        unsaved, self._unsaved = self._unsaved, {}
        return list(unsaved.values())

    def get_versions(self) -> dict[str, tuple[int, int]]:
        return {key: snapshot.version for key, snapshot in self.snapshots.items()}

    def select_snapshots(
        self, request: SnapshotRequest, max_elements: int = MAX_RESPONSE_ELEMENTS
    ) -> tuple[list[Snapshot], bool]:
        """Return the snapshots newer than `request.versions`, up to `request.generation` and `request.round`.

        The second result is True if the list was truncated at `max_elements` matrix elements.
        """
        selected: list[Snapshot] = []
        element_count = 0
        for key, snapshot in self.snapshots.items():
            is_newer = request.versions.get(key, (-1, -1)) < snapshot.version
            if is_newer and snapshot.generation <= request.generation and snapshot.round <= request.round:
                element_count += snapshot.moments.scatter.size
                if selected and element_count > max_elements:
                    return selected, True
                selected.append(snapshot)
        return selected, False

    def list_snapshots(self, excluded_names: Collection[str]) -> list[Snapshot]:
        """Return the snapshots except those of `excluded_names`, sorted by key so that all agents sum identically."""
        return [snapshot for _, snapshot in sorted(self.snapshots.items()) if snapshot.name not in excluded_names]
