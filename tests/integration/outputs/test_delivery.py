"""Each record is delivered to each destination once, despite crashes and outages."""

import csv
import fcntl
import json
import resource
import shutil
import signal
import socket
import sqlite3
import urllib.error
import urllib.request
from contextlib import closing, suppress

import numpy as np
import pandas as pd
import pytest

import cofit
from cofit.agent.outputs import OutputPipeline
from cofit.agent.outputs.delivery import mqtt, worker
from cofit.agent.outputs.delivery.file import RecordFile
from cofit.agent.outputs.delivery.outbox import RETAINED_RECORDS, Outbox
from cofit.agent.outputs.records.streams import encode_json_lines
from cofit.agent.runtime.journal import MemoryJournal
from cofit.agent.sources import open_source
from cofit.broker.core.state_machine import Broker
from cofit.common.config.load import load_config
from cofit.common.config.output import OutputConfig
from cofit.common.errors import InputError, RunError
from cofit.runners.in_process import InProcessNetwork

from support.environment import ROOT
from support.infrastructure.mosquitto import Mosquitto, find_free_port
from support.networks import write_network
from support.output_readers import MqttSubscriber, read_records
from support.processes import BackgroundCommand, run_cofit, run_cofit_json, wait_until
from support.textbook import simulate_site

FIXTURE = ROOT / "tests" / "fixtures" / "outputs-1.sqlite"
RECORDS = [("north", serial, None, serial, "y", 1.5, 2.5, 3.5) for serial in range(1, 7)]


class SimulatedCrash(Exception):
    pass


class AgentIncarnation(InProcessNetwork):
    """One incarnation of a single agent, with durable outputs as in AgentRuntime."""

    def __init__(self, path, journal):
        config = load_config(path)
        super().__init__(Broker(config))
        stored = journal.load()
        self.pipeline = self.outputs["s0"] = OutputPipeline(config.output, "s0", path.parent, stored.journal_id)
        self._crash_step, self._before_journal = np.inf, False
        position = stored.records.get("intake", {}).get("position")
        self.source = open_source(config.get_source_config("s0"), config.model.columns, "s0", position)
        self.start("s0", self.source, journal)

    def run_agent(self, crash_step=np.inf, before_journal=False):
        """Run to the end, or crash at `crash_step`: after the outbox commit, and `before_journal` or after it."""
        self._crash_step, self._before_journal = crash_step, before_journal
        with closing(self.pipeline), closing(self.source), suppress(SimulatedCrash):
            self.run(lambda: self.broker.progress.finished)
            wait_until(self.pipeline.is_delivered)
        return self.pipeline.create_summary()

    def perform_effects(self, process, effects):
        should_crash = process.agent.rounds and process.agent.rounds.step >= self._crash_step
        if should_crash and self._before_journal:
            self.pipeline.handle_effects(effects)
        else:
            super().perform_effects(process, effects)
        if should_crash:
            raise SimulatedCrash


def write_faulty_site(directory, step_count=600):
    """Write a site with an outlier at step 150 and a frozen input in steps 250 to 449; return the config path."""
    path, frames = write_network(directory, 1, 600, {"horizon": 3, "order": "auto"}, steps_per_round=5)
    frame = frames["s0"]
    frame.loc[150, "y"] += 40
    frame.loc[250:449, "u"] = 0.25
    frame[:step_count].to_csv(directory / "s0.csv", index=False)
    with path.open("a") as file:
        file.write('[output]\nforecasts = "f.jsonl"\nalarms = "a.jsonl"\ntrace = "t.csv"\n')
    return path


def read_alarms(directory):
    return [
        (alarm["serial"], alarm["kind"], alarm["state"], alarm["step"]) for alarm in read_records(directory / "a.jsonl")
    ]


@pytest.mark.parametrize("seed", range(4))
def test_crashes_neither_lose_nor_duplicate_records(tmp_path, seed):
    (reference_directory := tmp_path / "reference_directory").mkdir()
    expected = AgentIncarnation(write_faulty_site(reference_directory), MemoryJournal("one")).run_agent()
    path, journal, rng = write_faulty_site(tmp_path), MemoryJournal("one"), np.random.default_rng(seed)
    for step in np.sort(rng.choice([*range(0, 600, 5), *range(105, 600, 100)], 6)):
        AgentIncarnation(path, journal).run_agent(step, before_journal=rng.random() < 0.5)
    summary = AgentIncarnation(path, journal).run_agent()
    columns = ["serial", "step", "actual", "baseline"]
    pd.testing.assert_frame_equal(
        *(pd.read_csv(directory / "t.csv")[columns] for directory in (tmp_path, reference_directory))
    )
    forecasts, expected_forecasts = (
        pd.DataFrame(read_records(directory / "f.jsonl")) for directory in (tmp_path, reference_directory)
    )
    assert list(forecasts.serial) == list(range(1, len(forecasts) + 1))
    assert forecasts.step.is_unique
    assert list(forecasts.step[-500:]) == list(range(103, 603))
    assert abs(len(forecasts) - len(expected_forecasts)) < 5
    assert read_alarms(tmp_path) == read_alarms(reference_directory)
    assert summary.raised == expected.raised == {"outlier": 1, "frozen": 1}


