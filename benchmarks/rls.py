"""Compares cofit.RLS with other libraries, in rows per CPU second with one BLAS thread. Requires the extra `bench`.

Each `prepare_` function returns a run that starts from an empty model and predicts every row. Runs are interleaved,
and the fastest of each is reported.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = "1"

import time
from importlib.util import find_spec

import numpy as np

from cofit.estimators.rls import RLS

TARGET_SPEEDUP = 2.0
REPEAT_COUNT = 5


def prepare_cofit_arrays(x, y, **options):
    def run():
        model = RLS(**options)
        model.update(x, y)
        return model.coef_

    return run


def prepare_cofit_rows(x, y, **options):
    def run():
        model = RLS(**options)
        for row, value in zip(x, y, strict=True):
            model.update(row, value)
        return model.coef_

    return run


def prepare_polars_ds(x, y):
    import polars
    import polars_ds

    frame = polars.DataFrame(x).with_columns(y=y)
    query = polars_ds.recursive_lin_reg(*frame.columns[:-1], target="y", start_with=2 * x.shape[1])
    return lambda: frame.select(query).item(-1, 0)["coeffs"]


def prepare_polars_online(x, y):
    import polars
    import polars_online

    frame = polars.DataFrame(x).with_columns(y=y)
    keys = {"half_life": float("inf"), "delta": 1e-3, "fit_intercept": False}
    specs = [polars_online.spec.rls("fit", targets=["y"], features=frame.columns[:-1], **keys)]
    return lambda: frame.online.fit_predict(specs).item(-1, "fit")["coef"]


def prepare_pyroomacoustics(x, y, forgetting=1.0):
    from pyroomacoustics.adaptive import RLS as Filter

    def run():
        model = Filter(x.shape[1], lmbd=forgetting, delta=1e-3, dtype=np.float64)
        for sample, value in zip(x[:, 0], y, strict=True):  # It accepts only a delay line, which x is.
            model.update(sample, value)
        return model.w

    return run


def prepare_padasip(x, y, forgetting=1.0):
    from padasip.filters import FilterRLS

    def run():
        model = FilterRLS(x.shape[1], mu=forgetting, w="zeros")
        for row, value in zip(x, y, strict=True):
            model.adapt(value, row)
        return model.w

    return run


def prepare_river(x, y, forgetting=1.0):
    from river.linear_model import BayesianLinearRegression

    rows = [dict(enumerate(row)) for row in x.tolist()]

    def run():
        model = BayesianLinearRegression(alpha=1e-3, smoothing=forgetting if forgetting < 1 else None)
        for row, value in zip(rows, y, strict=True):
            model.predict_one(row)
            model.learn_one(row, value)
        return [model.predict_one(dict(enumerate(unit))) for unit in np.eye(x.shape[1]).tolist()]

    return run


def get_package_name(peer):
    return peer.__name__.removeprefix("prepare_")


def generate_delay_line(row_count, term_count, zero_history):
    """Return (x, y, coefficients) of an FIR system. With `zero_history`, the first rows are nearly singular."""
    random = np.random.default_rng(term_count)
    history = np.zeros(term_count - 1) if zero_history else np.random.default_rng(0).normal(size=term_count - 1)
    signal = np.concatenate([history, random.normal(size=row_count)])
    x = np.ascontiguousarray(np.lib.stride_tricks.sliding_window_view(signal, term_count)[:, ::-1])
    true_coefficients = random.normal(size=term_count)
    return x, x @ true_coefficients + 0.01 * random.normal(size=row_count), true_coefficients


def compare_rates(label, row_count, term_count, prepare_cofit, peers, zero_history=True, **options):
    x, y, true_coefficients = generate_delay_line(row_count, term_count, zero_history)
    runs = {prepare_cofit: (row_count, prepare_cofit(x, y, **options))}
    for peer in peers:
        if find_spec(get_package_name(peer)):
            # These two are slow and have no setup cost, so fewer rows suffice.
            timed_row_count = min(row_count, 500) if peer in (prepare_padasip, prepare_river) else row_count
            runs[peer] = timed_row_count, peer(x[:timed_row_count], y[:timed_row_count], **options)
    rates, diverged = dict.fromkeys(runs, 0.0), set()
    for _ in range(REPEAT_COUNT):
        for implementation, (timed_row_count, run) in runs.items():
            start = time.process_time()
            with np.errstate(all="ignore"):
                coefficients = run()
            rates[implementation] = max(rates[implementation], timed_row_count / (time.process_time() - start))
            if not np.allclose(coefficients, true_coefficients, atol=0.05):
                diverged.add(implementation)
    assert prepare_cofit not in diverged, "cofit did not learn the model"
    rate = rates.pop(prepare_cofit)
    formatted_rates = {peer: f"{rates[peer]:,.0f}" + " (diverged)" * (peer in diverged) for peer in rates}
    peer_summary = ", ".join(f"{get_package_name(peer)} {formatted_rates.get(peer, 'absent')}" for peer in peers)
    ratio = rate / max(rates.values()) if rates else None
    verdict = "not compared" if ratio is None else f"{ratio:.1f}x, {'met' if ratio >= TARGET_SPEEDUP else 'missed'}"
    print(f"| {label} | {row_count:,} | {term_count} | {rate:,.0f} | {peer_summary} | {verdict} |", flush=True)


def main():
    print(f"| RLS.update | Rows | Terms | cofit, rows/s | Peers, rows/s | Target {TARGET_SPEEDUP:g}x |")
    print("|---|--:|--:|--:|---|---|")
    for row_count, zero_history in ((100_000, True), (2_000, True), (2_000, False)):
        for term_count in (8, 32, 128):
            label = "arrays" if zero_history else "arrays, from mid-signal"
            compare_rates(
                label,
                row_count,
                term_count,
                prepare_cofit_arrays,
                [prepare_polars_ds, prepare_polars_online],
                zero_history,
            )
    for term_count in (8, 32, 128):
        compare_rates(
            "row by row",
            20_000,
            term_count,
            prepare_cofit_rows,
            [prepare_pyroomacoustics, prepare_padasip, prepare_river],
        )
    for label, prepare_cofit in (("arrays", prepare_cofit_arrays), ("row by row", prepare_cofit_rows)):
        compare_rates(
            f"{label}, forgetting 0.99",
            20_000,
            8,
            prepare_cofit,
            [prepare_pyroomacoustics, prepare_padasip, prepare_river],
            forgetting=0.99,
        )


if __name__ == "__main__":
    main()
