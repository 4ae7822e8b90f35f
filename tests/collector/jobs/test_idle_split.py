"""Idle cost is divided by whether anyone held the device."""

import csv
import io

import pytest
from pytest import approx

from fleet_collector.web.questions import AskExport, AskReport
from fleet_core.messages import Workload
from tests.dashboards.grafana import View
from tests.support.books import HOUR, ONE_DOLLAR, T0, Host, gpu, influx_toml
from tests.support.servers import open_url

ROWS = """time,host,device,accelerator,utilization_pct,workload,team
2026-03-02T00:00:00Z,h1,0,H100-SXM,25,notebook,ads
2026-03-02T00:00:00Z,h1,1,H100-SXM,0,,ads
2026-03-02T00:00:00Z,h1,2,H100-SXM,0,,ads
"""


def split(row):
    return row["allocated_idle_cost"], row["unallocated_cost"], row["idle_cost"]


@pytest.mark.parametrize("way", ["agent", "file"])
def test_a_teams_host_is_not_held_until_a_workload_takes_it(open_books, way):
    books = open_books(prices=ONE_DOLLAR)
    if way == "file":
        books.take(ROWS, interval=HOUR)
    else:
        devices = [gpu(0, 0.25, owner=0), gpu(1, 0.0), gpu(2, 0.0)]
        books.send(Host(team="ads").sample(HOUR, devices, [Workload("notebook")]))
    assert split(books.total()) == approx((0.75, 2, 2.75))
    assert books.total()["unassigned_idle_cost"] == 0
    for kind, columns in {
        "csv": ("allocated_idle_cost", "unallocated_cost"),
        "focus": ("x_AllocatedIdleCost", "x_UnallocatedCost"),
    }.items():
        body = AskExport(format=kind, since="2026-03-01").answer(books.settings, books.now).body
        rows = list(csv.DictReader(io.StringIO(body.decode())))
        assert [sum(float(row[name]) for row in rows) for name in columns] == approx([0.75, 2])


def test_spread_idle_money_stays_held_by_nobody(open_books):
    books = open_books(prices=ONE_DOLLAR)
    devices = [gpu(0, 0.25, owner=0), gpu(1, 0.0)]
    books.send(Host().sample(HOUR, devices, [Workload("notebook", team="ads")]))
    assert split(books.rows("team", spread=True)["ads"]) == approx((0.75, 1, 1.75))


def test_the_first_releases_entries_are_split_by_their_tags_or_left_unknown(open_books, influx):
    database = influx.new_database()
    books = open_books(prices=ONE_DOLLAR, toml=influx_toml(influx.url, database))
    devices = [gpu(0, 0.25, owner=0), gpu(1, 0.0)]
    books.send(Host().sample(HOUR, devices, [Workload("notebook")]))
    assert books.ship()
    old = "cost,site=ams,team=unassigned,workload=unassigned,model=unassigned,accelerator=L4"
    line = f"{old} cost=5,idle_cost=5,idle_s=3600 {(T0 + 2 * HOUR) * 10**9}"
    with open_url(f"{influx.url}/write?db={database}", data=line.encode()):
        pass

    def shown(hours):
        view = View(influx, database, "fleet-cost", T0, T0 + hours * HOUR)
        return view.number("Held but idle"), view.number("Held by nobody")

    assert shown(1.5) == approx((0.75, 1))
    assert shown(3) == (None, None)
    question = AskReport(since="2026-03-01", source="influxdb")
    assert split(question.answer(books.settings, books.now).total) == approx((0.75, 6, 6.75))
