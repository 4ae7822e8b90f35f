"""A report's figures over time, and a source that reads no more than one request needs."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from fleet_collector.analysis.figures import (
    Figures,
    Sums,
    device_watts,
    figures,
    latency_figures,
    ratio,
    throttled_fraction,
)
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.slices import steps, sums_between
from fleet_collector.analysis.sources import (
    Entry,
    LedgerSource,
    ReportSource,
    booked_until,
    keeping,
)
from fleet_collector.ledger.latency_queries import Latency, latencies, with_same_workloads
from fleet_collector.ledger.queries import Key, KeyOf, Where, group, key_of, selector
from fleet_collector.ledger.store import Ledger
from fleet_cost.tables import Tables
from fleet_cost.usage import AMOUNT_FIELDS, Account


class FilteredSource(LedgerSource):
    """The accounts that pass a request's filters, in one state of the ledger.

    With `only`, it reads no other fields, and tells accounts apart by the request's dimensions
    alone. A request that spreads unassigned cost needs every account, and gets them.
    """

    def __init__(
        self,
        ledger: Ledger,
        tables: Tables,
        request: Request,
        *,
        only: Collection[str] = (),
        among: Callable[[Account], bool] | None = None,
        latency: bool = True,
    ) -> None:
        names = (*request.by, *request.where, *request.pools)
        passes, self._latency = selector(request.where), latency
        shown = keeping(names) if only and not request.spread else lambda account: account

        def fold(account: Account) -> Account | None:
            kept = request.spread or (passes(account) and (among is None or among(account)))
            return shown(account) if kept else None

        super().__init__(ledger, tables, names, fold)
        self._reading = self._reading._replace(fields=only or AMOUNT_FIELDS)
        if (request.where or among) and not request.spread:
            every = ledger.once("accounts", ledger.accounts.everything).items()
            pooled = self._reading.pooled
            numbers = [n for n, own in every if fold(own.pooled() if pooled else own) is not None]
            self._reading = self._reading._replace(among=numbers)
        self._read = cache(super().entries)
        self._timed = cache(lambda: with_same_workloads(ledger, request.where))
        self._filtered = bool(request.where)

    def entries(self, since: float, until: float, *, spend_only: bool = False) -> list[Entry]:
        """Return each group's sums."""
        return self._read(since, until, spend_only=spend_only)

    def latencies(
        self, since: int, until: int, by: Sequence[str], where: Where, key: KeyOf
    ) -> dict[Key, Latency]:
        """Return merged histograms, unless it was told that none are needed."""
        if not self._latency:
            return {}
        among = self._timed() if self._filtered else None
        return latencies(self._ledger, since, until, by, where, key, among)


class Trend(NamedTuple):
    """Figures in each step of a range."""

    step: str  # such as 'hour' or 'day'
    edges: list[int]
    rows: list[dict[Key, Figures]]  # by the request's dimensions; a step may have none

    def values(self, name: str, key: Key = ()) -> list[float | None]:
        """Return one group's figure in each step."""
        return [row[key][name] if key in row else None for row in self.rows]


def trend(
    source: ReportSource, request: Request, weight: float, like: Trend | None = None
) -> Trend:
    """Return a report's figures, and some rates, in steps that suit the range or are `like`'s."""
    step, edges = like[:2] if like else steps(source, request)
    extent = source.extent()
    # Rates end with the data, but prepaid devices are billed past it, up to the present.
    reached, booked = extent[1] if extent else 0, booked_until(extent, source.now)
    rows = []
    for since, until, found in sums_between(source, request, edges, request.by):
        timed = source.latencies(since, until, request.by, request.where, key_of) if found else {}
        seconds = _length(since, until, reached)
        billed = _length(since, until, booked, max(booked, source.now))
        beyond = {}
        if since < booked < min(until, source.now) and isinstance(source, LedgerSource):
            beyond = group(source.unused_after(booked, until), request.by, request.where)
        row = {}
        for key, sums in found.items():
            own = figures(sums, weight) | latency_figures(timed.get(key))
            row[key] = own | {
                "devices": max(0.0, sums.billed_s - beyond.get(key, Sums()).billed_s) / billed,
                "cost_per_device_hour": None
                if sums.unpriced_s
                else ratio(own["cost"], own["device_hours"]),
                "device_watts": device_watts(sums),
                "throttled_fraction": throttled_fraction(sums),
                "input_tokens_per_second": ratio(own["input_tokens"], seconds),
                "output_tokens_per_second": ratio(own["output_tokens"], seconds),
            }
        rows.append(row)
    return Trend(step, edges, rows)


def _length(since: int, until: int, *ends: float) -> float:
    """Return a step's seconds, up to the first of some ends that lies inside it."""
    return next((end for end in ends if since < end < until), until) - since
