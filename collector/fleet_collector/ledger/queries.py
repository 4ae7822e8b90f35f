"""Reading the books. Every query includes what is acknowledged but not yet settled."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from operator import lt
from typing import NamedTuple

import numpy as np

from fleet_collector.ledger import books, periods, rollups
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.totals import PEAK, Totals, stored_rows
from fleet_cost.pricing import price_silence
from fleet_cost.quantities import RowT
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import AMOUNT_FIELDS, Account, Amounts, merge

# Labels, in the order of the dimensions asked for.
Key = tuple[str, ...]
# The values to keep, by dimension. Letter case is ignored.
Where = Mapping[str, Collection[str]]
KeyOf = Callable[[Account, Sequence[str]], Key]

EVERYTHING: Where = {}
_MOST_PARTS = 16


class Reading(NamedTuple):
    """How much of the books to read. Less is faster."""

    fields: Collection[str] = AMOUNT_FIELDS  # the others read as zero
    pooled: bool = False  # racks and hosts are not told apart
    among: Sequence[int] | None = None  # stored accounts without one of these ids may be left out
    # What prices capacity in time for which nothing is stored, in place of the current terms.
    silence: Tariffs | None = None

    @property
    def rollup(self) -> rollups.Rollup:
        """The sums that suit it."""
        return rollups.POOLED if self.pooled else rollups.BY_HOST


def selector(where: Where) -> Callable[[Account], bool]:
    """Return the test that an account must pass."""
    wanted = [(name, {value.casefold() for value in values}) for name, values in where.items()]
    return lambda account: all(account.value(name).casefold() in kept for name, kept in wanted)


def key_of(account: Account, by: Sequence[str]) -> Key:
    """Return an account's labels for some dimensions."""
    return tuple([account.value(name) for name in by])


def group(
    entries: Iterable[tuple[Account, RowT]],
    by: Sequence[str],
    where: Where = EVERYTHING,
    key: KeyOf = key_of,
) -> dict[Key, RowT]:
    """Return the totals of the accounts that match, by some of their dimensions."""
    if where:
        wanted = selector(where)
        entries = [entry for entry in entries if wanted(entry[0])]
    return merge([(key(account, by), amounts) for account, amounts in entries])


def by_account(
    ledger: Ledger,
    since: float,
    until: float,
    *,
    fields: Collection[str] = AMOUNT_FIELDS,
    silence: Tariffs | None = None,
    pooled: bool = False,
) -> dict[Account, Amounts]:
    """Return each account's total over a range. The options are those of Reading."""
    return read(ledger, since, until, Reading(fields, pooled, silence=silence)).books()


def read(ledger: Ledger, since: float, until: float, wanted: Reading) -> Totals:
    """Return each account's total over a range, whose ends move as `periods.snap` says."""
    with ledger.reading():
        since, until = periods.snap(ledger, since), periods.snap(ledger, until)
        parts = [_settled(ledger, since, until, wanted)]
        dirty, fallen = periods.within(ledger, since, until, dirty=True), False
        for period in dirty:
            priced = unsettled(ledger, period)
            parts.append(priced.pooled_changes if wanted.pooled else priced.changes)
            fallen = fallen or priced.lowers_peaks
            parts = [Totals.joined(parts).merged()] if len(parts) > _MOST_PARTS else parts
        if fallen and PEAK[0] in wanted.fields:
            parts = [Totals.joined(parts), _peaks(ledger, since, until, dirty, wanted)]
            parts[0].columns[-1] = 0  # the rollups have them wrong until those periods are settled
        if silent := merge(
            silent_capacity(ledger, since, until, wanted.silence or ledger.tariffs())
        ):
            parts.append(Totals.of(silent).merged(Account.pooled if wanted.pooled else None))
    return Totals.joined(parts).merged().tidied(wanted.fields)


class Unsettled:
    """A period whose books lag. `fresh` is what they will be."""

    def __init__(self, ledger: Ledger, period: Period) -> None:
        self._ledger, self._period = ledger, period
        priced = books.price_run(ledger, [period], ledger.tariffs(period.terms))
        self.fresh = Totals([priced.keys[at] for at in priced.key.tolist()], priced.values.T)

    @cached_property
    def changes(self) -> Totals:
        """The signed amounts that settling will add, with the new peaks."""
        return self._compared[0]

    @cached_property
    def pooled_changes(self) -> Totals:
        """The same without racks and hosts."""
        return self.changes.merged(Account.pooled)

    @property
    def lowers_peaks(self) -> bool:
        """Whether some account's peak falls. No sum of changes can follow that."""
        return self._compared[1]

    @cached_property
    def _compared(self) -> tuple[Totals, bool]:
        rows = stored_rows(
            self._ledger, "books", AMOUNT_FIELDS, (self._period.start, self._period.end)
        )
        old = Totals.of_sheets(self._ledger, [rows], None)
        # The peak is added up too, as one more column, to see where it falls.
        undone = np.vstack((-old.columns, np.zeros(len(old.accounts))))
        fresh = np.vstack((self.fresh.columns, self.fresh.columns[-1]))
        both = Totals(old.accounts + self.fresh.accounts, np.hstack((undone, fresh)))
        accounts, columns = both.merged()
        return Totals(accounts, np.delete(columns, -2, axis=0)), bool((columns[-2] < 0).any())


def unsettled(ledger: Ledger, period: Period) -> Unsettled:
    """Price a dirty period, once for all that read one state of the ledger."""
    return ledger.once("unsettled", partial(Unsettled, ledger, period), period)


def _settled(ledger: Ledger, since: int, until: int, wanted: Reading) -> Totals:
    found, loose = rollups.read(ledger, wanted.rollup, since, until)
    rows = partial(stored_rows, ledger, wanted.rollup.table, wanted.fields, among=wanted.among)
    return Totals.of_sheets(ledger, [*found, *map(rows, loose)], wanted.among)


def _peaks(ledger: Ledger, since: int, until: int, dirty: list[Period], wanted: Reading) -> Totals:
    """Return nothing but peaks: those between some dirty periods, and those that they will have."""
    between = zip([since, *(p.end for p in dirty)], [*(p.start for p in dirty), until], strict=True)
    parts = chain(
        (_settled(ledger, *span, wanted._replace(fields=PEAK)) for span in between if lt(*span)),
        (unsettled(ledger, period).fresh for period in dirty),
    )
    peaks = Totals.joined([])
    for part in parts:
        peaks = Totals.joined([peaks, part]).merged(Account.pooled if wanted.pooled else None)
    peaks.columns[:-1] = 0
    return peaks


def can_pool(dimensions: Iterable[str]) -> bool:
    """Tell whether some dimensions leave racks and hosts out."""
    return not {"rack", "host"}.intersection(dimensions)


def silent_capacity(
    ledger: Ledger, since: int, until: int, tariffs: Tariffs
) -> Iterator[tuple[Account, Amounts]]:
    """Yield what capacity cost in the part of a range, up to now, that has no stored period."""
    if tariffs.terms.capacity:
        now = ledger.clock()
        for low, high in periods.holes(ledger, since, until):
            if low < now:
                yield from price_silence(tariffs, low, min(high, now)).items()


def totals(
    ledger: Ledger, since: float, until: float, by: Sequence[str] = (), where: Where = EVERYTHING
) -> dict[Key, Amounts]:
    """Return totals over a range, by any fields of Account."""
    found = by_account(ledger, since, until, pooled=can_pool((*by, *where)))
    return group(found.items(), by, where)
