"""A node of the real control plane, whose kubelet is a stand-in."""

import json
import uuid

from tests.support.kubelet import Kubelet
from tests.support.processes import REPO

GPU = "nvidia.com/gpu"
POD = {"containers": [{"name": "main", "image": "none", "resources": {"limits": {GPU: 1}}}]}


def chart_token(cluster):
    """Install the Helm chart, and return a file with the token of its agent's service account."""
    cluster.add_namespace("agents")
    # Its DaemonSet would otherwise put a pod on each node.
    nowhere = "--set=agent.nodeSelector.pool=none"
    cluster.helm("install", "fleetctl", REPO / "deploy/helm/fleetctl", "-n", "agents", nowhere)
    (file := cluster.folder / "agent-token").write_text(cluster.token("fleetctl-agent", "agents"))
    return file


class Node:
    """It has a namespace of the same name. `settings` are its agent's `[kubernetes]`."""

    def __init__(self, cluster, token_file):
        self._cluster = cluster
        self.name = f"node-{uuid.uuid4().hex[:8]}"
        self.kubelet = Kubelet()
        self.settings = {
            "pod_resources_socket": self.kubelet.socket,
            "api_url": cluster.url,
            "ca_file": str(cluster.ca_file),
            "token_file": str(token_file),
            "node": self.name,
        }

    def kubectl(self, *arguments):
        return self._cluster.kubectl("-n", self.name, *arguments)

    def create(self, version, kind, name, spec, **metadata):
        metadata |= {"name": name, "namespace": self.name}
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        return self._cluster.create(manifest)

    def pods(self):
        return self._cluster.get("pods", "-n", self.name)["items"]

    def give(self, pod, *devices):
        self.kubelet.pods[f"{self.name}/{pod}"] = {GPU: devices}

    def set_phase(self, pod, phase):
        status = json.dumps({"status": {"phase": phase}})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", status)

    def run(self, name, *devices, **metadata):
        """Return a new running pod that holds `devices`."""
        pod = self.create("v1", "Pod", name, POD | {"nodeName": self.name}, **metadata)
        self.set_phase(name, "Running")
        self.give(name, *devices)
        return pod

    def __enter__(self):
        self._cluster.add_node(self.name)
        self._cluster.add_namespace(self.name)
        self.kubelet.start()
        return self

    def __exit__(self, *_):
        self.kubelet.__exit__()
