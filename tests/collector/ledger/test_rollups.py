"""Any range read from the rollups is the plain sum of its quarter hours."""

import random
from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pytest
from pytest import approx

from fleet_collector.ledger import books as ledger_books
from fleet_collector.ledger import latency, periods, queries, repricing, rollups, sheets
from fleet_collector.ledger.latency_queries import latencies
from fleet_collector.ledger.sheets import Sheet
from fleet_core.messages import Histogram
from fleet_core.units import format_time
from fleet_cost.usage import merge, tidy
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, gpu, serving

QUARTER = 900
# A day with all its parts, one with only the pooled ones, and one with none.
DAYS = [T0 - age * DAY for age in (0, 1, 20, 21, 90, 91)]
OLD_SAMPLES = '[ledger]\nmax_age = "200d"\n'


def sample(rng, start):
    host = Host(rng.choice("abc"), start=start, epoch=f"e{start}", boot=f"b{start}", team="x")
    bounds = rng.choice([(0.1, 1.0), (0.1, 0.5, 2.0, 9.0)])
    counts = tuple(rng.choice([0, 3, 2**25 + 1]) for _ in range(len(bounds) + 1))
    work = serving(
        rng.choice(["chat", "code"]), rng.randrange(10**9), ttft_seconds=Histogram(bounds, counts)
    )
    memory = {"memory_used_bytes": rng.randrange(100), "memory_total_bytes": 100}
    return host.sample(rng.choice([60, 1500]), [gpu(0, rng.random(), owner=0, **memory)], [work])


def plain_sum(ledger, since, until, pooled):
    rows = (
        (account.pooled() if pooled else account, amounts)
        for period in periods.within(ledger, since, until)
        for account, amounts in ledger_books.current(ledger, period).items()
    )
    return {account: approx(tidy(amounts), abs=1e-6) for account, amounts in merge(rows).items()}


def plain_counts(ledger, since, until):
    bounds, counts = latency.all_bounds(ledger), Counter()
    for start, account, _, layout, packed in (
        *ledger.db.execute("SELECT * FROM latency"),
        *latency.journal(ledger),
    ):
        size = len(bounds[layout]) + 1
        for at, count in enumerate(np.frombuffer(packed.ljust(8 * size, b"\0"), "<u8").tolist()):
            if since <= start < until:
                counts[ledger.accounts[account].workload, bounds[layout], at] += count
    return +counts


@pytest.mark.parametrize("seed", range(3))
def test_any_range_is_the_plain_sum_of_its_quarter_hours(open_books, seed):
    rng = random.Random(seed)
    books = open_books(prices=ONE_DOLLAR, toml=OLD_SAMPLES)
    ledger = books.ledger
    starts = [day + hour * HOUR for day in DAYS for hour in rng.sample(range(24), 4)]
    starts = [start + rng.randrange(HOUR // 2) for start in starts]
    rng.shuffle(starts)

    def check():
        for _ in range(6):
            near = (rng.choice(starts) + rng.randrange(-3, 4) * QUARTER for _ in "ab")
            since, until = sorted(periods.snap(ledger, time) for time in near)
            for pooled in (False, True):
                found = queries.by_account(ledger, since, until, pooled=pooled)
                assert found == plain_sum(ledger, since, until, pooled)
            assert plain_counts(ledger, since, until) == {
                (workload, bounds, at): count
                for (workload,), each in latencies(ledger, since, until, ["workload"]).items()
                for bounds, counts in each.ttft.items()
                for at, count in enumerate(counts)
                if count
            }

    for third in range(3):
        books.send(*(sample(rng, start) for start in starts[third::3]))
        check()
        books.settle()
        check()
    assert len(plain_counts(ledger, 0, books.now)) > 8

    # Another team takes some of a host's time, so the first team's peaks fall.
    books.write_tables(hosts="host,team\na,y\nb,y\n")
    terms, span = books.settings.tables().terms, sorted(rng.sample(starts, 2))
    with ledger.writing():
        update = "UPDATE periods SET terms = ?, dirty = 1 WHERE start >= ? AND start < ?"
        ledger.db.execute(update, (ledger_books.register(ledger, terms), *span))
    check()
    repricing.apply(ledger, terms, *map(periods.floor, span))
    check()


def test_only_recent_days_keep_their_parts_in_whatever_order_they_come(open_books):
    for name, days in (("forwards", DAYS[::-1]), ("backwards", DAYS)):
        books = open_books(name, toml=OLD_SAMPLES)
        for day in days:
            books.send(sample(random.Random(1), day + HOUR))
            books.settle()
        for rollup, parted in ((rollups.BY_HOST, DAYS[:2]), (rollups.POOLED, DAYS[:4])):
            spans = [rollups.read(books.ledger, rollup, day + HOUR, day + DAY)[1] for day in DAYS]
            assert [day for day, loose in zip(DAYS, spans, strict=True) if not loose] == parted
            query = (
                f"SELECT DISTINCT since / {DAY} * {DAY} FROM rollups WHERE NOT whole AND kind = ?"
            )
            assert {day for (day,) in books.ledger.db.execute(query, rollup[:1])} == {*parted}


def test_a_large_team_that_is_relabelled_away_leaves_no_row(open_books):
    """Each host draws as much as a thousand real devices, so that its sums round coarsely."""
    rng, books = random.Random(1), open_books(prices=ONE_DOLLAR)
    for name in "abcdef":
        host = Host(name, team=f"old-{name}")
        for _ in range(4):
            devices = [gpu(n, rng.random(), power_watts=rng.uniform(9e3, 15e3)) for n in range(64)]
            books.send(host.sample(6 * HOUR, devices))
    books.settle()
    books.write_tables(hosts="host,team\n" + "".join(f"{name},new\n" for name in "abcdef"))
    for start in range(T0, T0 + DAY, 5 * HOUR):
        repricing.apply(books.ledger, books.settings.tables().terms, start, start + 5 * HOUR)
    for by in (["team"], ["team", "host"]):
        assert {row["team"] for row in books.report(by=by).rows} == {"new"}


def test_a_local_day_in_any_zone_needs_no_quarter_hours(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.take(f"time,host,device,accelerator\n{format_time(T0)},h,0,H100-SXM\n", interval=60)
    midnights = {
        int(datetime(2026, month, 15, tzinfo=ZoneInfo(zone)).timestamp()) % DAY
        for zone in available_timezones()
        for month in (1, 7)
    }
    assert len(midnights) > 30
    for seconds in midnights:
        assert rollups.read(books.ledger, rollups.POOLED, T0 + seconds, T0 + DAY)[1] == []


@pytest.mark.parametrize("value", [0.0, 3.0, 0.1, 2.0**24 + 1, 1e300, -1e-300])
def test_packing_changes_no_value(value):
    sheet = Sheet(np.array([1, 2**40]), np.array([[value, 1.0], [0, 0], *[[2.0, value]] * 3]))
    ((keys, columns),) = sheets.unpack([sheets.pack(sheet)], peak=True)
    assert (keys.tolist(), columns.tolist()) == (sheet.keys.tolist(), sheet.columns.tolist())
    ((_, twice),) = sheets.unpack([sheets.pack(sheet)] * 2, peak=True)
    assert twice.tolist() == [*(2 * sheet.columns[:-1]).tolist(), [2.0, value]]
