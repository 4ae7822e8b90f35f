"""Giving a host's readings to jobs of which only the number of devices is known."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fleet_cost.pricing import DUST
from fleet_cost.usage import Series, Usage, divided, merge, portion, subtract, tidy


class JobSeconds(NamedTuple):
    """A job's device-seconds on one host."""

    job: int
    name: str
    seconds: float


def is_held(series: Series) -> bool:
    """Tell whether a source has said who held some time."""
    return bool(series.workload or series.model)


def allocate(
    rows: Sequence[tuple[Series, Usage]], allocations: Sequence[JobSeconds]
) -> Iterator[tuple[int, Series, Usage]]:
    """Yield each job's parts of some rows. Together they never have more than the rows do.

    A job first has the rows that bear its name. The jobs then share what else was held, and last
    the busiest of the rest, since the devices that a scheduler has not given out do no work.
    """
    left = sorted(rows, key=_rank)
    wanted: dict[int, float] = {}
    for job, name, seconds in allocations:
        for at, (series, usage) in enumerate(left):
            if series.workload and name.startswith(series.workload) and seconds > DUST:
                taken = _take(series, usage, seconds)
                left[at], seconds = (series, tidy(subtract(usage, taken))), seconds - taken.billed_s
                yield job, series, taken
        if seconds > DUST:
            wanted[job] = wanted.get(job, 0) + seconds
    seconds = sum(wanted.values())
    shared = []
    for series, usage in left:
        if seconds > DUST:
            shared.append((series, taken := _take(series, usage, seconds)))
            seconds -= taken.billed_s
    for series, usage in merge(shared).items():
        for job, part in zip(wanted, divided(usage, wanted.values()), strict=True):
            yield job, series, part


def _rank(row: tuple[Series, Usage]) -> tuple[bool, float, float, Series]:
    series, usage = row
    busy = usage.busy_s / (usage.billed_s or 1)
    return not is_held(series), -busy, -usage.peak_memory_fraction, series


def _take(series: Series, usage: Usage, seconds: float) -> Usage:
    """Return up to some seconds of a row. Of time that nobody held, the busy part goes first."""
    if seconds >= usage.billed_s:
        return usage
    part = portion(usage, 0, seconds / usage.billed_s)
    more = 0 if is_held(series) else min(usage.busy_s - part.busy_s, part.idle_s)
    return part._replace(busy_s=part.busy_s + more, idle_s=part.idle_s - more)
