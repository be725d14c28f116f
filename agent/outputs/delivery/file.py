"""Exactly-once delivery to a CSV or JSON Lines file, which agents may share and which may be rotated."""

import fcntl
import json
import logging
import mmap
import os
from collections.abc import Callable
from io import BytesIO, FileIO
from itertools import takewhile
from pathlib import Path
from typing import Any

from cofit.agent.outputs.records.streams import (
    FIELDS,
    RecordValues,
    encode_csv_header,
    encode_csv_lines,
    encode_json_lines,
)
from cofit.common.errors import InputError

_MAX_FIRST_LINE_BYTES = 1 << 22

log = logging.getLogger(__name__)


class RecordFile:
    """The destination that appends the records of `stream` to the file at `path`."""

    max_batch_size = 4096

    def __init__(self, path: Path, stream: str) -> None:
        self.label, self._path, self._stream = str(path), path, stream
        is_csv = path.suffix.lower() == ".csv"
        self._header, self._encode = (
            (encode_csv_header(stream), encode_csv_lines) if is_csv else (b"", encode_json_lines)
        )

    def prepare_file(self, truncate: bool = False) -> None:
        """Create the file, and empty it if `truncate` is set. Raise InputError if it has content of another format."""
        try:
            if self._path.exists() and not self._path.is_file():
                raise InputError(f"{self._path}: this is not a regular file; name a file for the {self._stream}")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._open_locked() as file:
                if not self._has_expected_format(os.pread(file.fileno(), _MAX_FIRST_LINE_BYTES, 0).partition(b"\n")[0]):
                    raise InputError(
                        f"{self._path}: the file holds something other than cofit's {self._stream}; "
                        "name another file, or remove it"
                    )
                if truncate:
                    file.truncate(0)
                if not _get_file_size(file):
                    file.write(self._header)
        except OSError as error:
            raise InputError(f"{self._path}: can't write the {self._stream} there: {error.strerror}") from None

    def send(self, records: list[RecordValues], attempt: Any, save_attempt: Callable[[Any], None]) -> None:
        """Append `records`, skipping the part that an interrupted attempt already wrote.

        `attempt` and the value passed to `save_attempt` are the file offset of the first record.
        """
        data = self._encode(self._stream, records)
        with self._open_locked() as file:
            size = _get_file_size(file)
            existing_data = b"" if attempt is None else os.pread(file.fileno(), len(data), attempt)
            if existing_data and data.startswith(existing_data):
                _append_atomically(file, data[len(existing_data) :])
                return
            if records[0][1] == 1 and attempt is None and size:
                self._warn_earlier_run(file, records[0])
            # Since the interrupted attempt, another agent may have appended, and any writer may have left a partial
            # line.
            written_length = _measure_common_lines(existing_data, data)
            prefix = self._header if not size else b"" if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n"
            if not written_length:
                save_attempt(size + len(prefix))
            _append_atomically(file, prefix + data[written_length:])

    def close(self) -> None:
        """Do nothing: the file is opened for each delivery, so that it can be rotated."""

    def _open_locked(self) -> FileIO:
        file = FileIO(self._path, "a+")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def _has_expected_format(self, first_line: bytes) -> bool:
        if not first_line or self._header:
            return first_line.strip() in (b"", self._header.strip())
        try:
            return tuple(json.loads(first_line)) == FIELDS[self._stream]
        except ValueError, TypeError:
            return False

    def _warn_earlier_run(self, file: FileIO, first_record: RecordValues) -> None:
        """Log a warning if `file` already contains serial 1 of the agent of `first_record`."""
        line = self._encode(self._stream, [first_record])
        line_prefix = line[: line.index(b",1," if self._header else b" 1, ") + 3]
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content[: len(line_prefix)] == line_prefix or content.find(b"\n" + line_prefix) >= 0:
                log.warning(
                    "%s: it holds %s of %s from a run with another --state; adding to them, from serial 1 again",
                    *(self._path, self._stream, first_record[0]),
                )


def _measure_common_lines(first: bytes, second: bytes) -> int:
    """Return the length in bytes of the leading lines that `first` and `second` have in common."""
    pairs = zip(BytesIO(first), BytesIO(second), strict=False)
    return sum(len(line) for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _get_file_size(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def _append_atomically(file: FileIO, data: bytes) -> None:
    """Append and sync `data`. On failure, restore the file's size, so that a full disk leaves no partial line."""
    size = _get_file_size(file)
    try:
        while data:
            data = data[file.write(data) :]
        os.fsync(file.fileno())
    except OSError:
        file.truncate(size)
        raise
