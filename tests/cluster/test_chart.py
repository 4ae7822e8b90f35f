"""`helm install` on a real API server, and the real daemons on what it installed."""

import inspect
import os
import secrets
import tomllib

import pytest
import yaml

from fleet_cost.tables import load_tables
from tests.cluster.release import Release
from tests.support.kubelet import Kubelet
from tests.support.nvml import Nvml
from tests.support.processes import REPO, wait_for
from tests.support.servers import Mosquitto, Prometheus
from tests.support.web import request

PRICES = "accelerator,price,per\nH100-SXM,3600,device-hour\n"
QUICK_AGENT = {
    "interval": "1s",
    "discovery": {"enabled": False},
    "devices": {"sources": ["nvidia"], "max_stuck_workers": 3},
    "labels": {"site": "ams1", "cost_centre": 4711, "order": 12345678},
}


@pytest.fixture
def release(kubernetes, tmp_path):
    namespace = f"chart-{secrets.token_hex(4)}"
    kubernetes.add_namespace(namespace)
    return Release(kubernetes, tmp_path, namespace)


def test_the_whole_chart_charges_a_pod_and_sees_its_node_cordoned(release, kubernetes):
    release.helm("install")
    secret = release.get("secret", "fleetctl")["data"]
    collector = {"files": {"prices.csv": PRICES}, "config": {"ledger": {"new_series_per_hour": 9}}}
    release.helm("upgrade", agent={"config": QUICK_AGENT}, collector=collector)
    assert release.get("secret", "fleetctl")["data"] == secret
    release.admit("daemonset", "agent")
    name, nvml = release.namespace, Nvml(release.folder / "driver")
    spec = {"nodeName": name, "containers": [{"name": "main", "image": "none"}]}
    metadata = {"name": "notebook", "namespace": name}
    kubernetes.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    with (
        Kubelet() as kubelet,
        release.pod("deployment", "broker", port=release.broker_port),
        release.collector() as collector,
    ):
        kubelet.pods[f"{name}/notebook"] = {"nvidia.com/gpu": [nvml.gpus[0].uuid.decode()]}
        wait_for(lambda: release.is_ready(collector))
        assert request(release.url, "/metrics").status == 401
        agent = release.agent(kubelet, nvml)
        assert not agent.passes("startupProbe")
        with agent:
            wait_for(lambda: agent.passes("startupProbe"))
            kubernetes.kubectl("cordon", name)
            wait_for(lambda: '"drained":true' in release.ask("/api/v1/hosts").text.replace(" ", ""))
            (host,) = release.ask("/api/v1/hosts").json()["hosts"]
            assert agent.stop() == 0
        assert (host["host"], host["problems"]) == (name, {})
        assert host["labels"] == {"cost_centre": "4711", "order": "12345678"}
        (row,) = release.ask("/api/v1/report?by=workload").json()["rows"]
    assert row["workload"] == "notebook"
    assert row["cost"] == pytest.approx(3600 * row["device_hours"])
    os.utime(agent.env["FLEETCTL_WATCHDOG_FILE"], (0, 0))
    assert not agent.passes("livenessProbe")
    assert {each.name for each in (release.folder / "agent/credentials").iterdir()} == {
        "agent-mqtt-password",
        "broker-ca.crt",
    }


def test_agents_and_a_collector_use_a_broker_of_your_own(release, kubernetes):
    kubernetes.kubectl(
        "create", "secret", "generic", "own", "-n", release.namespace, "--from-literal=password=x"
    )
    with Mosquitto(release.folder / "own") as broker, Kubelet() as kubelet:
        mqtt = {
            "url": broker.url,
            "username": "u",
            "password_file": "$CREDENTIALS_DIRECTORY/password",
        }
        agent = {
            "config": QUICK_AGENT | {"mqtt": mqtt},
            "credentials": "own",
            "seeProcesses": False,
        }
        collector = {"config": {"mqtt": {"url": broker.url}}}
        release.helm("install", broker={"enabled": False}, agent=agent, collector=collector)
        assert release.get("deployments")["items"] == []
        assert (
            "hostPID" not in release.get("daemonset", "fleetctl-agent")["spec"]["template"]["spec"]
        )
        with release.collector(), release.agent(kubelet, Nvml(release.folder / "driver")):
            wait_for(lambda: 'fleetctl_hosts{state="reporting"} 1' in release.ask("/metrics").text)


