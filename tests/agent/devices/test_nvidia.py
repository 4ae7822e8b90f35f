"""The unmodified NVML binding over the C double, in a real worker process."""

import asyncio
import json
import re
import subprocess
import time

import pytest

from fleet_agent.devices.records import Occupant
from tests.agent.devices.conftest import MIB, fields, read, read_until, statuses
from tests.support import nvml as double
from tests.support.nvml import H100_IDLE, H100_LOADED
from tests.support.processes import program, shared

SLICES = [(2, 3, 40448, 11091, 100), (3, 2, 20096, 17, 35), (9, 1, 9984, 9, 0)]


async def test_a_loaded_h100_is_found_and_read(gpus, start):
    (gpu,) = gpus().gpus
    gpu.set(processes=[(11345, 15690), (11327, None)])
    reading = await read(await start(), 0.15)
    (device,) = reading.devices
    assert (device.id, device.name, device.status) == (gpu.id, "NVIDIA H100 80GB HBM3", "ok")
    fields(
        device,
        utilization=1,
        observed_seconds=None,
        power_watts=629.45,
        power_limit_watts=700,
        energy_joules=gpu.joules_read(),
        energy_method=None,
        memory_used_bytes=19818 * MIB,
        memory_total_bytes=81559 * MIB,
        temperature_celsius=59,
        sm_activity=0.9,
        tensor_activity=0.6,
        dram_activity=0.3,
        processes=2,
    )
    assert device.energy_joules > 90
    assert reading.holders == {gpu.id: (Occupant(11345, 15690 * MIB), Occupant(11327, None))}
    assert reading.problems == reading.dropped == {}


async def test_reserved_memory_is_not_use(gpus, start):
    """https://github.com/wookayin/gpustat/issues/141"""
    gpus(readings=H100_IDLE)
    (device,) = (await read(await start())).devices
    fields(device, memory_used_bytes=0, utilization=0, processes=0, power_watts=69.85)


async def test_counters_become_amounts_and_a_reset_is_unknown(gpus, start):
    (gpu,) = gpus(readings=H100_LOADED | {"power_cap_seconds": 200, "ecc_corrected": 7}).gpus
    sampler = await start()
    gpu.set(power_cap_seconds=200.1, power_brake_seconds=0.05, ecc_corrected=10, ecc_uncorrected=1)
    gpu.set(software_thermal_seconds=0.02, hardware_thermal_seconds=0.01)
    gpu.set(rows_correctable=2, rows_uncorrectable=1, remap_pending=True)
    (device,) = (await read(sampler, 0.2)).devices
    fields(device, power_throttled_seconds=0.15, thermal_throttled_seconds=0.03)
    fields(device, ecc_corrected=3, ecc_uncorrected=1, remapped_rows=3)
    assert (device.remap_pending, device.remap_failed) == (True, False)
    gpu.set(power_cap_seconds=0, ecc_corrected=0, counter_joules=0)
    (device,) = (await read(sampler)).devices
    fields(device, power_throttled_seconds=None, ecc_corrected=None, energy_method="integrated")


async def test_a_field_that_fails_is_unknown_although_it_reads_zero(gpus, start):
    unsupported = dict.fromkeys(["power_cap_seconds", "power_brake_seconds", "ecc_corrected"])
    gpus(readings=H100_LOADED | unsupported | {"gpm": False})
    (device,) = (await read(await start(), 0.15)).devices
    fields(device, power_throttled_seconds=None, ecc_corrected=None, sm_activity=None)


async def test_a_burst_between_two_readings_is_seen(gpus, start):
    (gpu,) = gpus(readings=H100_IDLE).gpus
    sampler = await start(subsample=0.05)
    gpu.set(utilization=100)
    await asyncio.sleep(1)
    gpu.set(utilization=0)
    (device,) = (await read(sampler, 0.1)).devices
    assert 0.1 < device.utilization < 1


async def test_a_frozen_energy_counter_gives_way_to_power(gpus, start):
    """https://github.com/ROCm/amdsmi/issues/38"""
    gpus(readings=H100_LOADED | {"counter_watts": 0.01})
    before = time.monotonic()
    (device,) = (await read(await start(), 0.8)).devices
    assert device.energy_method == "integrated"
    assert 0.8 <= device.energy_joules / 629.45 <= time.monotonic() - before


async def test_unified_memory_keeps_the_device_and_omits_hbm(gpus, start):
    """https://github.com/wookayin/gpustat/pull/179"""
    nvml = gpus(2)
    nvml.gpus[0].set(name=b"NVIDIA GB10", total_mib=None)
    nvml.gpus[1].set(name=b"NVIDIA GB10", total_mib=0, used_mib=0, reserved_mib=0)
    reading = await read(await start())
    assert statuses(reading) == ["ok", "ok"]
    for device in reading.devices:
        fields(device, memory_used_bytes=None, memory_total_bytes=None, utilization=1)


