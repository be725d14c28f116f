"""Paths inside a --state directory."""

from hashlib import blake2b
from pathlib import Path
from urllib.parse import quote

_MAX_ENCODED_LENGTH = 120


def encode_file_name(name: str) -> str:
    """Return `name` percent-encoded as one path component. A long name is truncated and gets a hash suffix."""
    quoted = quote(name, safe="")
    if quoted.startswith("."):
        quoted = "%2E" + quoted[1:]
    return (
        quoted
        if len(quoted) <= _MAX_ENCODED_LENGTH
        else f"{quoted[:_MAX_ENCODED_LENGTH]}-{blake2b(name.encode(), digest_size=8).hexdigest()}"
    )


def get_agent_directory(state_directory: Path, name: str) -> Path:
    return state_directory / "agents" / encode_file_name(name)
