"""Tests the files that `cofit compose` generates. tests/system/test_docker.py runs them."""

import os
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from cofit.cli import main

from support.environment import ROOT


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    for name in ("north.csv", "south.csv", "meter.py"):
        Path(name).write_text("y\n1\n")


def run_compose(*arguments, status=0):
    result = CliRunner().invoke(main, ["compose", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def write_config(text):
    Path("network.toml").write_text(f'[model]\noutputs = ["y"]\n{text}\n')


def generate_services(text):
    write_config(text)
    run_compose("network.toml", "--force", "--checkout", ROOT)
    return yaml.safe_load(Path("compose.yaml").read_text())["services"]


def get_bind_mounts(service):
    bind_mounts = [volume for volume in service["volumes"] if isinstance(volume, dict)]
    assert all(mount["read_only"] for mount in bind_mounts)
    return {mount["target"]: mount["source"] for mount in bind_mounts}


def test_committed_compose_file_matches_generated_demo():
    run_compose("demo:", "--checkout", ".", "--to", "demo.yaml")
    assert Path("demo.yaml").read_text() == (ROOT / "compose.yaml").read_text()


def test_each_service_mounts_only_its_own_data_and_keys():
    services = generate_services('[source]\nurl = "{agent}.csv"\n[agents.north]\n[agents.south]')
    config_mount = {"/network/network.toml": "./network.toml"}
    assert get_bind_mounts(services["broker"]) == config_mount
    assert get_bind_mounts(services["south"]) == config_mount | {"/data/south.csv": "./south.csv"}
    assert services["south"]["volumes"][:2] == ["south-state:/state", "south-keys:/keys:ro"]
    assert [name for name, service in services.items() if "ports" in service] == ["broker"]


@pytest.mark.parametrize("name", ["broker", "keys", "no", "1e3", "a: b #c", "$HOME", "../x", "北京", "-x", "a\u2028b"])
def test_agent_name_is_preserved_as_string(name):
    services = generate_services(f'[agents."{name}"]\nsource = "north.csv"')
    (agent,) = (service for key, service in services.items() if key not in ("keys", "broker"))
    escaped_name = name.replace("$", "$$")
    assert agent["command"][:3] == ["agent", "--name", escaped_name]
    assert services["keys"]["command"] == ["--", escaped_name]


@pytest.mark.parametrize(
    ("source", "container_url"),
    [('{ url = "north.csv", follow = true }', "/data/north.csv"), ('"python:meter.py:f"', "python:/data/meter.py:f")],
)
def test_followed_file_and_python_source_mount_their_directory(source, container_url):
    agent = generate_services(f"[agents.north]\nsource = {source}")["north"]
    assert get_bind_mounts(agent)["/data"] == "."
    assert agent["command"][-2:] == ["--source", container_url]


def test_port_is_published_on_configured_address_and_requires_token():
    agent = generate_services('[output]\nserve = 9100\n[agents.north]\nsource = "push://localhost:9000/in"')["north"]
    assert agent["ports"] == ["127.0.0.1:9000:9000", "127.0.0.1:9100:9100"]
    assert agent["command"][-4:] == ["--source", "push://0.0.0.0:9000/in", "--serve", "0.0.0.0:9100"]
    assert all(":?" in agent["environment"][token] for token in ("COFIT_PUSH_TOKEN", "COFIT_OUTPUT_TOKEN"))


def test_outputs_use_state_volume_and_credentials_are_not_written(monkeypatch):
    monkeypatch.setenv("COFIT_MQTT_PASSWORD", "swordfish")
    output = 'forecasts = ["out/{agent}.csv", "mqtt://mosquitto/next"]\ntrace = "/var/trace.csv"'
    agent = generate_services(f'[output]\n{output}\n[agents.north]\nsource = "north.csv"')["north"]
    assert " ".join(agent["command"][-6:]) == (
        "--forecasts /state/output/out/{agent}.csv --forecasts mqtt://mosquitto/next "
        "--trace /state/output/var/trace.csv"
    )
    assert agent["environment"]["COFIT_MQTT_PASSWORD"] is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no agent is listed"),
        ('[agents.north]\nsource = "absent.csv"', "absent.csv: no such file"),
        ('[agents.north]\nsource = "-"', "has no standard input"),
        ('[agents.north]\nsource = "mqtt://localhost/x"', "is the container itself"),
        ('[agents.north]\nsource = "push://127.0.0.1:0/x"', "needs a fixed port"),
        ('[agents.north]\nsource = "python:meter:read"', "needs the module's file"),
        ('[output]\nalarms = "mqtt://127.0.0.1/x"\n[agents.north]\nsource = "north.csv"', "is the container itself"),
    ],
)
def test_config_unsupported_in_container_is_rejected(text, message):
    write_config(text)
    initial_files = sorted(os.listdir())
    assert message in run_compose("network.toml", status=2)
    assert sorted(os.listdir()) == initial_files


@pytest.mark.parametrize("name", ["1e3", "0o17", "08", "y", "N"])
def test_name_that_compose_would_parse_as_number_or_boolean_is_quoted(name):
    generate_services(f'[agents.{name}]\nsource = "north.csv"')
    tokens = [token for token in yaml.scan(Path("compose.yaml").read_text()) if getattr(token, "value", None) == name]
    assert tokens and not any(token.plain for token in tokens)


def test_merge_key_as_agent_name_is_preserved_as_string():
    assert generate_services('[agents."<<"]\nsource = "north.csv"')["keys"]["command"] == ["--", "<<"]


def test_dollar_in_source_path_is_escaped():
    Path("$HOME.csv").write_text("y\n1\n")
    agent = generate_services('[agents.north]\nsource = "$HOME.csv"')["north"]
    assert get_bind_mounts(agent)["/data/$$HOME.csv"] == "./$$HOME.csv"
    assert agent["command"][-1] == "/data/$$HOME.csv"


def test_pip_requirement_is_preserved_in_pyproject():
    requirement = 'meter @ file:///opt/\U0001f4e6.whl ; sys_platform == "linux"'
    run_compose("demo:", "--pip", requirement)
    project = tomllib.loads(Path(".cofit-image/pyproject.toml").read_text())["project"]
    assert project["dependencies"][-1] == requirement


def test_existing_file_is_replaced_only_with_force():
    Path("compose.yaml").write_text("mine")
    assert "--force" in run_compose("demo:", status=2)
    assert Path("compose.yaml").read_text() == "mine"


def test_image_tag_depends_on_build_context():
    def generate_image_tag(*options):
        run_compose("demo:", "--force", *options)
        return yaml.safe_load(Path("compose.yaml").read_text())["services"]["broker"]["image"]

    assert generate_image_tag() == generate_image_tag() != generate_image_tag("--pip", "pyserial")
    assert "pyserial" in Path(".cofit-image/pyproject.toml").read_text()


def test_containers_use_current_uid_and_never_root(monkeypatch):
    Path("north.csv").chmod(0o600)
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    assert generate_services('[agents.north]\nsource = "north.csv"')["keys"]["build"]["args"] == {"USER_ID": "1234"}
    monkeypatch.setattr(os, "getuid", lambda: 0)
    assert "north.csv: containers don't run as root" in run_compose("network.toml", "--force", status=2)
