"""Creates the key directories that `common/network/keys.py` reads, and modifies a broker's allow-list."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import zmq
from pydantic import TypeAdapter, ValidationError

from cofit.common.config.network_file import AgentName
from cofit.common.errors import InputError, format_suggestion
from cofit.common.limits import MAX_NAME
from cofit.common.network.keys import (
    BROKER_KEY_FILE,
    ENROLLED_DIRECTORY,
    PUBLIC_KEY_FILE,
    SECRET_KEY_FILE,
    Keys,
    list_key_files,
    read_key,
)
from cofit.common.storage.atomic_write import replace_file
from cofit.common.storage.paths import encode_file_name, get_agent_directory

_REVOKED_DIRECTORY = "revoked"
_NAME_ADAPTER = TypeAdapter[str](AgentName)


class AllowList:
    """The enrolled and revoked keys in a broker's key directory. `enrolled` and `revoked` map keys to agent names.

    Each change is atomic, so a running broker never reads a partial file. Revocation is permanent.
    """

    def __init__(self, directory: Path) -> None:
        self.broker = Keys.load(directory)
        if not (directory / ENROLLED_DIRECTORY).is_dir():
            raise InputError(f"{directory}: there is no allow-list here; set --keys to the broker's key directory")
        self._directory = directory
        self._files = list_key_files(directory / ENROLLED_DIRECTORY)
        self.enrolled = dict(self._files.values())
        self.revoked = (
            dict(list_key_files(directory / _REVOKED_DIRECTORY).values())
            if (directory / _REVOKED_DIRECTORY).exists()
            else {}
        )

    def enrol_key(self, name: str, key: str) -> None:
        """Add public `key` for agent `name`. Raise InputError if it is revoked or conflicts with an enrolled key."""
        check_name(name)
        if self.enrolled.get(key) == name:
            return
        if key in self.revoked:
            raise InputError(f"this key has been revoked; make a new one for {name!r} with `cofit keys make --renew`")
        if key in self.enrolled or key == self.broker.public:
            owner = repr(self.enrolled[key]) if key in self.enrolled else "the broker"
            raise InputError(f"this is the key of {owner}; create a separate key for {name!r}")
        if name in self.enrolled.values():
            raise InputError(f"{name!r} is enrolled with another key; revoke that one first")
        path = self._directory / ENROLLED_DIRECTORY / f"{encode_file_name(name)}.pub"
        if path in self._files:
            raise InputError(f"{path}: this file enrols {self._files[path][1]!r}; rename it")
        replace_file(path, f"{key} {name}\n")
        self._files[path], self.enrolled[key] = (key, name), name

    def revoke_key(self, name: str) -> None:
        """Move all keys of agent `name` to the revoked list. Raise InputError if `name` is unknown."""
        known_names = [*self.enrolled.values(), *self.revoked.values()]
        if name not in known_names:
            hint = format_suggestion(name, known_names) if known_names else "the allow-list is empty"
            raise InputError(f"no key is enrolled for {name!r}; {hint}")
        keys = {key for key, owner in self._files.values() if owner == name}
        (self._directory / _REVOKED_DIRECTORY).mkdir(exist_ok=True)
        for path, (key, _) in list(self._files.items()):
            if key in keys:
                replace_file(self._directory / _REVOKED_DIRECTORY / f"{key.encode().hex()}.pub", f"{key} {name}\n")
                path.unlink()
                del self._files[path]
                self.enrolled.pop(key, None)
                self.revoked[key] = name


def create_network_keys(root: Path, names: Sequence[str], renew: bool = False) -> Iterator[str]:
    """Create the missing keys in `root`/broker and `root`/agents/NAME, and yield a status line for each.

    With `renew`, the agents in `names` get new keys and their old keys are revoked.
    """
    for name in names:
        check_name(name)
    broker_directory = root / "broker"
    is_new = not (broker_directory / SECRET_KEY_FILE).exists()
    broker_key = None if is_new else Keys.load(broker_directory).public
    for name in () if renew else names:
        _check_broker_key(get_agent_directory(root, name), broker_key)
    (broker_directory / ENROLLED_DIRECTORY).mkdir(parents=True, exist_ok=True)
    if is_new:
        _create_key_pair(broker_directory)
    yield f"broker: {'made' if is_new else 'kept'} {broker_directory}"
    allow_list = AllowList(broker_directory)
    for name in dict.fromkeys(names):
        directory = get_agent_directory(root, name)
        has_secret = (directory / SECRET_KEY_FILE).exists()
        if name in allow_list.enrolled.values() and renew:
            allow_list.revoke_key(name)
        if not has_secret and name in allow_list.enrolled.values():
            yield f"{name}: already enrolled, with a secret key that is stored elsewhere; --renew replaces it"
        elif (key := create_agent_keys(directory, allow_list.broker.public, renew).public) in allow_list.revoked:
            yield f"{name}: revoked; --renew makes a new key"
        else:
            allow_list.enrol_key(name, key)
            yield f"{name}: {'kept' if has_secret and not renew else 'made and enrolled'} {directory}"


def create_agent_keys(directory: Path, broker: str, renew: bool = False) -> Keys:
    """Create an agent's keys in `directory` for the broker whose public key is `broker`, and return them.

    Existing keys are replaced only with `renew`.
    """
    if (directory / ENROLLED_DIRECTORY).exists():
        raise InputError(f"{directory}: this is a broker's key directory; use a new directory for the agent")
    if not renew:
        _check_broker_key(directory, broker)
    if renew or not (directory / SECRET_KEY_FILE).exists():
        _create_key_pair(directory)
    if renew or not (directory / BROKER_KEY_FILE).exists():
        replace_file(directory / BROKER_KEY_FILE, f"{broker}\n")
    return Keys.load(directory)


def read_public_key(path: Path) -> str:
    """Return the public key in `path`, which is a key file or a directory that contains public.key."""
    if path.name == SECRET_KEY_FILE:
        raise InputError(
            f"{path}: this is a secret key, which must not be shared; use the {PUBLIC_KEY_FILE} in the same directory"
        )
    return read_key(path / PUBLIC_KEY_FILE if path.is_dir() else path)


def _create_key_pair(directory: Path) -> None:
    """Write a new CURVE key pair to `directory`, and add the secret key to its .gitignore."""
    public_key, secret_key = zmq.curve_keypair()
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".gitignore").open("a") as gitignore:
        gitignore.write(f"\n/{SECRET_KEY_FILE}\n")
    replace_file(directory / PUBLIC_KEY_FILE, f"{public_key.decode()}\n")
    replace_file(directory / SECRET_KEY_FILE, f"{secret_key.decode()}\n", mode=0o600)


def _check_broker_key(directory: Path, broker: str | None) -> None:
    """Raise InputError if `directory` contains a broker public key other than `broker`."""
    if (directory / BROKER_KEY_FILE).exists() and read_key(directory / BROKER_KEY_FILE) != broker:
        raise InputError(
            f"{directory}: these keys are for another broker; use that broker's, or replace them with --renew"
        )


def check_name(name: str) -> None:
    """Raise InputError if `name` is not a valid agent name."""
    try:
        _NAME_ADAPTER.validate_python(name)
    except ValidationError:
        raise InputError(f"{name!r:.60}: a name has 1 to {MAX_NAME} characters, and no control characters") from None
