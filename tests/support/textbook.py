"""A reference implementation of pooled least squares in pandas. It shares no code with cofit."""

import numpy as np
import pandas as pd


def simulate_site(sites=3, steps=300, seed=0, missing_rate=0.0):
    """Return a frame per site, with offsets, whose outputs y and w depend on their lags and the inputs u and v."""
    rng = np.random.default_rng(seed)
    frames = {}
    for site in range(sites):
        data = rng.normal(size=(steps if np.isscalar(steps) else steps[site], 4))
        for t in range(2, len(data)):
            data[t, 0] += data[t - 1] @ [0.6, 0.1, 1.0, -0.5] + data[t - 2] @ [-0.3, 0, 0.7, 0]
            data[t, 1] += data[t - 1] @ [0.2, 0.4, 0, 0.8]
        data += rng.normal(size=4)
        data[rng.random(data.shape) < missing_rate] = np.nan
        frames[f"s{site}"] = pd.DataFrame(data, columns=["y", "w", "u", "v"])
    return frames


def list_lags(**lags_by_column):
    """Return {cofit's term name: (column, lag)} for `lags_by_column`."""
    return {
        f"{column}[t-{lag}]" if lag else f"{column}[t]": (column, lag)
        for column, lags in lags_by_column.items()
        for lag in lags
    }


def build_design_matrix(frame, outputs, terms, gaps="drop"):
    """Return the usable rows of `frame`, indexed by step, with the columns `outputs` followed by `terms`."""
    if gaps == "hold":  # Valid only for delay 1 and horizon 1.
        filled = frame.ffill().bfill()
        shifted = {name: filled[c].shift(lag, fill_value=filled[c].iloc[0]) for name, (c, lag) in terms.items()}
        has_started = frame[list({column for column, _ in terms.values()})].ffill().shift().notna().all(axis=1)
        usable = has_started & frame[outputs].shift().notna().all(axis=1)
        return frame[outputs].assign(**shifted)[usable].dropna()
    shifted = pd.DataFrame({name: frame[column].shift(lag) for name, (column, lag) in terms.items()})
    return frame[outputs].join(shifted.fillna(0.0) if gaps == "zero" else shifted).dropna()


def fit_pooled(frames, outputs, terms, gaps="drop", intercept="local", forgetting=1.0, beta=None, initial=0.0):
    """Return each agent's expected coefficients, intercept and row count for the pooled fit to `frames`."""
    rows = pd.concat({name: build_design_matrix(frame, outputs, terms, gaps) for name, frame in frames.items()})
    sites, steps = (rows.index.get_level_values(level).to_numpy() for level in (0, 1))
    end_step = max(frame.index[-1] for frame in frames.values()) + 1
    intercept_designs = {
        "local": np.eye(len(frames)),
        "shared": np.ones((len(frames), 1)),
        "none": np.zeros((len(frames), 1)),
    }
    intercept_rows = dict(zip(frames, intercept_designs[intercept], strict=True))
    sqrt_weights = np.sqrt(forgetting ** (end_step - 1.0 - steps))[:, None]
    x, y = (
        np.c_[rows[list(terms)], [intercept_rows[site] for site in sites]] * sqrt_weights,
        rows[outputs].to_numpy() * sqrt_weights,
    )
    if beta:
        sqrt_precision = np.sqrt(len(frames) * forgetting**end_step / beta)
        x = np.r_[x, sqrt_precision * np.eye(len(terms), x.shape[1])]
        y = np.r_[y, sqrt_precision * np.broadcast_to(initial, (len(terms), len(outputs)))]
    slopes, offsets = np.split(np.linalg.lstsq(x, y)[0], [len(terms)])
    return {
        name: {
            "coefficients": pd.DataFrame(slopes, list(terms), outputs).to_dict(),
            "intercept": dict(zip(outputs, intercept_rows[name] @ offsets, strict=True)),
            "rows_used": int((sites == name).sum()),
        }
        for name in frames
    }


def assert_same_fit(agents, expected, tolerance=1e-9):
    assert agents.keys() == expected.keys()
    for name, expected_agent in expected.items():
        actual_agent = agents[name]
        assert actual_agent["rows_used"] == expected_agent["rows_used"]
        for output, terms in expected_agent["coefficients"].items():
            assert actual_agent["coefficients"][output].keys() == terms.keys()
            np.testing.assert_allclose(
                [actual_agent["intercept"][output], *(actual_agent["coefficients"][output][term] for term in terms)],
                [expected_agent["intercept"][output], *terms.values()],
                rtol=tolerance,
                atol=tolerance,
            )
