"""What was used in a period: agents' sums, and the stored facts that count."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fleet_collector.ledger import facts, first_release, jobs, peaks, schema
from fleet_collector.ledger.allocations import Join
from fleet_collector.ledger.jobs import JobPart
from fleet_collector.ledger.periods import Period, listed
from fleet_collector.ledger.store import Ledger
from fleet_cost.columns import groups
from fleet_cost.usage import SPECKS, Series, Usage
from fleet_cost.usage_columns import PeriodRows

ADD = schema.adding("usage", 2, Usage._fields)


def add(ledger: Ledger, sums: Mapping[tuple[int, int], Usage]) -> None:
    """Add to agents' sums, by period and series id. Nothing ever displaces them."""
    ledger.db.executemany(ADD, [(*key, *usage) for key, usage in sorted(sums.items())])


def of(ledger: Ledger, periods: Sequence[Period], *, prune: bool = False) -> PeriodRows[Series]:
    """Return all the usage of a run of periods.

    `prune` is as for `facts.within`, and stores their peaks and their jobs.
    """
    parts: list[tuple[int, JobPart]] = []
    rows = _read(ledger, periods, parts if prune else None, prune=prune)
    if parts:
        uses = (((periods[at].start, job, ledger.series.id(s)), use) for at, (job, s, use) in parts)
        jobs.add(ledger, uses, of_facts=True)
    return rows


def of_jobs(ledger: Ledger, period: Period) -> list[JobPart]:
    """Return the jobs' parts of a period's stored facts, as settling it will store them."""
    parts: list[tuple[int, JobPart]] = []
    _read(ledger, [period], parts)
    return [part for _, part in parts]


def _read(
    ledger: Ledger,
    periods: Sequence[Period],
    parts: list[tuple[int, JobPart]] | None,
    *,
    prune: bool = False,
) -> PeriodRows[Series]:
    allocated = facts.allocated(ledger, periods)
    won = facts.within(ledger, periods, prune=prune)
    stored, sizes = PeriodRows[Series].of(Usage, []), won.live_devices if won else {}
    if won:
        first, group = groups(won.period, won.facts.series)
        sums, series = won.facts.add_up(group, len(first)), list(map(_of_any_source, won.series))
        stored = PeriodRows(series, won.period[first], won.facts.series[first], sums)
        if parts is not None:
            parts += jobs.parts_in(ledger, won)
        if prune:
            peaks.add_facts(ledger, periods, won)
    kept = won.labelled() if won and allocated else {}
    with_facts, others, joined = set(stored.period.tolist()), [], []
    for at, period, summed in _summed(ledger, periods):
        if at in with_facts or period.start in allocated:
            summed = [
                (s._replace(host_devices=max(s.host_devices, sizes.get((at, s.host), 0))), u)
                for s, u in summed
            ]
            if period.start in allocated:
                join = Join(ledger, period, summed, kept.get(at, {}))
                for node, labelled in allocated[period.start].items():
                    join.add(node, labelled)
                summed = join.changes + summed
                joined.append(at)
                if parts is not None:
                    parts += [(at, part) for part in join.parts]
            summed = [(_of_any_source(series), usage) for series, usage in summed]
        others += [(at, *row) for row in summed]
    merged = stored.plus(PeriodRows.of(Usage, others)).merged()
    if joined:  # which subtracts, and so leaves specks
        specks = merged.values <= SPECKS[-len(Usage._fields) :]
        merged.values[specks & np.isin(merged.period, joined)[:, None]] = 0
    return merged


def _summed(
    ledger: Ledger, periods: Sequence[Period]
) -> Iterator[tuple[int, Period, first_release.Rows]]:
    """Yield each period with its place in the run, and the sums that agents gave it."""
    found = defaultdict(list)
    query = f"SELECT * FROM {{}} WHERE period {schema.LISTED}"
    span = periods[0].start, periods[-1].end
    # Late data for an archived period gives a series a second row.
    stored = sorted(ledger.archive.select("usage", *span, query, (listed(periods),)))
    for row, series in zip(stored, ledger.series.many([row[1] for row in stored]), strict=True):
        found[row[0]].append((series, Usage._make(row[2:])))
    for at, period in enumerate(periods):
        rows = found[period.start]
        yield at, period, rows and first_release.displace(ledger, period, rows)


def _of_any_source(series: Series) -> Series:
    """One row whatever the source, since a commitment divides each row's counts by rounding."""
    return series._replace(imported=False)
