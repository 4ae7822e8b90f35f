"""Closing and reopening a month, and reading the books as they were closed."""

import math
from collections.abc import Collection, Iterator
from functools import partial
from itertools import pairwise

from fleet_collector.ledger import adjustments, books, closings, periods, queries, schema
from fleet_collector.ledger.account_groups import EveryAccount
from fleet_collector.ledger.adjustments import Adjustment
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.units import DAY
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import AMOUNT_FIELDS, Account, Amounts, merge

_DURING = "period >= ?1 AND period < ?2"


def close(ledger: Ledger, closing: Closing, tables: Terms) -> None:
    """Freeze a month, inside a transaction. The row gets its `id` and its `terms` here."""
    closing = closing._replace(terms=books.register(ledger, tables))
    since, until = closing.since, closing.until
    books.store_silence(ledger, since, until, closing.terms)
    books.settle_closed(ledger)  # what they post may belong to this month
    books.release(ledger, since, until)
    books.settle_range(ledger, since, until)
    for low, high in pairwise(_days(closing)):
        ledger.db.execute(
            f"INSERT INTO closed_days SELECT ?1, account, {schema.summing(AMOUNT_FIELDS)} "
            f"FROM {'books_daily' if high - low == DAY else 'books'} WHERE {_DURING} GROUP BY 2",
            (low, high),
        )
    insert = f"INSERT INTO closings VALUES (NULL, {schema.placeholders(len(closing) - 1)})"
    ledger.db.execute(insert, closing[1:])


def reopen(ledger: Ledger, closing: Closing, by: str, reason: str) -> None:
    """Give a month its adjustments back, inside a transaction. Settling then releases its rows."""
    db, span = ledger.db, (closing.since, closing.until)
    own = [a for a in adjustments.stored(ledger, closing.until, math.inf) if a.closing == closing]
    if later := sorted({c.month for a in own if (c := closings.holding(ledger, a.posted))}):
        raise InputError(
            f"adjustments to {closing.month} were closed with {' and '.join(later)}, which must "
            f"not move; reopen {later[-1]} first"
        )
    for each in own:
        books.export(ledger, each.posted, adjustments.negated(each.books), adjustment=True)
    db.executemany("REPLACE INTO reopened_periods VALUES (?)", zip(range(*span, schema.PERIOD)))
    db.execute(
        f"INSERT INTO latency_journal SELECT NULL, entries FROM late_latency WHERE {_DURING}", span
    )
    for table in ("closed_days", "pending_causes", "late_latency"):
        db.execute(f"DELETE FROM {table} WHERE {_DURING}", span)
    of_month = "FROM adjustments WHERE closing = ?"
    db.execute(f"DELETE FROM adjusted_rows WHERE adjustment IN (SELECT id {of_month})", closing[:1])
    db.execute(f"DELETE {of_month}", closing[:1])
    db.execute(
        "UPDATE closings SET reopened_at = ?, reopened_by = ?, reopening_reason = ? WHERE id = ?",
        (ledger.clock(), by, reason, closing.id),
    )


def by_account(
    ledger: Ledger,
    since: float,
    until: float,
    *,
    fields: Collection[str] = AMOUNT_FIELDS,
    silence: Tariffs | None = None,
    pooled: bool = False,
    groups: EveryAccount | None = None,
) -> dict[Account, Amounts]:
    """Return what `queries.by_account` does, but with closed months as they were closed."""
    groups = groups or EveryAccount(ledger)
    with ledger.reading():
        since, until = periods.snap(ledger, since), periods.snap(ledger, until)
        parts = [
            _as_closed(ledger, closing, low, high, fields, groups, pooled=pooled)
            if closing
            else queries.by_account(
                ledger, low, high, fields=fields, silence=silence, pooled=pooled, groups=groups
            )
            for low, high, closing in closings.cut(closings.in_force(ledger), since, until)
        ]
    return parts[0] if len(parts) == 1 else merge(row for part in parts for row in part.items())


def posted(ledger: Ledger, since: float, until: float) -> list[Adjustment]:
    """Return the adjustments that belong to a range, with those that are yet to be settled."""
    with ledger.reading():
        return [*adjustments.stored(ledger, since, until), *_pending(ledger, since, until)]


def _pending(ledger: Ledger, since: float, until: float) -> Iterator[Adjustment]:
    for closing in closings.in_force(ledger):
        dirty = periods.within(ledger, closing.since, closing.until, dirty=True)
        if dirty and since <= (at := closings.posting_period(ledger, closing)) < until:
            for period in dirty:
                tariffs = ledger.tariffs(period.terms)
                new = books.price(ledger, period, tariffs)
                if changed := books.changes(new, books.stored(ledger, period.start)):
                    cause = adjustments.pending_cause(ledger, period)
                    yield Adjustment(closing, cause, at, tariffs.terms.currency, changed)


def _days(closing: Closing) -> list[int]:
    """Return a month's ends, and the UTC midnights between them."""
    inner = range(periods.floor(closing.since, DAY) + DAY, closing.until, DAY)
    return [closing.since, *inner, closing.until]


def _as_closed(
    ledger: Ledger,
    closing: Closing,
    since: int,
    until: int,
    fields: Collection[str],
    groups: EveryAccount,
    *,
    pooled: bool,
) -> dict[Account, Amounts]:
    """Read whole days as they were copied, and other periods from the books or the kept rows."""
    read = [field for field in AMOUNT_FIELDS if field in fields]
    select, each = (partial(rows.select, fields=read) for rows in (groups, EveryAccount(ledger)))
    days = [day for day in _days(closing) if since <= day <= until] or [until]
    first, last = days[0], days[-1]
    parts = [select("closed_days", first, last)]
    for span in ((since, first), (last, until)):
        if adjustments.kept_periods(ledger, *span):
            kept = "SELECT 1 FROM closed_rows WHERE (period, account) = (b.period, b.account)"
            parts += [f"{each('books AS b', *span)} AND NOT EXISTS ({kept})"]
            parts += [select("closed_rows", *span)]
        else:
            parts += [select("books_pooled" if pooled else "books", *span)]
    sums = schema.summing(AMOUNT_FIELDS, read)
    rows = ledger.db.execute(
        f"SELECT account, {sums} FROM ({' UNION ALL '.join(parts)}) GROUP BY 1"
    )
    entries = [(groups.account(row[0]), Amounts._make(row[1:])) for row in rows]
    return queries.tidied(groups.merged(entries, pooled=pooled))
