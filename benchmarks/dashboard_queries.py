"""How long the cost overview's queries take over 30 days, for 10,000 devices and 200 workloads.

Four simulated hours go through the real collector. Their entries are written to a real InfluxDB
again and again to fill the 30 days, which gives as many entries as a month-long run would.
"""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.agent_footprint import cpu_seconds
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.influx import entries
from fleet_collector.influx.server import InfluxServer
from fleet_collector.ledger import books, outbox
from fleet_collector.ledger.outbox import Queue
from fleet_collector.settings import CollectorSettings, InfluxSettings
from fleet_core.settings import load
from fleet_core.units import DAY, HOUR
from fleetctl.simulator import build_fleet, write_tables
from fleetctl.simulator.running import Clock, feed
from tests.dashboards.grafana import View
from tests.support.servers import Influx

DEVICES, WORKLOADS, DAYS = 10_000, 200, 30
TARGET_SECONDS = 1.0
RUNS = 5
SIMULATED = 4 * HOUR

_SIZE = (
    'SELECT count("cost"), (sum("busy_s") + sum("idle_s")) / 3600 AS "hours" '
    'FROM "cost${rollup}" WHERE $timeFilter'
)


def cost_entries(folder: Path, start: int) -> list[bytes]:
    """Return the lines that a collector writes about cost."""
    fleet = build_fleet(devices=DEVICES, workloads=WORKLOADS)
    values = {"state_dir": folder / "state", **write_tables(fleet, folder)}
    clock, lines = Clock(start), []
    with Pipeline(load(CollectorSettings, None, values), clock) as pipeline:
        feed(pipeline, clock, fleet, start + SIMULATED, HOUR)
        ledger = pipeline.ledger
        clock.now += entries.GRACE_SECONDS
        while not books.export_history(ledger) or entries.seal(ledger):
            pass
        while batch := outbox.head(ledger, Queue.COST):
            lines += batch.body.splitlines()
            with ledger.writing():
                outbox.remove(ledger, Queue.COST, batch.last_id)
    return lines


def fill_month(server: InfluxServer, lines: list[bytes]) -> None:
    """Write the lines, and earlier copies. The panels do not read `cost`, so it is not copied."""
    for back in range(0, DAYS * DAY, SIMULATED):
        points = [
            b"%b %d" % (head, int(stamp) - back * 10**9)
            for head, stamp in (line.rsplit(b" ", 1) for line in lines)
            if not (back and head.startswith(b"cost,"))
        ]
        for at in range(0, len(points), 2000):
            server.write(b"\n".join(points[at : at + 2000]), raw=False)


def measure(view: View, title: str, influx: Influx) -> tuple[float, float]:
    """Return a panel's median seconds on the clock, and of the server's CPU."""
    wall, cpu = [], []
    for _ in range(RUNS):
        began, used = time.perf_counter(), cpu_seconds([influx.child.pid])
        if not all(view.targets(title)):
            raise SystemExit(f"{title} returned no data")
        wall.append(time.perf_counter() - began)
        cpu.append(cpu_seconds([influx.child.pid]) - used)
    return statistics.median(wall), statistics.median(cpu)


def main() -> None:
    """Print each panel's time."""
    end = int(time.time() // DAY) * DAY
    with tempfile.TemporaryDirectory() as scratch, Influx(Path(scratch) / "influx") as influx:
        server = InfluxServer(InfluxSettings(url=influx.url))
        server.provision()
        fill_month(server, cost_entries(Path(scratch), end - SIMULATED))
        view = View(influx, "fleet", "fleet-cost", end - DAYS * DAY, end)
        (stored,) = view.run(_SIZE)
        print(
            f"{DEVICES:,} simulated devices, {len(view.options['workload'])} workloads, "
            f"{stored['hours']:,.0f} device-hours in {stored['count']:,} entries"
        )
        print(f"{'median of ' + str(RUNS):34}{'wall':>7}{'server CPU':>13}")
        slowest = 0.0
        for title in view.panels:
            wall, cpu = measure(view, title, influx)
            slowest = max(slowest, wall)
            print(f"{title:34}{wall:6.2f}s{cpu:12.2f}s")
    verdict = "met" if slowest <= TARGET_SECONDS else "MISSED"
    print(f"slowest panel {slowest:.2f} s; target of {TARGET_SECONDS:.0f} s {verdict}")


if __name__ == "__main__":
    main()
