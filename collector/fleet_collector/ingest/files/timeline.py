"""Giving a host's ordered rows their ends, a bounded window of them at a time."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from fleet_collector.ingest.files.formats import COUNTS
from fleet_collector.ingest.files.records import FileRecord

START = attrgetter("start_ms")
SPAN = attrgetter("start_ms", "end_ms")
FOREVER = 2**62


class HostStretch(NamedTuple):
    """A stretch of one host's time. Its edges are starts of rows, so no silence crosses one."""

    start_ms: int
    end_ms: int
    records: list[FileRecord]  # that start in it, in order
    context: list[FileRecord]  # those, and their neighbours on both sides


def windows(
    buckets: Iterable[list[FileRecord]], interval_ms: int, jitter: float, size: int, horizon_ms: int
) -> Iterator[HostStretch]:
    """Yield windows of about `size` rows, or a bucket if that has more. None passes the horizon."""
    longest = round(interval_ms * (1 + jitter))
    held: list[FileRecord] = []
    start = 0
    for bucket in buckets:
        held += bucket
        # A row's end and its part of the host's draw depend on the rows that follow it.
        settled = bisect_right(held, held[-1].start_ms - 2 * longest, key=START)
        if settled - bisect_left(held, start, key=START) < size:
            continue
        end = held[settled - 1].start_ms
        yield _window(held, start, end, interval_ms, longest, horizon_ms)
        held, start = held[bisect_left(held, end - longest, key=START) :], end
    yield _window(held, start, FOREVER, interval_ms, longest, horizon_ms)


def _window(
    held: list[FileRecord], start: int, end: int, interval_ms: int, longest: int, horizon_ms: int
) -> HostStretch:
    _set_ends(held, interval_ms, longest)
    records = held[bisect_left(held, start, key=START) : bisect_left(held, end, key=START)]
    if held[-1].start_ms + interval_ms > horizon_ms:
        _cut_at(horizon_ms, records)
    _share_host_draw(records, held)
    return HostStretch(start, end, records, held)


def _cut_at(horizon_ms: int, records: list[FileRecord]) -> None:
    """Keep the part of each row that lies before a time, with that part of its counts."""
    for record in records:
        if record.end_ms > horizon_ms:
            part = (horizon_ms - record.start_ms) / (record.end_ms - record.start_ms)
            record.end_ms = horizon_ms
            for name in COUNTS:
                if count := getattr(record, name):
                    setattr(record, name, round(count * part))


def _set_ends(records: list[FileRecord], interval_ms: int, longest: int) -> None:
    """End each row where its device's next begins, if that is about an interval later at most."""
    following: dict[int, FileRecord] = {}
    for record in reversed(records):
        after, start = following.get(record.device), record.start_ms
        if after is None or after.start_ms - start > longest:
            record.end_ms = start + interval_ms
        else:
            record.end_ms = after.end_ms if after.start_ms == start else after.start_ms
        following[record.device] = record


def _share_host_draw(records: list[FileRecord], context: list[FileRecord]) -> None:
    """Divide the host's watts, on any or all rows of an instant, among the devices reporting."""
    readings: dict[int, list[float]] = defaultdict(list)
    for record in context:
        if record.host_watts is not None:
            readings[record.start_ms].append(record.host_watts)
    if not readings:
        return
    shared = {(r.device, r.start_ms): r for r in context if r.share < 1}
    physical = [record for record in context if record.share == 1] + list(shared.values())
    starts, ends = sorted(map(START, physical)), sorted([record.end_ms for record in physical])
    start = end = part = None
    for record in records:
        if record.start_ms != start or record.end_ms != end:
            start, end, part = record.start_ms, record.end_ms, None
            if watts := readings.get(start):
                middle = (start + end) // 2
                reporting = bisect_right(starts, middle) - bisect_right(ends, middle)
                part = sum(watts) / len(watts) / reporting
        record.host_share_watts = part
