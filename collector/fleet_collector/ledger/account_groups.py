"""Summing only some accounts, and those that a reader need not tell apart, inside SQLite."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fleet_collector.ledger import books
from fleet_collector.ledger.adjustments import Books
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_cost.usage import AMOUNT_FIELDS, Account, Amounts, merge

# With more accounts than this, most belong to other times, and a scan beats looking each one up.
_MOST_LOOKED_UP = 5000
_PERIODS = """
WITH RECURSIVE stored (start) AS (
    SELECT min(period) FROM {0} WHERE period >= ?1 UNION ALL
    SELECT (SELECT min(period) FROM {0} WHERE period > start) FROM stored WHERE start < ?2)
SELECT start FROM stored WHERE start < ?2"""


class Unsettled(NamedTuple):
    """A period's books as they will be, the changes that make them so, and whose peaks fall."""

    fresh: Books
    changes: Books
    fallen: set[Account]


_priced: WeakKeyDictionary[Ledger, dict[Period, Unsettled]] = WeakKeyDictionary()
_names = (f"account_groups_{n}" for n in itertools.count())


class EveryAccount:
    """How rows of the books are read: here, each account by itself."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def select(self, table: str, low: int, high: int, fields: Sequence[str]) -> str:
        """Return the query for a table's rows in a range. Their accounts go to `account`."""
        during = f"period >= {low} AND period < {high}"
        return f"SELECT account, {', '.join(fields)} FROM {table} WHERE {during}"

    def account(self, number: int) -> Account:
        """Return the account that a selected row names."""
        return self._ledger.accounts[number]

    def unsettled(self, period: Period) -> Unsettled:
        """Price a period whose books lag."""
        fresh = books.price(self._ledger, period, self._ledger.tariffs(period.terms))
        old = books.stored(self._ledger, period.start)
        return Unsettled(fresh, books.changes(fresh, old), books.lower_peaks(fresh, old))

    def merged(
        self, entries: Iterable[tuple[Account, Amounts]], *, pooled: bool
    ) -> dict[Account, Amounts]:
        """Return the totals of selected rows, and of any others."""
        return books.pool(entries) if pooled else merge(entries)


class AccountGroups(EveryAccount):
    """Accounts as `fold` groups them, for a connection that reads one state of the ledger.

    `fold` gives the account that stands for one, and for itself, or None to leave it out.
    """

    def __init__(self, ledger: Ledger, fold: Callable[[Account], Account | None]) -> None:
        super().__init__(ledger)
        self._fold, self._table = cache(fold), next(_names)
        numbers: dict[Account, int] = {}
        rows = [
            (numbers.setdefault(group, -1 - len(numbers)), number, not (own.host or own.rack))
            for number, own in ledger.accounts.everything().items()
            if (group := self._fold(own)) is not None
        ]
        self._groups, self._few = list(numbers), len(rows) <= _MOST_LOOKED_UP
        ledger.db.execute(
            f"CREATE TEMP TABLE {self._table} (number INTEGER, id INTEGER UNIQUE, pooled INTEGER, "
            "PRIMARY KEY (number, id)) WITHOUT ROWID"
        )
        ledger.db.executemany(f"INSERT INTO {self._table} VALUES (?, ?, ?)", rows)

    def select(self, table: str, low: int, high: int, fields: Sequence[str]) -> str:
        """Return the query for each group's sums in a range."""
        found = self._ledger.db.execute(_PERIODS.format(table), (low, high))
        starts = ", ".join(str(start) for (start,) in found)
        sums = ", ".join(f"{'max' if f == AMOUNT_FIELDS[-1] else 'total'}({f}) {f}" for f in fields)
        tables = " CROSS JOIN ".join((self._table, table)[:: 1 if self._few else -1])
        return (
            f"SELECT number AS account, {sums} FROM {tables} WHERE {table}.account = id "
            f"AND period IN ({starts}){' AND pooled' * (table == 'books_pooled')} GROUP BY number"
        )

    def account(self, number: int) -> Account:
        """Return a group's account, whose number is negative, or an ordinary one."""
        return self._groups[-1 - number] if number < 0 else super().account(number)

    def unsettled(self, period: Period) -> Unsettled:
        """Price a period once for all the groupings of a connection."""
        priced = _priced.setdefault(self._ledger, {})
        if period not in priced:
            priced[period] = super().unsettled(period)
        return priced[period]

    def merged(
        self, entries: Iterable[tuple[Account, Amounts]], *, pooled: bool
    ) -> dict[Account, Amounts]:
        """Return the totals of the groups. Whether they are pooled is up to `fold`."""
        return merge((g, each) for own, each in entries if (g := self._fold(own)) is not None)
