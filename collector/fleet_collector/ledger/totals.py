"""Accounts' amounts over a range, as numpy columns."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from fleet_collector.ledger import schema, sheets
from fleet_collector.ledger.archive.reading import Among
from fleet_collector.ledger.schema import LISTED
from fleet_collector.ledger.sheets import Columns, Sheet
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY
from fleet_cost.usage import AMOUNT_FIELDS, SPECKS, Account, Amounts

WIDTH = len(AMOUNT_FIELDS)
PEAK = AMOUNT_FIELDS[-1:]

_SPECKS = np.array(SPECKS)[:, np.newaxis]
# With more accounts than this, a scan beats looking each one up.
_MOST_LOOKED_UP = 500
# For this many, a whole day of archived rows takes no longer to read than one sum of them.
_MOST_READ_BY_THE_DAY = 100


class Totals(NamedTuple):
    """A row for each account, whose last value is a peak. Until `merged`, one may come twice."""

    accounts: list[Account]
    columns: Columns

    @classmethod
    def of(cls, books: Mapping[Account, Amounts]) -> Self:
        """Return some books as columns."""
        return cls(list(books), sheets.columns_of(list(books.values()), WIDTH))

    @classmethod
    def of_sheets(cls, ledger: Ledger, found: Iterable[Sheet], among: Sequence[int] | None) -> Self:
        """Return the sums of some sheets by account id, for all accounts or those `among` ids."""
        sheet = sheets.total(found, WIDTH, peak=True)
        keys, columns = sheet if among is None else sheet.among(among)
        return cls(ledger.accounts.many(keys.tolist()), columns)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all the parts."""
        if len(parts) == 1:
            return parts[0]
        accounts = [account for part in parts for account in part.accounts]
        return cls(accounts, np.hstack([np.zeros((WIDTH, 0)), *(part.columns for part in parts)]))

    def merged(self, fold: Callable[[Account], Account | None] | None = None) -> "Totals":
        """Return each account's sums, or those of the accounts that `fold` gives in their place.

        Where it gives None, the account is left out.
        """
        numbers: dict[Account, int] = {}
        groups = map(fold, self.accounts) if fold else self.accounts
        keys = [-1 if each is None else numbers.setdefault(each, len(numbers)) for each in groups]
        sheet = sheets.merged(Sheet(np.array(keys, np.int64), self.columns), peak=True)
        return Totals(list(numbers), sheet.columns[:, len(sheet.keys) - len(numbers) :])

    def tidied(self, fields: Collection[str] = AMOUNT_FIELDS) -> "Totals":
        """Keep some fields of amounts, and drop what corrections have cancelled."""
        wanted = np.array([field in fields for field in AMOUNT_FIELDS])[:, np.newaxis]
        columns = np.where(wanted & (self.columns > _SPECKS), self.columns, 0.0)
        if (kept := columns[:-1].any(axis=0)).all():
            return Totals(self.accounts, columns)
        return Totals([self.accounts[at] for at in np.flatnonzero(kept).tolist()], columns[:, kept])

    def books(self) -> dict[Account, Amounts]:
        """Return the rows of merged amounts."""
        return dict(zip(self.accounts, map(Amounts._make, self.columns.T.tolist()), strict=True))


def stored_rows(
    ledger: Ledger,
    table: str,
    fields: Collection[str],
    span: tuple[int, int],
    among: Sequence[int] | None = None,
) -> Sheet:
    """Return the sums of a table's quarter hours within one UTC day, by account id.

    Only `fields` are read, and accounts that are not `among` some ids may be left out.
    """
    read = [at for at, field in enumerate(AMOUNT_FIELDS) if field in fields]
    names = [AMOUNT_FIELDS[at] for at in read]
    sums = (f"{'max' if name in PEAK else 'total'}({name})" for name in names)
    if among is not None and len(among) <= _MOST_LOOKED_UP:
        where = f"period {LISTED} AND account {LISTED}"
        values: Sequence[object] = [
            json.dumps(list(each)) for each in (range(*span, schema.PERIOD), among)
        ]
    else:
        where, values = "period >= ? AND period < ?", span
    if span[1] - span[0] > schema.PERIOD:
        query = f"SELECT account, {', '.join(sums)} FROM {{}} WHERE {where} GROUP BY account"
    else:
        query = f"SELECT account, {', '.join(names)} FROM {{}} WHERE {where}"
    if table == "books" and among and len(among) <= _MOST_READ_BY_THE_DAY:
        with ledger.reading():
            live = ledger.db.execute(query.format(table), values).fetchall()
            archived = _archived_books(ledger, names, span, among)
        found = np.hstack((sheets.columns_of(live, 1 + len(read)), archived))
    else:
        found = sheets.columns_of(ledger.archive.select(table, *span, query, values), 1 + len(read))
    columns = np.zeros((WIDTH, found.shape[1]))
    columns[read] = found[1:]
    return sheets.merged(Sheet(found[0].astype(np.int64), columns), peak=True)


def _archived_books(
    ledger: Ledger, names: Sequence[str], span: tuple[int, int], among: Sequence[int]
) -> Columns:
    """Return the account and some fields of archived rows. A chart's steps share their day's."""
    day, numbers = span[0] // DAY * DAY, ", ".join(map(str, among))
    query = f"SELECT period, account, {', '.join(names)} FROM {{}} WHERE account IN ({numbers})"

    def read() -> Columns:
        few = Among("account", set(among))
        rows = ledger.archive.query("books", day, day + DAY, query, among=few)
        return sheets.columns_of(rows, 2 + len(names))

    if not ledger.archive.moved("books", *span):
        return np.zeros((1 + len(names), 0))
    found = ledger.once("archived books", read, (day, query))
    return found[1:, (found[0] >= span[0]) & (found[0] < span[1])]
