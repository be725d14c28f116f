"""The guard sets aside sensor faults, and no real value."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from cofit.agent.guard import Guard, SetAside
from cofit.agent.guard.stream import MAX_INITIAL_ROWS
from cofit.common.readings import Readings
from cofit.common.storage.packing import pack_state, unpack_state

from support.environment import ROOT, get_shared_path

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROW_COUNT = 600
T = np.arange(ROW_COUNT)
UNIT_CONVERSIONS = [(1, 0), (1e-6, 0), (1e6, 0), (1, 1e5)]


def find_faults(values, *, outputs=1, lagged=True, live=False, batch_size=4096, steps=None):
    """Return the values that are set aside, and assert that all other values pass unchanged."""
    values = np.array(values, float).reshape(len(values), -1)
    values.flags.writeable = False
    readings = Readings(np.arange(len(values)) if steps is None else steps, values)
    guard = Guard(outputs, values.shape[1] - outputs, lagged=lagged, live=live)
    results = [
        guard.screen_readings(readings[index : index + batch_size], ended=False)
        for index in range(0, len(values), batch_size)
    ]
    assert sum(len(rows) for rows, _ in results) >= len(values) - MAX_INITIAL_ROWS[live]
    results.append(guard.screen_readings(readings[:0], ended=True))
    faults = [item for _, items in results for item in items]
    expected = values.copy()
    for step, column, value in faults:
        row = readings.steps.searchsorted(step)
        assert value == values[row, column]
        expected[row, column] = np.nan
    assert np.array_equal(np.concatenate([rows.steps for rows, _ in results]), readings.steps)
    assert np.array_equal(np.concatenate([rows.values for rows, _ in results]), expected, equal_nan=True)
    return faults


def simulate_plant(rng, u, noise=0.1):
    """Return the output and the input `u` of a first-order system, as columns."""
    return np.c_[lfilter([0, 0.5], [1, -0.7], u) + lfilter([1], [1, -0.7], rng.normal(0, noise, len(u))), u]


def read_weather(airport):
    return pd.read_csv(ROOT / "examples/weather" / f"{airport}.csv")[["temp", "dewp", "wind_speed"]].to_numpy(copy=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("value", [1e30, -1e300, -9999.0])
@pytest.mark.parametrize(
    ("start", "stop"), [(0, 1), (1, 2), (0, 5), (0, 400), (7, 300), (300, 301), (300, 600), (599, 600), (0, 600)]
)
def test_sentinel_values_are_set_aside(rng, value, start, stop):
    for columns in [[0], [1], [0, 1]]:
        for lagged in [True, False]:
            values = simulate_plant(rng, rng.normal(size=ROW_COUNT))
            values[start:stop, columns] = value
            expected = [(t, c, value) for t in range(start, stop) for c in columns]
            assert find_faults(values, lagged=lagged) == find_faults(values, lagged=lagged, live=True) == expected


@pytest.mark.parametrize("value", [1e30, -9999.0])
def test_faults_are_found_in_flat_wide_and_short_columns(rng, value):
    for column in [np.zeros(ROW_COUNT), rng.uniform(100, 1e6, ROW_COUNT), np.array([1.0, 2.0, 4.0])]:
        for index in [0, len(column) - 1]:
            assert find_faults(np.where(np.arange(len(column)) == index, value, column)) == [(index, 0, value)]


def test_one_fault_does_not_corroborate_another(rng):
    values = simulate_plant(rng, rng.normal(size=ROW_COUNT))
    faults = [(0, 0, -9999), (1, 0, -99999), (2, 0, 1e30), (300, 1, 5e3), (301, 0, 1e30), (302, 0, -9999)]
    for step, column, value in faults:
        values[step, column] = value
    assert find_faults(values) == faults


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize(("start", "stop"), [(0, 1), (20, 21), (300, 301), (300, 310), (300, 500)])
@pytest.mark.parametrize("value", [-8888.0, 1e12])
def test_uncorroborated_spikes_and_stuck_runs_are_set_aside(rng, column, start, stop, value):
    values = simulate_plant(rng, rng.normal(size=ROW_COUNT))
    values[start:stop, column] = value
    assert find_faults(values) == find_faults(values, live=True) == [(t, column, value) for t in range(start, stop)]


@pytest.mark.parametrize("column", [0, 1, 2])
@pytest.mark.parametrize(("start", "stop"), [(0, 20), (0, 900), (1, 200), (5, 25), (20, 80), (300, 400), (300, 2000)])
def test_a_sensor_stuck_at_an_unknown_code_is_set_aside(column, start, stop):
    values = read_weather("JFK")[:2000]
    values[start:stop, column] = -8888
    assert find_faults(values) == [(t, column, -8888) for t in range(start, stop)]


@pytest.mark.parametrize("column", [0, 1])
def test_a_sensor_that_starts_up_with_zero_is_set_aside(column):
    values = read_weather("JFK")[:ROW_COUNT] + 1e4
    values[0, column] = 0
    assert find_faults(values) == find_faults(values, live=True) == [(0, column, 0)]


@pytest.mark.parametrize("pole", [0, 0.7, 0.95])
def test_experiments_that_begin_with_a_step_are_retained(rng, pole):
    jitter = rng.normal(0, 0.01, ROW_COUNT)
    switched = [np.repeat(rng.random(ROW_COUNT) < 0.5, dwell)[:ROW_COUNT] for dwell in (1, 5, 40)]
    for is_on in [T < 1, T < 20, T < 200, T >= 0, T >= 1, T >= 2, *switched]:
        for u in [np.where(is_on, 100, jitter), is_on * (100 + jitter)]:
            y = lfilter([0, 1 - pole], [1, -pole], u) + lfilter([0.1], [1, -pole], rng.normal(size=ROW_COUNT))
            assert find_faults(np.c_[y, u]) == []


@pytest.mark.parametrize("lagged", [True, False])
def test_the_same_extreme_input_is_retained_if_the_output_responds(rng, lagged):
    u = np.where(T == 300, 500, rng.normal(size=ROW_COUNT))
    values = simulate_plant(rng, u) if lagged else np.c_[2 * u + rng.normal(size=ROW_COUNT), u]
    assert find_faults(values, lagged=lagged) == []
    values[300:, 0] = values[:300, 0]
    assert find_faults(values, lagged=lagged) == [(300, 1, 500)]


def test_a_jump_across_a_gap_is_no_response(rng):
    values = np.c_[T - 150 * (T > 300), rng.normal(size=ROW_COUNT)]
    values[300, 1] = 500
    assert find_faults(values) == []
    assert find_faults(values, steps=T + 10**12 * (T > 300)) == [(300, 1, 500)]


@pytest.mark.parametrize("batch_size", [1, 4096])
def test_only_the_1048_mph_wind_is_set_aside_from_the_weather_example(batch_size):
    assert [(column, round(value)) for _, column, value in find_faults(read_weather("EWR"), batch_size=batch_size)] == [
        (2, 1048)
    ]
    assert (
        find_faults(read_weather("JFK"), batch_size=batch_size)
        == find_faults(read_weather("LGA"), batch_size=batch_size, live=True)
        == []
    )


def test_the_wind_is_found_first_last_and_as_an_output():
    values = read_weather("EWR")
    index = np.nanargmax(values[:, 2])
    for part in [values[index:], values[index - 1 :], values[index - 5 :], values[index - 100 :], values[: index + 1]]:
        for lagged in [True, False]:
            for columns in [part, part[:, ::-1]]:
                assert [round(item.value) for item in find_faults(columns, lagged=lagged)] == [1048]


def test_no_beijing_value_is_set_aside():
    files = sorted(get_shared_path("data/beijing").glob("*.csv"))
    assert len(files) == 12
    for file in files:
        values = pd.read_csv(file).select_dtypes("number").to_numpy(float)
        for scale, offset in UNIT_CONVERSIONS:
            assert find_faults(values * scale + offset) == []
        # A lone output is the hardest case, since no other column can explain its extremes.
        for column in values.T:
            assert find_faults(column) == []


def test_only_two_sensor_faults_are_set_aside_from_the_other_reference_data():
    data = get_shared_path("data")
    air = pd.read_csv(data / "airquality_uci/AirQualityUCI.csv", sep=";", decimal=",").iloc[:, 2:15]
    tables = [
        air.mask(air == -200),
        pd.read_csv(data / "sysid/gas-furnace.csv"),
        np.loadtxt(data / "sysid/dryer.dat"),
        pd.read_csv(data / "loggers/44013.txt", sep=r"\s+", skiprows=[1], na_values="MM")[::-1],
        pd.read_csv(data / "loggers/U23-001_HOBOware.csv", skiprows=1).iloc[:, 2:6],
        pd.read_csv(data / "loggers/Station_Daily.dat", skiprows=[0, 2, 3], na_values="NAN").select_dtypes("number"),
        *(np.loadtxt(file, skiprows=1) for file in data.glob("wsn_suthaharan/*.txt")),
    ]
    assert len(tables) == 10
    faults = [fault for table in tables for column in np.array(table, float).T for fault in find_faults(column)]
    # The buoy's water is at 7.6 degrees before and after, and the station's barometer reads 717 to 738 mmHg otherwise.
    assert faults == [(1428, 0, 14.1), (29, 0, 450)]


def test_no_nist_value_is_set_aside_in_any_row_order(rng):
    files = sorted(get_shared_path("data/nist_strd").glob("*.dat"))
    assert len(files) == 11
    for file in files:
        values = np.loadtxt(file, skiprows=60)
        if values.shape[1] == 2:
            values = np.c_[values, values[:, 1:] ** np.arange(2, 11 if file.stem == "Filip" else 6)]
        for rows in [values, values[::-1], *(rng.permutation(values) for _ in range(3))]:
            assert find_faults(rows, lagged=False) == []


def generate_prbs(rng, rows=ROW_COUNT):
    return np.repeat(rng.choice([-1.0, 1.0], rows), 40)[:rows]


def generate_outliers(rng):
    return (rng.random(ROW_COUNT) < 0.05) * rng.uniform(10, 50, ROW_COUNT) * rng.choice([-1, 1], ROW_COUNT)


CLEAN_SIGNALS = {
    "step": lambda rng, index: simulate_plant(rng, 1.0 * (index <= T), noise=1e-3),
    "step from noise": lambda rng, index: simulate_plant(
        rng, np.where(index <= T, 100, rng.normal(0, 0.01, ROW_COUNT))
    ),
    "first pulse": lambda rng, index: simulate_plant(rng, 1.0 * (index == T), noise=1e-4),
    "pulse from jitter, lost in noise": lambda rng, index: simulate_plant(
        rng, (index == T) + rng.normal(0, 1e-9, ROW_COUNT), noise=1
    ),
    "pulse from noise": lambda rng, index: simulate_plant(rng, 10 * (index == T) + rng.normal(0, 0.01, ROW_COUNT)),
    "level shift": lambda rng, index: rng.normal(size=ROW_COUNT) + 1000 * (index <= T),
    "decaying shock": lambda rng, index: lfilter([100], [1, -0.5], index == T) + rng.normal(0, 0.01, ROW_COUNT),
    "student t3": lambda rng, index: rng.standard_t(3, ROW_COUNT),
    "lognormal": lambda rng, index: rng.lognormal(0, 1.5, ROW_COUNT),
    "random walk": lambda rng, index: rng.normal(size=ROW_COUNT).cumsum(),
    "growth past 1e30": lambda rng, index: 1.2**T * rng.normal(1, 0.1, ROW_COUNT),
    "molecule counts": lambda rng, index: rng.normal(6e23, 1e22, ROW_COUNT),
    "counter through a code": lambda rng, index: T - index - 9999,
    "prbs": lambda rng, index: simulate_plant(rng, generate_prbs(rng)),
    "moderate outliers": lambda rng, index: rng.normal(size=ROW_COUNT) + generate_outliers(rng),
    "showers": lambda rng, index: np.round(
        (rng.random(ROW_COUNT) < 0.03) * 3 * rng.exponential(size=ROW_COUNT) ** 2, 1
    ),
    "few rows": lambda rng, index: rng.lognormal(size=(1 + index % 7, 3)),
}


@pytest.mark.parametrize("kind", CLEAN_SIGNALS)
def test_real_extremes_are_retained_in_any_units(rng, kind):
    for index in [2, 5, 17, 40, 100, 300, 590]:
        values = CLEAN_SIGNALS[kind](rng, index)
        for scale, offset in UNIT_CONVERSIONS:
            assert find_faults(values * scale + offset) == []
        assert find_faults(values, live=True) == []


@pytest.mark.parametrize(("level", "jitter"), [(0, 0), (1, 0), (0, 1e-9), (1, 1e-9)])
@pytest.mark.parametrize("lead_in", [0, 500])
def test_an_input_that_resumes_after_a_constant_period_is_retained(rng, level, jitter, lead_in):
    for resumed in [rng.normal(size=200), generate_prbs(rng, 200)]:
        u = np.r_[rng.normal(size=lead_in), rng.normal(level, jitter, 50_000), resumed]
        assert find_faults(simulate_plant(rng, u)) == []


def test_sentinels_and_step_inputs_are_not_buffered_after_the_first_fit(rng):
    values = simulate_plant(rng, 1.0 * (T >= 300))
    values[400:450, 0] = -9999
    values[500, 1] = 1e30
    readings, guard = Readings(T, values), Guard(1, 1, lagged=True)
    guard.screen_readings(readings[:50], ended=False)
    for t in range(50, ROW_COUNT):
        rows, faults = guard.screen_readings(readings[t : t + 1], ended=False)
        assert rows.steps.tolist() == [t]
        assert len(faults) == (400 <= t < 450 or t == 500)
    assert len(pack_state(guard.get_state())) < 8000


@pytest.mark.parametrize("seed", range(60))
def test_neither_batching_nor_restarts_change_the_result(seed):
    rng = np.random.default_rng(seed)
    count, columns, lagged = rng.integers(1, 700), rng.integers(1, 4), bool(seed % 3)
    values = rng.standard_t(2, (count, columns)) * 10.0 ** rng.choice([-320, -9, 0, 0, 0, 30, 149])
    for index in rng.integers(count, size=8):
        fault = rng.choice([np.nan, 0, 1e30, 1.7e308, -1.7e308, 9e149, -9999, -8888, 1e4])
        values[index : index + rng.choice([1, 1, 3, 50, 300]), rng.integers(columns)] = fault
    readings = Readings(rng.choice([1, 1, 1, 1, 10**15], count).cumsum(), values)
    faults: list[SetAside] = []
    state, index = None, 0
    while index < count:
        size = rng.choice([0, 1, 1, 7, 60])
        guard = Guard(1, columns - 1, lagged=lagged, live=bool(seed % 2), state=state)
        faults += guard.screen_readings(readings[index : index + size], ended=index + size >= count)[1]
        state, index = unpack_state(pack_state(guard.get_state())), index + size
    assert faults == find_faults(values, lagged=lagged, live=bool(seed % 2), steps=readings.steps)


def simulate_room(rng, power_profile):
    """Return the columns of temp = 0.8 temp[t-1] + 0.002 power[t-1] + 3 + noise(0.1)."""
    power = {
        "white": rng.normal(500, 300, ROW_COUNT),
        "smooth": 500 + lfilter([60], [1, -0.97], rng.normal(size=ROW_COUNT)),
        "switched": 1000.0 * (T // 15 % 3 == 0),
    }[power_profile]
    temperature = 20 + lfilter([0, 0.002], [1, -0.8], power - 500) + lfilter([0.1], [1, -0.8], rng.normal(size=len(T)))
    return np.c_[temperature, power]


FAULT_PATTERNS = {
    "both columns": [(6553.5, 65535)],
    "four garbage outputs": [(119.5, None), (-40, None), (850, None), (-7, None)],
    "four garbage inputs": [(None, 65535), (None, -3e4), (None, 9e4), (None, 2e4)],
    "85": [(85, None)],
    "stuck output": [(-8888, None)] * 60,
    "stuck input": [(None, -8888)] * 60,
    "both stuck": [(-8888, -8888)] * 60,
}


def inject_fault(values, pattern, start):
    """Write `pattern` into `values` from row `start` on, and return the expected faults."""
    cells = [(start + row, column, value) for row, pair in enumerate(pattern) for column, value in enumerate(pair)]
    cells = [cell for cell in cells if cell[2] is not None]
    for row, column, value in cells:
        values[row, column] = value
    return cells


@pytest.mark.parametrize("pattern", FAULT_PATTERNS)
@pytest.mark.parametrize("power_profile", ["white", "smooth"])
@pytest.mark.parametrize("start", [0, 1, 20, 100, 300, 513])
def test_faults_that_the_site_model_contradicts_are_set_aside(rng, pattern, power_profile, start):
    values = simulate_room(rng, power_profile)
    expected = inject_fault(values, FAULT_PATTERNS[pattern], start)
    assert find_faults(values) == find_faults(values, live=True) == expected


@pytest.mark.parametrize("power_profile", ["white", "smooth", "switched"])
def test_a_single_zero_is_set_aside_but_a_disturbance_of_that_size_is_retained(rng, power_profile):
    values = simulate_room(rng, power_profile)
    disturbed = values.copy()
    disturbed[400:, 0] -= 20 * 0.8 ** np.arange(ROW_COUNT - 400)
    assert find_faults(disturbed) == []
    values[400, 0] = 0
    assert find_faults(values) == find_faults(values, live=True) == [(400, 0, 0)]


def test_a_file_that_starts_with_a_long_stuck_run_is_screened(rng):
    values = np.vstack([simulate_room(rng, "white") for _ in range(3)])
    expected = inject_fault(values, [(-8888, None)] * 1101, 0)
    assert find_faults(values) == expected


def test_a_spike_delays_a_live_stream_by_three_rows(rng):
    values = simulate_room(rng, "white")
    values[400, 0] = 85
    readings, guard = Readings(T, values), Guard(1, 1, lagged=True)
    assert len(guard.screen_readings(readings[:403], ended=False)[0]) == 400
    released, faults = guard.screen_readings(readings[403:404], ended=False)
    assert (released.steps.tolist(), faults) == ([400, 401, 402, 403], [(400, 0, 85)])


def test_a_checkpoint_without_a_screening_model_is_resumed(rng):
    values = simulate_room(rng, "white")
    values[400, 0] = 85
    readings, guard = Readings(T, values), Guard(1, 1, lagged=True)
    guard.screen_readings(readings[:300], ended=False)
    state = {key: guard.get_state()[key] for key in ("low", "high", "stuck", "held", "history")}
    assert Guard(1, 1, lagged=True, state=state).screen_readings(readings[300:], ended=True)[1] == [(400, 0, 85)]


@pytest.mark.parametrize("fleet", ["buildings", "pedestrians", "homes", "solar", "zones"])
def test_no_fleet_value_is_set_aside(fleet):
    paths = sorted(get_shared_path(f"data/fleets/{fleet}").glob("*.csv"))
    assert len(paths) > 15
    for path in paths:
        assert find_faults(pd.read_csv(path).iloc[:, 1:]) == []
