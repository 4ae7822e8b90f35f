"""Which price a device gets at a given time, and why."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fleet_core.text import UNASSIGNED
from fleet_cost.terms import Capacity, Placement, PowerModel, Price, Scoped, Site, Terms
from fleet_cost.usage import Account, Series

ScopedT = TypeVar("ScopedT", bound=Scoped)

_NO_SITE = Site()
_MAX_CACHED = 200_000


@dataclass(slots=True, eq=False)
class Tariff:
    """How one series is charged. Rates are per device-hour."""

    account: Account
    pools: tuple[int, ...]  # of Terms.capacity, in the order that they are drawn on
    price: Price | None  # the user's row for time outside the pools
    rate: float | None  # that row's rate, else the list price, else unknown
    plan: str  # likewise: that row's, 'list' or 'unpriced'
    list_rate: float | None
    overheads: tuple[Price, ...]
    overhead_rate: float
    overhead_factor: float
    site: Site
    power_model: PowerModel | None
    # All in, as last priced: for figures that are needed before their period is priced.
    hourly: float | None


class _Index(Generic[ScopedT]):
    """Rows by scope. A host outranks a site, and a site an accelerator."""

    def __init__(self, rows: Iterable[ScopedT]) -> None:
        self._rows: dict[tuple[str, str, str], list[tuple[int, ScopedT]]] = defaultdict(list)
        for number, row in sorted(enumerate(rows), key=lambda pair: -pair[1].since):
            self._rows[row.host, row.site, row.accelerator].append((number, row))

    def matching(self, account: Account, time: float) -> list[tuple[int, ScopedT]]:
        """Return the rows in effect: the most specific first, and of those the latest."""
        scopes = dict.fromkeys(
            (host, site, accelerator)
            for host in (account.host, "")
            for site in (account.site, "")
            for accelerator in (account.accelerator, "")
        )
        ranked = sorted(scopes, key=lambda scope: [not part for part in scope])
        return [pair for key in ranked for pair in self._rows.get(key, ()) if pair[1].holds(time)]


def _label(name: str) -> str:
    """Take the word that reports print for an empty label to mean one."""
    return "" if name.casefold() == UNASSIGNED else name


class Tariffs:
    """Looks up tariffs under one set of Terms."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._prices = _Index(terms.prices)
        self._capacity = _Index(terms.capacity)
        self._placements: dict[str, list[Placement]] = defaultdict(list)
        for row in sorted(terms.placements, key=lambda row: -row.since):
            self._placements[row.host].append(row)
        rows = (*terms.prices, *terms.capacity, *terms.placements)
        self._edges = sorted({edge for row in rows for edge in (row.since, row.until) if edge})
        self._cache: dict[tuple[int, Series], Tariff] = {}

    def edges(self, start: float, end: float) -> list[int]:
        """Return the times inside a range at which some row begins or ends."""
        return [edge for edge in self._edges if start < edge < end]

    def of(self, series: Series, time: float) -> Tariff:
        """Return a series' tariff."""
        key = (bisect.bisect_right(self._edges, time), series)
        if (tariff := self._cache.get(key)) is None:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            tariff = self._cache[key] = self._look_up(series, time)
        return tariff

    def of_unused(self, pool: Capacity, time: float) -> Tariff:
        """Return the tariff for the part of a pool that no device reported."""
        series = Series(pool.host, pool.site, "", pool.team, pool.accelerator, pool.count)
        return self.of(series, time)

    def _account(self, series: Series, time: float) -> Account:
        rows = self._placements.get(series.host, ())
        placed = next((row for row in rows if row.holds(time)), None) or Placement(host="")
        return Account(
            site=_label(placed.site or series.site),
            rack=_label(placed.rack or series.rack),
            host=series.host,
            team=_label(series.workload_team or placed.team or series.team),
            workload=_label(series.workload),
            model=_label(series.model),
            accelerator=self.terms.names.get(series.accelerator.casefold(), series.accelerator),
            purpose=series.purpose,
            precision=series.precision,
            unit=series.unit,
            simulated=series.simulated,
            labels=tuple(sorted(dict(series.labels + series.workload_labels).items())),
        )

    def _look_up(self, series: Series, time: float) -> Tariff:
        account = self._account(series, time)
        site = self.terms.sites.get(account.site) or self.terms.sites.get("", _NO_SITE)
        listed = self.terms.list_prices.get(account.accelerator, {})
        list_rate = listed.get(site.provider, listed.get(""))
        winners: dict[str, Price] = {}
        for _, row in self._prices.matching(account, time):
            winners.setdefault(row.overhead, row)
        price = winners.pop("", None)
        pools = self._capacity.matching(account, time)

        def per_device(row: Price) -> float:
            return row.amount / (max(series.host_devices, 1) if row.per == "host-hour" else 1)

        overheads = tuple(winners.values())
        if not series.host:  # unused capacity whose hosts are unknown
            overheads = tuple(row for row in overheads if row.per != "host-hour")
        overhead_rate = sum(per_device(row) for row in overheads if row.per != "percent")
        overhead_factor = 1 + sum(row.amount / 100 for row in overheads if row.per == "percent")
        rate = per_device(price) if price else list_rate
        first = pools[0][1] if pools else None
        base = first.hourly + first.hosting_hourly if first else rate
        plan = price.plan if price else "unpriced" if rate is None else "list"
        return Tariff(
            account=account._replace(plan=first.plan if first else plan),
            pools=tuple(number for number, _ in pools),
            price=price,
            rate=rate,
            plan=plan,
            list_rate=list_rate,
            overheads=overheads,
            overhead_rate=overhead_rate,
            overhead_factor=overhead_factor,
            site=site,
            power_model=self.terms.power_models.get(account.accelerator),
            hourly=None if base is None else base * overhead_factor + overhead_rate,
        )
