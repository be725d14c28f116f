"""The return value of `cofit.fit`."""

import os
from collections.abc import Mapping
from typing import Any

from cofit.common.config.source import SourceConfig
from cofit.common.protocol.document import ResultDocument
lazy from cofit.results.saved import SavedModel
lazy from cofit.results.saved.capture import create_model_file
lazy from cofit.results.table import format_result

AgentEntry = dict[str, Any]
"""The JSON form of an `AgentResult`."""
PlotData = Mapping[str, Any]
"""An agent's most recent predictions and its coefficient history, which the HTML report plots."""


class Result(dict[str, Any]):
    """The JSON object that `--json` prints. `str(result)` is the table that the command prints without `--json`."""

    def __init__(
        self,
        document: Mapping[str, Any],
        sources: Mapping[str, SourceConfig] = {},
        plot_data: Mapping[str, PlotData] = {},
    ) -> None:
        """`sources` has each agent's source settings, which a saved model reuses to parse new files."""
        super().__init__(document)
        self._sources, self.plot_data = sources, plot_data

    @property
    def agents(self) -> dict[str, AgentEntry]:
        """Each agent's entry, by name."""
        agents: dict[str, AgentEntry] = self["agents"]
        return agents

    @property
    def model(self) -> SavedModel:
        """The model that `--save` writes. Raises InputError if no agent has learned a row."""
        return SavedModel(create_model_file(self.to_document(), self._sources))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `self.model` to `path` as JSON."""
        self.model.save(path)

    def to_document(self) -> ResultDocument:
        """Parse the current content of this dict into the typed result model."""
        return ResultDocument.model_validate(self)

    def __str__(self) -> str:
        return format_result(self.to_document())
