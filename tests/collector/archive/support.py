"""A day with every kind of row, and everything that reads it."""

import msgspec
import pytest

from fleet_collector.analysis.request import Request
from fleet_collector.ledger import jobs, latency, occupancy, periods
from fleet_collector.ledger.archive.layout import TABLES
from fleet_collector.ledger.demand import Demand
from fleet_collector.ledger.store import Ledger
from fleet_collector.views.opened import report_from_ledger
from fleet_core.messages import Histogram
from fleet_rules.fleet import WorkloadKey
from tests.collector.jobs.support import card, found, listing, slurm
from tests.support.books import DAY, HOUR, T0, Host, price_list, serving

PRICES = {
    "prices": price_list("H100-SXM,3.7,device-hour"),
    "sites": "site,pue,carbon_g_per_kwh\nams,1.3,217\n",
    "capacity": "accelerator,count,from,until,price\nH100-SXM,2,2026-03-02,2026-03-02T00:30,2.1\n",
}
HEADER = "time,host,device,accelerator,utilization_pct,workload,job_id\n"


def hour_of(name, start=T0, busy=0.37, job=7, length=HOUR):
    """Return a sample of a host that serves on one device, and runs a job on another."""
    chat = serving(output_tokens=1234, ttft_seconds=Histogram((0.1, 1.0), (round(busy * 50), 3, 1)))
    host = Host(
        name, start=start, epoch=f"{start}", boot=f"{start}", rack="r1", labels={"room": "é"}
    )
    return host.sample(length, [card(0, busy, 0), card(1, busy / 3, 1, gib=7)], [chat, slurm(job)])


def fill(books):
    books.send(hour_of("a"), hour_of("b", busy=0.71, job=8))
    return books.take(f"{HEADER}{T0},filed,0,H100-SXM,13,etl,9\n", interval=HOUR).batch


def live_rows(books):
    return {
        t: books.ledger.db.execute(f"SELECT * FROM {t}").fetchall() for t in (*TABLES, "bodies")
    }


def files(books, pattern="*"):
    return sorted((books.settings.state_dir / "archive/files").glob(pattern))


def flat(value, path=()):
    """Return nested data as one mapping of plain values, which `approx` can compare."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    return {k: v for key, part in value.items() for k, v in flat(part, (*path, key)).items()}


def same(figures):
    return pytest.approx(figures, abs=1e-7)


def ragged_report(books, by=("host", "workload", "plan")):
    """Return the rows of a range that only quarter hours can give."""
    report = books.report(since="2026-03-02T00:15", until="2026-03-02T23:45", by=list(by))
    return flat([report.total, report.rows])


def everything(books):
    """Return what each reader of the archived tables makes of the ledger."""
    with Ledger.read(books.settings.state_dir, lambda: books.now) as ledger:
        stored, tables = periods.within(ledger, T0, T0 + DAY), books.pipeline.tables
        span = {"since": "2026-03-02T00:15", "until": "2026-03-02T23:45", "now": books.now}
        reports = [
            report_from_ledger(books.settings, tables, ledger, Request.parse(**span, by=by))
            for by in (["workload", "room"], ["host", "plan"])
        ]
        demand = Demand(ledger, T0, T0 + DAY)
        accounts = latency.pooled_accounts(ledger).values()
        keys = sorted({WorkloadKey.of(each) for each in accounts if each.workload})
        demand.expect(keys[:1])
        rack = demand.of_rack("ams", "r1", ["measured_j"])
        return flat(
            {
                "reports": [[each.total, each.rows] for each in reports],
                "demand": [[demand.of_workload(key), demand.peaks(key)] for key in keys],
                "rack": {str(account): by_period for account, by_period in rack.items()},
                "occupancy": [
                    occupancy.device_seconds(ledger, stored, lambda a: a.plan, 0.9, by_host=by_host)
                    for by_host in (False, True)
                ],
                "idle": jobs.idle_time(ledger, jobs.named(ledger, "7"), ["a"]),
                "jobs": msgspec.to_builtins([listing(books).jobs, found(books, "7")]),
            }
        )
