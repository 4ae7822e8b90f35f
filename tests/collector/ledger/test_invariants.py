"""The books balance under gaps, duplicates, late data, shared devices and price changes."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from fleet_collector.analysis.influx_source import InfluxSource
from fleet_collector.analysis.reporting import build_report
from fleet_collector.analysis.request import Request
from fleet_collector.ledger import repricing
from fleet_core.labels import BUILT_IN, CALENDAR
from fleet_core.messages import Owner
from fleet_core.units import format_time
from tests.support.books import DAY, HOUR, T0, Books, Host, gpu, influx_toml, price_list, serving

START = T0 + DAY - 2 * HOUR  # so that midnight, and a price change, fall inside
SUMS = (
    "cost",
    "busy_cost",
    "idle_cost",
    "unobserved_cost",
    "device_hours",
    "unpriced_device_hours",
)
SUMS += ("energy_kwh", "output_tokens")
CAPACITY = "accelerator,count,from,until,price\nH100-SXM,3,2026-03-02T23:00,2026-03-03T01:00,0.7\n"


@dataclass
class History:
    deliveries: list  # with duplicates, in any order, some never sent
    billed_hours: float
    tokens: int
    kwh: float


@st.composite
def histories(draw):
    history = History([], 0, 0, 0)
    for name in ("a", "b", "c")[: draw(st.integers(1, 3))]:
        host = Host(
            name,
            start=START + draw(st.integers(0, HOUR)),
            team=draw(st.sampled_from(["", "x", "y"])),
        )
        kinds = draw(
            st.lists(st.sampled_from(["H100-SXM", "L4", "Unknown"]), min_size=1, max_size=3)
        )
        edges = []
        for _ in range(draw(st.integers(1, 5))):
            shares = draw(st.sampled_from([(), (1.0,), (0.5, 0.5), (0.3, 0.6), (1 / 7, 0.0)]))
            owners = tuple(Owner(*pair) for pair in enumerate(shares))
            load = draw(st.none() | st.floats(0, 1))
            devices = [
                gpu(n, load, name=kind, owners=owners, energy_joules=36e3)
                for n, kind in enumerate(kinds)
            ]
            tokens, began = draw(st.integers(0, 10**7)), host.time
            workloads = [serving("w0", tokens), serving("w1", None, team="z", model="")]
            message = host.sample(draw(st.integers(1, 4_000_000)) / 1000, devices, workloads)
            if copies := draw(st.integers(0, 2)):
                history.deliveries += [message] * copies
                history.tokens += tokens
                history.kwh += 0.01 * len(kinds)
                edges += [began, host.time]
        history.billed_hours += len(kinds) * (max(edges, default=0) - min(edges, default=0)) / HOUR
    history.deliveries = draw(st.permutations(history.deliveries))
    return history


def prices(later):
    return price_list("H100-SXM,2,device-hour", f"H100-SXM,{later},host-hour,2026-03-03")


def play(books, history, data, between):
    for message in history.deliveries:
        books.send(message)
        data.draw(st.sampled_from([list, books.restart, *between]))()


def sums(rows):
    return [sum(row[key] or 0 for row in rows) for key in SUMS]


def close_to(values):
    return approx(values, rel=1e-9, abs=1e-7)


@settings(max_examples=20)
@given(histories(), st.booleans(), st.data())
def test_the_books_balance_however_they_are_grouped_or_cut(history, committed, data):
    tables = {"prices": prices(5)} | ({"capacity": CAPACITY} if committed else {})
    with tempfile.TemporaryDirectory() as folder, Books(Path(folder), **tables) as books:
        play(books, history, data, [books.settle])
        since = format_time(T0)
        total = books.total(since=since)
        hosts = [row for host, row in books.rows("host").items() if host != "unassigned"]
        assert sum(row["device_hours"] for row in hosts) == close_to(history.billed_hours)
        assert (total["output_tokens"] or 0) == history.tokens
        assert (total["energy_kwh"] or 0) == close_to(history.kwh)

        by = data.draw(st.lists(st.sampled_from(BUILT_IN + CALENDAR), min_size=1, max_size=3))
        zone = data.draw(st.sampled_from(["UTC", "Asia/Kolkata"]))
        rows = books.report(since=since, by=by, tz=zone, spread=data.draw(st.booleans())).rows
        assert sums(rows) == close_to(sums([total]))
        for row in rows:
            parts = [row[f"{kind}_cost"] or 0 for kind in ("busy", "idle", "unobserved")]
            assert min(parts) >= 0
            assert sum(parts) == close_to(row["cost"] or 0)

        cut = format_time(START + data.draw(st.integers(0, 6 * HOUR)))
        halves = [books.total(since=since, until=cut), books.total(since=cut)]
        assert sums(halves) == close_to(sums([total]))
        books.settle()
        assert sums([books.total(since=since)]) == close_to(sums([total]))


@settings(max_examples=10)
@given(history=histories(), data=st.data())
def test_influxdb_agrees_with_the_ledger_and_nothing_is_overwritten(influx, history, data):
    database = influx.new_database()
    toml = influx_toml(influx.url, database, "raw = false")
    with (
        tempfile.TemporaryDirectory() as folder,
        Books(Path(folder), toml=toml, prices=prices(5), capacity=CAPACITY) as books,
    ):
        seen = []

        def ship():
            assert books.ship()
            now = influx.query(database, "SELECT * FROM cost")
            assert all(point in now for point in seen)
            seen[:] = now

        def reprice():
            team = data.draw(st.sampled_from(["x", "moved"]))
            books.write_tables(
                prices=prices(data.draw(st.integers(1, 9))), hosts=f"host,team\na,{team}\n"
            )
            repricing.apply(books.ledger, books.settings.tables().terms, 0, books.now)

        play(books, history, data, [ship, reprice])
        ship()
        expected = books.report(by=["team", "workload", "accelerator"])
        for measurement in ("cost", "cost_hourly"):
            query = f"SELECT sum(cost) AS cost, sum(output_tokens) AS tokens FROM {measurement}"
            (stored,) = influx.query(database, query)
            assert stored["cost"] == close_to(expected.total["cost"])
            assert stored["tokens"] == (expected.total["output_tokens"] or 0)
        tables = books.settings.tables()
        request = Request(T0, by=tuple(expected.by))
        rows = build_report(
            InfluxSource(books.settings, tables), tables, request, books.settings.report
        ).rows

        def by_key(rows):
            return {tuple(row.values())[:3]: sums([row]) for row in rows}

        assert by_key(rows) == {key: close_to(row) for key, row in by_key(expected.rows).items()}
