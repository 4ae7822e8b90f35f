"""Sets of whole numbers, such as milliseconds or sequence numbers, kept as ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import Self

_START, _END = itemgetter(0), itemgetter(1)


class Ranges(list[tuple[int, int]]):
    """Half-open ranges, in order, that do not touch."""

    __slots__ = ()

    @classmethod
    def union(cls, ranges: Iterable[tuple[int, int]], bridge: float = 0) -> Self:
        """Join any ranges, across holes of up to `bridge`."""
        joined = cls()
        low = high = 0
        for start, end in sorted(ranges):
            if low < high and start <= high + bridge:
                if end > high:
                    high = end
                continue
            if low < high:
                joined.append((low, high))
            low, high = start, end
        if low < high:
            joined.append((low, high))
        return joined

    @property
    def size(self) -> int:
        """How many numbers the set holds."""
        return sum(end - start for start, end in self)

    def holds(self, number: float) -> bool:
        """Tell whether a number is in the set."""
        at = bisect_right(self, number, key=_END)
        return at < len(self) and self[at][0] <= number

    def add(self, start: int, end: int) -> None:
        """Include a range."""
        first, last = bisect_left(self, start, key=_END), bisect_right(self, end, key=_START)
        self[first:last] = self.union([*self[first:last], (start, end)])

    def take(self, start: int, end: int) -> Self:
        """Take a range out of the set, and return what the set held of it."""
        taken = self.clip(start, end)
        self[:] = self.minus(taken)
        return taken

    def clip(self, start: int, end: int) -> Self:
        """Return the part of the set inside a range."""
        first, last = bisect_right(self, start, key=_END), bisect_left(self, end, key=_START)
        inside = self[first:last] if start < end else ()
        return type(self)([(max(low, start), min(high, end)) for low, high in inside])

    def minus(self, other: "Ranges") -> Self:
        """Return what is in this set and not in another."""
        left = type(self)()
        for start, end in self:
            for low, high in other.clip(start, end):
                if low > start:
                    left.append((start, low))
                start = high
            if start < end:
                left.append((start, end))
        return left
