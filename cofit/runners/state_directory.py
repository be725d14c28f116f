"""Selects the state directory of a command."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cofit.common.config.model import ModelConfig
from cofit.common.config.source import SourceConfig, is_live
from cofit.common.protocol.messages import compute_digest, compute_fingerprint

log = logging.getLogger(__name__)


@contextmanager
def open_state_directory(
    state_directory: Path | None, origin: str, model: ModelConfig, sources: list[SourceConfig]
) -> Iterator[Path]:
    """Yield the absolute state directory: `state_directory` if it is set, otherwise a default for `sources`.

    Files and pipes can be replayed, so their default is temporary. Live readings cannot, so their default persists
    under ./cofit-state. It is named by a digest of `model` and `origin`, so that two networks with the same model do
    not share rows.
    """
    if state_directory is not None:
        yield state_directory.absolute()
    elif any(is_live(source) and source.url != "-" for source in sources):
        directory = Path("cofit-state", compute_digest([compute_fingerprint(model), origin]))
        log.info("storing live readings in %s; use --state to select another directory", directory)
        yield directory.absolute()
    else:
        with tempfile.TemporaryDirectory(prefix="cofit-", ignore_cleanup_errors=True) as temporary_directory:
            yield Path(temporary_directory)
