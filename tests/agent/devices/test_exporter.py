"""Devices behind a Prometheus endpoint."""

import json
import threading

import pytest
from pydantic import ValidationError

from fleet_agent.devices.sampler import DeviceSampler
from fleet_agent.devices.settings import DeviceSettings, ExporterSettings
from fleet_agent.power.settings import PowerSettings
from tests.agent.devices.conftest import MIB, fields, read, statuses
from tests.support.pages import Pages
from tests.support.processes import shared

GAUDI = {
    "id_label": "card",
    "name": "Intel Gaudi3",
    "metrics": {
        "utilization": {"name": "chip_busy", "scale": 0.01},
        "energy_joules": {"name": "chip_energy_mj", "scale": 0.001},
    },
}


@pytest.fixture
def site():
    with Pages() as site:
        yield site


@pytest.fixture
def scrape(site, start):
    async def scrape(page, exporter=None, **settings):
        site.pages["/metrics"] = page
        exporter = exporter or {"preset": "dcgm-exporter"}
        return await start(exporters=[{"url": f"{site.url}/metrics"} | exporter], **settings)

    return scrape


def dcgm(labels="", uuid="GPU-a", **values):
    labels = f'gpu="3",UUID="{uuid}",modelName="NVIDIA A100"{labels}'
    return "".join(f"DCGM_FI_{name}{{{labels}}} {value}\n" for name, value in values.items())


async def test_the_dcgm_capture_gives_the_right_values(scrape):
    sampler = await scrape(shared("devices/nvidia/dcgm-exporter-t4.prom").read_text())
    reading = await read(sampler)
    (device,) = reading.devices
    fields(device, name="Tesla T4", index=0, utilization=0, power_watts=8.969)
    fields(device, memory_used_bytes=0, memory_total_bytes=15109 * MIB, temperature_celsius=25)
    assert (reading.problems, reading.events, reading.holders) == ({}, [], {})


async def test_ratios_stay_ratios_and_blanks_are_unknown(scrape):
    page = dcgm(
        DEV_GPU_UTIL=50, PROF_SM_ACTIVE=0.4, DEV_GPU_TEMP=2147483632, DEV_POWER_USAGE=1.4e14
    )
    (device,) = (await read(await scrape(page))).devices
    fields(device, index=3, utilization=0.5, sm_activity=0.4)
    fields(device, temperature_celsius=None, power_watts=None)


async def test_mig_slices_and_pods_do_not_multiply_power(scrape):
    """https://github.com/NVIDIA/dcgm-exporter/issues/353"""
    values = {"DEV_POWER_USAGE": 200, "DEV_FB_USED": 10, "DEV_GPU_UTIL": 0}
    slices = [dcgm(f',GPU_I_ID="{n}"', **values) for n in (1, 2, 3)]
    pods = [dcgm(f',pod="{pod}"', "GPU-b", **values) for pod in "xy"]
    divided, sliced_in_time = (await read(await scrape("".join(slices + pods)))).devices
    fields(divided, power_watts=200, memory_used_bytes=30 * MIB, utilization=None)
    fields(sliced_in_time, power_watts=200, memory_used_bytes=10 * MIB, utilization=0)


async def test_a_step_in_throttled_time_is_spread_and_not_lost(scrape, site):
    sampler = await scrape(dcgm(DEV_POWER_VIOLATION=0))
    site.pages["/metrics"] = dcgm(DEV_POWER_VIOLATION=0.5e9)
    parts = [(await read(sampler, 0.1)).devices[0].power_throttled_seconds for _ in range(8)]
    assert sum(parts) == pytest.approx(0.5, abs=0.05)


async def test_a_mapping_reads_any_chip(scrape, site):
    page = 'chip_busy{{card="1"}} 40\nchip_busy_max{{card="1"}} 99\nchip_energy_mj{{card="1"}} {}\n'
    sampler = await scrape(page.format(1000), GAUDI)
    site.pages["/metrics"] = page.format(51000)
    (device,) = (await read(sampler)).devices
    fields(device, id="Intel Gaudi3-1", index=1, utilization=0.4, energy_joules=50)


@pytest.mark.parametrize(
    ("page", "advice"),
    [
        ("up 1\n", "check url, id_label and metrics"),
        ('chip_busy{card="0"} 4\n', "lacks chip_energy_mj"),
        ('chip_busy{card="0",core="0"} 4\nchip_busy{card="0",core="1"} 9\n', "several values"),
        ('chip_busy{card="0"} 4000\nchip_energy_mj{card="0"} 1\n', "scale"),
        (500, "HTTP 500"),
    ],
)
async def test_a_wrong_mapping_is_explained(scrape, page, advice):
    assert advice in (await read(await scrape(page, GAUDI))).problems["exporter 1"]


