"""Finding the rows that are in effect at a time, without reading them all."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import groupby
from typing import Generic, TypeVar

from fleet_cost.terms import Dated

DatedT = TypeVar("DatedT", bound=Dated)


class DatedIndex(Generic[DatedT]):
    """Dated rows by a key."""

    def __init__(self, rows: Iterable[DatedT], key: Callable[[DatedT], Hashable]) -> None:
        # Each row's start, its number, itself, and where the last earlier row that outlasts it is.
        self._rows: dict[Hashable, list[tuple[int, int, DatedT, int]]] = defaultdict(list)
        for number, row in sorted(enumerate(rows), key=lambda pair: (pair[1].since, -pair[0])):
            earlier = self._rows[key(row)]
            at = len(earlier) - 1
            while at >= 0 and (earlier[at][2].until or math.inf) <= (row.until or math.inf):
                at = earlier[at][3]
            earlier.append((row.since, number, row, at))

    def holding(self, key: Hashable, time: float) -> Iterator[tuple[int, DatedT]]:
        """Yield a key's rows in effect, with their numbers: the latest to start first."""
        rows = self._rows.get(key, ())
        at = bisect.bisect_left(rows, (time, math.inf)) - 1
        while at >= 0:
            _, number, row, outlasting = rows[at]
            if row.holds(time):
                yield number, row
                at -= 1
            else:
                at = outlasting

    def latest(self, keys: Iterable[Hashable], time: float) -> list[DatedT]:
        """Return the rows in effect that started last, under the first key that has any."""
        for key in keys:
            if key in self._rows:
                rows = (row for _, row in self.holding(key, time))
                for _, together in groupby(rows, lambda row: row.since):
                    return list(together)
        return []