def test_stored_format_1_resumes_from_checkpoint(tmp_path):
    """The fixture is outputs.sqlite after one incarnation with journal "one" and `step_count=300`."""
    shutil.copy(FIXTURE, tmp_path / "outputs.sqlite")
    summary = AgentIncarnation(write_faulty_site(tmp_path), MemoryJournal("one")).run_agent()
    assert read_alarms(tmp_path) == [(4, "frozen", "cleared", 450)]
    assert read_records(tmp_path / "f.jsonl")[0]["step"] == 303
    assert summary.raised == {"outlier": 1, "frozen": 1}
    assert summary.forecasts["y"].forecasts > 550


def test_checkpoint_of_different_journal_is_ignored(tmp_path):
    path = write_faulty_site(tmp_path, 100)
    for journal in ("one", "two"):
        AgentIncarnation(path, MemoryJournal(journal)).run_agent()
    steps = pd.read_csv(tmp_path / "t.csv").step.to_numpy()
    np.testing.assert_array_equal(*np.split(steps, 2))


def test_newer_format_and_corrupt_outbox_are_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "outputs.sqlite")) as database:
        database.execute("PRAGMA user_version=2")
    with pytest.raises(InputError, match="format 2 by a later cofit"):
        Outbox("north", tmp_path)
    (tmp_path / "outputs.sqlite").write_bytes(b"no database" * 500)
    with pytest.raises(InputError, match=r"damaged.*move it away"):
        Outbox("north", tmp_path)


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
@pytest.mark.parametrize("has_other_writer", [False, True])
def test_delivery_truncated_at_any_byte_is_completed(tmp_path, extension, has_other_writer):
    path, offsets = tmp_path / f"t.{extension}", []
    file = RecordFile(path, "trace")
    file.send(RECORDS[:3], None, offsets.append)
    file.send(RECORDS[3:], None, offsets.append)
    expected_bytes = path.read_bytes()
    for length in range(offsets[1], len(expected_bytes) + 1, 1 if extension == "csv" else 11):
        path.write_bytes(expected_bytes[:length])
        if has_other_writer:
            file.send([("south", 2, *RECORDS[0][2:])], None, lambda offset: None)
        file.send(RECORDS[3:], offsets[1], lambda offset: None)
        lines = path.read_bytes().splitlines()
        assert [line for line in lines if line in expected_bytes.splitlines()] == expected_bytes.splitlines()
        assert len(lines) <= len(expected_bytes.splitlines()) + 2 * has_other_writer


def test_full_disk_leaves_no_partial_line(tmp_path):
    file, limits = RecordFile(tmp_path / "t.jsonl", "trace"), resource.getrlimit(resource.RLIMIT_FSIZE)
    file.send(RECORDS[:1], None, lambda offset: None)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            file.send(RECORDS[1:], None, lambda offset: None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "t.jsonl").read_bytes() == encode_json_lines("trace", RECORDS[:1])


def test_rotated_file_gets_header_and_earlier_run_logs_warning(tmp_path, caplog):
    file = RecordFile(tmp_path / "t.csv", "trace")
    file.send(RECORDS[:3], None, lambda offset: None)
    assert not caplog.text
    file.send(RECORDS[:1], None, lambda offset: None)
    assert "it holds trace of north from a run with another --state" in caplog.text
    (tmp_path / "t.csv").rename(tmp_path / "old.csv")
    file.send(RECORDS[3:], None, lambda offset: None)
    assert list(pd.read_csv(tmp_path / "t.csv").serial) == [4, 5, 6]


