"""The agent against a real API server, with a stand-in kubelet and the NVML double."""

import json
import re
import time

import msgspec
import pytest

from fleet_agent.host import HostState
from fleet_agent.schedulers.api_server import ApiWatch
from fleet_agent.schedulers.settings import KubernetesSettings
from fleet_cost.jobs import Job
from fleet_rules.kinds.held_idle import free_command
from tests.agent.support import Host, owners, sample_until
from tests.cluster.nodes import GPU, POD
from tests.support.kubelet import Kubelet
from tests.support.processes import cluster_folder, wait_for


@pytest.fixture
def host(tmp_path, monkeypatch, node):
    with Host(tmp_path, gpus=6) as host:
        for name, value in host.nvml.env.items():
            monkeypatch.setenv(name, value)
        host.values = {"kubernetes": node.settings}
        yield host


def requests(kubernetes):
    """Return how often the pods of all namespaces were listed."""
    page = kubernetes.kubectl("get", "--raw=/metrics")
    counts = r'apiserver_request_total{.*resource="pods",scope="cluster".*verb="LIST".*} (\d+)'
    return sum(map(int, re.findall(counts, page)))


async def test_the_real_controllers_pods_have_their_names(host, node, kubernetes):
    def template(name, **spec):
        spec = POD | {"nodeName": node.name} | spec
        return {"template": {"metadata": {"labels": {"app": name}}, "spec": spec}}

    for kind, name in (
        ("Deployment", "llama-3"),
        ("Deployment", "llama-4"),
        ("StatefulSet", "db-2"),
    ):
        spec = template(name) | {"selector": {"matchLabels": {"app": name}}}
        node.create("apps/v1", kind, name, spec)
    once = template("once", restartPolicy="Never")
    node.create("batch/v1", "Job", "tune-7", once | {"completionMode": "Indexed", "completions": 1})
    cron = {"schedule": "* * * * *", "concurrencyPolicy": "Forbid", "jobTemplate": {"spec": once}}
    node.create("batch/v1", "CronJob", "nightly-2", cron)
    last = time.strftime("%FT%TZ", time.gmtime(time.time() - 90))
    missed = json.dumps({"status": {"lastScheduleTime": last}})
    node.kubectl("patch", "cronjob/nightly-2", "--subresource=status", "--type=merge", "-p", missed)
    with kubernetes.controllers():
        pods = wait_for(lambda: len(found := node.pods()) == 5 and found, "the pods", timeout=120)
    for pod, gpu in zip(pods, host.nvml.gpus, strict=False):
        node.give(pod["metadata"]["name"], gpu.id)
    async with host.sampler() as sampler:
        sample = await sample_until(sampler, lambda s: not s.problems)
    assert [(w.holder.kind, w.name, w.labels.get("job")) for w in sample.workloads] == [
        ("StatefulSet", "db-2", None),
        ("Deployment", "llama-3", None),
        ("Deployment", "llama-4", None),
        ("CronJob", "nightly-2", "nightly-2"),
        ("Job", "tune-7", "tune-7"),
    ]
    assert [w.holder.id for w in sample.workloads] == [pod["metadata"]["uid"] for pod in pods]


def test_the_printed_command_removes_the_idle_replica_or_nothing(node, kubernetes):
    template = {"metadata": {"labels": {"app": "chat"}}, "spec": POD | {"nodeName": node.name}}
    spec = {"replicas": 4, "selector": {"matchLabels": {"app": "chat"}}, "template": template}
    node.create("apps/v1", "Deployment", "chat", spec)

    def names():
        pods = (pod["metadata"] for pod in node.pods())
        return sorted(pod["name"] for pod in pods if "deletionTimestamp" not in pod)

    def free(name, working):
        idle = Job("kubernetes", "uid", name, "chat", node.name, kind="Deployment")
        for command in free_command([idle], working).split(" && "):
            kubernetes.kubectl(*command.split()[1:])

    with kubernetes.controllers():
        idle, *others = wait_for(
            lambda: len(found := names()) == 4 and found, "the pods", timeout=120
        )
        with pytest.raises(AssertionError, match="Expected replicas to be 1, was 4"):
            free(idle, 0)
        free(idle, 3)
        wait_for(lambda: len(names()) == 3, "one pod to go")
    assert names() == others


async def test_changes_arrive_by_a_watch_of_this_node(host, node, kubernetes):
    host.values["kubernetes"] |= {"pod_labels": ["team", "example.com/project"]}
    async with host.sampler() as sampler:
        await sample_until(sampler, lambda s: not s.problems)
        listed = requests(kubernetes)
        labels = {"team": "search", "example.com/project": "atlas", "user": "u17", "other": "x"}
        node.run("notebook", host.nvml.gpus[0].id, labels=labels)
        sample = await sample_until(sampler, lambda s: s.workloads and s.workloads[0].team)
        (pod,) = sample.workloads
        wanted = {"namespace": node.name, "user": "u17", "example_com_project": "atlas"}
        assert (pod.name, pod.team, pod.labels) == ("notebook", "search", wanted)
        node.kubectl("annotate", "pod/notebook", "fleetctl/exempt-until=2031-02-01")
        await sample_until(
            sampler, lambda s: s.workloads[0].holder.exempt_until_ms == 1927670400000
        )
        node.kubectl("cordon", node.name)
        await sample_until(sampler, lambda s: s.drained)
        node.kubectl("uncordon", node.name)
        await sample_until(sampler, lambda s: not s.drained)
        node.set_phase("notebook", "Succeeded")  # the kubelet still lists it
        await sample_until(sampler, lambda s: not s.workloads)
    assert requests(kubernetes) == listed > 0


