"""Pods' devices, from a stand-in kubelet that speaks the real protocol."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fleet_agent.attribution.sharing import divide_reserved
from fleet_agent.host import HostState
from fleet_agent.limits import encode_within_limits
from fleet_core.errors import InputError
from fleet_core.messages import decode_sample
from tests.agent.devices.test_amd import card
from tests.agent.devices.test_exporter import dcgm
from tests.agent.support import agent_settings, owners, sample_until, vllm_page
from tests.support.kubelet import Kubelet
from tests.support.nvml import GPU_IS_LOST
from tests.support.pages import Pages
from tests.support.tpu import Tpu

GPU = "nvidia.com/gpu"
UID = "0f3c1a52-77de-4c0b-9a41-5be2c8d90e11"
CGROUP = f"/kubepods/burstable/pod{UID}/ab"
SLICES = [(1, 3, 40_000, 9, 80), (2, 1, 10_000, 0, 0), (3, 3, 40_000, 9, 20)]


def log_folder(host, pod, uid=UID):
    (host.folder / "pods" / f"{pod.replace('/', '_')}_{uid}").mkdir(parents=True)


def named(sample, name):
    (workload,) = (each for each in sample.workloads if each.name == name)
    return workload


async def test_a_pod_pays_without_a_process_and_for_a_strangers(host, kubelet):
    ids = [gpu.id for gpu in host.nvml.gpus]
    kubelet.pods["search/llama-3-7d9f8b6c5d-x2x4z"] = {GPU: ids[:2]}
    kubelet.pods["net/router"] = {"rdma/hca": ["2"], "nvidia.com/hostdev": ["0000:3b:00.1"]}
    log_folder(host, "search/llama-3-7d9f8b6c5d-x2x4z")
    host.proc.add(100, cgroup="/system.slice/stray.service")
    host.hold(1, (100, 5))
    host.hold(2, (100, 5))
    assert await host.owners() == [{"llama-3": 1}, {"llama-3": 1}, {"stray": 1}]
    pod = named(host.sample, "llama-3")
    assert (pod.holder.scheduler, pod.holder.id) == ("kubernetes", UID)
    assert (pod.labels, host.sample.problems) == ({"namespace": "search"}, {})
    assert named(host.sample, "stray").holder is None


async def test_one_name_in_two_namespaces_is_two_holders(host, kubelet):
    for gpu, namespace in zip(host.nvml.gpus, "ab", strict=False):
        kubelet.pods[f"{namespace}/chat-0"] = {GPU: [gpu.id]}
    await host.owners(workloads=[{"namespace": "b", "team": "beta"}])
    found = [(w.name, w.labels["namespace"], w.team, w.holder.id) for w in host.sample.workloads]
    assert found == [("chat", "a", "", "a/chat-0"), ("chat", "b", "beta", "b/chat-0")]


async def test_an_engine_is_its_pod_and_its_tokens_count_once(host, kubelet):
    kubelet.pods["search/chat-0"] = {GPU: [gpu.id for gpu in host.nvml.gpus[:2]]}
    log_folder(host, "search/chat-0")
    site = host.enter_context(Pages({"/metrics": vllm_page(model="llama")}))
    host.proc.add(100, f"vllm serve --port {site.port}", port=site.port, cgroup=CGROUP)
    host.proc.add(200, "python other.py", cgroup=f"{CGROUP}-sidecar")
    host.hold(0, (100, 5), (200, 5))
    async with host.sampler() as sampler:
        site.pages["/metrics"] = vllm_page(10, 7, model="llama")
        sample = await sampler.sample("e", 1)
    assert owners(sample) == [{"chat": 1}, {"chat": 1}, {}]
    (chat,) = sample.workloads
    assert (chat.model, chat.output_tokens, chat.holder.id) == ("llama", 7, UID)


async def test_a_configured_engine_joins_the_pod_of_its_devices_and_takes_no_others(host, kubelet):
    kubelet.pods["a/chat-0"] = {GPU: [host.nvml.gpus[0].id]}
    kubelet.pods["b/idle"] = {GPU: [host.nvml.gpus[1].id]}
    host.hold(0, (100, 5))
    assert await host.owners(engines=[{"url": host.engine("m")}]) == [{"chat": 1}, {"idle": 1}, {}]
    assert [w.model for w in host.sample.workloads] == ["m", ""]


async def test_mig_slices_go_to_their_pods_and_the_rest_by_process(host, kubelet):
    host.nvml.gpus[0].set(slices=SLICES, processes=[(100, 9, 0), (200, 9, 2)])
    host.nvml.gpus[1].set(slices=SLICES, minor=5)
    host.proc.add(200, cgroup="/system.slice/stray.service")
    kubelet.pods["a/big"] = {"nvidia.com/mig-3g.40gb": ["MIG-0-0"]}
    kubelet.pods["a/small"] = {"nvidia.com/mig-1g.10gb": ["MIG-0-1"]}
    kubelet.pods["a/gke"] = {GPU: ["nvidia5/gi3"]}
    first, second, _ = await host.owners()
    assert first == approx({"big": 3 / 7, "small": 1 / 7, "stray": 3 / 7})
    assert second == approx({"gke": 3 / 7})
    assert named(host.sample, "small").holder.slice == "1g.10gb"


@pytest.mark.parametrize(
    ("mark", "allocatable", "busy", "shares", "utilizations"),
    [
        ("::", False, 0, [2 / 3, 1 / 3], [0, 0]),
        ("::", True, 0, [2 / 8, 1 / 8], [0, 0]),
        ("/vgpu", True, 50, [2 / 8, 4 / 8], [0, 1]),
    ],
)
async def test_time_slices(host, kubelet, mark, allocatable, busy, shares, utilizations):
    replicas = [f"{host.nvml.gpus[0].id}{mark}{n}" for n in range(8)]
    kubelet.allocatable = {GPU: replicas} if allocatable else None
    kubelet.pods |= {"a/idle": {GPU: replicas[:2]}, "a/working": {GPU: replicas[2:3]}}
    log_folder(host, "a/working")
    host.proc.add(100, cgroup=CGROUP)
    host.nvml.gpus[0].set(utilization=busy, processes=[(100, 5)])
    assert list((await host.owners())[0].values()) == approx(shares)
    assert [each.utilization for each in host.sample.devices[0].owners] == approx(utilizations)


async def test_more_holders_than_a_sample_can_name_leave_no_device_free(host, kubelet):
    for number in range(150):
        kubelet.pods[f"a/lesson-{number}"] = {GPU: [f"{host.nvml.gpus[number // 50].id}::{number}"]}
    await host.owners()
    sent = decode_sample(encode_within_limits(host.sample))
    assert [sum(each.share for each in device.owners) for device in sent.devices] == approx([1] * 3)
    assert (owners(sent)[2]["other"], list(sent.problems)) == (
        approx(23 / 50),
        ["limits of holders"],
    )


async def test_a_reply_longer_than_the_first_window_is_read_whole(host, kubelet):
    kubelet.pods["a/busy"] = {"rdma/hca": [f"{number:0100}" for number in range(3000)]}
    kubelet.pods["a/train"] = {GPU: [host.nvml.gpus[0].id]}
    assert await host.owners() == [{"train": 1}, {}, {}]


async def test_a_folder_that_a_kubelet_left_behind_changes_nothing(host, tmp_path, monkeypatch):
    (folder := tmp_path / "kubelet/pod-resources").mkdir(parents=True)
    monkeypatch.setenv("KUBELET_DIR", str(folder.parent))
    assert (await host.owners(), host.sample.problems) == ([{}] * 3, {})
    with Kubelet() as kubelet:
        kubelet.pods["a/train"] = {GPU: [host.nvml.gpus[0].id]}
        (folder / "kubelet.sock").symlink_to(kubelet.socket)
        assert await host.owners() == [{"train": 1}, {}, {}]


@given(
    st.dictionaries(st.integers(0, 5), st.floats(0.01, 1), min_size=1),
    st.sets(st.integers(0, 5)),
    st.floats(0, 1),
)
def test_holders_of_a_shared_device_pay_for_all_its_work(fractions, working, busy):
    divided = divide_reserved(fractions, working & fractions.keys(), busy).values()
    assert sum(share * utilization for share, utilization in divided) == approx(busy, abs=1e-9)
    assert min(1, sum(fractions.values())) - 1e-9 < sum(share for share, _ in divided) < 1 + 1e-9


async def test_dra_devices_are_found_by_their_minor_numbers(host, kubelet):
    for gpu, minor in zip(host.nvml.gpus, (2, 0, 1), strict=True):
        gpu.set(minor=minor)
    kubelet.pods["a/one"] = kubelet.pods["a/two"] = {"gpu.nvidia.com": ["gpu-2"]}
    kubelet.pods["a/old"] = {"cdi": ["k8s.gpu.nvidia.com/device=gpu-0"]}
    kubelet.pods["a/mig"] = {"gpu.nvidia.com": ["gpu-1-mig-2g20gb-14-0"]}
    kubelet.pods["a/link"] = {"compute-domain.nvidia.com": ["channel-0"]}
    assert await host.owners() == [{"one": 0.5, "two": 0.5}, {"old": 1}, {"mig": approx(2 / 7)}]
    assert (named(host.sample, "mig").holder.slice, host.sample.problems) == ("2g.20gb", {})


async def test_amd_cards_dies_and_partitions(host, kubelet, tmp_path):
    for bus, kind in ((1, "0x74a1"), (2, "0x74a1"), (3, "0x7408"), (4, "0x7408")):
        card(tmp_path, bus, kind, power1_input=1e8)
    for part in range(4):
        node = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{part + 8}"
        node.mkdir(parents=True)
        (node / "properties").write_text(f"location_id {512 + part}\ndrm_render_minor {136 + part}")
        if part:
            (
                tmp_path / f"sys/devices/platform/amdgpu_xcp_{part + 6}/drm/renderD{136 + part}"
            ).mkdir(parents=True)
    kubelet.pods["a/card"] = {"amd.com/gpu": ["0000:01:00.0"]}
    kubelet.pods["a/half"] = {"amd.com/qpx_nps4": ["0000:02:00.0", "amdgpu_xcp_7"]}
    kubelet.pods["a/claim"] = {"gpu.amd.com": ["gpu-12-139"]}
    kubelet.pods["a/die"] = {"amd.com/gpu": ["0000:04:00.0"]}
    found = await host.owners(devices={"sources": ["amd"], "sys_root": str(tmp_path / "sys")})
    assert found == [{"card": 1}, {"half": 0.5, "claim": 0.25}, {"die": 0.5}]


@pytest.mark.parametrize(
    ("kind", "ids"),
    [("v4", ["accel1"]), ("v6e", ["1"]), ("v6e", ["/dev/vfio/9"]), ("7x", ["2", "3"])],
)
async def test_tpu_chips(host, kubelet, tmp_path, kind, ids):
    kubelet.pods["a/jax"] = {"google.com/tpu": ids}
    tpu = Tpu(tmp_path, kind, chips=2)
    assert await host.owners(devices=tpu.settings | {"sources": ["tpu"]}) == [{}, {"jax": 1}]


async def test_neuron_devices_and_cores(host, kubelet, tool):
    hardware = {"neuron_device_count": 3, "neuroncore_per_device_count": 2}
    report = json.dumps({"neuron_hardware_info": hardware, "neuron_runtime_data": []})
    tool("neuron-monitor", f"print({report!r}); time.sleep(60)")
    kubelet.pods["a/device"] = {"aws.amazon.com/neuron": ["0"]}
    kubelet.pods["a/cores"] = {"aws.amazon.com/neuroncore": ["2", "3", "4"]}
    found = await host.owners(devices={"sources": ["neuron"]})
    assert found == [{"device": 1}, {"cores": 1}, {"cores": 0.5}]


async def test_a_device_that_cannot_be_found_is_named_and_none_counts_as_free(host, kubelet):
    kubelet.pods["a/train"] = {GPU: ["GPU-elsewhere"]}
    assert await host.owners() == [{"unknown": 1}] * 3
    assert "pod:a/train holds GPU-elsewhere" in host.sample.problems["kubernetes devices"]


async def test_a_holder_outlasts_its_kubelet_its_device_and_the_agent(host, kubelet):
    host.nvml.gpus[0].set(slices=SLICES)
    kubelet.pods["a/train"] = {GPU: ["MIG-0-0"]}
    held = [{"train": approx(3 / 7)}, {}, {}]
    async with host.sampler() as sampler:
        kubelet.answering.clear()
        calls = kubelet.calls["List"]
        await sample_until(sampler, lambda _: kubelet.calls["List"] > calls)
        # The kubelet now hangs, for longer than a sample could wait unnoticed.
        assert owners(await sampler.sample("e", 1)) == held
        assert kubelet.calls["List"] == calls + 1
        kubelet.stop()
        host.nvml.gpus[0].set(error=GPU_IS_LOST)
        sample = await sample_until(sampler, lambda s: "kubelet" in s.problems)
        assert (owners(sample), sample.devices[0].status) == (held, "lost")
        saved = msgspec.json.decode(msgspec.json.encode(sampler.state()), type=HostState)
    async with host.sampler(saved) as sampler:
        assert owners(await sampler.sample("e", 1)) == held
        kubelet.pods.clear()
        kubelet.start()
        sample = await sample_until(sampler, lambda s: not s.workloads)
    assert "kubelet" not in sample.problems


async def test_a_first_start_without_the_kubelet_calls_no_device_free(host, kubelet):
    kubelet.stop()
    host.proc.add(100, cgroup=CGROUP, env={"HOSTNAME": "train"})
    host.hold(0, (100, 5))
    assert await host.owners() == [{"train": 1}, {"unknown": 1}, {"unknown": 1}]
    assert "does not answer (No such file or directory)" in host.sample.problems["kubelet"]


@pytest.mark.parametrize("with_kubelet", [False, True])
async def test_dcgm_exporters_pod_labels_name_the_holders(host, kubelet, with_kubelet):
    mig = ',GPU_I_ID="{}",GPU_I_PROFILE="3g.40gb",pod="{}",namespace="{}"'
    page = dcgm(',pod="chat-0",namespace="search"', DEV_GPU_UTIL=0)
    page += dcgm(mig.format(1, "tune", "lab"), "GPU-b", DEV_FB_USED=1)
    page += dcgm(mig.format(2, "", ""), "GPU-b", DEV_FB_USED=1)
    page += dcgm(',pod="dcgm-exporter-x2x4z",namespace="gpu"', "GPU-c", DEV_GPU_UTIL=0)
    site = host.enter_context(Pages({"/metrics": page}))
    kubelet.pods |= {"search/chat-0": {GPU: ["GPU-a"]}, "lab/tune": {GPU: ["MIG-7"]}}
    if not with_kubelet:
        host.values = {}
    exporter = {"url": f"{site.url}/metrics", "preset": "dcgm-exporter"}
    found = await host.owners(devices={"sources": [], "exporters": [exporter]})
    assert found == [{"chat": 1}, {"tune": approx(3 / 7)}, {}]
    assert named(host.sample, "tune").labels == {"namespace": "lab"}
    assert host.sample.problems == {}


@pytest.mark.parametrize(
    ("labels", "error"), [(["model"], "built in"), ("team", "write a list"), ({"a": 1}, "a list")]
)
def test_unusable_pod_labels_are_refused(tmp_path, labels, error):
    with pytest.raises(InputError, match=error):
        agent_settings(tmp_path, kubernetes={"pod_labels": labels})
