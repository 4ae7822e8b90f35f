"""Rows of the books as a matrix, for writing a run of periods at once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fleet_collector.ledger import schema
from fleet_collector.ledger.sheets import Sheet
from fleet_collector.ledger.store import Ledger
from fleet_cost.columns import Columns, Flags, Floats, Ints, add_by, groups, integers
from fleet_cost.usage import AMOUNT_FIELDS, Account, Amounts
from fleet_cost.usage_columns import PeriodRows, as_rows

_ROWS_AT_ONCE = 20


class Entries(Columns):
    """Amounts by the start of a period and the id of an account."""

    period: Ints
    account: Ints
    amounts: Floats

    @classmethod
    def of(cls, rows: Iterable[Sequence[float]]) -> Self:
        """Return the rows of a table of books."""
        matrix = np.array(list(rows), float).reshape(-1, 2 + len(AMOUNT_FIELDS))
        return cls(matrix[:, 0].astype(np.int64), matrix[:, 1].astype(np.int64), matrix[:, 2:])

    @classmethod
    def numbered(cls, ledger: Ledger, starts: Sequence[int], priced: PeriodRows[Account]) -> Self:
        """Return the books of a run of periods, adding the accounts that are new."""
        first, key = groups(priced.key)
        ids = integers([ledger.accounts.id(priced.keys[n]) for n in priced.key[first].tolist()])
        return cls(integers(starts)[priced.period], ids[key], priced.values)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield rows for a table of books."""
        columns = self.period.tolist(), self.account.tolist(), *self.amounts.T.tolist()
        return zip(*columns, strict=True)

    def write(self, ledger: Ledger, statement: str) -> None:
        """Run a statement for these rows. It has `{}` in place of its VALUES."""
        matrix, bulk = np.column_stack((self.period, self.account, self.amounts)), 0
        if len(self) >= 10 * _ROWS_AT_ONCE:
            # Binding takes most of the time, and about half of the columns are zero throughout.
            used, bulk = matrix.any(0), len(self) // _ROWS_AT_ONCE * _ROWS_AT_ONCE
            row = f"({', '.join('?' if each else '0' for each in np.ravel(used))})"
            values = matrix[:bulk].compress(used, 1).reshape(bulk // _ROWS_AT_ONCE, -1)
            ledger.db.executemany(
                statement.format(", ".join([row] * _ROWS_AT_ONCE)), values.tolist()
            )
        row = f"({schema.placeholders(matrix.shape[1])})"
        ledger.db.executemany(statement.format(row), matrix[bulk:].tolist())

    def books(self, ledger: Ledger, start: int) -> dict[Account, Amounts]:
        """Return those of one period."""
        own = self[self.period == start]
        accounts = map(ledger.accounts.__getitem__, own.account.tolist())
        return dict(zip(accounts, as_rows(Amounts, own.amounts), strict=True))

    def sheets(self) -> dict[int, Sheet]:
        """Return each period's amounts by account. The entries must be in order of period."""
        starts, firsts = np.unique(self.period, return_index=True)
        spans = (slice(*pair) for pair in pairwise([*firsts.tolist(), len(self)]))
        return {
            start: Sheet(self.account[span], self.amounts[span].T)
            for start, span in zip(starts.tolist(), spans, strict=True)
        }

    def merged(self) -> Self:
        """Return one entry for each period and account, in that order."""
        first, sums = add_by(self.amounts, self.period, self.account)
        return type(self)(self.period[first], self.account[first], sums)

    def by(self, step: int) -> Self:
        """Return totals over longer periods."""
        return type(self)(self.period // step * step, self.account, self.amounts).merged()

    def pooled(self, ledger: Ledger) -> Self:
        """Return totals without racks and hosts."""
        first, place = groups(self.account)
        accounts = ledger.accounts
        ids = integers([accounts.id(accounts[n].pooled()) for n in self.account[first].tolist()])
        return type(self)(self.period, ids[place], self.amounts).merged()


class Difference(Columns):
    """Two states of some books, side by side, in each period and account in which they differ."""

    period: Ints
    account: Ints
    old: Floats  # zeros where it had no entry
    new: Floats
    gone: Flags  # the new state has no entry

    @classmethod
    def between(cls, old: Entries, new: Entries) -> Self:
        """Compare two states. The result is in order of period and account."""
        period, account = np.append(old.period, new.period), np.append(old.account, new.account)
        first, place = groups(period, account)
        before, after = np.zeros((2, len(first), len(AMOUNT_FIELDS)))
        before[place[: len(old)]], after[place[len(old) :]] = old.amounts, new.amounts
        gone = np.bincount(place[len(old) :], minlength=len(first)) == 0
        differs = (np.bincount(place, minlength=len(first)) == 1) | (before != after).any(1)
        both = cls(period[first], account[first], before, after, gone)
        return both if differs.all() else both[differs]

    def changes(self) -> Entries:
        """Return the signed amounts that turn the old state into the new."""
        amounts = self.new - self.old
        amounts[:, -1] = self.new[:, -1]
        return Entries(self.period, self.account, amounts)
