"""Measures the commands end to end: start-up time, fit time, and rounds per second against a bare ZeroMQ ring."""

import json
import multiprocessing
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
import zmq

from harness import BackgroundCommand, print_table, run_cofit, write_network

ROOT = Path(__file__).resolve().parent.parent
BEIJING_DIRECTORY = ROOT.parent / "shared" / "data" / "beijing"
RING_SIZE, ROUND_COUNT = 4, 20_000


def time_command(*arguments, repeat_count=3):
    """Return the minimum wall time in seconds of `cofit ARGUMENTS` over `repeat_count` runs."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        run_cofit(*arguments).check_returncode()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_up(path):
    """Run `cofit up` on `path`. Return its wall time, the time spent in rounds, and the peak agent RSS in MB."""
    start_time, peak_rss = time.perf_counter(), 0
    with BackgroundCommand("up", path, "--port", 0, "--json", "--log-format", "json") as up:
        while up.process.poll() is None:
            with suppress(psutil.Error):
                agents = [child for name, child in up.find_children().items() if name != "broker"]
                peak_rss = max([peak_rss, *(child.memory_info().rss for child in agents)])
            time.sleep(0.2)
        up.wait_for_result()
        event_times = {entry.get("event"): entry["time"] for entry in map(json.loads, up.log.splitlines())}
    rounds_duration = datetime.fromisoformat(event_times["settled"]) - datetime.fromisoformat(event_times["started"])
    return time.perf_counter() - start_time, rounds_duration.total_seconds(), peak_rss / 1e6


def run_ring_member(index, ports, barrier, durations):
    """Publish 4.5 KB and receive one neighbour's message per round, like an agent but without arithmetic."""
    context, message = zmq.Context(), bytes(4500)
    publisher, subscriber = context.socket(zmq.XPUB), context.socket(zmq.SUB)
    ports[index] = publisher.bind_to_random_port("tcp://127.0.0.1")
    barrier.wait()
    subscriber.subscribe(b"")
    subscriber.connect(f"tcp://127.0.0.1:{ports[index - 1]}")
    publisher.recv()
    barrier.wait()
    start_time = time.perf_counter()
    for _ in range(ROUND_COUNT):
        publisher.send(message)
        subscriber.recv()
    durations[index] = time.perf_counter() - start_time
    barrier.wait()


def measure_bare_ring():
    """Return the rounds per second of a ring of `run_ring_member` processes."""
    ports, durations, barrier = (
        multiprocessing.Array("i", RING_SIZE),
        multiprocessing.Array("d", RING_SIZE),
        multiprocessing.Barrier(RING_SIZE),
    )
    members = [
        multiprocessing.Process(target=run_ring_member, args=(index, ports, barrier, durations))
        for index in range(RING_SIZE)
    ]
    for member in members:
        member.start()
    for member in members:
        member.join()
    return ROUND_COUNT / max(durations)


def generate_table_rows(directory):
    yield "`cofit --help`", f"{time_command('--help', repeat_count=9):.2f} s", "under 0.2 s"
    weather_config = ROOT / "examples" / "weather" / "network.toml"
    yield "`fit`, weather example", f"{time_command('fit', weather_config):.1f} s", ""
    yield "`up`, weather example", f"{time_command('up', weather_config, '--port', 0):.1f} s", ""
    if BEIJING_DIRECTORY.exists():
        path = directory / "beijing.toml"
        path.write_text(
            '[model]\noutputs = ["PM2.5"]\ninputs = ["WSPM", "DEWP"]\n'
            '[source]\ntime = ["year", "month", "day", "hour"]\n'
            + "".join(
                f"[agents.{file.stem}]\nsource = {json.dumps(str(file))}\n" for file in BEIJING_DIRECTORY.glob("*.csv")
            )
        )
        yield "`fit`, Beijing", f"{time_command('fit', path):.1f} s", "under 10 s"
        wall_seconds, _, megabytes = run_up(path)
        yield "`up`, Beijing", f"{wall_seconds:.1f} s", "under 30 s"
        yield "Largest agent of that run", f"{megabytes:.0f} MB", "under 120 MB"
    bare_rate = measure_bare_ring()
    rate = (
        ROUND_COUNT
        / run_up(write_network(directory, RING_SIZE, ROUND_COUNT, model={"order": 16}, network={"steps_per_round": 1}))[
            1
        ]
    )
    yield "Bare blocking ring, 4 processes, 4.5 KB", f"{bare_rate:,.0f} rounds/s", ""
    yield (
        "`up`, 4 processes, 32 terms, one step a round",
        f"{rate:,.0f} rounds/s, {rate / bare_rate:.0%} of bare",
        "30%",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_table(["Work", "Measured", "Target"], generate_table_rows(Path(temporary_directory)))
