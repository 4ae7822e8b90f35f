"""Thirty days' cost by team, from fleetctl and in PromQL from a real Prometheus.

python -m benchmarks.report_prometheus [DEVICES [SCRAPE_SECONDS]]

Prometheus gets its best case. It holds one series for each device, which already has the team as a
label, and all of them are in its memory. It is asked only for cost, and does not price the period
before, split idle from busy time or look for findings.
"""

import math
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import numpy as np

from benchmarks.parts import history
from benchmarks.report_speed import (
    Question,
    backdate_findings,
    cpu_of_family,
    download,
    from_cold_start,
    from_collector,
    timed,
)
from fleet_collector.ledger.periods import floor
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.settings import load_collector_settings
from fleet_core.text import UNASSIGNED
from fleet_core.units import DAY, HOUR
from fleetctl.simulator import build_fleet, samples
from tests.support.remote_write import write
from tests.support.servers import Mosquitto, Prometheus

RUNS = 3
SERIES_IN_A_WRITE = 50


def devices_of(fleet, terms, time):
    """Yield each device's labels, with its team as the first of its workloads has it."""
    for origin, sample in samples(fleet, time, time + PERIOD, PERIOD):
        for device in sample.devices:
            owners = (sample.workloads[owner.workload].team for owner in device.owners)
            labels = {"Hostname": origin.host, "gpu": device.index, "UUID": device.id}
            labels["team"] = next(owners, "") or sample.team or UNASSIGNED
            yield labels | {"modelName": terms.accelerator(device.name)}


def load(url, devices, prices, times):
    """Write utilization, prices, and what a recording rule for each team's cost would have."""
    chance, hourly = np.random.default_rng(1), Counter()
    for at in range(0, len(devices), SERIES_IN_A_WRITE):
        some = devices[at : at + SERIES_IN_A_WRITE]
        loads = chance.integers(0, 101, (len(some), len(times)))
        pairs = zip(some, loads, strict=True)
        write(url, [("DCGM_FI_DEV_GPU_UTIL", labels, times, each) for labels, each in pairs])
    for labels in devices:
        hourly[labels["team"]] += prices[labels["modelName"]]
    write(url, [("gpu_price", {"modelName": name}, times, each) for name, each in prices.items()])
    write(url, [("team:cost", {"team": team}, times, each) for team, each in hourly.items()])


def ask(server, query, until):
    url = f"{server.url}/api/v1/query?{urlencode({'query': query, 'time': until})}"
    return timed(partial(download, url), partial(cpu_of_family, server.child.pid), RUNS)


def main(devices=10_000, scrape=300):
    today = floor(time.time(), DAY)
    question = Question("", 30, today - 53 * PERIOD, "team")
    hours = f"* {scrape} / {HOUR}"
    counted = "sum by (team, modelName) (count_over_time(DCGM_FI_DEV_GPU_UTIL[30d]))"
    queries = {
        "PromQL": f"sum by (team) ({counted} * on (modelName) group_left gpu_price) {hours}",
        "PromQL on a recording rule": f"sum_over_time(team:cost[30d]) {hours}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        ours = Path(scratch, "ours")
        config = history.build(ours, devices, today - 62 * DAY, today, question.edge_days)
        backdate_findings(ours)
        cold = from_cold_start(sys.executable, ours, question, RUNS)
        with Mosquitto(Path(scratch, "broker")) as broker:
            (warm,) = from_collector(sys.executable, ours, [question], broker, RUNS)
        terms = load_collector_settings(config).tables().terms
        fleet = build_fleet(devices=devices, workloads=devices // history.DEVICES_IN_A_WORKLOAD)
        times = np.arange(question.since + scrape / 2, question.until, scrape)
        with Prometheus(Path(scratch, "prometheus")) as server:
            prices = {row.accelerator: row.amount for row in terms.prices}
            load(server.url, list(devices_of(fleet, terms, today - HOUR)), prices, times)
            found = {name: ask(server, each, question.until) for name, each in queries.items()}
    print(
        f"{devices:,} simulated devices, scraped every {scrape} s: {devices * len(times):,} samples"
    )
    print("seconds, with CPU seconds in brackets, and the total cost")
    for name, each in (("fleetctl's collector", warm), ("fleetctl from a cold start", cold)):
        print(f"{name:28}{each}{each.total['cost']:18,.2f}")
    for name, each in found.items():
        cost = sum(float(row["value"][1]) for row in each.answer["data"]["result"])
        print(f"{name:28}{each}{cost:18,.2f}")
        assert math.isclose(cost, warm.total["cost"]), "the totals differ"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
