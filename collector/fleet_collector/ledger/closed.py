"""Closing and reopening a month, and reading the books as they were closed."""

import math
from collections.abc import Iterator

from fleet_collector.ledger import (
    adjustments,
    books,
    closings,
    periods,
    queries,
    rollups,
    schema,
    unsent,
)
from fleet_collector.ledger.adjustments import Adjustment
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.queries import Reading
from fleet_collector.ledger.sheets import Sheet
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.totals import Totals, stored_rows
from fleet_core.errors import InputError
from fleet_cost.terms import Terms
from fleet_cost.usage import Account

_DURING = "period >= ?1 AND period < ?2"


def close(ledger: Ledger, closing: Closing, tables: Terms) -> None:
    """Freeze a month, inside a transaction. The row gets its `id` and its `terms` here."""
    closing = closing._replace(terms=books.register(ledger, tables))
    since, until = closing.since, closing.until
    books.store_silence(ledger, since, until, closing.terms)
    books.settle_closed(ledger)  # what they post may belong to this month
    books.release(ledger, since, until)
    books.settle_range(ledger, since, until)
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
        unsent.export(ledger, each.posted, adjustments.negated(each.books), adjustment=True)
    db.executemany("REPLACE INTO reopened_periods VALUES (?)", zip(range(*span, schema.PERIOD)))
    db.execute(
        f"INSERT INTO latency_journal SELECT NULL, entries FROM late_latency WHERE {_DURING}", span
    )
    rollups.reopen(ledger, *span)
    for table in ("pending_causes", "late_latency"):
        db.execute(f"DELETE FROM {table} WHERE {_DURING}", span)
    of_month = "FROM adjustments WHERE closing = ?"
    db.execute(f"DELETE FROM adjusted_rows WHERE adjustment IN (SELECT id {of_month})", closing[:1])
    db.execute(f"DELETE {of_month}", closing[:1])
    db.execute(
        "UPDATE closings SET reopened_at = ?, reopened_by = ?, reopening_reason = ? WHERE id = ?",
        (ledger.clock(), by, reason, closing.id),
    )


def read(ledger: Ledger, since: float, until: float, wanted: Reading) -> Totals:
    """Return what `queries.read` does, but with closed months as they were closed."""
    with ledger.reading():
        since, until = periods.snap(ledger, since), periods.snap(ledger, until)
        parts = [
            (_as_closed if closing else queries.read)(ledger, low, high, wanted)
            for low, high, closing in closings.cut(closings.in_force(ledger), since, until)
        ]
    return parts[0] if len(parts) == 1 else Totals.joined(parts).merged()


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


def _as_closed(ledger: Ledger, since: int, until: int, wanted: Reading) -> Totals:
    found, loose = rollups.read(ledger, wanted.rollup, since, until, as_closed=True)
    found += (sheet for span in loose for sheet in _closed_rows(ledger, *span, wanted))
    totals = Totals.of_sheets(ledger, found, wanted.among)
    return totals.merged(Account.pooled if wanted.pooled else None).tidied(wanted.fields)


def _closed_rows(ledger: Ledger, since: int, until: int, wanted: Reading) -> Iterator[Sheet]:
    """Yield the books' rows, or in place of any that have changed, those that were kept."""

    def rows(table: str, low: int, high: int) -> Sheet:
        return stored_rows(ledger, table, wanted.fields, (low, high), wanted.among)

    for start in adjustments.kept_periods(ledger, since, until):
        if since < start:
            yield rows(wanted.rollup.table, since, start)
        since = start + schema.PERIOD
        yield (kept := rows("closed_rows", start, since))
        yield rows("books", start, since).among(kept.keys, invert=True)
    if since < until:
        yield rows(wanted.rollup.table, since, until)
