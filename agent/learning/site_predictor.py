"""Applies the shared estimate to one site. Its predictions, its intercept and its SiteModel all come from here."""

from dataclasses import dataclass

from cofit.agent.learning.pooling import ForecastMix
from cofit.common.estimation.moments import Moments
from cofit.common.forecasting.site_model import SiteModel, create_site_model
from cofit.common.models import Model
from cofit.common.models.solver import Estimate
from cofit.common.prediction_error.linearization import Linearizer
from cofit.common.readings import Floats


@dataclass(slots=True)
class SitePredictor:
    """The shared `estimate`, shifted so that the fit passes through the row `centre`."""

    model: Model
    estimate: Estimate
    centre: Floats
    linearizer: Linearizer | None
    mix: ForecastMix | None = None
    """What the site forecasts from under partial pooling. All else here describes the shared fit."""

    def predict_rows(self, z: Floats) -> Floats:
        """Return the predicted outputs of the regression rows `z`."""
        return self.estimate.predict(z, self.centre)

    def compute_row_intercept(self, coefficients: Floats) -> Floats:
        """Return the intercept of regression rows that are linearized at `coefficients`."""
        output_count = self.model.output_count
        regressors = self.centre[output_count : output_count + len(coefficients)]
        intercept: Floats = self.centre[:output_count] - regressors @ coefficients
        return intercept

    def compute_intercept(self) -> Floats:
        """Return the site's intercept in the units of its readings."""
        row_intercept = self.estimate.compute_intercept(self.centre)
        return self.model.convert_intercept(self.estimate.coefficients, row_intercept, self.linearizer)

    def create_site_model(self, step: int) -> SiteModel | None:
        """Return the model for forecasts from `step` on, or None while the estimate has too few rows."""
        if (mix := self.mix) is not None:
            return create_site_model(mix.estimate, mix.centre, mix.estimate.compute_intercept(mix.centre), step)
        return create_site_model(self.estimate, self.centre, self.compute_intercept(), step)


def create_site_predictor(
    model: Model, estimate: Estimate, site_moments: Moments, linearizer: Linearizer | None
) -> SitePredictor | None:
    """Return the predictor of the site with `site_moments`, or None while no row determines its intercept."""
    moments = site_moments if model.config.intercept == "local" else estimate.moments
    if not moments.count and model.config.intercept != "none":
        return None
    return SitePredictor(model, estimate, moments.mean, linearizer)
