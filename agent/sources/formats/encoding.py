"""Strict decoding of text in the configured encoding, or in the one that charset-normalizer identifies."""

import re
from functools import lru_cache
from typing import IO

lazy import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_BLOCK_SIZE = 1 << 16
_NON_ASCII_RUN = re.compile(rb"(?=[\x80-\xff])(?:[\x80-\xff].?|.[\x80-\xff])+", re.DOTALL)
"""Consecutive non-ASCII characters. Bytes are matched in pairs, so that no UTF-16 code unit is split."""


def detect_encoding(content: bytes) -> str:
    """Return the encoding of the first non-ASCII characters in `content`, or UTF-8 if there are none.

    Only those characters are examined, so that a corrupt byte later in UTF-8 text is a decoding error and does not
    turn all of the text into Windows-1252. Raises UnicodeError if they are in none of the supported encodings.
    """
    run = None if content.isascii() else _NON_ASCII_RUN.search(content)
    return _identify_encoding(run[0]) if run else "utf-8"


def detect_file_encoding(file: IO[bytes]) -> str:
    """Return `detect_encoding` of the content of `file`, reading in blocks up to its first non-ASCII characters."""
    while (block := file.read(_BLOCK_SIZE)) and block.isascii():
        pass
    return detect_encoding(block + file.read(_BLOCK_SIZE))  # the block may end inside a character


def decode_text(content: bytes, encoding: str | None) -> str:
    """Return `content` without a byte order mark, decoded in `encoding` or the detected one. Raises ValueError."""
    try:
        return content.decode(encoding or detect_encoding(content)).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(format_decoding_error(error)) from None


def format_decoding_error(error: UnicodeError) -> str:
    """Return the message for `error`, with the surrounding bytes and a reference to the `encoding` setting."""
    problem = str(error)
    if isinstance(error, UnicodeDecodeError):
        context = error.object[max(0, error.start - 24) : error.end + 8]
        encoding = "text" if error.encoding == "charmap" else error.encoding
        problem = f"byte {error.object[error.start]:#04x} in {context!r} is not valid {encoding}"
    return f"{problem}; set `encoding` to the encoding of the whole text"


@lru_cache(256)
def _identify_encoding(sample: bytes) -> str:
    # These limits disable the library's scoring by language, which misreads UTF-8 symbols such as ± as Windows-1252.
    match = charset_normalizer.from_bytes(sample, steps=1, chunk_size=1, threshold=9, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise UnicodeError("this is not a text table in UTF-8, UTF-16 or Windows-1252")
    return match.encoding.replace("_", "-")
