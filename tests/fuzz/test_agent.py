"""Whatever a device, an engine or the collector says, the agent's sample stays sound."""

import asyncio
import contextlib
import json
import re
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fleet_agent.attribution.procfs import Proc
from fleet_agent.delivery.store import Key
from fleet_agent.devices import amd, neuron
from fleet_agent.devices.amounts import Tracker
from fleet_agent.devices.exporter import ExporterSource
from fleet_agent.devices.records import SourceError
from fleet_agent.devices.settings import ExporterSettings
from fleet_agent.engines.commands import recognise
from fleet_agent.engines.discovery import Discovery
from fleet_agent.engines.engine import Engine, Memory
from fleet_agent.limits import encode_within_limits
from fleet_agent.power import ipmi
from fleet_agent.power.redfish import Redfish
from fleet_agent.power.settings import RedfishSettings
from fleet_agent.settings import DiscoverySettings
from fleet_core.messages import Sample, decode_sample, encode
from fleet_core.metrics.page import PageError, read_page
from tests.agent.attribution.test_owners import POD, STEPD
from tests.agent.delivery.test_publisher import Rig
from tests.agent.devices.test_neuron import report, runtime
from tests.agent.power.test_meters import current, legacy, service
from tests.agent.support import FakeProc, vllm_page
from tests.fuzz.damage import damaged_json, damaged_text, fuzz
from tests.support.pages import Pages

BUCKETS = "".join(
    f'vllm:time_to_first_token_seconds_bucket{{le="{bound}",model_name="m"}} {count}\n'
    for bound, count in (("0.1", 1), ("2.5", 3), ("+Inf", 4))
)
ENGINE = vllm_page(50, 90, 4, started=1.7e9, extra=BUCKETS + "vllm:num_requests_waiting 2\n")
DCGM = "".join(
    f'DCGM_FI_DEV_{name}{{gpu="0",UUID="GPU-1",modelName="T4"}} 70\n'
    for name in ("GPU_UTIL", "POWER_USAGE", "FB_USED", "FB_FREE", "POWER_VIOLATION")
)
AMD = {
    "metric": [{"gpu": 0, "usage": {"gfx_activity": 9}, "power": {"socket_power": {"value": 301}}}],
    "static": [{"gpu": 0, "asic": {"market_name": "MI250"}, "bus": {"bdf": "0000:05:00.0"}}],
    "--showproductname": {"card0": {"Card Series": "MI100", "GPU use (%)": "91", "PCI Bus": "0"}},
}
NEURON = json.loads(report(runtime(7, {0: 50}, cores=2), ecc=1))
IPMI = "  Instantaneous power reading:  412 Watts\n  Power reading state is:  activated\n"
PROC_FILES = [f"10/{name}" for name in ("stat", "cgroup", "cmdline", "environ")]
PROC_FILES += ["10/net/tcp", "10/net/fib_trie", "net/route"]
COMMANDS = [
    "python3 -X dev -m sglang.launch_server --port 8000 --model-path m --node-rank 0",
    "/bin/vllm serve m --port=8000 --api-key hunter2 --quantization fp8",
    "llama-server -m m.gguf --sleep-idle-seconds -1 --api-key hunter2",
]


def delivered(**parts):
    """Return a sample as the collector reads it."""
    sample = Sample(v=1, epoch="e", seq=1, oldest=1, boot="", start_ms=0, end_ms=1, **parts)
    return decode_sample(encode_within_limits(sample))


def check_devices(snapshots):
    for snapshot in snapshots:
        (tracker := Tracker(60)).begin(snapshot)
        device = tracker.advance(snapshot, 0)
        # The name and the counters are also saved as they are, with the agent's state.
        assert encode([device, tracker.baseline])
        assert delivered(devices=(device,)).devices == (device,)


