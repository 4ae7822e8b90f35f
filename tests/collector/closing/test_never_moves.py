"""Whatever happens after a close, the month stays, and nothing is lost."""

import contextlib
import random
from collections import defaultdict

import pytest

from fleet_collector.analysis.reporting import build_report
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import LedgerSource
from fleet_collector.app.backups import back_up, restore
from fleet_collector.app.imports import Importer
from fleet_collector.app.invoices import Reconciling, reconcile_month, undo_bill
from fleet_collector.ledger import batches
from fleet_collector.web.questions import AskReport
from fleet_core.errors import InputError
from fleet_core.messages import Histogram
from fleet_core.units import format_time
from tests.collector.closing.months import (
    LATE_IS_FINE,
    close,
    reopen,
    reprice,
    same,
    statements,
    take,
)
from tests.support.books import HOUR, Host, at, gpu, influx_toml, price_list, serving

NOW = at("2026-05-03T10:05")
# Each zone's months end somewhere among these hours.
HOURS = [at(f"2026-0{month}-01T00:00") + n * HOUR for month in (3, 4) for n in range(-7, 6)]
MONTHS = {"2026-02": "2026-03", "2026-03": "2026-04", "2026-04": "2026-05"}
ZONES = ("UTC", "Asia/Kolkata", "America/New_York")
BY = ["team", "host", "plan", "workload"]
OF_THE_MONTH_BEFORE = ("previous_cost", "cost_change", "cost_difference")


def tables(rng):
    count, team = rng.randint(1, 2), rng.choice(["", "x"])
    return {
        "prices": price_list(f"H100-SXM,{rng.choice([3, 4.1, 5.7])},device-hour"),
        "capacity": "accelerator,count,from,until,price,team\n"
        f"H100-SXM,{count},2026-03-31T22:00Z,2026-04-01T0{rng.randint(1, 3)}:00Z,2.3,{team}\n",
        "hosts": f"host,team\nh0,{rng.choice('xyz')}\n",
        "sharing": f"rule\n{rng.choice(['spend', 'gpu-hours', 'central'])}\n",
    }


def any_change(rng, step, kind, zone):
    """Return something to do to some books."""
    host, busy, team = f"h{rng.randrange(3)}", rng.randrange(100), rng.choice(["", "x", "y"])
    times, new, pick = rng.sample(HOURS, 5), tables(rng), rng.random()

    def change(books):
        if kind == "late":
            chat = serving(ttft_seconds=Histogram((0.1, 1.0), (busy, 3, 0)))
            device = gpu(0, busy / 100, owner=0)
            for time in times[:2]:
                agent = Host(host, start=time, epoch=f"{step}-{time}", boot=str(time), team=team)
                books.send(agent.sample(devices=[device], workloads=[chat]))
        elif kind == "reprice":
            reprice(books, **new)
            books.restart()
        elif kind == "bill":
            (path := books.folder / "bill.csv").write_text(f"host,hours,amount\nh9,1,{busy + 1}\n")
            options = Reconciling(tz=zone, apply=True)
            reconcile_month(books.settings, [path], "2026-03", options, lambda: books.now)
        elif kind == "unbill":
            undo_bill(books.settings, "2026-03", lambda: books.now)
        elif kind != "undo":
            rows = [(format_time(time)[:16], host, team, "", busy) for time in sorted(times)]
            take(books, *rows, replace=kind == "replace")
        elif booked := [b.id for b in batches.listing(books.ledger) if b.state == "booked"]:
            Importer(books.settings).undo(booked[int(pick * len(booked))])

    return change


def report_of(books, since="2026-02", **options):
    """Return a report without findings, which take most of its time."""
    request, read = Request.parse(now=books.now, since=since, **options), books.pipeline.tables
    source = LedgerSource(books.ledger, read, (*request.by, *request.where))
    return build_report(source, read, request, books.settings.report)


def frozen_figures(books, month, zone):
    """Return a month as several reports and its statements have it."""
    span = {"since": month, "until": MONTHS[month], "tz": zone}
    cut = span | {"since": f"{month}-01T02:00"}
    reports = [
        report_of(books, **span, by=BY),
        report_of(books, **cut, by=["workload"], where={"team": ["x"]}),
        report_of(books, tz=zone, by=["month", "team"], spread=True),
    ]
    rows = [row for each in reports for row in each.rows if row.get("month", month) == month]
    # What spent money only in the month before has a row too, and that month may be open.
    rows = [
        row for row in rows if row["cost"] or row["adjustment_cost"] or not row["previous_cost"]
    ]
    kept = [{k: v for k, v in row.items() if k not in OF_THE_MONTH_BEFORE} for row in rows]
    return kept, statements(books, month)


