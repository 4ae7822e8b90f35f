"""Upgrading a ledger in which format 1 had merged days, and summed its imports and gaps.

`merged/` was written by commit 044ddde, from simulated data, with that commit's report of it.

- March 2, merged: hosts a and b run 4 H100s each for 12 hours, against a commitment of 4.
- March 3, merged, and March 4, not merged: host gappyN has an L4 that reports hours 0 and 3, and
  host filedN has two L4s that are imported for hours 0 and 1.
"""

import contextlib
import gzip
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from pytest import approx

from fleet_collector.app.imports import Importer
from fleet_collector.app.month_end import close_month
from fleet_collector.ledger import repricing, upgrade
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.service import lock_state
from tests.support.books import DAY, HOUR, T0, Host, gpu, price_list

MERGED = Path(__file__).parent / "merged"
CAPACITY = "accelerator,count,from,until,price\nH100-SXM,{},2026-03-02,2026-03-03,2\n".format
TABLES = {"prices": price_list("H100-SXM,4,device-hour", "L4,1,device-hour")}
MARCH_2 = {"since": "2026-03-02", "until": "2026-03-03"}
HEADER = "time,host,device,accelerator,utilization_pct"


@pytest.fixture
def state(tmp_path):
    (folder := tmp_path / "books/state").mkdir(parents=True)
    (folder / "ledger.db").write_bytes(gzip.decompress((MERGED / "ledger.db.gz").read_bytes()))
    return folder


@pytest.fixture
def books(state, open_books):
    return open_books(now=T0 + 3 * DAY, capacity=CAPACITY(4), **TABLES)


def reprice(books, **tables):
    books.write_tables(**tables)
    repricing.apply(books.ledger, books.settings.tables().terms, T0, T0 + 3 * DAY)


def costs(books, by, **options):
    return {name: row["cost"] for name, row in books.rows(by, **options).items()}


def assert_as_before(books):
    expected = json.loads((MERGED / "rows.json").read_text())
    rows = books.report(by=["day", "host", "plan"], until="2026-03-05").rows
    found = {(row["day"], row["host"], row["plan"]): row for row in rows}
    assert len(found) == len(expected)
    for was in expected:
        row = found[was["day"], was["host"], was["plan"]]
        assert {key: row[key] for key in was} == approx(was)


def stored(state, query):
    with contextlib.closing(sqlite3.connect(state / "ledger.db")) as db:
        return db.execute(query).fetchall()


def test_a_closed_month_keeps_its_merged_days(books):
    books.now = T0 + 40 * DAY
    close_month(books.settings, "2026-03", tz="Asia/Kolkata", clock=lambda: books.now)
    reprice(books, prices=price_list("H100-SXM,9,device-hour", "L4,3,device-hour"))
    assert_as_before(books)
    assert books.total(since="2026-04")["adjustment_cost"] > 0


def test_the_past_gets_its_sites_providers(state, open_books):
    ((site,),) = stored(state, "SELECT DISTINCT site FROM accounts WHERE host = 'a'")
    sites = {site.upper(): {"provider": "aws"}, "": {"provider": "oci"}}
    with contextlib.closing(sqlite3.connect(state / "ledger.db")) as db, db:
        for number, text in db.execute("SELECT * FROM terms").fetchall():
            terms = json.dumps(json.loads(text) | {"sites": sites}).encode()
            db.execute("UPDATE terms SET json = ? WHERE id = ?", (terms, number))
    books = open_books(now=T0 + 3 * DAY, capacity=CAPACITY(4), **TABLES)
    rows = books.report(by=["site", "provider"]).rows
    assert {row["provider"] for row in rows if row["site"] == site} == {"aws"}
    assert {row["provider"] for row in rows if row["site"] != site} <= {"oci"}
    # The labels are spelt as new accounts' are, so pricing it all again moves nothing.
    before = stored(state, "SELECT count(*) FROM accounts")
    books.ledger.db.execute("UPDATE periods SET dirty = 1")
    books.settle()
    assert stored(state, "SELECT count(*) FROM accounts") == before


def test_the_report_is_the_same_and_stays_so_when_every_period_is_priced_again(books):
    assert_as_before(books)
    books.ledger.db.execute("UPDATE periods SET dirty = 1")
    assert_as_before(books)
    books.settle()
    assert_as_before(books)


def test_a_merged_day_keeps_its_money_when_data_lands_in_it(books):
    batch = books.take(f"{HEADER}\n2026-03-02T05:00Z,other,0,L4,50", interval=HOUR).batch
    assert books.total(**MARCH_2)["cost"] == approx(385)
    assert costs(books, "team", **MARCH_2) == approx({"ads": 144, "search": 144, "unassigned": 97})
    Importer(books.settings).undo(batch)
    assert_as_before(books)


