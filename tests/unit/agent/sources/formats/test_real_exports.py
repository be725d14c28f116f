"""Exports of real loggers, compared with pandas."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from support.environment import get_shared_path
from support.source_harness import read_source


def create_timestamp_builder(*names):
    return lambda frame: pd.to_datetime(
        frame[list(names)].set_axis(["year", "month", "day", "h", "m"][: len(names)], axis=1)
    )


REAL_EXPORTS = {
    "loggers/44013.txt": (
        {"WTMP": "WTMP", "PTDY": "PTDY"},
        {"time": ["YY", "MM", "DD", "hh", "mm"]},
        {"sep": r"\s+", "skiprows": [1], "na_values": "MM"},
        create_timestamp_builder("#YY", "MM", "DD", "hh", "mm"),
    ),
    "loggers/Station_Daily.dat": (
        {"AirT_Max": "AirT_Max", "waterlvl min": "WaterLvl_Min"},
        {"time": "TIMESTAMP"},
        {"skiprows": [0, 2, 3], "na_values": "NAN"},
        lambda frame: pd.to_datetime(frame["TIMESTAMP"]),
    ),
    "loggers/U23-001_HOBOware.csv": (
        {"Temp": 2, "RH": 3},
        {"time": "Date Time"},
        {"skiprows": 2, "header": None},
        lambda frame: pd.to_datetime(frame[1], format="%m/%d/%y %I:%M:%S %p") + timedelta(hours=8),
    ),
    "airquality_uci/AirQualityUCI.csv": (
        {"CO(GT)": "CO(GT)", "T": "T", "PT08.S1(CO)": "PT08.S1(CO)"},
        {"time": ["Date", "Time"], "missing": -200},
        {"sep": ";", "decimal": ",", "na_values": [-200, "-200,0"], "nrows": 9357},
        lambda frame: pd.to_datetime(frame["Date"] + frame["Time"], format="%d/%m/%Y%H.%M.%S"),
    ),
    "beijing/PRSA_Data_Dongsi_20130301-20170228.csv": (
        {"PM2.5": "PM2.5", "WSPM": "WSPM"},
        {"time": ["year", "month", "day", "hour"]},
        {},
        create_timestamp_builder("year", "month", "day", "hour"),
    ),
    "sysid/dryer.dat": ({"column2": 1, "column1": 0}, {}, {"sep": r"\s+", "header": None}, None),
    "sysid/gas-furnace.csv": ({"CO2": "CO2", "InputGasRate": "InputGasRate"}, {}, {}, None),
} | {
    f"wsn_suthaharan/multihop_{mote}_data.txt": ({"Humidity": "Humidity", "Label": "Label"}, {}, {"sep": r"\s+"}, None)
    for mote in ("outdoor_moteid1", "outdoor_moteid2", "indoor_moteid3", "indoor_moteid4")
}


@pytest.mark.parametrize("name", REAL_EXPORTS)
def test_real_exports_match_pandas_with_explicit_layout(name):
    columns, settings, layout, build_timestamps = REAL_EXPORTS[name]
    harness, frame = (
        read_source(get_shared_path(f"data/{name}"), columns, **settings),
        pd.read_csv(get_shared_path(f"data/{name}"), **layout),
    )
    if build_timestamps:
        frame = frame.set_index(build_timestamps(frame)).sort_index()
        timestamps = harness.source.metadata.start + harness.source.metadata.interval * np.array(harness.steps)
        assert timestamps.tolist() == [timestamp.timestamp() for timestamp in frame.index]
    np.testing.assert_allclose(harness.values, frame[list(columns.values())].to_numpy(float), rtol=1e-14)