def test_locked_file_does_not_block_agent(tmp_path):
    incarnation = AgentIncarnation(write_faulty_site(tmp_path), MemoryJournal("one"))
    with closing(incarnation.pipeline), (tmp_path / "f.jsonl").open() as reader:
        fcntl.flock(reader, fcntl.LOCK_EX)
        incarnation.run(lambda: incarnation.broker.progress.finished)
        assert not incarnation.pipeline.is_delivered()
        assert not reader.read()
        fcntl.flock(reader, fcntl.LOCK_UN)
        wait_until(incarnation.pipeline.is_delivered)
    assert read_records(tmp_path / "f.jsonl")[-1]["step"] == 602


def test_outbox_retains_undelivered_records_up_to_limit(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(worker, "MAX_PENDING_RECORDS", 4000)
    with closing(Outbox("north", tmp_path)) as outbox:
        file = RecordFile(tmp_path / "unplugged" / "t.jsonl", "trace")
        cursor = outbox.open_cursors("trace", [file.label])[file.label]
        outbox.commit_records({}, {"trace": [RECORDS[0][2:]] * 5000, "alarms": [RECORDS[0][2:]] * 5000})
        assert outbox.read_records_after("trace", 0, 1)[0][1] == 1
        assert (
            5000 - RETAINED_RECORDS - 256 < outbox.read_records_after("alarms", 0, 1)[0][1] <= 5001 - RETAINED_RECORDS
        )
        with closing(worker.DeliveryWorker(outbox, "trace", file, cursor)) as delivery_worker:
            delivery_worker.start()
            wait_until(lambda: delivery_worker.overdue_count, condition=lambda count: count == 3600)
            (tmp_path / "unplugged").mkdir()
            wait_until(lambda: not delivery_worker.pending_count)
    assert "gave up the oldest 1400" in caplog.text
    assert [record["serial"] for record in read_records(tmp_path / "unplugged" / "t.jsonl")] == list(range(1401, 5001))


def test_second_fit_overwrites_only_its_output_files(tmp_path):
    path, _ = write_network(tmp_path, 2, 60)
    data = (tmp_path / "s0.csv").read_bytes()
    for _ in range(2):
        cofit.fit(path, trace=tmp_path / "out" / "{agent}.csv")
    assert list(pd.read_csv(tmp_path / "out" / "s1.csv").step) == list(range(2, 60))
    with pytest.raises(InputError, match=r"s0\.csv: the file holds something other than cofit's trace"):
        cofit.fit(path, trace=tmp_path / "{agent}.csv")
    assert (tmp_path / "s0.csv").read_bytes() == data


def test_up_with_occupied_port_leaves_output_files_unmodified(tmp_path):
    path, _ = write_network(tmp_path, 1, 60)
    cofit.fit(path, forecasts=(file := tmp_path / "f.jsonl"))
    written = read_records(file)
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert run_cofit("up", path, "--port", occupied_socket.getsockname()[1], "--forecasts", file).returncode == 2
    assert read_records(file) == written != []


def test_csv_formulas_in_names_are_escaped(tmp_path):
    name, column = '=1+1,"a"/../b', "@temp\n°C"
    frame = simulate_site(1, 60)["s0"].rename(columns={"y": column})
    cofit.fit({name: frame}, outputs=column, estimates=[tmp_path / "{agent}.csv", tmp_path / "e.jsonl"])
    (path,) = tmp_path.glob("*.csv")
    with path.open(newline="", encoding="utf-8") as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["agent"], last["output"], last["term"][:9]) == (f"'{name}", f"'{column}", f"'{column}")
    assert (read_records(tmp_path / "e.jsonl")[0]["agent"], read_records(tmp_path / "e.jsonl")[0]["output"]) == (
        name,
        column,
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('forecasts = "f.xlsx"', "line .*output.forecasts: can't tell how to write to 'f.xlsx'"),
        ('alarms = "mqtt://127.0.0.1/a/#"', "can't publish to that topic"),
        ('alarms = "mqtt://127.0.0.1/{room}"', "can't publish to that topic"),
        ('alarms = "x.csv"\nforecasts = "./x.csv"', "both forecasts and alarms"),
        ('alarms = "s0.csv/a.csv"', "can't write the alarms there"),
        ('serve = "somewhere"', "is not an address"),
        ("serve = 65535", "2 agents need a port each"),
        ("level = 95", "output.level"),
        ('watch = ["drifts"]', "output.watch"),
        ('[agents.s1.output]\nsave = "m.json"', r"put them under \[output\]"),
    ],
)
def test_invalid_output_key_is_reported(tmp_path, table, message):
    path, _ = write_network(tmp_path, 2, 30)
    path.write_text(f"{path.read_text()}[output]\n{table}\n")
    with pytest.raises(InputError, match=message):
        cofit.fit(path)


