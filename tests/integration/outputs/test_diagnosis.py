"""The terminal output and the report name the faulty site and the likely cause, and no other site."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import cofit
from cofit.results.diagnosis import assess_sites
from cofit.results.report.page import render_report
from cofit.results.result import Result

from support.environment import ROOT, get_shared_path

ROOM_KEYS = {"outputs": "temp", "inputs": "power", "order": 1, "steps_per_round": 500}
WEATHER_KEYS = {"outputs": "temp", "inputs": ["dewp", "wind_speed"], "time": "time", "steps_per_round": 2000}


def simulate_room(rng, noise=0.1, row_count=3000, gain=0.002):
    """Return the readings of temp = 0.8 temp[t-1] + `gain` power[t-1] + 3 + `noise`."""
    power = rng.uniform(0, 1000, row_count)
    errors = noise * rng.normal(size=row_count)
    temp = 20 + lfilter([0, gain], [1, -0.8], power - 500) + lfilter([1], [1, -0.8], errors)
    return pd.DataFrame({"temp": temp, "power": power})


def simulate_rooms(seed=0, names=("attic", "boiler", "cellar")):
    rng = np.random.default_rng(seed)
    return {name: simulate_room(rng) for name in names}


def read_weather():
    return {name: pd.read_csv(ROOT / "examples" / "weather" / f"{name}.csv") for name in ("EWR", "JFK", "LGA")}


def render_report_text(result):
    page = render_report(result.to_document(), {}, finished=True)
    return html.unescape(re.sub(r"\s+", " ", re.sub(r"<[^>]*>", "", page)))


def get_causes(result):
    (assessments,) = assess_sites(result.to_document()).values()
    return {name: assessment.cause.kind for name, assessment in assessments.items() if assessment.cause}


def assert_only_site_named(result, site, kind, evidence):
    """Assert that the terminal output and the report have the same single finding, about `site`."""
    assert get_causes(result) == {site: kind}
    (line,) = [line for line in str(result).splitlines() if re.search("stands out:|is quarantined:", line)]
    assert line.startswith(site) and kind in line and evidence in line
    text = render_report_text(result)
    assert line in text and not re.search("One model serves|differs|better alone", text)


@pytest.mark.parametrize("values", [{"temp": 6553.5, "power": 65535}, {"temp": 85.0}], ids=str)
def test_unscreened_outlier_is_attributed_to_its_site(values):
    sites = simulate_rooms()
    sites["boiler"].loc[1500, list(values)] = list(values.values())
    assert_only_site_named(cofit.fit(sites, **ROOM_KEYS, guard=False), "boiler", "outliers", f"in {', '.join(values)}:")


@pytest.mark.parametrize("values", [{"temp": 6553.5, "power": 65535}, {"temp": 85.0}], ids=str)
def test_screened_outlier_is_attributed_to_its_site(values):
    sites = simulate_rooms()
    sites["boiler"].loc[1500, list(values)] = list(values.values())
    result = cofit.fit(sites, **ROOM_KEYS)
    notes = [line for line in str(result).splitlines() if re.search("stands out:|quarantined:|Set aside", line)]
    assert notes and all("boiler" in line and not re.search("attic|cellar", line) for line in notes)
    assert re.search("Values at boiler were set aside|boiler stands out", render_report_text(result))


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize(
    ("column", "factor", "offset", "evidence"), [("power", 1000, 0, "1,000 times"), ("temp", 1.8, 32, "in Fahrenheit")]
)
def test_different_units_are_named(guard, column, factor, offset, evidence):
    sites = simulate_rooms(1)
    sites["boiler"][column] = factor * sites["boiler"][column] + offset
    assert_only_site_named(cofit.fit(sites, **ROOM_KEYS, guard=guard), "boiler", "different units", evidence)


@pytest.mark.parametrize("guard", [True, False])
def test_noisy_site_is_named(guard):
    sites = simulate_rooms(2) | {"boiler": simulate_room(np.random.default_rng(9), noise=10)}
    assert_only_site_named(cofit.fit(sites, **ROOM_KEYS, guard=guard), "boiler", "noise", "times the other sites'")


def test_different_site_with_most_rows_is_named():
    sites = simulate_rooms(3) | {"boiler": simulate_room(np.random.default_rng(9), row_count=60_000, gain=0.001)}
    result = cofit.fit(sites, **ROOM_KEYS | {"steps_per_round": 10_000}, guard=False)
    assert_only_site_named(result, "boiler", "different dynamics", "unlike the other sites'")


def test_two_sites_with_same_fault_are_both_named():
    sites = simulate_rooms(4, "abcde")
    for name in "bd":
        sites[name]["power"] *= 1000
    assert get_causes(cofit.fit(sites, **ROOM_KEYS, guard=False)) == dict.fromkeys("bd", "different units")


@pytest.mark.parametrize("columns", [["temp"], ["temp", "dewp"]], ids=str)
def test_airport_in_celsius_is_named(columns):
    sites = read_weather()
    sites["LGA"][columns] = (sites["LGA"][columns] - 32) / 1.8
    assert_only_site_named(cofit.fit(sites, **WEATHER_KEYS), "LGA", "different units", "in Celsius where")


@pytest.mark.parametrize(("first", "second"), [("temp", "dewp"), ("dewp", "wind_speed"), ("temp", "wind_speed")])
def test_airport_with_swapped_columns_is_named(first, second):
    sites = read_weather()
    sites["LGA"] = sites["LGA"].rename(columns={first: second, second: first})
    assert_only_site_named(cofit.fit(sites, **WEATHER_KEYS), "LGA", "swapped columns", f"{first} has the mean")


def test_clean_weather_names_no_site():
    result = cofit.fit(read_weather(), **WEATHER_KEYS)
    assert get_causes(result) == {} and "One model serves all 3 sites" in render_report_text(result)


@pytest.mark.parametrize("seed", range(8))
def test_unequal_noise_and_length_name_no_site(seed):
    rng = np.random.default_rng(seed)
    sites = {
        f"room{index}": simulate_room(rng, 0.1 * 10 ** rng.uniform(-0.7, 0.7), rng.integers(40, 1000))
        for index in range(3 + seed)
    }
    assert get_causes(cofit.fit(sites, **ROOM_KEYS)) == {}


def test_quarantined_site_is_shown_with_its_reason():
    result = Result(cofit.fit(simulate_rooms(), **ROOM_KEYS))
    result.agents["boiler"]["quarantined"] = "it raises the other sites' residual variance by 89%"
    line = "boiler is quarantined: it raises the other sites' residual variance by 89%."
    text = render_report_text(result)
    assert line in str(result).splitlines() and line in text and "One model serves" not in text


def test_column_statistics_omit_values_that_equal_a_reading():
    sites = simulate_rooms()
    sites["boiler"]["power"], sites["cellar"] = 250.0, sites["cellar"][:5]
    agents = cofit.fit(sites, **ROOM_KEYS).agents
    assert agents["attic"]["column_mean"] == pytest.approx(sites["attic"].mean().to_dict(), rel=1e-3)
    assert agents["attic"]["column_std"] == pytest.approx(sites["attic"].std().to_dict(), rel=1e-3)
    assert list(agents["boiler"]["column_mean"]) == ["temp"] and agents["cellar"]["column_mean"] == {}


@pytest.mark.parametrize("fleet", ["buildings", "zones"])
def test_size_of_a_site_is_not_reported_as_a_fault(fleet):
    files = sorted(get_shared_path(f"data/fleets/{fleet}").glob("*.csv"))
    result = cofit.fit(files, outputs="y", inputs="temp", order=2, steps_per_round=5000)
    assert set(get_causes(result).values()) <= {"different dynamics"}
