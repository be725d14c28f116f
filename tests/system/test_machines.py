"""Tests the multi-host deployment guide: runs the systemd units' commands on hosts with a 50 ms one-way delay."""

import configparser
import os
import shutil
import socket
import subprocess
import time

import pytest

from cofit.client import Client

from support.environment import ROOT, skip_unless
from support.infrastructure.wan import Wan
from support.networks import fit_least_squares, write_network
from support.processes import BackgroundCommand, has_settled, run_cofit, wait_until
from support.textbook import assert_same_fit

pytestmark = pytest.mark.system
UNIT_DIRECTORY = ROOT / "deploy/systemd"
PACKET_DELAY = 0.05


def get_unit_arguments(unit, root, name="", options=""):
    """Return the cofit arguments in the ExecStart of `unit`, with absolute paths moved under `root`."""
    sections = configparser.ConfigParser(interpolation=None)
    sections.read(UNIT_DIRECTORY / unit)
    command_line = sections["Service"]["ExecStart"].replace("\\\n", " ").replace("%i", name).replace(" /", f" {root}/")
    return command_line.replace("$OPTIONS", options).split()[1:]


def test_units_pass_systemd_verify(tmp_path):
    skip_unless(shutil.which("systemd-analyze"), "needs systemd")
    for unit in UNIT_DIRECTORY.iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/cofit/bin/cofit", shutil.which("true")))
    command = ["systemd-analyze", "verify", "cofit-broker.service", "cofit-agent@north.service"]
    completed = subprocess.run(command, env=os.environ | {"SYSTEMD_UNIT_PATH": f"{tmp_path}:"}, capture_output=True)
    assert (completed.returncode, completed.stdout + completed.stderr) == (0, b"")


def test_hosts_with_latency_reach_pooled_fit(tmp_path):
    path, frames = write_network(tmp_path, 4, 3000, steps_per_round=15, deadline=2)
    broker_directory = tmp_path / "broker/etc/cofit"
    run_cofit("keys", "make", broker_directory / "keys").check_returncode()
    shutil.copy(path, broker_directory)

    with Wan(["broker", *frames], PACKET_DELAY, ports=[5570, 5571]) as wan:

        def start_on_host(host, arguments):
            environment = os.environ | {
                "COFIT_BROKER": f"tcp://{wan.addresses['broker']}:5570",
                "TMPDIR": str(tmp_path),
            }
            return wan.enter_context(BackgroundCommand(*arguments, prefix=wan.hosts[host].prefix, env=environment))

        def start_agent(name):
            options = f"--source {tmp_path / name}.csv" + f" --advertise {wan.addresses[name]}" * (name == "s3")
            return start_on_host(name, get_unit_arguments("cofit-agent@.service", tmp_path / name, name, options))

        def fetch_state():
            return wan.run_on_host("broker", Client(broker.url).state)

        wan.add_tunnel("s3", "broker")  # s3's auto-detected address is now unreachable for its peers
        broker = start_on_host("broker", get_unit_arguments("cofit-broker.service", tmp_path / "broker"))
        agents = {}
        for name in frames:
            key_directory = tmp_path / name / "etc/cofit/keys/agents" / name
            run_cofit(
                "keys", "make", key_directory, "--broker", broker_directory / "keys/broker/public.key"
            ).check_returncode()
            run_cofit(
                "keys", "enrol", name, key_directory / "public.key", "--keys", broker_directory / "keys/broker"
            ).check_returncode()
            agents[name] = start_agent(name)

        wait_until(lambda: fetch_state()["rounds"], condition=lambda round_count: round_count > 40)
        agents["s1"].kill_group()
        start_agent("s1")
        broker.wait_for_log("s1 restarted")
        result = wait_until(fetch_state, condition=lambda document: has_settled(document, frames))

        start_time = time.monotonic()
        wan.run_on_host("s0", lambda: socket.create_connection((wan.addresses["s2"], 5571), timeout=30).close())
        assert time.monotonic() - start_time >= 2 * PACKET_DELAY

    assert_same_fit(result["agents"], fit_least_squares(frames))
    assert b"CURVE" in wan.captured_bytes and len(wan.captured_bytes) > 200_000
    assert not [plaintext for plaintext in (b"incarnation", b"moments", b"y[t-1]") if plaintext in wan.captured_bytes]
