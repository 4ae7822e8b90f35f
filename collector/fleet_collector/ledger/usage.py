"""What was used in a period: agents' sums, and the stored facts that count."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from fleet_collector.ledger import facts, first_release, jobs, peaks, schema
from fleet_collector.ledger.allocations import Join
from fleet_collector.ledger.jobs import JobPart
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_cost.facts import Fact, add_up
from fleet_cost.usage import Series, Usage, merge, tidy

_ADD = schema.adding("usage", 2, Usage._fields)


def add(ledger: Ledger, sums: Mapping[tuple[int, int], Usage]) -> None:
    """Add to agents' sums, by period and series id. Nothing ever displaces them."""
    ledger.db.executemany(_ADD, [(*key, *usage) for key, usage in sorted(sums.items())])


def of(ledger: Ledger, period: Period, *, prune: bool = False) -> list[tuple[Series, Usage]]:
    """Return all of a period's usage.

    `prune` is as for `facts.within`, and stores their peaks and their jobs.
    """
    parts: list[JobPart] = []
    rows = _read(ledger, period, parts if prune else None, prune=prune)
    if parts:
        uses = (((period.start, job, ledger.series.id(s)), use) for job, s, use in parts)
        jobs.add(ledger, uses, of_facts=True)
    return rows


def of_jobs(ledger: Ledger, period: Period) -> list[JobPart]:
    """Return the jobs' parts of a period's stored facts, as settling it will store them."""
    parts: list[JobPart] = []
    _read(ledger, period, parts)
    return parts


def _read(
    ledger: Ledger, period: Period, parts: list[JobPart] | None, *, prune: bool = False
) -> list[tuple[Series, Usage]]:
    stored = ledger.db.execute("SELECT * FROM usage WHERE period = ?", (period.start,))
    summed = [(ledger.series[row[1]], Usage._make(row[2:])) for row in stored]
    summed = first_release.displace(ledger, period, summed)
    allocated = facts.allocated(ledger, period)
    rows: list[tuple[Series, Usage]] = []
    sizes, kept = {}, {}
    for each in facts.within(ledger, period, prune=prune):
        sums = [(series, own, add_up(own)) for series, own in each.labelled]
        rows += [(series, usage) for series, _, usage in sums]
        if parts is not None:
            parts += jobs.parts_of(ledger, (part for row in sums for part in _by_job(*row)))
        if prune:
            peaks.add_facts(ledger, period, each)
        if each.live_devices:
            sizes[each.host] = each.live_devices
        if allocated:
            kept[each.host] = each.labelled
    if not (rows or allocated):
        return summed
    summed = [
        (s._replace(host_devices=max(s.host_devices, sizes.get(s.host, 0))), u) for s, u in summed
    ]
    if allocated:
        join = Join(ledger, period, summed, kept)
        for node, labelled in allocated.items():
            join.add(node, labelled)
        rows += join.changes
        if parts is not None:
            parts += join.parts
    # One row whatever the source, since a commitment divides each row's counts by rounding.
    merged = merge((s._replace(imported=False), usage) for s, usage in (*rows, *summed))
    return [(s, tidy(u)) for s, u in merged.items()] if allocated else list(merged.items())


def _by_job(
    series: Series, own: list[Fact], whole: Usage
) -> Iterator[tuple[Series, list[Fact], Usage]]:
    by_job: dict[int, list[Fact]] = defaultdict(list)
    for fact in own:
        if fact.job:
            by_job[fact.job].append(fact)
    for same in by_job.values():
        yield series, same, whole if len(same) == len(own) else add_up(same)
