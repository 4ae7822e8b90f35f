"""TPUs on a simulated host, with tpu-info's gRPC stubs at both ends."""

import shutil

import pytest

from fleet_agent.devices.records import Occupant
from tests.agent.devices.conftest import fields, read, read_until, statuses
from tests.agent.support import FakeProc
from tests.support.processes import free_port
from tests.support.tpu import GIB, OWNER, Tpu, add_pci_device


def utilizations(reading):
    return [device.utilization for device in reading.devices]


async def measured(sampler, wanted):
    """A call to the service can miss its deadline on a busy machine."""
    return await read_until(
        sampler, lambda r: utilizations(r) == pytest.approx(wanted) and not r.problems
    )


@pytest.mark.parametrize(
    ("kind", "name", "gib", "duty"),
    [
        ("v2", "TPU v2", 16, [20.0, 60.0]),
        ("v3", "TPU v3", 32, [20.0, 60.0]),
        ("v4", "TPU v4", 32, [20, 60]),  # integer gauges
        ("v5e", "TPU v5e", 16, [20.0, 60.0]),
        ("v5p", "TPU v5p", 95, [20.0, 60.0]),
        ("v6e", "TPU v6e", 32, [20.0, 60.0]),
        ("7x", "TPU7x", 192, [10.0, 30.0, 50.0, 70.0]),
    ],
)
async def test_every_generation_is_counted_in_chips(start, tmp_path, kind, name, gib, duty):
    with Tpu(tmp_path, kind, chips=2) as tpu:
        tpu.duty = duty
        reading = await measured(await start(**tpu.settings), [0.2, 0.6])
    for device in reading.devices:
        fields(device, name=name, memory_total_bytes=gib * GIB, memory_used_bytes=gib * GIB // 2)
        fields(device, status="ok", power_watts=None, energy_joules=None)
        assert reading.holders[device.id] == (Occupant(OWNER),)


async def test_idle_unmeasured_and_unseen_are_told_apart(start, tmp_path):
    """https://github.com/AI-Hypercomputer/cloud-accelerator-diagnostics/issues/6"""
    tpu = Tpu(tmp_path, chips=2)
    sampler = await start(**tpu.settings)
    reading = await read(sampler)
    assert (statuses(reading), utilizations(reading)) == (["ok", "ok"], [0, 0])

    tpu.hold(chips=[1])
    reading = await read(sampler)
    assert (statuses(reading), utilizations(reading)) == (["ok", "unmeasured"], [0, None])
    assert "gives no metrics" in reading.problems["tpu"]

    tpu.total, tpu.used, tpu.duty = tpu.total[:1], tpu.used[:1], [40.0]
    tpu.start_service()
    await measured(sampler, [0, 0.4])

    tpu.stop_service()
    tpu.release()
    shutil.rmtree(tpu.proc_root / "1")  # as hidepid does
    reading = await read(sampler)
    assert (statuses(reading), utilizations(reading)) == (["unmeasured"] * 2, [None, None])
    assert "CAP_SYS_PTRACE" in reading.problems["tpu"]
    assert reading.holders == {}


async def test_replies_are_paired_by_id(start, tmp_path):
    with Tpu(tmp_path, chips=3) as tpu:
        tpu.ids, tpu.duty, tpu.used = [8, 9, 12], [10.0, None, 30.0], [1, 2, None]
        sampler = await start(**tpu.settings)
        reading = await read_until(
            sampler, lambda r: r.devices[2].utilization and r.devices[0].memory_used_bytes
        )
    assert utilizations(reading) == pytest.approx([0.1, None, 0.3])
    assert [device.memory_used_bytes for device in reading.devices] == [1, 2, None]


async def test_two_workloads_serve_on_two_ports(start, tmp_path):
    with Tpu(tmp_path, chips=2) as host, Tpu(tmp_path / "second", chips=1) as second:
        host.total, host.used, host.duty = host.total[:1], host.used[:1], [10.0]
        addresses = {"tpu": {"addresses": [host.address, second.address]}}
        await measured(await start(**host.settings | addresses), [0.1, 0.75])


async def test_a_chip_that_leaves_the_bus_is_lost(start, tmp_path):
    tpu = Tpu(tmp_path, chips=2)
    sampler = await start(**tpu.settings)
    shutil.rmtree(tpu.sys_root / "bus/pci/devices/0000:00:05.0")
    assert statuses(await read(sampler)) == ["ok", "lost"]


async def test_a_google_network_card_is_no_tpu(start, tmp_path):
    add_pci_device(tmp_path / "sys", "0000:00:03.0", vendor="0x1ae0", device="0x0042")
    assert (await read(await start())).problems == {}


async def test_each_pod_is_measured_at_its_own_address(start, tmp_path):
    with Tpu(tmp_path / "a", chips=4) as tpu, Tpu(tmp_path / "b", chips=2) as other:
        tpu.release()
        proc = FakeProc(tmp_path / "a")
        # The one address that passes for a pod's and still leads to loopback.
        proc.network("net", routes=[("0.0.0.0", "255.255.255.255", "0.0.0.0")])
        for pid, service, chips in ((10, tpu, [0, 2]), (20, other, [1])):
            port = int(service.address.rpartition(":")[2])
            proc.add(pid, env={"TPU_RUNTIME_METRICS_PORTS": port})
            tpu.hold(pid, chips)
            proc.network(f"{pid}/net", ["0.0.0.0"])
            proc.listen(pid, port)
            service.ids = service.ids[: len(chips)]
        tpu.duty, other.duty = [10, 30], [20]
        sampler = await start(**tpu.settings | {"tpu": {"addresses": [f"127.0.0.1:{free_port()}"]}})
        await measured(sampler, [0.1, 0.2, 0.3, 0])
        other.stop_service()
        await read_until(sampler, lambda r: statuses(r) == ["ok", "unmeasured", "ok", "ok"])
