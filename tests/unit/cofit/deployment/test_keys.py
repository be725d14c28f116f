"""Tests `cofit keys` and the key directories that it writes."""

import json
import shutil
import subprocess

import pytest
import zmq
from click.testing import CliRunner

from cofit.cli import main
from cofit.common.network.keys import Keys
from cofit.common.storage.paths import get_agent_directory

from support.environment import ROOT


@pytest.fixture(autouse=True)
def key_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COFIT_KEYS", "keys/broker")
    run_keys("make", "keys", "north", "south")
    return tmp_path / "keys"


def run_keys(*arguments, status=0):
    result = CliRunner().invoke(main, ["keys", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read_enrolled_keys(key_root):
    return {name: key for key, name in Keys.load(key_root / "broker").read_enrolled_keys().items()}


def read_files(key_root):
    return {path: path.read_bytes() for path in key_root.rglob("*") if path.is_file()}


def test_secret_key_has_mode_600_and_is_stored_once(key_root):
    broker = Keys.load(key_root / "broker")
    for directory in [key_root / "broker", *key_root.glob("agents/*")]:
        secret = (directory / "secret.key").read_bytes().strip()
        assert [path for path, text in read_files(key_root).items() if secret in text] == [directory / "secret.key"]
        assert (directory / "secret.key").stat().st_mode & 0o777 == 0o600
        assert (directory / "public.key").read_bytes().strip() == zmq.curve_public(secret)
        assert secret.decode() not in run_keys("list") + repr(Keys.load(directory))
    assert read_enrolled_keys(key_root) == {
        name: Keys.load(key_root / "agents" / name).public for name in ("north", "south")
    }
    assert Keys.load(key_root / "agents/north").read_broker_key() == broker.public


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_ignores_secret_keys(key_root):
    subprocess.run(["git", "init", "-q"], check=True)
    untracked_files = subprocess.run(
        ["git", "status", "-s", "-uall"], check=True, capture_output=True, text=True
    ).stdout
    assert "north.pub" in untracked_files and "secret.key" not in untracked_files


def test_repeated_make_preserves_existing_keys(key_root):
    initial_state = read_files(key_root)
    run_keys("make", "keys", "north", "south", "--config", ROOT / "examples/weather/network.toml")
    assert initial_state.items() < read_files(key_root).items()
    assert read_enrolled_keys(key_root).keys() == {"north", "south", "EWR", "JFK", "LGA"}


def test_enrolled_key_is_not_replaced_when_agent_directory_is_absent(key_root):
    initial_state = read_enrolled_keys(key_root)
    shutil.rmtree(key_root / "agents/north")
    assert "stored elsewhere" in run_keys("make", "keys", "north")
    assert read_enrolled_keys(key_root) == initial_state


def test_broker_key_is_not_created_for_agents_of_another_broker(key_root):
    shutil.rmtree(key_root / "broker")
    assert "for another broker" in run_keys("make", "keys", "north", status=2)
    assert not (key_root / "broker").exists()
    run_keys("make", "keys", "north", "--renew")
    assert Keys.load(key_root / "agents/north").read_broker_key() == Keys.load(key_root / "broker").public


def test_revocation_is_permanent(key_root):
    old_key = read_enrolled_keys(key_root)["north"]
    assert "cofit evict north" in run_keys("revoke", "north")
    run_keys("revoke", "north")
    assert "north: revoked" in run_keys("make", "keys", "north", "south")
    assert "has been revoked" in run_keys("enrol", "west", "keys/agents/north", status=2)
    assert read_enrolled_keys(key_root).keys() == {"south"}

    run_keys("make", "keys", "north", "--renew")
    entries = [tuple(agent.values()) for agent in json.loads(run_keys("list", "--json"))["agents"]]
    assert entries[:2] == [
        ("north", "enrolled", Keys.load(key_root / "agents/north").public),
        ("north", "revoked", old_key),
    ]


def test_renewing_revokes_the_old_key(key_root):
    initial_state = read_enrolled_keys(key_root)
    run_keys("make", "keys", "north", "--renew")
    assert (
        read_enrolled_keys(key_root)
        == initial_state | {"north": Keys.load(key_root / "agents/north").public}
        != initial_state
    )
    assert f"{initial_state['north']}  revoked   north" in run_keys("list")


def test_agent_key_created_remotely_can_be_enrolled(key_root, tmp_path):
    run_keys("make", "site", "--broker", "keys/broker/public.key")
    copied_key_path = tmp_path / "copied.txt"
    copied_key_path.write_bytes(
        b"\xef\xbb\xbf" + (tmp_path / "site/public.key").read_bytes().replace(b"\n", b"\r\n\r\n")
    )
    run_keys("enrol", "west", copied_key_path)
    assert read_enrolled_keys(key_root)["west"] == Keys.load(tmp_path / "site").public
    assert Keys.load(tmp_path / "site").read_broker_key() == Keys.load(key_root / "broker").public


@pytest.mark.parametrize("name", ["../../x", "broker", ".", "a b ", "北京", "-x", "é" * 128])
def test_agent_name_is_preserved(key_root, name):
    run_keys("make", "keys", "--", name)
    assert read_enrolled_keys(key_root)[name] == Keys.load(get_agent_directory(key_root, name)).public
    run_keys("revoke", "--", name)
    assert read_enrolled_keys(key_root).keys() == {"north", "south"}
    assert [path.name for path in key_root.parent.iterdir()] == ["keys"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["revoke", "nort"], "did you mean 'north'?"),
        (["enrol", "west", "keys/agents/north"], "this is the key of 'north'"),
        (["enrol", "west", "keys/broker"], "this is the key of the broker"),
        (["enrol", "west", "keys/agents/north/secret.key"], "this is a secret key"),
        (["enrol", "west", ROOT / "LICENSE"], "this is not a key"),
        (["enrol", "west", "absent.key"], "No such file"),
        (["list", "--keys", "keys"], "one key directory"),
        (["list", "--keys", "keys/agents/north"], "no allow-list here"),
        (["make", "keys", "west", "a\nb"], "no control characters"),
        (["make", "keys/broker", "--broker", "keys/broker", "--renew"], "this is a broker's key directory"),
        (["make", "keys/broker/secret.key/x"], "Not a directory"),
    ],
)
def test_invalid_arguments_are_reported_and_change_no_files(key_root, arguments, message):
    initial_state = read_files(key_root)
    assert message in run_keys(*arguments, status=2)
    assert read_files(key_root) == initial_state


def test_second_key_for_enrolled_name_is_rejected(key_root):
    run_keys("make", "site", "--broker", "keys/broker")
    assert "revoke that one first" in run_keys("enrol", "north", "site", status=2)


def test_malformed_allow_list_files_are_ignored(key_root):
    initial_state, directory = read_enrolled_keys(key_root), key_root / "broker/enrolled"
    (directory / "empty.pub").touch()
    (directory / "binary.pub").write_bytes(bytes(range(256)))
    (directory / "overflow.pub").write_text("#" * 40 + " overflow")
    (directory / "directory.pub").mkdir()
    assert read_enrolled_keys(key_root) == initial_state


def test_key_copied_into_allow_list_can_be_revoked(key_root):
    run_keys("make", "site", "--broker", "keys/broker")
    shutil.copy("site/public.key", key_root / "broker/enrolled/west.pub")
    assert "west" in read_enrolled_keys(key_root)
    run_keys("revoke", "west")
    assert "west" not in read_enrolled_keys(key_root)


def test_renew_without_names_is_rejected():
    assert "name them" in run_keys("make", "keys", "--renew", status=2)
