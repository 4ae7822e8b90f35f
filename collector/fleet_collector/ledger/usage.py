"""What was used in a period: agents' sums, and the stored facts that count."""

from collections.abc import Mapping

from fleet_collector.ledger import facts, first_release, peaks, schema
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_cost.facts import add_up
from fleet_cost.usage import Series, Usage, merge

_ADD = schema.adding("usage", 2, Usage._fields)


def add(ledger: Ledger, sums: Mapping[tuple[int, int], Usage]) -> None:
    """Add to agents' sums, by period and series id. Nothing ever displaces them."""
    ledger.db.executemany(_ADD, [(*key, *usage) for key, usage in sorted(sums.items())])


def of(ledger: Ledger, period: Period, *, prune: bool = False) -> list[tuple[Series, Usage]]:
    """Return all of a period's usage. `prune` is as for `facts.within`, and stores their peaks."""
    stored = ledger.db.execute("SELECT * FROM usage WHERE period = ?", (period.start,))
    summed = [(ledger.series[row[1]], Usage._make(row[2:])) for row in stored]
    summed = first_release.displace(ledger, period, summed)
    rows, sizes = [], {}
    for each in facts.within(ledger, period, prune=prune):
        rows += [(series, add_up(own)) for series, own in each.labelled]
        if prune:
            peaks.add_facts(ledger, period, each)
        if each.live_devices:
            sizes[each.host] = each.live_devices
    if not rows:
        return summed
    for series, usage in summed:
        size = max(series.host_devices, sizes.get(series.host, 0))
        rows.append((series._replace(host_devices=size), usage))
    # One row whatever the source, since a commitment divides each row's counts by rounding.
    return list(merge((s._replace(imported=False), usage) for s, usage in rows).items())
