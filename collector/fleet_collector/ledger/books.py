"""Pricing usage into the books, and passing each change on to the rollup and to InfluxDB."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import msgspec
import numpy as np

from fleet_collector.ledger import (
    adjustments,
    closings,
    invoices,
    jobs,
    latency,
    peaks,
    periods,
    rollups,
    schema,
    unsent,
    usage,
)
from fleet_collector.ledger.adjustments import Cause
from fleet_collector.ledger.archive import live, moving
from fleet_collector.ledger.entries import Difference, Entries
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import FOREVER, LISTED, PERIOD
from fleet_collector.ledger.store import Ledger, let_others_write
from fleet_core.ranges import Ranges
from fleet_core.units import DAY
from fleet_cost.invoices.adoption import invoiced_books
from fleet_cost.pricing import price_periods
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import AMOUNT_FIELDS, NOTHING, Account, Amounts, subtract
from fleet_cost.usage_columns import PeriodRows

_ADD_POOLED = f"INSERT INTO books_pooled VALUES {{}} {schema.else_adding(AMOUNT_FIELDS)}"
_ADD_TERMS = "INSERT INTO terms VALUES (NULL, ?)"
_TRANSACTION_SECONDS = 0.1
_EXPORTED_AT_ONCE, _SILENT_AT_ONCE = 50, 2000  # periods
# Periods are settled together up to this much in stored facts. Each row counts as so many bytes.
_BYTES_IN_A_RUN, _ROW_BYTES = 2_500_000, 500
_SIZED = f"""
SELECT *, (
    SELECT total({_ROW_BYTES} + length(facts)) FROM facts JOIN bodies ON id = body
    WHERE period = start
) + {_ROW_BYTES} * (
    (SELECT count(*) FROM usage WHERE period = start)
    + (SELECT count(*) FROM books WHERE period = start)
) + (
    SELECT total(({_ROW_BYTES} * rows + 4 * bytes) / periods) FROM archive_files
    WHERE holds IN ('books', 'usage', 'facts') AND day = start / {DAY} * {DAY})
FROM periods WHERE {{}} start >= ? AND start < ? ORDER BY start DESC"""


def register(ledger: Ledger, terms: Terms) -> int:
    """Return the id of some Terms. They become the current ones if no collector ever ran."""
    json = msgspec.json.encode(terms, order="deterministic")
    row = ledger.db.execute("SELECT id FROM terms WHERE json = ?", (json,)).fetchone()
    number = row[0] if row else ledger.db.execute(_ADD_TERMS, (json,)).lastrowid or 0
    if not ledger.get("collected"):
        ledger.put("terms", number)
    return number


def adopt(ledger: Ledger, terms: Terms) -> None:
    """Price the open period and all new ones under a collector's terms. The past keeps its own."""
    with ledger.writing():
        number = register(ledger, terms)
        ledger.put("terms", number)
        ledger.put("collected", 1)
        ledger.put("repriced", "[]")
        update = "UPDATE periods SET terms = ?1, dirty = 1 WHERE start >= ? AND terms != ?1"
        ledger.db.execute(update, (number, periods.floor(ledger.clock())))


def price(ledger: Ledger, period: Period, tariffs: Tariffs) -> dict[Account, Amounts]:
    """Return what a period's books should be."""
    priced = price_run(ledger, [period], tariffs)
    return {account: amounts for _, account, amounts in priced.rows(Amounts)}


def price_run(
    ledger: Ledger, run: Sequence[Period], tariffs: Tariffs, *, prune: bool = False
) -> PeriodRows[Account]:
    """Return what the books of a run of periods should be."""
    now = ledger.clock()
    spans = [(period.start, min(period.end, max(now, period.latest))) for period in run]
    priced = price_periods(tariffs, spans, usage.of(ledger, run, prune=prune))
    if not invoices.within(ledger, run[0].start, run[-1].end):
        return priced
    rows = []
    for at, period in enumerate(run):
        own = {a: amounts for _, a, amounts in priced.only(priced.period == at).rows(Amounts)}
        for bill in invoices.within(ledger, period.start, period.end):
            own = invoiced_books(bill.adoption, tariffs, period.start, period.end, own)
        rows += [(at, *row) for row in own.items()]
    return PeriodRows.of(Amounts, rows)