def charged(report, by):
    sums = defaultdict(float)
    for row in report.rows:
        sums[tuple(row[name] for name in by)] += (row["cost"] or 0) + row["adjustment_cost"]
    return {key: amount for key, amount in sums.items() if abs(amount) > 1e-6}


def play(seed, books, never_closed=None, after_each=lambda: None):
    rng, zone, frozen = random.Random(seed), ZONES[seed % 3], {}
    both = [each for each in (books, never_closed) if each]
    for each in both:
        reprice(each, **tables(random.Random(seed)))
        each.restart()
        each.send(Host("h9", start=at("2026-03-15T00:00"), team="x").sample())
    kinds = rng.sample(
        [
            *["late", "late", "import", "import", "replace", "undo", "reprice", "reprice"],
            *["bill"] * 2,
        ],
        10,
    )
    kinds[max(n for n, kind in enumerate(kinds) if kind == "bill")] = "unbill"
    for step in range(14):
        if step in (2, 5, 8):
            month = rng.choice([month for month in MONTHS if month not in frozen][:2])
            before = books.total(since=month, until=MONTHS[month], tz=zone)["cost"]
            assert close(books, month, tz=zone).cost == pytest.approx(before)
            frozen[month] = frozen_figures(books, month, zone)
        elif step == 11:
            month = rng.choice(sorted(frozen))
            with contextlib.suppress(InputError):  # a later closed month may hold its adjustments
                reopen(books, month)
                del frozen[month]
        else:
            change, settles = any_change(rng, step, kinds.pop(0), zone), rng.random() < 0.5
            for each in both:
                change(each)
                if settles:
                    each.settle()
        after_each()
        for month, (rows, charges) in frozen.items() if never_closed else ():
            assert frozen_figures(books, month, zone) == (same(rows), charges), (step, month)
    return frozen


@pytest.mark.parametrize("seed", [1, 2])
def test_closed_months_stay_and_with_their_adjustments_equal_books_never_closed(open_books, seed):
    books, twin = (open_books(name, now=NOW, toml=LATE_IS_FINE) for name in ("closed", "open"))

    def agree():
        ours, theirs = (report_of(each, by=BY, until="2026-07") for each in (books, twin))
        assert charged(ours, BY) == pytest.approx(charged(theirs, BY))
        assert sum(a.amount for a in ours.adjustments) == pytest.approx(
            ours.total["adjustment_cost"], abs=1e-6
        )

    frozen = play(seed, books, twin, agree)
    assert report_of(books, until="2026-07").adjustments
    for month in sorted(frozen, reverse=True):
        reopen(books, month)
    assert report_of(books, by=["team", "workload"]).rows == same(
        report_of(twin, by=["team", "workload"]).rows
    )


@pytest.mark.parametrize("seed", [1])
def test_influxdb_follows_through_closes_a_late_start_and_a_restore(
    open_books, influx, tmp_path, seed
):
    def point_at(database):
        toml = LATE_IS_FINE + influx_toml(influx.url, database, "raw = false")
        books._toml = toml
        books.write_tables()
        books.restart()

    def agree():
        assert books.ship()
        for since, until in (*MONTHS.items(), ("2026-05", "2026-07")):
            span = {"since": since, "until": until, "tz": ZONES[seed % 3]}
            theirs = AskReport(**span, source="influxdb").answer(books.settings, books.now)
            ours = report_of(books, **span)
            assert charged(theirs, ["team"]) == pytest.approx(charged(ours, ["team"]))
            assert theirs.total["cost"] == pytest.approx(ours.total["cost"], abs=1e-9)

    books = open_books(now=NOW, toml=LATE_IS_FINE)
    frozen = play(seed, books)
    assert report_of(books, until="2026-07").adjustments
    point_at(influx.new_database())  # only now, so it is sent the history
    agree()
    back_up(books.settings.state_dir, tmp_path / "backup")
    reprice(books, prices=price_list("H100-SXM,9,device-hour"))
    agree()
    for month in sorted(frozen, reverse=True):
        reopen(books, month)
    agree()
    books.pipeline.close()
    restore(tmp_path / "backup", books.settings.state_dir, replace=True)
    books.open()
    agree()
    for month, (rows, charges) in frozen.items():
        assert frozen_figures(books, month, ZONES[seed % 3]) == (same(rows), charges)
