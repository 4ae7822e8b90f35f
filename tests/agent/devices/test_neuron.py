"""Inferentia and Trainium, with a program in place of neuron-monitor."""

import json
from pathlib import Path

from fleet_agent.devices.records import Occupant
from tests.agent.devices.conftest import fields, read, read_until, statuses
from tests.support.processes import shared, wait_for


def runtime(pid, busy, cores=8, error=""):
    """A synthetic process, which lists every core as real ones do."""
    use = {str(core): {"neuroncore_utilization": busy.get(core, 0)} for core in range(cores)}
    memory = {str(core): {"constants": 100, "tensors": pid} for core in busy}
    used = {"usage_breakdown": {"neuroncore_memory_usage": memory}}
    groups = {
        "neuroncore_counters": {"neuroncores_in_use": use, "error": error},
        "memory_used": {"neuron_runtime_used_bytes": used},
    }
    return {"pid": pid, "error": "", "report": groups}


def report(*runtimes, ecc=0, **hardware):
    counters = [{"neuron_device_index": 0, "mem_ecc_corrected": ecc, "sram_ecc_uncorrected": ecc}]
    return json.dumps(
        {
            "neuron_runtime_data": runtimes,
            "system_data": {"neuron_hw_counters": {"neuron_devices": counters}},
            "instance_info": {"instance_type": "", "error": "no metadata service"},
            "neuron_hardware_info": {
                "neuron_device_type": "trainium2",
                "neuron_device_count": 2,
                "neuron_device_memory_size": 96 * 2**30,
                "neuroncore_per_device_count": 4,
                "logical_neuroncore_config": 2,
            }
            | hardware,
        }
    )


def stream(tool, tmp_path, *lines):
    """Install a monitor that prints a file's lines as they are added; return a way to add one."""
    feed = tmp_path / "feed"
    feed.write_text("".join(f"{line.strip()}\n" for line in lines))
    tool(
        "neuron-monitor",
        f"import os; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n"
        f"feed = open({str(feed)!r})\n"
        "while True: sys.stdout.write(feed.read()); time.sleep(0.02)",
    )

    def add(line):
        with feed.open("a") as file:
            file.write(f"{line}\n")

    return add


async def test_the_capture_gives_the_right_values(start, tool, tmp_path):
    line = shared("devices/neuron/neuron-monitor-trn1n.jsonl").read_text().strip()
    add = stream(tool, tmp_path, line)
    sampler = await start()
    add(line)
    reading = await read_until(sampler, lambda r: r.devices[0].ecc_corrected)
    first, second, third = reading.devices[:3]
    assert statuses(reading) == ["ok"] * 16
    fields(first, name="AWS Trainium1", utilization=0.005, memory_used_bytes=9532596107)
    fields(first, power_watts=None, memory_total_bytes=None, ecc_corrected=1, ecc_uncorrected=0)
    fields(second, utilization=0.025, memory_used_bytes=9534054283 + 9532724107, processes=2)
    fields(third, utilization=0, memory_used_bytes=0, processes=0)
    assert reading.devices[14].ecc_uncorrected == 2


async def test_processes_are_summed_by_core_and_hold_shares(start, tool, tmp_path):
    long_line = report(runtime(7, {0: 80, 1: 40}), runtime(8, {1: 20}))[:-1] + " " * 500_000 + "}"
    stream(tool, tmp_path, "starting", long_line)
    reading = await read(await start())
    first, second = reading.devices
    fields(first, name="AWS Trainium2", utilization=0.35, memory_used_bytes=322, processes=2)
    fields(second, utilization=0, memory_total_bytes=96 * 2**30)
    assert reading.holders[first.id][0] == Occupant(7, 107, "core-0", 0.25, 0.8)


async def test_ecc_events_of_each_report_count_once(start, tool, tmp_path):
    add = stream(tool, tmp_path, report(ecc=5))
    sampler = await start()
    add(report(ecc=2))
    reading = await read_until(sampler, lambda r: r.devices[0].ecc_corrected)
    fields(reading.devices[0], ecc_corrected=2, ecc_uncorrected=2)
    assert (await read(sampler)).devices[0].ecc_corrected == 0


async def test_an_unreadable_process_makes_free_cores_unknown(start, tool, tmp_path):
    whole = runtime(7, dict.fromkeys(range(4), 50))
    stream(tool, tmp_path, report(whole, runtime(8, {}, error="timed out")))
    reading = await read(await start())
    assert [device.utilization for device in reading.devices] == [0.5, None]
    assert statuses(reading) == ["ok", "unmeasured"]


async def test_a_bad_report_is_named_and_the_next_is_read(start, tool, tmp_path):
    add = stream(tool, tmp_path, report(neuron_device_count=0, error="no driver"))
    sampler = await start()
    assert "no driver" in (await read(sampler)).problems["neuron"]
    add('{"cut short')
    await read_until(sampler, lambda r: "unknown form" in r.problems["neuron"])
    add(report())
    await read_until(sampler, lambda r: statuses(r) == ["ok", "ok"])


async def test_a_monitor_that_falls_silent_is_started_again(start, tool, tmp_path):
    stream(tool, tmp_path, report())
    sampler = await start(restart_after=1)
    await read_until(sampler, lambda r: "is silent" in r.problems.get("neuron", ""))
    first = (tmp_path / "pid").read_text()
    await read_until(sampler, lambda _: (tmp_path / "pid").read_text() not in ("", first))


async def test_a_pause_ends_the_monitor(start, tool, tmp_path):
    stream(tool, tmp_path, report())
    sampler = await start()
    status = Path("/proc", (tmp_path / "pid").read_text(), "cmdline")
    assert status.read_bytes()
    await sampler.pause()
    wait_for(lambda: not status.exists() or not status.read_bytes())


async def test_a_monitor_that_is_missing_or_ends_is_explained(start, tool, tmp_path):
    (tmp_path / "sys/devices/virtual/neuron_device/neuron0").mkdir(parents=True)
    sampler = await start(neuron={"command": "no-such-monitor"})
    assert "install aws-neuronx-tools" in (await read(sampler)).problems["neuron"]
    tool("neuron-monitor", "sys.exit(3)")
    await read_until(await start(), lambda r: "ended with status 3" in r.problems["neuron"])
