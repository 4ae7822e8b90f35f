"""Adding rows up, so that the ledger sees one Usage for each series and quarter hour."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from fleet_collector.ingest.files.formats import COUNTS
from fleet_collector.ingest.files.ranges import Ranges, length
from fleet_collector.ingest.files.records import Record
from fleet_collector.ledger.schema import PERIOD
from fleet_cost.usage import Usage

_PERIOD_MS = PERIOD * 1000
# Files that overlap can disagree by this much of a row about where the same row ends.
_SLIVER = 0.1


class Entry(NamedTuple):
    """Usage to book, spread evenly over a range."""

    labels: int
    host_devices: int
    start_ms: int
    end_ms: int
    usage: Usage


def add_up(records: Iterable[Record], host_devices: int) -> Iterator[Entry]:
    """Yield ordered rows' sums. Rows that cross the edge of a period keep their own range."""
    groups: dict[tuple[int, ...], list[Record]] = defaultdict(list)
    for record in records:
        period = record.start_ms // _PERIOD_MS
        if record.end_ms <= (period + 1) * _PERIOD_MS:
            groups[record.labels, period].append(record)
        else:
            groups[record.labels, record.start_ms, record.end_ms].append(record)
    for key, group in groups.items():
        start, end = min([r.start_ms for r in group]), max([r.end_ms for r in group])
        yield Entry(key[0], host_devices, start, end, _usage(group))


def _usage(records: list[Record]) -> Usage:
    busy = idle = unobserved = joules = metered = unmetered_busy = unmetered_idle = 0.0
    host_j = host_s = memory = memory_s = peak = 0.0
    fed = fed_s = cached = cached_s = made = made_s = served = served_s = 0.0
    for r in records:
        seconds = (r.end_ms - r.start_ms) * r.share / 1000
        if r.utilization is None:
            used = unused = 0.0
            unobserved += seconds
        else:
            used = r.utilization * seconds
            unused = seconds - used
            busy, idle = busy + used, idle + unused
        if r.power_watts is None:
            unmetered_busy, unmetered_idle = unmetered_busy + used, unmetered_idle + unused
        else:
            joules, metered = joules + r.power_watts * seconds, metered + seconds
        if r.host_share_watts:
            host_j, host_s = host_j + r.host_share_watts * seconds, host_s + seconds
        if (fraction := r.memory_fraction) is not None:
            if fraction > peak:
                peak = fraction = min(fraction, 1.0)
            memory, memory_s = memory + fraction * seconds, memory_s + seconds
        if r.input_tokens is not None:
            fed, fed_s = fed + r.input_tokens, fed_s + seconds
        if r.cached_tokens is not None:
            cached, cached_s = cached + r.cached_tokens, cached_s + seconds
        if r.output_tokens is not None:
            made, made_s = made + r.output_tokens, made_s + seconds
        if r.requests is not None:
            served, served_s = served + r.requests, served_s + seconds
    return Usage(
        busy, idle, unobserved, joules, metered, unmetered_busy, unmetered_idle, host_j, host_s,
        memory_fraction_s=memory, memory_s=memory_s, peak_memory_fraction=peak,
        input_tokens=round(fed), input_s=fed_s, cached_tokens=round(cached), cached_s=cached_s,
        output_tokens=round(made), output_s=made_s, requests=round(served), requests_s=served_s,
    )  # fmt: skip


def cut(record: Record, parts: Ranges, *, by_live: bool) -> Iterator[Record]:
    """Yield the parts of a row that are new to the ledger, each with its share of the counts.

    Against another file, a sliver is the same row measured again: it neither adds nor takes counts.
    """
    whole, new = record.end_ms - record.start_ms, length(parts)
    if new == whole:
        yield record
        return
    weight = 1 / whole
    if not by_live and new and min(new, whole - new) <= _SLIVER * whole:
        weight = 1 / new if new > whole / 2 else 0
    counts = {name: count for name in COUNTS if (count := getattr(record, name)) is not None}
    done = 0.0
    for start, end in parts:
        begin, done = done, done + (end - start) * weight
        shares = {name: round(n * done) - round(n * begin) for name, n in counts.items()}
        yield replace(record, start_ms=start, end_ms=end, **shares)
