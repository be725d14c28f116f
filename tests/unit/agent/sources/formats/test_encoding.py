"""Strict decoding of files, streams and payloads."""

import gzip
import tracemalloc
from collections import Counter

import pytest

from cofit.agent.sources import list_distinct_values
from cofit.agent.sources.formats.encoding import decode_text, detect_file_encoding
from cofit.agent.sources.formats.lines import LineReader, parse_payload
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError

from support.source_harness import read_source

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
WINDOWS_CHARACTERS = bytes(range(128, 256)).decode("cp1252", "ignore")
ASCII_LINES = "site,y\n" + "hall,1\n" * 200_000


def list_sites(path, **settings):
    return list_distinct_values(SourceConfig(url=str(path), **settings), "site")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("template", ["{}", "{0}{0}", "y ({}C),u\n1,2\n", "1,K{}che\n"])
def test_every_windows_1252_character_is_decoded(encoding, template):
    for character in WINDOWS_CHARACTERS:
        text = template.format(character)
        assert decode_text(text.encode(encoding), None) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_unicode_text_is_never_decoded_as_windows_1252(encoding):
    for code_point in (*range(0x80, 0x800), *range(0x800, 0xD800, 37), *range(0x1F300, 0x1F700, 7)):
        text = chr(code_point) * 2 + ",1"
        assert decode_text(text.encode(encoding), None) == text


def test_big_endian_utf_16_is_detected():
    assert decode_text("\ufeffÜbung,温度\n".encode("utf-16-be"), None) == "Übung,温度\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_first_non_ascii_character_may_be_far_into_file(write_file, encoding):
    content = (ASCII_LINES + "Küche,2\n").encode(encoding)
    assert list_sites(write_file(content)) == ["hall", "Küche"]
    assert list_sites(write_file(gzip.compress(content))) == ["hall", "Küche"]


def test_character_may_span_detection_blocks(write_file):
    preamble = "site,y\n" + "hall,1\n" * 9361
    assert len(preamble + "K") == (1 << 16) - 1
    assert list_sites(write_file(preamble + "Küche,2\n")) == ["hall", "Küche"]


def test_detection_memory_is_independent_of_file_size(write_file):
    with write_file(ASCII_LINES * 10).open("rb") as file:
        tracemalloc.start()
        try:
            assert detect_file_encoding(file) == "utf-8"
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (b"site,y\nK\xfcche,2\n", "utf-8"),
        (b"site,y\nK\xc3\xbcche,2\n", "ascii"),
        (b"site,y\nK\xc3\xbcche,2\nS\xfcd,3\n", None),
        (b"\xef\xbb\xbfsite,y\nS\xfcd,3\n", None),
        (b"site,y\nK\x81che,2\n", None),
        (b"site,y\nS\xfcd,3\nK\x81che,2\n", None),
        (b"site,y\nhall,2\n", "utf-16"),
        (ASCII_LINES.encode() + b"K\xfcche,2\n", "utf-8"),
        (b'{"y": 1}\n' * 200_000 + b'{"y": 2, "site": "K\xfcche"}\n', "utf-8"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_undecodable_file_error_names_file_and_setting(write_file, content, encoding):
    with pytest.raises(InputError, match=r"log\.csv: .*set `encoding`"):
        read_source(write_file(content), ["y"], encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_stream_is_decoded_for_any_batching(encoding, is_batched):
    reader, dropped = LineReader(SourceConfig(where={"site": "Küche"}), ["y"], "log"), Counter()
    content = "site,y\nhall,1\nKüche,2\n".encode(encoding)
    batches = [content] if is_batched else content.splitlines(keepends=True)
    records = [record for batch in batches for record in reader.read(batch, dropped)]
    assert (records, dropped) == ([{"y": "1", "site": "hall"}, {"y": "2", "site": "Küche"}], {})


@pytest.mark.parametrize(("line", "encoding"), [(b"K\xfcche,2\n", "utf-8"), (b"K\x81che,2\n", None)])
def test_stream_drops_only_undecodable_line(caplog, line, encoding):
    reader, dropped = LineReader(SourceConfig(where={"site": "Süd"}, encoding=encoding), ["y"], "log.csv"), Counter()
    records = reader.read(b"site,y\nhall,1\n" + line + "Süd,3\n".encode(), dropped)
    assert [record["site"] for record in records] == ["hall", "Süd"]
    assert dropped == {"unreadable line": 1}
    assert "log.csv" in caplog.text and "`encoding`" in caplog.text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_payload_is_decoded(encoding):
    assert parse_payload("Küche,u\n1,2\n".encode(encoding), SourceConfig(), ["Küche"]) == [{"Küche": "1"}]


def test_undecodable_payload_is_rejected():
    with pytest.raises(ValueError, match=r"0xfc .* is not valid utf-8; set `encoding`"):
        parse_payload(b"site,y\nK\xfcche,2\n", SourceConfig(encoding="utf-8"), ["y"])