def price_range(
    ledger: Ledger, since: float, until: float, tariffs: Tariffs
) -> Iterator[tuple[int, PeriodRows[Account]]]:
    """Yield the books that a range's periods would have, some at a time, after their number."""
    while run := _next_run(ledger, since, until, tariffs):
        yield len(run), price_run(ledger, run, tariffs)
        until = run[0].start


def stored(ledger: Ledger, start: int) -> dict[Account, Amounts]:
    """Return a period's books as they were last settled."""
    rows = ledger.archive.of_period("books", start)
    return {ledger.accounts[row[1]]: Amounts._make(row[2:]) for row in rows}


def current(ledger: Ledger, period: Period) -> dict[Account, Amounts]:
    """Return a period's books as they are, or as they will be once it is settled."""
    if period.dirty:
        return price(ledger, period, ledger.tariffs(period.terms))
    return stored(ledger, period.start)


def changes(new: dict[Account, Amounts], old: dict[Account, Amounts]) -> dict[Account, Amounts]:
    """Return the signed amounts that turn one state of a period's books into another."""
    differing = {
        account: subtract(amounts, before) if (before := old.get(account)) else amounts
        for account, amounts in new.items()
        if amounts != old.get(account)
    }
    return differing | {key: subtract(NOTHING, old[key]) for key in old.keys() - new.keys()}


def settle(ledger: Ledger) -> None:
    """Bring all the books up to date, in transactions short enough for intake to go on."""
    before = FOREVER
    while before:
        before, until = settle_some(ledger, before), before
        moving.archive_again(ledger, periods.floor(before, DAY), until)
        if before:
            let_others_write()


def settle_some(ledger: Ledger, before: int) -> int:
    """Settle periods that start before a time, newest first, in one short transaction.

    Return where to go on, or 0 if none are left. A day whose files cannot be read is passed over,
    and ArchiveError is raised once the rest are settled.
    """
    with ledger.writing():
        latency.fold(ledger)
        pause = time.monotonic() + _TRANSACTION_SECONDS
        done = 0
        while run := _next_run(ledger, 0, before):
            if done and time.monotonic() > pause:
                return before
            if ledger.archive.fault_in_day(run[0].start):
                before = periods.floor(run[0].start, DAY)
                continue
            _restore(ledger, run)
            _settle_run(ledger, run)
            before, done = run[0].start, done + 1
        reopened = ledger.db.execute("SELECT period FROM reopened_periods ORDER BY 1").fetchall()
        for day, rows in groupby(reopened, lambda row: periods.floor(row[0], DAY)):
            for (start,) in () if ledger.archive.fault_in_day(day) else rows:
                if done and time.monotonic() > pause:
                    return before
                release(ledger, start, start + PERIOD)
                done += 1
    ledger.archive.check_unsettled()
    return 0


def settle_range(ledger: Ledger, since: int, until: int) -> None:
    """Settle the periods that start in a range, inside a transaction."""
    while run := _next_run(ledger, since, until):
        _restore(ledger, run)
        _settle_run(ledger, run)
        until = run[0].start


def _next_run(
    ledger: Ledger, since: float, until: float, under: Tariffs | None = None
) -> list[Period]:
    """Return the newest dirty periods of a range that can be settled together, oldest first.

    They are of one UTC day and under the same prices, and take little time and memory.
    To price them `under` other tariffs, settled periods count too.
    """
    run: list[Period] = []
    room = _BYTES_IN_A_RUN
    query = _SIZED.format("" if under else "dirty AND")
    with contextlib.closing(ledger.db.execute(query, (since, until))) as rows:
        for *fields, size in rows:
            period, room = Period._make(fields), room - size
            if run and (room < 0 or not _go_together(ledger, period, run[0], under)):
                break
            run.append(period)
    return run[::-1]


def _restore(ledger: Ledger, run: list[Period]) -> None:
    """Bring back from the archive each stretch of adjoining periods."""
    for span in Ranges.union((period.start, period.end) for period in run):
        live.restore(ledger, *span)


