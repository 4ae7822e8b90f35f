"""Rows of numbers under integer keys, as numpy columns: their sums, and their stored form."""

import struct
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]
Columns = NDArray[np.float64]  # one row of the array for each field

# The numbers of keys and of columns, and the bytes in a value.
_HEADER = struct.Struct("<IHH")
_STORED, _COPY_OF = 1, 2


class Sheet(NamedTuple):
    """A row for each key. A sheet of amounts ends with a peak, of which the greatest counts."""

    keys: Keys
    columns: Columns

    @classmethod
    def of(cls, keys: Iterable[int], rows: Sequence[Sequence[float]], width: int) -> Self:
        """Return a sheet with some rows."""
        return cls(np.fromiter(keys, np.int64), columns_of(rows, width))

    def among(self, keys: Sequence[int] | Keys, *, invert: bool = False) -> "Sheet":
        """Return the rows that have some keys, or with `invert` the others."""
        kept = np.isin(self.keys, keys, invert=invert)
        return Sheet(self.keys[kept], self.columns[:, kept])


def columns_of(rows: Sequence[Sequence[float]], width: int) -> Columns:
    """Return the columns of some rows."""
    values = np.fromiter(chain.from_iterable(rows), np.float64, len(rows) * width)
    return values.reshape(len(rows), width).T


def histogram_sheet(entries: Iterable[tuple[int, int, int, int, bytes]]) -> Sheet:
    """Return the sums of rows of the `latency` table, with a column for each bucket."""
    rows = list(entries)
    width = (max((len(row[4]) for row in rows), default=0) + 7) // 8
    counts = np.frombuffer(b"".join([row[4].ljust(8 * width, b"\0") for row in rows]), "<u8")
    keys = np.array([row[1] << 32 | row[3] << 3 | row[2] for row in rows], np.int64)
    return merged(Sheet(keys, counts.reshape(len(rows), width).T.astype(np.float64)), peak=False)


def histogram_keys(keys: Keys) -> tuple[Keys, Keys, Keys]:
    """Return the account ids, metrics and bounds ids of a sheet of histograms."""
    return keys >> 32, keys & 7, keys >> 3 & 2**29 - 1


def total(sheets: Iterable[Sheet], width: int = 0, *, peak: bool) -> Sheet:
    """Return each key's sums in order of key, with at least `width` columns.

    With `peak`, the last column takes the greatest value instead.
    """
    # Neighbouring blocks mostly have the same keys, and those add up without any sorting.
    alike: dict[tuple[bytes, int], Sheet] = {}
    for sheet in sheets:
        layout = sheet.keys.tobytes(), len(sheet.columns)
        if (held := alike.get(layout)) is None:
            alike[layout] = Sheet(sheet.keys, sheet.columns.copy())
        else:
            _add(held.columns, sheet.columns, peak=peak)
    width = max([width, *(own for _, own in alike)])
    keys = np.concatenate([np.zeros(0, np.int64), *(sheet.keys for sheet in alike.values())])
    columns, at = np.zeros((width, len(keys))), 0
    for own, values in alike.values():
        columns[: len(values), at : at + len(own)] = values
        at += len(own)
    return merged(Sheet(keys, columns), peak=peak)


def _add(sums: Columns, more: Columns, *, peak: bool) -> None:
    if peak:
        np.maximum(sums[-1], more[-1], out=sums[-1])
        sums, more = sums[:-1], more[:-1]
    sums += more


def merged(sheet: Sheet, *, peak: bool) -> Sheet:
    """Return a sheet in which each key comes once, and in order."""
    if (sheet.keys[1:] > sheet.keys[:-1]).all():
        return sheet
    order = np.argsort(sheet.keys, kind="stable")
    keys, columns = sheet.keys[order], sheet.columns.take(order, axis=1)
    starts = np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1])))
    sums = np.add.reduceat(columns, starts, axis=1)
    if peak:
        sums[-1] = np.maximum.reduceat(columns[-1], starts)
    return Sheet(keys[starts], sums)


def pack(sheet: Sheet) -> bytes:
    """Return the header, a byte for each column that says how it is stored, keys and values.

    A column of zeros is left out, and so is a copy of an earlier one. Values take 4 bytes if that
    changes none, as with most counts.
    """
    places = np.where(sheet.columns.any(axis=1), _STORED, 0).astype(np.uint8)
    firsts: dict[bytes, int] = {}
    for at in np.flatnonzero(places[:-1]).tolist():  # the last may be a peak, which adds otherwise
        if (first := firsts.setdefault(sheet.columns[at].tobytes(), at)) < at:
            places[at] = _COPY_OF + first
    values = sheet.columns[places == _STORED].astype("<f8", copy=False)
    with np.errstate(over="ignore"):
        short = values.astype("<f4")
    packed = short if np.array_equal(short, values) else values
    header = _HEADER.pack(len(sheet.keys), len(sheet.columns), packed.itemsize)
    return b"".join((header, places.tobytes(), sheet.keys.astype("<i8").data, packed.tobytes()))


def unpack(bodies: Iterable[bytes], *, peak: bool) -> list[Sheet]:
    """Return sheets that add up to some packed ones. An empty body has no rows."""
    sums: dict[bytes, Columns] = {}
    for body in filter(None, bodies):
        count, width, size = _HEADER.unpack_from(body)
        start = _HEADER.size + width + 8 * count
        layout, stored = body[:start], body.count(_STORED, _HEADER.size, _HEADER.size + width)
        values = np.frombuffer(body, f"<f{size}", stored * count, start).reshape(stored, count)
        if (held := sums.get(layout)) is None:
            sums[layout] = values.astype(np.float64)
        else:
            _add(held, values, peak=peak and bool(body[_HEADER.size + width - 1]))
    sheets = []
    for layout, values in sums.items():
        count, width, _ = _HEADER.unpack_from(layout)
        columns = np.zeros((width, count))
        places = np.frombuffer(layout, np.uint8, width, _HEADER.size)
        columns[places == _STORED] = values
        columns[places >= _COPY_OF] = columns[places[places >= _COPY_OF] - _COPY_OF]
        sheets.append(Sheet(np.frombuffer(layout, "<i8", offset=_HEADER.size + width), columns))
    return sheets
