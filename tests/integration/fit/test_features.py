"""kind = "features", the paper's Example 2.2, in `fit` and `up`."""

import numpy as np
import pytest

import cofit
from cofit.common.config.layer import load_hidden_layer
from cofit.study import run

from support.literal_algorithm import compute_distance
from support.processes import run_cofit_json

STEP_COUNT = 400
LAYER = np.array([[1.5, -0.5, 0.25], [-0.75, 2.0, -1.0], [0.5, 0.5, 0.125], [2.0, 1.0, 1.5]])
ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: x * (x > 0), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
MODEL = {"outputs": "y", "inputs": ["a", "b"], "kind": "features"}


@pytest.fixture(scope="module")
def readings():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (3, STEP_COUNT, 2))
    return np.dstack([np.sin(2 * x[..., 0]) * x[..., 1] + 0.05 * rng.normal(size=(3, STEP_COUNT)), x])


def fit_coefficients(readings, **keys):
    sites = {f"s{i}": dict(zip("yab", site_readings.T, strict=True)) for i, site_readings in enumerate(readings)}
    agents = cofit.fit(sites, **MODEL | keys).agents.values()
    return np.array([list(agent["coefficients"]["y"].values()) for agent in agents])


def solve_least_squares(readings, layer, activation="tanh"):
    """Return the pooled fit on the hidden units, with an intercept per site, repeated for each site."""
    units = ACTIVATIONS[activation](np.vstack(readings)[:, 1:] @ layer[:, :2].T + layer[:, 2])
    design = np.hstack([units, np.repeat(np.eye(3), STEP_COUNT, axis=0)])
    return np.tile(np.linalg.lstsq(design, readings[..., 0].ravel())[0][: len(layer)], (3, 1))


@pytest.mark.parametrize(("file", "activation"), [("w.csv", "tanh"), ("w.npy", "relu"), ("w.csv", "sigmoid")])
def test_custom_layer_gives_least_squares_on_its_units(readings, tmp_path, file, activation):
    np.savetxt(tmp_path / "w.csv", LAYER, delimiter=",", newline="\r\n", encoding="utf-8-sig")
    np.save(tmp_path / "w.npy", LAYER)
    coefficients = fit_coefficients(readings, layer=tmp_path / file, activation=activation, order="power:0.5")
    np.testing.assert_allclose(coefficients, solve_least_squares(readings, LAYER, activation), atol=1e-8)


@pytest.mark.parametrize("text", ["1,2\n3,4", "# w, b\n1 2\n3  4\n", "1;2;\n \n3;4;\n;;\n", '"1"\t"2"\r\n3\t4\r\n'])
def test_layer_file_accepts_common_delimiters(tmp_path, text):
    (tmp_path / "w.csv").write_text(text)
    assert load_hidden_layer({"layer": "w.csv"}, tmp_path) == {"layer": [[1, 2], [3, 4]]}


@pytest.mark.parametrize("text", ["#N/A,2\n3,4", "1,2\n3,\n", "1,5;2\n3;4", ""])
def test_layer_with_a_missing_value_is_rejected(tmp_path, text):
    (tmp_path / "w.csv").write_text(text)
    with pytest.raises(cofit.InputError, match="a row for each unit"):
        load_hidden_layer({"layer": "w.csv"}, tmp_path)


def test_seeded_layer_keeps_its_first_units_as_the_order_grows(readings):
    seeded_layer = np.random.RandomState(5).standard_normal((20, 3)) * [2**0.5, 2**0.5, 1]
    for order, units in (("power:0.4", 10), (4, 4)):
        coefficients = fit_coefficients(readings, seed=5, order=order, capacity=2)
        np.testing.assert_allclose(coefficients, solve_least_squares(readings, seeded_layer[:units]), atol=1e-7)


def test_ranges_rescale_the_inputs(readings):
    pascals = readings * [1, 2000, 1] + [0, 101_000, 0]
    np.testing.assert_allclose(
        fit_coefficients(pascals, order=5, ranges={"a": [99_000, 103_000]}), fit_coefficients(readings, order=5)
    )
    with pytest.raises(cofit.InputError, match="give its range"):
        fit_coefficients(pascals, order=5)


def test_study_layer_path_is_relative_to_the_study_file(tmp_path):
    np.savetxt(tmp_path / "w.csv", LAYER, delimiter=",")
    (tmp_path / "own.toml").write_text('layer = "w.csv"\nnoise = 0\nbeta = 1e9\n[truth]\nh = [1, -2, 3, 0.5]\n')
    outcome = run("neural", tmp_path / "own.toml", steps=100, repeats=1)
    assert outcome["settings"]["layer"] == LAYER.tolist()
    assert outcome.last("weight_error") < 1e-10


@pytest.mark.system
@pytest.mark.parametrize("layer", ["seed = 5", 'layer = "w.csv"'])
def test_up_equals_fit(readings, tmp_path, layer):
    np.savetxt(tmp_path / "w.csv", LAYER, delimiter=",")
    text = f'[model]\noutputs = ["y"]\ninputs = ["a", "b"]\nkind = "features"\norder = "power:0.4"\n{layer}\n'
    text += "[network]\ncapacity = 2\n"
    for i, site_readings in enumerate(readings):
        np.savetxt(tmp_path / f"s{i}.csv", site_readings, "%.17g", ",", header="y,a,b", comments="")
        text += f'[agents.s{i}]\nsource = "s{i}.csv"\n'
    (path := tmp_path / "network.toml").write_text(text)
    expected = {name: agent["coefficients"] for name, agent in cofit.fit(path).agents.items()}
    assert (
        compute_distance(run_cofit_json("up", path, "--port", 0, "--state", tmp_path / "state")["agents"], expected)
        < 1e-8
    )
