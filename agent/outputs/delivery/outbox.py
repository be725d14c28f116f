"""A transactional outbox: records and the checkpoint that produced them are committed to one SQLite file."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cofit.agent.outputs.records.streams import FIELDS, RecordValues
from cofit.common.errors import InputError, RunError
from cofit.common.storage.packing import pack_state, unpack_state

FORMAT_VERSION = 1
RETAINED_RECORDS = 1000
"""The number of delivered records per stream that are retained for the HTTP endpoint."""
_BLOCK_RECORDS = 256
_SCHEMA = f"""
BEGIN;
CREATE TABLE state (key TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE records (stream TEXT, last INTEGER, data BLOB NOT NULL, PRIMARY KEY (stream, last));
CREATE TABLE cursors (stream TEXT, place TEXT, serial INTEGER NOT NULL, attempt BLOB, PRIMARY KEY (stream, place));
PRAGMA user_version={FORMAT_VERSION};
COMMIT
"""


class Cursor(NamedTuple):
    """The delivery progress of one destination."""

    serial: int
    """The serial of the last record that is known to be delivered."""
    attempt: Any = None
    """[record count, the destination's saved value] for a delivery that started and may not have completed."""


class Outbox:
    """Thread-safe storage for the records of agent `name`, with serials from 1 in each stream.

    If `directory` is None, the database is temporary.
    """

    def __init__(self, name: str, directory: Path | None) -> None:
        self._name, self._lock = name, threading.Lock()
        self._path = "" if directory is None else directory / "outputs.sqlite"
        with self._translate_errors():
            self._database = sqlite3.connect(self._path, check_same_thread=False)
        try:
            self._load_database()
        except BaseException:
            self.close()
            raise

    def _load_database(self) -> None:
        with self._open_transaction() as database:
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise InputError(f"{self._path}: written in format {version} by a later cofit; upgrade to open it")
            database.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
            if not version:
                database.executescript(_SCHEMA)
            self._packed_state: dict[str, bytes] = dict(database.execute("SELECT key, data FROM state"))
            self.last_serials: dict[str, int] = dict.fromkeys(FIELDS, 0)
            """The last serial of each stream."""
            self.last_serials.update(database.execute("SELECT stream, max(last) FROM records GROUP BY stream"))

    def read_checkpoint(self) -> dict[str, Any]:
        return {key: unpack_state(data) for key, data in self._packed_state.items()}

    def commit_records(self, state: Mapping[str, Any], streams: Mapping[str, Sequence[RecordValues]]) -> None:
        """Store the checkpoint `state` and the records in `streams` atomically, and delete old delivered records."""
        changed_entries = {
            key: data for key, value in state.items() if (data := pack_state(value)) != self._packed_state.get(key)
        }
        last_serials = self.last_serials.copy()
        with self._open_transaction() as database:
            database.executemany("INSERT OR REPLACE INTO state VALUES (?, ?)", changed_entries.items())
            for stream, records in streams.items():
                for initial_cursor in range(0, len(records), _BLOCK_RECORDS):
                    block = records[initial_cursor : initial_cursor + _BLOCK_RECORDS]
                    last_serials[stream] += len(block)
                    database.execute(
                        "INSERT INTO records VALUES (?, ?, ?)", (stream, last_serials[stream], pack_state(block))
                    )
                database.execute(
                    "DELETE FROM records WHERE stream = :stream AND last <= "
                    "min(:old, coalesce((SELECT min(serial) FROM cursors WHERE stream = :stream), :old))",
                    {"stream": stream, "old": last_serials[stream] - RETAINED_RECORDS},
                )
        self._packed_state |= changed_entries
        self.last_serials = last_serials

    def read_records_after(self, stream: str, serial: int, max_count: int) -> list[RecordValues]:
        """Return up to `max_count` retained records of `stream` whose serials are greater than `serial`."""
        records: list[RecordValues] = []
        with self._open_transaction() as database:
            query = "SELECT last, data FROM records WHERE stream = ? AND last > ? ORDER BY last LIMIT ?"
            blocks = database.execute(query, (stream, serial, max_count))
            while len(records) < max_count and (result := blocks.fetchone()):
                block = unpack_state(result[1])
                numbered_values = enumerate(block, result[0] - len(block) + 1)
                records += [
                    (self._name, record_serial, *values)
                    for record_serial, values in numbered_values
                    if record_serial > serial
                ]
            blocks.close()
        return records[:max_count]

    def open_cursors(self, stream: str, labels: Sequence[str]) -> dict[str, Cursor]:
        """Return the cursor of each destination in `labels`, and delete the other cursors of `stream`.

        A new destination starts at the oldest stored cursor, so it receives the records that were still undelivered.
        """
        with self._open_transaction() as database:
            result = database.execute("SELECT place, serial, attempt FROM cursors WHERE stream = ?", (stream,))
            stored_cursors = {label: Cursor(serial, unpack_state(attempt)) for label, serial, attempt in result}
            initial_cursor = Cursor(
                min((cursor.serial for cursor in stored_cursors.values()), default=self.last_serials[stream])
            )
            cursors = {label: stored_cursors.get(label, initial_cursor) for label in labels}
            database.execute("DELETE FROM cursors WHERE stream = ?", (stream,))
            for label, cursor in cursors.items():
                self._write_cursor(stream, label, cursor)
        return cursors

    def save_cursor(self, stream: str, label: str, cursor: Cursor) -> None:
        with self._open_transaction():
            self._write_cursor(stream, label, cursor)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _write_cursor(self, stream: str, label: str, cursor: Cursor) -> None:
        values = (stream, label, cursor.serial, pack_state(cursor.attempt))
        self._database.execute("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?, ?)", values)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._translate_errors(), self._lock, self._database:
            yield self._database

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert SQLite errors to RunError, or to InputError if the file is corrupt."""
        try:
            yield
        except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:
            raise RunError(
                f"{self._path or 'the temporary directory'}: can't store the outputs: {error}; "
                "check that its disk has free space and is writable"
            ) from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self._path}: the file is damaged ({error}); move it away, which discards the alarms' history "
                "and the undelivered records, but no readings"
            ) from None
