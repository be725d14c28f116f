"""Validates the path of a saved model or report, and writes it atomically without overwriting unrelated files."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from cofit.common.errors import InputError, RunError
from cofit.common.storage.atomic_write import replace_file


class ArtifactKind(NamedTuple):
    """A type of output file, and how to recognise an existing file that is safe to overwrite."""

    key: str
    """The [output] key and command-line flag that give its path."""
    suffixes: tuple[str, ...]
    """Files with these suffixes may be overwritten whatever they contain."""
    signature: bytes
    """Occurs in the first `_HEADER_BYTES` of every file of this kind."""


MODEL = ArtifactKind("save", (), b'"cofit-model"')
REPORT = ArtifactKind("report", (".html", ".htm"), b'<meta name="generator" content="cofit')
_HEADER_BYTES = 4096


def check_target(target: str | os.PathLike[str], kind: ArtifactKind) -> Path:
    """Return `target` with symlinks resolved. Raises InputError if it is unwritable or is a file of another `kind`."""
    path = Path(os.path.realpath(os.path.expanduser(target)))
    hint = f"give --{kind.key} another path"
    if not os.fspath(target) or os.fspath(target) == "-":
        raise InputError(f"--{kind.key} needs the name of a file")
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{target}: this is {'a directory' if path.is_dir() else 'not a regular file'}; {hint}")
        if not path.parent.exists():
            raise InputError(f"{target}: the directory {path.parent} does not exist; create it, or {hint}")
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name).close()
        if path.exists():
            with path.open("r+b") as file:
                header = file.read(_HEADER_BYTES)
            # In `--save north.csv south.csv` the model path was omitted; north.csv must not be overwritten.
            if header and kind.signature not in header and path.suffix.lower() not in kind.suffixes:
                raise InputError(f"{target}: the file exists, and --{kind.key} did not write it; remove it, or {hint}")
    except OSError as error:
        raise InputError(f"{target}: can't write it: {error.strerror}; {hint}") from None
    return path


def write_target(target: str | os.PathLike[str], kind: ArtifactKind, text: str) -> None:
    """Validate `target` and replace it atomically with `text`, preserving its mode. Raises RunError on I/O errors."""
    path = check_target(target, kind)
    try:
        replace_file(path, text, path.stat().st_mode & 0o777 if path.exists() else 0o666)
    except OSError as error:
        raise RunError(f"{target}: can't write it: {error.strerror}; its previous content is unchanged") from None
