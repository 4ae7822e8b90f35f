"""What a log leaves unsaid: which device a line is about, and the rounds that failed."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median

from fleet_collector.ingest.files.records import FileRecord

_MOST_DEVICES = 64
_SHORTEST_LOOP_MS = 900  # `nvidia-smi -l` counts in seconds


def devices_in_turn(starts: Sequence[int], stated: int | None) -> tuple[int, float] | None:
    """Return the lines in a round of a log without indexes, and a pause that only ends rounds.

    Where the times do not show it, `stated` is believed, and without that the answer is None.
    """
    steps = [abs(after - before) for before, after in pairwise(starts)]
    for count in range(2, min(len(steps), _MOST_DEVICES) + 1):
        *within, between = (median(steps[turn::count]) for turn in range(count))
        if between > 2 * max(within) and (max(within) < _SHORTEST_LOOP_MS or count == stated):
            return count, (between + max(within)) / 2
    if not steps or sorted(steps)[len(steps) // 10] >= _SHORTEST_LOOP_MS:
        return 1, 0
    return (stated, float("inf")) if stated else None


def with_failed_rounds(
    buckets: Iterable[list[FileRecord]],
    failures: Sequence[int],
    interval_ms: int,
    longest_ms: float,
) -> Iterator[list[FileRecord]]:
    """Add a round of unknown readings to a silence for each of the lines `failures` within it.

    A host whose tool reports a failure is up, and is paid for.
    """
    latest: dict[int, FileRecord] = {}
    last: FileRecord | None = None
    for bucket in buckets:
        filled = []
        for record in bucket:
            if last and record.start_ms - last.start_ms > longest_ms:
                failed = bisect_left(failures, record.line) - bisect_left(failures, last.line)
                missed = round((record.start_ms - last.start_ms) / interval_ms) - 1
                present = [r for r in latest.values() if last.start_ms - r.start_ms < interval_ms]
                filled += [
                    FileRecord(last.start_ms + turn * interval_ms, r.device, r.labels, r.line)
                    for turn in range(1, min(failed, missed) + 1)
                    for r in present
                ]
            filled.append(record)
            last = latest[record.device] = record
        yield filled
