"""What a log leaves unsaid: which device a line is about, and the rounds that failed."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median

import numpy as np

from fleet_collector.ingest.files.records import FIGURES, FileRows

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
    parts: Iterable[FileRows], failures: Sequence[int], interval_ms: int, longest_ms: float
) -> Iterator[FileRows]:
    """Add a round of unknown readings to a silence for each of the lines `failures` within it.

    A host whose tool reports a failure is up, and is paid for.
    """
    before: list[FileRows] = []  # the last round of the part before
    for part in parts:
        rows = FileRows.concatenate([*before, part])
        pieces, done = [], len(rows) - len(part)
        for at in (np.flatnonzero(np.diff(rows.start_ms) > longest_ms) + 1).tolist():
            last, following = rows.place(at - 1), rows.place(at)
            failed = bisect_left(failures, following.line) - bisect_left(failures, last.line)
            missed = round((following.start_ms - last.start_ms) / interval_ms) - 1
            if (count := min(failed, missed)) > 0:
                recent = _last_round(rows[:at], interval_ms)
                pieces += [rows[done:at], _unknown_rounds(recent, count, interval_ms)]
                done = at
        yield FileRows.concatenate([*pieces, rows[done:]])
        before = [_last_round(rows, interval_ms)]


def _last_round(rows: FileRows, interval_ms: int) -> FileRows:
    return rows[rows.start_ms.searchsorted(rows.start_ms[-1] - interval_ms, "right") :]


def _unknown_rounds(recent: FileRows, count: int, interval_ms: int) -> FileRows:
    """Return the rounds that follow some rows, with each device under its latest labels."""
    latest = list({device: row for row, device in enumerate(recent.device.tolist())}.values())
    rounds = recent[np.tile(latest, count)]
    rounds.start_ms[:] = (
        recent.start_ms[-1] + np.arange(1, count + 1).repeat(len(latest)) * interval_ms
    )
    rounds.tenants[:] = 1
    for name in FIGURES:
        getattr(rounds, name)[:] = np.nan
    return rounds
