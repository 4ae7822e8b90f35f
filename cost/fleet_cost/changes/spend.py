"""A change in spend, divided into price, volume and mix, after the causes that have a name.

The earlier period is first stretched to the later one's length. Then unused capacity, workloads
that began or ended, and hours that gained or lost a price are set apart. What is left is the
fleet that ran in both periods: volume is its change in device-hours at the earlier mean price,
mix is the shift between dearer and cheaper devices at their earlier prices, and price is the
change in each device's price over its later hours.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from fleet_cost.changes.causes import Change, Contributor, change_of
from fleet_cost.quantities import KeyT
from fleet_cost.terms import PREPAID
from fleet_cost.usage import UNUSED, Account

SPEND_KINDS = (
    *("calendar", "missing_data", "unpriced", "new_workloads", "ended_workloads"),
    *("volume", "mix", "price", "unused_commitment", "not_monitored", "adjustments"),
)

_Parts = Iterator[tuple[str, Contributor]]


class SpendLine(NamedTuple):
    """An account's device-hours in a period, and what they cost."""

    account: Account
    hours: float
    cost: float
    monthly: bool = False  # its price is by the calendar month, however long that is
    unseen: bool = False  # prepaid capacity that was billed while the data is missing

    def scaled(self, factor: float) -> "SpendLine":
        """Return a part or a multiple of the line."""
        return self._replace(hours=self.hours * factor, cost=self.cost * factor)


class Stretch(NamedTuple):
    """How many times longer the later period is."""

    calendar: float = 1.0
    data: float = 1.0  # the same of the time for which there is data; infinite if it had none
    monthly_rate: float = 1.0  # what an hour of a calendar month's price costs, against before


def explain_spend(
    before: Sequence[SpendLine],
    after: Sequence[SpendLine],
    stretch: Stretch,
    lasting: Collection[str],
    adjustments: Iterable[Contributor] = (),
) -> Change:
    """Return the change between two periods' lines.

    `lasting` are the workloads that ran in both, anywhere in the fleet. `adjustments` are
    corrections to closed months, with what each period booked of them.
    """
    corrections = list(adjustments)
    return change_of(
        math.fsum([_cost(before), *(each.before or 0 for each in corrections)]),
        math.fsum([_cost(after), *(each.after or 0 for each in corrections)]),
        SPEND_KINDS,
        [*_parts(before, after, stretch, lasting), *(("adjustments", c) for c in corrections)],
    )


def _parts(
    before: Sequence[SpendLine],
    after: Sequence[SpendLine],
    stretch: Stretch,
    lasting: Collection[str],
) -> _Parts:
    if math.isinf(stretch.data):
        yield "missing_data", Contributor("", _cost(after) - _cost(before))
        return
    paid = _cost(before)
    before = [e._replace(cost=e.cost * stretch.monthly_rate) if e.monthly else e for e in before]
    yield "calendar", Contributor("", _cost(before) * stretch.calendar - paid)
    kept: tuple[list[SpendLine], list[SpendLine]] = [], []
    for sign, lines, rest in ((-1, before, kept[0]), (1, after, kept[1])):
        for booked in lines:
            account, line = booked.account, booked
            if sign < 0:
                line = booked.scaled(stretch.calendar if line.unseen else stretch.data)
                yield "missing_data", Contributor("", line.cost - booked.cost * stretch.calendar)
            if line.unseen:
                yield "missing_data", Contributor("", sign * line.cost)
            elif account.output == UNUSED or _is_unclaimed(account):
                yield "unused_commitment", Contributor(_device(account), sign * line.cost)
            elif not line.hours:  # what an adopted bill charges for time that the ledger lacks
                yield "not_monitored", Contributor(account.host, sign * line.cost)
            elif account.workload and account.workload not in lasting:
                kind = "new_workloads" if sign > 0 else "ended_workloads"
                yield kind, Contributor(account.workload, sign * line.cost)
            else:
                rest.append(line)
    priced: tuple[list[SpendLine], list[SpendLine]] = [], []
    for sign, lines, other, rest in ((-1, *kept, priced[0]), (1, *kept[::-1], priced[1])):
        parts = _priced_only_here(lines, other)
        for line in lines:
            if part := parts.get((line.account.workload, line.account.accelerator), 0.0):
                yield "unpriced", Contributor(line.account.accelerator, sign * part * line.cost)
            if line.account.plan != "unpriced" and line.hours * (1 - part) > 0:
                rest.append(line.scaled(1 - part))
    yield from _price_volume_mix(*priced)


def _priced_only_here(
    lines: list[SpendLine], other: list[SpendLine]
) -> dict[tuple[str, str], float]:
    """Return the part of a workload's hours on a chip that had no price in the other period."""
    here, there = (
        _sums(each, lambda a: (a.workload, a.accelerator, a.plan == "unpriced"))
        for each in (lines, other)
    )
    parts = {}
    for workload, chip, _ in [key for key in there if key[2]]:
        priced, unpriced = (workload, chip, False), (workload, chip, True)
        hours = min(here[priced][0] - there[priced][0], there[unpriced][0] - here[unpriced][0])
        if hours > 0:
            parts[workload, chip] = hours / here[priced][0]
    return parts


def _price_volume_mix(before: list[SpendLine], after: list[SpendLine]) -> _Parts:
    hours, later = (math.fsum(line.hours for line in lines) for lines in (before, after))
    if not hours or not later:
        for sign, lines in ((-1, before), (1, after)):
            yield from (("volume", Contributor(e.account.workload, sign * e.cost)) for e in lines)
        return
    mean = _cost(before) / hours
    was, now = (_sums(lines, lambda account: account.workload) for lines in (before, after))
    for name in {*was, *now}:
        old, new = was[name][0], now[name][0]
        yield "volume", Contributor(name, (new - old) * mean, old, new)

    was, now = (_sums(lines, _device) for lines in (before, after))
    hosts = _sums(before, lambda account: (_device(account), account.host))
    # What the later hours would have cost at the earlier price: the host's, else that of its like.
    unchanged: dict[str, float] = defaultdict(float)
    for line in after:
        name = _device(line.account)
        old, cost = hosts.get((name, line.account.host)) or was.get(name) or line[1:3]
        unchanged[name] += line.hours * cost / old
    for name in {*was, *now}:
        (old, old_cost), (new, cost) = was[name], now[name]
        mix = unchanged[name] - new * mean - (old_cost - old * mean) * later / hours
        yield "mix", Contributor(name, mix, old / hours, new / later)
        if new:
            price = cost - unchanged[name]
            yield "price", Contributor(name, price, unchanged[name] / new, cost / new)


def _is_unclaimed(account: Account) -> bool:
    """Tell whether an account is of prepaid capacity that was billed in a pause of the fleet."""
    return account.plan in PREPAID and not (account.host or account.workload)


def _device(account: Account) -> str:
    """Name a chip, plan and site. A list price that gives way to the user's is a new price."""
    plan = "on-demand" if account.plan == "list" else account.plan
    return f"{plan} {account.accelerator}" + (f" at {account.site}" if account.site else "")


def _cost(lines: Iterable[SpendLine]) -> float:
    return math.fsum(line.cost for line in lines)


def _sums(lines: Iterable[SpendLine], key: Callable[[Account], KeyT]) -> dict[KeyT, list[float]]:
    """Return hours and cost by a key. One that is absent reads as zeros."""
    sums: dict[KeyT, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for account, hours, cost, *_ in lines:
        row = sums[key(account)]
        row[0] += hours
        row[1] += cost
    return sums
