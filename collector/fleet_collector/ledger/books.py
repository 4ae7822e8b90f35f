"""Pricing usage into the books, and passing each change on to the rollup and to InfluxDB."""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator

import msgspec

from fleet_collector.ledger import (
    adjustments,
    closings,
    invoices,
    jobs,
    latency,
    peaks,
    periods,
    schema,
    usage,
)
from fleet_collector.ledger.adjustments import Books, Cause
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import ADJUSTED, PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY, HOUR
from fleet_cost.invoices.adoption import invoiced_books
from fleet_cost.pricing import price_period
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import AMOUNT_FIELDS, NOTHING, Account, Amounts, merge, subtract

_REPLACE = f"REPLACE INTO books VALUES ({schema.placeholders(2 + len(AMOUNT_FIELDS))})"
_ADD_DAILY = schema.adding("books_daily", 2, AMOUNT_FIELDS)
_ADD_POOLED = schema.adding("books_pooled", 2, AMOUNT_FIELDS)
_ADD_UNSENT = schema.adding("unsent", 3, AMOUNT_FIELDS)
_ADD_TERMS = "INSERT INTO terms VALUES (NULL, ?)"
_TRANSACTION_SECONDS = 0.1

FOREVER = 2**40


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


def price(
    ledger: Ledger, period: Period, tariffs: Tariffs, *, prune: bool = False
) -> dict[Account, Amounts]:
    """Return what a period's books should be."""
    end = min(period.end, max(ledger.clock(), period.latest))
    priced = price_period(tariffs, period.start, end, usage.of(ledger, period, prune=prune))
    for bill in invoices.within(ledger, period.start, period.end):
        priced = invoiced_books(bill.adoption, tariffs, period.start, period.end, priced)
    return priced


def stored(ledger: Ledger, start: int, table: str = "books") -> dict[Account, Amounts]:
    """Return a period's books as they were last settled."""
    rows = ledger.db.execute(f"SELECT * FROM {table} WHERE period = ?", (start,))
    return {ledger.accounts[row[1]]: Amounts._make(row[2:]) for row in rows}


def current(ledger: Ledger, period: Period, table: str = "books") -> dict[Account, Amounts]:
    """Return a period's books as they are, or as they will be once it is settled."""
    if period.dirty:
        return price(ledger, period, ledger.tariffs(period.terms))
    return stored(ledger, period.start, table)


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
    while before := settle_some(ledger, before):
        let_others_write()


def settle_some(ledger: Ledger, before: int) -> int:
    """Settle periods that start before a time, newest first, in one short transaction.

    Return where to go on, or 0 if none are left.
    """
    query = "SELECT * FROM periods WHERE dirty AND start < ? ORDER BY start DESC LIMIT 1"
    with ledger.writing():
        latency.fold(ledger)
        pause = time.monotonic() + _TRANSACTION_SECONDS
        done = 0
        while rows := ledger.db.execute(query, (before,)).fetchall():
            if done and time.monotonic() > pause:
                return before
            settle_period(ledger, Period._make(rows[0]))
            before, done = rows[0][0], done + 1
        while rows := ledger.db.execute("SELECT period FROM reopened_periods LIMIT 1").fetchall():
            if done and time.monotonic() > pause:
                return before
            release(ledger, rows[0][0], rows[0][0] + PERIOD)
            done += 1
    return 0


def release(ledger: Ledger, since: int, until: int) -> None:
    """Drop the rows that reopened periods had kept, and give InfluxDB what they held back."""
    during = "WHERE period >= ? AND period < ?"
    taken = ledger.db.execute(f"DELETE FROM reopened_periods {during} RETURNING *", (since, until))
    for (start,) in taken.fetchall():
        exported = start >= ledger.get("exported_from", FOREVER)
        if exported and adjustments.kept_periods(ledger, start, start + 1):
            export(ledger, start, adjustments.drift(ledger, start, stored(ledger, start)))
        ledger.db.execute(f"DELETE FROM closed_rows {during}", (start, start + 1))


def let_others_write() -> None:
    """Pause between transactions. SQLite has no queue: a waiting writer must find the lock free."""
    time.sleep(0.03)


def settle_period(ledger: Ledger, period: Period) -> None:
    """Price one period, inside a transaction."""
    db, number = ledger.db, ledger.accounts.id
    tariffs = ledger.tariffs(period.terms)
    # With its imports undone, a period goes back to not being stored.
    emptied = period.live is None and period.latest <= period.start
    emptied = emptied and not invoices.within(ledger, period.start, period.end)
    release(ledger, period.start, period.end)
    peaks.forget_facts(ledger, period)
    jobs.forget_facts(ledger, period.start)
    new = {} if emptied else price(ledger, period, tariffs, prune=True)
    old = stored(ledger, period.start)
    changed = changes(new, old)
    db.executemany(_REPLACE, [(period.start, number(a), *new[a]) for a in changed if a in new])
    db.executemany(
        "DELETE FROM books WHERE period = ? AND account = ?",
        [(period.start, number(account)) for account in changed if account not in new],
    )
    day = periods.floor(period.start, DAY)
    db.executemany(_ADD_DAILY, [(day, number(a), *amounts) for a, amounts in changed.items()])
    pooled = [(number(account), *amounts) for account, amounts in pool(changed.items()).items()]
    db.executemany(_ADD_POOLED, [(period.start, *row) for row in pooled])
    if fallen := lower_peaks(new, old):
        _correct_peaks(ledger, period.start, new, fallen)
    if closing := closings.holding(ledger, period.start):
        posted = adjustments.post(ledger, closing, period, old, changed)
        export(ledger, posted, changed, adjustment=True)
    elif period.start >= ledger.get("exported_from", FOREVER):
        _queue_for_export(ledger, period.start, pooled)
    # Capacity goes on costing until the period ends, whether or not samples come.
    accruing = bool(tariffs.terms.capacity) and ledger.clock() < period.end
    db.execute("UPDATE periods SET dirty = ? WHERE start = ?", (accruing, period.start))
    if emptied:
        db.execute("DELETE FROM periods WHERE start = ?", (period.start,))
        db.execute("DELETE FROM books_pooled WHERE period = ?", (period.start,))
    if closing:
        # Reports bill the capacity of a period that is not stored only while its month is open.
        if emptied and store_silence(ledger, period.start, period.end):
            for silent in periods.within(ledger, period.start, period.end):
                settle_period(ledger, silent)
        db.execute("DELETE FROM pending_causes WHERE period = ?", (period.start,))


