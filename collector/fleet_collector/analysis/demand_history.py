"""The ledger's demand by chip and site, replayed against the capacity that is signed for."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from fleet_collector.ledger import occupancy, periods
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY, HOUR, HOURS_PER_MONTH, MONTH, WEEK, format_time
from fleet_cost.commitments import DemandStep
from fleet_cost.pricing import draw_on_pools
from fleet_cost.tables import Tables
from fleet_cost.tariffs import Tariff, Tariffs
from fleet_cost.usage import UNUSED, Account
from fleet_rules.cycles import whole_cycles

_LOOKBACK = 13 * WEEK
# A silence up to this long is taken for a night or a long weekend, and a longer one for lost data.
_LONGEST_PAUSE = 4 * DAY
_REPLACEABLE = ("on-demand", "list", "unpriced")


class PooledDemand(NamedTuple):
    """One chip's demand at one site, over all workloads, without spot devices."""

    accelerator: str
    site: str
    steps: list[DemandStep]
    rate: float | None  # on demand, before overheads; None if some of it has no price
    tariff: Tariff  # of its largest part, whose `all_in` adds the overheads to any rate
    unlisted: float  # mean devices booked under a commitment that the tables lack, when any were
    reserved: float  # mean devices, not in `steps`, that terms which no others can use cover whole


class CommitmentUse(Struct, frozen=True, kw_only=True):
    """A row of capacity.csv. Its use is None if nothing has reported since it began."""

    source: str
    plan: str
    accelerator: str
    site: str
    host: str
    team: str
    devices: int
    price: float  # per device-hour, with overheads
    since: str
    until: str | None
    days_left: float | None
    use: float | None  # the part of its hours that devices drew on
    coverage: float | None  # the part of the matching devices' hours that it covered
    unused_cost: float | None  # in the history that was read
    monthly_unused_cost: float | None


class _Kind(NamedTuple):
    """Accounts that are alike for sizing."""

    accelerator: str
    site: str
    replaceable: bool  # a new commitment could cover it
    rate: float | None
    pools: tuple[tuple[int, ...], ...]  # Tariff.pools at each of DemandHistory's moments
    unlisted: bool  # booked as committed, as by a bill, though the tables have no such terms


