"""Usage and Amounts for a run of periods, as a matrix with a row for each period and key."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, Self, TypeVar

import numpy as np
from msgspec import Struct

from fleet_cost.columns import Flags, Floats, Ints, add_by, integers
from fleet_cost.quantities import Quantities, RowT

KeyT = TypeVar("KeyT", bound=Hashable)


class PeriodRows(Struct, Generic[KeyT], eq=False):
    """Rows of quantities, each in a period and under a key, such as a Series or an Account."""

    keys: list[KeyT]  # one may be listed twice
    period: Ints  # each row's place in the run
    key: Ints  # and in `keys`
    values: Floats

    @classmethod
    def of(cls, kind: type[Quantities], rows: Iterable[tuple[int, KeyT, Sequence[float]]]) -> Self:
        """Return some rows, each with its period and its key, as columns."""
        periods, keys, values = list(zip(*rows, strict=True)) or [(), (), ()]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        matrix = np.array(values, float).reshape(-1, len(kind._fields))
        return cls(list(places), integers(periods), integers([places[key] for key in keys]), matrix)

    def rows(self, kind: type[RowT]) -> Iterator[tuple[int, KeyT, RowT]]:
        """Yield each row with its period and its key."""
        keys = map(self.keys.__getitem__, self.key.tolist())
        return zip(self.period.tolist(), keys, as_rows(kind, self.values), strict=True)

    def only(self, rows: Ints | Flags) -> Self:
        """Return some of the rows."""
        return type(self)(self.keys, self.period[rows], self.key[rows], self.values[rows])

    def plus(self, other: Self) -> Self:
        """Return these rows and then some others."""
        if not (len(self.key) and len(other.key)):
            return self if len(self.key) else other
        return type(self)(
            self.keys + other.keys,
            np.concatenate((self.period, other.period)),
            np.concatenate((self.key, other.key + len(self.keys))),
            np.concatenate((self.values, other.values)),
        )

    def ranked(self) -> Self:
        """Return the same rows with each key listed once, in ascending order.

        Sums then round alike, whichever other periods are in the run.
        """
        keys = sorted(set(self.keys))  # type: ignore[type-var]
        places = {key: place for place, key in enumerate(keys)}
        key = integers([places[each] for each in self.keys])[self.key]
        return type(self)(keys, self.period, key, self.values)

    def merged(self) -> Self:
        """Return one row for each period and key, in that order."""
        if len(self.key) < 2:
            return self
        ranked = self.ranked()
        first, sums = add_by(self.values, self.period, ranked.key)
        return type(self)(ranked.keys, self.period[first], ranked.key[first], sums)


def as_rows(kind: type[RowT], matrix: Floats) -> Iterator[RowT]:
    """Yield the rows of a matrix, with their counts as integers."""
    columns = [
        map(round, column) if isinstance(default, int) else column
        for default, column in zip(kind(), matrix.T.tolist(), strict=True)
    ]
    return map(kind._make, zip(*columns, strict=True))
