"""Benchmarks of saved models: interval coverage on new data, detection of an outlying site, and throughput."""

import logging
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from statsmodels.tsa.api import SARIMAX

import cofit
from cofit.results.diagnosis import classify_sites

from harness import print_table
from support.environment import ROOT
from support.systems import ARMAX, ARX, BJ, OE

BEIJING_PATHS = sorted((ROOT.parent / "shared/data/beijing").glob("*.csv"))
RUN_COUNT = 60


def format_coverage(forecasts, truth):
    low, high = forecasts["low"][: len(truth)], forecasts["high"][: len(truth)]
    return f"{((low <= truth) & (truth <= high))[np.isfinite(low)].mean():.1%}"


def measure_simulated_coverage():
    rng = np.random.default_rng(0)
    for name, system, keys in [(item.kind, item, {}) for item in (ARX, ARMAX, OE, BJ)] + [
        ("arx, huber", ARX, {"loss": "huber"})
    ]:
        model = cofit.fit(system.generate_sites(1, agents=3, steps=3000), **system.get_model_keys() | keys).model
        test_data = system.generate_data(rng, 50_000)
        incomplete = test_data | {"y": np.where(rng.random(50_000) < 0.3, np.nan, test_data["y"])}
        runs = [model.predict({"rig0": test_data}, horizon=steps) for steps in (1, 12)]
        runs += [model.simulate({"rig0": test_data}), model.predict({"rig0": incomplete})]
        yield [name, *(format_coverage(forecasts, test_data["y"]) for forecasts in runs), "93 to 97%"]


def measure_beijing_coverage():
    frames = {path.stem.split("_")[2]: pd.read_csv(path) for path in BEIJING_PATHS}
    keys = {"outputs": "PM2.5", "inputs": ["WSPM", "DEWP"], "time": ["year", "month", "day", "hour"]}
    for horizon in (1, 6):
        model = cofit.fit({name: frame[:-8760] for name, frame in frames.items()}, horizon=horizon, **keys).model
        forecasts = pd.DataFrame(model.predict({name: frame[-8760:] for name, frame in frames.items()}))
        forecasts = forecasts.assign(
            last=forecasts.groupby("agent").actual.transform(lambda y, h=horizon: y.ffill().shift(h))
        ).dropna()
        errors = [
            f"{((forecasts.actual - forecasts[column]) ** 2).mean() ** 0.5:.1f}" for column in ("forecast", "last")
        ]
        yield [f"{horizon} h", f"{len(forecasts):,}", format_coverage(forecasts, forecasts.actual.to_numpy()), *errors]


def measure_outlier_detection():
    for title, gain, is_heterogeneous in [
        ("none", 1, False),
        ("none; noise and rows differ", 1, True),
        ("gain halved", 0.5, False),
    ]:
        counts = Counter()
        for seed in range(RUN_COUNT):
            rng = np.random.default_rng(seed)
            sizes = (
                zip(10 ** rng.uniform(-0.7, 0.7, 6), rng.integers(40, 600, 6), strict=True)
                if is_heterogeneous
                else [(1, 400)] * 6
            )
            sites = {
                f"s{index}": replace(
                    ARX, noise=noise, b=tuple(b * (1 if index else gain) for b in ARX.b)
                ).generate_data(rng, row_count)
                for index, (noise, row_count) in enumerate(sizes)
            }
            result = cofit.fit(sites, **ARX.get_model_keys(), steps_per_round=600)
            for name, classification in classify_sites(result.to_document().agents, "y", 1.0).items():
                counts[name == "s0" and gain != 1, classification.standing] += 1
        normal_count = RUN_COUNT * (6 if gain == 1 else 5)
        detected = f"{counts[True, 'stands out']} of {RUN_COUNT}" if gain != 1 else "-"
        yield [
            title,
            detected,
            *(f"{counts[False, standing]} of {normal_count}" for standing in ("stands out", "differs")),
        ]


def measure_throughput():
    model, rng = cofit.fit(ARMAX.generate_sites(1, 1, 3000), **ARMAX.get_model_keys()).model, np.random.default_rng(2)
    for title, missing_fraction in (("complete", 0), ("0.1% missing", 0.001), ("10% missing", 0.1)):
        test_data = ARMAX.generate_data(rng, 100_000)
        test_data["y"][rng.random(100_000) < missing_fraction] = np.nan

        def run_statsmodels(test_data=test_data):
            reference = SARIMAX(
                test_data["y"], np.c_[np.roll(test_data["u"], 1), np.roll(test_data["u"], 2)], order=(2, 0, 2)
            )
            return reference.filter([1, 0.5, 1.5, -0.7, -1, 0.2, 1], cov_type="none").get_prediction().conf_int()

        seconds = []
        for task in (lambda test_data=test_data: model.predict(test_data), run_statsmodels):
            start = time.process_time()
            task()
            seconds.append(time.process_time() - start)
        yield [title, *(f"{100_000 / item:,.0f}" for item in seconds), "no target"]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print_table(
        ["95% intervals on new data", "1 step", "12 steps", "free run", "30% missing", "target"],
        measure_simulated_coverage(),
    )
    if BEIJING_PATHS:
        print_table(
            ["Beijing's fourth year", "forecasts", "covered", "RMSE", "last reading"], measure_beijing_coverage()
        )
    print_table(
        ["odd site of 6", "it stands out", "another stands out", "another differs"], measure_outlier_detection()
    )
    print_table(["predict, armax", "cofit, rows/s", "statsmodels SARIMAX, rows/s", "target"], measure_throughput())
