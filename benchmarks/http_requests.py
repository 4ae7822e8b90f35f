"""How long each view of the app takes on a large fleet, and whether readers delay alerts.

Today goes through the real pipeline, and earlier days repeat one hour's rows. Then a real
collector takes the fleet's live samples from a real Mosquitto. For the first half of that time
nobody reads, and for the second a reader asks for one view after another with no pause. An alert
follows its sample's commit, so its latency also shows any delay in intake.
"""

import argparse
import asyncio
import json
import math
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.alert_latency import INTERVAL, RULES, arrivals, publish
from benchmarks.parts import history
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ledger import periods
from fleet_collector.settings import load_collector_settings
from fleet_core import logs
from fleet_core.units import DAY, HOUR, MINUTE
from fleetctl.simulator import build_fleet
from fleetctl.simulator.running import Clock, feed
from tests.support.processes import FLEETCTL, Process, free_port, wait_for
from tests.support.receivers import Webhook
from tests.support.servers import Mosquitto, open_url

VIEW_SECONDS, ALERT_SECONDS = 0.5, 1.0
# Names in braces are those of the fleet's largest.
VIEWS = (
    "/",
    "/?since=7d",
    "/?since=24h",
    "/explore?by=workload",
    "/explore?by=workload&figures=units",
    "/explore?by=host",
    "/explore?by=team&by=day",
    "/team?team={team}",
    "/workload?workload={workload}",
    "/rack?rack={rack}",
    "/rack?rack={rack}&since=7d",
    "/host?host={host}",
    "/host?host={host}&tz=Europe/Paris",
    "/device?host={host}&device=0",
    "/fleet",
    "/jobs",
    "/job?id={job}",
    "/alerts",
    "/alert?id={alert}",
    "/advice",
    "/advice?workload={workload}",
    "/what-if",
    "/commitments",
    "/power-plan?rack={rack}",
    "/month-end",
    "/month-end?view=change",
    "/health",
)
API = ("/api/v1/status", "/api/v1/top", "/metrics", "/api/v1/report?by=workload")


def catch_up(config, fleet, since):
    """Book the fleet from a time up to now."""
    clock = Clock(since)
    with Pipeline(load_collector_settings(config), clock) as pipeline:
        for interval in (HOUR, 15 * MINUTE, MINUTE):
            feed(pipeline, clock, fleet, time.time(), interval)


def download(url):
    with open_url(url, timeout=600) as reply:
        return reply.read()


def largest(url):
    """Return the names that VIEWS need."""

    def ask(route):
        return json.loads(download(f"{url}/api/v1/{route}"))

    names = {"job": ask("jobs?limit=1")["jobs"][0]["id"], "alert": ask("alerts")["alerts"][0]["id"]}
    for name in ("team", "workload", "rack", "host"):
        rows = ask(f"report?since=1h&by={name}")["rows"]
        names[name] = next(row[name] for row in rows if row[name] != "unassigned")
    return names


def read(url, start, stop):
    """Ask for every view in turn, from a time on. Return the seconds that each request took."""
    stop.wait(start - time.monotonic())
    names, seconds = largest(url), defaultdict(list)
    while not stop.is_set() or len(seconds[API[-1]]) < 4:
        for view in (*VIEWS, *API):
            began = time.perf_counter()
            download(url + view.format(**names))
            seconds[view].append(time.perf_counter() - began)
    return seconds


def measure(folder, devices, days, rounds):
    """Return each view's times, and the latencies of alerts without and with the reader."""
    today, address = periods.floor(time.time(), DAY), f"127.0.0.1:{free_port()}"
    past, workloads = (
        range(today - days * DAY, today, DAY),
        devices // history.DEVICES_IN_A_WORKLOAD,
    )
    config = history.build(folder, devices, past[0], today, filed=past)
    fleet = build_fleet(devices=devices, workloads=workloads, holders=True)
    catch_up(config, fleet, today)
    keys = f'{config.read_text()}listen = "{address}"\n'
    (folder / "rules.yaml").write_text(RULES)
    with Mosquitto(folder / "broker") as broker, Webhook(time.monotonic) as hook:
        config.write_text(
            f'{keys}rules = "rules.yaml"\nmqtt.url = "{broker.url}"\n'
            f'notify = [{{type = "webhook", url = "{hook.url}"}}]'
        )
        command, stop = [*FLEETCTL, "collector", "run", "--config", config], threading.Event()
        with Process(command, folder / "log") as collector, ThreadPoolExecutor() as threads:
            wait_for(lambda: "broker connected" in collector.output(), "the collector")
            half = time.monotonic() + INTERVAL * (rounds + 1) / 2  # the first round has no alert
            reading = threads.submit(read, f"http://{address}", half, stop)
            try:
                sent_at = asyncio.run(publish(fleet, broker.port, rounds, len(fleet.hosts) // 5))
                wait_for(lambda: arrivals(hook).keys() >= sent_at.keys(), "every alert")
            finally:
                stop.set()
            seconds = reading.result()
    latencies = [], []
    for host, moment in arrivals(hook).items():
        latencies[sent_at[host] >= half].append(moment - sent_at[host])
    return seconds, *map(sorted, latencies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--days", type=int, default=62)
    parser.add_argument("--rounds", type=int, default=9, help="live samples from each host")
    options = parser.parse_args()
    logs.configure("error")
    with tempfile.TemporaryDirectory() as folder:
        seconds, *latencies = measure(Path(folder), options.devices, options.days, options.rounds)
    print(f"{options.days} days of {options.devices:,} simulated devices")
    print(f"{'seconds':<38}{'first':>6}{'median of the rest':>20}")
    slow = []
    for view, (first, *rest) in seconds.items():
        print(f"{view:<38}{first:6.2f}{statistics.median(rest):20.2f}")
        slow += [view] * (view in VIEWS and statistics.median(rest) >= VIEW_SECONDS)
    for name, found in zip(("nobody reads", "a reader never pauses"), latencies, strict=True):
        p50, p99 = (found[math.ceil(q * len(found)) - 1] for q in (0.5, 0.99))
        print(f"{len(found)} alerts while {name}: p50 {p50:.3f} s, p99 {p99:.3f} s")
    late = p99 >= ALERT_SECONDS
    print(
        f"each view under {VIEW_SECONDS:g} s: {'NOT met by ' + ' '.join(slow) if slow else 'met'}"
    )
    print(f"p99 with the reader under {ALERT_SECONDS:g} s: {'NOT met' if late else 'met'}")
    return bool(slow or late)


if __name__ == "__main__":
    sys.exit(main())
