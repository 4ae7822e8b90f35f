"""Facts: what every source says about devices, and the one way in which they add up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from fleet_core.ranges import Ranges
from fleet_cost.usage import Usage

COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "requests", "units")
# Files that overlap can disagree by this much of a row about where the same row ends.
_SLIVER = 0.1


class Fact(Struct, array_like=True, omit_defaults=True, gc=False):
    """One device used these amounts between two times. A Series gives the labels.

    None is unknown. The ledger stores facts, so a field may be added at the end, with a default,
    but never moved or removed.
    """

    start_ms: int
    end_ms: int
    device: int  # the ledger's id for it
    seconds: float  # billed: the time that passed, times this series' share of the device
    utilization: float | None = None
    power_watts: float | None = None  # of the whole device
    memory_fraction: float | None = None
    host_watts: float | None = None  # the device's even part of its host's wall power
    output_tokens: int | None = None
    input_tokens: int | None = None
    requests: int | None = None
    cached_tokens: int | None = None
    units: int | None = None
    observed: float = 1.0  # the part of the time that utilization and memory stand for
    metered: float = 1.0  # the part that power_watts stands for
    throttled: float = 0.0  # the part in which a power limit held the device back
    peak_memory_fraction: float | None = None  # where memory_fraction is a mean of readings
    job: int | None = None  # the ledger's id for the pod or the batch job that held the device


def add_up(facts: Iterable[Fact]) -> Usage:
    """Return the usage that some facts amount to."""
    busy = idle = unobserved = joules = metered = unmetered_busy = unmetered_idle = 0.0
    host_j = host_s = throttled = memory = memory_s = peak = 0.0
    fed = cached = made = served = units = 0
    fed_s = cached_s = made_s = served_s = units_s = 0.0
    for fact in facts:
        seconds = fact.seconds
        observed = seconds * fact.observed
        if fact.utilization is None:
            used = unused = 0.0
            unobserved += seconds
        else:
            used = fact.utilization * observed
            unused = observed - used
            busy += used
            idle += unused
            unobserved += seconds - observed
        if fact.power_watts is None:
            unmetered_busy += used
            unmetered_idle += unused
        else:
            joules += fact.power_watts * seconds * fact.metered
            metered += seconds * fact.metered
        if fact.host_watts:
            host_j += fact.host_watts * seconds
            host_s += seconds
        if fact.throttled:
            throttled += fact.throttled * seconds
        if (fraction := fact.memory_fraction) is not None:
            if fraction > peak:
                peak = fraction = min(fraction, 1.0)
            if (highest := fact.peak_memory_fraction) and highest > peak:
                peak = highest
            memory += fraction * observed
            memory_s += observed
        if fact.input_tokens is not None:
            fed, fed_s = fed + fact.input_tokens, fed_s + _length(fact)
        if fact.cached_tokens is not None:
            cached, cached_s = cached + fact.cached_tokens, cached_s + _length(fact)
        if fact.output_tokens is not None:
            made, made_s = made + fact.output_tokens, made_s + _length(fact)
        if fact.requests is not None:
            served, served_s = served + fact.requests, served_s + _length(fact)
        if fact.units is not None:
            units, units_s = units + fact.units, units_s + _length(fact)
    return Usage._make((
        busy, idle, unobserved, joules, metered, unmetered_busy, unmetered_idle,
        host_j, host_s, throttled, memory, memory_s,
        fed, fed_s, cached, cached_s, made, made_s, served, served_s, units, units_s, peak,
    ))  # fmt: skip


class Peak(NamedTuple):
    """The most devices' worth of work at one time, and the longest sample behind that."""

    devices: float
    sample_seconds: float


def busiest(facts: Iterable[Fact]) -> Peak | None:
    """Return the highest sum of utilization at any one time, if any is known."""
    changes: dict[int, float] = defaultdict(float)
    longest = 0
    for fact in facts:
        if fact.utilization is not None and (length := fact.end_ms - fact.start_ms):
            level = fact.utilization * fact.seconds * 1000 / length
            changes[fact.start_ms] += level
            changes[fact.end_ms] -= level
            if length > longest:
                longest = length
    if not longest:
        return None
    return Peak(max(accumulate([changes[time] for time in sorted(changes)])), longest / 1000)


def coarsened(facts: Iterable[Fact], step_ms: int) -> list[Fact]:
    """Return the same usage in fewer facts: adjoining ones within a step become one, if alike."""
    runs: list[list[Fact]] = []
    last: object = None
    for fact in sorted(facts, key=lambda each: (each.device, each.start_ms)):
        unknown = [value is None for value in astuple(fact)]
        kind = (
            fact.device,
            fact.job,
            fact.start_ms // step_ms,
            round(fact.seconds / _length(fact), 6),
            unknown,
        )
        if last == (kind, fact.start_ms) and fact.observed == fact.metered == 1:
            runs[-1].append(fact)
        else:
            runs.append([fact])
        last = (kind, fact.end_ms) if fact.observed == fact.metered == 1 else None
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _joined(run: list[Fact]) -> Fact:
    whole = replace(run[0], end_ms=run[-1].end_ms, seconds=sum(fact.seconds for fact in run))
    for name in ("utilization", "power_watts", "memory_fraction", "host_watts", "throttled"):
        if getattr(whole, name) is not None:
            amount = sum(getattr(fact, name) * fact.seconds for fact in run)
            setattr(whole, name, amount / (whole.seconds or 1))
    for name in COUNTS:
        if getattr(whole, name) is not None:
            setattr(whole, name, sum(getattr(fact, name) for fact in run))
    if whole.memory_fraction is not None:
        whole.peak_memory_fraction = add_up(run).peak_memory_fraction
    return whole


def _length(fact: Fact) -> float:
    return (fact.end_ms - fact.start_ms) / 1000


def cut(fact: Fact, ranges: Iterable[tuple[int, int]]) -> Iterator[Fact]:
    """Yield the parts of a fact in some ranges inside it.

    Counts stay whole, and those of adjoining parts add up to the original exactly.
    """
    start, length = fact.start_ms, fact.end_ms - fact.start_ms
    for low, high in ranges:
        begin, end = (low - start) / length, (high - start) / length
        part = replace(fact, start_ms=low, end_ms=high, seconds=fact.seconds * (end - begin))
        for name in COUNTS:
            if count := getattr(fact, name):
                setattr(part, name, round(count * end) - round(count * begin))
        yield part


def outside(fact: Fact, taken: Ranges, *, repeats: bool = False) -> list[Fact]:
    """Return the parts of a fact that lie outside some time.

    With `repeats` that time is another import's, so a sliver that is taken or left is the same
    row measured again, and neither takes nor adds counts.
    """
    if not (lost := taken.clip(fact.start_ms, fact.end_ms)):
        return [fact]
    left = Ranges([(fact.start_ms, fact.end_ms)]).minus(lost)
    parts = list(cut(fact, left))
    if repeats and min(left.size, lost.size) <= _SLIVER * (fact.end_ms - fact.start_ms):
        for name in (name for name in COUNTS if getattr(fact, name) is not None):
            for part in parts:
                kept = part is parts[0] and left.size > lost.size
                setattr(part, name, getattr(fact, name) if kept else 0)
    return parts