async def test_an_impossible_reading_under_a_preset_is_left_out(scrape):
    reading = await read(await scrape(dcgm(DEV_GPU_UTIL=3100, DEV_POWER_USAGE=400)))
    fields(reading.devices[0], utilization=None, power_watts=400)
    assert reading.problems["exporter 1"] == "impossible reading left out: utilization of 3100%"


BY_HAND = {"utilization": {"name": "nvidia_smi_utilization_gpu_ratio"}}


@pytest.mark.parametrize(
    "exporter",
    [
        {"preset": "nvidia_gpu_exporter"},
        {"id_label": "uuid", "name_label": "name", "metrics": BY_HAND},
    ],
)
async def test_names_are_joined_from_an_info_series(scrape, exporter):
    page = (
        'nvidia_smi_gpu_info{uuid="aa",name="NVIDIA L40S"} 1\n'
        'nvidia_smi_gpu_info{uuid="bb",name="NVIDIA L4"} 1\n'
        'nvidia_smi_utilization_gpu_ratio{uuid="aa"} 0.5\n'
    )
    (device,) = (await read(await scrape(page, exporter))).devices
    fields(device, name="NVIDIA L40S", utilization=0.5)


async def test_an_exporter_that_hangs_is_stalled(scrape, site):
    sampler = await scrape(dcgm(DEV_GPU_UTIL=50), deadline=1)
    site.pages["/metrics"] = lambda _: threading.Event().wait(2) or None
    reading = await read(sampler)
    assert statuses(reading) in (["stalled"], ["error"])
    assert reading.devices[0].utilization is None


async def test_a_card_that_the_driver_reads_too_counts_once(scrape, gpus):
    (gpu,) = gpus().gpus
    (device,) = (await read(await scrape(dcgm(uuid=gpu.id, DEV_GPU_UTIL=1)))).devices
    assert device.utilization == 1


async def test_a_device_follows_its_exporter_to_a_new_place_in_the_list(scrape, start, site):
    state = (await scrape(dcgm(DEV_GPU_UTIL=50))).state()
    site.pages["/new"] = dcgm(uuid="GPU-b", DEV_GPU_UTIL=1)
    both = [{"url": site.url + path, "preset": "dcgm-exporter"} for path in ("/new", "/metrics")]
    assert statuses(await read(await start(state, exporters=both))) == ["ok", "ok"]


async def test_devices_beyond_the_limit_are_counted(scrape):
    page = "".join(dcgm(uuid=f"GPU-{n}", DEV_GPU_UTIL=1) for n in range(130))
    reading = await read(await scrape(page))
    assert len(reading.devices) == 128
    assert reading.dropped["devices_over_limit"] >= 2


@pytest.mark.parametrize("keys", [{}, GAUDI | {"name": None}, GAUDI | {"metrics": {"watts": {}}}])
def test_an_incomplete_mapping_is_refused(keys):
    with pytest.raises(ValidationError):
        ExporterSettings(**keys)


async def test_an_xid_on_the_page_is_one_event(scrape, site):
    sampler = await scrape(dcgm(DEV_GPU_UTIL=5, DEV_XID_ERRORS=79))
    seen = []
    for code in (79, 79, 0, 48):
        site.pages["/metrics"] = dcgm(DEV_GPU_UTIL=5, DEV_XID_ERRORS=code)
        seen.append([(event.device, event.code) for event in (await read(sampler)).events])
    assert seen == [[("GPU-a", 79)], [], [], [("GPU-a", 48)]]


async def test_an_old_xid_does_not_page_again_when_the_agent_restarts(site):
    site.pages["/metrics"] = dcgm(DEV_GPU_UTIL=5, DEV_XID_ERRORS=48)
    exporter = ExporterSettings(url=f"{site.url}/metrics", preset="dcgm-exporter")
    settings, state, seen = DeviceSettings(sources=(), exporters=(exporter,), deadline=30), None, []
    for _ in range(2):
        sampler = DeviceSampler(settings, PowerSettings(), 10, state)
        await sampler.start()
        seen.append([event.code for event in (await sampler.read()).events])
        state = json.loads(json.dumps(sampler.state()))
        await sampler.close()
    assert seen == [[48], []]
