"""One agent's or broker's CURVE keys, stored as Z85 text in a key directory.

`secret.key` is the owner's secret key. An agent's directory also has `broker.pub`. The broker's has the allow-list
`enrolled/`, with one file per agent that contains its public key, a space, and its name.
"""

import logging
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import zmq
from zmq.utils import z85

from cofit.common.errors import InputError
from cofit.common.limits import MAX_AGENTS

SECRET_KEY_FILE, PUBLIC_KEY_FILE, BROKER_KEY_FILE, ENROLLED_DIRECTORY = (
    "secret.key",
    "public.key",
    "broker.pub",
    "enrolled",
)
_MAX_KEY_FILE_BYTES = 1024

log = logging.getLogger(__name__)


@lru_cache(2 * MAX_AGENTS)
def is_key(text: str) -> bool:
    """Return whether `text` is a valid Z85 encoding of a 32-byte key."""
    return (
        len(text) == 40
        and text.isascii()
        and not text.encode().translate(None, z85.Z85CHARS)
        and _has_valid_groups(text)
    )


def _has_valid_groups(text: str) -> bool:
    """Return whether each group of five Z85 digits in `text` is below 2**32; five digits can encode more."""
    digits = [z85.Z85MAP[character] for character in text.encode()]
    return all(
        sum(digit * 85 ** (4 - digit_index) for digit_index, digit in enumerate(digits[start : start + 5])) < 1 << 32
        for start in range(0, 40, 5)
    )


def read_key(path: Path) -> str:
    """Return the Z85 key in the file at `path`, or raise InputError."""
    try:
        text = _read_key_file(path).strip()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {_format_key_error_hint(path, error)}") from None
    if not is_key(text):
        raise InputError(f"{path}: this is not a key; make one with `cofit keys make`")
    return text


def _format_key_error_hint(path: Path, error: OSError) -> str:
    if isinstance(error, PermissionError):
        return "make the directory readable by the user that runs cofit"
    if (path.parent / "broker" / SECRET_KEY_FILE).exists():
        return f"name one key directory: {path.parent / 'broker'}, or one in {path.parent / 'agents'}"
    if path.name == BROKER_KEY_FILE and (path.parent / ENROLLED_DIRECTORY).exists():
        return "this is the broker's directory, and an agent needs its own"
    return "name a directory that `cofit keys make` wrote"


def _read_key_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return file.read(_MAX_KEY_FILE_BYTES).decode("utf-8-sig", "replace")


@dataclass(frozen=True)
class Keys:
    """An agent's or broker's key pair, and the `directory` that it was loaded from."""

    directory: Path
    secret: str
    public: str

    def __repr__(self) -> str:
        return f"Keys({self.directory})"

    @classmethod
    def load(cls, directory: Path) -> Self:
        secret = read_key(directory / SECRET_KEY_FILE)
        return cls(directory, secret, zmq.curve_public(secret.encode()).decode())

    def read_broker_key(self) -> str:
        return read_key(self.directory / BROKER_KEY_FILE)

    def read_enrolled_keys(self) -> dict[str, str]:
        """Read the current allow-list, and return the agent name for each public key."""
        return dict(list_key_files(self.directory / ENROLLED_DIRECTORY).values())


def list_key_files(directory: Path) -> dict[Path, tuple[str, str]]:
    """Return (key, name) for each .pub file in `directory`.

    The name defaults to the file's stem. Unreadable and invalid files are logged and skipped.
    """
    entries = {}
    try:
        paths = [path for path in directory.iterdir() if path.name.endswith(".pub")]
    except OSError as error:
        _warn_once(f"{directory}: {error.strerror}, so no agent can join; give --keys the broker's directory")
        return {}
    for path in paths:
        try:
            key, _, name = _read_key_file(path).strip("\r\n").partition(" ")
        except FileNotFoundError:
            continue  # revoked since the directory was listed
        except OSError as error:
            _warn_once(f"{path}: {error.strerror}, so the file is ignored")
            continue
        if is_key(key):
            entries[path] = key, name or unquote(path.stem)
        else:
            _warn_once(f"{path}: this is not a key, so the file is ignored; enrol the agent again")
    return entries


@lru_cache(MAX_AGENTS)
def _warn_once(text: str) -> None:
    log.warning("%s", text)
