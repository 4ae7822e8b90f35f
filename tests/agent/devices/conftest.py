import asyncio
import time

import msgspec
import pytest

from fleet_agent.devices.sampler import DeviceSampler
from fleet_agent.devices.settings import DeviceSettings
from fleet_agent.power.settings import PowerSettings
from fleet_core.messages import Device
from tests.support.nvml import Nvml

MIB = 2**20


@pytest.fixture
async def start(tmp_path):
    """Start samplers on an empty host, with a deadline that a busy machine cannot miss."""
    samplers = []

    async def start(state=None, power=None, **settings):
        empty = {"sys_root": tmp_path / "sys", "proc_root": tmp_path / "proc", "deadline": 60}
        devices = DeviceSettings(**empty | settings)
        meters = PowerSettings(**{"ipmi": False} | (power or {}))
        samplers.append(sampler := DeviceSampler(devices, meters, 10, state))
        await sampler.start()
        return sampler

    yield start
    for sampler in samplers:
        await sampler.close()


@pytest.fixture
def gpus(tmp_path, monkeypatch, start):
    """Install the NVML double. It is unblocked before the samplers close."""
    doubles = []

    def install(*arguments, **options):
        doubles.append(nvml := Nvml(tmp_path, *arguments, **options))
        for name, value in nvml.env.items():
            monkeypatch.setenv(name, value)
        return nvml

    yield install
    for nvml in doubles:
        nvml.__exit__()


async def read(sampler, after=0.0):
    """Return a reading whose devices the collector would accept."""
    await asyncio.sleep(after)
    reading = await sampler.read()
    msgspec.json.decode(msgspec.json.encode(reading.devices), type=list[Device])
    return reading


async def read_until(sampler, condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition(reading := await read(sampler, 0.05)):
        assert time.monotonic() < deadline, reading
    return reading


def statuses(reading):
    return [device.status for device in reading.devices]


def fields(record, **wanted):
    """Check some of a record's fields."""
    assert {name: getattr(record, name) for name in wanted} == pytest.approx(wanted)
