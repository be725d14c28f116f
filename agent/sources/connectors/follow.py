"""Feeds for standard input and for a growing file, which is followed across rotation."""

import logging
import os
import re
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from cofit.agent.sources.connectors.feed import Delivery, Feed, Inbox
from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.formats.files import MAX_LINE_LENGTH, open_bytes, translate_io_errors
from cofit.agent.sources.formats.lines import LineReader
from cofit.common.errors import InputError
from cofit.common.storage.checkpoint import Checkpointable

_CHUNK_BYTES = 1 << 16
_POLL_INTERVAL = 0.05  # seconds
_TAIL_BYTES = 512

log = logging.getLogger(__name__)


def trim_partial_line(content: bytes, label: str) -> bytes:
    """Return `content` up to its last line break. Raise InputError if the remainder exceeds the line limit."""
    end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    if len(content) - end >= MAX_LINE_LENGTH:
        raise InputError(f"{label}: a line is longer than {MAX_LINE_LENGTH} bytes; end each row with a line break")
    return content[:end]


class StdinFeed(Feed):
    """Reads lines from the file `descriptor` until end of file. It has no position."""

    label = "standard input"

    def __init__(self, spec: SourceSpec, descriptor: int = 0) -> None:
        self._line_reader = LineReader(spec.config, spec.columns, self.label)
        self._descriptor = descriptor

    def run(self, inbox: Inbox) -> None:
        partial_line, is_eof = b"", False
        while not is_eof and not inbox.closed.is_set():
            # A blocked read of sys.stdin would hold its lock and block interpreter shutdown.
            content = os.read(self._descriptor, _CHUNK_BYTES)
            is_eof, content = not content, partial_line + content
            complete_lines = content if is_eof else trim_partial_line(content, self.label)
            partial_line, dropped = content[len(complete_lines) :], Counter[str]()
            if (records := self._line_reader.read(complete_lines, dropped, is_final=is_eof)) or dropped:
                inbox.put(Delivery(records, dropped=dropped))


class FollowFeed(Feed, Checkpointable):
    """Reads the lines appended to a file.

    Its position is an offset and the bytes before it (the tail), which stay valid if the file is renamed or copied.
    """

    checkpoint_layout = {"offset": "_offset", "tail": "_tail", "inode": "_inode", "layout": "_reader_state"}

    def __init__(self, spec: SourceSpec) -> None:
        config, columns = spec.config, spec.columns
        self._spec = spec
        self.label = config.url
        self._path = Path(config.url)
        self._offset, self._tail = 0, b""
        self._inode: int | None = None
        self._line_reader = LineReader(config, columns, self.label)
        if spec.position:
            self.set_state(spec.position)
        with translate_io_errors(self._path, self.label):
            if spec.position is None and (self._path.exists() or not self._path.parent.is_dir()):
                with self._path.open("rb") as file:
                    head = trim_partial_line(file.read(_CHUNK_BYTES), self.label)
                if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b", b"PAR1")):
                    raise InputError(f"{self.label}: only plain 8-bit text can be followed; read it without `follow`")
                first_record = LineReader(config, columns, self.label).read(head, Counter())[:1]
                self.identity = f"{zlib.crc32(repr(first_record).encode()):08x}" if first_record else None

    def run(self, inbox: Inbox) -> None:
        if not self._path.exists():
            log.warning("%s: waiting for the file to appear", self.label)
        with translate_io_errors(self._path, self.label):
            while not inbox.closed.is_set():
                try:
                    with self._path.open("rb") as file:
                        if self._seek_position(file):
                            self._follow_file(file, inbox)
                        else:
                            self._read_rotated_files(inbox)
                except FileNotFoundError:
                    inbox.closed.wait(_POLL_INTERVAL)

    @property
    def _reader_state(self) -> Any:
        return self._line_reader.get_state()

    @_reader_state.setter
    def _reader_state(self, state: Any) -> None:
        self._line_reader = LineReader(self._spec.config, self._spec.columns, self.label, state)

    def _follow_file(self, file: IO[bytes], inbox: Inbox) -> None:
        """Deliver lines from `file` until it is truncated, or another file replaces it at the path."""
        self._inode = os.fstat(file.fileno()).st_ino
        while not inbox.closed.is_set():
            # The writer may append to the old file until the new one has content.
            is_replaced = False
            with suppress(FileNotFoundError):
                status = self._path.stat()
                is_replaced = status.st_ino != self._inode and status.st_size > 0
            with open(file.fileno(), "rb", closefd=False) as reopened_file:
                if not self._deliver_lines(reopened_file, inbox, is_final=False):
                    return
            if is_replaced:
                # rsync and editors replace the file with a longer copy, in which the position is still valid.
                with self._path.open("rb") as successor, open(file.fileno(), "rb", closefd=False) as reopened_file:
                    if not self._seek_position(successor):
                        self._deliver_lines(reopened_file, inbox, is_final=True)
                        self._reset_position()
                return
            inbox.closed.wait(_POLL_INTERVAL)

    def _read_rotated_files(self, inbox: Inbox) -> None:
        """Deliver the rest of the rotated file that contains the position, then all newer rotated files."""
        pattern = re.compile(re.escape(self._path.name) + r"[.\-_]\d.*|.*\.(old|bak)")
        sibling_paths = [path for path in self._path.parent.iterdir() if path != self._path and path.is_file()]
        rotated_paths = [
            path for path in sibling_paths if path.name.startswith(self._path.name) and pattern.fullmatch(path.name)
        ]
        renamed_paths = [path for path in sibling_paths if path.stat().st_ino == self._inode]
        newest_first = sorted({*rotated_paths, *renamed_paths}, key=lambda path: -path.stat().st_mtime_ns)
        for path in [*renamed_paths, *newest_first]:
            with suppress(EOFError), open_bytes(path) as file:
                if self._deliver_lines(file, inbox, is_final=True):
                    break
        else:
            log.warning("%s: the file was replaced, and any unread rows of the old one are lost", self.label)
            newest_first = []
        for newer_path in reversed(newest_first[: newest_first.index(path)] if newest_first else []):
            self._reset_position()
            with open_bytes(newer_path) as file:
                self._deliver_lines(file, inbox, is_final=True)
        self._reset_position()

    def _seek_position(self, file: IO[bytes]) -> bool:
        """Seek `file` to the offset, and return whether the bytes before it match the tail."""
        file.seek(self._offset - len(self._tail))
        return file.read(len(self._tail)) == self._tail

    def _reset_position(self) -> None:
        self._offset, self._tail, self._inode = 0, b"", None
        self._line_reader.reset()

    def _deliver_lines(self, file: IO[bytes], inbox: Inbox, is_final: bool) -> bool:
        """Deliver the complete lines after the position. Return False if `file` does not contain the position.

        With `is_final`, the file will not grow, so a trailing partial line is counted as dropped.
        """
        while not inbox.closed.is_set():
            if not self._seek_position(file):
                return False
            content = file.read(_CHUNK_BYTES) + file.readline(MAX_LINE_LENGTH)
            complete_lines, dropped = trim_partial_line(content, self.label), Counter[str]()
            if not complete_lines:
                if is_final and content.strip():
                    inbox.put(Delivery([], dropped={"half-written line": 1}))
                break
            records = self._line_reader.read(complete_lines, dropped)
            self._offset, self._tail = self._offset + len(complete_lines), (self._tail + complete_lines)[-_TAIL_BYTES:]
            if (position := self.get_state())["layout"] is not None:
                inbox.put(Delivery(records, position, dropped=dropped))
        return True
