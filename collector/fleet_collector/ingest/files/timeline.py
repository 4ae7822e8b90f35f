"""Giving a host's ordered rows their ends, a bounded window of them at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fleet_collector.ingest.files.formats import COUNTS
from fleet_collector.ingest.files.records import FileRows
from fleet_core.ranges import Ranges
from fleet_cost.columns import Floats, Ints, by_key, run_starts
from fleet_cost.fact_columns import FactColumns

FOREVER_MS = 2**62


class HostStretch(NamedTuple):
    """A stretch of one host's time. Its edges are starts of rows, so no silence crosses one.

    Its facts have the file's numbers for their devices, and for their Labels as their series.
    """

    start_ms: int
    end_ms: int
    facts: FactColumns  # that start in it, in order
    context: FactColumns  # those, and their neighbours on both sides


def windows(
    parts: Iterable[FileRows], interval_ms: int, jitter: float, size: int, horizon_ms: int
) -> Iterator[HostStretch]:
    """Yield windows of at least `size` rows, but for the last. None passes the horizon."""
    longest = round(interval_ms * (1 + jitter))
    parts = iter(parts)
    held, start = next(parts), -FOREVER_MS
    for part in parts:
        # A row's end and its part of the host's draw depend on the rows that follow it.
        settled = held.start_ms.searchsorted(held.start_ms[-1] - 2 * longest, "right")
        if settled - held.start_ms.searchsorted(start) >= size:
            end = int(held.start_ms[settled - 1])
            yield _window(held, start, end, interval_ms, longest, horizon_ms)
            held, start = held[held.start_ms.searchsorted(end - longest) :], end
        held = FileRows.concatenate([held, part])
    yield _window(held, start, FOREVER_MS, interval_ms, longest, horizon_ms)


def covered(starts: Ints, ends: Ints, bridge: float) -> Ranges:
    """Return what `Ranges.union` does, for spans in order of their starts."""
    reach = np.maximum.accumulate(ends)
    apart = np.append(True, starts[1:] > reach[:-1] + bridge)
    return Ranges(zip(starts[apart].tolist(), reach[np.roll(apart, -1)].tolist(), strict=True))


def _window(
    rows: FileRows, start: int, end: int, interval_ms: int, longest: int, horizon_ms: int
) -> HostStretch:
    starts, ends = rows.start_ms, _ends(rows, interval_ms, longest)
    counts = {name: getattr(rows, name) for name in COUNTS}
    if ends.max() > horizon_ms:  # keep the part before it, with that part of the counts
        whole, ends = ends - starts, np.clip(horizon_ms, starts + 1, ends)
        counts = {name: np.rint(each * ((ends - starts) / whole)) for name, each in counts.items()}
    context = FactColumns.given(
        series=rows.labels,
        start_ms=starts,
        end_ms=ends,
        device=rows.device,
        seconds=(ends - starts) * (1 / rows.tenants) / 1000,
        utilization=rows.utilization,
        power_watts=rows.power_watts,
        memory_fraction=rows.memory_fraction,
        host_watts=_host_shares(rows, ends),
        **counts,
    )
    return HostStretch(start, end, context[slice(*starts.searchsorted([start, end]))], context)


def _ends(rows: FileRows, interval_ms: int, longest: int) -> Ints:
    """End each row where its device's next begins, if that is about an interval later at most."""
    order = by_key(rows.device)
    devices, starts = rows.device[order], rows.start_ms[order]
    if not (distinct := run_starts(devices, starts)).all():
        devices, starts = devices[distinct], starts[distinct]
    goes_on = np.append((devices[1:] == devices[:-1]) & (np.diff(starts) <= longest), False)
    ends = np.empty(len(rows), np.int64)
    distinct_ends = np.where(goes_on, np.roll(starts, -1), starts + interval_ms)
    ends[order] = distinct_ends[distinct.cumsum() - 1]
    return ends


def _host_shares(rows: FileRows, ends: Ints) -> Floats:
    """Divide the host's watts, on any or all rows of an instant, among the devices reporting."""
    if not (known := ~np.isnan(rows.host_watts)).any():
        return rows.host_watts
    starts, physical = rows.start_ms, run_starts(rows.start_ms, rows.device)
    instant = run_starts(starts).cumsum() - 1
    sums = np.bincount(instant, np.where(known, rows.host_watts, 0))
    with np.errstate(invalid="ignore"):
        means = sums / np.bincount(instant, known)
    heads = np.flatnonzero(run_starts(starts, ends))
    middles = (starts[heads] + ends[heads]) // 2
    begun = starts[physical].searchsorted(middles, "right")
    reporting = begun - np.sort(ends[physical], kind="stable").searchsorted(middles, "right")
    return np.repeat(means[instant[heads]] / reporting, np.diff(heads, append=len(rows)))