async def test_module_power_stands_in_where_the_gpu_has_none(gpus, start):
    gpus(readings=H100_LOADED | {"watts": None, "module_watts": 812.5, "counter_joules": None})
    (device,) = (await read(await start())).devices
    fields(device, power_watts=812.5, energy_method="integrated")


async def test_an_old_driver_and_a_garbled_name_still_give_readings(gpus, start):
    gpus(old_driver=True).gpus[0].set(name=b"\xff\xfe")
    reading = await read(await start())
    fields(reading.devices[0], name="NVIDIA GPU", temperature_celsius=59, processes=None)
    fields(reading.devices[0], memory_total_bytes=81559 * MIB, sm_activity=None, utilization=1)
    assert reading.holders == {}


async def test_driver_470_gives_throttled_time_and_the_clients_of_mps(start, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(double.build("nvml_basic.c", "DRIVER_470")))
    before = time.monotonic()
    reading = await read(await start(), 0.2)
    assert sorted(reading.holders["GPU-0"]) == [Occupant(pid, pid * MIB) for pid in (10, 11, 12)]
    assert 0.1 <= reading.devices[0].power_throttled_seconds <= (time.monotonic() - before) / 2
    assert reading.devices[0].thermal_throttled_seconds == 0


async def test_a_card_that_is_listed_twice_keeps_its_energy(gpus, start):
    first, second = gpus(2).gpus
    second.set(uuid=first.uuid)
    reading = await read(await start(), 0.2)
    assert [device.energy_joules for device in reading.devices] == [
        pytest.approx(first.joules_read())
    ]
    assert "two devices have the id" in reading.problems["nvidia"]


async def test_impossible_pids_are_discarded(gpus, start):
    """https://github.com/XuehaiPan/nvitop/issues/75"""
    first, second = gpus(2).gpus
    first.set(processes=[(0, 1), (2**32 - 1, 1), (77, 1)])
    second.set(processes=[(0, 1)])
    reading = await read(await start())
    assert reading.holders == {first.id: (Occupant(77, MIB),)}
    assert [device.processes for device in reading.devices] == [1, None]


async def test_a_reading_that_vanishes_is_reported(gpus, start):
    """https://github.com/influxdata/telegraf/issues/16569"""
    (gpu,) = gpus().gpus
    sampler = await start()
    await read(sampler)
    gpu.set(watts=None)
    reading = await read(sampler)
    assert reading.problems == {"nvidia": "device 0 stopped giving power_watts"}
    assert reading.devices[0].power_watts is None


async def test_each_xid_is_one_timed_event(gpus, start):
    """https://github.com/NVIDIA/dcgm-exporter/issues/500"""
    gpu = gpus(2).gpus[1]
    sampler = await start()
    before = time.time() * 1000 - 1
    for code in (48, 48, 79):
        gpu.xid(code)
    gpu.set(error=double.GPU_IS_LOST)
    events = (await read(sampler)).events
    assert [(e.kind, e.device, e.code) for e in events] == [
        ("xid", gpu.id, code) for code in (48, 48, 79)
    ]
    assert all(before <= event.time_ms <= time.time() * 1000 for event in events)
    assert (await read(sampler)).events == []


async def test_an_xid_storm_is_cut_and_counted(gpus, start):
    nvml = gpus(2)
    sampler = await start()
    for gpu in nvml.gpus * 100:
        gpu.xid(13)
    reading = await read(sampler)
    assert (len(reading.events), reading.dropped) == (64, {"device_events": 136})


@pytest.mark.parametrize("unprivileged", [False, True])
async def test_mig_slices_are_shares_of_one_card(gpus, start, unprivileged):
    """https://github.com/NVIDIA/dcgm-exporter/issues/353"""
    nvml = gpus()
    nvml.driver.unprivileged = unprivileged
    nvml.gpus[0].set(slices=SLICES, used_mib=11117, processes=[(10, 5, 0), (11, 6, 0), (12, 7, 1)])
    reading = await read(await start(), 0.15)
    (card,) = reading.devices
    fields(card, utilization=(3 + 2 * 0.35) / 7, observed_seconds=None, remapped_rows=None)
    fields(card, power_watts=629.45, memory_used_bytes=11117 * MIB, processes=3)
    assert reading.holders[card.id] == (
        Occupant(10, 5 * MIB, "MIG-0-0", 3 / 7, 1.0),
        Occupant(11, 6 * MIB, "MIG-0-0", 3 / 7, 1.0),
        Occupant(12, 7 * MIB, "MIG-0-1", 2 / 7, 0.35),
    )


