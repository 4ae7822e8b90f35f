"""Tables that keep a column to an array, for work on many rows at once."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Columns(Struct, eq=False):
    """Arrays of one length. A subclass names them."""

    def __len__(self) -> int:
        return len(astuple(self)[0])

    def __getitem__(self, rows: slice | Ints | Flags) -> Self:
        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return type(self)(*[column[rows] for column in astuple(self)])

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of one table or more, in order."""
        if len(filled := [table for table in tables if len(table)] or tables[:1]) == 1:
            return filled[0]
        return cls(*map(np.concatenate, zip(*map(astuple, filled), strict=True)))


def integers(values: Sequence[int | Sequence[int]]) -> Ints:
    """Return an array that can be used as an index, even if it is empty."""
    return np.array(values, np.int64)


def run_starts(*keys: NDArray[Any]) -> Flags:
    """Mark the first row, and each that differs from the row before it in some key."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def by_key(key: Ints) -> Ints:
    """Return the order of rows by a key, which keeps that of rows with the same one."""
    if len(key) > 1000 and (span := np.ptp(key)) < 2**16:  # numpy sorts these in linear time
        key = (key - key.min()).astype(np.min_scalar_type(span))
    return np.argsort(key, kind="stable")


def groups(*keys: Ints) -> tuple[Ints, Ints]:
    """Number the distinct keys in ascending order. Return the first row of each, and each row's.

    The product of the keys' ranges must fit in 63 bits.
    """
    if len(key := keys[0]) < 2:
        return np.zeros(len(key), np.int64), np.zeros(len(key), np.int64)
    for other in keys[1:]:
        low = other.min()
        key = (key - key.min()) * (other.max() - low + 1) + (other - low)
    # Rows often come in runs of one key, which need sorting only once.
    is_head = run_starts(key)
    heads = np.flatnonzero(is_head)
    order = by_key(key[heads])
    fresh, numbers = run_starts(key[heads[order]]), np.empty(len(heads), np.int64)
    numbers[order] = fresh.cumsum() - 1
    return heads[order[fresh]], numbers.take(is_head.cumsum() - 1)


def repeated(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each row some number of times. Return each copy's row, and which copy of it it is."""
    if (counts == 1).all():
        return np.arange(len(counts)), counts - 1
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def add_by(rows: Floats, *keys: Ints) -> tuple[Ints, Floats]:
    """Sum quantities by their keys. Return the first row of each key, in order, and the sums.

    The last quantity is a peak, of which the greatest counts.
    """
    order = np.lexsort(keys[::-1])
    firsts = np.flatnonzero(run_starts(*(key[order] for key in keys)))
    if len(firsts) == len(order):
        return order, rows[order]
    sums = np.add.reduceat(rows[order], firsts)
    sums[:, -1] = np.maximum.reduceat(rows[order, -1], firsts)
    return order[firsts], sums
