"""The data types and options that `cofit.fit` accepts, and its errors for invalid ones."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import cofit

from support.textbook import assert_same_fit, fit_pooled, list_lags, simulate_site

SITES = simulate_site(2, 60, missing_rate=0.02)
MODEL = {"outputs": "y", "inputs": ["u", "v"], "order": 1}
EXPECTED = fit_pooled(SITES, ["y"], list_lags(y=[1], u=[1], v=[1]))
LONG_TABLE = pd.concat([frame.assign(station=name) for name, frame in SITES.items()]).sort_index(kind="stable")

TABLE_CONVERTERS = {
    "pandas": lambda frame: frame,
    "pandas with nullable dtypes": lambda frame: frame.convert_dtypes(),
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "records": lambda frame: frame.to_records(index=False),
    "lists": lambda frame: frame.to_dict("list"),
    "series": lambda frame: dict(frame.items()),
}


@pytest.fixture
def files(tmp_path):
    for name, frame in SITES.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    return [tmp_path / f"{name}.csv" for name in SITES]


@pytest.mark.parametrize("table_type", TABLE_CONVERTERS)
def test_fit_accepts_table_type(table_type):
    assert_same_fit(
        cofit.fit({name: TABLE_CONVERTERS[table_type](frame) for name, frame in SITES.items()}, **MODEL).agents,
        EXPECTED,
    )


@pytest.mark.parametrize("table_type", TABLE_CONVERTERS)
def test_site_column_splits_table(table_type):
    assert_same_fit(cofit.fit(TABLE_CONVERTERS[table_type](LONG_TABLE), site="station", **MODEL).agents, EXPECTED)


@pytest.mark.parametrize("labels", [(7, 8), (1.0, 2.5), (True, False)])
def test_site_column_accepts_non_string_values(labels):
    table = LONG_TABLE.assign(station=LONG_TABLE["station"].map(dict(zip(SITES, labels, strict=True))))
    agents = cofit.fit(table, site="station", **MODEL).agents
    assert_same_fit(dict(zip(SITES, agents.values(), strict=True)), EXPECTED)


def test_missing_site_value_creates_no_agent():
    table = pd.concat([LONG_TABLE, SITES["s0"][:3].assign(station=None)])
    assert_same_fit(cofit.fit(table, site="station", **MODEL).agents, EXPECTED)


def test_tuple_of_two_sites_is_not_parsed_as_xy_pair():
    for sites in (tuple(SITES.values()), tuple((frame[["u", "v"]], frame["y"]) for frame in SITES.values())):
        assert_same_fit(dict(zip(SITES, cofit.fit(sites, **MODEL).agents.values(), strict=True)), EXPECTED)


def test_fit_accepts_file_paths(files, tmp_path):
    LONG_TABLE.to_csv(tmp_path / "long.csv", index=False)
    for data in (
        [files],
        files,
        [dict(zip(SITES, map(str, files), strict=True))],
        [{"s0": files[0], "s1": SITES["s1"]}],
    ):
        assert_same_fit(cofit.fit(*data, **MODEL).agents, EXPECTED)
    assert_same_fit(cofit.fit(tmp_path / "long.csv", site="station", **MODEL).agents, EXPECTED)


def test_options_override_network_file(files, tmp_path):
    agents = "".join(f'[agents.{path.stem}]\nsource = "{path.name}"\n' for path in files)
    (tmp_path / "net.toml").write_text(f'[model]\noutputs = ["y"]\ninputs = ["u", "v"]\norder = 5\n{agents}')
    assert_same_fit(cofit.fit(tmp_path / "net.toml", order=np.int64(1)).agents, EXPECTED)


def test_fit_accepts_array_pairs():
    arrays = {name: (frame[["u", "v"]].to_numpy(), frame["y"].to_numpy()) for name, frame in SITES.items()}
    assert_same_fit(cofit.fit(arrays, **MODEL).agents, EXPECTED)
    assert list(cofit.fit(arrays, order=1).agents["s0"]["coefficients"]["y"]) == ["y[t-1]", "x0[t-1]", "x1[t-1]"]


@pytest.mark.parametrize("target", ["y", ["y"]])
def test_frame_pairs_preserve_column_names(target):
    pairs = {name: (frame[["u", "v"]], frame[target]) for name, frame in SITES.items()}
    assert_same_fit(cofit.fit(pairs, order=1).agents, EXPECTED)


def test_pairs_of_frames_are_matched_by_name():
    pairs = {"s0": (SITES["s0"][["u", "v"]], SITES["s0"]["y"]), "s1": (SITES["s1"][["v", "u"]], SITES["s1"]["y"])}
    assert_same_fit(cofit.fit(pairs, order=1).agents, EXPECTED)
    assert_same_fit(cofit.fit(pairs, **MODEL).agents, EXPECTED)


def test_fit_accepts_positional_x_and_y():
    x = np.random.default_rng(0).normal(size=(30, 2))
    agent = cofit.fit(x, x @ [2, 3], kind="linear").agents["site-1"]
    assert agent["coefficients"]["y"] == pytest.approx({"x0": 2, "x1": 3})


def test_result_is_serializable_and_inputs_are_not_mutated():
    frames = {name: frame.assign(u=frame["u"].mask(frame.index == 40, 1e30)) for name, frame in SITES.items()}
    original_frames, progress_calls = pickle.loads(pickle.dumps(frames)), []
    result = cofit.fit(frames, **MODEL, progress=lambda step, total: progress_calls.append((step, total)))
    assert json.loads(json.dumps(result, allow_nan=False)) == result == pickle.loads(pickle.dumps(result))
    assert "u[t-1]" in str(result) and progress_calls[-1] == (60, 60)
    assert all(frames[name].equals(original_frames[name]) for name in frames)


@pytest.mark.parametrize("forgetting", [1.0, 0.9])
@pytest.mark.parametrize("intercept", ["local", "shared", "none"])
def test_site_without_usable_rows_does_not_block_fit(caplog, intercept, forgetting):
    options = {"intercept": intercept, "forgetting": forgetting}
    agents = cofit.fit(SITES | {"short": SITES["s0"][:1]}, **MODEL, **options).agents
    assert agents.pop("short")["coefficients"]["y"] == pytest.approx(agents["s0"]["coefficients"]["y"])
    assert_same_fit(agents, fit_pooled(SITES, ["y"], list_lags(y=[1], u=[1], v=[1]), **options))
    assert "short has no usable row" in caplog.text


@pytest.mark.parametrize("row_count", [2, 3, 4, 8])
@pytest.mark.parametrize("order", [1, "auto"])
def test_minimal_row_count_produces_valid_json(row_count, order):
    result = cofit.fit(simulate_site(1, row_count), **MODEL | {"order": order})
    assert json.loads(json.dumps(result, allow_nan=False))["agents"]["s0"]["rows_used"] == row_count - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ordr": 2}, "did you mean 'order'"),
        ({"outputs": "z"}, "no column 'z'"),
        ({"outputs": []}, "outputs"),
        ({"inputs": ["u", "y"]}, "named twice"),
        ({"kind": "arma"}, "kind.*'arx'"),
        ({"kind": "fir", "inputs": []}, "at least one input"),
        ({"kind": "linear", "order": 3}, "1 to 2"),
        ({"order": 0}, "not an order"),
        ({"order": 2.5}, "order"),
        ({"order": "power:2"}, "exponent"),
        ({"order": "na=2"}, "na and nb"),
        ({"order": 10**9}, "limit"),
        ({"order": 100}, "no agent has a usable row"),
        ({"delay": [1, 2, 3]}, "3 delays for 2 inputs"),
        ({"delay": -1}, "delay"),
        ({"forgetting": 1.01}, "forgetting"),
        ({"forgetting": float("nan")}, "forgetting"),
        ({"beta": 0}, "beta"),
        ({"initial": 1.0}, "set `beta`"),
        ({"initial": {"y": {"u[t-2]": 1}}, "beta": 1}, "no 'u\\[t-2\\]'"),
        ({"initial": [1, 2, 3, 4], "beta": 1}, "at most 3 rows"),
        ({"horizon": "1h"}, "needs timestamps"),
        ({"horizon": 0}, "horizon"),
        ({"steps_per_round": 0}, "steps_per_round"),
        ({"site": "place"}, "no column 'place'"),
        ({"time": "when"}, "'when'"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(cofit.InputError, match=message):
        cofit.fit(SITES, **MODEL | options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("absent.csv", "absent.csv"),
        ("absent.toml", "absent.toml"),
        (["a/x.csv", "b/x.csv"], "both be agent 'x'"),
        ([], "no agents"),
        ({}, "no column"),
        (None, "can't fit a NoneType"),
        (np.ones((5, 3)), "can't fit a ndarray"),
        (SITES["s0"][:0], "no .*row"),
        (SITES["s0"].assign(y=np.nan), "'y'|usable row"),
        (SITES["s0"].assign(u=["1"] * 59 + ["high"]), "'high'"),
        ({"y": [1, 2, 3], "u": [1, 2], "v": [1, 2, 3]}, "one value for each row"),
        ((np.ones((5, 2)), np.ones(4)), "one value for each row"),
        ((np.ones((5, 3)), np.ones(5)), "2 name.* for 3 column"),
        ((np.ones((0, 2)), np.ones(0)), "no .*row"),
        (([[1, 2], [3]], [1, 2]), "differ in length"),
    ],
)
def test_invalid_data_raises_input_error(data, message):
    with pytest.raises(cofit.InputError, match=message):
        cofit.fit(data, **MODEL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[model]\noutputs = ["y"]\nforgeting = 0.9', "line 3, column 1.*did you mean 'forgetting'"),
        ('[model]\noutputs = ["y"]\ntopology = "ring"', r"line 3.*belongs under \[network\]"),
        ('[model]\noutputs = ["y"]\n\n[network]\nsettle = "maybe"', "line 5.*network.settle"),
        ('[model]\ninputs = ["u"]', "outputs.*required"),
        ("[model\n", "not valid TOML.*line 1"),
        ("", "required"),
        ('[model]\noutputs = ["y"]', "no agents"),
        ('[model]\noutputs = ["y"]\n[agents.a]', "agents.a: it has no source"),
    ],
)
def test_invalid_network_file_raises_input_error(tmp_path, text, message):
    (tmp_path / "network.toml").write_text(text)
    with pytest.raises(cofit.InputError, match=message):
        cofit.fit(tmp_path / "network.toml")
