"""An agent's persistent readings, checkpoint and ledger, in one SQLite file. See docs/state.md for the format."""

import os
import secrets
import sqlite3
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import ValidationError

from cofit.agent.core.effects import StoredState, WriteJournal
from cofit.common.config.model import ModelConfig
from cofit.common.errors import InputError, RunError
from cofit.common.protocol.messages import Snapshot, describe_model_difference
from cofit.common.protocol.wire import encode, split_frame
from cofit.common.readings import Readings
from cofit.common.source import BATCH_STEPS
from cofit.common.storage.packing import pack_state, unpack_state

FORMAT = 1
_MIN_STEP, _MAX_STEP = -(1 << 62), 1 << 62
_HEAD_FORMAT = struct.Struct("<QI")  # the commit count and its checksum
_MAX_WAL_BYTES = 1 << 22
_SCHEMA = """
CREATE TABLE records (key TEXT PRIMARY KEY, data BLOB NOT NULL, crc INTEGER NOT NULL);
CREATE TABLE ledger (key BLOB PRIMARY KEY, data BLOB NOT NULL, crc INTEGER NOT NULL);
CREATE TABLE readings (last INTEGER PRIMARY KEY, previous INTEGER NOT NULL, data BLOB NOT NULL, crc INTEGER NOT NULL)
"""


class Journal(Protocol):
    """The interface of the in-memory and on-disk journals."""

    def load(self) -> StoredState: ...

    def write(self, transaction: WriteJournal) -> None: ...

    def iterate_readings(self, start: int = _MIN_STEP, stop: int = _MAX_STEP) -> Iterator[Readings]: ...


def _create_stored_state(
    journal: Journal, journal_id: str, records: dict[str, Any], snapshots: list[Snapshot]
) -> StoredState:
    resume_step = records["checkpoint"]["site"]["resume"] if "checkpoint" in records else _MIN_STEP
    return StoredState(journal_id, records, snapshots, list(journal.iterate_readings(resume_step)))


def _slice_by_step(readings: Readings, start: int, stop: int) -> Readings:
    return readings[readings.steps.searchsorted(start) : readings.steps.searchsorted(stop)]


def _compute_checksum(key: object, data: bytes) -> int:
    """Return the CRC-32 of `key` and `data`. Without `key`, an entry with a corrupt key would just appear absent."""
    return zlib.crc32(data, zlib.crc32(pack_state(key)))


class MemoryJournal:
    """A journal without persistence, for in-process networks."""

    def __init__(self, journal_id: str) -> None:
        self._journal_id = journal_id
        self._records: dict[str, Any] = {}
        self._snapshots: dict[str, Snapshot] = {}
        self._blocks: list[Readings] = []

    def load(self) -> StoredState:
        return _create_stored_state(
            self, self._journal_id, unpack_state(pack_state(self._records)), list(self._snapshots.values())
        )

    def write(self, transaction: WriteJournal) -> None:
        self._records |= transaction.records
        self._snapshots |= {snapshot.key: snapshot for snapshot in transaction.snapshots}
        if transaction.readings is not None:
            self._blocks.append(transaction.readings)
        if transaction.prune_before is not None:
            self._blocks = [block for block in self._blocks if block.steps[-1] >= transaction.prune_before]

    def iterate_readings(self, start: int = _MIN_STEP, stop: int = _MAX_STEP) -> Iterator[Readings]:
        return filter(len, (_slice_by_step(block, start, stop) for block in self._blocks))


