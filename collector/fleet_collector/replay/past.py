"""What hosts did in the past: by the quarter hour from the books, or from imports' own facts."""

from collections import defaultdict
from collections.abc import Iterator, Set
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from fleet_collector.ingest.readings import HostUsage, Slice
from fleet_collector.ledger import books, coverage, facts, periods
from fleet_collector.ledger.facts import Labelled
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import HOUR
from fleet_cost.facts import Fact, add_up
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import Account, Amounts, Series, usage_of
from fleet_rules.rule import Rule

# A time, and what the hosts did that ended then.
Step = tuple[float, list[HostUsage]]

_END = attrgetter("end")
# A booked rate has its commitments, overheads and electricity in it already.
_ALL_IN: dict[str, Any] = {"plan": "on-demand", "pools": (), "capacity": ()}
_ALL_IN |= {"overhead_rate": 0.0, "overhead_factor": 1.0}


def for_means(rule: Rule[Any], seconds: float = PERIOD) -> Rule[Any]:
    """Return a rule that waits less, since a mean over `seconds` has already held that long."""
    return rule.model_copy(update={"for_": max(0.0, rule.for_ - seconds)})


def quarter_hours(
    ledger: Ledger, since: float, until: float, only: Set[str] | None = None
) -> Iterator[Step]:
    """Yield each period's books, whatever their source, at the rates that were booked.

    With `only` some hosts, the others' periods still get a step.
    """
    extents = coverage.extents(ledger, since, until)
    for period in periods.within(ledger, periods.floor(since), until):
        tariffs, hosts = ledger.tariffs(period.terms), defaultdict(list)
        for account, amounts in books.current(ledger, period).items() if only != set() else ():
            if account.host and (only is None or account.host in only):
                hosts[account.host].append(_booked(tariffs, period.start, account, amounts))
        step = []
        for host, slices in hosts.items():
            # Only the time that the host's data covers, so that its rates are not diluted.
            start, end = period.start, period.latest if period.latest > period.start else period.end
            first, last = extents.get(host, (start, end))
            if min(end, last) > max(start, first):
                step.append(HostUsage(max(start, first), min(end, last), slices))
            else:
                step.append(HostUsage(start, end, slices))
        if only is not None and period.latest > period.start:
            yield period.latest, step
        elif step:
            yield max(map(_END, step)), step


def _booked(tariffs: Tariffs, time: float, account: Account, amounts: Amounts) -> Slice:
    hours = (amounts.billed_s - amounts.unpriced_s) / HOUR
    series = Series(account.host, account.site, accelerator=account.accelerator)
    hourly = amounts.cost / hours if hours > 1e-9 else None
    tariff = replace(tariffs.of(series, time), account=account, rate=hourly, **_ALL_IN)
    return Slice(series, tariff, usage_of(amounts))


def imported(ledger: Ledger, since: float, until: float) -> Iterator[Step]:
    """Yield the imported facts that count, at the grain at which their source gave them."""
    for period in periods.within(ledger, periods.floor(since), until):
        tariffs = ledger.tariffs(period.terms)
        won = facts.within(ledger, [period], gaps=False)
        found = [
            usage
            for host, labelled in (sorted(won.labelled()[0].items()) if won else ())
            for usage in side_by_side(ledger, tariffs, host, labelled)
            if since <= usage.start < until
        ]
        for end, step in groupby(sorted(found, key=_END), _END):
            yield end, list(step)


def side_by_side(
    ledger: Ledger, tariffs: Tariffs, host: str, labelled: Labelled
) -> Iterator[HostUsage]:
    """Gather a host's facts by time. Devices are read one after another, so theirs differ a bit."""
    names = ledger.devices.of(host).names
    ordered = sorted(
        ((fact, series) for series, each in labelled for fact in each),
        key=lambda pair: (pair[0].start_ms, -pair[0].end_ms),
    )
    steps: list[tuple[Fact, dict[Series, list[Fact]]]] = []
    for fact, series in ordered:
        if not steps or fact.start_ms + fact.end_ms >= 2 * steps[-1][0].end_ms:
            steps.append((fact, defaultdict(list)))
        steps[-1][1][series].append(fact)
    for first, by_series in steps:
        start, slices = first.start_ms / 1000, []
        for series, each in by_series.items():
            gauges = {str(names[f.device]): f for f in each}
            slices.append(Slice(series, tariffs.of(series, start), add_up(each), facts=gauges))
        yield HostUsage(start, first.end_ms / 1000, slices)
