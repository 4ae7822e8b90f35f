"""Turning a bill into the rates and charges under which a month costs what the bill says."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import fsum

from msgspec import Struct

from fleet_core.errors import InputError
from fleet_core.labels import PROVIDER, Labels
from fleet_core.units import HOUR
from fleet_cost.invoices.causes import Difference, differences
from fleet_cost.invoices.lines import BillLine, Payer
from fleet_cost.invoices.matching import Match
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import PREPAID
from fleet_cost.usage import UNUSED, Account, Amounts, Series, merge

UNNAMED = "unnamed on the bill"  # the host of lines that name none

# A bill may exceed the ledger's hours by this factor, as clocks differ, with none unobserved.
_DRIFT = 1.001


class InvoicedRate(Struct, frozen=True, array_like=True):
    """What a host's devices cost an hour on each day. An empty plan keeps the ledger's."""

    daily: tuple[float, ...]
    plan: str = ""


class InvoicedCharge(Struct, frozen=True, array_like=True):
    """What the bill charges on each day for time that the ledger does not have."""

    payer: Payer
    plan: str
    daily: tuple[float, ...]


class Adoption(Struct, frozen=True, kw_only=True):
    """A bill as the ledger stores it, so a field may be added, with a default, but never removed.

    Its keys are those of `key_of`.
    """

    edges: tuple[int, ...]  # of the days
    rates: dict[str, InvoicedRate]
    charges: tuple[InvoicedCharge, ...]
    machines: tuple[str, ...]  # a later bill of the month that has one of them replaces this one
    before: dict[str, float]  # what the tables made the month cost
    after: dict[str, float]
    absorbed: tuple[Difference, ...]  # why those differ
    tz: str = "UTC"  # in which its month begins and ends


def key_of(labels: Account | Payer) -> str:
    """Return the host, or the name of capacity that has none."""
    if labels.host:
        return labels.host
    owned = "owned" * (isinstance(labels, Account) and labels.plan == "owned")
    words = ("unused", owned, labels.accelerator, "capacity", labels.site and f"at {labels.site}")
    return " ".join(filter(None, words))


def machines_of(matches: Iterable[Match], *, aliases: bool = False) -> set[str]:
    """Return what a bill charges for: its hosts, and the machines that are no host.

    `aliases` adds what they were called if the bill was applied before they had a host.
    """
    used = [each for each in matches if each.usage and each.by != "commitment"]
    lines = (line for each in used if aliases or not each.metered for line in each.usage)
    named = {line.resource or line.name for line in lines}
    named = (named | {host.payer.host for each in used for host in each.metered.values()}) - {""}
    # Any provider's bill may have a line for a chip, or for nothing.
    return named | {each.name or UNNAMED for each in used if aliases or not named}


def adopt(
    matches: Sequence[Match], edges: Sequence[int], tz: str, *, complete: bool = False
) -> Adoption:
    """Return the prices under which the bill's hosts and machines cost its total.

    No cost can be negative, so a credit lowers its machine's rate, and one that has no machine,
    or exceeds it, lowers all. Tax and corrections go the same way. Hosts that are not on the
    bill keep their prices, unless it is `complete`: then they cost nothing.
    """
    whole = fsum(line.amount for each in matches for line in each.lines)
    if whole < 0:
        raise InputError(
            "--apply: the accelerator lines add up to less than nothing, and a month cannot; "
            "leave out the credits that belong to other months"
        )
    covered = [each for each in matches if each.usage or each.by == "commitment" or complete]
    own = [max(0.0, fsum(line.amount for line in m.lines)) if m.usage else 0.0 for m in covered]
    factor = whole / base if (base := fsum(own)) else 0.0
    rates: dict[str, InvoicedRate] = {}
    charges: list[InvoicedCharge] = []
    after: dict[str, float] = defaultdict(float)
    # What no host carries must not be shared with the users of other providers.
    providers = {host.provider for each in matches if each.usage for host in each.metered.values()}
    labels = ((PROVIDER, known.pop()),) if len(known := providers - {""}) == 1 else ()
    for each, cost in zip(covered, own, strict=True):
        plan = "committed" if each.by == "commitment" else each.plan
        daily, rest = _rates(each, edges, cost * factor)
        for name, host in each.metered.items():
            rates[name] = InvoicedRate(daily[name], plan)
            after[name] += fsum(map(float.__mul__, daily[name], host.hours))
        if any(rest):
            charges.append(InvoicedCharge(_payer(each, labels), plan or "on-demand", rest))
    if whole and not base:
        charges.append(InvoicedCharge(Payer(UNNAMED), "on-demand", _shares(_lengths(edges), whole)))
    for charge in charges:
        after[key_of(charge.payer)] += fsum(charge.daily)
    kept = {name for each in matches for name in each.metered} - rates.keys()
    return Adoption(
        edges=tuple(edges),
        tz=tz,
        rates=rates,
        charges=tuple(charges),
        machines=tuple(sorted(machines_of(matches))),
        before={name: host.cost for each in covered for name, host in each.metered.items()},
        after=dict(after),
        absorbed=tuple(
            each
            for each in differences(matches)
            if each.kind != "not_invoiced" or each.host not in kept
        ),
    )


def _payer(match: Match, labels: Labels) -> Payer:
    if len(match.metered) == 1:
        return next(iter(match.metered.values())).payer
    return Payer("" if match.by == "commitment" else match.name or UNNAMED, labels=labels)


def _rates(
    match: Match, edges: Sequence[int], cost: float
) -> tuple[dict[str, tuple[float, ...]], tuple[float, ...]]:
    """Return each host's daily rates, and the daily cost of the hours that were not monitored."""
    hosts, metered, billed = match.metered, match.metered_hours, match.billed_hours
    costs = _by_day(((line, line.amount) for line in match.usage), edges)
    if not metered:
        nothing = (0.0,) * len(costs)
        return dict.fromkeys(hosts, nothing), _shares(
            costs if any(costs) else _lengths(edges), cost
        )
    hours = _by_day(match.timed(), edges)
    seen = [fsum(day) for day in zip(*(host.hours for host in hosts.values()), strict=True)]
    used = cost * metered / billed if billed and billed > metered * _DRIFT else cost
    missing = [max(0.0, stated - known) for stated, known in zip(hours, seen, strict=True)]
    # The bill's rate on each day sets the shape, as does the ledger's rate of each host.
    mean = sum(costs) / sum(hours) if any(costs) and any(hours) else 1.0
    shape = [c / h if c and h else mean for c, h in zip(costs, hours, strict=True)]
    priced = all(host.cost > 0 and any(host.hours) for host in hosts.values())
    weights = {name: each.cost / sum(each.hours) if priced else 1.0 for name, each in hosts.items()}
    scale = used / fsum(
        weights[name] * rate * each
        for name, host in hosts.items()
        for rate, each in zip(shape, host.hours, strict=True)
    )
    rates = {name: tuple(scale * weights[name] * rate for rate in shape) for name in hosts}
    return rates, _shares(missing if any(missing) else _lengths(edges), cost - used)


