"""Where a report's sums come from: this collector's ledger, or the InfluxDB that several share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from fleet_collector import callers
from fleet_collector.analysis.figures import Sums, sums_of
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
from fleet_collector.ledger.queries import Key, KeyOf, Latency, Where
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.units import format_time
from fleet_cost.tables import Tables
from fleet_cost.tariffs import Tariffs
from fleet_cost.unit_costs import breakdown
from fleet_cost.usage import AMOUNT_FIELDS, Account, merge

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


def simulated_share(source: ReportSource, since: int, entries: Iterable[Entry]) -> float | None:
    """Return the part of some entries' observed time that is simulated. None is an unknown part."""
    rows = list(entries)
    made_up = sum(sums.simulated_s for _, sums in rows)
    if rows and source.may_be_simulated(since):
        return None
    if not made_up:
        return None if any(account.simulated for account, _ in rows) else 0.0
    return min(1.0, round(made_up / sum(sums.busy_s + sums.idle_s for _, sums in rows), 12))


class LedgerSource:
    """The ledger. It is faster if told which `dimensions` will be used."""

    def __init__(
        self, ledger: Ledger, tables: Tables, dimensions: Iterable[str] = Account._fields
    ) -> None:
        self._ledger = ledger
        budgeted = (name for scope in tables.label_budgets for name, _ in scope)
        self._pooled = queries.can_pool((*dimensions, *budgeted))
        self._tables = tables
        self._tariffs = Tariffs(tables.terms)
        self._known: list[str] = []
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
        fields = SPEND_FIELDS if spend_only else AMOUNT_FIELDS
        found = closed.by_account(
            self._ledger, since, until, fields=fields, silence=self._tariffs, pooled=self._pooled
        )
        return self._summed(found)

    def closings(self) -> list[Closing]:
        """Return the closed months, in order."""
        return closings.in_force(self._ledger)

    def adjustments(self, since: float, until: float) -> list[Adjusted]:
        """Return the changes to closed months that were posted in a range."""
        found: dict[tuple[Closing, Cause], list[Books]] = defaultdict(list)
        for each in closed.posted(self._ledger, since, until):
            found[each.closing, each.cause].append(each.books)
        return [
            Adjusted(*key, self._summed(merge(row for part in parts for row in part.items())))
            for key, parts in found.items()
        ]

    def _summed(self, found: Books) -> list[Entry]:
        return [
            (account, sums_of(account, breakdown(account, amounts), amounts, self._tables))
            for account, amounts in found.items()
        ]

    def latencies(
        self, since: int, until: int, by: Sequence[str], where: Where, key: KeyOf
    ) -> dict[Key, Latency]:
        """Return merged histograms."""
        return queries.latencies(self._ledger, since, until, by, where, key)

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
