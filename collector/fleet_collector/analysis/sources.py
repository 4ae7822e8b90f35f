"""Where a report's sums come from: this collector's ledger, or the InfluxDB that several share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import NamedTuple, Protocol

import numpy as np

from fleet_collector import callers
from fleet_collector.analysis.figures import ApiRates, Sums, sums_of
from fleet_collector.ledger import (
    adjustments,
    closed,
    closings,
    coverage,
    invoices,
    labels,
    periods,
    queries,
    repricing,
)
from fleet_collector.ledger.adjustments import Books, Cause
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.latency_queries import Latency, latencies
from fleet_collector.ledger.queries import Key, KeyOf, Reading, Where
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.totals import Totals
from fleet_core.errors import InputError
from fleet_core.labels import CALENDAR
from fleet_core.units import format_time
from fleet_cost.pricing import price_silence
from fleet_cost.tables import Tables
from fleet_cost.tariffs import Tariffs
from fleet_cost.unit_costs import Traits, breakdown, traits
from fleet_cost.usage import UNUSED, Account, Amounts

Entry = tuple[Account, Sums]

# Enough to tell what something cost, and whether it had a price.
SPEND_FIELDS = ("busy_cost", "idle_cost", "unobserved_cost", "unpriced_s")


class Adjusted(NamedTuple):
    """What one cause changed in a closed month. The sums are signed."""

    closing: Closing | None  # InfluxDB does not know it
    cause: Cause
    entries: list[Entry]


class ReportSource(Protocol):
    """Sums by account over ranges of time. Those of a closed month are as it was closed."""

    now: float

    def dimensions(self) -> Sequence[str]:
        """Return the dimensions that it knows."""

    def snap(self, time: float | None) -> int:
        """Return the nearest edge that a range can have. None is the end of everything."""

    def extent(self) -> tuple[float, float] | None:
        """Return the times of the first and last data."""

    def entries(self, since: float, until: float, *, spend_only: bool = False) -> list[Entry]:
        """Return each account's sums."""

    def closings(self) -> list[Closing]:
        """Return the closed months, in order."""

    def adjustments(self, since: float, until: float) -> list[Adjusted]:
        """Return the changes to closed months that were posted in a range."""

    def latencies(
        self, since: int, until: int, by: Sequence[str], where: Where, key: KeyOf
    ) -> dict[Key, Latency]:
        """Return merged histograms."""

    def currency(self, since: int, until: int) -> str:
        """Return the currency of a range."""

    def may_be_simulated(self, since: int) -> bool:
        """Tell whether data since a time may be simulated though its sums do not say so."""

    def notes(self, since: int, until: int) -> list[str]:
        """Return what a reader must know about a range."""


def budgeted(tables: Tables) -> list[str]:
    """Return the dimensions that budgets by label name."""
    return [name for scope in tables.label_budgets for name, _ in scope]


def keeping(dimensions: Iterable[str]) -> Callable[[Account], Account]:
    """Return what blanks all of an account's dimensions but some."""
    names, blank = {*dimensions}, Account()
    own = [at if name in names else len(blank) + at for at, name in enumerate(blank._fields)]
    pick, labelled = itemgetter(*own[:-1]), not names <= {*blank._fields, *CALENDAR}

    def keep(account: Account) -> Account:
        labels = tuple(pair for pair in account.labels if pair[0] in names) if labelled else ()
        return Account._make((*pick(account + blank), labels))

    return keep


def booked_until(extent: tuple[float, float] | None, now: float) -> float:
    """Return the present or, while the newest samples are on their way, the end of the last."""
    return extent[1] if extent and extent[1] > now - PERIOD else now


def simulated_share(source: ReportSource, since: int, entries: Iterable[Entry]) -> float | None:
    """Return the part of some entries' observed time that is simulated. None is an unknown part."""
    rows = list(entries)
    made_up = sum(sums.simulated_s for _, sums in rows)
    if rows and source.may_be_simulated(since):
        return None
    if not made_up:
        return None if any(account.simulated for account, _ in rows) else 0.0
    return min(1.0, round(made_up / sum(sums.busy_s + sums.idle_s for _, sums in rows), 12))


def ends_simulated(ledger: Ledger) -> bool:
    """Tell whether the latest data is simulated, for results that are not a sum over a range."""
    if not (extent := periods.extent(ledger)):
        return False
    until = periods.floor(extent[1])  # the open period would have to be priced
    latest = queries.by_account(ledger, until - PERIOD, until, pooled=True)
    return any(account.simulated for account in latest)


