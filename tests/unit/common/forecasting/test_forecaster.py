"""Conformance of the forecaster for every model kind: live against saved forecasts, and against statsmodels."""

from itertools import pairwise

import numpy as np
import pytest
from statsmodels.tsa.api import SARIMAX

import cofit
from cofit.agent.outputs.records.forecasts import ForecastRecorder
from cofit.common.config.model import ModelConfig
from cofit.common.forecasting.forecaster import Forecaster
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models import KINDS, build_model
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Readings
from cofit.common.storage.checkpoint import checkpoint_components, restore_components
from cofit.common.storage.packing import pack_state, unpack_state

from support.systems import ARMAX, ARX, BJ, OE

CASES = {system.kind: system.get_model_keys() for system in (ARX, ARMAX, OE, BJ)} | {
    "fir": {"kind": "fir", "order": 3},
    "linear": {"kind": "linear", "order": 1},
    "features": {"kind": "features", "order": 4},
    "direct": {"order": 2, "horizon": 3},
    "nowcast": {"order": 2, "delay": 0},
    "two outputs": {"outputs": ["y", "w"], "order": 2},
}


def create_case(name, step_count=400):
    """Return the model, site model and saved model of a case, and readings with missing outputs and skipped steps."""
    keys, rng = {"outputs": ["y"], "inputs": ["u"], "guard": False} | CASES[name], np.random.default_rng(0)
    table = {"armax": ARMAX, "oe": OE, "bj": BJ}.get(name, ARX).generate_data(rng, step_count)
    table["y"] += 20
    table["w"] = table["y"] + rng.normal(size=step_count)
    result = cofit.fit(table, **keys, steps_per_round=100)
    model, agent = build_model(ModelConfig(**keys)), result.agents["site-1"]
    outputs = model.config.outputs
    site_model = SiteModel(
        model.highest_order,
        np.array([list(agent["coefficients"][output].values()) for output in outputs]).T,
        *(np.array([agent[key][output] for output in outputs]) for key in ("intercept", "own_noise")),
        np.array(agent["noise_correlation"]),
    )
    values = np.column_stack([table[column] for column in model.config.columns])
    values[10:, : len(outputs)][rng.random((step_count - 10, len(outputs))) < 0.05] = np.nan
    values[200:215, 0] = np.nan
    steps = np.delete(np.arange(step_count), [150, 151, 300])
    return model, site_model, result.model, Readings(steps, values[steps])


def record_forecasts(model, site_model, readings, batch_size, restart=False):
    """Return the step, mean, low and high of each record. With `restart`, restore from a checkpoint at each batch."""
    recorder, records = ForecastRecorder(model, 0.95), []
    for start, stop in pairwise([*range(0, len(readings), batch_size), len(readings)]):
        site_models = [] if start else [site_model]
        records += recorder.create_records(readings[start:stop], site_models, site_model.order, SourceMetadata())
        if restart:
            state, recorder = pack_state(checkpoint_components(recorder.components)), ForecastRecorder(model, 0.95)
            restore_components(recorder.components, unpack_state(state))
    return np.array([(record[1], *record[3:6]) for record in records])


def test_cases_include_every_kind():
    assert CASES.keys() >= KINDS.keys()


