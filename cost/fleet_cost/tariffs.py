"""Which price a device gets at a given time, and why."""

import bisect
from calendar import monthrange, timegm
from collections.abc import Hashable
from functools import cache
from itertools import product
from time import gmtime

from msgspec import Struct
from msgspec.structs import replace

from fleet_core.units import HOURS_PER_MONTH
from fleet_cost.accounts import Accounts
from fleet_cost.dated import DatedIndex
from fleet_cost.terms import Capacity, PowerModel, Price, Scoped, Site, Terms
from fleet_cost.usage import Account, Series

# A host, a site and an accelerator. Empty is any.
Scope = tuple[str, str, str]

_MAX_CACHED = 200_000
_YEARS = range(2000, 2100)


class Tariff(Struct, eq=False, frozen=True):
    """How one series is charged. Rates are per device-hour."""

    account: Account
    pools: tuple[int, ...]  # of Terms.capacity, in the order that they are drawn on
    capacity: tuple[Capacity, ...]  # those pools themselves
    price: Price | None  # the user's row for time outside the pools
    rate: float | None  # that row's rate, else the list price, else unknown
    plan: str  # likewise: that row's, 'list' or 'unpriced'
    list_rate: float | None
    overheads: tuple[Price, ...]
    overhead_rate: float
    overhead_factor: float
    site: Site
    power_model: PowerModel | None
    month_factor: float = 1.0  # what this month makes of a `calendar` row's hourly rate

    def rate_of(self, pool: Capacity) -> float:
        """Return a pool's rate."""
        return pool.rate * self.month_factor if pool.calendar else pool.rate

    def all_in(self, rate: float) -> float:
        """Return a rate with its overheads. Discounts and credits take it no lower than zero."""
        return max(0.0, rate * self.overhead_factor + self.overhead_rate)

    @property
    def hourly(self) -> float | None:
        """The first pool's rate or else the price, with overheads but without electricity."""
        rate = self.rate_of(self.capacity[0]) if self.capacity else self.rate
        return None if rate is None else self.all_in(rate)


@cache
def _month_starts() -> list[int]:
    return [timegm((year, month, 1, 0, 0, 0)) for year in _YEARS for month in range(1, 13)]


def scope_key(row: Scoped) -> Scope:
    """Return which devices a row selects, as `Tariffs.scopes` spells it."""
    return row.host.casefold(), row.site.casefold(), row.accelerator


def _is_owner(account: Account, pool: Capacity) -> bool:
    owner = (("team", pool.team), *pool.labels)
    return all(
        not value or value.casefold() == account.value(key).casefold() for key, value in owner
    )


def _may_draw(price: Price | None, pool: Capacity) -> bool:
    """Keep spot devices, and those of another prepaid plan, out of a pool.

    A pool that names them more closely than their price does still has them.
    """
    if price is None or price.plan in ("on-demand", pool.plan):
        return True
    return (bool(pool.host), bool(pool.site)) > (bool(price.host), bool(price.site))