def test_the_collector_alone_follows_prometheus_in_a_restricted_namespace(release, kubernetes):
    enforce = "pod-security.kubernetes.io/enforce=restricted"
    kubernetes.kubectl("label", "namespace", release.namespace, enforce)
    with Prometheus(release.folder / "prometheus") as server:
        config = {"prometheus": {"url": server.url}, "currency": "eur"}
        off = {"enabled": False}
        release.helm(
            "install",
            agent=off,
            broker=off,
            collector={"config": config, "files": {"prices.csv": PRICES}},
        )
        assert release.get("daemonsets,deployments")["items"] == []
        release.admit("statefulset", "collector")
        with release.collector() as collector:
            wait_for(lambda: release.is_ready(collector))
            assert release.ask("/api/v1/status").json()["prometheus"]["url"] == server.url
    stored = release.get("configmaps", "-l", "grafana_dashboard=1")["items"]
    assert {name: text for each in stored for name, text in each["data"].items()} == {
        path.name: path.read_text().replace("currencyUSD", "currency:EUR ")
        for path in REPO.glob("dashboards/json/*.json")
    }


def test_a_file_that_is_named_for_any_table_is_used(release):
    tables = inspect.signature(load_tables).parameters.keys() - {"currency", "layouts"}
    release.helm("install", collector={"files": {f"{key}.csv": "" for key in tables}})
    config = tomllib.loads(release.get("configmap", "fleetctl-collector")["data"]["collector.toml"])
    assert [key for key in tables if config.get(key) != f"{key}.csv"] == []


def test_the_operators_objects_select_the_collector_and_carry_the_rules(release, kubernetes):
    for kind in ("ServiceMonitor", "PrometheusRule"):  # stand-ins, which accept any fields
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        kubernetes.create(head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    kubernetes.kubectl("wait", "--for=condition=established", "crd", "--all")
    release.helm("install", serviceMonitor={"enabled": True})
    monitor = release.get("servicemonitor", "fleetctl")["spec"]
    selector = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
    (service,) = release.get("services", "-l", selector)["items"]
    assert service["spec"]["ports"][0]["name"] == monitor["endpoints"][0]["port"]
    secret = monitor["endpoints"][0]["authorization"]["credentials"]
    assert secret["key"] in release.get("secret", secret["name"])["data"]
    rules = (REPO / "systemd/prometheus-rules.yaml").read_text()
    assert release.get("prometheusrule", "fleetctl")["spec"] == yaml.safe_load(rules)
    assert release.get("configmap", "fleetctl-rules")["data"] == {"fleetctl.yaml": rules}


def test_the_agents_account_can_only_list_and_watch(release, kubernetes):
    release.helm("install")

    def granted(account):
        user = f"system:serviceaccount:{release.namespace}:{account}"
        lines = kubernetes.kubectl("auth", "can-i", "--list", "--as", user).splitlines()
        return {" ".join(line.split()) for line in lines}

    assert granted("fleetctl-agent") - granted("default") == {
        f"{kind} [] [] [list watch]" for kind in ("pods", "nodes", "resourceslices.resource.k8s.io")
    }


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"agent": {"enabld": False}}, "enabld"),
        ({"broker": {"enabled": False}, "collector": {"enabled": False}}, "agent.config.mqtt.url"),
        ({"broker": {"enabled": False}, "agent": {"enabled": False}}, "config.prometheus.url"),
    ],
)
def test_values_that_cannot_work_are_refused(release, values, cause):
    with pytest.raises(AssertionError, match=cause):
        release.helm("install", **values)
