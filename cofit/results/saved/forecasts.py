"""The table that `SavedModel.predict` and `SavedModel.simulate` return."""

import csv
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from cofit.agent.outputs.records.streams import convert_to_json_numbers, escape_csv_formula

FIELDS = ("agent", "time", "step", "output", "actual", "forecast", "low", "high")
_BLOCK_ROWS = 1 << 14


class Forecasts(dict[str, NDArray[Any]]):
    """Columns of equal length, as `pandas.DataFrame` takes them, with a row for each agent, step and output."""

    @property
    def scores(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The row count, RMSE and coverage by agent and output, over the rows that have a reading and a forecast."""
        errors = self["actual"] - self["forecast"]
        is_covered = (self["low"] <= self["actual"]) & (self["actual"] <= self["high"])
        agent_starts = np.flatnonzero(np.append(True, self["agent"][1:] != self["agent"][:-1]))
        scores: dict[str, dict[str, dict[str, Any]]] = {}
        for indices in np.split(np.arange(len(errors)), agent_starts[1:]):
            for output in dict.fromkeys(self["output"][indices]):
                scored = indices[(self["output"][indices] == output) & np.isfinite(errors[indices])]
                with_interval = scored[np.isfinite(self["low"][scored])]
                scores.setdefault(self["agent"][indices[0]], {})[output] = {
                    "rows": len(scored),
                    "rmse": float(np.hypot.reduce(errors[scored], initial=0) / np.sqrt(len(scored)))
                    if len(scored)
                    else None,
                    "coverage": float(is_covered[with_interval].mean()) if len(with_interval) else None,
                }
        return scores

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield each row as a tuple of FIELDS, with None for NaN."""
        for start in range(0, len(self["step"]), _BLOCK_ROWS):
            columns = [self[field][start : start + _BLOCK_ROWS] for field in FIELDS]
            yield from zip(
                *(
                    convert_to_json_numbers(column) if column.dtype.kind == "f" else column.tolist()
                    for column in columns
                ),
                strict=True,
            )

    def write_csv(self, file: IO[str]) -> None:
        """Write a header and all rows to `file`. Names are escaped so that a spreadsheet does not evaluate them."""
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(FIELDS)
        writer.writerows(
            (escape_csv_formula(agent), time, step, escape_csv_formula(output), *values)
            for agent, time, step, output, *values in self.rows()
        )
