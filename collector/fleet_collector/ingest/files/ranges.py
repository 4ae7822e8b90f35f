"""Sets of time, as ordered lists of half-open ranges that do not touch."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

Ranges = list[tuple[int, int]]


def union(ranges: Iterable[tuple[int, int]], bridge: float = 0) -> Ranges:
    """Join ranges that come in order of their start, across holes of up to `bridge`."""
    joined: Ranges = []
    low = high = None
    for start, end in ranges:
        if low is None or high is None:
            low, high = start, end
        elif start > high + bridge:
            joined.append((low, high))
            low, high = start, end
        elif end > high:
            high = end
    return joined if low is None or high is None else [*joined, (low, high)]


def clip(ranges: Ranges, start: int, end: int) -> Ranges:
    """Return the part of a set between two times."""
    parts = []
    for at in range(bisect_right(ranges, start, key=itemgetter(1)), len(ranges)):
        low, high = ranges[at]
        if low >= end or start >= end:
            break
        parts.append((max(low, start), min(high, end)))
    return parts


def minus(ranges: Ranges, others: Ranges) -> Ranges:
    """Return the time that is in one set and not in another."""
    left = []
    for start, end in ranges:
        for low, high in clip(others, start, end):
            if low > start:
                left.append((start, low))
            start = high
        if start < end:
            left.append((start, end))
    return left


def length(ranges: Ranges) -> int:
    """Return how much time a set holds."""
    return sum(end - start for start, end in ranges)
