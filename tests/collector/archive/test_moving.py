"""Archived days read as they did before, and still take every kind of change."""

import asyncio
import contextlib
import os
import random
import re
import time
from pathlib import Path

import duckdb
import pytest
from pytest import approx

import fleet_collector
from fleet_collector.app import archiving
from fleet_collector.app.imports import Importer
from fleet_collector.ledger import batches
from fleet_collector.ledger.archive import moving
from fleet_collector.ledger.archive.layout import TABLES
from fleet_collector.views.status import read_fleet_status
from tests.collector.archive.support import (
    HEADER,
    PRICES,
    everything,
    files,
    fill,
    flat,
    hour_of,
    live_rows,
    ragged_report,
    same,
)
from tests.collector.closing.months import LATE_IS_FINE, close, reopen, reprice
from tests.support.books import DAY, HOUR, T0, price_list
from tests.support.processes import REPO, fleetctl_json


def test_every_reader_gives_the_same_and_every_bit_comes_back(open_books):
    books = open_books("a [b]*'", **PRICES)  # DuckDB reads paths as patterns
    fill(books)
    books.settle()
    before, rows = everything(books), live_rows(books)
    assert all(rows[table] for table in rows.keys() - {"closed_rows"})

    assert books.archive(wholly=False) == [T0]
    assert {table for table, left in live_rows(books).items() if left} == {"peaks", "books_pooled"}
    assert books.archive() == []
    assert not any(live_rows(books).values())
    assert books.ledger.db.execute("SELECT count(*) FROM jobs").fetchone() == (1,)
    assert everything(books) == same(before)

    published = books.settings.state_dir / "archive/books"
    query = re.search(r"(?s)```sql\n(.*?)```", (REPO / "docs/archive.md").read_text())[1]
    with contextlib.chdir(published.parents[1]):
        theirs = duckdb.execute(query.replace("/var/lib/fleetctl-collector/", "")).fetchall()
    ours = books.report(since="2026-03-01", until="2026-04-01", by=["workload"]).rows
    names = ("cost", "idle_cost", "device_hours", "output_tokens")
    assert flat({row[0]: row[1:] for row in theirs}) == same(
        flat({row["workload"]: [row[name] or 0 for name in names] for row in ours})
    )

    moving.restore(books.ledger, 0, T0 + DAY)
    assert live_rows(books) == rows


def any_change(rng, kind):
    host, start, busy = rng.choice("ab"), T0 + rng.randrange(3) * HOUR / 2, rng.randrange(1, 100)
    tables = {
        "prices": price_list(f"H100-SXM,{busy},device-hour"),
        "hosts": f"host,team\na,t{busy}",
    }
    text = f"{HEADER}{start},{host},{rng.randrange(3)},H100-SXM,{busy},etl,{busy}\n"

    def change(books):
        booked = [each.id for each in batches.listing(books.ledger) if each.state == "booked"]
        {
            "late": lambda: books.send(
                hour_of("a", T0 + HOUR + 300 * (busy % 3), busy / 100, 7, 300)
            ),
            "import": lambda: books.take(text, interval=HOUR, replace=busy % 2),
            "undo": lambda: Importer(books.settings).undo(booked[busy % len(booked)]),
            "reprice": lambda: reprice(books, **tables),
            "close": lambda: close(books),
            "reopen": lambda: reopen(books),
        }[kind]()

    return change


@pytest.mark.parametrize("seed", range(int(os.environ.get("ARCHIVES", "1"))))
def test_archiving_between_other_changes_changes_no_figure(open_books, seed):
    """ARCHIVES=100 in the environment tries more orders."""
    rng, options = random.Random(seed), {"now": T0 + 32 * DAY, "toml": LATE_IS_FINE, **PRICES}
    books, twin = open_books("archived", **options), open_books("never", **options)
    for each in (books, twin):
        fill(each)
        each.send(hour_of("a", T0 + HOUR + 600, length=60))
    kinds = rng.sample(["late", "import", "undo", "reprice"], 4)
    kinds.insert(rng.randrange(3), "close")
    for kind in (*kinds, "reopen"):
        books.archive(wholly=rng.random() < 0.7)
        twin.settle()
        change = any_change(rng, kind)
        for each in (books, twin):
            change(each)
        read = everything if kind in ("late", "reopen") else ragged_report
        assert read(books) == same(read(twin)), kind
        assert books.total()["adjustment_cost"] == approx(twin.total()["adjustment_cost"], abs=1e-9)


def test_a_reprice_archives_each_day_again_as_it_goes(open_books):
    books = open_books(prices=price_list("H100-SXM,1,device-hour"))
    books.send(hour_of("a"))
    books.archive(wholly=False)
    reprice(books, prices=price_list("H100-SXM,5,device-hour"))
    assert not live_rows(books)["books"]
    assert books.total(since="2026-03-02T00:15")["cost"] == approx(2 * 0.75 * 5)


def test_imports_archive_by_themselves_once_the_ledger_is_large(open_books):
    books = open_books(toml='[ledger]\ncompact_above = 0\nkeep_detail = "1d"\n')
    row = "{},filed,0,H100-SXM,13,etl,9\n".format
    books.take(HEADER + row(T0) + row(int(time.time()) - DAY), interval=900)
    (day,) = fleetctl_json("archive", "list", "-c", books.config)["days"]
    assert (day["day"], day["state"], day["rows"]) == ("2026-03-02", "current", 1)
    assert sorted(day["files"]) == [path.name for path in files(books)]


async def test_the_collector_archives_in_another_process_and_reports_a_failure(open_books):
    books = open_books(now=T0 + 5 * DAY, toml="[ledger]\ncompact_above = 0\n")
    books.send(hour_of("a"), hour_of("a", T0 + 2 * DAY))
    books.settle()
    await archiving.run_apart(books.settings, books.now)
    assert {file.day for file in books.ledger.archive.files()} == {T0}

    (books.settings.state_dir / "archive/tmp").write_text("in the way")
    task = asyncio.create_task(books.pipeline.keep_archiving())
    while not books.pipeline.archive_error:
        await asyncio.sleep(0.02)
    task.cancel()
    assert re.match("cannot archive: cannot write to .*archive", books.pipeline.archive_error)
    books.pipeline.check_health(None, None)
    (problem,) = read_fleet_status(books.settings, books.ledger).problems
    assert books.pipeline.archive_error in problem
    assert not books.pipeline.ledger_error  # which would make it unready, and stop the rules


def test_no_query_passes_the_archive_by():
    """A new reader of these tables goes through `ledger.archive`. These need only what is live."""
    bare = re.compile(rf"(?<!DELETE )(?:FROM|JOIN) ({'|'.join(TABLES)})\b")
    root = Path(fleet_collector.__file__).parent
    found = {
        path.stem: len(bare.findall(path.read_text()))
        for path in root.rglob("*.py")
        if path.parent.name != "archive" and path.stem not in ("schema", "upgrade")
    }
    allowed = {"batches": 2, "books": 4, "facts": 2, "job_queries": 1, "jobs": 2, "latency": 1}
    assert {name: n for name, n in found.items() if n > allowed.get(name, 0)} == {}
