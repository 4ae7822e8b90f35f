"""The ledger's quarter hours, as samples for the window rules."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace as with_fields
from typing import Any

from msgspec.structs import replace

from fleet_collector.ingest.readings import Reading, Slice
from fleet_collector.ledger import periods, queries
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.messages import VERSION, Meter, Sample
from fleet_core.topics import Origin
from fleet_core.units import HOUR
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import Account, Amounts, Series, charges_of, usage_of
from fleet_rules.rule import Rule

Entries = list[tuple[Account, Amounts]]

_EXTENTS = """
SELECT host, min(start_ms) / 1e3, max(end_ms) / 1e3,
    (SELECT max(host_devices) FROM series WHERE series.host = devices.host)
FROM devices JOIN coverage ON device = devices.id
WHERE end_ms > ? * 1000 AND start_ms < ? * 1000 GROUP BY host"""


def for_means(rule: Rule[Any], seconds: float = PERIOD) -> Rule[Any]:
    """Return a rule that waits less, since a mean over `seconds` has already held that long."""
    return rule.model_copy(update={"for_": max(0.0, rule.for_ - seconds)})


def readings_of(
    ledger: Ledger, since: float, until: float
) -> Iterator[tuple[float, list[Reading]]]:
    """Yield the end of each period, and its books as one sample from each host."""
    extents = {row[0]: row[1:] for row in ledger.db.execute(_EXTENTS, (since, until))}
    stored = queries.by_period(ledger, periods.floor(since), until, Account._fields)
    for seq, (period, books) in enumerate(stored, 1):
        hosts: dict[str, Entries] = defaultdict(list)
        for key, amounts in books.items():
            if (account := Account._make(key)).host:
                hosts[account.host].append((account, amounts))
        tariffs, readings = ledger.tariffs(period.terms), []
        for host, entries in hosts.items():
            start, end = _covered(period, entries, extents.get(host))
            low, high = round(start * 1000), round(end * 1000)
            sample = Sample(
                v=VERSION, epoch="books", seq=seq, oldest=1, boot="", start_ms=low, end_ms=high
            )
            if high > low:
                readings.append(_reading(tariffs, sample, entries))
        if readings:
            yield max(each.sample.end_ms for each in readings) / 1000, readings


def _covered(
    period: Period, entries: Entries, extent: tuple[float, float, int] | None
) -> tuple[float, float]:
    """Return the part of a period that a host's data covers, so that its rates are not diluted."""
    start, end = period.start, period.latest if period.latest > period.start else period.end
    if extent:
        first, last = max(start, extent[0]), min(end, extent[1])
        billed = sum(sum(usage_of(amounts)[:3]) for _, amounts in entries)
        # Time that an agent is still reporting is in the books before it is in the coverage.
        if last > first and billed <= (last - first) * (extent[2] or 1) * 1.01:
            return first, last
    return start, end


def _reading(tariffs: Tariffs, sample: Sample, entries: Entries) -> Reading:
    slices = []
    for account, amounts in entries:
        charges, usage = charges_of(amounts), usage_of(amounts)
        hours = (sum(usage[:3]) - charges.unpriced_s) / HOUR
        series = Series(account.host, account.site, accelerator=account.accelerator)
        tariff = with_fields(
            tariffs.of(series, sample.start_ms / 1000),
            account=account,
            rate=sum(charges[:3]) / hours if hours > 1e-9 else None,
            plan="on-demand",
            pools=(),
            capacity=(),
            overhead_rate=0.0,
            overhead_factor=1.0,
        )
        slices.append(Slice(series, tariff, usage, None, []))
    if metered_s := sum(piece.usage.host_s for piece in slices):
        devices = sum(sum(piece.usage[:3]) for piece in slices) / sample.elapsed
        watts = sum(piece.usage.host_j for piece in slices) / metered_s * devices
        sample = replace(sample, meters=(Meter("host", "books", watts),))
    place = entries[0][0]
    return Reading(Origin(place.site, place.host), place, sample, slices)
