"""A real Kubernetes control plane on loopback. It has no kubelet, so no container ever runs."""

import contextlib
import json
import os
import secrets
import subprocess

import trustme

from tests.support.processes import Process, cluster_folder, free_port, wait_for


class Kubernetes:
    """etcd and kube-apiserver with RBAC. `api` can be stopped and started again."""

    def __init__(self, folder):
        self.folder = folder
        self._bin = cluster_folder("kubernetes") / "bin"
        self._running = contextlib.ExitStack()
        port, etcd_port = free_port(), free_port()
        etcd, peers = (f"http://127.0.0.1:{each}" for each in (etcd_port, free_port()))
        self.url = f"https://127.0.0.1:{port}"
        self.ca_file = folder / "ca.crt"
        self.kubeconfig = folder / "kubeconfig"
        self._write_files()
        self._etcd = self._process(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            port=etcd_port,
        )
        self.api = self._process(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={folder}/server.pem",
            f"--tls-private-key-file={folder}/server.pem",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={folder}/server.pem",
            f"--service-account-signing-key-file={folder}/server.pem",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        self.api.ready = lambda: self._run("kubectl", "get", "--raw=/readyz").returncode == 0

    def _write_files(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        authority, token = trustme.CA(), secrets.token_hex(16)
        authority.cert_pem.write_to_path(self.ca_file)
        issued = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        issued.write_to_path(self.folder / "server.pem")
        (self.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.kubeconfig.chmod(0o600)

    def _process(self, name, *flags, port=None):
        return Process([self._bin / name, *flags], self.folder / f"{name}.log", port=port)

    def _run(self, name, *arguments, stdin=None):
        own = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder), "NO_PROXY": "*"}
        command = [self._bin / name, *map(str, arguments)]
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, env=os.environ | own, timeout=120
        )

    def _output(self, *command, stdin=None):
        result = self._run(*command, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def kubectl(self, *arguments, stdin=None):
        """Run kubectl as the administrator, and return its output."""
        return self._output("kubectl", *arguments, stdin=stdin)

    def helm(self, *arguments):
        """Run Helm as the administrator, and return its output. `--wait` would never end."""
        return self._output("helm", *arguments)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def create(self, manifest):
        """Create an object, and return it as it was stored."""
        stored = self.kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(manifest))
        return json.loads(stored)

    def add_namespace(self, name):
        """Create a namespace that is ready for pods."""
        self.kubectl("create", "namespace", name)
        self._run("kubectl", "create", "serviceaccount", "default", "-n", name)

    def add_node(self, name, labels=None):
        metadata = {"name": name, "labels": labels or {}}
        return self.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})

    def token(self, account, namespace):
        """Return a token of a service account."""
        return self.kubectl("create", "token", account, "-n", namespace).strip()

    def controllers(self):
        """Return the process, not yet started, that makes the pods of Deployments and the like."""
        return self._process(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=deployment,replicaset,statefulset,daemonset,job,cronjob",
        )

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._etcd)
            stack.callback(self.api.start().kill)  # a polite stop waits for every watch
            wait_for(lambda: not self._run("kubectl", "create", "sa", "default").returncode)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()
