"""Changes to closed months, by cause.

The books always hold the latest figures. When a closed period's change, its rows are first kept
as they were closed, and the difference is posted in the open month.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fleet_collector.ledger import closings, schema
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_cost.usage import AMOUNT_FIELDS, NOTHING, Account, Amounts, subtract

Books = Mapping[Account, Amounts]

_KEEP = f"INSERT OR IGNORE INTO closed_rows VALUES ({schema.placeholders(2 + len(AMOUNT_FIELDS))})"
_ADD = schema.adding("adjusted_rows", 2, AMOUNT_FIELDS)


class Cause(NamedTuple):
    """Why a closed month's books changed."""

    kind: str
    text: str


LATE_DATA = Cause("late_data", "Data that came after the close")
CAPACITY = Cause("capacity", "Capacity that was added after the close")


class Adjustment(NamedTuple):
    """What one cause changed in one closed month."""

    closing: Closing
    cause: Cause
    posted: int  # the quarter hour of the open month that it belongs to
    currency: str
    books: Books  # signed


def pending_cause(ledger: Ledger, period: Period) -> Cause:
    """Return why a closed period is waiting to be settled."""
    query = "SELECT kind, text FROM pending_causes WHERE period = ?"
    if row := ledger.db.execute(query, (period.start,)).fetchone():
        return Cause(*row)
    return LATE_DATA if period.latest > period.start else CAPACITY


def post(ledger: Ledger, closing: Closing, period: Period, old: Books, changed: Books) -> int:
    """Record a change to a closed period's books. Return the period that it is posted in."""
    db, number, posted = ledger.db, ledger.accounts.id, closings.posting_period(ledger, closing)
    if changed:
        db.executemany(_KEEP, [(period.start, number(a), *old.get(a, NOTHING)) for a in changed])
        currency = ledger.tariffs(period.terms).terms.currency
        key = (posted, closing.id, *pending_cause(ledger, period), currency)
        db.execute("INSERT OR IGNORE INTO adjustments VALUES (NULL, ?, ?, ?, ?, ?)", key)
        where = "(posted, closing, kind, text, currency) = (?, ?, ?, ?, ?)"
        (adjustment,) = db.execute(f"SELECT id FROM adjustments WHERE {where}", key).fetchone()
        db.executemany(_ADD, [(adjustment, number(a), *each) for a, each in changed.items()])
    return posted


def stored(ledger: Ledger, since: float, until: float) -> list[Adjustment]:
    """Return the adjustments that were posted in a range, in order."""
    query = "SELECT * FROM adjustments WHERE posted >= ? AND posted < ? ORDER BY posted, id"
    closed, found = {each.id: each for each in closings.in_force(ledger)}, []
    for number, posted, closing, kind, text, currency in ledger.db.execute(query, (since, until)):
        rows = ledger.db.execute("SELECT * FROM adjusted_rows WHERE adjustment = ?", (number,))
        books = {ledger.accounts[row[1]]: Amounts._make(row[2:]) for row in rows}
        found.append(Adjustment(closed[closing], Cause(kind, text), posted, currency, books))
    return found


def currencies(ledger: Ledger, since: int, until: int) -> set[str]:
    """Return the currencies of the adjustments that were posted in a range."""
    query = "SELECT currency FROM adjustments WHERE posted >= ? AND posted < ?"
    return {code for (code,) in ledger.db.execute(query, (since, until))}


def kept_periods(ledger: Ledger, since: int, until: int) -> list[int]:
    """Return the starts of the closed periods in a range whose books have changed."""
    query = "SELECT DISTINCT period FROM {} WHERE period >= ? AND period < ?"
    rows = ledger.archive.select("closed_rows", since, until, query, (since, until))
    return sorted(start for (start,) in rows)


def drift(ledger: Ledger, start: int, latest: Books) -> Books:
    """Return what turns a period's closed rows into its `latest` books."""
    rows = ledger.archive.of_period("closed_rows", start)
    kept = {ledger.accounts[row[1]]: Amounts._make(row[2:]) for row in rows}
    return {account: subtract(latest.get(account, NOTHING), was) for account, was in kept.items()}


def negated(books: Books) -> Books:
    """Return what cancels some amounts."""
    return {account: subtract(NOTHING, amounts) for account, amounts in books.items()}
