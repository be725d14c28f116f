"""The broker's state file returns what was saved, or raises an error that names the cause."""

import json

import pytest

from cofit.broker.runtime.state_file import StateFile
from cofit.common.errors import InputError

from support.journal_writes import MODEL

BROKER_STATE = {"origin": 1356998400.5, "evictions": {"serial": 3, "names": ["Köln", "b"]}}


def test_state_round_trips(tmp_path):
    file = StateFile(tmp_path / "new", MODEL)
    assert file.load() == {}
    file.save(BROKER_STATE)
    assert file.load() == BROKER_STATE


def test_truncation_and_bit_flips_are_detected(tmp_path):
    file, path = StateFile(tmp_path, MODEL), tmp_path / "broker.json"
    file.save(BROKER_STATE)
    original = path.read_bytes()
    truncated = [original[:length] for length in range(len(original))]
    flipped = [
        original[:offset] + bytes([original[offset] ^ bit]) + original[offset + 1 :]
        for offset in range(len(original))
        for bit in (1, 128)
    ]
    for damaged in [*truncated, *flipped, b"[]", b"{}"]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"broker\.json: the file is damaged"):
            file.load()


def test_different_model_and_newer_format_are_rejected(tmp_path):
    StateFile(tmp_path, MODEL).save(BROKER_STATE)
    with pytest.raises(InputError, match="another model, with order = 2 and not 3"):
        StateFile(tmp_path, MODEL.model_copy(update={"order": 3})).load()
    (tmp_path / "broker.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format 2 by a later cofit"):
        StateFile(tmp_path, MODEL).load()
