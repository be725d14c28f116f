"""A Kubernetes control plane without nodes, and a simulated kubelet that runs a pod as a local process."""

import base64
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from support.environment import ROOT, skip_unless
from support.infrastructure.wan import run_in_namespace
from support.processes import BackgroundCommand, wait_until

BINARY_DIRECTORY = ROOT / ".venv/kubernetes/bin"
_ETCD_URL = "http://127.0.0.1:2379"


class Cluster:
    """etcd, the API server and the controller manager, listening only in the network namespace `host`."""

    def __init__(self, stack, host, address, directory):
        skip_unless((BINARY_DIRECTORY / "kube-apiserver").exists(), "needs Kubernetes, which .ci/run installs")
        self._host = host
        kubeconfig, signing_key, token_file = (
            directory / "kubeconfig",
            directory / "accounts.key",
            directory / "tokens.csv",
        )
        self._environment = os.environ | {
            "PATH": f"{BINARY_DIRECTORY}:{os.environ['PATH']}",
            "KUBECONFIG": str(kubeconfig),
        }
        self._environment |= {"KUBECACHEDIR": str(directory / "cache")}
        self.run("openssl", "genrsa", "-out", signing_key)
        token_file.write_text("test,test,test,system:masters\n")

        def start_component(program, **flags):
            command_line = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            return stack.enter_context(
                BackgroundCommand(*command_line, prefix=host.prefix, program=[BINARY_DIRECTORY / program])
            )

        start_component(
            "etcd", data_dir=directory / "etcd", listen_client_urls=_ETCD_URL, advertise_client_urls=_ETCD_URL
        )
        start_component(
            "kube-apiserver",
            etcd_servers=_ETCD_URL,
            advertise_address=address,
            cert_dir=directory,
            token_auth_file=token_file,
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=signing_key,
            service_account_signing_key_file=signing_key,
            service_cluster_ip_range="198.51.100.0/24",
        )
        wait_until((directory / "apiserver.key").exists)
        ca_flag = f"--certificate-authority={directory}/apiserver.crt"
        self.run_kubectl("config", "set-cluster", "test", f"--server=https://{address}:6443", ca_flag)
        self.run_kubectl("config", "set-credentials", "test", "--token=test")
        self.run_kubectl("config", "set-context", "test", "--cluster=test", "--user=test", "--namespace=cofit")
        self.run_kubectl("config", "use-context", "test")
        wait_until(lambda: self.run("kubectl", "get", "--raw=/readyz", check=False).returncode == 0)
        controllers = "statefulset,serviceaccount"
        start_component(
            "kube-controller-manager", kubeconfig=kubeconfig, controllers=controllers, leader_elect=False, secure_port=0
        )

    def run(self, *command, check=True, **options):
        """Run `command` in the cluster's network namespace. If `check`, assert that it succeeds."""
        command_line = [*self._host.prefix, *map(str, command)]
        completed = subprocess.run(command_line, env=self._environment, capture_output=True, text=True, **options)
        assert not (check and completed.returncode), completed.stderr
        return completed

    def run_kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def get_objects(self, kind):
        """Return the objects of `kind` by name."""
        items = json.loads(self.run_kubectl("get", kind, "--output=json").stdout)["items"]
        return {item["metadata"]["name"]: item for item in items}

    def read_volume_contents(self):
        """Return the file contents of each Secret and ConfigMap, keyed by (volume type, name)."""
        contents = {("configMap", name): item.get("data", {}) for name, item in self.get_objects("configmaps").items()}
        for name, item in self.get_objects("secrets").items():
            contents["secret", name] = {key: base64.b64decode(text).decode() for key, text in item["data"].items()}
        return contents


class Pod:
    """Runs the container of `manifest` with its arguments, variables, volumes and probes, with paths under `root`."""

    def __init__(self, manifest, files, host, root, services):
        (self._container,), self._host, self.root = manifest["spec"]["containers"], host, root
        self._volumes = {volume["name"]: volume for volume in manifest["spec"]["volumes"]}
        self._services, self.variables = services, {}
        for variable in self._container["env"]:
            source = variable.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                value = files["secret", secret["name"]][secret["key"]]
            elif field := source.get("fieldRef"):
                value = manifest["metadata"][field["fieldPath"].removeprefix("metadata.")]
            else:
                value = self._expand_references(variable["value"])
            self.variables[variable["name"]] = value
        self.mount_volumes(files)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._environment = os.environ | self.variables | {"PATH": path, "TMPDIR": str(root / "tmp")}

    def mount_volumes(self, files):
        """Write the volume contents in `files`. As in a kubelet, only whole-ConfigMap mounts reflect deletions."""
        for volume_mount in self._container["volumeMounts"]:
            volume, mount_path = self._volumes[volume_mount["name"]], self.root / volume_mount["mountPath"].lstrip("/")
            if "secret" in volume:
                contents = files["secret", volume["secret"]["secretName"]]
            else:
                contents = files["configMap", volume["configMap"]["name"]] if "configMap" in volume else {}
            if sub_path := volume_mount.get("subPath") or self._expand_references(volume_mount.get("subPathExpr", "")):
                mount_path, contents = mount_path.parent, {mount_path.name: contents[sub_path]}
            elif "configMap" in volume:
                for existing_file in mount_path.glob("*"):
                    if existing_file.name not in contents:
                        existing_file.unlink()
            mount_path.mkdir(parents=True, exist_ok=True)
            for name, text in contents.items():
                if not (mount_path / name).exists():
                    (mount_path / name).write_text(text)

    def start(self):
        return BackgroundCommand(
            *map(self._expand_references, self._container["args"]), prefix=self._host.prefix, env=self._environment
        )

    def run_probe(self, kind):
        """Return whether the probe named `kind` succeeds."""
        probe = self._container[kind]
        if "exec" in probe:
            command = [*self._host.prefix, *map(self._expand_references, probe["exec"]["command"])]
            return subprocess.run(command, env=self._environment, capture_output=True).returncode == 0
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}

        def is_port_open():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", ports[probe["tcpSocket"]["port"]])) == 0

        return run_in_namespace(self._host.process.pid, is_port_open)

    def _expand_references(self, text):
        """Substitute $(VARIABLE) references and service host names in `text`, and prefix absolute paths with `root`."""
        text = re.sub(r"\$\((\w+)\)", lambda name: self.variables[name[1]], text)
        text = re.sub(r"(?<=//)[a-z]+", lambda name: self._services[name[0]], text)
        return re.sub(r"(?<!\S)/", f"{self.root}/", text)
