"""Applying corrected terms to the past."""

import json
from collections.abc import Callable

import msgspec

from fleet_collector.ledger import books, periods, queries
from fleet_collector.ledger.store import Ledger
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import Account, Amounts, add, merge

Books = dict[Account, Amounts]

_decode = msgspec.json.Decoder(Terms).decode


def preview(
    ledger: Ledger, terms: Terms, since: int, until: int, progress: Callable[[float], None]
) -> tuple[Books, Books]:
    """Return a range's totals as they stand, and as they would be under `terms`."""
    tariffs = Tariffs(terms)
    before = queries.by_account(ledger, since, until, silence=tariffs)
    after = merge(queries.silent_capacity(ledger, since, until, tariffs))
    stored = periods.within(ledger, since, until)
    for done, period in enumerate(stored, 1):
        for account, amounts in books.price(ledger, period, tariffs).items():
            after[account] = add(after[account], amounts) if account in after else amounts
        progress(done / len(stored))
    return before, after


def apply(ledger: Ledger, terms: Terms, since: int, until: int) -> None:
    """Put a range under `terms`. All other time keeps its own, and the collector its own.

    The first commit decides it: reports price what is not yet settled, so stopping later is safe.
    """
    with ledger.writing():
        number = books.register(ledger, terms)
        # For data that comes late, into a part of the range that has no period yet.
        earlier = json.loads(ledger.get("repriced", "[]"))
        ledger.put("repriced", json.dumps([(since, until, number), *earlier]))
        ledger.db.execute(
            "UPDATE periods SET terms = ?, dirty = 1 WHERE start >= ? AND start < ?",
            (number, since, until),
        )
    books.settle(ledger)


def stale_since(ledger: Ledger, terms: Terms, since: int, until: int) -> int | None:
    """Return the first period of a range that `terms` would price differently than it was."""
    query = (
        "SELECT terms, min(start), max(start + seconds) FROM periods "
        "WHERE start >= ? AND start < ? GROUP BY terms ORDER BY 2"
    )
    for number, start, end in ledger.db.execute(query, (since, until)).fetchall():
        # One at a time, without the tariffs' indexes: a range can have hundreds of them.
        stored = ledger.db.execute("SELECT json FROM terms WHERE id = ?", (number,)).fetchone()
        if not terms.agrees_with(_decode(stored[0] if stored else b"{}"), start, end):
            return int(start)
    return None


def currencies(ledger: Ledger, since: int, until: int) -> set[str]:
    """Return the currencies that a range was priced in."""
    query = (
        "SELECT json_extract(CAST(json AS TEXT), '$.currency') FROM (SELECT DISTINCT terms AS id "
        "FROM periods WHERE start >= ? AND start < ?) LEFT JOIN terms USING (id)"
    )
    return {code or Terms().currency for (code,) in ledger.db.execute(query, (since, until))}
