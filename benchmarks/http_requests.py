"""What requests cost the collector's own process, with 31 days of 10,000 simulated devices.

One day goes through the real pipeline, and the others repeat its rows. Intake runs on the loop
that serves HTTP, so a request delays it by no more than the CPU time that the loop's thread takes.
"""

import asyncio
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.report_speed import DEVICES, WORKLOADS, repeat_day
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ledger import periods
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.server import serving
from fleet_core import logs
from fleet_core.settings import load
from fleet_core.units import DAY, MINUTE
from fleetctl.simulator import build_fleet, write_tables
from fleetctl.simulator.running import Clock, feed
from tests.support.servers import open_url

DAYS = 31
TARGET = 0.05
PATHS = (
    "/api/v1/status",
    "/api/v1/top",
    "/metrics",
    "/api/v1/report?by=workload",
    "/api/v1/advice",
    "/?since=7d",
    "/?since=30d",
    "/api/v1/export?format=focus",
)


def fill(pipeline, clock, fleet):
    first = int(clock.now)
    feed(pipeline, clock, fleet, first + DAY, 15 * MINUTE)
    repeat_day(pipeline.ledger.db, first, range(first - (DAYS - 1) * DAY, first, DAY))
    feed(pipeline, clock, fleet, clock.now + 3 * MINUTE, MINUTE)


def download(url):
    with open_url(url, timeout=600) as reply:
        return len(reply.read())


async def measure(pipeline):
    """Return the CPU seconds of the loop's thread."""
    own = 0.0
    async with serving(pipeline) as url:
        # These start both workers, and work out the advice that later pages reuse.
        await asyncio.to_thread(download, f"{url}/api/v1/alerts")
        await asyncio.to_thread(download, f"{url}/?since=1h")
        for path in PATHS:
            began, before = time.perf_counter(), time.thread_time()
            size = await asyncio.to_thread(download, url + path)
            seconds, spent = time.perf_counter() - began, time.thread_time() - before
            own += spent
            print(f"{path:<30}{seconds:6.2f} s {size / 1e6:6.2f} MB  loop {spent * 1000:4.0f} ms")
    return own


def main():
    logs.configure("error")
    fleet = build_fleet(devices=DEVICES, workloads=WORKLOADS)
    clock = Clock(periods.floor(time.time(), DAY) - DAY)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        values = {"state_dir": folder, "listen": "127.0.0.1:0", "http": {"deadline": "10m"}}
        settings = load(CollectorSettings, None, values | write_tables(fleet, folder))
        with Pipeline(settings, clock) as pipeline:
            fill(pipeline, clock, fleet)
            own = asyncio.run(measure(pipeline))
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    share = own / (own + workers.ru_utime + workers.ru_stime)
    print(f"the workers took {workers.ru_utime + workers.ru_stime:.1f} CPU seconds")
    print(f"{'met' if share <= TARGET else 'MISSED'}: the loop did {share:.2%} of the work")
    print(f"target: at most {TARGET:.0%}")


if __name__ == "__main__":
    main()