async def test_compute_instances_divide_their_gpu_instance(gpus, start):
    halves = [(1, 2, 40448, 100, 50), (1, 2, 40448, 100, 50)]
    nvml = gpus()
    nvml.driver.unprivileged = True
    nvml.gpus[0].set(slices=halves, processes=[(10, 5, 0), (11, 5, 1)])
    reading = await read(await start(), 0.15)
    fields(reading.devices[0], utilization=2 / 7, memory_used_bytes=100 * MIB)
    assert [holder.share for holder in reading.holders[nvml.gpus[0].id]] == [2 / 7, 2 / 7]


async def test_mig_without_gpm_is_unknown_and_not_idle(gpus, start):
    """https://github.com/NVIDIA/dcgm-exporter/issues/216"""
    gpus().gpus[0].set(slices=SLICES, gpm=False, processes=[(10, 5, 0)])
    reading = await read(await start(), 0.15)
    fields(reading.devices[0], utilization=None, power_watts=629.45)
    assert "no utilization" in reading.problems["nvidia"]


async def test_mig_without_visible_slices_is_idle_only_if_the_card_shows_no_process(gpus, start):
    nvml = gpus()
    nvml.gpus[0].set(slices=[])
    sampler = await start()
    assert (await read(sampler)).devices[0].utilization == 0
    nvml.driver.unprivileged = True
    reading = await read(sampler)
    fields(reading.devices[0], utilization=None, processes=None, memory_used_bytes=None)
    assert "nvidia-caps" in reading.problems["nvidia"]


async def test_slices_whose_counters_are_taken_say_so(gpus, start):
    (gpu,) = gpus().gpus
    gpu.set(slices=SLICES)
    sampler = await start()
    gpu.set(gpm=False)
    reading = await read(sampler, 0.15)
    assert reading.devices[0].utilization is None
    assert "profiler" in reading.problems["nvidia"]


@pytest.mark.parametrize(
    ("version", "thermal", "power"),
    [(b"570.86.10", None, 0), (b"575.51.03", 0.03, 0.04), (b"580.65.06", 0.03, 0.04)],
)
async def test_slowdowns_are_read_under_the_ids_of_the_driver_in_use(
    gpus, start, version, thermal, power
):
    nvml = gpus(1)
    nvml.driver.version = version
    sampler = await start()
    nvml.gpus[0].set(software_thermal_seconds=0.02, hardware_thermal_seconds=0.01)
    nvml.gpus[0].set(power_brake_seconds=0.04)
    (device,) = (await read(sampler, 0.1)).devices
    fields(device, thermal_throttled_seconds=thermal, power_throttled_seconds=power)


async def test_a_gpu_that_was_lost_before_the_start_is_listed_until_it_returns(gpus, start):
    nvml = gpus(8)
    nvml.gpus[3].set(error=double.GPU_IS_LOST)
    reading = await read(sampler := await start())
    assert statuses(reading) == ["ok"] * 3 + ["lost"] + ["ok"] * 4
    fields(reading.devices[3], index=3, name="NVIDIA H100 80GB HBM3", utilization=None)
    nvml.gpus[3].set(error=0)
    assert [each.id for each in (await read(sampler)).devices] == [gpu.id for gpu in nvml.gpus]


@pytest.mark.parametrize(
    ("third", "found"),
    [
        ("GPU UUID: \t GPU-????????-????\nGPU Excluded:\t No", ["ok", "ok", "lost"]),
        ("GPU UUID: \t GPU-????????-????\nGPU Excluded:\t Yes", ["ok", "ok"]),
        ("GPU UUID: \t GPU-0a1b2c3d-0000", ["ok", "ok"]),  # it works, outside this container
    ],
)
async def test_a_gpu_that_only_the_kernel_lists_is_lost(gpus, start, tmp_path, third, found):
    for n, text in enumerate([*(f"GPU UUID: \t {gpu.id}" for gpu in gpus(2).gpus), third]):
        (folder := tmp_path / f"proc/driver/nvidia/gpus/0000:0{n}:00.0").mkdir(parents=True)
        (folder / "information").write_text(text)
    assert statuses(await read(await start())) == found