async def test_a_node_that_an_autoscaler_removes_is_drained_to_the_end(host, node):
    async with host.sampler() as sampler:
        await sample_until(sampler, lambda s: not (s.problems or s.drained))
        node.kubectl("taint", "node", node.name, "karpenter.sh/disrupted:NoSchedule")
        await sample_until(sampler, lambda s: s.drained)
        node.kubectl("delete", "node", node.name)
        assert (await sample_until(sampler, lambda s: s.problems)).drained


async def test_a_pod_on_a_device_that_it_does_not_hold_has_its_real_name(host, node):
    parent = {"apiVersion": "v1", "kind": "Job", "name": "sneak-9", "uid": "1", "controller": True}
    uid = node.run("sneak-9-x2x4z", ownerReferences=[parent])["metadata"]["uid"]
    host.proc.add(100, cgroup=f"/kubepods/burstable/pod{uid}/ab")
    host.hold(0, (100, 5))
    async with host.sampler() as sampler:
        sample = await sample_until(sampler, lambda s: not s.problems)
    assert [(w.name, w.holder) for w in sample.workloads] == [("sneak-9", None)]


async def test_a_resource_slice_tells_which_device_a_claim_means(host, node):
    host.nvml.gpus[1].set(slices=[(1, 3, 40_000, 0, 0)])
    name = "gpu-1-mig-9-0-4"
    devices = [{"name": name, "attributes": {"uuid": {"string": "MIG-1-0"}}}]
    pool = {"name": "pool", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": node.name, "pool": pool, "devices": devices}
    node.create("resource.k8s.io/v1", "ResourceSlice", node.name, spec)
    node.run("tune")
    node.kubelet.pods[f"{node.name}/tune"] = {"gpu.nvidia.com": [name]}
    async with host.sampler() as sampler:
        sample = await sample_until(sampler, lambda s: not s.problems)
    assert owners(sample)[:2] == [{}, {"tune": pytest.approx(3 / 7)}]


async def test_holders_outlast_the_api_server_and_a_restart_without_it(host, node, kubernetes):
    def holders(sample):
        return [(w.name, w.holder.id, w.labels.get("user")) for w in sample.workloads]

    pod = node.run("llama-3", host.nvml.gpus[0].id, labels={"user": "u17"})
    held = [("llama-3", pod["metadata"]["uid"], "u17")]
    async with host.sampler() as sampler:
        await sample_until(sampler, lambda s: holders(s) == held)
        kubernetes.api.kill()
        try:
            sample = await sample_until(sampler, lambda s: "kubernetes pods" in s.problems)
            assert holders(sample) == held
            node.kubelet.pods.clear()  # it has restarted, and cannot learn its pods
            calls = node.kubelet.calls["List"]
            sample = await sample_until(sampler, lambda _: node.kubelet.calls["List"] > calls + 1)
            assert holders(sample) == held
            node.give("llama-3", host.nvml.gpus[0].id)
            saved = msgspec.json.decode(msgspec.json.encode(sampler.state()), type=HostState)
            async with host.sampler(saved) as again:
                assert (
                    holders(await sample_until(again, lambda s: "kubelet" not in s.problems))
                    == held
                )
        finally:
            kubernetes.api.start()
        node.kubectl("label", "pod/llama-3", "user=u18", "--overwrite")
        await sample_until(sampler, lambda s: holders(s)[0][2] == "u18", timeout=120)


async def test_an_account_without_rights_and_a_wrong_node_are_named(
    host, node, kubernetes, tmp_path
):
    node.run("train", host.nvml.gpus[0].id)
    (tmp_path / "token").write_text(kubernetes.token("default", node.name))
    found = await host.owners(kubernetes=node.settings | {"token_file": tmp_path / "token"})
    assert found[0] == {"train": 1}
    assert "HTTP 403 for pods; let the" in host.sample.problems["kubernetes pods"]
    await host.owners(kubernetes=node.settings | {"node": "elsewhere"})
    assert "set kubernetes.node" in host.sample.problems["kubernetes nodes"]


def test_a_kind_that_the_cluster_lacks_is_no_problem(node):
    path = "/apis/resource.k8s.io/v0/resourceslices"
    watch = ApiWatch(KubernetesSettings(**node.settings), path, "spec.nodeName=a", bytes)
    watch.start()
    wait_for(lambda: watch.problem is not None)
    watch.stop()
    assert (watch.problem, watch.objects) == ("", None)


def test_the_stand_in_kubelet_speaks_the_protocol_that_the_real_one_was_built_with():
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    program = (cluster_folder("kubernetes") / "bin/kubelet").read_bytes()
    start = program.index(b"staging/src/k8s.io/kubelet/pkg/apis/podresources/v1/api.proto\x12") - 2
    end = program.index(b"b\x06proto3", start) + 8
    file = descriptor_pb2.FileDescriptorProto.FromString(program[start:end])
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    with Kubelet() as kubelet:
        kubelet.pods["a/b"] = {GPU: ["GPU-1"], "gpu.nvidia.com": ["gpu-0", "k/d=gpu-1"]}
        (pod,) = (
            classes["v1.ListPodResourcesResponse"].FromString(kubelet.reply("List")).pod_resources
        )
    (devices,), (claim,) = pod.containers[0].devices, pod.containers[0].dynamic_resources
    new, old = claim.claim_resources
    assert (file.package, file.service[0].name) == ("v1", "PodResourcesLister")
    assert (pod.namespace, pod.name, devices.resource_name, *devices.device_ids) == (
        "a",
        "b",
        GPU,
        "GPU-1",
    )
    assert (new.driver_name, new.pool_name, new.device_name) == ("gpu.nvidia.com", "pool", "gpu-0")
    assert old.cdi_devices[0].name == "k/d=gpu-1"
