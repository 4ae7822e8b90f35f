"""The walk-throughs for Kubernetes and Slurm work as they are written."""

import getpass

import pytest

from tests.cluster.nodes import GPU
from tests.cluster.release import CHART, Release
from tests.manual.hosts import WalkthroughHost
from tests.support.kubelet import Kubelet
from tests.support.nvml import H100_IDLE, Nvml
from tests.support.processes import fleetctl, fleetctl_json
from tests.support.walkthrough import Reader


def test_on_slurm(tmp_path, mosquitto, slurm):
    changes = {
        "--nodelist gpu-01": f"--nodelist {slurm.node}",
        "notebook  root": f"notebook {getpass.getuser()}",
    }
    tools = {"sbatch": lambda *words: slurm.run("sbatch", *words)}
    with WalkthroughHost(tmp_path) as host:
        env = slurm.agent_env(host.nvml, host.proc.root)
        with host.reader(mosquitto, env, changes, tools) as reader:
            reader.follow(live=True)
    (job,) = fleetctl_json("jobs", "-c", reader.folder / "collector.toml")["jobs"]
    assert job["idle_cost"] == job["cost"] == pytest.approx(2.5 * job["device_hours"])


def test_on_kubernetes(tmp_path, kubernetes, monkeypatch):
    release = Release(kubernetes, tmp_path, "fleetctl")
    config = tmp_path / "collector/config/collector.toml"

    def kubectl(*words):
        if "exec" not in words:
            return kubernetes.kubectl(*words)
        split = words.index("--")
        assert words[split - 1 : split + 2] == ("fleetctl-collector-0", "--", "fleetctl")
        return fleetctl(*words[split + 2 :], "--config", config).stdout

    tools = {"helm": kubernetes.helm, "kubectl": kubectl}
    changes = {"deploy/helm/fleetctl": str(CHART)}
    nvml = Nvml(tmp_path / "driver", 2, H100_IDLE)
    nvml.env |= {
        "FLEET_INTERVAL": "1s",
        "FLEET_DISCOVERY__ENABLED": "false",
        "FLEET_DEVICES__SOURCES": '["nvidia"]',
        "FLEET_DEVICES__DEADLINE": "30s",
    }
    with Reader("start-kubernetes.md", tmp_path / "work", changes, tools=tools) as reader:
        monkeypatch.chdir(reader.folder)
        reader.follow(before="exec", live=True)
        kubelet = reader.enter_context(Kubelet())
        reader.enter_context(release.pod("deployment", "broker", port=release.broker_port))
        collector = reader.enter_context(release.collector())
        monkeypatch.setenv("CREDENTIALS_DIRECTORY", collector.env["CREDENTIALS_DIRECTORY"])
        reader.enter_context(release.agent(kubelet, nvml))
        reader.follow(before="fleetctl report", live=True)
        # What the scheduler and the kubelet would do with the new pod.
        target = {"kind": "Node", "name": release.namespace}
        head = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "notebook"}}
        kubernetes.create(head | {"target": target})
        kubelet.pods["default/notebook"] = {GPU: [nvml.gpus[0].id]}
        reader.follow(live=True)
    total = fleetctl_json("report", "--team", "research", "--config", config)["total"]
    assert total["allocated_idle_cost"] == pytest.approx(2.5 * total["device_hours"])
