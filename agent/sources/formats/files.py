"""Opening of a file as a table, with the format and compression detected from its first bytes."""

import io
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from cofit.agent.sources.formats.cells import Table
from cofit.agent.sources.formats.csv_parser import CsvTable
from cofit.agent.sources.formats.encoding import detect_file_encoding, format_decoding_error
from cofit.agent.sources.formats.frames import ParquetTable
from cofit.agent.sources.formats.json_records import JsonTable
from cofit.agent.sources.formats.layout import MAX_SAMPLE_LINES, detect_layout
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError, format_suggestion

MAX_LINE_LENGTH = 1 << 20
_OPENERS_BY_MAGIC: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_table(config: SourceConfig, path: Path, label: str) -> Table:
    """Return the Parquet, JSON or CSV table at `path`. Errors are raised as InputError, prefixed with `label`."""
    with translate_io_errors(path, label):
        if path.is_fifo():
            path = _copy_pipe(path).path
        with open_bytes(path) as file:
            magic = file.read(4)
        if magic.startswith(b"PAR1"):
            return ParquetTable(label, path)
        if magic.startswith(_WORKBOOK_MAGICS):
            raise InputError(f"{label}: this is a workbook or an archive; save its table as CSV, or unpack it")
        with open_bytes(path) as file:
            encoding = config.encoding or detect_file_encoding(file)

    @contextmanager
    def open_text() -> Iterator[IO[str]]:
        codec = "utf-8-sig" if encoding == "utf-8" else encoding
        with translate_io_errors(path, label), io.TextIOWrapper(open_bytes(path), codec) as text:
            yield text

    with open_text() as text:
        sample = text.read(MAX_LINE_LENGTH)
    if not sample.strip():
        raise InputError(f"{label}: the file is empty; export it again")
    if start := re.match(r"\s*(?:(?:```|#|//).*\n\s*)*(\[\s*)?\{\s*[\"}]", sample):
        return JsonTable(label, open_text, is_list=bool(start[1]))
    lines = sample.split("\n", MAX_SAMPLE_LINES)
    if len(lines) > MAX_SAMPLE_LINES or len(sample) == MAX_LINE_LENGTH:
        lines.pop()
    if not lines or len(re.findall(r"[\1-\x08\x0e-\x19]|[^\0]\0", sample[:1000])) > 20:
        raise InputError(f"{label}: this is not a text table; give CSV, JSON Lines or Parquet, or set `encoding`")
    return CsvTable(label, open_text, detect_layout(lines, config.missing))


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, decompressing it if it starts with a known magic number."""
    with path.open("rb") as file:
        magic = file.read(8)
    opener = next((opener for prefix, opener in _OPENERS_BY_MAGIC.items() if magic.startswith(prefix)), open)
    return opener(path, "rb")


@contextmanager
def translate_io_errors(path: Path, label: str) -> Iterator[None]:
    """Convert I/O, decompression and decoding errors for `path` to InputError, prefixed with `label`."""
    try:
        yield
    except FileNotFoundError:
        sibling_names = sorted(other.name for other in path.parent.glob("*") if other.is_file())
        hint = format_suggestion(path.name, sibling_names) if sibling_names else "check the path"
        raise InputError(f"{label}: no such file; {hint}") from None
    except IsADirectoryError:
        raise InputError(f"{label}: this is a directory; name the files in it, as in {path / '*.csv'}") from None
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, gzip.BadGzipFile) as error:
        raise InputError(f"{label}: the file is damaged ({error}); copy it again") from None
    except UnicodeError as error:
        raise InputError(f"{label}: {format_decoding_error(error)}") from None
    except OSError as error:
        raise InputError(f"{label}: can't read it: {error.strerror or error}") from None


class TemporaryCopy:
    """A temporary file with the remaining content of `stream`. It is deleted when this object is finalized."""

    def __init__(self, stream: IO[bytes]) -> None:
        with tempfile.NamedTemporaryFile(prefix="cofit-", delete=False) as file:
            self.path = Path(file.name)
            weakref.finalize(self, self.path.unlink, missing_ok=True)
            shutil.copyfileobj(stream, file)


@lru_cache(None)
def _copy_pipe(path: Path) -> TemporaryCopy:
    """Return a cached copy of the pipe at `path`, because a pipe can be read only once and a table repeatedly."""
    with path.open("rb") as pipe:
        return TemporaryCopy(pipe)
