"""Pricing usage into the books, and passing each change on to the rollup and to InfluxDB."""

import time
from collections.abc import Iterable

import msgspec

from fleet_collector.ledger import jobs, latency, peaks, periods, schema, usage
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY, HOUR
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
    return price_period(tariffs, period.start, end, usage.of(ledger, period, prune=prune))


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
    return 0


def let_others_write() -> None:
    """Pause between transactions. SQLite has no queue: a waiting writer must find the lock free."""
    time.sleep(0.03)


def settle_period(ledger: Ledger, period: Period) -> None:
    """Price one period, inside a transaction."""
    db, number = ledger.db, ledger.accounts.id
    tariffs = ledger.tariffs(period.terms)
    # With its imports undone, a period goes back to not being stored.
    emptied = period.live is None and period.latest <= period.start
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
    if period.start >= ledger.get("exported_from", FOREVER):
        _queue_for_export(ledger, period.start, pooled)
    # Capacity goes on costing until the period ends, whether or not samples come.
    accruing = bool(tariffs.terms.capacity) and ledger.clock() < period.end
    db.execute("UPDATE periods SET dirty = ? WHERE start = ?", (accruing, period.start))
    if emptied:
        db.execute("DELETE FROM periods WHERE start = ?", (period.start,))
        db.execute("DELETE FROM books_pooled WHERE period = ?", (period.start,))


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
        ledger.put("exported_from", starts[-1] if len(starts) == limit else 0)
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
        starts = (
            start
            for low, high in periods.holes(ledger, since, until)
            for start in range(low, high, PERIOD)
            if any(pool.holds(start) for pool in capacity)
        )
        periods.touch(ledger, dict.fromkeys(starts, 0))
    return until
