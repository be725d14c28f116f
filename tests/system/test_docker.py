"""Runs generated Compose projects on a real Docker engine."""

import inspect
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from http.client import HTTPException

import pandas as pd
import pytest
from click.testing import CliRunner

from cofit.cli import main

from support.environment import ROOT, get_shared_path, skip_unless
from support.infrastructure.wan import run_in_namespace
from support.networks import fit_least_squares, write_network
from support.processes import has_settled, run_cofit, run_cofit_json, wait_until
from support.textbook import assert_same_fit, simulate_site

# The timeout includes the engine's installation and the image builds.
pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]
DEMO_AGENTS = [f"agent-{number}" for number in range(1, 7)]
_ENGINE_SCRIPT = (
    "import json, os, sys; print(json.dumps([os.getpid(), dict(os.environ)]), flush=True); sys.stdin.read()"
)


class ComposeProject:
    """A client for the Compose project in `directory`, on the engine from the `engine` fixture."""

    def __init__(self, engine, directory):
        (self._pid, self._environment), self._directory = engine, directory

    def run_docker(self, *arguments):
        command = ["nsenter", f"--net=/proc/{self._pid}/ns/net", "docker", *arguments]
        completed = subprocess.run(
            command, cwd=self._directory, env=self._environment, capture_output=True, text=True, input=""
        )
        assert completed.returncode == 0, completed.stdout + completed.stderr
        return completed.stdout

    def run_compose(self, command_line):
        return self.run_docker("compose", *command_line.split())

    def send_request(self, path, body=None, token=None, port=8080):
        """Return the status and body of a request to localhost:`port` in the engine's network namespace."""

        def fetch_response():
            headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
            request = urllib.request.Request(
                f"http://localhost:{port}{path}", body and json.dumps(body).encode(), headers
            )
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
                    return response.status, response.read()
            except urllib.error.HTTPError as error:
                with error:
                    return error.code, error.read()

        return run_in_namespace(self._pid, fetch_response)

    def wait_for_state(self, condition, description):
        """Poll /api/state and return the first state that satisfies `condition`."""

        def fetch_state():
            with suppress(OSError, HTTPException):
                return json.loads(self.send_request("/api/state")[1])

        return wait_until(fetch_state, condition=lambda state: state and condition(state), description=description)

    def wait_until_live(self, names):
        """Wait until exactly the agents `names` are live and have an estimate, and return all agents."""

        def has_expected_live_agents(state):
            live = {name: agent for name, agent in state["agents"].items() if agent["status"] == "live"}
            return live.keys() == set(names) and all(agent["rows_used"] for agent in live.values())

        return self.wait_for_state(has_expected_live_agents, f"live agents == {names}")["agents"]

    def wait_for_agents(self, names, condition):
        description = inspect.getsource(condition).strip()
        return self.wait_for_state(lambda state: all(condition(state["agents"][name]) for name in names), description)[
            "agents"
        ]

    def wait_until_settled(self):
        return self.wait_for_state(lambda state: has_settled(state, state["agents"]), "phase == settled")["agents"]

    def wait_for_fit(self, expected):
        """Wait for the fit `expected`. A live network never settles, but its mixing converges while no rows arrive."""

        def has_expected_fit(state):
            with suppress(AssertionError):
                assert_same_fit(state["agents"], expected)
                return True

        self.wait_for_state(has_expected_fit, "all agents have the expected fit")