def settle_closed(ledger: Ledger) -> None:
    """Post all that waits to change a closed month, inside a transaction."""
    for period in _unsettled_closed(ledger):
        settle_period(ledger, period)


def _unsettled_closed(ledger: Ledger) -> list[Period]:
    closed = closings.in_force(ledger)
    return [
        p for each in closed for p in periods.within(ledger, each.since, each.until, dirty=True)
    ]


def settle_caused(ledger: Ledger, starts: Collection[int]) -> None:
    """Post what a command changed in some closed periods, before late data changes them too."""
    for (start,) in ledger.db.execute("SELECT period FROM pending_causes").fetchall():
        for period in periods.within(ledger, start, start + 1) if start in starts else ():
            settle_period(ledger, period)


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


def lower_peaks(new: dict[Account, Amounts], old: dict[Account, Amounts]) -> set[Account]:
    """Return the accounts whose peak falls. No sum of changes can follow that."""
    return {
        account
        for account, amounts in old.items()
        if new.get(account, NOTHING).peak_memory_fraction < amounts.peak_memory_fraction
    }


def _correct_peaks(
    ledger: Ledger, start: int, new: dict[Account, Amounts], fallen: set[Account]
) -> None:
    pooled, number, day = pool(new.items()), ledger.accounts.id, periods.floor(start, DAY)
    where = "WHERE period = ?1 AND account = ?2"
    ledger.db.executemany(
        f"UPDATE books_pooled SET peak_memory_fraction = ?3 {where}",
        [
            (start, number(account), pooled.get(account, NOTHING).peak_memory_fraction)
            for account in {account.pooled() for account in fallen}
        ],
    )
    ledger.db.executemany(
        "UPDATE books_daily SET peak_memory_fraction = ("
        "SELECT ifnull(max(peak_memory_fraction), 0) FROM books WHERE account = ?2 AND period IN "
        f"(SELECT start FROM periods WHERE start >= ?1 AND start < ?1 + {DAY})) {where}",
        [(day, number(account)) for account in fallen],
    )


def pool(entries: Iterable[tuple[Account, Amounts]]) -> dict[Account, Amounts]:
    """Return totals without racks and hosts."""
    return merge((account.pooled(), amounts) for account, amounts in entries)


def export(ledger: Ledger, start: int, changed: Books, *, adjustment: bool = False) -> None:
    """Pass a change on to InfluxDB, unless it has yet to get the period itself."""
    if start >= ledger.get("exported_from", FOREVER):
        rows = [(ledger.accounts.id(a), *amounts) for a, amounts in pool(changed.items()).items()]
        if adjustment:
            ledger.db.executemany(_ADD_UNSENT, [(ADJUSTED, start, *row) for row in rows])
        else:
            _queue_for_export(ledger, start, rows)


def _queue_for_export(ledger: Ledger, start: int, rows: list[tuple[float, ...]]) -> None:
    """Note accounts' amounts that InfluxDB has yet to get, for the period and for its hour."""
    for span in ((PERIOD, start), (HOUR, periods.floor(start, HOUR))):
        ledger.db.executemany(_ADD_UNSENT, [(*span, *row) for row in rows])


def export_history(ledger: Ledger, limit: int = 50) -> bool:
    """Queue the next periods that were settled before InfluxDB was set up, newest first.

    Return True once there are none.
    """
    if not (before := ledger.get("exported_from", FOREVER)):
        return True
    with ledger.writing():
        query = "SELECT start FROM periods WHERE start < ? ORDER BY start DESC LIMIT ?"
        starts = [start for (start,) in ledger.db.execute(query, (before, limit))]
        for start in starts:
            rows = ledger.db.execute("SELECT * FROM books_pooled WHERE period = ?", (start,))
            _queue_for_export(ledger, start, [row[1:] for row in rows])
        ledger.put("exported_from", since := starts[-1] if len(starts) == limit else 0)
        # It gets a closed month as that was closed.
        for start in adjustments.kept_periods(ledger, since, before):
            drift = adjustments.drift(ledger, start, stored(ledger, start))
            export(ledger, start, adjustments.negated(drift))
        for each in adjustments.stored(ledger, since, before):
            export(ledger, each.posted, each.books, adjustment=True)
    return len(starts) < limit


def open_silent_periods(ledger: Ledger, since: int, limit: int = 2000) -> int:
    """Store periods in which capacity was billed but nothing reported, from `since` on.

    Reports price such time without this; InfluxDB needs it in the books. Return where to go on.
    """
    until = periods.ceiling(ledger.clock())
    capacity = ledger.tariffs().terms.capacity
    since = max(since, periods.floor(min((pool.since for pool in capacity), default=until)))
    until = min(until, since + limit * PERIOD)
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
