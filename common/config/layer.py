"""Loading of a hidden layer file into the [model] table, so that agents do not need the file."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from cofit.common.errors import InputError
from cofit.common.limits import MAX_CONTROL_MESSAGE

_FORMAT_HINT = "give a .npy file, or a CSV file with no header, with a row for each unit: its weights, then its bias"


def load_hidden_layer(table: Any, directory: Path) -> Any:
    """Return `table` with the path under its key `layer`, relative to `directory`, replaced by the file's matrix."""
    if not isinstance(table, dict) or not isinstance(table.get("layer"), str | Path):
        return table
    path = directory / os.path.expanduser(table["layer"])
    try:
        if path.stat().st_size > MAX_CONTROL_MESSAGE:
            raise InputError(f"model.layer: {path} is larger than {MAX_CONTROL_MESSAGE >> 20} MB; use fewer units")
        if path.suffix.lower() == ".npy":
            layer = np.load(path, allow_pickle=False).astype(float)
        else:
            layer = _parse_matrix(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"model.layer: {path}: {error.strerror}; check the path") from None
    except InputError:
        raise
    except (ValueError, EOFError) as error:
        raise InputError(f"model.layer: {path}: {str(error).rstrip('.')}; {_FORMAT_HINT}") from None
    return table | {"layer": layer.tolist()}


def _parse_matrix(text: str) -> Any:
    """Return the matrix in the CSV `text`. Raises ValueError if it is empty or not numeric."""
    # A comment requires a space after "#", so that a spreadsheet's #N/A is an error and not a dropped unit.
    lines = [row for line in text.splitlines() if (row := line.partition("# ")[0].rstrip(",; \t"))]
    if not lines:
        raise ValueError("it has no numbers")
    separator = next((candidate for candidate in ";\t," if candidate in lines[0]), None)
    return np.loadtxt(lines, delimiter=separator, comments=None, quotechar='"', ndmin=2)