def _go_together(ledger: Ledger, one: Period, other: Period, under: Tariffs | None) -> bool:
    if (one.start // DAY, one.terms) != (other.start // DAY, other.terms):
        return False
    tariffs = under or ledger.tariffs(one.terms)
    return tariffs.era(one.start) == tariffs.era(other.start)


def release(ledger: Ledger, since: int, until: int) -> None:
    """Drop the rows that reopened periods had kept, and give InfluxDB what they held back."""
    during = "WHERE period >= ? AND period < ?"
    taken = ledger.db.execute(f"DELETE FROM reopened_periods {during} RETURNING *", (since, until))
    for (start,) in taken.fetchall():
        if not adjustments.kept_periods(ledger, start, start + 1):
            continue
        live.restore(ledger, start, start + 1)
        if start >= ledger.get("exported_from", FOREVER):
            unsent.export(ledger, start, adjustments.drift(ledger, start, stored(ledger, start)))
        ledger.db.execute(f"DELETE FROM closed_rows {during}", (start, start + 1))


def _settle_run(ledger: Ledger, run: list[Period]) -> None:
    """Price some periods that `_next_run` gave, and that are in SQLite."""
    db, since, until = ledger.db, run[0].start, run[-1].end
    tariffs = ledger.tariffs(run[0].terms)
    # With its imports undone, a period goes back to not being stored.
    emptied = [p for p in run if p.live is None and p.latest <= p.start]
    emptied = [p for p in emptied if not invoices.within(ledger, p.start, p.end)]
    release(ledger, since, until)
    peaks.forget_facts(ledger, run)
    jobs.forget_facts(ledger, run)
    new = Entries.of([])
    if left := [period for period in run if period not in emptied]:
        priced = price_run(ledger, left, tariffs, prune=True)
        new = Entries.numbered(ledger, [period.start for period in left], priced)
    old = Entries.of(
        db.execute(f"SELECT * FROM books WHERE period {LISTED}", (periods.listed(run),))
    )
    difference = Difference.between(old, new)
    changed, pooled = _write(ledger, new, difference)
    closed = closings.in_force(ledger, since, until)
    in_closed = {p: each for p in run for each in closed if each.since <= p.start < each.until}
    for period, closing in in_closed.items():
        own = changed.books(ledger, period.start)
        posted = adjustments.post(ledger, closing, period, old.books(ledger, period.start), own)
        unsent.export(ledger, posted, own, adjustment=True)
    exported = pooled.period >= ledger.get("exported_from", FOREVER)
    unsent.queue(ledger, pooled[exported & ~np.isin(pooled.period, [p[0] for p in in_closed])])
    # Capacity goes on costing until the period ends, whether or not samples come.
    now, capacity = ledger.clock(), bool(tariffs.terms.capacity)
    accruing = [(capacity and now < period.end, period.start) for period in run]
    db.executemany("UPDATE periods SET dirty = ? WHERE start = ?", accruing)
    for period in emptied:
        db.execute("DELETE FROM periods WHERE start = ?", (period.start,))
        db.execute("DELETE FROM books_pooled WHERE period = ?", (period.start,))
    for period in in_closed:
        # Reports bill the capacity of a period that is not stored only while its month is open.
        if period in emptied and store_silence(ledger, period.start, period.end):
            settle_range(ledger, period.start, period.end)
        db.execute("DELETE FROM pending_causes WHERE period = ?", (period.start,))


def _write(ledger: Ledger, new: Entries, difference: Difference) -> tuple[Entries, Entries]:
    """Change the books and their rollups. Return the signed changes, by host and pooled."""
    db, gone = ledger.db, difference.gone
    rows = Entries(difference.period, difference.account, difference.new)
    rows[~gone].write(ledger, "REPLACE INTO books VALUES {}")
    keys = zip(rows.period[gone].tolist(), rows.account[gone].tolist(), strict=True)
    db.executemany("DELETE FROM books WHERE period = ? AND account = ?", keys)
    changed = difference.changes()
    pooled = changed.pooled(ledger)
    pooled.write(ledger, _ADD_POOLED)
    rollups.add(ledger, rollups.BY_HOST, changed.sheets())
    rollups.add(ledger, rollups.POOLED, pooled.sheets())
    if len(fallen := difference[difference.new[:, -1] < difference.old[:, -1]]):
        _correct_peaks(ledger, new, Entries(fallen.period, fallen.account, fallen.old))
    return changed, pooled


def settle_closed(ledger: Ledger) -> None:
    """Post all that waits to change a closed month, inside a transaction."""
    for closing in closings.in_force(ledger):
        settle_range(ledger, closing.since, closing.until)


def _unsettled_closed(ledger: Ledger) -> list[Period]:
    closed = closings.in_force(ledger)
    return [
        p for each in closed for p in periods.within(ledger, each.since, each.until, dirty=True)
    ]


def settle_caused(ledger: Ledger, starts: Collection[int]) -> None:
    """Post what a command changed in some closed periods, before late data changes them too.

    Where a file cannot be read, the late data is taken all the same, and shares that cause.
    """
    for (start,) in ledger.db.execute("SELECT period FROM pending_causes").fetchall():
        if start in starts and not ledger.archive.fault_in_day(start):
            settle_range(ledger, start, start + 1)


@contextlib.contextmanager
def changing(ledger: Ledger, cause: Cause) -> Iterator[None]:
    """Commit the block as one transaction, and name what it does to closed months."""
    if not ledger.db.in_transaction and _unsettled_closed(ledger):
        settle(ledger)  # what a stopped command left can take minutes
    with ledger.writing():
        settle_closed(ledger)
        yield
        for closing in closings.in_force(ledger):
            ledger.db.execute(
                "REPLACE INTO pending_causes SELECT start, ?, ? FROM periods "
                "WHERE dirty AND start >= ? AND start < ?",
                (*cause, closing.since, closing.until),
            )


def _correct_peaks(ledger: Ledger, new: Entries, fallen: Entries) -> None:
    """Give the rollups the peaks that are left, given the old entries whose peaks have fallen."""
    blank = Entries(fallen.period, fallen.account, 0 * fallen.amounts)
    left = Entries.concatenate([blank, new[np.isin(new.period, fallen.period)]]).pooled(ledger)
    ledger.db.executemany(
        "UPDATE books_pooled SET peak_memory_fraction = ?3 WHERE period = ?1 AND account = ?2",
        [(*row[:2], row[-1]) for row in left.rows()],
    )
    rollups.lower_peaks(ledger, rollups.BY_HOST, fallen.sheets())
    rollups.lower_peaks(ledger, rollups.POOLED, fallen.pooled(ledger).sheets())


def export_history(ledger: Ledger) -> bool:
    """Queue the next periods that were settled before InfluxDB was set up, newest first.

    Return True once there are none.
    """
    if not (before := ledger.get("exported_from", FOREVER)):
        return True
    with ledger.writing():
        query = "SELECT start FROM periods WHERE start < ? ORDER BY start DESC LIMIT ?"
        found = [start for (start,) in ledger.db.execute(query, (before, _EXPORTED_AT_ONCE))]
        # Of one day, so that a file that cannot be read holds up nothing newer.
        starts = [start for start in found if start // DAY == found[0] // DAY]
        done = len(starts) == len(found) < _EXPORTED_AT_ONCE
        for start in starts:
            unsent.queue(ledger, Entries.of(ledger.archive.of_period("books_pooled", start)))
        ledger.put("exported_from", since := 0 if done else starts[-1])
        # It gets a closed month as that was closed.
        for start in adjustments.kept_periods(ledger, since, before):
            drift = adjustments.drift(ledger, start, stored(ledger, start))
            unsent.export(ledger, start, adjustments.negated(drift))
        for each in adjustments.stored(ledger, since, before):
            unsent.export(ledger, each.posted, each.books, adjustment=True)
    return done


def open_silent_periods(ledger: Ledger, since: int) -> int:
    """Store periods in which capacity was billed but nothing reported, from `since` on.

    Reports price such time without this; InfluxDB needs it in the books. Return where to go on.
    """
    until = periods.ceiling(ledger.clock())
    capacity = ledger.tariffs().terms.capacity
    since = max(since, periods.floor(min((pool.since for pool in capacity), default=until)))
    until = min(until, since + _SILENT_AT_ONCE * PERIOD)
    with ledger.writing():
        store_silence(ledger, since, until)
    return until


def store_silence(ledger: Ledger, since: int, until: int, terms: int | None = None) -> bool:
    """Store the missing periods of a range in which some terms, or the current ones, bill capacity.

    Return whether there were any.
    """
    capacity = ledger.tariffs(terms).terms.capacity
    starts = [
        start
        for low, high in (periods.holes(ledger, since, until) if capacity else ())
        for start in range(low, high, PERIOD)
        if any(pool.holds(start) for pool in capacity)
    ]
    periods.touch(ledger, dict.fromkeys(starts, 0))
    if terms is not None:
        update = "UPDATE periods SET terms = ? WHERE start = ?"
        ledger.db.executemany(update, [(terms, start) for start in starts])
    return bool(starts)
