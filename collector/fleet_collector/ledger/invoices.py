"""The bills whose prices a month has adopted."""

import hashlib
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import msgspec

from fleet_collector.ledger import periods
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_cost.invoices.adoption import Adoption

_MAX_CACHED = 8


class AdoptedBill(NamedTuple):
    """A bill that is in force."""

    id: int
    month: str
    source: str
    adoption: Adoption


def within(ledger: Ledger, since: float, until: float) -> list[AdoptedBill]:
    """Return the bills that price part of a range, in the order that they were adopted."""
    query = (
        "SELECT id, month, source, digest FROM invoices "
        "WHERE since < ? AND until > ? AND replaced_by IS NULL ORDER BY id"
    )
    found, cache = [], ledger.adoptions
    for number, month, source, digest in ledger.db.execute(query, (until, since)).fetchall():
        if digest not in cache:
            if len(cache) >= _MAX_CACHED:
                del cache[next(iter(cache))]
            row = ledger.db.execute("SELECT json FROM invoices WHERE id = ?", (number,)).fetchone()
            cache[digest] = msgspec.json.decode(row[0], type=Adoption)
        found.append(AdoptedBill(number, month, source, cache[digest]))
    return found


def sources(ledger: Ledger, since: float, until: float) -> list[tuple[str, str]]:
    """Return the month and the name of each bill that prices part of a range."""
    query = (
        "SELECT month, source FROM invoices "
        "WHERE since < ? AND until > ? AND replaced_by IS NULL ORDER BY month, id"
    )
    return ledger.db.execute(query, (until, since)).fetchall()


def zone(ledger: Ledger, month: str) -> str | None:
    """Return the time zone of a month's bills, else that of the last bill that was applied."""
    query = (
        "SELECT json_extract(CAST(json AS TEXT), '$.tz') FROM invoices WHERE id = "
        "(SELECT id FROM invoices ORDER BY month = ? DESC, id DESC LIMIT 1)"
    )
    return next((name for (name,) in ledger.db.execute(query, (month,)).fetchall()), None)


def add(
    ledger: Ledger, month: str, source: str, adoption: Adoption, replaced: Iterable[int], terms: int
) -> None:
    """Put a bill in force in place of others, inside a transaction.

    Time in which nothing reported, but which costs something, is stored under `terms`.
    """
    json = msgspec.json.encode(adoption, order="deterministic")
    since, until = adoption.edges[0], adoption.edges[-1]
    number = ledger.db.execute(
        "INSERT INTO invoices VALUES (NULL, ?, ?, ?, NULL, ?, ?, ?)",
        (month, since, until, hashlib.sha256(json).digest(), source, json),
    ).lastrowid
    update = "UPDATE invoices SET replaced_by = ? WHERE id = ?"
    ledger.db.executemany(update, [(number, each) for each in replaced])
    capacity = ledger.tariffs(terms).terms.capacity
    holes = [
        hole
        for day, (start, end) in enumerate(pairwise(adoption.edges))
        if any(pool.since < end and (pool.until or end) > start for pool in capacity)
        or any(charge.daily[day] for charge in adoption.charges)
        for hole in periods.holes(ledger, start, end)
    ]
    starts = (start for low, high in holes for start in range(low, high, PERIOD))
    periods.touch(ledger, dict.fromkeys(starts, 0), imported_under=terms)
    _price_again(ledger, month)


def undo(ledger: Ledger, month: str) -> str | None:
    """Take back a month's last bill, inside a transaction, and return its name.

    Those that it replaced are in force again.
    """
    query = "SELECT id, source FROM invoices WHERE month = ? ORDER BY id DESC"
    if not (row := ledger.db.execute(query, (month,)).fetchone()):
        return None
    _price_again(ledger, month)
    ledger.db.execute("DELETE FROM invoices WHERE id = ?", row[:1])
    ledger.db.execute("UPDATE invoices SET replaced_by = NULL WHERE replaced_by = ?", row[:1])
    ledger.db.execute("DELETE FROM reconciliations WHERE month = ?", (month,))
    return str(row[1])


def _price_again(ledger: Ledger, month: str) -> None:
    ledger.db.execute(
        "UPDATE periods SET dirty = 1 WHERE start >= (SELECT min(since) FROM invoices "
        "WHERE month = ?1) AND start < (SELECT max(until) FROM invoices WHERE month = ?1)",
        (month,),
    )