@pytest.mark.parametrize("name", CASES)
def test_live_forecasts_equal_saved_forecasts_for_any_batching_and_after_restarts(name):
    model, site_model, saved, readings = create_case(name)
    values = np.full((readings.steps[-1] + 1, readings.values.shape[1]), np.nan)
    values[readings.steps] = readings.values
    expected = saved.predict(dict(zip(model.config.columns, values.T, strict=True)))
    mean, half_width = (
        column.reshape(-1, model.output_count) for column in (expected["forecast"], expected["high"] - expected["low"])
    )
    live = Forecaster(model).forecast_batch(readings, [site_model], site_model.order)
    is_common = np.isfinite(mean[live.steps]).all(axis=1)
    assert is_common.sum() > 320
    np.testing.assert_allclose(live.mean[is_common], mean[live.steps[is_common]], atol=1e-7)
    quantiles = half_width[live.steps[is_common]] / (live.noise * live.gap_scale)[is_common]
    np.testing.assert_allclose(quantiles, quantiles[0, 0], rtol=1e-6)
    assert (live.gap_scale[20:].max() > 1.01) == (model.uses_outputs and not model.is_direct)

    records = record_forecasts(model, site_model, readings, len(readings))
    np.testing.assert_array_equal(records[:, 1], live.mean.ravel())
    np.testing.assert_allclose(record_forecasts(model, site_model, readings, 7, restart=True), records, atol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_forecast_after_update_equals_prediction_of_the_whole_series(name):
    model, site_model, _, readings = create_case(name)
    origin_count, max_horizon = int(readings.steps.searchsorted(217)), 3
    forecaster, future = Forecaster(model, site_model), readings[origin_count : origin_count + max_horizon]
    forecaster.update(readings[:205])
    forecaster.update(readings[205:origin_count])
    path = forecaster.forecast(max_horizon, Readings(future.steps, future.values[:, model.output_count :]))
    future.values[:, : model.output_count] = np.nan
    expected = forecaster.predict(readings[: origin_count + max_horizon], model.horizon)
    rows = slice(origin_count, origin_count + max_horizon)
    assert path.steps.tolist() == [217, 218, 219]
    is_common = np.isfinite(expected.mean[rows])
    assert is_common[-1].all()
    np.testing.assert_allclose(path.mean[is_common], expected.mean[rows][is_common], atol=1e-7)
    np.testing.assert_allclose(path.variance, expected.variance[rows], rtol=1e-6)


@pytest.mark.parametrize("name", ["arx", "armax", "oe", "bj", "fir"])
def test_forecast_path_matches_statsmodels(name):
    model, site_model, saved, readings = create_case(name)
    readings, polynomials = readings[: int(readings.steps.searchsorted(217))], saved.polynomials
    values = np.full((217, 2), np.nan)
    values[readings.steps] = readings.values
    values[:, 1] = 0  # with a zero input, y is an ARMA process about k / A(1)
    ar, ma = np.convolve(polynomials["A"], polynomials.get("D", [1])), polynomials["C"]
    level = site_model.intercept[0] / sum(polynomials["A"])
    reference = SARIMAX(values[:, 0] - level, order=(len(ar) - 1, 0, len(ma) - 1), tolerance=0)
    expected = reference.filter([*-ar[1:], *ma[1:], site_model.noise[0] ** 2], cov_type="none").get_forecast(6)
    forecaster = Forecaster(model, site_model)
    forecaster.update(Readings(np.arange(217), values))
    path = forecaster.forecast(6)
    np.testing.assert_allclose(path.mean[:, 0] - level, expected.predicted_mean, atol=1e-6)
    np.testing.assert_allclose(path.variance[:, 0], expected.var_pred_mean, rtol=1e-6)


def test_live_intervals_widen_after_a_missing_output_and_keep_their_coverage():
    model, site_model, _, readings = create_case("arx", step_count=6000)
    steps, _, low, high = record_forecasts(model, site_model, readings, 500)[:-1].T
    y = np.full(6000, np.nan)
    y[readings.steps] = readings.values[:, 0]
    actual, is_after_gap = y[steps.astype(int)], np.isnan(y[steps.astype(int) - 2])
    assert np.median((high - low)[is_after_gap]) > 1.03 * np.median((high - low)[~is_after_gap])
    is_covered = (low <= actual) & (actual <= high)
    assert 0.92 <= is_covered[is_after_gap & ~np.isnan(actual)].mean() <= 0.98


def test_direct_model_rejects_a_longer_horizon():
    model, site_model, _, readings = create_case("direct")
    forecaster = Forecaster(model, site_model)
    forecaster.update(readings)
    with pytest.raises(ValueError, match="max_horizon=4"):
        forecaster.forecast(4)
