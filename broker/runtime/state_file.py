"""The broker's persistent state: the timestamp of step 0, and the evictions. Statuses restore everything else."""

import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cofit.common.config.model import ModelConfig
from cofit.common.errors import InputError, RunError
from cofit.common.protocol.messages import describe_model_difference
from cofit.common.storage.atomic_write import replace_file

FORMAT_VERSION = 1


def _compute_checksum(document: object) -> int:
    return zlib.crc32(json.dumps(document).encode())


class StateFile:
    """The file broker.json in `directory`, with a checksum and the `model` that it belongs to."""

    def __init__(self, directory: Path, model: ModelConfig) -> None:
        self._path, self._model = directory / "broker.json", model

    def load(self) -> dict[str, Any]:
        """Return the saved state, or {} if there is no file.

        Raises InputError if it is unreadable, corrupt, or written for another model or format.
        """
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            document = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}; give --state a writable directory") from None
        except ValueError:
            document = None
        match document:
            case {"format": int(version)} if version > FORMAT_VERSION:
                raise InputError(f"{self._path}: written in format {version} by a later cofit; upgrade to open it")
            case {"crc": crc, **content} if crc == _compute_checksum(content):
                self._check_model(content["model"])
                return {str(key): value for key, value in content.items() if key not in ("format", "model")}
        raise InputError(
            f"{self._path}: the file is damaged; remove it. Running agents will restore its content; "
            "if none runs, repeat any `cofit evict`"
        )

    def _check_model(self, stored_model: Any) -> None:
        try:
            difference = describe_model_difference(ModelConfig.model_validate(stored_model), self._model)
        except ValidationError:
            difference = "this is the state of a model that only a later cofit knows; upgrade to open it"
        if difference:
            raise InputError(f"{self._path}: {difference}")

    def save(self, state: dict[str, Any]) -> None:
        """Replace the file atomically with `state`. Raises RunError if the write fails."""
        document = {"format": FORMAT_VERSION, "model": self._model.model_dump(exclude_defaults=True)} | state
        try:
            replace_file(self._path, json.dumps(document | {"crc": _compute_checksum(document)}, indent=1))
        except OSError as error:
            raise RunError(f"{self._path}: can't write it: {error.strerror}; free space on its disk") from None
