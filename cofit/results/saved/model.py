"""`cofit.SavedModel` and `cofit.load`."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit
lazy from scipy.signal import StateSpace

from cofit.agent.outputs.records.streams import format_step_times
from cofit.common.config.load import validate_config
from cofit.common.config.model import ModelConfig
from cofit.common.config.output import OutputConfig
from cofit.common.errors import InputError, format_suggestion
from cofit.common.forecasting.forecaster import Forecaster, Prediction
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models import build_model, convert_horizon_to_steps
from cofit.common.protocol.report import ByOutput, ByTerm
from cofit.common.readings import Floats
from cofit.results.artifact_files import MODEL, write_target
from cofit.results.saved.file import ModelFile, read_model_file
from cofit.results.saved.forecasts import FIELDS, Forecasts
from cofit.results.saved.prediction_data import SiteData, read_site_data

log = logging.getLogger(__name__)


def load(path: str | os.PathLike[str]) -> SavedModel:
    """Load the model that `--save` wrote to `path`. Raises InputError if it is damaged or from a later cofit."""
    return SavedModel(read_model_file(Path(path).expanduser()))


class SavedModel:
    """A fitted model, from `cofit.load(path)` or `cofit.fit(...).model`.

    >>> import numpy as np, cofit
    >>> y = 10 + 8 * 0.5 ** np.arange(12)
    >>> model = cofit.fit({"y": y}, outputs="y", order=1).model
    >>> model.predict({"y": [26.0]}, horizon=3)["forecast"].round(6).tolist()
    [nan, 18.0, 14.0, 12.0]
    """

    def __init__(self, file: ModelFile) -> None:
        self._file, self._model = file, build_model(file.model, file.interval)
        self._order = self._model.highest_order
        self._term_names = [term.name for term in self._model.list_terms(self._order)]
        self.kind: str = file.model.kind
        self.outputs, self.inputs = list(file.model.outputs), list(file.model.inputs)
        self.horizon = self._model.horizon
        """The fitted horizon, in steps."""
        self.interval = file.interval
        """Seconds per step; None for data without timestamps."""
        self.coefficients, self.stderr = file.coefficients, file.stderr
        self.intercepts = {name: site.intercept for name, site in file.sites.items()}
        self.sites = list(file.sites)

    def __repr__(self) -> str:
        inputs = f" from {', '.join(self.inputs)}" if self.inputs else ""
        counts = f"{len(self._term_names)} term(s), {len(self.sites)} site(s)"
        return f"<SavedModel: {self.kind}, {', '.join(self.outputs)}{inputs}, {counts}>"

    @property
    def polynomials(self) -> dict[str, Any] | None:
        """As in `--json`; None unless this is a lag model with one output."""
        return self._model.get_polynomials(self._get_coefficients(None), self._order)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path` as JSON, atomically."""
        write_target(path, MODEL, self._file.encode_json())

    def predict(
        self,
        data: Any,
        *,
        horizon: int | str | None = None,
        level: float = 0.95,
        site: str | None = None,
        as_site: str | None = None,
        **source: Any,
    ) -> Forecasts:
        """Forecast each step of `data` from the outputs `horizon` steps before it, and the steps after its end.

        `data` and `site` are as in `cofit.fit`. `as_site` names the saved site whose intercept and noise to use.
        The other options are keys of [source].
        """
        steps = self._resolve_horizon(horizon)
        sites = read_site_data(self._file, data, site, as_site, source, self._model.uses_outputs)

        def predict_site(forecaster: Forecaster, site_data: SiteData) -> Prediction:
            prediction = forecaster.predict(site_data.readings, steps)
            last_output_step = prediction.steps[np.isfinite(prediction.measured).any(axis=1)].max(initial=-1)
            last_forecast_step = prediction.steps[np.isfinite(prediction.mean).all(axis=1)].max(initial=-1)
            if steps > self.horizon and 0 <= last_output_step <= last_forecast_step < last_output_step + steps:
                log.warning(
                    "%s: the forecasts end %d step(s) after its last output, as later ones need later inputs; "
                    "add rows with planned inputs, or fit a model with --horizon %d",
                    *(site_data.name, last_forecast_step - last_output_step, steps),
                )
            return prediction

        return self._build_forecasts(sites, predict_site, level)

    def simulate(
        self, data: Any, *, level: float = 0.95, site: str | None = None, as_site: str | None = None, **source: Any
    ) -> Forecasts:
        """Simulate the outputs from the inputs of `data` alone, starting from its first outputs if it has any."""
        self._require_one_step_model("run free")
        sites = read_site_data(self._file, data, site, as_site, source, require_outputs=False)
        return self._build_forecasts(
            sites, lambda forecaster, site_data: forecaster.simulate(site_data.readings), level
        )

    def to_scipy(self, *, noise: bool = False, as_site: str | None = None) -> Any:
        """Return a discrete `scipy.signal.StateSpace` from the inputs to the outputs, without the intercept.

        With `noise`, or if the model has no inputs, each output's white noise e is a further input.
        """
        return StateSpace(*self._build_state_space(noise, as_site), dt=self.interval or 1.0)

    def to_control(self, *, noise: bool = False, as_site: str | None = None) -> Any:
        """Like `to_scipy`, but return a `control.StateSpace`. Dots in signal names, which it forbids, become _."""
        try:
            import control
        except ImportError:
            raise InputError("to_control needs python-control; run `pip install 'cofit[control]'`") from None
        matrices = self._build_state_space(noise, as_site)
        inputs = [*self.inputs, *(f"e({output})" for output in self.outputs)][: matrices[1].shape[1]]
        inputs, outputs = ([name.replace(".", "_") for name in names] for names in (inputs, self.outputs))
        return control.ss(*matrices, dt=self.interval or 1.0, inputs=inputs, outputs=outputs)

    def _build_state_space(self, noise: bool, site: str | None) -> tuple[Floats, Floats, Floats, Floats]:
        if not self._model.is_linear:
            raise InputError(
                f"a {self.kind} model is not linear in its inputs, so it has no state-space form; use predict"
            )
        if site is not None and site not in self.sites:
            raise InputError(f"the model has no site {site!r}; {format_suggestion(site, self.sites)}")
        return self._model.build_equation(self._get_coefficients(site), self._order).build_state_space(
            noise or not self.inputs
        )

    def _resolve_horizon(self, horizon: int | str | None) -> int:
        """Return `horizon` in steps. Raises InputError if it is invalid or the model can't forecast it."""
        if horizon is None:
            return self.horizon
        requested = validate_config(ModelConfig, {"outputs": self.outputs, "horizon": horizon, "order": 1})
        steps = convert_horizon_to_steps(requested.horizon, self.interval)
        if steps != self.horizon:
            self._require_one_step_model(f"predict {steps} step(s) ahead")
        return steps

    def _require_one_step_model(self, operation: str) -> None:
        if self._model.is_direct:
            raise InputError(
                f"this model was fitted to predict {self.horizon} steps ahead directly, so it can't {operation}; "
                "fit one with --horizon 1 for that"
            )

    def _build_forecasts(
        self, sites: Iterable[SiteData], evaluate: Callable[[Forecaster, SiteData], Prediction], level: float
    ) -> Forecasts:
        """Apply `evaluate` to each of `sites`, and return the results as one table with intervals at `level`."""
        level, tables, failures = validate_config(OutputConfig, {"level": level}).level, [], []
        for site_data in sites:
            with np.errstate(over="ignore", invalid="ignore"):  # an unstable model diverges
                prediction = evaluate(Forecaster(self._model, self._build_site_model(site_data)), site_data)
                margin = np.sqrt(prediction.variance) * self._compute_quantile(site_data.site, level)
                values = [prediction.measured, prediction.mean, prediction.mean - margin, prediction.mean + margin]
            if np.isnan(prediction.mean).all():
                failures.append(self._format_no_forecast_message(site_data.name))
            labels = np.array(
                [[site_data.name] * len(prediction.steps), format_step_times(site_data.metadata, prediction.steps)],
                object,
            )
            tables.append(
                [
                    *(np.repeat(column, len(self.outputs)) for column in (*labels, prediction.steps)),
                    np.tile(np.array(self.outputs, object), len(prediction.steps)),
                    *(np.where(np.isfinite(value), value, np.nan).ravel() for value in values),
                ]
            )
        if len(failures) == len(tables):
            raise InputError(failures[0] if failures else "the network has no agents; give the files to forecast")
        for message in failures:
            log.warning("%s", message)
        return Forecasts(zip(FIELDS, map(np.concatenate, zip(*tables, strict=True)), strict=True))

    def _format_no_forecast_message(self, name: str) -> str:
        model = self._model
        columns = [*(self.outputs if model.uses_outputs else []), *self.inputs]
        lags = [model.count_feedback_lags(self._order), *(lag for _, lag in model.list_required_lags(self._order))]
        return (
            f"{name}: no step can be forecast, as the model needs readings of {', '.join(columns)} "
            f"for {max(1, *lags)} step(s) in a row; give it more rows, or check --time and --step"
        )

    def _get_coefficients(self, site: str | None) -> Floats:
        """Return the coefficients of `site`, or the shared ones for None. An unidentified term counts as 0."""
        table: ByTerm = (self._file.sites[site].coefficients if site else None) or self.coefficients
        return np.array([[table[output][term] or 0.0 for output in self.outputs] for term in self._term_names])

    def _convert_to_array(self, values: ByOutput) -> Floats:
        return np.array([values[output] for output in self.outputs], float)

    def _get_noise(self, site: str | None) -> Floats:
        """Return the noise of `site`, or else the pooled noise. NaN if the fit had no residual degree of freedom."""
        pooled = self._convert_to_array(self._file.noise)
        site_noise = self._convert_to_array(self._file.sites[site].noise) if site else pooled
        return np.where(np.isnan(site_noise), pooled, site_noise)

    def _compute_quantile(self, site: str | None, level: float) -> Floats:
        """Return Student's t quantile for `level`, inflated by the mean effect of the coefficients' errors."""
        total_rows = max(1, sum(entry.rows for entry in self._file.sites.values()))
        row_count = max(1, self._file.sites[site].rows) if site else total_rows
        residual_dof = max(1.0, row_count - 1 - len(self._term_names) * row_count / total_rows)
        quantile = stdtrit(residual_dof, (1 + level) / 2) * np.sqrt(
            1 + len(self._term_names) / total_rows + 1 / row_count
        )
        quantiles: Floats = np.where(np.isnan(self._get_noise(site)), np.nan, quantile)
        return quantiles

    def _build_site_model(self, site_data: SiteData) -> SiteModel:
        """Return the SiteModel for `stream`. A new site's local intercept is fitted to its own readings."""
        site, correlation = site_data.site, np.array(self._file.noise_correlation)
        intercepts = self.intercepts.values() if site is None else [self.intercepts[site]]
        median_intercept = np.median([self._convert_to_array(intercept) for intercept in intercepts], axis=0)
        site_model = SiteModel(
            self._order, self._get_coefficients(site), median_intercept, self._get_noise(site), correlation
        )
        if site is not None or self._file.model.intercept != "local":
            return site_model
        if (intercept := Forecaster(self._model, site_model).estimate_intercept(site_data.readings)) is None:
            raise InputError(
                f"{site_data.name} is not a site of the model, and has too few outputs to estimate its intercept; "
                f"say which site it is with --as NAME ({format_suggestion(site_data.name, self.sites)})"
            )
        log.warning(
            "%s is not a site of the model, so its intercept is fitted to its own readings; "
            "if it is one, say which with --as NAME (%s)",
            *(site_data.name, format_suggestion(site_data.name, self.sites)),
        )
        return site_model._replace(intercept=intercept)
