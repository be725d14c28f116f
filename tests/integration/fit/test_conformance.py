"""Conformance tests for every model kind, with the squared and the Huber loss."""

import json
from functools import cache
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import cofit
from cofit.agent.learning.site import SiteLearner
from cofit.common.config.model import ModelConfig
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.models import KINDS, build_model
from cofit.common.models.solver import solve_moments
from cofit.common.readings import Readings
from cofit.common.storage.packing import pack_state, unpack_state

from support.processes import run_cofit_json
from support.textbook import assert_same_fit

STEP_COUNT, NOISE_STD = 400, 0.1
# For each kind: its config keys, and a function that computes y from the input u and the noise e.
MODELS = {
    "arx": ({"order": 1}, lambda u, e: lfilter([0, 1], [1, -0.6], u) + lfilter([1], [1, -0.6], e)),
    "fir": ({"order": 2}, lambda u, e: lfilter([0, 1, 0.5], [1], u) + e),
    "linear": ({}, lambda u, e: 2 * u + e),
    "features": ({"layer": [[2, 0.5], [-1, 1]], "order": 2}, lambda u, e: np.tanh(2 * u + 0.5) - np.tanh(1 - u) + e),
    "armax": ({"order": 1}, lambda u, e: lfilter([0, 1], [1, -0.6], u) + lfilter([1, 0.5], [1, -0.6], e)),
    "oe": ({"order": 1}, lambda u, e: lfilter([0, 1], [1, -0.6], u) + e),
    "bj": ({"order": 1}, lambda u, e: lfilter([0, 1], [1, -0.6], u) + lfilter([1, 0.5], [1, -0.4], e)),
}
TRUE_COEFFICIENTS = {
    "arx": {"y[t-1]": 0.6, "u[t-1]": 1},
    "fir": {"u[t-1]": 1, "u[t-2]": 0.5},
    "linear": {"u": 2},
    "features": {"h1": 1, "h2": -1},
    "armax": {"y[t-1]": 0.6, "u[t-1]": 1, "c1": 0.5},
    "oe": {"u[t-1]": 1, "f1(u)": -0.6},
    "bj": {"u[t-1]": 1, "c1": 0.5, "d1": -0.4, "f1(u)": -0.6},
}
pytestmark = pytest.mark.filterwarnings("error")
parametrize_kind = pytest.mark.parametrize("kind", KINDS)
parametrize_loss = pytest.mark.parametrize("loss", ["squared", "huber"])


def get_model_keys(kind, loss="squared"):
    return {"outputs": ["y"], "inputs": ["u"], "kind": kind, "loss": loss, **MODELS[kind][0]}


def generate_sites(kind, missing_rate=0.0):
    rng, frames = np.random.default_rng(2), {}
    for name, offset in {"north": 0, "south": 30}.items():
        u, e = rng.normal(size=(2, STEP_COUNT))
        frames[name] = pd.DataFrame({"y": offset + MODELS[kind][1](u, NOISE_STD * e), "u": u})
    return {
        name: frame.mask(rng.random(frame.shape) < [missing_rate, missing_rate / 10]) for name, frame in frames.items()
    }


def fit_agents(kind, frames, loss="squared", **options):
    return cofit.fit(frames, **get_model_keys(kind, loss) | options, steps_per_round=50).agents


@cache
def fit_baseline(kind, loss):
    return fit_agents(kind, generate_sites(kind), loss)


def assert_near(agent, expected, max_standard_errors):
    assert agent["coefficients"]["y"].keys() == expected.keys()
    for term, value in expected.items():
        assert abs(agent["coefficients"]["y"][term] - value) < max_standard_errors * agent["stderr"]["y"][term], term


def test_models_cover_every_kind():
    assert MODELS.keys() == KINDS.keys() == set(get_args(ModelConfig.model_fields["kind"].annotation))


@parametrize_kind
@parametrize_loss
def test_agents_share_true_coefficients_and_have_local_intercepts(kind, loss):
    north, south = fit_baseline(kind, loss).values()
    assert north["coefficients"] == south["coefficients"]
    assert_near(north, TRUE_COEFFICIENTS[kind], 3.5)
    assert north["noise"]["y"] == pytest.approx(NOISE_STD, rel=0.1)
    assert north["rmse"]["y"] < 0.6 * north["baseline_rmse"]["y"]
    assert all(north["stderr"]["y"][term] < north["alone_stderr"]["y"][term] for term in TRUE_COEFFICIENTS[kind])
    assert abs(north["intercept"]["y"]) < 4 * north["intercept_stderr"]["y"] < 0.1
    offset = 30 * (1 - TRUE_COEFFICIENTS[kind].get("y[t-1]", 0))
    assert abs(south["intercept"]["y"] - offset) < 4 * south["intercept_stderr"]["y"]
    json.dumps(north, allow_nan=False)


