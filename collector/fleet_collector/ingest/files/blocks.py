"""Many lines of a file as columns of cells, without an object for each cell."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fleet_cost.columns import Flags, Floats, Ints, integers, run_starts
from fleet_cost.sheets import Sheet

Bytes = NDArray[np.uint8]

WIDEST = 128  # bytes of a cell that are read at once. So many lie before and after all cells.
_MARGIN = b"\xff" * WIDEST  # UTF-8 never has this byte
_MOST_INDENT = 32
_MOST_EMPTY_CELLS = 32  # at the end of a line
_LONGEST_LINE = 100_000
_MAX_REMEMBERED = 200_000


class Cells(NamedTuple):
    """One column's cells, as places in some UTF-8."""

    data: bytes
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        """Return some cells."""
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        edges = np.cumsum([WIDEST, *map(len, encoded)])
        return cls(b"".join([_MARGIN, *encoded, _MARGIN]), edges[:-1], edges[1:])

    def only(self, rows: slice | Ints) -> Self:
        """Return some of the cells."""
        return type(self)(self.data, self.starts[rows], self.ends[rows])

    def text(self, row: int) -> str:
        """Return one cell."""
        return self.data[self.starts[row] : self.ends[row]].decode(errors="surrogatepass")

    def bytes_at(self, places: Ints, width: int) -> Bytes:
        """Return a row of bytes for each place."""
        windows = np.ndarray((len(self.data) - width + 1,), f"V{width}", self.data, strides=(1,))
        return windows[places].view(np.uint8).reshape(-1, width)

    def byte_at(self, places: Ints) -> Bytes:
        """Return one byte for each place."""
        return np.frombuffer(self.data, np.uint8).take(places)

    def words(self) -> NDArray[np.uint64]:
        """Return a row for each cell that tells its first WIDEST bytes from any others."""
        lengths = np.minimum(self.ends - self.starts, WIDEST)
        width = max(8, -(-int(lengths.max()) // 8) * 8)
        words = self.bytes_at(self.starts, width).view(np.uint64)
        words |= _filling(width).take(lengths, 0)
        return words

    def changes(self) -> Flags:
        """Mark the first cell, and each that may differ from the one before."""
        return run_starts(*self.words().T) | (self.ends - self.starts >= WIDEST)


@cache
def _filling(width: int) -> NDArray[np.uint64]:
    """Return for each length the words that set all bytes after it."""
    return (np.triu(np.ones((width + 1, width), np.uint8)) * np.uint8(255)).view(np.uint64)


class Block:
    """Some records: their lines, and their cells by the name of the column."""

    def __init__(self, lines: Ints, cells: Mapping[str, Cells]) -> None:
        self.lines, self.cells = lines, cells

    def __len__(self) -> int:
        return len(self.lines)

    @classmethod
    def of(cls, sheet: Sheet, records: Sequence[tuple[int, list[str]]]) -> Self:
        """Return some of a sheet's records, which must have all of their cells."""
        lines, rows = zip(*records, strict=True)
        table, places = list(zip(*rows, strict=False)), sheet.header.places
        return cls(integers(lines), {name: Cells.of(table[at]) for name, at in places.items()})

    @classmethod
    def split(cls, sheet: Sheet, text: str, line: int) -> Self | None:
        """Return the records of some lines as `Sheet.records` would, or None unless all are plain.

        A plain line has as many cells as the others, and any quotes are around whole cells.
        """
        header, encoded = sheet.header, text.encode(errors="surrogatepass")
        data = b"".join((_MARGIN, encoded, b"" if text.endswith("\n") else b"\n", _MARGIN))
        if not (found := _cells_in(data, header.delimiter, header.width)):
            return None
        starts, ends = found
        first = Cells(data, starts[0], ends[0])
        worded = first.byte_at(first.starts) - np.uint8(ord("0")) > 9
        if worded.any() and not Lookup(sheet.starts_data).of([first]).all():
            return None
        cells = {name: Cells(data, starts[at], ends[at]) for name, at in header.places.items()}
        return cls(np.arange(line, line + starts.shape[1]), cells)

    def before(self, row: int) -> Self:
        """Return the first records."""
        cells = {name: each.only(slice(row)) for name, each in self.cells.items()}
        return type(self)(self.lines[:row], cells)


def _cells_in(data: bytes, delimiter: str, width: int) -> tuple[Ints, Ints] | None:
    """Return where each cell starts and ends, by column and line, if all lines are plain."""
    if not delimiter.isascii() or delimiter in ' "':
        return None
    byte = np.frombuffer(data, np.uint8)
    newlines = byte == ord("\n")
    marks, count = np.flatnonzero(newlines | (byte == ord(delimiter))), np.count_nonzero(newlines)
    columns, uneven = divmod(len(marks), count)
    if uneven or not width <= columns <= width + _MOST_EMPTY_CELLS:
        return None
    if not newlines[marks[columns - 1 :: columns]].all():
        return None
    ends = marks.reshape(count, columns).T.copy()
    starts = np.empty_like(ends)
    starts[0, 0], starts[0, 1:], starts[1:] = WIDEST, ends[-1, :-1] + 1, ends[:-1] + 1
    if (ends[-1] - starts[0]).max() > _LONGEST_LINE:
        return None
    for indent in range(_MOST_INDENT + 1) if b" " in data else ():
        if not (spaces := byte.take(starts) == ord(" ")).any():
            break
        if indent == _MOST_INDENT:
            return None
        starts += spaces
    if b'"' in data:
        quoted = (byte[starts] == ord('"')) & (byte[ends - 1] == ord('"')) & (ends - starts > 1)
        if 2 * np.count_nonzero(quoted) != data.count(b'"'):
            return None
        starts, ends = starts + quoted, ends - quoted
    return None if (ends[width:] > starts[width:]).any() else (starts, ends)


class CellError(Exception):
    """A cell that cannot be read. Its arguments are the column, the cell and the cause."""

    row = 0  # in its block


class Lookup:
    """Gives rows a number that depends on some of their cells, and works out each only once."""

    def __init__(self, number_of: Callable[..., float]) -> None:
        self._number_of = number_of
        self._known: dict[tuple[int, ...], dict[Hashable, float]] = {}  # by the columns' widths

    def of(self, columns: Sequence[Cells], rows: Ints | None = None) -> Floats:
        """Return the numbers of all rows, or of some."""
        if rows is not None:
            columns = [cells.only(rows) for cells in columns]
        if sum(map(len, self._known.values())) > _MAX_REMEMBERED:
            self._known.clear()
        words = [cells.words() for cells in columns]
        known = self._known.setdefault(tuple(each.shape[1] for each in words), {})
        joined = np.hstack(words)
        keys: list[Any] = joined.view(f"V{joined.shape[1] * 8}").ravel().tolist()
        for cells, each in zip(columns, words, strict=True):
            if each.shape[1] * 8 == WIDEST:
                for row in np.flatnonzero(cells.ends - cells.starts > WIDEST).tolist():
                    keys[row] = tuple(other.text(row) for other in columns)
        numbers = np.fromiter(map(known.get, keys, repeat(-np.inf)), float, len(keys))
        if new := np.flatnonzero(numbers == -np.inf).tolist():
            for row in new:
                if keys[row] not in known:
                    try:
                        known[keys[row]] = self._number_of(*[each.text(row) for each in columns])
                    except CellError as error:
                        error.row = row if rows is None else int(rows[row])
                        raise
            numbers[new] = [known[keys[row]] for row in new]
        return numbers
