"""How often the guard misclassifies, on seeded draws from the weather example, Beijing and heavy-tailed noise."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from cofit.agent.guard import Guard
from cofit.common.readings import Readings

from harness import print_table
from support.environment import ROOT

ROW_COUNT = 600
AIRPORTS = [pd.read_csv(path).iloc[:, 1:].to_numpy() for path in sorted(ROOT.glob("examples/weather/*.csv"))]
AIRPORTS[0] = np.where(AIRPORTS[0] > 1000, np.nan, AIRPORTS[0])  # the one real fault
STATIONS = [
    pd.read_csv(path).iloc[:, 5:].select_dtypes("number").to_numpy(float)
    for path in sorted(ROOT.parent.glob("shared/data/beijing/*.csv"))
]


def sample_segment(rng, tables):
    values = tables[rng.integers(len(tables))]
    return values[rng.integers(len(values) - ROW_COUNT) :][:ROW_COUNT].copy()


def draw_real_segment(rng):
    values = sample_segment(rng, AIRPORTS + STATIONS)
    return values[:, rng.permutation(values.shape[1])[: rng.integers(1, 4)]], []


def draw_heavy_tails(rng):
    noise = [rng.standard_t(2, (ROW_COUNT, 2)), rng.lognormal(0, 2, (ROW_COUNT, 2))][rng.integers(2)]
    return lfilter([1], [1, -rng.choice([0, 0.9, 1])], noise, axis=0), []


def draw_cauchy_noise(rng):
    return rng.standard_cauchy((ROW_COUNT, 2)), []


def create_fault_generator(value, starts, lengths, columns=3):
    def draw_trial(rng):
        values, start, column = sample_segment(rng, AIRPORTS), rng.integers(*starts), 2 - rng.integers(columns)
        steps = range(start, min(ROW_COUNT, start + rng.integers(*lengths)))
        values[steps, column] = value
        return values, [(step, column, value) for step in steps]

    return draw_trial


TRIALS = {
    "Real segments of 1 to 3 columns, unchanged": (4000, draw_real_segment),
    "Student t2 or lognormal noise (sigma 2): white, filtered or summed": (500, draw_heavy_tails),
    "Cauchy noise": (500, draw_cauchy_noise),
    "Weather with 1e30 once": (200, create_fault_generator(1e30, (0, ROW_COUNT), (1, 2))),
    "Weather with a run of -9999": (200, create_fault_generator(-9999, (0, ROW_COUNT), (1, ROW_COUNT))),
    "Weather with a wind of 1,048 mph once": (200, create_fault_generator(1048, (0, ROW_COUNT), (1, 2), columns=1)),
    "Weather with a run of -8888, from row 100 or later": (200, create_fault_generator(-8888, (100, 500), (2, 300))),
    "The same from one of the first 20 rows": (200, create_fault_generator(-8888, (0, 20), (2, 300))),
}


def count_wrong_draws(count, draw_trial, live):
    rng, wrong_count = np.random.default_rng(1), 0
    for _ in range(count):
        values, faults = draw_trial(rng)
        guard = Guard(1, values.shape[1] - 1, lagged=True, live=live)
        wrong_count += guard.screen_readings(Readings(np.arange(ROW_COUNT), values), ended=True)[1] != faults
    return str(wrong_count)


if __name__ == "__main__":
    print_table(
        [f"Trial of {ROW_COUNT} rows", "Draws", "Misclassified as a file", "Live"],
        (
            [
                name,
                f"{count:,}",
                count_wrong_draws(count, draw_trial, live=False),
                count_wrong_draws(count, draw_trial, live=True),
            ]
            for name, (count, draw_trial) in TRIALS.items()
        ),
    )
