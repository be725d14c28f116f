"""Source throughput, and how `cofit up` scales with a file's length. Requires pandas, paho-mqtt and mosquitto.

Files: a timestamp and three columns, parsed and resampled; rows per second of CPU time, best of three.

MQTT: a backlog of QoS 1 messages with one reading each, through `cofit up` with its journal on disk; wall time.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import json
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from paho.mqtt import client as paho

from cofit.agent.sources import open_source
from cofit.common.config.source import SourceConfig

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from support.infrastructure.mosquitto import Mosquitto
from support.processes import BackgroundCommand, wait_until

ROW_COUNT, MESSAGE_COUNT = 200_000, 40_000
COLUMNS = ["y", "u", "v"]
MODEL = '[model]\noutputs = "y"\norder = 2\n'


def generate_readings(row_count):
    values = np.random.default_rng(0).normal(20, 5, (row_count, 3)).round(3)
    return pd.DataFrame(values, pd.date_range("2024-01-01", periods=row_count, freq="min", name="time"), COLUMNS)


def measure_cpu_time(function):
    def measure_once():
        start = time.process_time()
        function()
        return time.process_time() - start

    return min(measure_once() for _ in range(3))


def read_with_cofit(path):
    with closing(open_source(SourceConfig(url=str(path), time=["time"]), COLUMNS, "a")) as source:
        while not source.read().ended:
            pass
    assert source.metadata.length == ROW_COUNT


def read_with_pandas(load, path):
    assert len(load(path).set_index("time").sort_index().resample("min").mean()) == ROW_COUNT


def benchmark_files(directory):
    frame, read_csv = generate_readings(ROW_COUNT).reset_index(), partial(pd.read_csv, parse_dates=["time"])
    european_options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %H:%M"}
    formats = {
        "CSV": (partial(frame.to_csv, index=False), read_csv),
        "CSV, newest first, gzip": (
            partial(frame[::-1].to_csv, index=False, compression={"method": "gzip", "compresslevel": 1}),
            partial(read_csv, compression="gzip"),
        ),
        "CSV, decimal commas, day first": (
            partial(frame.to_csv, index=False, **european_options),
            partial(read_csv, **european_options),
        ),
        "JSON Lines": (
            partial(frame.to_json, orient="records", lines=True, date_format="iso"),
            lambda path: pd.read_json(path, lines=True, dtype=False).astype({"time": "datetime64[us]"}),
        ),
        "Parquet": (frame.to_parquet, pd.read_parquet),
    }
    for format_name, (save, load) in formats.items():
        save(path := directory / "table")
        cofit_rate, peer_rate = (
            ROW_COUNT / measure_cpu_time(partial(read_with_cofit, path)),
            ROW_COUNT / measure_cpu_time(partial(read_with_pandas, load, path)),
        )
        yield f"{format_name}, rows/s", f"{cofit_rate:,.0f}", f"{peer_rate:,.0f} (pandas, given the layout)", "300,000"


def run_up(directory, row_count):
    """Run `cofit up` on a file of `row_count` rows, and return the seconds and the agent's peak megabytes."""
    generate_readings(row_count).to_csv(directory / "long.csv")
    (directory / "long.toml").write_text(
        MODEL + 'inputs = ["u", "v"]\n[agents.a.source]\nurl = "long.csv"\ntime = "time"'
    )
    start, peak_bytes = time.monotonic(), 0
    with BackgroundCommand(
        "up", directory / "long.toml", "--port", 0, "--json", "--state", directory / f"state{row_count}"
    ) as process:
        agent = wait_until(lambda: process.find_children().get("a"))
        while process.process.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, agent.memory_info().rss)
            time.sleep(0.02)
        assert process.wait_for_result()["agents"]["a"]["rows_used"] > 0.99 * row_count
    return time.monotonic() - start, peak_bytes / 1e6


def benchmark_scaling(directory):
    (short_seconds, short_megabytes), (long_seconds, long_megabytes) = (
        run_up(directory, ROW_COUNT),
        run_up(directory, 10 * ROW_COUNT),
    )
    lengths = f"`up` on {ROW_COUNT:,} and {10 * ROW_COUNT:,} rows"
    yield f"{lengths}, s", f"{short_seconds:.1f} and {long_seconds:.1f}", "", "10 times at most"
    yield f"{lengths}, agent's MB", f"{short_megabytes:.0f} and {long_megabytes:.0f}", "", "no more"


def time_plain_subscriber(server, message_count):
    """Return the seconds that paho takes to receive and parse `message_count` messages without storing them."""
    client, done = paho.Client(paho.CallbackAPIVersion.VERSION2, "bare", clean_session=False), threading.Event()
    client.on_subscribe = lambda *_: message_count or done.set()
    client.on_message = lambda _client, _data, message: (
        json.loads(message.payload)["time"] < message_count - 1 or done.set()
    )
    start = time.monotonic()
    client.connect("127.0.0.1", server.port)
    client.subscribe("room/+", 1)
    client.loop_start()
    assert done.wait(60)
    seconds = time.monotonic() - start
    client.disconnect()
    client.loop_stop()
    return seconds


def benchmark_mqtt(directory):
    with Mosquitto(directory) as server:
        source = f'[agents.a.source]\nurl = "{server.url}/room/{{column}}"\ntime = "time"\nstep = 2\n'
        (directory / "live.toml").write_text(MODEL + 'inputs = "u"\n[network]\nperiod = "100ms"\n' + source)
        command = ["up", directory / "live.toml", "--port", 0, "--state", directory / "live"]
        with BackgroundCommand(*command) as process:
            process.wait_for_log("subscribed")
        time_plain_subscriber(server, 0)
        values = generate_readings(MESSAGE_COUNT)["y"].tolist()
        server.publish_message(
            (f"room/{'yu'[n % 2]}", json.dumps({"time": n, "value": x})) for n, x in enumerate(values)
        )
        with BackgroundCommand(*command) as process:
            process.wait_for_log("subscribed")
            agent = process.find_children()["a"]
            start, start_cpu_time = time.monotonic(), sum(agent.cpu_times()[:2])
            wait_until(lambda: process.fetch_agents().get("a", {}).get("rows_used", 0) >= MESSAGE_COUNT / 2 - 10)
            cofit_rate, cpu_rate = (
                MESSAGE_COUNT / (time.monotonic() - start),
                MESSAGE_COUNT / (sum(agent.cpu_times()[:2]) - start_cpu_time),
            )
        peer_rate = MESSAGE_COUNT / time_plain_subscriber(server, MESSAGE_COUNT)
    yield "MQTT, readings/s", f"{cofit_rate:,.0f}", f"{peer_rate:,.0f} (paho alone, storing nothing)", "5,000"
    yield "MQTT, readings per second of the agent's CPU", f"{cpu_rate:,.0f}", "", "5,000"


if __name__ == "__main__":
    print("| Job | Measured | Peer | Target |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for benchmark in (benchmark_files, benchmark_scaling, benchmark_mqtt):
            for cells in benchmark(Path(temporary_directory)):
                print(f"| {' | '.join(cells)} |", flush=True)
