"""The one cost function. Reports, InfluxDB entries and alerts all take their money from here."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fleet_core.units import HOUR, JOULES_PER_KWH
from fleet_cost.columns import Floats, Ints, groups, integers, repeated
from fleet_cost.deployments import OUTPUTS, reconciled
from fleet_cost.tariffs import Tariff, Tariffs
from fleet_cost.terms import PREPAID, Capacity
from fleet_cost.usage import (
    COUNTED,
    UNUSED,
    Account,
    Amounts,
    Charges,
    Series,
    Usage,
    merge,
    portion,
    total,
)
from fleet_cost.usage_columns import PeriodRows

# Pools, each with the fraction of a tariff's time that it covers.
Cover = Sequence[tuple[Capacity, float]]

# Less than this many seconds is what floating-point subtraction leaves behind.
DUST = 1e-6
# Use may exceed a pool by this factor, as hosts' clocks drift, without paying another price.
_DRIFT = 1.0001


def price_period(
    tariffs: Tariffs, start: float, end: float, rows: Iterable[tuple[Series, Sequence[float]]]
) -> dict[Account, Amounts]:
    """Return what a period cost, given all of its usage and the terms in effect at its start.

    `end` is the time up to which committed and owned capacity is billed.
    """
    usage = PeriodRows.of(Usage, ((0, *row) for row in rows))
    priced = price_periods(tariffs, [(start, end)], usage)
    return {account: amounts for _, account, amounts in priced.rows(Amounts)}


def price_periods(
    tariffs: Tariffs, spans: Sequence[tuple[float, float]], measured: PeriodRows[Series]
) -> PeriodRows[Account]:
    """Return what `price_period` does, for a run of periods that all start in one era of terms."""
    time = spans[0][0]
    if len(measured.key):
        priced, left = _price_usage(tariffs, spans, measured)
    else:
        capacity, priced = tariffs.pools(time), PeriodRows.of(Amounts, [])
        left = [
            (period, *unused)
            for period, (start, end) in enumerate(spans)
            for unused in draw_on_pools(capacity, max(end - start, 0), {})[1]
        ]
    reporting, unused = set(priced.period.tolist()), []
    for period, pool, seconds in left:
        tariff = tariffs.of_unused(pool, time)
        # While nothing at all reports, capacity may be in use unseen.
        account = tariff.account._replace(plan=pool.plan, output=UNUSED * (period in reporting))
        unused.append((period, account, charge(tariff, Usage(unobserved_s=seconds), pool)))
    return priced.plus(PeriodRows.of(Amounts, unused)).merged()


def _price_usage(
    tariffs: Tariffs, spans: Sequence[tuple[float, float]], measured: PeriodRows[Series]
) -> tuple[PeriodRows[Account], list[tuple[int, Capacity, float]]]:
    """Return what some usage cost, and the seconds of each pool that it left, by period."""
    time = spans[0][0]
    usage, outputs = reconciled(measured, lambda series: tariffs.of(series, time).account)
    of_series = [tariffs.of(series, time) for series in usage.keys]
    draws = _draw(tariffs.pools(time), spans, usage, of_series)
    # Each row that has any use is divided among the plans that it drew on.
    rows, turn = repeated(draws.shares * usage.values[:, :-1].any(1))
    shares = draws.first[rows] + turn
    parts = _portions(usage.values[rows], draws.begin[shares], draws.end[shares])
    first, kind = groups(usage.key[rows], draws.pool[shares], outputs[rows])
    accounts, rates = [], []
    kinds = usage.key[rows[first]], draws.pool[shares[first]], outputs[rows[first]]
    for series, number, output in zip(*(each.tolist() for each in kinds), strict=True):
        tariff, pool = of_series[series], draws.pools[number]
        plan = pool.plan if pool else tariff.plan
        accounts.append(tariff.account._replace(plan=plan, output=OUTPUTS[output]))
        rates.append(_rates(tariff, pool))
    by_row = _Rates._make(np.array(rates).reshape(-1, len(_Rates._fields))[kind].T)
    billed = parts[:, :3].sum(1) > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        charges = np.array(_charges(by_row, Usage._make(parts.T), np.maximum, np.minimum))
    amounts = np.hstack((np.where(billed, charges, 0.0).T, parts))
    return PeriodRows(accounts, usage.period[rows], kind, amounts), draws.unused


class _Draws(NamedTuple):
    """How some rows of usage are divided among pools. A share is one pool's part of a row."""

    first: Ints  # each row's first share
    shares: Ints  # and how many it has
    pool: Ints  # each share's place in `pools`
    begin: Floats  # and the fractions of the row that it lies between
    end: Floats
    pools: list[Capacity | None]  # None is time outside any pool
    unused: list[tuple[int, Capacity, float]]  # seconds that nothing drew on, by period


