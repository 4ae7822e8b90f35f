"""A report's range cut into parts that add up to it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fleet_collector.analysis.chargeback import Charged
from fleet_collector.analysis.figures import Sums
from fleet_collector.analysis.request import Request, calendar
from fleet_collector.analysis.sources import ReportSource
from fleet_collector.ledger.queries import Key, KeyOf, group, key_of
from fleet_core.units import DAY, HOUR, MINUTE

_MAX_BARS = 100
# Each with its usual length.
_STEPS = {"15 minutes": 15 * MINUTE, "hour": HOUR, "3 hours": 3 * HOUR, "day": DAY}


class Bar(NamedTuple):
    """The spend in one part of a range."""

    since: int
    until: int
    busy: float
    idle: float
    unobserved: float


class Timeline(NamedTuple):
    """Spend over time."""

    step: str  # such as 'hour' or 'day'
    bars: list[Bar]


def bounds(source: ReportSource, request: Request) -> tuple[int, int]:
    """Return the request's range, less the future."""
    since = source.snap(request.since)
    return since, max(since, min(source.snap(request.until), source.snap(None)))


def sums_between(
    source: ReportSource,
    request: Request,
    edges: Sequence[int],
    by: Sequence[str] = (),
    *,
    spend_only: bool = False,
    key: KeyOf = key_of,
) -> Iterator[tuple[int, int, dict[Key, Sums]]]:
    """Yield the sums from each edge to the next, filtered and charged as the report's are."""
    charged = Charged(source, request, (edges[0], edges[-1]), (*request.where, *request.by), by)
    for since, until in pairwise(edges):
        entries = charged.entries(since, until, spend_only=spend_only)
        yield since, until, group(entries, by, request.where, key)


def steps(source: ReportSource, request: Request) -> tuple[str, list[int]]:
    """Return the finest step that suits the range, and its edges, less any empty start and end."""
    since, until = bounds(source, request)
    if extent := source.extent():
        first, last = (min(max(source.snap(edge), since), until) for edge in extent)
        # Prepaid devices cost money while nothing reports.
        since = since if source.entries(since, first, spend_only=True) else first
        until = until if source.entries(last, until, spend_only=True) else last
    return _cut(source, request, since, until)


def timeline(source: ReportSource, request: Request) -> Timeline:
    """Return spend in each step of the range."""
    step, edges = steps(source, request)
    bars = [
        Bar(start, end, sums.busy_cost, sums.idle_cost, sums.unobserved_cost)
        for start, end, found in sums_between(source, request, edges, spend_only=True)
        for sums in found.values() or [Sums()]
    ]
    return Timeline(step, bars)


def _cut(source: ReportSource, request: Request, since: int, until: int) -> tuple[str, list[int]]:
    def snapped(times: list[float]) -> list[int]:
        return sorted({since, until, *(source.snap(t) for t in times if since < t < until)})

    for name, step in _STEPS.items():
        if until - since > _MAX_BARS * step:
            continue
        # From midnight to midnight, so that parts start on the local hour.
        days = calendar(max(0, since - DAY - HOUR), until, request.zone, "day")
        edges = snapped([start + n * step for _, start, _ in days for n in range(DAY // step)])
        # Compacted days cannot be cut finer.
        if step == DAY or all(end - start < DAY for start, end in pairwise(edges)):
            return name, edges
    months = calendar(since, until, request.zone, "month")
    return "month", snapped([start for _, start, _ in months])
