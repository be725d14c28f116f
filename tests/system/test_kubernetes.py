"""Applies deploy/kubernetes to a real API server, and runs the resulting pods as local processes."""

import pytest

from cofit.client import Client
from cofit.common.errors import InputError

from support.environment import ROOT
from support.infrastructure.kubernetes import Cluster, Pod
from support.infrastructure.namespaces import Lan
from support.infrastructure.wan import run_in_namespace
from support.processes import run_cofit, wait_until

pytestmark = pytest.mark.system
MANIFEST_DIRECTORY = ROOT / "deploy/kubernetes"
AGENTS = ["agent-0", "agent-1", "agent-2", "agent-3"]
PODS = ["broker-0", *AGENTS]


@pytest.fixture(scope="module")
def lan():
    with Lan(["control", *PODS]) as lan:
        yield lan


@pytest.fixture(scope="module")
def cluster(lan, tmp_path_factory):
    cluster = Cluster(lan, lan.hosts["control"], lan.addresses["control"], tmp_path_factory.mktemp("cluster"))
    cluster.run_kubectl("apply", "--kustomize", MANIFEST_DIRECTORY, "--validate=strict", "--warnings-as-errors")
    return cluster


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [("livenessProbe", "livenesProbe", "unknown field"), ("drop: [ALL]", "drop: []", "violate PodSecurity")],
)
def test_api_server_rejects_invalid_manifest(cluster, original, replacement, message):
    text = (
        (MANIFEST_DIRECTORY / "agents.yaml")
        .read_text()
        .replace(original, replacement)
        .replace("name: agent\n", "name: other\n", 1)
    )
    completed = cluster.run_kubectl(
        "create", "-f-", "--dry-run=server", "--warnings-as-errors", input=text, check=False
    )
    assert completed.returncode and message in completed.stderr


def test_pods_form_network(lan, cluster, tmp_path):
    key_directory = tmp_path / "keys"
    run_cofit("keys", "make", key_directory, *AGENTS).check_returncode()
    cluster.run(MANIFEST_DIRECTORY / "load-keys", key_directory)
    cluster.run_kubectl("scale", "statefulset", "agent", "--replicas=4")
    manifests = wait_until(lambda: cluster.get_objects("pods"), condition=lambda pods: pods.keys() == set(PODS))
    assert cluster.get_objects("persistentvolumeclaims").keys() == {f"state-{name}" for name in PODS}

    services = {
        service: lan.addresses[name]
        for service, service_manifest in cluster.get_objects("services").items()
        for name, pod in manifests.items()
        if service_manifest["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    }
    files = cluster.read_volume_contents()
    pods = {name: Pod(manifests[name], files, lan.hosts[name], tmp_path / name, services) for name in PODS}
    for name in AGENTS:
        assert sorted(path.name for path in (pods[name].root / "keys").iterdir()) == ["broker.pub", "secret.key"]
    probes = [(pod, kind) for pod in pods.values() for kind in ("startupProbe", "livenessProbe")]
    assert not any(pod.run_probe(kind) for pod, kind in probes)
    processes = {name: lan.enter_context(pod.start()) for name, pod in pods.items()}
    for pod, kind in probes:
        wait_until(lambda: pod.run_probe(kind))  # noqa: B023

    def fetch_agents(token=pods["broker-0"].variables["COFIT_TOKEN"]):
        client = Client(f"http://{services['broker']}:8080", token)
        return run_in_namespace(lan.hosts["control"].process.pid, client.state)["agents"]

    def fetch_fan_coefficients():
        """Only agent-2 excites the fan input, so the other agents can learn its coefficient only by diffusion."""
        return [agent["coefficients"]["temperature"].get("fan[t-1]") for agent in fetch_agents().values()]

    wait_until(fetch_fan_coefficients, condition=lambda values: values == pytest.approx([-0.8] * len(AGENTS), abs=0.15))
    with pytest.raises(InputError, match="needs a token"):
        fetch_agents(token=None)

    run_cofit("keys", "revoke", "agent-3", "--keys", key_directory / "broker").check_returncode()
    cluster.run(MANIFEST_DIRECTORY / "load-keys", key_directory)
    assert cluster.read_volume_contents()["secret", "broker"] == files["secret", "broker"]
    pods["broker-0"].mount_volumes(cluster.read_volume_contents())
    assert processes["agent-3"].process.wait(90) == 2
    assert "has been revoked" in processes["agent-3"].log
