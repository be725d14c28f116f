"""The result of a study: a JSON document that can be printed as a table and plotted as a figure."""

import os
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from cofit.results.table import format_cell_number, format_table
lazy from cofit.study.figure import draw_figure

_TIME_COLUMN_COUNT = 5


class Outcome(dict[str, Any]):
    """The document that `cofit study --json` prints."""

    def last(self, name: str) -> float:
        """Return the final value of the series `name`, or NaN if it is null."""
        return float(self.array(name)[-1])

    def array(self, name: str) -> Any:
        """Return the series `name` as a float array, with NaN for null values."""
        return np.array(self["series"][name], float)

    @property
    def _run_count_label(self) -> str:
        run_count = self["settings"]["repeats"]
        return f"{run_count:,} run{'s' * (run_count > 1)}"

    def figure(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Return the study's figure, and save it to `path` if that is given. Requires matplotlib."""
        title = f"{self['study']}: mean of {self._run_count_label}, with bands over {self['band']}"
        return draw_figure(self, title, path)

    def __str__(self) -> str:
        settings, times = self["settings"], np.array(self["t"])
        target_times = np.geomspace(times[0], times[-1], _TIME_COLUMN_COUNT)
        time_indices = sorted({*np.abs(np.log(times / target_times[:, None])).argmin(axis=1).tolist()})
        rows = [
            ["t", *(f"{times[index]:,}" for index in time_indices), self["band"], "tuned to" if self["tuned"] else ""]
        ]
        for name, values in self["series"].items():
            low, high = (format_cell_number(self["bands"][name][side][-1], 3) for side in ("low", "high"))
            cells = [format_cell_number(values[index], 3) for index in time_indices]
            rows.append([name, *cells, f"{low} to {high}" if low != high else "", self["tuned"].get(name, "")])
        table = "\n".join(line.rstrip() for line in format_table(rows).splitlines())
        size_line = f"{settings['agents']} agents, {settings['steps']:,} steps, mean of {self._run_count_label}"
        return "\n\n".join([f"{self['study']}: {self['question']}\n{size_line}", table, "\n".join(self["findings"])])
