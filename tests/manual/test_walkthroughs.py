"""The walk-throughs work as they are written. Those that need a cluster are in tests/cluster."""

import time

import numpy
import pytest

from fleet_core.units import DAY, HOUR, MINUTE, format_time
from tests.collector.prometheus.support import dcgm, held_by, vllm
from tests.manual.hosts import WalkthroughHost
from tests.support.processes import fleetctl_json, free_port
from tests.support.remote_write import write
from tests.support.servers import Prometheus
from tests.support.walkthrough import Reader, matches


def fleet(times):
    """Yield the series of a busy model server, a forgotten notebook and two free GPUs."""
    load = numpy.rint(60 + 20 * numpy.sin(2 * numpy.pi * (times % DAY) / DAY))
    chat, notebook = held_by("chat-7d9f8b6c5d-x2x4z", "search"), held_by("notebook-0", "lab")
    for gpu in range(8):
        yield from dcgm(times, load, host="gpu-01", gpu=gpu, watts=70 + 6 * load, **chat)
        holder = notebook if gpu < 6 else held_by("")
        yield from dcgm(times, 0, host="gpu-02", gpu=gpu, watts=70, **holder)
    pod = {"pod": chat["exported_pod"], "namespace": "search"}
    yield from vllm(times, numpy.cumsum(load * 4000), model="llama-3-70b", **pod)


def test_from_prometheus(tmp_path):
    now = int(time.time())
    start = now // DAY * DAY - 2 * DAY
    dates = {f"2026-03-0{2 + n}": format_time(start + n * DAY)[:10] for n in range(3)}
    with Prometheus(tmp_path / "prometheus") as server:
        write(server.url, fleet(numpy.arange(start - HOUR, now + 9 * MINUTE, 2 * MINUTE)))
        changes = dates | {
            "http://prometheus:9090": server.url,
            "127.0.0.1:9470": f"127.0.0.1:{free_port()}",
        }
        with Reader("start-prometheus.md", tmp_path / "work", changes) as reader:
            reader.follow(before="collector run")
            reader.follow(live=True)


def test_on_a_bare_host(tmp_path, mosquitto):
    with WalkthroughHost(tmp_path) as host, host.reader(mosquitto, host.nvml.env) as reader:
        reader.follow(before="sbatch", live=True)
    report = fleetctl_json("report", "--by", "workload", "-c", reader.folder / "collector.toml")
    rows = {row["workload"]: row for row in report["rows"]}
    assert {name: row["utilization"] for name, row in rows.items()} == pytest.approx(
        {"llama-3-70b": 0.7, "unassigned": 0}
    )
    assert report["total"]["cost"] == pytest.approx(2.5 * report["total"]["device_hours"])


@pytest.mark.parametrize(
    ("shown", "figures", "expected"),
    [
        ("Spend $1.50\n...\nNo findings.\n", True, True),
        ("Spend $1.50\nNo findings.\n", True, False),
        ("Spend $2.50\n...\n", True, False),
        ("Spend $2.50\n...\n", False, True),
        ("Cost $1.50\n...\n", False, False),
        ("", False, False),
    ],
)
def test_output_that_differs_from_the_page_is_noticed(shown, figures, expected):
    assert matches(shown, "Spend   $1.50\nIdle 3%\nNo findings.\n", figures=figures) is expected
