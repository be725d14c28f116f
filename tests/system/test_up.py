"""Tests `cofit up` and `cofit demo` with real processes and sockets."""

import asyncio
import json
import os
import resource
import signal
import socket

import psutil
import pytest

import cofit
from cofit.inputs.demo import build_demo_config
from cofit.runners.supervisor import Supervisor

from support.environment import ROOT, get_shared_path
from support.literal_algorithm import build_paper_case, compute_distance
from support.networks import fit_least_squares, write_network
from support.processes import BackgroundCommand, run_cofit, run_cofit_json, wait_until
from support.textbook import assert_same_fit

WEATHER_CONFIG = ROOT / "examples" / "weather" / "network.toml"


def get_coefficients(result):
    return {name: agent["coefficients"] for name, agent in result["agents"].items()}


@pytest.mark.parametrize("hosting_flags", [[], ["--processes", 2]])
def test_up_matches_algorithm_1(tmp_path, hosting_flags):
    path, expected = build_paper_case(tmp_path)
    result = run_cofit_json("up", path, "--port", 0, "--deadline", 30, *hosting_flags)
    assert compute_distance(result["agents"], expected) < 1e-7
    assert all(agent["capacity"] > 30 for agent in result["agents"].values())  # the initial capacity is 3


def test_low_soft_file_descriptor_limit_is_raised():
    def lower_descriptor_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    result = run_cofit_json(
        "demo", "--port", 0, "--steps", 50, "--processes", 1, preexec_fn=lower_descriptor_limit, timeout=60
    )
    assert len(result["agents"]) == 6


def test_up_matches_fit_in_coefficients_and_rmse():
    result, fitted = run_cofit_json("up", WEATHER_CONFIG, "--port", 0, "--deadline", 10), cofit.fit(WEATHER_CONFIG)
    assert compute_distance(result["agents"], get_coefficients(fitted)) < 1e-10
    for name, agent in result["agents"].items():
        assert agent["rmse"] == pytest.approx(fitted.agents[name]["rmse"], rel=1e-10)
        assert agent["rows_used"] == fitted.agents[name]["rows_used"]


@pytest.mark.system
def test_twelve_processes_reach_pooled_fit_of_beijing_data(tmp_path):
    """Another test compares `fit` with statsmodels at a 100 times smaller tolerance."""
    path = tmp_path / "network.toml"
    files = get_shared_path("data/beijing").glob("*.csv")
    path.write_text(
        '[model]\noutputs = ["PM2.5"]\ninputs = ["WSPM", "DEWP"]\norder = 6\n'
        '[source]\ntime = ["year", "month", "day", "hour"]\n'
        + "".join(f"[agents.{file.stem}]\nsource = {json.dumps(str(file))}\n" for file in files)
    )
    result, fitted = run_cofit_json("up", path, "--port", 0), cofit.fit(path)
    assert len(result["agents"]) == 12
    assert compute_distance(result["agents"], get_coefficients(fitted)) < 1e-9
    for name, agent in result["agents"].items():
        assert agent["stderr"]["PM2.5"] == pytest.approx(fitted.agents[name]["stderr"]["PM2.5"], rel=1e-6)


def test_demo_converges_with_diffusion_but_not_locally():
    short_run, long_run = (
        run_cofit_json("demo", "--port", 0, "--steps", step_count, "--steps-per-round", 500, "--processes", 2)["agents"]
        for step_count in (500, 8000)
    )
    for name, agent in long_run.items():
        assert agent["error"] < min(0.07, short_run[name]["error"] / 2)
        assert agent["alone_error"] > 1


@pytest.mark.parametrize("stop_method", ["ctrl-c", "ctrl-c at once", "terminate", "kill"])
def test_shutdown_terminates_all_child_processes(stop_method, tmp_path):
    with BackgroundCommand(
        "demo", "--port", 0, "--agents", 2, "--endless", "--json", env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as demo:
        wait_until(demo.find_children, condition=lambda children: len(children) == 3)
        if stop_method != "ctrl-c at once":
            wait_until(
                demo.fetch_agents,
                condition=lambda agents: sum(bool(agent.get("rows_used")) for agent in agents.values()) == 2,
            )
        children = list(demo.find_children().values())
        listen_addresses = [
            connection.laddr.ip
            for child in children
            for connection in child.net_connections()
            if connection.status == "LISTEN"
        ]
        assert set(listen_addresses) == {"127.0.0.1"}
        if stop_method.startswith("ctrl-c"):
            os.killpg(demo.process.pid, signal.SIGINT)
        else:
            getattr(demo.process, stop_method)()
        status = demo.process.wait(60)
        if stop_method == "kill":
            wait_until(lambda: all(map(has_exited, children)))
        else:
            assert status == 0
            assert all(map(has_exited, children))
            assert "Traceback" not in demo.log
            assert not [path for path in tmp_path.rglob("*") if path.is_file()]
        if stop_method == "ctrl-c":
            assert len(json.loads(demo.output)["agents"]) == 2


async def test_broker_writes_result_after_agent_stop_timeout(tmp_path):
    supervisor = Supervisor(build_demo_config(1), tmp_path, agent_stop_timeout=0)
    task = asyncio.create_task(supervisor.run())
    supervisor.on_ready = lambda url: task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and supervisor.document["model"]["outputs"] == ["temperature"]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_port_in_use_is_reported_once():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        for arguments, suggested_flag in (
            (["up", "--port", port], "--port"),
            (["broker", "--port", 0, "--bind", f"127.0.0.1:{port}"], "--bind"),
        ):
            completed = run_cofit(*arguments, WEATHER_CONFIG)
            assert (completed.returncode, completed.stdout, completed.stderr.count("\n")) == (2, "", 1)
            assert str(port) in completed.stderr
            assert suggested_flag in completed.stderr


def test_file_replays_at_full_speed_after_live_source_ends(tmp_path):
    """At the live round rate, the file's 900 steps would take six minutes."""
    path, frames = write_network(tmp_path, 2, 900, deadline=10)
    path.write_text(path.read_text().replace('"s0.csv"', '"-"'))
    result = run_cofit_json("up", path, "--port", 0, input=frames["s0"].to_csv(index=False), timeout=100)
    assert_same_fit(result["agents"], fit_least_squares(frames))