class Tariffs:
    """Looks up tariffs under one set of Terms."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.accounts = Accounts(terms)
        self._site = cache(terms.site)
        self._prices = DatedIndex(terms.prices, lambda row: (row.overhead, scope_key(row)))
        self._overheads = sorted({row.overhead for row in terms.prices} - {""})
        self._capacity = DatedIndex(terms.capacity, scope_key)
        self._all_capacity = DatedIndex(terms.capacity, lambda _: None)
        edges = {at for row in terms.dated() for at in (row.since, row.until) if at}
        if any(row.calendar for row in (*terms.prices, *terms.capacity)):
            edges.update(_month_starts())
        self._edges = sorted(edges)
        self._priced_hosts = {row.host.casefold() for row in (*terms.prices, *terms.capacity)}
        self._exclusive = any(pool.exclusive for pool in terms.capacity)
        self._scopes = cache(self._list_scopes)
        self._alike: dict[Hashable, Tariff] = {}
        self._cache: dict[tuple[int, Series], Tariff] = {}

    def edges(self, start: float, end: float) -> list[int]:
        """Return the times inside a range at which some row begins or ends."""
        edges = self._edges
        return edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, end)]

    def era(self, time: float) -> int:
        """Return a number that stays the same until some row begins or ends."""
        return bisect.bisect_right(self._edges, time)

    def prices(self, time: float) -> list[Price]:
        """Return the rows in effect that no later one of the same scope has replaced."""
        keys = dict.fromkeys((row.overhead, scope_key(row)) for row in self.terms.prices)
        return [row for key in keys for row in self._prices.latest([key], time)]

    def pools(self, time: float) -> dict[int, Capacity]:
        """Return the capacity in effect, by its number in the Terms."""
        return dict(self._all_capacity.holding(None, time))

    def scopes(self, account: Account) -> tuple[Scope, ...]:
        """Return the scopes that select an account's devices, the most specific first.

        A host outranks a site, and a site an accelerator. A host that no row prices is left out.
        """
        hosts = [h for h in self.accounts.hosts.matching(account.host) if h in self._priced_hosts]
        return self._scopes(tuple(hosts), account.site, account.accelerator)

    def _list_scopes(self, hosts: tuple[str, ...], site: str, chip: str) -> tuple[Scope, ...]:
        chips = (chip, *self.terms.families_of(chip), "")
        scopes = dict.fromkeys(product((*hosts, ""), (site.casefold(), ""), chips))
        return tuple(sorted(scopes, key=lambda scope: [not part for part in scope]))

    def of(self, series: Series, time: float) -> Tariff:
        """Return a series' tariff."""
        key = (bisect.bisect_right(self._edges, time), series)
        if (tariff := self._cache.get(key)) is None:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
                self._alike.clear()
            tariff = self._cache[key] = self._look_up(series, time)
        return tariff

    def of_unused(self, pool: Capacity, time: float) -> Tariff:
        """Return the tariff for the part of a pool that no device reported."""
        series = Series(pool.host, pool.site, "", pool.team, pool.accelerator, pool.count)
        return self.of(series._replace(labels=pool.labels), time)

    def _look_up(self, series: Series, time: float) -> Tariff:
        """Work out a tariff once for all the hosts that the tables price alike."""
        account = self.accounts.of(series, time)
        scopes = self.scopes(account)
        # Nothing but an exclusive pool looks at an account's other labels.
        owner = account if self._exclusive else (account.site, scopes[0][0] and account.host)
        key = (self.era(time), scopes, owner, bool(series.host), series.host_devices, series.beyond)
        if (alike := self._alike.get(key)) is None:
            alike = self._alike[key] = self._work_out(account, series, time)
        return replace(alike, account=account._replace(plan=alike.account.plan))

    def _work_out(self, account: Account, series: Series, time: float) -> Tariff:
        site, scopes = self._site(account.site), self.scopes(account)
        listed = self.terms.list_prices.get(account.accelerator, {})
        list_rate = listed.get(site.provider, listed.get(""))
        # Of two rows that differ only in letter case, the one spelt as reported wins.
        price, *extras = (
            min(
                self._prices.latest([(name, scope) for scope in scopes], time),
                key=lambda row: (row.host != account.host, row.site != account.site),
                default=None,
            )
            for name in ("", *self._overheads)
        )
        pools = {
            number: pool
            for scope in scopes
            for number, pool in self._capacity.holding(scope, time)
            if _may_draw(price, pool) and (not pool.exclusive or _is_owner(account, pool))
        }
        pools = dict(sorted(pools.items(), key=lambda pair: not pair[1].exclusive))
        if sum(pool.count for pool in pools.values()) <= series.beyond:
            pools = {}

        month_factor = HOURS_PER_MONTH / (24 * monthrange(*gmtime(time)[:2])[1])

        def per_device(row: Price) -> float:
            hourly = row.amount * month_factor if row.calendar else row.amount
            return hourly / (max(series.host_devices, 1) if row.per == "host-hour" else 1)

        # Unused capacity whose hosts are unknown bears no overhead by the host.
        overheads = tuple(row for row in extras if row and (series.host or row.per != "host-hour"))
        rate = per_device(price) if price else list_rate
        plan = price.plan if price else "unpriced" if rate is None else "list"
        return Tariff(
            account=account._replace(plan=next((pool.plan for pool in pools.values()), plan)),
            pools=tuple(pools),
            capacity=tuple(pools.values()),
            price=price,
            rate=rate,
            plan=plan,
            list_rate=list_rate,
            overheads=overheads,
            overhead_rate=sum(per_device(row) for row in overheads if row.per != "percent"),
            overhead_factor=1 + sum(row.amount / 100 for row in overheads if row.per == "percent"),
            site=site,
            power_model=self.terms.power_models.get(account.accelerator),
            month_factor=month_factor,
        )
