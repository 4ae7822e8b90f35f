"""The one cost function. Reports, InfluxDB entries and alerts all take their money from here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from fleet_core.units import HOUR, JOULES_PER_KWH
from fleet_cost.deployments import deployments, output_of
from fleet_cost.tariffs import Tariff, Tariffs
from fleet_cost.terms import Capacity
from fleet_cost.usage import UNUSED, Account, Amounts, Charges, Series, Usage, merge, portion, total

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
    measured = ((series, u if isinstance(u, Usage) else Usage._make(u)) for series, u in rows)
    priced: list[tuple[Tariff, Usage, str]] = []
    for parts in deployments(measured, lambda series: tariffs.of(series, start).account):
        output = output_of(parts)
        priced += [(tariffs.of(series, start), usage, output) for series, usage in parts]
    demand: dict[tuple[int, ...], float] = defaultdict(float)
    for tariff, usage, _ in priced:
        demand[tariff.pools] += usage.billed_s
    covers, unused = draw_on_pools(tariffs.pools(start), max(end - start, 0), demand)
    entries = [
        (tariff.account._replace(plan=plan, output=output), amounts)
        for tariff, usage, output in priced
        if any(usage[:-1])
        for plan, amounts in _charge_by_plan(tariff, usage, covers.get(tariff.pools, ()))
    ]
    # While nothing at all reports, capacity may be in use unseen.
    output = UNUSED if entries else ""
    for pool, seconds in unused:
        tariff = tariffs.of_unused(pool, start)
        amounts = charge(tariff, Usage(unobserved_s=seconds), pool)
        entries.append((tariff.account._replace(plan=pool.plan, output=output), amounts))
    return merge(entries)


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


def _charge_by_plan(tariff: Tariff, usage: Usage, cover: Cover) -> Iterator[tuple[str, Amounts]]:
    """Yield what a series cost under each plan that it drew on."""
    if not cover or usage.billed_s <= 0:
        yield tariff.account.plan, charge(tariff, usage)
        return
    done = 0.0
    for pool, part in cover:
        if part:
            begin, done = done, done + part if done + part < 1 - 1e-12 else 1.0
            share = usage if done - begin == 1 else portion(usage, begin, done)
            yield pool.plan, charge(tariff, share, pool)
    if done < 1:
        yield tariff.plan, charge(tariff, portion(usage, done, 1))


def hourly_cost(tariff: Tariff, usage: Usage, cover: Cover) -> float | None:
    """Return what a device-hour of some usage costs, all in, or None if part of it is unpriced."""
    if not (cover or tariff.plan == "owned") or usage.billed_s <= 0:
        return tariff.hourly
    amounts = total(each for _, each in _charge_by_plan(tariff, usage, cover))
    return None if amounts.unpriced_s else amounts.cost / usage.billed_s * HOUR


def charge(tariff: Tariff, amounts: Sequence[float], pool: Capacity | None = None) -> Amounts:
    """Return the Charges for a Usage, in a pool or outside any, followed by the Usage itself."""
    usage = amounts if isinstance(amounts, Usage) else Usage._make(amounts)
    billed_s = usage.billed_s
    if billed_s <= 0:
        return Amounts._make(Charges() + usage)

    modelled_j = modelled_s = 0.0
    if model := tariff.power_model:
        modelled_s = usage.unmetered_busy_s + usage.unmetered_idle_s
        modelled_j = usage.unmetered_busy_s * model.busy_watts
        modelled_j += usage.unmetered_idle_s * model.idle_watts
    # A host's meter includes its devices, so their own energy stands in only where it was silent.
    drawn_j = usage.host_j + (usage.measured_j + modelled_j) * max(0, 1 - usage.host_s / billed_s)
    drawn_s = max(usage.host_s, usage.measured_s + modelled_s)
    site = tariff.site
    facility_j = drawn_j * (site.pue or 1.0)
    kwh = facility_j / JOULES_PER_KWH

    plan = pool.plan if pool else tariff.plan
    rate = tariff.rate_of(pool) if pool else tariff.rate
    hours = billed_s / HOUR
    cost = 0.0 if rate is None else tariff.all_in(rate) * hours
    if plan == "owned":
        cost += kwh * (site.price_per_kwh or 0.0)

    per_second = cost / billed_s
    charges = Charges(
        busy_cost=per_second * usage.busy_s,
        idle_cost=per_second * usage.idle_s,
        unobserved_cost=per_second * usage.unobserved_s,
        prepaid_cost=min((rate or 0.0) * hours, cost) if plan in ("committed", "owned") else 0.0,
        list_cost=cost if tariff.list_rate is None else tariff.list_rate * hours,
        unpriced_s=billed_s if plan == "unpriced" else 0.0,
        list_priced_s=billed_s if plan == "list" else 0.0,
        modelled_j=modelled_j,
        modelled_s=modelled_s,
        facility_j=facility_j if site.pue else 0.0,
        carbon_g=kwh * (site.carbon_g_per_kwh or 0.0),
        carbon_s=0.0 if site.carbon_g_per_kwh is None else drawn_s,
        metered_output_tokens=usage.output_tokens * (usage.measured_s + modelled_s) / billed_s,
    )
    return Amounts._make(charges + usage)
