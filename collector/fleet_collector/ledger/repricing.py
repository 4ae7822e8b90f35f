"""Applying corrected terms to the past."""

import json
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from fleet_collector.ledger import books, closings, periods, queries
from fleet_collector.ledger.adjustments import Cause
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.units import format_time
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
    count, done = len(periods.within(ledger, since, until)), 0
    for size, priced in books.price_range(ledger, since, until, tariffs):
        for _, account, amounts in replace(priced, period=0 * priced.period).merged().rows(Amounts):
            after[account] = add(after[account], amounts) if account in after else amounts
        progress((done := done + size) / max(count, done))
    return before, after


def apply(ledger: Ledger, terms: Terms, since: int, until: int) -> None:
    """Put a range under `terms`. All other time keeps its own, and the collector its own.

    The first commit decides it: reports price what is not yet settled, so stopping later is safe.
    What it changes in a closed month becomes an adjustment.
    """
    with books.changing(ledger, _cause(ledger, terms, since, until)):
        number = books.register(ledger, terms)
        for closing in closings.in_force(ledger, since, until):
            if closing.currency != terms.currency:
                raise InputError(
                    f"{closing.month} was closed in {closing.currency}, so it cannot be adjusted "
                    f"in {terms.currency}; start after it, or reopen it"
                )
            books.store_silence(
                ledger, max(since, closing.since), min(until, closing.until), number
            )
        # For data that comes late, into a part of the range that has no period yet.
        earlier = json.loads(ledger.get("repriced", "[]"))
        ledger.put("repriced", json.dumps([(since, until, number), *earlier]))
        ledger.db.execute(
            "UPDATE periods SET terms = ?, dirty = 1 WHERE start >= ? AND start < ?",
            (number, since, until),
        )
    books.settle(ledger)


def _cause(ledger: Ledger, terms: Terms, since: int, until: int) -> Cause:
    """Name a reprice, which is a relabelling if only the hosts and mappings have changed."""
    day = format_time(ledger.clock())[:10]
    closed = closings.in_force(ledger, since, until)
    spans = [(max(since, each.since), min(until, each.until)) for each in closed]
    same_prices = [
        terms.agrees_with(replace(old, placements=terms.placements, mappings=terms.mappings), *span)
        for span in spans
        for old, _, _ in _used(ledger, *span)
    ]
    if same_prices and all(same_prices):
        return Cause("relabel", f"Labels corrected on {day}")
    return Cause("reprice", f"Prices corrected on {day}")


def stale_since(ledger: Ledger, terms: Terms, since: int, until: int) -> int | None:
    """Return the first period of a range that `terms` would price differently than it was."""
    used = _used(ledger, since, until)
    return next((start for old, start, end in used if not terms.agrees_with(old, start, end)), None)


def _used(ledger: Ledger, since: int, until: int) -> Iterator[tuple[Terms, int, int]]:
    """Yield the terms that a range is priced under, each with the ends of its periods."""
    query = (
        "SELECT terms, min(start), max(start + seconds) FROM periods "
        "WHERE start >= ? AND start < ? GROUP BY terms ORDER BY 2"
    )
    for number, start, end in ledger.db.execute(query, (since, until)).fetchall():
        # One at a time, without the tariffs' indexes: a range can have hundreds of them.
        stored = ledger.db.execute("SELECT json FROM terms WHERE id = ?", (number,)).fetchone()
        yield _decode(stored[0] if stored else b"{}"), start, end


def currencies(ledger: Ledger, since: int, until: int) -> set[str]:
    """Return the currencies that a range was priced in."""
    query = (
        "SELECT json_extract(CAST(json AS TEXT), '$.currency') FROM (SELECT DISTINCT terms AS id "
        "FROM periods WHERE start >= ? AND start < ?) LEFT JOIN terms USING (id)"
    )
    return {code or Terms().currency for (code,) in ledger.db.execute(query, (since, until))}