@parametrize_kind
@parametrize_loss
def test_fit_is_invariant_to_output_scale_and_offset(kind, loss):
    frames = {name: frame.assign(y=1e5 + 1e-3 * frame.y) for name, frame in generate_sites(kind).items()}
    baseline, transformed = fit_baseline(kind, loss)["north"], fit_agents(kind, frames, loss)["north"]
    scaled = {term: value * (1e-3 if term[0] in "uh" else 1) for term, value in baseline["coefficients"]["y"].items()}
    assert_near(transformed, scaled, 0.02)
    assert transformed["rmse"]["y"] == pytest.approx(1e-3 * baseline["rmse"]["y"], rel=1e-3)


@parametrize_kind
@pytest.mark.parametrize("loss", ["squared", pytest.param("huber", marks=pytest.mark.system)])
def test_skipped_timestamps_equal_missing_values(kind, loss):
    frames = {name: frame.assign(t=frame.index) for name, frame in generate_sites(kind, missing_rate=0.05).items()}
    for frame in frames.values():
        frame.loc[210:229, ["y", "u"]] = np.nan
    with_nan = fit_agents(kind, frames, loss, time="t")["north"]
    with_gap = fit_agents(kind, {name: frame.drop(range(210, 230)) for name, frame in frames.items()}, loss, time="t")[
        "north"
    ]
    assert_near(with_nan, TRUE_COEFFICIENTS[kind], 3.5)
    assert_near(with_gap, with_nan["coefficients"]["y"], 0.1)
    assert with_gap["rows_used"] == with_nan["rows_used"] < STEP_COUNT - 30


@parametrize_kind
def test_constant_input_is_unidentified_and_short_input_gives_finite_result(kind):
    frames = generate_sites(kind)
    agent = fit_agents(kind, {name: frame.assign(u=0.5) for name, frame in frames.items()})["north"]
    assert set(agent["unidentified"]) == {term for term in TRUE_COEFFICIENTS[kind] if "u" in term or "h" in term}
    json.dumps(fit_agents(kind, {name: frame[:5] for name, frame in frames.items()}), allow_nan=False)


@parametrize_kind
@parametrize_loss
def test_site_restored_from_checkpoint_matches_uninterrupted_site(kind, loss):
    model, accumulator = build_model(ModelConfig(**get_model_keys(kind, loss))), MomentAccumulator(1.0, "local")
    readings = Readings(np.arange(STEP_COUNT), generate_sites(kind, missing_rate=0.1)["south"].to_numpy())[:150]

    def run_site(should_restart):
        site, predictions = SiteLearner(model, accumulator, model.highest_order), []
        site.enqueue_readings(readings)
        while rows := site.take_rows(STEP_COUNT, 20):
            estimate = solve_moments(model, site.moments, 1, site.learned_until) if site.rows_used else None
            predictions.append(site.learn_rows(rows, estimate)[1].predictions)
            site.relinearize_rows(solve_moments(model, site.moments, 1, site.learned_until), settled=False)
            if should_restart:
                state, moments = unpack_state(pack_state(site.get_state())), site.moments
                site = SiteLearner(model, accumulator, state["order"])
                site.set_state(state, moments)
                site.enqueue_readings(readings[max(state["resume"], 0) :])
        return np.vstack(predictions), site.moments.scatter

    for uninterrupted, restarted in zip(run_site(False), run_site(True), strict=True):
        np.testing.assert_allclose(restarted, uninterrupted, rtol=1e-9)


@pytest.mark.system
@parametrize_kind
def test_up_equals_fit(kind, tmp_path):
    frames, path = generate_sites(kind, missing_rate=0.03), tmp_path / "network.toml"
    for name, frame in frames.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    path.write_text(
        "[model]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in get_model_keys(kind).items())
        + "[network]\nsteps_per_round = 10\ndeadline = 30\n"
        + "".join(f'[agents.{name}]\nsource = "{name}.csv"\n' for name in frames)
    )
    agents = run_cofit_json("up", path, "--port", 0)["agents"]
    expected = cofit.fit(path).agents
    assert_same_fit(agents, expected)
    for name, fitted in expected.items():
        assert agents[name]["rmse"] == pytest.approx(fitted["rmse"], rel=1e-9)
