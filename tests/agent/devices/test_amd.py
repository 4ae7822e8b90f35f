"""AMD cards in a simulated sysfs, and programs in place of amd-smi and rocm-smi."""

import json
import shutil

from fleet_agent.devices.records import Occupant
from tests.agent.devices.conftest import MIB, fields, read, statuses
from tests.support.processes import shared
from tests.support.tpu import add_pci_device


def card(tmp_path, bus, device="0x74a1", busy=80, **sensors):
    files = {
        "vendor": "0x1002",
        "class": "0x120000",
        "device": device,
        "gpu_busy_percent": busy,
        "mem_info_vram_used": 10 * MIB,
        "mem_info_vram_total": 64 * MIB,
        "ras/umc_err_count": "ue: 0\nce: 4",
    }
    files |= {f"hwmon/hwmon3/{name}": value for name, value in sensors.items()}
    return add_pci_device(tmp_path / "sys", f"0000:{bus:02x}:00.0", **files)


def amd_smi(tool, metric, static="[]"):
    tool("amd-smi", f"print({ {'metric': metric, 'static': static}!r}[sys.argv[1]])")


async def test_sysfs_gives_readings_and_holders(start, tmp_path):
    folder = card(tmp_path, 0xC1, power1_input=612e6, power1_cap=750e6, temp2_input=71000)
    kfd = tmp_path / "sys/class/kfd/kfd"
    for name, text in {
        "topology/nodes/0/properties": "location_id 0\ndomain 0",
        "topology/nodes/2/properties": f"simd_count 1216\nlocation_id {0xC100}\ndomain 0",
        "topology/nodes/2/gpu_id": "51110",
        "proc/900/vram_51110": "4096",
        "proc/901/vram_51110": "0",
    }.items():
        (kfd / name).parent.mkdir(parents=True, exist_ok=True)
        (kfd / name).write_text(text)
    sampler = await start()
    (folder / "ras/umc_err_count").write_text("ue: 1\nce: 6\n")
    reading = await read(sampler)
    (device,) = reading.devices
    fields(device, name="AMD Instinct MI300X", utilization=0.8, temperature_celsius=71)
    fields(device, power_watts=612, power_limit_watts=750, energy_method="integrated")
    fields(device, memory_used_bytes=10 * MIB, ecc_corrected=2, ecc_uncorrected=1)
    assert reading.holders == {"amd-0000:c1:00.0": (Occupant(900, 4096),)}


async def test_power_is_found_under_either_name_and_counted_per_package(start, tmp_path):
    """https://github.com/ml-energy/zeus/pull/203"""
    card(tmp_path, 1, "0x740f", power1_average=210e6)
    card(tmp_path, 2, "0x74a1", power1_input=600e6)
    for bus in (0x11, 0x21):
        card(tmp_path, bus, "0x7408", busy=100, power1_average=500e6)
        card(tmp_path, bus + 3, "0x7408", busy=50, power1_average=0)
    devices = (await read(await start())).devices
    assert [device.power_watts for device in devices] == [210, 600, 500, 500]
    fields(devices[3], index=3, utilization=0.75, memory_total_bytes=128 * MIB)


async def test_a_card_that_vanishes_is_lost(start, tmp_path):
    card(tmp_path, 1, power1_input=1e8)
    folder = card(tmp_path, 2, power1_input=1e8)
    sampler = await start()
    shutil.rmtree(folder)
    assert statuses(await read(sampler)) == ["ok", "lost"]


async def test_built_in_graphics_are_left_alone(start, tmp_path):
    (card(tmp_path, 1, "0x164e") / "class").write_text("0x030000")
    assert (await read(await start())).devices == []
    card(tmp_path, 2, power1_input=1e8)
    assert len((await read(await start())).devices) == 1


async def test_the_amd_smi_capture_gives_the_right_values(start, tool):
    amd_smi(tool, shared("devices/amd/amd-smi-metric.json").read_text())
    (device,) = (await read(await start(amd={"method": "amd-smi"}))).devices
    fields(device, utilization=0, power_watts=34, temperature_celsius=49, ecc_corrected=0)
    fields(device, memory_used_bytes=1758 * MIB, memory_total_bytes=46064 * MIB)
    fields(device, energy_method="integrated", power_throttled_seconds=None)


async def test_the_rocm_smi_capture_gives_the_right_values(start, tool):
    tool("rocm-smi", f"print({shared('devices/amd/rocm-smi-mi100.json').read_text()!r})")
    devices = (await read(await start(amd={"method": "rocm-smi"}))).devices
    assert [device.power_watts for device in devices] == [36, 44, 43, 39]
    fields(devices[0], name="AMD Instinct MI100", utilization=0, power_limit_watts=290)
    fields(devices[0], memory_used_bytes=6750208, memory_total_bytes=34342961152)
    assert devices[1].id == "amd-0000:a3:00.0"


async def test_rocm_smi_on_a_newer_card(start, tool):
    output = {
        "Card Series": "AMD Instinct MI300X",
        "GPU use (%)": "91",
        "Current Socket Graphics Package Power (W)": "212.5",
        "Average Graphics Package Power (W)": "N/A",
    }
    tool("rocm-smi", f"print({json.dumps({'card0': output, 'system': {}})!r})")
    (device,) = (await read(await start(amd={"method": "rocm-smi"}))).devices
    fields(device, name="AMD Instinct MI300X", utilization=0.91, power_watts=212.5)


async def test_partitions_of_different_shapes_are_one_card(start, tool):
    """https://github.com/ROCm/amdsmi/issues/134"""
    memory = {"used_vram": {"value": 5, "unit": "MB"}, "total_vram": {"value": 9, "unit": "MB"}}
    metric = [
        {"gpu": 0, "usage": {"gfx_activity": 87}, "power": {"socket_power": {"value": 301}}},
        {"gpu": 1, "usage": "N/A", "power": {"socket_power": "N/A"}},
        {"gpu": 2, "usage": {"gfx_activity": {"value": 3, "unit": "%"}}, "power": "N/A"},
    ]
    static = [
        {"gpu": n, "asic": {"market_name": "AMD Instinct MI300X"}, "bus": {"bdf": bdf}}
        for n, bdf in enumerate(["0000:05:00.0", "0000:05:00.1", "0000:26:00.0"])
    ]
    metric = json.dumps({"gpu_data": [entry | {"mem_usage": memory} for entry in metric]})
    amd_smi(tool, f"[WARNING] not in the render group\n{metric}", json.dumps({"gpu_data": static}))
    reading = await read(await start(amd={"method": "amd-smi"}))
    first, second = reading.devices
    fields(first, name="AMD Instinct MI300X", utilization=0.87, power_watts=301)
    fields(first, memory_total_bytes=None)
    fields(second, utilization=0.03, power_watts=None, memory_total_bytes=9 * MIB)
    assert "device 1 gives no power" in reading.problems["amd"]


async def test_a_tool_that_fails_is_quoted(start, tool):
    tool("amd-smi", "sys.exit('driver not initialized')")
    reading = await read(await start(amd={"method": "amd-smi"}))
    assert "driver not initialized" in reading.problems["amd"]