def _draw(
    capacity: Mapping[int, Capacity],
    spans: Sequence[tuple[float, float]],
    usage: PeriodRows[Series],
    tariffs: list[Tariff],
) -> _Draws:
    pools = [None, *capacity.values()]
    places = {id(pool): place for place, pool in enumerate(pools)}
    matches = sorted({tariff.pools for tariff in tariffs})
    ranks = {each: rank for rank, each in enumerate(matches)}
    match = integers([ranks[tariff.pools] for tariff in tariffs])[usage.key]
    billed_s = Usage._make(usage.values.T).billed_s
    first, group = groups(usage.period, match)
    demands: list[dict[tuple[int, ...], float]] = [{} for _ in spans]
    wanted = usage.period[first], match[first], np.bincount(group, billed_s, len(first))
    for period, rank, seconds in zip(*(each.tolist() for each in wanted), strict=True):
        demands[period][matches[rank]] = seconds
    # The first shares are whole ones, for rows without device time. They go to their first pool.
    shares, starts, unused = [(place, 0.0, 1.0) for place in range(len(pools))], [], []
    for period, ((start, end), demand) in enumerate(zip(spans, demands, strict=True)):
        covers, left = draw_on_pools(capacity, max(end - start, 0), demand)
        unused += [(period, *each) for each in left]
        for each in demand:
            starts.append(len(shares))
            shares += [(places[id(pool)], a, b) for pool, a, b in _shares(covers.get(each, ()))]
    whole = integers([places[id(capacity[each[0]])] if each else 0 for each in matches])
    edges, billed = integers([*starts, len(shares)]), np.greater(billed_s, 0)
    drawn, begins, ends = map(np.array, zip(*shares, strict=True))
    return _Draws(
        np.where(billed, edges[group], whole[match]),
        np.where(billed, np.diff(edges)[group], 1),
        *(drawn, begins, ends, pools, unused),
    )


def _portions(usage: Floats, begin: Floats, end: Floats) -> Floats:
    """Return what `portion` does, for each row."""
    if len(rows := np.flatnonzero(end - begin < 1)):
        whole, begin, end = usage[rows, :-1], begin[rows, None], end[rows, None]
        counts = np.rint(whole * end) - np.rint(whole * begin)
        usage[rows, :-1] = np.where(COUNTED, counts, whole * (end - begin))
    return usage


def price_silence(tariffs: Tariffs, start: float, end: float) -> dict[Account, Amounts]:
    """Return what a range of any length cost, in which no device reported."""
    return merge(
        entry
        for since, until in pairwise([start, *tariffs.edges(start, end), end])
        for entry in price_period(tariffs, since, until, ()).items()
    )


def draw_on_pools(
    capacity: Mapping[int, Capacity], seconds: float, demand: Mapping[tuple[int, ...], float]
) -> tuple[dict[tuple[int, ...], Cover], list[tuple[Capacity, float]]]:
    """Share each pool evenly over the devices that it matches, the most specific pool first.

    `demand` is device-seconds by Tariff.pools. Return its cover, and the pools' unused seconds.
    """
    drawing: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for pools in demand:
        for number in pools:
            drawing[number].append(pools)
    uncovered = dict.fromkeys(demand, 1.0)
    covers: dict[tuple[int, ...], Cover] = {}
    unused = []
    for number in sorted(capacity, key=lambda n: (capacity[n].rank, n)):
        pool = capacity[number]
        supply = pool.count * seconds
        wanted = sum(demand[pools] * uncovered[pools] for pools in drawing[number])
        met = 1.0 if wanted <= supply * _DRIFT + DUST else supply / wanted
        for pools in drawing[number]:
            covers[pools] = [*covers.get(pools, ()), (pool, uncovered[pools] * met)]
            uncovered[pools] *= 1 - met
        if supply - wanted > DUST:
            unused.append((pool, supply - wanted))
    return covers, unused


