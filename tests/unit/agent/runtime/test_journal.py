"""The journal returns what was written, or raises an error that names the cause."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest

from cofit.agent.core.effects import WriteJournal
from cofit.agent.runtime.journal import DiskJournal, MemoryJournal
from cofit.broker.runtime.state_file import StateFile
from cofit.common.errors import InputError, RunError
from cofit.common.protocol.wire import encode
from cofit.common.readings import Readings
from cofit.common.storage.packing import pack_state

from support.environment import ROOT
from support.journal_writes import MODEL, generate_writes


def serialize_readings(blocks):
    return b"".join(np.column_stack([block.steps, block.values]).tobytes() for block in blocks)


def read_content(journal, include_history=True):
    stored = journal.load()
    records = {key: pack_state(value) for key, value in stored.records.items() if key not in ("owner", "head")}
    return (
        records,
        sorted(map(encode, stored.snapshots)),
        serialize_readings(stored.backlog),
        include_history and serialize_readings(journal.iterate_readings()),
    )


def open_journal(directory, name="a", model=MODEL):
    return closing(DiskJournal(directory, name, model))


def load_content(directory):
    with open_journal(directory) as journal:
        return read_content(journal)


@pytest.fixture
def closed_journal(tmp_path):
    """The directory of a cleanly closed journal, and its expected read_content."""
    return populate_journal(tmp_path, tmp_path / "closed_journal")


@pytest.fixture
def killed_journal(tmp_path):
    """The directory after SIGKILL, with the commits still in the WAL, and its expected read_content."""
    return populate_journal(tmp_path, tmp_path / "killed_journal")


def populate_journal(tmp_path, directory):
    memory_journal = MemoryJournal("")
    with open_journal(tmp_path / "closed_journal") as journal:
        for write in generate_writes(12):
            journal.write(write)
            memory_journal.write(write)
        shutil.copytree(tmp_path / "closed_journal", tmp_path / "killed_journal")
    return directory, read_content(memory_journal)


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory / "journal.sqlite", isolation_level=None)) as database:
        database.execute(statement)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("seed", range(4))
def test_disk_journal_matches_memory_journal_across_restarts(tmp_path, seed):
    memory_journal, pending, rng, prune = (
        MemoryJournal(""),
        list(generate_writes(40, seed, prune=seed % 2)),
        random.Random(seed),
        seed % 2,
    )
    journal_ids = set()
    while pending:
        with open_journal(tmp_path) as journal:
            assert read_content(journal, not prune) == read_content(memory_journal, not prune)
            journal_ids.add(journal.load().journal_id)
            for _ in range(min(len(pending), rng.randint(1, 9))):
                journal.write(pending[0])
                memory_journal.write(pending.pop(0))
            start = (
                0
                if not prune
                else memory_journal.load().records.get("checkpoint", {"site": {"resume": 0}})["site"]["resume"]
            )
            start, stop = sorted(start + rng.randrange(300) for _ in range(2))
            assert serialize_readings(journal.iterate_readings(start, stop)) == serialize_readings(
                memory_journal.iterate_readings(start, stop)
            )
    assert len(journal_ids) == 1


def test_commits_survive_sigkill(killed_journal):
    directory, expected = killed_journal
    assert (directory / "journal.sqlite-wal").stat().st_size
    assert load_content(directory) == expected


@pytest.mark.parametrize("retained_fraction", [0, 0.3, 0.9, 0.999])
def test_truncated_wal_is_reported_on_every_open(killed_journal, retained_fraction):
    directory, _ = killed_journal
    wal_path = directory / "journal.sqlite-wal"
    os.truncate(wal_path, int(retained_fraction * wal_path.stat().st_size))
    for _ in range(2):
        with pytest.raises(InputError, match=r"journal\.sqlite: the journal is damaged: it is (torn|empty)"):
            load_content(directory)


def test_partial_commit_is_rolled_back(killed_journal):
    directory, expected = killed_journal
    wal_path = directory / "journal.sqlite-wal"
    wal_path.write_bytes(wal_path.read_bytes() + wal_path.read_bytes()[32:3000])
    assert load_content(directory) == expected


@pytest.mark.parametrize("retained_fraction", [0, 0.001, 0.5, 0.9])
def test_truncated_database_is_reported(closed_journal, retained_fraction):
    directory, _ = closed_journal
    os.truncate(directory / "journal.sqlite", int(retained_fraction * (directory / "journal.sqlite").stat().st_size))
    with pytest.raises(InputError, match="damaged"):
        load_content(directory)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM records WHERE key = 'intake'",
        "DELETE FROM records WHERE key = 'head'",
        "UPDATE records SET key = 'intakf' WHERE key = 'intake'",
        "DELETE FROM ledger WHERE rowid = (SELECT min(rowid) FROM ledger)",
        "DELETE FROM readings WHERE last = (SELECT min(last) FROM readings)",
        "DELETE FROM readings WHERE last = (SELECT max(last) FROM readings)",
        "DELETE FROM readings WHERE last = (SELECT last FROM readings LIMIT 1 OFFSET 4)",
        "UPDATE readings SET data = 7",
        "UPDATE readings SET previous = 'seven'",
        "DROP TABLE ledger",
        "PRAGMA user_version = 0",
    ],
)
def test_deleted_or_modified_entry_is_reported(closed_journal, statement):
    directory, _ = closed_journal
    execute_sql(directory, statement)
    with pytest.raises(InputError, match="damaged"):
        load_content(directory)


@pytest.mark.parametrize("state", ["closed_journal", "killed_journal"])
def test_bit_flip_is_detected_or_leaves_content_unchanged(request, tmp_path, state):
    directory, expected = request.getfixturevalue(state)
    original, rng, detected_count = read_files(directory), random.Random(1), 0
    name = "journal.sqlite" if state == "closed_journal" else "journal.sqlite-wal"
    nonzero_offsets = np.flatnonzero(np.frombuffer(original[name], np.uint8)).tolist()
    # A bit flip in a page header or a cell pointer can hide an entire entry.
    header_offsets = [page + offset for page in range(0, len(original[name]), 4096) for offset in range(14)]
    trial_count = 150
    for byte_offset in rng.choices(nonzero_offsets, k=trial_count) + rng.choices(header_offsets, k=trial_count):
        damaged = bytearray(original[name])
        damaged[byte_offset] ^= 1 << rng.randrange(8)
        for file, data in (original | {name: damaged}).items():
            (directory / file).write_bytes(data)
        try:
            assert load_content(directory) == expected, byte_offset
        except (InputError, RunError) as error:
            assert str(directory) in str(error)
            detected_count += 1
    assert detected_count > trial_count / 2


def test_corrupt_head_file_can_be_removed_without_data_loss(closed_journal):
    directory, expected = closed_journal
    (directory / "journal.head").write_bytes(b"\x01" * 12)
    with pytest.raises(InputError, match=r"journal\.head: .* remove it"):
        load_content(directory)
    (directory / "journal.head").unlink()
    assert load_content(directory) == expected


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("b", MODEL, "the state of agent 'a'"),
        ("a", MODEL.model_copy(update={"order": 3}), "another model, with order = 2 and not 3"),
        ("a", MODEL.model_copy(update={"inputs": ["v"]}), "another model, with inputs"),
        ("a", MODEL.model_copy(update={"forgetting": 0.99}), "another model, with forgetting"),
    ],
)
def test_journal_of_different_agent_or_model_is_rejected_unmodified(closed_journal, name, model, message):
    directory, _ = closed_journal
    before = read_files(directory)
    with pytest.raises(InputError, match=message):
        DiskJournal(directory, name, model)
    assert read_files(directory) == before


def test_guard_setting_can_change_between_runs(closed_journal):
    directory, expected = closed_journal
    with open_journal(directory, model=MODEL.model_copy(update={"guard": False})) as journal:
        assert read_content(journal) == expected


def test_newer_format_is_rejected_unmodified(closed_journal):
    directory, _ = closed_journal
    execute_sql(directory, "PRAGMA journal_mode = DELETE")
    execute_sql(directory, "PRAGMA user_version = 2")
    before = read_files(directory)
    with pytest.raises(InputError, match="format 2 by a later cofit; upgrade"):
        load_content(directory)
    assert read_files(directory) == before


def test_unrelated_database_is_rejected_unmodified(tmp_path):
    execute_sql(tmp_path, "CREATE TABLE accounts (name)")
    before = (tmp_path / "journal.sqlite").read_bytes()
    with pytest.raises(InputError, match="no format version"):
        load_content(tmp_path)
    assert (tmp_path / "journal.sqlite").read_bytes() == before


def test_open_journal_is_locked_exclusively(closed_journal):
    directory, expected = closed_journal
    with open_journal(directory) as first:
        with pytest.raises(InputError, match="another agent is using it"):
            load_content(directory)
        assert read_content(first) == expected


def test_state_directory_that_is_a_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--state"):
        load_content(tmp_path / "file" / "a")
    with pytest.raises(InputError, match="--state"):
        StateFile(tmp_path / "file", MODEL).load()


def test_full_disk_raises_run_error_and_preserves_commits(tmp_path):
    run = subprocess.run(
        [sys.executable, "-m", "support.journal_writes", tmp_path],
        cwd=ROOT / "tests",
        capture_output=True,
        text=True,
        check=True,
    )
    commit_count, message = run.stdout.split(" ", 1)
    assert "journal.sqlite" in message and "free space" in message
    memory_journal = MemoryJournal("")
    for write in list(generate_writes(100))[: int(commit_count)]:
        memory_journal.write(write)
    assert int(commit_count) > 3
    assert load_content(tmp_path) == read_content(memory_journal)


def test_space_of_pruned_readings_is_reused(tmp_path):
    sizes = []
    pending = list(generate_writes(600, prune=True))
    for transactions in (pending[:200], pending[200:]):
        with open_journal(tmp_path) as journal:
            for write in transactions:
                journal.write(write)
        sizes.append((tmp_path / "journal.sqlite").stat().st_size)
    assert sizes[1] <= sizes[0] + 8192


def test_restart_io_is_independent_of_journal_length(tmp_path):
    def measure_restart_bytes(block_count):
        with open_journal(directory := tmp_path / str(block_count)) as journal:
            for steps in np.arange(4096 * block_count).reshape(block_count, -1):
                checkpoint = {"site": {"resume": int(steps[0])}}
                journal.write(WriteJournal(Readings(steps, np.ones((4096, 2))), {"checkpoint": checkpoint}))
        before = psutil.Process().io_counters().read_chars
        with open_journal(directory) as journal:
            assert sum(map(len, journal.load().backlog)) == 4096
        return psutil.Process().io_counters().read_chars - before

    assert measure_restart_bytes(100) < 1.2 * measure_restart_bytes(2)


def test_directory_is_accessible_to_owner_only(tmp_path):
    directory = tmp_path / "agents" / "hall"
    DiskJournal(directory, "hall", MODEL).close()
    assert directory.stat().st_mode & 0o077 == 0