class LedgerSource:
    """The ledger. It is faster if told which `dimensions` will be used.

    `fold` gives the account under which one's sums are added up, or None to leave them out.
    """

    def __init__(
        self,
        ledger: Ledger,
        tables: Tables,
        dimensions: Iterable[str] = Account._fields,
        fold: Callable[[Account], Account | None] | None = None,
    ) -> None:
        self._ledger = ledger
        pooled = queries.can_pool((*dimensions, *budgeted(tables)))
        self._reading = Reading(pooled=pooled, silence=Tariffs(tables.terms))
        self._tables = tables
        self._fold = fold and cache(fold)
        self._known: list[str] = []
        self._api = cache(partial(ApiRates.of, tables=tables))
        self._kinds: dict[tuple[float, ...], int] = {}  # traits with API rates, numbered
        self._kind_of = cache(self._number_kind)
        self.now = ledger.clock()

    def dimensions(self) -> Sequence[str]:
        """Return the built-in dimensions and every known label."""
        self._known = self._known or labels.known(self._ledger, self._tables.label_keys)
        return self._known

    def snap(self, time: float | None) -> int:
        """Return the edge of a period."""
        return periods.present(self._ledger) if time is None else periods.snap(self._ledger, time)

    def extent(self) -> tuple[float, float] | None:
        """Return the times of the first and last samples."""
        return periods.extent(self._ledger)

    def entries(self, since: float, until: float, *, spend_only: bool = False) -> list[Entry]:
        """Return each account's sums."""
        wanted = self._reading._replace(fields=SPEND_FIELDS) if spend_only else self._reading
        return self._summed(closed.read(self._ledger, since, until, wanted))

    def unused_after(self, latest: float, until: float) -> list[Entry]:
        """Return the time of prepaid devices that is billed after the last sample's end."""
        if not self._tables.terms.capacity:
            return []
        wanted = self._reading._replace(fields=("unobserved_s",))
        booked = closed.read(self._ledger, periods.floor(latest), until, wanted).books()
        silence = price_silence(Tariffs(self._tables.terms), latest, min(until, self.now))
        owed = Totals.of(silence).merged(Account.pooled if wanted.pooled else None)
        found = {}
        for account, amounts in owed.books().items():
            # Where more devices ran than are prepaid, they have drawn on some of that time.
            alike = (account, account._replace(output=UNUSED))
            left = sum(booked[each].unobserved_s for each in alike if each in booked)
            found[account] = Amounts(unobserved_s=min(amounts.unobserved_s, left))
        return self._summed(Totals.of(found))

    def closings(self) -> list[Closing]:
        """Return the closed months, in order."""
        return closings.in_force(self._ledger)

    def adjustments(self, since: float, until: float) -> list[Adjusted]:
        """Return the changes to closed months that were posted in a range."""
        found: dict[tuple[Closing, Cause], list[Books]] = defaultdict(list)
        for each in closed.posted(self._ledger, since, until):
            found[each.closing, each.cause].append(each.books)
        return [
            Adjusted(*key, self._summed(Totals.joined([*map(Totals.of, parts)]).merged()))
            for key, parts in found.items()
        ]

    def _summed(self, found: Totals) -> list[Entry]:
        """Work out the sums of all the accounts at once, from columns in place of numbers."""
        if not found.accounts:
            return []
        numbers = list(map(self._kind_of, found.accounts))
        kinds = np.array(list(self._kinds), np.float64).T.take(numbers, axis=1)
        has, api = Traits(*kinds[: len(Traits._fields)]), ApiRates(*kinds[len(Traits._fields) :])
        amounts = Amounts._make(found.columns)
        sums = Totals(found.accounts, np.array(sums_of(breakdown(has, amounts), amounts, api)))
        accounts, columns = sums.merged(self._fold) if self._fold else sums
        return list(zip(accounts, map(Sums._make, columns.T.tolist()), strict=True))

    def _number_kind(self, account: Account) -> int:
        kind = (*traits(account), *self._api(account.model))
        return self._kinds.setdefault(kind, len(self._kinds))

    def latencies(
        self, since: int, until: int, by: Sequence[str], where: Where, key: KeyOf
    ) -> dict[Key, Latency]:
        """Return merged histograms."""
        return latencies(self._ledger, since, until, by, where, key)

    def currency(self, since: int, until: int) -> str:
        """Return the currency that the range was priced in, refusing a mixture."""
        own = self._tables.terms.currency
        used = adjustments.currencies(self._ledger, since, until)
        for low, high, closing in closings.cut(self.closings(), since, until):
            used |= {closing.currency} if closing else repricing.currencies(self._ledger, low, high)
            if self._tables.terms.capacity and not closing:
                used.add(own)
        if len(used) > 1:
            raise InputError(
                f"this range is priced in {' and '.join(sorted(used))}; "
                f"run fleetctl reprice --since {format_time(since)}"
            )
        return used.pop() if used else own

    def may_be_simulated(self, since: int) -> bool:
        """Tell whether a time is before the upgrade of a ledger that held simulated samples."""
        return bool(since < self._ledger.get("simulated_until", 0))

    def notes(self, since: int, until: int) -> list[str]:
        """Say where the tables have changed since, and where days are compacted."""
        ledger, notes = self._ledger, []
        if (stale := repricing.stale_since(ledger, self._tables.terms, since, until)) is not None:
            notes.append(
                "The price tables have changed since some of this range was booked. To apply "
                f"them to it, run: fleetctl reprice --since {format_time(stale)[:10]}"
            )
        if merged := [day for day in ledger.merged_days if since <= day < until]:
            notes.append(
                f"Days up to {format_time(max(merged))[:10]} were compacted by an earlier release, "
                "so they are whole UTC days."
            )
        if callers.current().limited:  # the rest name files and hosts
            return notes
        notes += [
            f"{month} has the prices of the bill {source}, where that covers a host."
            for month, source in invoices.sources(ledger, since, until)
            # A closed month lacks the prices of a bill that came later.
            if month not in {each.month for each in self.closings()}
        ]
        notes += coverage.reported_twice(ledger, since, until)
        return notes
