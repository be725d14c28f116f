"""Python generator sources, and the serial and Modbus examples."""

import asyncio
import os
import pty
import threading
import time
import tty
from contextlib import contextmanager

import pytest
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from cofit.common.config.load import load_config
from cofit.common.errors import InputError

from support.environment import ROOT
from support.infrastructure.mosquitto import find_free_port
from support.processes import wait_until
from support.source_harness import SourceHarness, read_source

DEVICES = ROOT / "examples" / "devices"
GENERATORS = """
import pathlib, time

def count_rows(stop, position=0):
    for index in range(position, stop):
        yield {"y": index, "u": 1}

async def fail_midway(stop, position=0):
    for index in range(position, stop):
        yield [{"y": index, "u": 1}]
        if index == 2:
            raise RuntimeError("the connection was lost")

def rewind_midway(rewind_index, rewind_clock, stop, position=0):
    for index in range(position, stop):
        if index == rewind_index:
            rewind_clock()
        time.sleep(0.01)
        yield {"y": index, "u": 1}

def read_queue(marker, position="a"):
    if position == "a":
        yield {"y": 1, "_position": "b", "_ack": pathlib.Path(marker).touch}

def yield_list(markers):
    yield [{"y": index, "_ack": marker.touch} for index, marker in enumerate(markers)]

def divide_by_zero():
    yield {"y": 1 / 0}

def return_record():
    return {"y": 1}

def yield_number():
    yield 1.5
"""


@pytest.fixture
def module_url(tmp_path):
    (tmp_path / "my_generators.py").write_text(GENERATORS)
    return f"python:{tmp_path / 'my_generators.py'}"


def test_clock_rewind_loses_no_reading(module_url, monkeypatch, caplog):
    def rewind_clock():
        original_time = time.time
        monkeypatch.setattr(time, "time", lambda: original_time() - 3600)

    harness = read_source(
        f"{module_url}:rewind_midway", step=0.005, options={"rewind_index": 5, "rewind_clock": rewind_clock, "stop": 10}
    )
    assert "set back by 3600 s" in caplog.text
    rewind_clock()
    harness.config.options["stop"] = 20
    assert harness.read_to_end().first_column == list(range(20))
    assert not harness.dropped


@pytest.mark.parametrize("function", ["count_rows", "fail_midway"])
def test_generator_resumes_from_position(module_url, function):
    harness = read_source(f"{module_url}:{function}", options={"stop": 5000})
    harness.config = harness.config.model_copy(update={"options": {"stop": 5010}})
    assert harness.read_to_end().first_column == list(range(5010))


def test_ack_is_called_after_commit_and_not_in_preview(module_url, tmp_path):
    marker = tmp_path / "marker"
    assert SourceHarness(f"{module_url}:read_queue", options={"marker": marker}).read_to_end(
        preview=60
    ).first_column == [1]
    harness = SourceHarness(f"{module_url}:read_queue", options={"marker": marker})
    with harness.open() as source:
        harness.commit_batch(source.read())
        assert harness.first_column == [1] and not marker.exists()
        harness.commit_batch(source.read())
        assert marker.exists()
    assert harness.read_to_end().first_column == [1]


def test_failing_ack_does_not_skip_other_acks(module_url, tmp_path, caplog):
    markers = [tmp_path / "first", tmp_path / "missing" / "second", tmp_path / "third"]
    assert read_source(f"{module_url}:yield_list", options={"markers": markers}).first_column == [0, 1, 2]
    assert [marker.exists() for marker in markers] == [True, False, True]
    assert "`_ack` failed: FileNotFoundError" in caplog.text


def test_function_is_loaded_from_module_and_entry_point(module_url, tmp_path, monkeypatch):
    (dist_info := tmp_path / "my_generators-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-generators\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[cofit.sources]\ncounter = my_generators:count_rows\n")
    monkeypatch.syspath_prepend(tmp_path)
    for url in ("python:my_generators:count_rows", "counter://anything"):
        assert read_source(url, options={"stop": 3}).first_column == [0, 1, 2]


def test_invalid_function_is_diagnosed(module_url):
    for function, message in (
        ("count_rws", "no function 'count_rws'; did you mean 'count_rows'"),
        ("count_rows", "missing a required argument: 'stop'"),
        ("return_record", "not a generator"),
        ("yield_number", "'1.5' is not an object"),
    ):
        with pytest.raises(InputError, match=message):
            read_source(f"{module_url}:{function}")
    with pytest.raises(ZeroDivisionError):
        read_source(f"{module_url}:divide_by_zero")


def create_example_harness(agent, **options):
    """Return a harness for the source of `agent` in examples/devices, with one step per reading."""
    source = load_config(DEVICES / "network.toml").get_source_config(agent)
    return SourceHarness(source.url, ["temp", "power"], options=source.options | options)


def test_serial_example_reconnects_after_disconnect(tmp_path):
    port = tmp_path / "ttyUSB0"
    harness = create_example_harness("workshop", port=str(port))
    with harness.run_in_background():
        for temp in (21.5, 22.5):
            device_end, port_end = pty.openpty()
            tty.setraw(port_end)
            port.symlink_to(os.ttyname(port_end))
            line = f"booting\r\n{temp},48\r\n".encode()
            wait_until(lambda: os.write(device_end, line) and [temp, 48] in harness.rows)  # noqa: B023
            port.unlink()
            os.close(device_end)
            os.close(port_end)
    assert set(harness.first_column) == {21.5, 22.5}


@contextmanager
def run_modbus_server(port, values):
    async def start():
        device = SimDevice(1, [SimData(0, values=values, datatype=DataType.FLOAT32)])
        server = ModbusTcpServer(device, address=("127.0.0.1", port))
        await server.serve_forever(background=True)
        return server

    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(server.shutdown(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_modbus_example_reconnects_after_device_restart():
    port = find_free_port()
    harness = create_example_harness("cellar", port=port, poll_interval=0.02)
    with harness.run_in_background():
        for values in ([61.25, 1500.0], [-3.5, 0.0]):
            with run_modbus_server(port, values):
                wait_until(lambda: harness.rows, condition=lambda rows, expected=values: expected in rows)
    assert set(harness.first_column) == {61.25, -3.5}
