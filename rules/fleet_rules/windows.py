"""Sums over sliding windows, as the difference between a running total and an earlier copy."""

import operator
from array import array
from collections.abc import Sequence
from typing import NamedTuple

# A window's start moves in this many steps, so it may cover one step more than its length.
STEPS = 12
# A window that has data for less than this part of its length says nothing.
MIN_COVERAGE = 0.75

# Latency counts by metric ('ttft' or 'itl') and bucket bounds.
Latencies = dict[tuple[str, tuple[float, ...]], tuple[int, ...]]


class Totals(NamedTuple):
    """What a workload did. All add up. Each `_s` is the device time for which a sum is known."""

    seconds: float = 0.0  # on the clock, while any of its hosts reported
    device_s: float = 0.0
    busy_s: float = 0.0
    idle_s: float = 0.0
    busy_cost: float = 0.0
    idle_cost: float = 0.0
    priced_s: float = 0.0
    memory: float = 0.0  # fraction in use, times seconds
    memory_s: float = 0.0
    work: float = 0.0  # tokens, requests and other units; only ever compared with zero
    work_s: float = 0.0
    joules: float = 0.0
    limit_joules: float = 0.0  # what the same time would have taken at the power limit
    kv_cache: float = 0.0
    kv_cache_s: float = 0.0
    queue: float = 0.0
    sm_activity: float = 0.0
    sm_activity_s: float = 0.0


class WindowTotals(NamedTuple):
    """A workload over one window."""

    totals: Totals
    peak: float  # the most devices' worth of work at any one time


class Window:
    """Copies of a running total, from which the last `length` seconds can be read."""

    __slots__ = ("_marks", "_peaks", "length")

    def __init__(self, length: float) -> None:
        self.length = length
        self._marks: list[tuple[float, Sequence[float], Latencies]] = []
        self._peaks: list[float] = []  # from each mark to the next

    def mark(self, time: float, totals: Sequence[float], latencies: Latencies) -> None:
        """Note the running totals at a time, later than all noted so far."""
        self._marks.append((time, array("d", totals), latencies))
        self._peaks.append(0.0)

    def reach(self, peak: float) -> None:
        """Note a load seen since the last mark."""
        if peak > self._peaks[-1]:
            self._peaks[-1] = peak

    def advance(self, time: float, totals: Sequence[float], latencies: Latencies) -> None:
        """Move the window's end to `time`."""
        marks = self._marks
        if time - marks[-1][0] >= self.length / STEPS:
            self.mark(time, totals, latencies.copy())
        while len(marks) > 1 and marks[1][0] <= time - self.length:
            del marks[0], self._peaks[0]

    def span(self, time: float, totals: Sequence[float]) -> WindowTotals | None:
        """Return what the window holds, or None while too much of it is missing."""
        start, before, _ = self._marks[0]
        covered = totals[0] - before[0]
        if time - start < self.length - 1e-3 or covered < MIN_COVERAGE * (time - start):
            return None
        return WindowTotals(Totals._make(map(operator.sub, totals, before)), max(self._peaks))

    def latencies(self, running: Latencies) -> Latencies:
        """Return the latency counts that fall in the window."""
        before = self._marks[0][2]
        return {
            key: tuple(map(operator.sub, counts, before[key])) if key in before else counts
            for key, counts in running.items()
        }