@pytest.fixture(scope="module")
def engine():
    """The PID of a process in the engine's network namespace, and the environment for the Docker client."""
    skip_unless(os.geteuid() == 0, "needs root")
    command = [get_shared_path("tools/with-docker"), sys.executable, "-c", _ENGINE_SCRIPT]
    environment = os.environ | {"EXTRAS": "mqtt", "COFIT_PUSH_TOKEN": "push", "COFIT_OUTPUT_TOKEN": "pull"}
    environment |= {"COMPOSE_PROJECT_NAME": "cofit-test"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


@contextmanager
def start_project(engine, directory, options=""):
    project = ComposeProject(engine, directory)
    try:
        project.run_compose(f"up --detach --wait {options}")
        yield project
    finally:
        print(project.run_compose("logs --tail 30"))
        project.run_compose("down --volumes")


def check_confinement(project):
    """Assert that the containers are healthy and non-root, share no volume, and publish only the dashboard."""
    containers = json.loads(project.run_docker("inspect", *project.run_compose("ps --quiet").split()))
    services = {container["Config"]["Labels"]["com.docker.compose.service"]: container for container in containers}
    assert services.keys() == {"broker", *DEMO_AGENTS}
    assert {container["State"]["Health"]["Status"] for container in containers} == {"healthy"}
    assert all(os.stat(f"/proc/{container['State']['Pid']}/status").st_uid for container in containers)
    published = [port for container in containers for port in container["NetworkSettings"]["Ports"].values()]
    assert published == [[{"HostIp": "127.0.0.1", "HostPort": "8080"}]]
    volumes = [mount["Name"] for container in containers for mount in container["Mounts"]]
    assert len(set(volumes)) == len(volumes) == 2 * len(containers)

    find_arguments = "/ -xdev -type f ( -name secret.key -o -path /keys/* -o -path /state/* ) -print"
    image = services["broker"]["Image"]
    assert not project.run_docker(
        "run", "--rm", "--user=0", "--network=none", "--entrypoint=find", image, *find_arguments.split()
    )

    assert [project.send_request(path)[0] for path in ("/", "/api/view", "/healthz", "/metrics")] == [200] * 4
    assert project.send_request("/api/evict", {"name": "agent-1"})[0] == 401


def test_demo_survives_agent_kill_scale_up_and_restart(engine):
    with start_project(engine, ROOT, "--build") as project:
        project.wait_until_live(DEMO_AGENTS)
        check_confinement(project)
        keys = project.run_compose("exec broker cofit keys list")

        # No agent can identify the model alone, because each excites only one of the three inputs.
        agents_before = project.wait_for_agents(DEMO_AGENTS, lambda agent: agent["error"] < 0.15)
        assert min(agent["alone_error"] for agent in agents_before.values()) > 0.9

        project.run_compose("kill agent-3")
        survivors = [name for name in DEMO_AGENTS if name != "agent-3"]
        last_round = max(agent["round"] for agent in project.wait_until_live(survivors).values())
        project.wait_for_agents(survivors, lambda agent: agent["round"] > last_round + 6 and agent["error"] < 0.15)

        project.run_compose("start agent-3")
        last_round = max(agent["round"] for agent in project.wait_until_live(DEMO_AGENTS).values())
        agents_after = project.wait_for_agents(
            DEMO_AGENTS, lambda agent: agent["round"] > last_round + 6 and agent["error"] < 0.15
        )
        assert agents_after["agent-3"]["rows_used"] > agents_before["agent-3"]["rows_used"]

        project.run_compose("scale agent-7=1")
        scaled_agents = [*DEMO_AGENTS, "agent-7"]
        project.wait_until_live(scaled_agents)
        agents_before = project.wait_for_agents(
            scaled_agents, lambda agent: agent["error"] < 0.15 and agent["rows_used"] > 300
        )

        project.run_compose("down")
        assert not project.run_docker("ps", "--all", "--quiet")
        project.run_compose("up --detach --scale agent-7=1")
        resumed = project.wait_until_live(scaled_agents)
        # The demo keeps producing rows, so the estimate changes. The next test compares a constant one exactly.
        last_round = max(resumed[name]["round"] for name in scaled_agents)
        agents_after = project.wait_for_agents(scaled_agents, lambda agent: agent["round"] > last_round + 15)
        for name in scaled_agents:
            assert agents_after[name]["rows_used"] >= agents_before[name]["rows_used"]
            assert agents_after[name]["error"] < 0.15
        # Inputs are white, so stderr is a function of the row count. Losing one site would add 22% or more.
        for input_index, term in enumerate(["heater[t-1]", "fan[t-1]", "sun[t-1]"]):
            row_count = sum(agents_after[name]["rows_used"] for name in scaled_agents[input_index::3])
            standard_errors = [agent["stderr"]["temperature"][term] for agent in agents_after.values()]
            assert standard_errors == pytest.approx([0.5 / row_count**0.5] * 7, rel=0.1)
        assert project.run_compose("exec broker cofit keys list") == keys

        project.run_compose("exec broker cofit evict agent-7")
        project.run_compose("exec broker cofit keys revoke agent-6")
        project.wait_until_live([name for name in scaled_agents if name != "agent-6"])


def test_custom_network_matches_least_squares_and_accepts_added_live_agent(engine, tmp_path):
    directory = tmp_path / "my $network"
    directory.mkdir()
    path, frames = write_network(directory, 2, 2000)
    frames["Hall 2: $HOME"] = frames.pop("s1")
    text = path.read_text().replace("[agents.s1]", '[agents."Hall 2: $HOME"]')
    path.write_text(text + '[output]\ntrace = "out/{agent}.csv"\nsave = "model.json"\n')
    run_cofit("compose", path).check_returncode()

    with start_project(engine, directory) as project:
        assert_same_fit(project.wait_until_settled(), fit_least_squares(frames))

        with path.open("a") as file:
            file.write('[agents.late]\nsource = "push://127.0.0.1:9000/in"\noutput = { serve = 9100 }\n')
        run_cofit("compose", path, "--force").check_returncode()
        project.run_compose("up --detach --wait")
        frames["late"] = simulate_site(1, 300, seed=5)["s0"]
        rows = frames["late"].to_dict("records")
        project.wait_for_state(lambda state: state["agents"].get("late", {}).get("status") == "live", "late is live")
        assert [project.send_request("/in", rows, token, port=9000)[0] for token in (None, "push")] == [401, 200]
        assert [project.send_request("/", token=token, port=9100)[0] for token in (None, "pull")] == [401, 200]
        project.wait_for_fit(fit_least_squares(frames))

        # The pushed rows exist only in the volumes.
        project.run_compose("down")
        project.run_compose("up --detach")
        project.wait_for_fit(fit_least_squares(frames))

        project.run_compose("cp s0:/state/output .")
        assert list(pd.read_csv(directory / "output/out/s0.csv")["step"]) == list(range(2, 2000))
        project.run_compose("cp broker:/state/output .")  # the broker saved the model at shutdown
        run_cofit("predict", directory / "output/model.json", directory / "s0.csv").check_returncode()


def test_custom_armax_network_matches_fit(engine, tmp_path, monkeypatch):
    path, _ = write_network(tmp_path, 3, 2000, model={"kind": "armax", "order": "na=2,nb=2,nc=1"}, deadline=30)
    for file in tmp_path.iterdir():  # readable only by a non-root user
        os.chown(file, 1234, 1234)
        file.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: 1234)
        assert CliRunner().invoke(main, ["compose", str(path)]).exit_code == 0
    with start_project(engine, tmp_path) as project:
        assert project.send_request("/")[0] == 200
        agents = project.wait_until_settled()
    assert all(len(agent["polynomials"]["C"]) == 2 for agent in agents.values())
    assert_same_fit(agents, run_cofit_json("fit", path)["agents"])