def test_paths_resolve_against_config_file_or_working_directory(tmp_path, monkeypatch):
    path, _ = write_network(tmp_path, 2, 30)
    path.write_text(path.read_text() + '[agents.s1.output]\nalarms = "b.csv"\n[output]\nalarms = "a.csv"\nserve = 9100')
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    first, second = map(load_config(path, {"trace": "t.csv"}).get_output_config, ["s0", "s1"])
    assert (first.alarms, second.alarms) == ([str(tmp_path / "a.csv")], [str(tmp_path / "b.csv")])
    assert (first.address.port, second.address.port, second.trace) == (9100, 9101, str(tmp_path / "here" / "t.csv"))


def fetch_json(url, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_endpoint_requires_loopback_or_token(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="set COFIT_OUTPUT_TOKEN"):
        OutputPipeline(OutputConfig(serve="0.0.0.0:0"), "north", tmp_path)
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    with closing(OutputPipeline(OutputConfig(serve=port), "north", tmp_path)):
        assert fetch_json(url) == {"agent": "north", "forecasts": {}, "estimates": {}, "alarms": []}
        assert [
            fetch_json(url, Host="elsewhere.test"),
            fetch_json(f"{url}/trace"),
            fetch_json(f"{url}/alarms?after=x"),
        ] == [403, 404, 400]
        (tmp_path / "south").mkdir()
        with pytest.raises(InputError, match="south can't listen"):
            OutputPipeline(OutputConfig(serve=port), "south", tmp_path / "south")
    monkeypatch.setenv("COFIT_OUTPUT_TOKEN", "sesame\n")  # as from a file
    url = f"http://127.0.0.1:{(port := find_free_port())}/alarms"
    with closing(OutputPipeline(OutputConfig(serve=port), "north", tmp_path)):
        assert [
            fetch_json(url),
            fetch_json(url, Authorization="Bearer x"),
            fetch_json(url, Authorization="Bearer sesame"),
        ] == [401, 401, []]


@pytest.mark.system
def test_live_agent_serves_outputs_and_detects_silent_source(tmp_path):
    path, frames = write_network(tmp_path, 1, 300, source={"follow": True, "time": "t", "step": 1}, period=0.1)
    frame = frames["s0"].assign(t=1_700_000_000 + frames["s0"].index)
    frame[:200].to_csv(tmp_path / "s0.csv", index=False)
    with BackgroundCommand("up", path, "--port=0", "--state", tmp_path / "state", "--serve=0", "--silent=2s") as up:
        url = up.wait_for_log(r"s0: outputs at (\S+)")[1]
        wait_until(
            lambda: len(fetch_json(url)["alarms"]) == 3 and fetch_json(url)["forecasts"].get("y", {}).get("step") == 200
        )
        assert fetch_json(url)["estimates"]["y"]["coefficients"]["u[t-1]"] == pytest.approx(1, abs=0.3)
        wait_until(lambda: "y is silent" in str(up.fetch_agents()["s0"]["monitoring"]["alarms"]))
        last_serial = fetch_json(f"{url}/alarms")[-1]["serial"]
        up.find_children()["s0"].kill()
        url = up.wait_for_log(r"(?s)starting it again.*s0: outputs at (\S+)")[1]
        wait_until(lambda: len(fetch_json(url)["alarms"]) == 3)
        with (tmp_path / "s0.csv").open("a") as file:
            file.write(frame[200:].to_csv(index=False, header=False))
        wait_until(lambda: fetch_json(url)["forecasts"]["y"]["step"] == 300)
        assert [(alarm["state"], alarm["step"]) for alarm in fetch_json(f"{url}/alarms?after={last_serial}")[:3]] == [
            ("cleared", 200)
        ] * 3
        steps = [record["step"] for record in fetch_json(f"{url}/forecasts")]
        assert steps[-200:] == list(range(101, 301))


@pytest.mark.system
def test_up_output_equals_fit_output_and_survives_sigkill(tmp_path):
    path, _ = write_network(tmp_path, 3, 1500, steps_per_round=10)
    flags = ["--forecasts", tmp_path / "f.csv", "--trace", tmp_path / "t.csv"]

    def read_table(name):
        return pd.read_csv(tmp_path / name).sort_values(["agent", "serial"], kind="stable").reset_index(drop=True)

    fit_agents = run_cofit_json("fit", path, *flags)["agents"]
    expected = {name: read_table(name) for name in ("f.csv", "t.csv", "t.estimates.csv")}
    up_agents = run_cofit_json("up", path, "--port=0", "--deadline=10", *flags)[
        "agents"
    ]  # a missed round changes forecasts
    for name, frame in expected.items():
        pd.testing.assert_frame_equal(read_table(name), frame, atol=1e-7)
    assert up_agents["s0"]["monitoring"]["forecasts"]["y"] == pytest.approx(
        fit_agents["s0"]["monitoring"]["forecasts"]["y"]
    )
    with BackgroundCommand("up", path, "--port=0", "--period=0.05", "--json", "--trace", tmp_path / "k.csv") as up:
        wait_until(lambda: (tmp_path / "k.csv").exists() and "s1,300," in (tmp_path / "k.csv").read_text())
        up.find_children()["s1"].send_signal(signal.SIGKILL)
        up.wait_for_result()
    columns = ["agent", "serial", "step", "actual"]
    pd.testing.assert_frame_equal(read_table("k.csv")[columns], expected["t.csv"][columns])


@pytest.mark.system
@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_mqtt_records_equal_file_records(tmp_path, version):
    with Mosquitto(tmp_path) as server, MqttSubscriber(server, "out/#") as subscriber:
        destinations = [tmp_path / "f.jsonl", f"{server.url}/out/{{agent}}/{{column}}?version={version}"]
        cofit.fit(simulate_site(2, 200), outputs=["y", "w"], forecasts=destinations)
        written = pd.DataFrame(read_records(tmp_path / "f.jsonl"))
        wait_until(lambda: len(subscriber.messages), condition=lambda count: count == len(written))
    for (agent, output), output_records in written.groupby(["agent", "output"]):
        assert subscriber.get_distinct_records()[f"out/{agent}/{output}"] == output_records.to_dict("records")


@pytest.mark.system
def test_undelivered_mqtt_records_persist_across_restart(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(mqtt, "ACKNOWLEDGEMENT_TIMEOUT", 0.5)
    path, journal = write_faulty_site(tmp_path), MemoryJournal("one")
    with Mosquitto(tmp_path) as server, MqttSubscriber(server, "out") as subscriber:
        path.write_text(path.read_text().replace('"f.jsonl"', f'["f.jsonl", "{server.url}/out"]'))
        server.stop()
        summary, written = AgentIncarnation(path, journal).run_agent(), read_records(tmp_path / "f.jsonl")
        assert summary.undelivered == len(written) > 500
        assert f"{len(written)} forecasts were not delivered" in caplog.text
        with closing(OutputPipeline(load_config(path).output, "s0", tmp_path)):
            server.start()
            wait_until(lambda: subscriber.get_distinct_records().get("out") == written)


@pytest.mark.system
def test_fit_fails_if_the_server_refuses_the_topic(tmp_path):
    (tmp_path / "acl").write_text("topic readwrite other\n")
    with (
        Mosquitto(tmp_path, f"acl_file {tmp_path / 'acl'}") as server,
        pytest.raises(RunError, match="refuses the topic"),
    ):
        cofit.fit(simulate_site(1, 60), outputs="y", forecasts=f"{server.url}/out")


@pytest.mark.system
@pytest.mark.parametrize("command", ["up", "up --state=state", "agent --name=s0"])
def test_run_with_undelivered_records_fails_and_next_run_delivers_them(tmp_path, command):
    path, _ = write_network(tmp_path, 1, 100)

    def run_command(server):
        flags = ["--forecasts=f.jsonl", f"--forecasts={server.url}/out", "--save=model.json"]
        if command.startswith("up"):
            return run_cofit(*command.split(), path, "--port=0", *flags, cwd=tmp_path)
        (tmp_path / "f.jsonl").unlink(missing_ok=True)
        with BackgroundCommand("broker", path, "--port=0") as broker:
            return run_cofit(*command.split(), "--broker", broker.socket, "--config", path, *flags, cwd=tmp_path)

    (acl := tmp_path / "acl").write_text("topic readwrite other\n")
    with Mosquitto(tmp_path, f"acl_file {acl}") as server:
        failed = run_command(server)
        assert failed.returncode == 1 and (tmp_path / "model.json").exists()
        assert f"cofit: {len(read_records(tmp_path / 'f.jsonl'))} records were not delivered" in failed.stderr
        server.stop()
        acl.write_text("topic readwrite out\n")
        server.start()
        with MqttSubscriber(server, "out") as subscriber:
            run_command(server).check_returncode()
            wait_until(lambda: subscriber.get_distinct_records().get("out") == read_records(tmp_path / "f.jsonl"))