class DiskJournal:
    """The journal of agent `name` in `directory`. It holds an exclusive file lock until closed, and is thread-safe."""

    def __init__(self, directory: Path, name: str, model: ModelConfig) -> None:
        self._path = directory / "journal.sqlite"
        self._column_count = len(model.columns)
        self._lock = threading.Lock()
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)  # other users must not read the readings
            # SQLite silently rolls back a truncated WAL. A commit count in a separate file detects that.
            descriptor = os.open(directory / "journal.head", os.O_RDWR | os.O_CREAT, 0o644)
            self._head_file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(f"{directory}: {error.strerror}; give --state a writable directory") from None
        with self._lock_and_translate_errors():
            self._database = sqlite3.connect(self._path, timeout=1, isolation_level=None, check_same_thread=False)
        try:
            self._open_database(name, model)
        except BaseException:
            self.close()
            raise

    def _open_database(self, name: str, model: ModelConfig) -> None:
        """Create the schema or verify the stored entries. Raise InputError if they are corrupt or incompatible."""
        with self._lock_and_translate_errors():
            self._database.execute("PRAGMA locking_mode=EXCLUSIVE")
            version = self._database.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise InputError(f"{self._path}: written in format {version} by a later cofit; upgrade to open it")
            expected_commit_count = self._read_head()
            is_empty = version == 0 and not self._database.execute("SELECT 1 FROM sqlite_master").fetchall()
            if is_empty and expected_commit_count:
                raise self._create_corruption_error("it is empty, but has held readings")
            if version != FORMAT and not is_empty:
                raise self._create_corruption_error("it has no format version")
            for pragma in ("journal_mode=WAL", "synchronous=FULL", f"journal_size_limit={_MAX_WAL_BYTES}"):
                self._database.execute(f"PRAGMA {pragma}")
            if is_empty:
                self._create_schema(name, model)
        self._read_entries()
        if self._commit_count < expected_commit_count:
            raise self._create_corruption_error(
                f"it is torn: its last {expected_commit_count - self._commit_count} commit(s) are missing"
            )
        self._check_owner(name, model)

    def _read_head(self) -> int:
        """Return the commit count stored in journal.head, or 0 if the file is empty."""
        head = self._head_file.read(_HEAD_FORMAT.size)
        if not any(head):  # the file is never synced, so a power failure can leave it zeroed
            return 0
        commit_count = int.from_bytes(head[:8], "little")
        if head != _HEAD_FORMAT.pack(commit_count, _compute_checksum(commit_count, b"")):
            raise InputError(
                f"{self._path.with_suffix('.head')}: the file is damaged; it holds no readings, so remove it"
            )
        return commit_count

    def _create_schema(self, name: str, model: ModelConfig) -> None:
        owner = {"id": secrets.token_hex(8), "name": name, "model": model.model_dump(exclude_defaults=True)}
        with self._database:
            self._database.execute("BEGIN")
            for statement in [*_SCHEMA.split(";"), f"PRAGMA user_version={FORMAT}"]:
                self._database.execute(statement)
            checksum_sum = sum(self._put_entries("records", {"owner": pack_state(owner)}).values())
            self._put_entries("records", {"head": pack_state([0, _MIN_STEP, _MIN_STEP, checksum_sum])})

    def _read_entries(self) -> None:
        records, self._ledger = self._read_table("records"), self._read_table("ledger")
        self._records = {key: unpack_state(data) for key, data, _ in records}
        if "head" not in self._records:
            raise self._create_corruption_error("its head record is missing")
        self._commit_count, self._last_step, self._pruned_before, checksum_sum = self._records["head"]
        entries = [(key, crc) for key, _, crc in records + self._ledger if key != "head"]
        # Comparing the sum of all checksums also detects a missing or stale entry.
        if sum(crc for _, crc in entries) != checksum_sum:
            raise self._create_corruption_error("an entry is missing or out of date")
        self._checksums = dict(entries)

    def _check_owner(self, name: str, model: ModelConfig) -> None:
        owner = self._records["owner"]
        if owner["name"] != name:
            raise InputError(
                f"{self._path}: this is the state of agent {owner['name']!r}; use another --state directory"
            )
        try:
            difference = describe_model_difference(ModelConfig.model_validate(owner["model"]), model)
        except ValidationError:
            difference = "this is the state of a model that only a later cofit knows; upgrade to open it"
        if difference:
            raise InputError(f"{self._path}: {difference}")

    def load(self) -> StoredState:
        """Return the stored state. Call this once, before the first write."""
        entries, self._ledger = (split_frame(data) for _, data, _ in self._ledger), []
        snapshots = [Snapshot.model_validate(header, context=body) for header, body in entries]
        return _create_stored_state(self, self._records["owner"]["id"], self._records, snapshots)

    def write(self, transaction: WriteJournal) -> None:
        """Commit `transaction` atomically and durably. Raise RunError if the disk is full or not writable."""
        last, pruned_before = (
            self._last_step,
            max(self._pruned_before, _MIN_STEP if transaction.prune_before is None else transaction.prune_before),
        )
        with self._lock_and_translate_errors(), self._database as database:
            database.execute("BEGIN")
            if transaction.readings is not None:
                last = int(transaction.readings.steps[-1])
                data = (
                    transaction.readings.steps.astype("<i8").tobytes()
                    + transaction.readings.values.astype("<f8").tobytes()
                )
                crc = _compute_checksum([last, self._last_step], data)
                database.execute("INSERT INTO readings VALUES (?, ?, ?, ?)", (last, self._last_step, data, crc))
            if pruned_before > self._pruned_before:
                database.execute("DELETE FROM readings WHERE last < ?", (pruned_before,))
            checksums = (
                self._checksums
                | self._put_entries("records", {key: pack_state(value) for key, value in transaction.records.items()})
                | self._put_entries(
                    "ledger", {snapshot.key.encode(): encode(snapshot) for snapshot in transaction.snapshots}
                )
            )
            self._put_entries(
                "records", {"head": pack_state([self._commit_count + 1, last, pruned_before, sum(checksums.values())])}
            )
        self._commit_count, self._last_step, self._pruned_before, self._checksums = (
            self._commit_count + 1,
            last,
            pruned_before,
            checksums,
        )
        with self._lock_and_translate_errors():
            os.pwrite(
                self._head_file.fileno(),
                _HEAD_FORMAT.pack(self._commit_count, _compute_checksum(self._commit_count, b"")),
                0,
            )

    def iterate_readings(self, start: int = _MIN_STEP, stop: int = _MAX_STEP) -> Iterator[Readings]:
        """Yield the readings in [`start`, `stop`) in batches. Each block links to its predecessor, to detect a loss."""
        last_read_step, end = max(start - 1, _MIN_STEP), min(stop - 1, self._last_step)
        while last_read_step < end:
            blocks: list[Readings] = []
            reading_count = 0
            with self._lock_and_translate_errors():
                query = "SELECT last, previous, data, crc FROM readings WHERE last > ? ORDER BY last"
                for last, previous, data, crc in self._database.execute(query, (last_read_step,)):
                    if (
                        not isinstance(data, bytes)
                        or _compute_checksum([last, previous], data) != crc
                        or previous > last_read_step
                    ):
                        break
                    step_count = len(data) // (8 * (1 + self._column_count))
                    values = np.frombuffer(data, "<f8", offset=8 * step_count).reshape(step_count, self._column_count)
                    blocks.append(Readings(np.frombuffer(data, "<i8", step_count), values))
                    last_read_step, reading_count = last, reading_count + step_count
                    if reading_count >= BATCH_STEPS or last_read_step >= end:
                        break
            if not blocks:
                raise self._create_corruption_error(
                    f"the readings after step {max(last_read_step, 0)} are missing or fail their checksum"
                )
            if len(readings := _slice_by_step(Readings.concatenate_all(blocks), start, stop)):
                yield readings

    def close(self) -> None:
        with self._lock:
            self._database.close()
            self._head_file.close()

    def _put_entries(self, table: str, entries: dict[Any, bytes]) -> dict[Any, int]:
        """Insert or replace `entries` in `table`, and return their checksums by key."""
        rows = [(key, data, _compute_checksum(key, data)) for key, data in entries.items()]
        self._database.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", rows)
        return {key: crc for key, _, crc in rows}

    def _read_table(self, table: str) -> list[tuple[Any, bytes, int]]:
        with self._lock_and_translate_errors():
            rows = self._database.execute(f"SELECT key, data, crc FROM {table}").fetchall()
        if any(not isinstance(data, bytes) or _compute_checksum(key, data) != crc for key, data, crc in rows):
            raise self._create_corruption_error(f"an entry of its {table} fails its checksum")
        return rows

    def _create_corruption_error(self, reason: str) -> InputError:
        return InputError(
            f"{self._path}: the journal is damaged: {reason}; restore its directory from a backup, or move the "
            "directory so that the agent starts with an empty journal"
        )

    @contextmanager
    def _lock_and_translate_errors(self) -> Iterator[None]:
        """Hold the thread lock, and convert SQLite and OS errors to InputError or RunError."""
        try:
            with self._lock:
                yield
        except (sqlite3.DatabaseError, OSError, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorname", "SQLITE_IOERR" if isinstance(error, OSError) else "")
            if code.startswith("SQLITE_BUSY"):
                raise InputError(
                    f"{self._path}: another agent is using it; give each its own --state directory"
                ) from None
            if code.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN")):
                raise RunError(
                    f"{self._path}: can't use the journal: {error}; check that its disk has free space and is "
                    "writable, then restart the agent to resume from its last commit"
                ) from None
            raise self._create_corruption_error(f"SQLite reports {str(error)!r:.100}") from None
