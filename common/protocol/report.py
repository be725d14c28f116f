"""The summary of its estimate that an agent sends to the broker. It contains no readings."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from cofit.common.protocol.monitoring import Monitoring

ByOutput = dict[str, float | None]
ByTerm = dict[str, dict[str, float | None]]


class SiteFit(BaseModel):
    """The model that a site forecasts from under partial pooling, with the weights of its parts by output."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    order: int
    coefficients: ByTerm
    intercept: ByOutput
    noise: ByOutput
    own_weight: ByOutput
    naive_weight: ByOutput


class Report(BaseModel):
    """An agent's coefficients, standard errors and scores. The field names are wire fields and JSON keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    order: int
    dimension: int
    capacity: int
    step: int
    rows_used: int
    rows_scored: int
    """The number of rows in `rmse`: those with an earlier reading, which the persistence baseline requires."""
    rmse: ByOutput
    baseline_rmse: ByOutput
    free_run_rmse: ByOutput = {}
    """For armax, oe and bj: the RMSE of simulating the agent's most recent rows from their inputs only."""
    noise: ByOutput
    """The standard deviation of the residuals in the whole network."""
    intercept: ByOutput
    intercept_stderr: ByOutput
    coefficients: ByTerm
    stderr: ByTerm
    unidentified: list[str]
    polynomials: dict[str, Any] | None = None
    alone: ByTerm = {}
    """The coefficients fitted to this agent's rows only."""
    alone_stderr: ByTerm = {}
    alone_noise: ByOutput = {}
    """The standard deviation of the residuals of `alone` on this agent's rows."""
    own_noise: ByOutput = {}
    """The standard deviation of the residuals of `coefficients` on this agent's rows."""
    column_mean: dict[str, float] = {}
    """The mean of each column over this agent's rows. It omits columns whose mean would disclose a reading."""
    column_std: dict[str, float] = {}
    """The standard deviation of each column in `column_mean`."""
    site_fit: SiteFit | None = None
    """None if the site forecasts from the shared fit."""
    noise_correlation: list[list[float]] = []
    """The correlation matrix of the outputs' residuals in the whole network."""
    excitation: float | None = None
    """The excitation ratio of the network: equation (42) of the paper."""
    own_excitation: float | None = None
    """The excitation ratio of this agent: equation (43) of the paper."""
    projections: int = 0
    """How many times the estimate was projected onto the set of stable predictors."""
    dropped: dict[str, int] = {}
    """The number of rows and values that the source dropped, by reason."""
    set_aside: dict[str, int] = {}
    """The number of values that the guard rejected as outliers, by column."""
    quarantined: Literal[False] | str = False
    """The reason why this agent's rows are excluded from the shared fit, or False if they are not quarantined."""
    monitoring: Monitoring = Monitoring()

    def document(self) -> dict[str, Any]:
        """Return the JSON object, which has the key `polynomials` only if the model has polynomials."""
        return self.model_dump(exclude={"polynomials"} if self.polynomials is None else None)
