"""Plots the panels of a study. Each series is drawn as its mean with a shaded band."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from cofit.common.errors import InputError

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")  # Okabe-Ito palette


def check_figure(path: str | os.PathLike[str] | None) -> None:
    """Raise InputError if matplotlib is missing or `path` is invalid, so that this is detected before a long run."""
    if not find_spec("matplotlib"):
        raise InputError("a figure needs matplotlib; install it: pip install 'cofit[plot]'")
    if path is not None and Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: a figure's name must end in {', '.join(_FORMATS)}")
    if path is not None and not Path(path).parent.is_dir():
        raise InputError(f"{path}: the directory {Path(path).parent} does not exist; create it first")


def draw_figure(outcome: Mapping[str, Any], title: str, path: str | os.PathLike[str] | None) -> Figure:
    """Return a figure of the panels in the study document `outcome`, and save it to `path` unless that is None."""
    check_figure(path)
    panels = outcome["panels"]
    figure = Figure(figsize=(max(7.0, 4.0 * len(panels)), 4.2), dpi=90, layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _draw_panel(axes, panel, outcome)
    figure.suptitle(title, fontsize=10)
    if path is not None:
        try:
            figure.savefig(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; choose another path") from None
    return figure


def _draw_panel(axes: Axes, panel: Mapping[str, Any], outcome: Mapping[str, Any]) -> None:
    """Plot the series of `outcome` that `panel` lists on `axes`."""
    means = []
    for index, name in enumerate(panel["series"]):
        colour, band = _COLOURS[index % len(_COLOURS)], outcome["bands"][name]
        mean, low, high = np.array([outcome["series"][name], band["low"], band["high"]], float)
        # The primary series is drawn thicker, so that it stays visible where others overlap it.
        style = "--" if name.rpartition("/")[2].startswith("bound") else "-"
        axes.plot(outcome["t"], mean, style, color=colour, label=name, linewidth=2.8 if index == 0 else 1.3)
        axes.fill_between(outcome["t"], low, high, color=colour, alpha=0.15, linewidth=0)
        means.append(mean)
    for level in panel["levels"]:
        axes.axhline(level, color="#555555", linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="t")
    if panel["log"] and (np.array(means) > 0).any():
        axes.set_yscale("log", nonpositive="mask")
    axes.set_title(panel["title"], fontsize=10)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    legend_column_count = 4 if len(outcome["panels"]) == 1 else 2
    axes.legend(fontsize=8, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=legend_column_count)
