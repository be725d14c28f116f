"""The base class of the named studies, their shared defaults, and formatting functions for findings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cofit.common.readings import Floats
from cofit.study.outcome import Outcome
from cofit.study.settings import Settings

RepeatResult = Mapping[str, Floats | dict[str, Floats] | float]
"""One run's results by name: a series, one series per setting (the best is reported), or a constant."""

ONE_INPUT = {"y": {"first": 0.4, "decay": 0.4}, "u1": {"first": 1.0, "decay": 0.6}}
TWO_INPUTS = ONE_INPUT | {"u2": {"first": -0.8, "decay": 0.5}}
THREE_INPUTS = TWO_INPUTS | {"u3": {"first": 0.6, "decay": -0.55}}
COMMON_DEFAULTS = {"order": "log:1.5", "beta": 1.0, "noise": 0.5, "topology": "exponential", "loss": 0.0}
_TIMES_PER_DECADE = 8


class Panel(NamedTuple):
    """One subplot: the names of its `series`, whether its y axis is logarithmic, and horizontal reference `levels`."""

    title: str
    series: Sequence[str]
    log: bool = True
    levels: Sequence[float] = ()


class Study(ABC):
    """A named experiment, which defines how to run one repeat and how to present the aggregated results."""

    question: str
    defaults: dict[str, Any]
    """The default settings. Their keys are also the settings that the study accepts."""
    band = "10 to 90% of runs"

    def select_times(self, settings: Settings) -> list[int]:
        """Return the times at which the series are evaluated, logarithmically spaced up to `settings.steps`."""
        time_count = round(_TIMES_PER_DECADE * np.log10(settings.steps / 10)) + 1
        return sorted({*np.geomspace(10, settings.steps, time_count).round().astype(int).tolist()})

    @abstractmethod
    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        """Simulate one run with `seed`, and return its results at `times`."""

    @abstractmethod
    def build_panels(self, outcome: Outcome) -> list[Panel]:
        """Return the subplots of the figure for `outcome`."""

    @abstractmethod
    def format_findings(self, outcome: Outcome) -> list[str]:
        """Return the sentences that summarise `outcome`."""


def format_ratio(outcome: Outcome, numerator: str, denominator: str) -> str:
    """Format the final value of the series `numerator` divided by that of `denominator`."""
    value = np.divide(outcome.last(numerator), outcome.last(denominator))
    return f"{value:,.0f}" if value >= 100 else f"{value:.3f}"


def describe_peaks(outcome: Outcome, name: str) -> str:
    """Return a sentence that compares the maximum of series `name` in the last decade of t with its earlier maximum."""
    values, is_last_decade = outcome.array(name), np.array(outcome["t"]) * 10 > outcome["t"][-1]
    if np.isnan(values[is_last_decade]).all():
        return f"{name} does not exist in this run."
    earlier_peak = f", and {values[~is_last_decade].max():.3g} before" if not is_last_decade.all() else ""
    return f"{name} peaks at {values[is_last_decade].max():.3g} after t = {outcome['t'][-1] // 10:,}{earlier_peak}."


def select_series(outcome: Outcome, *suffixes: str) -> list[str]:
    """Return the names of the series in `outcome` whose last /-separated component is one of `suffixes`."""
    return [name for suffix in suffixes for name in outcome["series"] if name.rpartition("/")[2] == suffix]
