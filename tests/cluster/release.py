"""A release of the Helm chart, whose pods run as plain processes."""

import base64
import getpass
import json
from pathlib import Path
from urllib.parse import urlsplit

from tests.cluster.pods import LocalPod
from tests.support.processes import REPO, free_port
from tests.support.web import request

CHART = REPO / "deploy/helm/fleetctl"


class Release:
    def __init__(self, kubernetes, folder, namespace):
        self.kubernetes, self.folder = kubernetes, folder
        self.namespace = namespace
        self.url = f"http://127.0.0.1:{free_port()}"
        self.broker_port = free_port()
        self.changes = {
            "0.0.0.0:9470": urlsplit(self.url).netloc,
            f"fleetctl-broker.{self.namespace}.svc:8883": f"127.0.0.1:{self.broker_port}",
            "listener 8883": f"user {getpass.getuser()}\nlistener {self.broker_port} 127.0.0.1",
        }

    def helm(self, verb, **values):
        (file := self.folder / "values.json").write_text(json.dumps(values))
        return self.kubernetes.helm(verb, "fleetctl", CHART, "-n", self.namespace, "-f", file)

    def get(self, *what):
        return self.kubernetes.get(*what, "-n", self.namespace)

    def pod(self, kind, name, changes=None, **options):
        workload = self.get(kind, f"fleetctl-{name}")
        changes = self.changes | (changes or {})
        return LocalPod(self.kubernetes, workload, self.folder / name, changes, **options)

    def collector(self):
        return self.pod("statefulset", "collector", port=urlsplit(self.url).port)

    def agent(self, kubelet, nvml):
        """The pod's own account, as the kubelet would hand it over, on a node of its own."""
        self.kubernetes.add_node(self.namespace)
        token = self.folder / "token"
        token.write_text(self.kubernetes.token("fleetctl-agent", self.namespace))
        env = nvml.env | {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(urlsplit(self.kubernetes.url).port),
            "FLEET_KUBERNETES__TOKEN_FILE": str(token),
            "FLEET_KUBERNETES__CA_FILE": str(self.kubernetes.ca_file),
        }
        socket = {"/var/lib/kubelet/pod-resources": str(Path(kubelet.socket).parent)}
        return self.pod("daemonset", "agent", socket, node=self.namespace, env=env)

    def ask(self, path):
        token = base64.b64decode(self.get("secret", "fleetctl")["data"]["api-token"]).decode()
        return request(self.url, path, Authorization=f"Bearer {token}")

    def is_ready(self, collector):
        probes = (
            collector.container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")
        )
        return all(request(self.url, each["httpGet"]["path"]).status == 200 for each in probes)

    def admit(self, kind, name):
        """Have the API server judge a pod of a workload, as its controller would."""
        workload = self.get(kind, f"fleetctl-{name}")["spec"]
        spec = workload["template"]["spec"]
        for claim in workload.get("volumeClaimTemplates", ()):
            spec["volumes"].append({"name": claim["metadata"]["name"], "emptyDir": {}})
        metadata = {"name": name, "namespace": self.namespace}
        self.kubernetes.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        )
