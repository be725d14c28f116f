"""The schema and validation of a saved model's JSON file. docs/models.md describes the format."""

import json
import zlib
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from cofit.common.config.model import ModelConfig
from cofit.common.config.source import SourceConfig
from cofit.common.config.values import Section
from cofit.common.errors import InputError
from cofit.common.models import build_model
from cofit.common.protocol.report import ByOutput, ByTerm

FORMAT, VERSION = "cofit-model", 1
MAX_FILE_BYTES = 256 << 20  # bytes
Noise = dict[str, Annotated[float, Field(ge=0)] | None]


class SavedSite(Section):
    """One entry of the file's `sites`."""

    rows: int = Field(ge=0)
    intercept: ByOutput
    noise: Noise
    coefficients: ByTerm | None = None
    """Set only if they differ from the file's shared coefficients."""
    alias: str | None = None
    """The site's value in `site_column`, or else the stem of its file name."""
    source: SourceConfig = SourceConfig()
    """The [source] keys that differ from the file's shared ones."""


class ModelFile(Section):
    """The content of the file, without its format, version and checksum."""

    model: ModelConfig
    """Has the final order, and the horizon in steps."""
    interval: float | None = Field(gt=0)
    coefficients: ByTerm
    stderr: ByTerm
    noise: Noise
    noise_correlation: list[list[float]]
    source: SourceConfig
    site_column: str | None
    sites: dict[str, SavedSite] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Raise ValueError unless every table has exactly the model's outputs and terms."""
        if self.model.growth.grows:
            raise ValueError("model.order must be fixed")
        model, outputs = build_model(self.model, self.interval), set(self.model.outputs)
        terms = {term.name for term in model.list_terms(model.highest_order)}
        tables = [self.coefficients, self.stderr, *(site.coefficients for site in self.sites.values())]
        vectors = [self.noise, *(part for site in self.sites.values() for part in (site.intercept, site.noise))]
        if any(part.keys() != outputs for part in [*tables, *vectors] if part is not None):
            raise ValueError("a table does not list exactly the model's outputs")
        for values in (values for table in tables if table for values in table.values()):
            if mismatched := sorted(terms ^ values.keys()):
                raise ValueError(
                    f"the term {mismatched[0]!r} is {'missing' if mismatched[0] in terms else 'not in the model'}"
                )
        if np.shape(self.noise_correlation) != (len(outputs),) * 2 or np.abs(self.noise_correlation).max() > 1:
            raise ValueError("noise_correlation needs a number from -1 to 1 for each pair of outputs")
        return self

    def encode_json(self) -> str:
        """Return the file's text, with format, version and checksum."""
        document = {"format": FORMAT, "version": VERSION} | self.model_dump(mode="json", exclude_unset=True)
        return json.dumps(document | {"checksum": _compute_checksum(document)}, indent=1) + "\n"


def read_model_file(path: Path) -> ModelFile:
    """Read and validate the saved model at `path`. Raises InputError if it is damaged or of a later version."""
    document = _read_json(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path}: this is not a saved model; write one with `cofit fit ... --save model.json`")
    version, checksum = document.get("version"), document.pop("checksum", None)
    if isinstance(version, int) and version > VERSION:
        raise InputError(f"{path}: written in format {version} by a later cofit; upgrade to open it")
    if version != VERSION:
        raise _create_damage_error(path, "it has no format version")
    if checksum not in (None, _compute_checksum(document)):
        raise InputError(
            f"{path}: the model has changed since it was saved; restore it or save it again, "
            'or remove its "checksum" if you edited it on purpose'
        )
    try:
        return ModelFile.model_validate(
            {key: value for key, value in document.items() if key not in ("format", "version")}
        )
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        parts = [".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")]
        raise _create_damage_error(path, ": ".join(filter(None, parts))) from None


def _read_json(path: Path) -> Any:
    """Return the JSON value at `path`, or None for a file that is neither JSON nor a damaged saved model."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path of the saved model") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: this is larger than {MAX_FILE_BYTES >> 20} MB, the limit for a saved model; check the path"
        )
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        if data.strip() and FORMAT.encode() not in data:
            return None
        raise _create_damage_error(path, f"it is not valid JSON ({error})") from None


def _compute_checksum(document: dict[str, Any]) -> str:
    """Return the CRC-32 of the values of `document`, which is invariant to formatting, key order and 1.0 versus 1."""
    canonical = json.dumps(json.loads(json.dumps(document), parse_int=float), sort_keys=True)
    return f"{zlib.crc32(canonical.encode()):08x}"


def _create_damage_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path}: the saved model is damaged: {reason}; restore it from a backup, or save it again")
