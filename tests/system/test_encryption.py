"""Only an enrolled key can receive or send a matrix. Each rejection is tested beside a key that is accepted."""

import itertools
import re
from contextlib import ExitStack

import pytest

from cofit.common.network.keys import Keys
from cofit.common.protocol.messages import Plan, Refusal, compute_fingerprint
from cofit.deployment.keyring import AllowList, create_agent_keys
from cofit.inputs.demo import build_demo_config

from support.infrastructure.namespaces import Lan
from support.infrastructure.raw_peer import RawPeer
from support.processes import BackgroundCommand, run_cofit, wait_until

pytestmark = pytest.mark.system
AGENT_NAMES = ["agent-1", "agent-2"]
_serials = itertools.count()


class EncryptedNetwork:
    """A broker and two agents with keys in `directory`, and the raw peers that a test connects to them."""

    def __init__(self, directory, stack):
        self.directory, self.raw_peers = directory, []
        assert run_cofit("keys", "make", directory, *AGENT_NAMES).returncode == 0
        timing_flags = ["--period", 0.1, "--steps-per-round", 1, "--topology", "complete", "--patience", 0.1]
        self.broker = stack.enter_context(
            BackgroundCommand("broker", "demo:", "--port", 0, "--keys", directory / "broker", *timing_flags)
        )
        agents = [stack.enter_context(self.start_agent(name, directory / "agents" / name)) for name in AGENT_NAMES]
        self.publishers = [
            (agent.wait_for_log(r"publishing at (\S+)")[1], Keys.load(directory / "agents" / name).public)
            for name, agent in zip(AGENT_NAMES, agents, strict=True)
        ]
        self.wait_until(lambda: all(agent["round"] > 0 for agent in self.fetch_agent_states()))

    def start_agent(self, name, keys):
        options = ["--source", "demo:", "--log-level", "debug", "--state", self.directory / f"state-{next(_serials)}"]
        return BackgroundCommand("agent", "--broker", self.broker.socket, "--name", name, "--keys", keys, *options)

    def create_keys(self, kind):
        """Return a new agent name and its keys. `kind` is none, unknown, enrolled or revoked."""
        name, allow_list = f"{kind}-{next(_serials)}", AllowList(self.directory / "broker")
        keys = None if kind == "none" else create_agent_keys(self.directory / name, allow_list.broker.public)
        if kind in ("enrolled", "revoked"):
            allow_list.enrol_key(name, keys.public)
        if kind == "revoked":
            allow_list.revoke_key(name)
        return name, keys

    def connect_peer(self, name, keys):
        broker = self.broker.socket, Keys.load(self.directory / "broker").public
        self.raw_peers.append(
            RawPeer(name, keys, compute_fingerprint(build_demo_config().model), broker, self.publishers)
        )
        return self.raw_peers[-1]

    def connect_member(self):
        return self.connect_peer(*self.create_keys("enrolled"))

    def fetch_agent_states(self):
        agents = self.broker.fetch_agents()
        return [agents[name] for name in AGENT_NAMES]

    def fetch_counts(self, counter):
        return [agent["counters"].get(counter, 0) for agent in self.fetch_agent_states()]

    def wait_until(self, probe):
        """Poll `probe` until it is true, while every raw peer exchanges messages."""

        def exchange_and_probe():
            for peer in self.raw_peers:
                peer.exchange_messages()
            return probe()

        return wait_until(exchange_and_probe)

    def wait_for_counter_increase(self, counter):
        previous = self.fetch_counts(counter)
        self.wait_until(
            lambda: all(
                count > previous_count
                for count, previous_count in zip(self.fetch_counts(counter), previous, strict=True)
            )
        )

    def wait_for_rounds(self, round_count):
        target_round = max(agent["round"] for agent in self.fetch_agent_states()) + round_count
        self.wait_until(lambda: all(agent["round"] >= target_round for agent in self.fetch_agent_states()))

    def wait_for_updates(self, peer):
        """Wait until `peer` receives an update. It must resubscribe if it was refused before the plan included it."""
        update_count = len(peer.updates)
        for _ in range(30):
            self.wait_for_rounds(10)
            if len(peer.updates) > update_count:
                return
            peer.subscribe_to_agents()
        pytest.fail("an enrolled key could not read")


@pytest.fixture(scope="module")
def shared_network(tmp_path_factory):
    with ExitStack() as stack:
        yield EncryptedNetwork(tmp_path_factory.mktemp("keys"), stack)


@pytest.fixture
def network(shared_network):
    yield shared_network
    while shared_network.raw_peers:
        shared_network.raw_peers.pop().close()