@contextlib.contextmanager
def printing(tool, outputs):
    """Put a program on PATH that prints the output for its first argument."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for argument, text in outputs.items():
            Path(folder, f"{argument}.txt").write_text(text, errors="replace")
        Path(folder, tool).write_text(f'#!/bin/sh\ncat "{folder}/$1.txt"\n')
        Path(folder, tool).chmod(0o700)
        patch.setenv("PATH", folder, prepend=":")
        yield


@pytest.fixture(scope="module")
def site():
    with Pages() as pages:
        yield pages


@fuzz
@given(st.lists(damaged_text(ENGINE), min_size=1, max_size=2))
def test_engine_pages(pages):
    with contextlib.closing(Engine(None, Memory())) as engine:
        for page in [vllm_page(started=1.7e9), *pages]:
            with contextlib.suppress(PageError):
                engine.page = read_page(page)
            workloads = engine.workloads()
            assert all((w.output_tokens or 0) >= 0 for w in workloads)
            assert len(delivered(workloads=tuple(workloads)).workloads) == len(workloads)
            engine.memory = msgspec.json.decode(encode(engine.memory), type=Memory)


@fuzz
@given(st.lists(st.sampled_from(ENGINE.splitlines())), st.randoms())
def test_the_order_and_repetition_of_lines_and_labels_change_no_count(again, random):
    def shuffled(line):
        if "{" not in line:
            return line
        name, labels, value = line.replace("}", "{").split("{")
        return f"{name}{{{','.join(random.sample(ls := labels.split(','), len(ls)))}}}{value}"

    lines = [shuffled(line) for line in [*ENGINE.splitlines(), *again]]
    counters = Memory().counters
    counters.advance(read_page(vllm_page(20, 30, 1, started=1.7e9)), "", 0)
    page = read_page("\n".join(random.sample(lines, len(lines))))
    work = counters.advance(page, "", 1)["m"]
    assert work.counts == {"input": 30, "output": 60, "requests": 3}
    assert (work.histograms["ttft"].counts, page.gauges) == (
        (
            1,
            2,
            1,
        ),
        {"": {"queue": 2}},
    )


@fuzz
@given(page=damaged_text(DCGM))
def test_exporter_pages(site, page):
    async def read():
        source = ExporterSource(ExporterSettings(url=site.url + "/x", preset="dcgm-exporter"), {})
        try:
            return await source.read(60)
        finally:
            await source.release()

    site.pages = {"/x": page}
    found = asyncio.run(read())
    assert found.failure or found.snapshots[0]
    check_devices(found.snapshots.get(0, ()))


@fuzz
@example(NEURON)
@given(damaged_json(NEURON))
def test_neuron_reports(document):
    """Damage to one part of a report loses nothing of the parts that are whole."""

    def whole(part):
        return isinstance(document, dict) and repr(document.get(part)) == repr(NEURON[part])

    try:
        devices = neuron.Reports().read(json.dumps(document).encode())
    except SourceError:
        assert not (whole("neuron_hardware_info") and whole("neuron_runtime_data"))
        return
    assert devices
    check_devices(devices)
    if whole("neuron_hardware_info"):
        assert [device.memory_total_bytes for device in devices] == [96 * 2**30] * 2
        if whole("neuron_runtime_data"):
            assert [device.utilization for device in devices] == [0.5 / 4, 0]
        if whole("system_data"):
            assert devices[0].counters.ecc_corrected == 1


@fuzz
@example(AMD, "amd-smi")
@example(AMD, "rocm-smi")
@given(damaged_json(AMD), st.sampled_from(["amd-smi", "rocm-smi"]))
def test_amd_tools(outputs, tool):
    """A tool whose own outputs are whole gives its readings."""
    outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(AMD, outputs)
    arguments, expected = {
        "amd-smi": (("metric", "static"), (0.09, 301)),
        "rocm-smi": (("--showproductname",), (0.91, None)),
    }[tool]
    devices = []
    texts = {argument: json.dumps(outputs.get(argument)) for argument in AMD}
    with printing(tool, texts), contextlib.suppress(SourceError):
        devices = amd.open_driver("/nonexistent", tool, {tool: tool}).slots()[0].read()
    check_devices(devices)
    if all(repr(outputs.get(each)) == repr(AMD[each]) for each in arguments):
        assert [(each.utilization, each.power_watts) for each in devices] == [expected]


@fuzz
@given(pages=damaged_json(service(one={"EnvironmentMetrics": current(None), "Power": legacy(400)})))
def test_redfish_replies(site, pages):
    site.pages = {k: json.dumps(v) for k, v in pages.items()} if isinstance(pages, dict) else {}
    meter = Redfish(RedfishSettings(url=site.url), "power.redfish", 60)
    with contextlib.suppress(SourceError):
        assert isinstance(meter.read_watts(), float)


@fuzz
@example(IPMI)
@given(damaged_text(IPMI))
def test_ipmitool_output(text):
    """A whole line gives its reading, and any reading is a number that the tool printed."""
    try:
        with printing("ipmitool", {"dcmi": text}):
            watts = ipmi.read_watts(60)
    except SourceError:
        assert IPMI.splitlines()[0] not in text or "deactivated" in text
    else:
        assert watts in [float(each) for each in re.findall(r"(\d+) Watts", text)]


@fuzz
@given(st.sampled_from(COMMANDS).flatmap(damaged_text))
def test_command_lines(line):
    command = recognise(line.split(" "), dict)
    assert command or not line.startswith(("/bin/vllm serve ", "llama-server "))
    if command:
        assert command.port is None or command.port > 0
        assert "--api-key hunter2" not in line or "hunter2" not in repr(command)


@fuzz
@given(
    st.sampled_from(PROC_FILES),
    st.sampled_from([POD, f"{STEPD}/job_7", "/system.slice/train@1.service"]),
    st.data(),
)
def test_proc_files(name, cgroup, data):
    with tempfile.TemporaryDirectory() as folder:
        fake = FakeProc(Path(folder))
        fake.network("net", routes=[("172.17.0.0", "255.255.0.0", "0.0.0.0")])
        names = {"HOSTNAME": "chat-7d9f8b6c5d-x2x4z", "SLURM_JOB_NAME": "sweep-2026"}
        fake.add(10, "vllm serve m", cgroup=cgroup, env=names)
        fake.network("10/net", ["172.17.0.2"])
        fake.listen(10, 8000)
        fake.add(11, cgroup="/system.slice/other.service")
        (fake.root / name).write_text(data.draw(damaged_text((fake.root / name).read_text())))
        settings = DiscoverySettings(pod_logs=Path(folder))
        census = Discovery(Proc(fake.root), settings, [8000]).census([10, 11])
    assert census.holders[11].owner.name == "other"


@fuzz
@given(
    damaged_json(
        {"v": 1, "epoch": "old", "ranges": [[2, 2]], "window": 4, "now_ms": 0}
        | {"refused": [{"seq": 3, "reason": "future", "detail": "", "retry": True}]}
    )
)
def test_acks(ack):
    async def held_after():
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder), 600)
            await rig.take("old", 1, 2, 3, 4)
            rig.publisher.on_message("", json.dumps(ack).encode())
            await rig.spool.close()
        assert delivered(dropped=rig.spool.dropped, problems={"c": rig.publisher.problem or ""})
        return {seq for seq in (1, 2, 3, 4) if Key("old", seq) in rig.spool}

    for seq in {1, 2, 3, 4} - asyncio.run(held_after()):
        assert ack["epoch"] == "old"
        assert any(low <= seq <= high for low, high in ack.get("ranges", ())) or any(
            each["seq"] == seq and not each.get("retry") for each in ack["refused"]
        )