def test_late_data_draws_on_what_a_merged_day_left_of_its_commitment(books):
    books.send(Host("night", start=T0 + 20 * HOUR).sample(HOUR))
    assert books.total(**MARCH_2)["cost"] == approx(384)
    assert costs(books, "host", **MARCH_2)["night"] == approx(2)


def test_a_merged_day_can_be_relabelled_and_repriced(books):
    reprice(books, hosts="host,team\na,moved\n", prices=price_list("H100-SXM,5,device-hour"))
    assert costs(books, "team", **MARCH_2) == approx(
        {"moved": 168, "search": 168, "unassigned": 96}
    )
    reprice(books, capacity=CAPACITY(8))
    assert books.total(**MARCH_2)["cost"] == approx(8 * 24 * 2)


@pytest.mark.parametrize("day", [1, 2], ids=["merged", "not merged"])
def test_better_data_still_displaces_what_was_summed(books, day):
    def hours(host):
        total = books.total(where={"host": [f"{host}{day}"]})
        return [total[f"{kind}_device_hours"] for kind in ("busy", "idle", "unobserved")]

    start, idle = T0 + day * DAY, [gpu(0, 0.0, name="L4")]
    books.send(Host(f"gappy{day}", start=start + HOUR, epoch="e2").sample(HOUR, idle))
    assert hours("gappy") == approx([1, 2, 1])
    books.send(Host(f"filed{day}", start=start).sample(HOUR, idle))
    assert hours("filed") == approx([3, 1, 0])
    corrected = f"{HEADER}\n{start + HOUR},filed{day},1,L4,0"
    assert books.take(corrected, interval=HOUR).booked_device_hours == 0
    batch = books.take(corrected, interval=HOUR, replace=True).batch
    assert hours("filed") == approx([2, 2, 0])
    Importer(books.settings).undo(batch)
    assert hours("filed") == approx([3, 1, 0])


def test_the_imports_from_before_are_one_batch_that_can_be_undone(books):
    assert Importer(books.settings).undo(1).cost_change == approx(-8)
    assert set(costs(books, "host")) == {"a", "b", "gappy1", "gappy2", "unassigned"}


def test_undoing_those_imports_frees_the_time_of_their_gaps(books):
    books.ledger.db.execute("DELETE FROM hosts WHERE name = 'gappy1'")  # as if it were a file's
    rows = [f"{T0 + DAY + hour * HOUR},gappy1,0,L4,50" for hour in (0, 3)]
    books.take("\n".join([HEADER, *rows]), interval=HOUR, bill_gaps=2 * HOUR)
    Importer(books.settings).undo(1)
    assert books.total(where={"host": ["gappy1"]})["unobserved_cost"] == approx(2)


def test_an_upgrade_that_stops_leaves_the_old_format_and_resumes(state, open_books, monkeypatch):
    before, days = stored(state, "SELECT * FROM usage"), []
    split = upgrade._split_day

    def stop_at_the_second(db, day, *rest):
        days.append(day)
        if len(days) == 2:
            raise KeyboardInterrupt
        split(db, day, *rest)

    monkeypatch.setattr(upgrade, "_split_day", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        Ledger.open(state)
    assert stored(state, "SELECT version FROM formats") == [(1,)]
    assert stored(state, "SELECT * FROM usage") == before
    books = open_books(now=T0 + 3 * DAY, capacity=CAPACITY(4), **TABLES)
    assert days == [T0, T0 + DAY, T0 + DAY]
    books.ledger.db.execute("UPDATE periods SET dirty = 1")
    assert_as_before(books)


def test_an_upgrade_is_refused_without_room_or_under_a_running_collector(state, monkeypatch):
    before = (state / "ledger.db").read_bytes()
    with (
        lock_state(state, "collector"),
        pytest.raises(InputError, match="restart of the collector"),
    ):
        Ledger.open(state)
    full = shutil.disk_usage(state)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(InputError, match="may take 16 MiB, and 1 MiB is free"):
        Ledger.open(state)
    with Ledger.read(state) as ledger:
        assert ledger.merged_days == {T0, T0 + DAY}
    assert (state / "ledger.db").read_bytes() == before


def test_merged_days_are_archived_whole_and_their_imports_can_still_be_undone(books):
    assert books.archive() == [T0, T0 + DAY, T0 + 2 * DAY]
    assert_as_before(books)
    whole = books.total(**MARCH_2)["cost"]
    query = "SELECT period, total(busy_cost + idle_cost + unobserved_cost) FROM {} GROUP BY 1"
    assert books.ledger.archive.query("books", T0, T0 + DAY, query) == [(T0, approx(whole))]
    before = costs(books, "host")
    Importer(books.settings).undo(1)
    assert costs(books, "host") == approx({h: c for h, c in before.items() if "filed" not in h})