@pytest.mark.parametrize("kind", ["none", "unknown", "revoked"])
def test_unauthorized_peer_cannot_join_receive_or_send(network, kind):
    # A revoked key was briefly enrolled. A response to a later key shows that the broker has read the revocation.
    name, keys = network.create_keys(kind)
    enrolled_peer = network.connect_member()
    network.wait_until(lambda: enrolled_peer.responses)
    unauthorized_peer = network.connect_peer(name, keys)
    network.wait_for_updates(enrolled_peer)
    network.wait_for_counter_increase("dropped model")

    # Make the agents connect to the unauthorized peer, by advertising its address for an enrolled member.
    enrolled_peer.advertised_address = unauthorized_peer.address
    network.wait_for_rounds(15)
    marker_counts, update_count = network.fetch_counts("dropped model"), len(enrolled_peer.updates)
    unauthorized_peer.subscribe_to_agents()
    if unauthorized_peer.keys:
        network.wait_for_counter_increase("dropped unknown key")
    network.wait_for_rounds(15)

    assert len(enrolled_peer.updates) > update_count
    assert (unauthorized_peer.responses, unauthorized_peer.updates, unauthorized_peer.topics) == ([], [], set())
    assert network.fetch_counts("dropped model") == marker_counts
    assert unauthorized_peer.name not in network.broker.fetch_agents()


def test_revocation_disconnects_connected_member(network):
    member, other_member = network.connect_member(), network.connect_member()
    network.wait_for_updates(member)
    network.wait_for_counter_increase("dropped model")
    other_member.advertised_address = other_member.address.replace("tcp", "nothing")  # It only receives from now on.

    # Keep sending statuses, or a loaded machine marks the member down before it is revoked.
    with BackgroundCommand("keys", "revoke", member.name, "--keys", network.directory / "broker") as revoke_command:
        network.wait_until(lambda: revoke_command.process.poll() is not None)
    assert revoke_command.process.returncode == 0
    network.wait_until(lambda: f"the key of {member.name} has been revoked" in network.broker.log)
    network.wait_for_rounds(15)
    marker_counts, update_count, response_count = (
        network.fetch_counts("dropped model"),
        len(member.updates),
        len(member.responses),
    )
    member.subscribe_to_agents()
    network.wait_for_counter_increase("dropped unknown key")
    network.wait_for_updates(other_member)

    assert len(member.updates) == update_count
    assert network.fetch_counts("dropped model") == marker_counts
    assert {type(response) for response in member.responses[response_count:]} == {Refusal}
    assert network.broker.fetch_agents()[member.name]["status"] == "down"

    # The agents still mix: only agent-2 excites the fan input, and its standard error at agent-1 keeps falling.
    def fetch_fan_stderr():
        return network.fetch_agent_states()[0]["stderr"]["temperature"]["fan[t-1]"]

    previous = fetch_fan_stderr()
    network.wait_until(lambda: fetch_fan_stderr() < 0.97 * previous)


def test_enrolled_key_cannot_use_another_name(network):
    name, keys = network.create_keys("enrolled")
    impersonator = network.connect_peer("agent-1", keys)
    network.wait_until(lambda: len(impersonator.responses) > 10)
    assert {response.reason for response in impersonator.responses} == {
        f"its key is enrolled for {name!r}, and not for 'agent-1'"
    }

    enrolled_peer = network.connect_peer(name, keys)
    network.wait_until(lambda: any(isinstance(response, Plan) for response in enrolled_peer.responses))
    with network.start_agent("agent-3", keys.directory) as agent:
        assert agent.process.wait(90) == 2
        assert f"its key is enrolled for {name!r}" in agent.log
    assert not re.search("agent-1 restarted|agent-3 joined", network.broker.log)


def test_agent_waits_for_enrolment_and_exits_when_revoked(network):
    name, keys = network.create_keys("unknown")
    with network.start_agent(name, keys.directory) as agent:
        agent.wait_for_log("is this agent's key enrolled")
        assert run_cofit("keys", "enrol", name, keys.directory, "--keys", network.directory / "broker").returncode == 0
        network.wait_until(lambda: network.broker.fetch_agents().get(name, {}).get("rows_used"))
        AllowList(network.directory / "broker").revoke_key(name)
        assert agent.process.wait(90) == 2
        assert "has been revoked" in agent.log


def test_agent_does_not_join_broker_with_unexpected_key(network):
    _, other_keys = network.create_keys("unknown")
    keys = create_agent_keys(network.directory / "wrong-broker", other_keys.public)
    AllowList(network.directory / "broker").enrol_key("wrong-broker", keys.public)
    with network.start_agent("wrong-broker", keys.directory) as agent:
        agent.wait_for_log("no answer from the broker")
        network.wait_for_rounds(10)
        assert "wrong-broker" not in network.broker.fetch_agents()


@pytest.mark.parametrize(
    "arguments",
    [
        "broker demo: --bind tcp://0.0.0.0:5570",
        "broker demo: --bind tcp://[::]:5570",
        "agent --name north --source demo: --broker tcp://{host}:5570",
    ],
)
def test_non_loopback_socket_requires_keys(arguments):
    with Lan(["host"]) as lan:
        command = lan.enter_context(
            BackgroundCommand(*arguments.format(**lan.addresses).split(), prefix=lan.hosts["host"].prefix)
        )
        assert command.process.wait(90) == 2
        assert "must be encrypted; make keys with `cofit keys`" in command.log
