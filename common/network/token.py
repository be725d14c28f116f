"""The bearer token of a broker's HTTP interface. The broker stores it in a private file for local commands."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cofit.common.errors import RunError

TOKEN_VARIABLE = "COFIT_TOKEN"


def choose_token() -> str:
    """Return COFIT_TOKEN if it is set, or else a random token."""
    return os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(24)


def get_token_path(port: int) -> Path:
    return Path(tempfile.gettempdir(), f"cofit-{os.getuid()}", f"token-{port}")


def find_token(port: int) -> str | None:
    """Return COFIT_TOKEN, or the stored token of the local broker on `port`, or None."""
    path = get_token_path(port)
    return os.environ.get(TOKEN_VARIABLE) or (path.read_text() if _is_private(path.parent) and path.exists() else None)


@contextmanager
def publish_token(token: str, port: int) -> Iterator[None]:
    """Store `token` for the broker on `port` in a file that only this user can read, and delete it on exit."""
    path = get_token_path(port)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(path.parent):
        raise RunError(f"{path.parent}: other users can access this directory; remove it, or set TMPDIR")
    path.touch(mode=0o600)
    path.write_text(token)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _is_private(directory: Path) -> bool:
    return directory.exists() and directory.lstat().st_uid == os.getuid() and not directory.lstat().st_mode & 0o077
