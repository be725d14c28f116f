"""Matching of configured column names against the names in a source."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from cofit.common.errors import InputError, format_suggestion


def clean_column_name(text: object) -> str:
    """Return `text` in NFC form, without surrounding whitespace, NUL characters or byte order marks."""
    return unicodedata.normalize("NFC", str(text)).strip().strip("\0\ufeff")


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, without spaces, underscores or a leading `#`.

    The JSON paths `$.a[0]` and `a.0` give the same result.
    """
    path = re.sub(
        r"\[(\d+)\]", r".\1", unicodedata.normalize("NFKC", clean_column_name(name)).removeprefix("$").removeprefix(".")
    )
    return re.sub(r"^[#.](?=.)|[\s_]+", "", path).casefold()


def strip_unit(name: str) -> str:
    """Return `name` without its unit: `Temp` for `Temp, °F` or `Temp (°C)`."""
    return re.split(r"\s*(?:[,(\[]| / )", name, maxsplit=1)[0] or name


def generate_column_names(column_count: int) -> list[str]:
    """Return the default names for `column_count` columns without a header."""
    return [f"column{number}" for number in range(1, column_count + 1)]


def find_column(requested: str, headers: Sequence[Sequence[str]], label: str) -> int:
    """Return the index of the column `requested`, trying exact matches first.

    `headers` is the row of names followed by any other rows above the data. Raises InputError, prefixed with `label`,
    if no column or several match.
    """
    matchers: list[Callable[[str], bool]] = [
        lambda name: name == requested,
        lambda name: clean_column_name(name).lstrip("#") == clean_column_name(requested),
        lambda name: normalize_column_name(name) == key,
        lambda name: normalize_column_name(strip_unit(name)) == key,
    ]
    key, names = normalize_column_name(requested), headers[0]
    for header in headers:
        for matcher in matchers:
            matches = [index for index, name in enumerate(header[: len(names)]) if name and matcher(name)]
            if len(matches) == 1:
                return matches[0]
            if matches and header is names:
                choices = " or ".join(f"column{index + 1} ({names[index]!r})" for index in matches[:5])
                raise InputError(
                    f"{label}: {requested!r} could be {choices}; use the whole name, or column{matches[0] + 1}"
                )
    if (number := re.fullmatch(r"(?:column)?(\d{1,6})", key)) and 1 <= int(number[1]) <= len(names):
        return int(number[1]) - 1
    if list(names) == generate_column_names(len(names)):
        raise InputError(
            f"{label}: no column {requested!r}, as there is no header; the columns are column1 to column{len(names)}"
        )
    raise InputError(f"{label}: no column {requested!r}; {format_suggestion(requested, filter(None, names))}")