class DemandHistory:
    """The whole weeks, or else days, of demand in a range, for a term that begins at `start`."""

    def __init__(
        self,
        ledger: Ledger,
        tables: Tables,
        since: float | None,
        until: float | None,
        *,
        start: float,
        term_months: float,
        headroom: float,
    ) -> None:
        first, last = periods.extent(ledger) or (ledger.clock(), ledger.clock())
        # The last period counts if the data all but fills it.
        last += PERIOD / 100
        self.until = periods.floor(last if until is None else min(last, until))
        first = max(first, self.until - _LOOKBACK if since is None else since)
        self.since = periods.ceiling(whole_cycles(min(first, self.until), self.until))
        self._tariffs, self._start = Tariffs(terms := tables.terms), start
        stored = periods.within(ledger, self.since, self.until)
        # A compacted day hides its quiet hours.
        self._reported = [p for p in stored if p.latest > p.start and p.seconds == PERIOD]
        self.silent = [
            at
            for begin, end in periods.silences(ledger, self.since, self.until)
            if self._reported and end - begin <= _LONGEST_PAUSE
            for at in range(begin, end, PERIOD)
        ]
        self.starts = sorted([*self.silent, *(period.start for period in self._reported)])
        changes = {at for pool in terms.capacity for at in (pool.since, pool.until) if at}
        self._past = sorted({self.since, *(at for at in changes if self.since < at < self.until)})
        signed = {p.since for p in terms.capacity if 0 < p.since - start < term_months * MONTH}
        self._moments = [*self._past, start, *sorted(signed)]
        by_host = any(row.host for row in (*terms.prices, *terms.capacity))
        by_host |= any(row.per == "host-hour" for row in terms.prices)
        self._host_devices = occupancy.devices_by_host(ledger) if by_host else {}
        self._tariff_of: dict[_Kind, Tariff] = {}
        self._seconds = occupancy.device_seconds(
            ledger, self._reported, self._kind_of, headroom, by_host=by_host
        )

    def _kind_of(self, account: Account) -> _Kind | None:
        if not account.accelerator or account.output == UNUSED:
            return None
        series = account.series(self._host_devices.get(account.host, 1))
        tariff, spot = self._tariffs.of(series, self._start), account.plan == "spot"
        monthly = tariff.price and tariff.price.calendar
        tariffs = [self._tariffs.of(series, at) for at in self._moments]
        kind = _Kind(
            account.accelerator,
            account.site,
            tariff.plan in _REPLACEABLE and not spot,
            tariff.rate and tariff.rate / (tariff.month_factor if monthly else 1),
            tuple(() if spot else each.pools for each in tariffs),
            account.plan == "committed"
            and not any(each.pools or each.plan == "committed" for each in tariffs),
        )
        self._tariff_of[kind] = tariff
        return kind

    def _replay(
        self, moment: int, starts: list[int]
    ) -> Iterator[tuple[int, _Kind, float, float, list[tuple[int, float]]]]:
        """Yield each kind's time billed and needed, and the part of it that each pool covers."""
        capacity = self._tariffs.pools(self._moments[moment])
        numbers = {id(pool): number for number, pool in capacity.items()}
        for start in starts:
            kinds = self._seconds.get(start, {})
            demand: dict[tuple[int, ...], float] = defaultdict(float)
            for kind, (billed, _) in kinds.items():
                demand[kind.pools[moment]] += billed
            cover, _ = draw_on_pools(capacity, PERIOD, demand)
            for kind, (billed, needed) in kinds.items():
                parts = [(numbers[id(p)], part) for p, part in cover.get(kind.pools[moment], ())]
                # A correction leaves specks behind in the pooled books.
                if billed > 1e-3:
                    yield start, kind, billed, needed, parts

    def pools(self) -> list[PooledDemand]:
        """Return the demand by chip and site, net of the most that is signed for in the term."""
        found: dict[tuple[str, str], tuple[float, PooledDemand]] = {}
        for moment in range(len(self._past), len(self._moments)):
            for pool in self._pools_at(moment):
                prepaid = pool.reserved + fmean(step.prepaid for step in pool.steps)
                if prepaid > found.get(pool[:2], (-1,))[0]:
                    found[pool[:2]] = prepaid, pool
        return [found[key][1] for key in sorted(found)]

    def _pools_at(self, moment: int) -> Iterator[PooledDemand]:
        sums: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(dict)
        weights: dict[tuple[str, str], dict[_Kind, float]] = defaultdict(lambda: defaultdict(float))
        unlisted: dict[tuple[str, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
        reserved: dict[tuple[str, str], float] = defaultdict(float)
        capacity = self._tariffs.terms.capacity
        for start, kind, billed, needed, parts in self._replay(moment, self.starts):
            if kind.unlisted:
                unlisted[kind[:2]][start] += billed / PERIOD
            if kind.replaceable:
                prepaid = billed * sum(part for _, part in parts)
                row = sums[kind[:2]].setdefault(start, [0.0, 0.0, 0.0])
                # If this demand falls, what it leaves is of no use to the rest.
                if sum(p for n, p in parts if capacity[n].exclusive or capacity[n].host) > 1 - 1e-9:
                    reserved[kind[:2]] += billed / PERIOD / len(self.starts)
                else:
                    for at, seconds in enumerate((billed, prepaid, needed)):
                        row[at] += seconds / PERIOD
                # The price that counts is that of the time left on demand, if any is.
                weights[kind[:2]][kind] += billed - prepaid * (1 - 1e-9)
        for key, rows in sums.items():
            steps = [DemandStep(at, PERIOD, *rows.get(at, (0.0, 0.0, 0.0))) for at in self.starts]
            weight, whole = weights[key], sum(weights[key].values())
            rate = sum((kind.rate or 0) * part for kind, part in weight.items()) / whole
            unpriced = sum(part for kind, part in weight.items() if kind.rate is None) / whole
            tariff = self._tariff_of[max(weight, key=weight.__getitem__)]
            known = rate if rate and unpriced < 1e-6 else None
            billed_only = fmean(unlisted[key].values() or [0])
            yield PooledDemand(*key, steps, known, tariff, billed_only, reserved[key])

    def commitments(self, now: float) -> list[CommitmentUse]:
        """Return how the capacity that has not ended was used, the first to end first."""
        held: dict[int, float] = defaultdict(float)
        drawn: dict[int, float] = defaultdict(float)
        matching: dict[int, float] = defaultdict(float)
        unused_cost: dict[int, float] = defaultdict(float)
        capacity = self._tariffs.terms.capacity

        @cache
        def per_second(number: int, start: int) -> float:
            tariff = self._tariffs.of_unused(capacity[number], start)
            return tariff.all_in(tariff.rate_of(capacity[number])) / HOUR

        for moment, (begin, end) in enumerate(pairwise([*self._past, self.until])):
            starts = [period.start for period in self._reported if begin <= period.start < end]
            for number, pool in self._tariffs.pools(begin).items():
                held[number] += len(starts) * PERIOD
                unused_cost[number] += (
                    pool.count * PERIOD * sum(per_second(number, t) for t in starts)
                )
            for start, _, billed, _, parts in self._replay(moment, starts):
                for number, part in parts:
                    drawn[number] += billed * part
                    matching[number] += billed
                    unused_cost[number] -= billed * part * per_second(number, start)
        rows = []
        for number, pool in enumerate(capacity):
            if pool.until and pool.until <= now:
                continue
            price = self._tariffs.of_unused(pool, max(now, pool.since)).all_in(pool.rate)
            seconds = held[number]
            use = min(1.0, round(drawn[number] / (seconds * pool.count), 9)) if seconds else None
            wasted = None if use is None else (1 - use) * pool.count * price
            rows.append(
                CommitmentUse(
                    source=pool.source,
                    plan=pool.plan,
                    accelerator=pool.accelerator,
                    site=pool.site,
                    host=pool.host,
                    team=pool.team,
                    devices=pool.count,
                    price=price,
                    since=format_time(pool.since),
                    until=format_time(pool.until) if pool.until else None,
                    days_left=(pool.until - now) / DAY if pool.until else None,
                    use=use,
                    coverage=drawn[number] / matching[number] if matching[number] else None,
                    unused_cost=wasted and max(0.0, unused_cost[number]),
                    monthly_unused_cost=wasted and wasted * HOURS_PER_MONTH,
                )
            )
        return sorted(rows, key=lambda row: (row.until is None, row.until or ""))