@pytest.mark.parametrize("error", [double.GPU_IS_LOST, double.UNKNOWN])
async def test_one_lost_gpu_leaves_the_others_and_can_come_back(gpus, start, error):
    """https://github.com/wookayin/gpustat/issues/125"""
    gpu = gpus(3).gpus[1]
    sampler = await start()
    gpu.set(error=error)
    await read(sampler)
    reading = await read(sampler, 0.5)
    assert statuses(reading) == ["ok", "lost", "ok"]
    fields(reading.devices[1], id=gpu.id, utilization=None, power_watts=None, energy_joules=None)
    assert reading.problems["nvidia"].startswith("device 1: ")
    gpu.set(error=0)
    reading = await read(sampler)
    assert statuses(reading) == ["ok"] * 3
    assert reading.devices[1].energy_joules is None
    assert reading.problems == {}


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (double.UNKNOWN, "PrivateDevices"),
        (double.NO_PERMISSION, "PrivateDevices"),
        (double.DRIVER_NOT_LOADED, "not loaded"),
        (double.VERSION_MISMATCH, "differ in version"),
    ],
)
async def test_a_driver_that_will_not_open_is_explained_and_retried(gpus, start, error, advice):
    """https://github.com/NixOS/nixpkgs/issues/331069"""
    nvml = gpus()
    nvml.driver.error = error
    sampler = await start()
    assert advice in (await read(sampler)).problems["nvidia"]
    nvml.driver.error = 0
    assert (await read_until(sampler, lambda r: statuses(r) == ["ok"])).problems == {}


async def test_a_restart_picks_the_counters_up_and_misses_a_vanished_gpu(gpus, start):
    nvml = gpus(2)
    gpu = nvml.gpus[0]
    first = await start()
    energy = (await read(first, 0.1)).devices[0].energy_joules
    state = json.loads(json.dumps(first.state()))
    await first.close()
    nvml.driver.count = 1
    gpu.set(power_cap_seconds=0.25)
    await asyncio.sleep(0.3)
    began = time.monotonic()
    reading = await read(await start(state), 0.1)
    assert statuses(reading) == ["ok", "lost"]
    device = reading.devices[0]
    assert energy + device.energy_joules == pytest.approx(gpu.joules_read(), abs=1e-6)
    assert 0.1 <= device.observed_seconds < time.monotonic() - began
    assert device.power_throttled_seconds == 0.25


@pytest.mark.parametrize("state", [{"v": 1, "devices": 7}, {"v": 99, "devices": {}}])
async def test_unreadable_state_is_set_aside(gpus, start, state):
    gpus()
    assert statuses(await read(await start(state))) == ["ok"]


def _figure(text, *path):
    """Return the first number after each heading in turn, or None for N/A."""
    for heading in path:
        text = text[re.search(rf"^ *{heading}( *:| *$)", text, re.M).end() :]
    word = text.split()[0]
    return None if word == "N/A" else float(word)


@pytest.mark.parametrize("card", ["h100", "h200"])
@pytest.mark.parametrize("case", ["idle", "load", "mig-load"])
async def test_the_double_reproduces_nvidia_smi(gpus, start, card, case):
    text = shared(f"devices/nvidia/{card}-{case}.q.txt").read_text()
    smi = {
        "utilization": _figure(text, "Utilization", "GPU"),
        "watts": _figure(text, "GPU Power Readings", "Average Power Draw"),
        "used_mib": _figure(text, "FB Memory Usage", "Used"),
        "celsius": _figure(text, "GPU Current Temp"),
    }
    if card == "h100" and case != "mig-load":
        assert smi == (H100_IDLE if case == "idle" else H100_LOADED)
    total = _figure(text, "FB Memory Usage", "Total")
    (gpu,) = gpus(readings=smi | {"total_mib": total}).gpus
    pids = [int(pid) for pid in re.findall(r"Process ID +: (\d+)", text)]
    gpu.set(processes=[(pid, 1, 0) for pid in pids])
    if parts := re.split(r"^ *MIG Device *$", text, flags=re.M)[1:]:
        sizes = [round(_figure(part, "Multiprocessor count") / 18) for part in parts]
        instances = [int(_figure(part, "GPU Instance ID")) for part in parts]
        # nvidia-smi shows no utilization for slices, and neither does the double here.
        gpu.set(
            gpm=False, slices=[(n, size, 1, 1, 0) for n, size in zip(instances, sizes, strict=True)]
        )
    reading = await read(await start())
    (device,) = reading.devices
    fields(
        device,
        utilization=None if parts else smi["utilization"] / 100,
        power_watts=smi["watts"],
        memory_used_bytes=smi["used_mib"] * MIB,
        memory_total_bytes=total * MIB,
        temperature_celsius=smi["celsius"],
        remapped_rows=None if parts else 0,
        processes=len(set(pids)),
    )


def test_the_double_exports_only_what_a_real_driver_does():
    real = set(shared("devices/nvidia/nvml-symbols-590.txt").read_text().split())
    library = double.build() / "libnvidia-ml.so.1"
    listing = subprocess.check_output([program("nm"), "-D", "--defined-only", library], text=True)
    exported = set(re.findall(r"nvml\w+", listing))
    assert len(exported) > 20
    assert exported <= real