def _shares(cover: Cover) -> Iterator[tuple[Capacity | None, float, float]]:
    """Yield the pools that some time drew on, and None for the rest, each between fractions."""
    done = 0.0
    for pool, part in cover:
        if part:
            begin, done = done, done + part if done + part < 1 - 1e-12 else 1.0
            yield pool, begin, done
    if done < 1:
        yield None, done, 1.0


def hourly_cost(tariff: Tariff, usage: Usage, cover: Cover) -> float | None:
    """Return what a device-hour of some usage costs, all in, or None if part of it is unpriced."""
    if not (cover or tariff.plan == "owned") or usage.billed_s <= 0:
        return tariff.hourly
    amounts = total(
        charge(tariff, usage if end - begin == 1 else portion(usage, begin, end), pool)
        for pool, begin, end in _shares(cover)
    )
    return None if amounts.unpriced_s else amounts.cost / usage.billed_s * HOUR


def charge(tariff: Tariff, amounts: Sequence[float], pool: Capacity | None = None) -> Amounts:
    """Return the Charges for a Usage, in a pool or outside any, followed by the Usage itself."""
    usage = amounts if isinstance(amounts, Usage) else Usage._make(amounts)
    charges = _charges(_rates(tariff, pool), usage, max, min) if usage.billed_s > 0 else Charges()
    return Amounts._make(charges + usage)


class _Rates(NamedTuple):
    """What a tariff charges under one plan. A flag is 1 or 0, so that it can be multiplied by."""

    hourly: float  # with overheads
    prepaid_hourly: float
    list_hourly: float
    has_no_list_price: float
    is_unpriced: float
    is_list_priced: float
    busy_watts: float
    idle_watts: float
    has_power_model: float
    pue: float
    has_pue: float
    price_per_kwh: float
    carbon_g_per_kwh: float
    has_carbon: float


def _rates(tariff: Tariff, pool: Capacity | None) -> _Rates:
    site, model = tariff.site, tariff.power_model
    plan, rate = (pool.plan, tariff.rate_of(pool)) if pool else (tariff.plan, tariff.rate)
    return _Rates(
        0.0 if rate is None else tariff.all_in(rate),
        (rate or 0.0) if plan in PREPAID else 0.0,
        tariff.list_rate or 0.0,
        tariff.list_rate is None,
        plan == "unpriced",
        plan == "list",
        model.busy_watts if model else 0.0,
        model.idle_watts if model else 0.0,
        model is not None,
        site.pue or 1.0,
        bool(site.pue),
        (site.price_per_kwh or 0.0) if plan == "owned" else 0.0,
        site.carbon_g_per_kwh or 0.0,
        site.carbon_g_per_kwh is not None,
    )


def _charges(
    rates: _Rates, usage: Usage, greater: Callable[..., Any], lesser: Callable[..., Any]
) -> Charges:
    """Return the charges for billed time. The fields are all numbers, or all arrays."""
    billed_s = usage.billed_s
    modelled_s = (usage.unmetered_busy_s + usage.unmetered_idle_s) * rates.has_power_model
    modelled_j = usage.unmetered_busy_s * rates.busy_watts
    modelled_j += usage.unmetered_idle_s * rates.idle_watts
    # A host's meter includes its devices, so their own energy stands in only where it was silent.
    silent = greater(0, 1 - usage.host_s / billed_s)
    facility_j = (usage.host_j + (usage.measured_j + modelled_j) * silent) * rates.pue
    drawn_s = greater(usage.host_s, usage.measured_s + modelled_s)
    kwh = facility_j / JOULES_PER_KWH

    hours = billed_s / HOUR
    cost = rates.hourly * hours + kwh * rates.price_per_kwh
    per_second = cost / billed_s
    return Charges(
        busy_cost=per_second * usage.busy_s,
        idle_cost=per_second * usage.idle_s,
        unobserved_cost=per_second * usage.unobserved_s,
        prepaid_cost=lesser(rates.prepaid_hourly * hours, cost),
        list_cost=rates.list_hourly * hours + cost * rates.has_no_list_price,
        unpriced_s=billed_s * rates.is_unpriced,
        list_priced_s=billed_s * rates.is_list_priced,
        modelled_j=modelled_j,
        modelled_s=modelled_s,
        facility_j=facility_j * rates.has_pue,
        carbon_g=kwh * rates.carbon_g_per_kwh,
        carbon_s=drawn_s * rates.has_carbon,
        metered_output_tokens=usage.output_tokens * (usage.measured_s + modelled_s) / billed_s,
    )