def _lengths(edges: Sequence[int]) -> list[float]:
    return [end - start for start, end in pairwise(edges)]


def _shares(weights: Sequence[float], amount: float) -> tuple[float, ...]:
    whole = fsum(weights)
    return tuple(amount * weight / whole for weight in weights)


def _by_day(amounts: Iterable[tuple[BillLine, float]], edges: Sequence[int]) -> list[float]:
    """Spread each amount over its line's days. One from outside them goes to the nearest."""
    days = [0.0] * (len(edges) - 1)
    for line, amount in amounts:
        since = min(max(line.since or 0, edges[0]), edges[-1] - 1)
        until = max(min(line.until or edges[-1], edges[-1]), since + 1)
        for day in range(bisect.bisect(edges, since) - 1, bisect.bisect_left(edges, until)):
            days[day] += (
                amount * (min(until, edges[day + 1]) - max(since, edges[day])) / (until - since)
            )
    return [max(0.0, amount) for amount in days]


def invoiced_books(
    adoption: Adoption, tariffs: Tariffs, start: int, end: int, books: Mapping[Account, Amounts]
) -> dict[Account, Amounts]:
    """Return a period's books under a bill, given those under the tables."""
    day = bisect.bisect(adoption.edges, start) - 1
    part = (end - start) / (adoption.edges[day + 1] - adoption.edges[day])
    by_key: dict[str, dict[Account, Amounts]] = defaultdict(dict)
    for account, amounts in books.items():
        by_key[key_of(account) if amounts.billed_s else ""][account] = amounts

    def entries() -> Iterator[tuple[Account, Amounts]]:
        for key, own in by_key.items():
            if not (rate := adoption.rates.get(key)):
                yield from own.items()
                continue
            for entry, weight in zip(own.items(), _dearness(own.values()), strict=True):
                yield _at_rate(*entry, weight * rate.daily[day] / HOUR, rate.plan)
        for charge in adoption.charges:
            if cost := charge.daily[day] * part:
                payer, prepaid = charge.payer, cost * (charge.plan in PREPAID)
                series = Series(payer.host, payer.site, payer.rack, payer.team, payer.accelerator)
                series = series._replace(labels=payer.labels, simulated=payer.simulated)
                account = tariffs.of(series, start).account
                yield (
                    account._replace(plan=charge.plan, output="" if payer.host else UNUSED),
                    Amounts(unobserved_cost=cost, prepaid_cost=prepaid, list_cost=cost),
                )

    return merge(entries())


def _dearness(rows: Collection[Amounts]) -> list[float]:
    """Return each row's price against their mean: a host may mix chips, and a pool contracts."""
    if len(rows) == 1 or any(row.unpriced_s or row.cost <= 0 for row in rows):
        return [1.0] * len(rows)
    mean = fsum(row.cost for row in rows) / fsum(row.billed_s for row in rows)
    return [row.cost / row.billed_s / mean for row in rows]


def _at_rate(
    account: Account, amounts: Amounts, per_second: float, stated: str
) -> tuple[Account, Amounts]:
    plan = account.plan if account.plan in PREPAID else stated or account.plan
    plan = "on-demand" if plan in ("list", "unpriced") else plan
    cost = per_second * amounts.billed_s
    return account._replace(plan=plan), amounts._replace(
        busy_cost=per_second * amounts.busy_s,
        idle_cost=per_second * amounts.idle_s,
        unobserved_cost=per_second * amounts.unobserved_s,
        prepaid_cost=cost * (plan in PREPAID),
        list_cost=amounts.list_cost or cost,
        unpriced_s=0.0,
        list_priced_s=0.0,
    )
