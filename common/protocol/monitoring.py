"""Alarm, whiteness and forecast statistics of one agent. They are part of its report, and contain no readings."""

from pydantic import BaseModel, ConfigDict

from cofit.common.config.output import AlarmKind


class _FrozenSummary(BaseModel):
    """An immutable value whose numbers are finite, so that it is valid JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Episode(_FrozenSummary):
    """An alarm that was raised at `step` and cleared at step `cleared`. Both are steps of the agent's source."""

    kind: AlarmKind
    column: str
    step: int
    time: str | None = None
    cleared: int | None = None


class Whiteness(_FrozenSummary):
    """The autocorrelation of one output's prediction errors. A correct model has none from `first_lag` on."""

    rows: int
    first_lag: int
    autocorrelation: list[float]


class Score(_FrozenSummary):
    """The accuracy of one output's forecasts, over those whose target reading has arrived."""

    forecasts: int
    rmse: float
    baseline_rmse: float | None
    """The RMSE of repeating the last reading that was available at the forecast origin."""
    coverage: float
    """The fraction of readings inside their prediction interval."""


class Monitoring(_FrozenSummary):
    """The `monitoring` object of an agent's report."""

    alarms: list[str] = []
    """A one-line description of each active alarm."""
    raised: dict[AlarmKind, int] = {}
    """The total number of alarms raised, by kind."""
    episodes: list[Episode] = []
    """The most recent alarms, oldest first."""
    whiteness: dict[str, Whiteness] = {}
    forecasts: dict[str, Score] = {}
    """The scores by output; empty unless forecasts are configured."""
    undelivered: int = 0
    """The number of records pending delivery."""
