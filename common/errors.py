"""Expected errors, which are reported without a traceback. Any other exception is a bug."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid user input. The message names the file, line and column, and the fix. Exit status 2."""


class RunError(RuntimeError):
    """A runtime failure with valid input, such as a full disk. Exit status 1."""


class PeerError(Exception):
    """An invalid message, which is dropped and counted under the label `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `choices`, or else a list of them."""
    options = list(choices)
    matches = get_close_matches(name, options, n=1)
    if matches:
        return f"did you mean {matches[0]!r}?"
    return f"choose from {', '.join(map(repr, options[:20]))}{', ...' if len(options) > 20 else ''}"
