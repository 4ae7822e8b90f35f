"""Streaming a CSV file's records, and reading its cells in the light of the whole file."""

import csv
import dataclasses
import gzip
import io
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Self, TypeVar

from fleet_core.decoding import decoded
from fleet_core.errors import InputError
from fleet_core.messages import MAX_LABEL_LENGTH
from fleet_cost.sheets.dates import day_first_in, parse_moment
from fleet_cost.sheets.header import Column, Records, find_header
from fleet_cost.sheets.layout import PLAIN, Layout
from fleet_cost.sheets.limits import ANY_SIZE, Limits
from fleet_cost.sheets.numbers import decimal_mark_of, is_unknown, parse_number

T = TypeVar("T")
BlockT = TypeVar("BlockT", bound=Sized)

_HEADER_WITHIN_LINES = 50
_HEADER_WITHIN_CHARACTERS = 1 << 18
_BLOCK_CHARACTERS = 1 << 20
_ENOUGH_PROOF = 200  # cells that show a file's habit
_MAX_WARNINGS = 50
_LARGEST = 1e15
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\ufeff]")


class Sheet:
    """A CSV file whose header has been found. It may be compressed with gzip.

    `text`, `number` and `moment` raise InputErrors that continue a sentence about the cell;
    `fault` makes the sentence.
    """

    def __init__(
        self,
        path: Path,
        columns: Sequence[Column],
        layout: Layout = PLAIN,
        *,
        name: str = "",
        header: str = "",
        to_csv: Callable[[str], str] | None = None,
        limits: Limits = ANY_SIZE,
    ) -> None:
        """`name` is for messages, and `header` stands in for one that the file lacks.

        `to_csv` rewrites each line of a file that is not quite a CSV.
        """
        self.layout = layout
        self._to_csv, self._limits = to_csv, limits
        self.path = path
        self.name = name or str(path)
        self.columns = {column.name: column for column in columns}
        self.warnings: list[str] = []
        self._raw: io.BufferedReader | None = None
        try:
            self.header = find_header(
                [header] if header else first_lines(path, layout), columns, layout
            )
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        if header:
            self.header = dataclasses.replace(self.header, line=0)
        if self.header.ignored:
            self.warn(f"columns not used: {', '.join(self.header.ignored)}")

    def warn(self, text: str, line: int | None = None) -> None:
        """Note something that the user should know, but that does not stop the reading."""
        warning = f"{self.name}: line {line}: {text}" if line else f"{self.name}: {text}"
        if warning not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(warning)

    def error(self, line: int, text: str) -> InputError:
        """Return an error about a line."""
        return InputError(f"{self.name}: line {line}: {text}")

    def fault(self, line: int, column: str, cell: str, cause: object) -> InputError:
        """Return an error about a cell."""
        shown = f" {cell.strip()[:60]!r}" if cell.strip() else ""
        return self.error(line, f"{column}{shown} {cause}")

    def position(self) -> int:
        """Return how many of the file's bytes `records` has read."""
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each record's line and cells, without blanks, comments, totals and more headers.

        A record may have fewer cells than the header.
        """
        return self.header.unfold(self._records(self._all_lines(track=True)))

    def blocks(self, split: Callable[[str, int], BlockT | None]) -> Iterator[BlockT | Records]:
        """Yield the same records many at a time, for a reader that can split plain lines faster.

        `split` gets some whole lines and the number of the first. It returns one record for each,
        or None to have an iterator of their records yielded instead.
        """
        lines = _Lines(self._pieces(_BLOCK_CHARACTERS, track=True), self.header.line)
        plain = not (self._to_csv or self.header.groups)
        for piece in lines.pieces:
            if plain and (block := split(piece, lines.number + 1)):
                lines.number += len(block)
                yield block
            else:
                yield self.header.unfold(self._records(self._split(piece, lines)))

    def starts_data(self, cell: str) -> bool:
        """Tell whether a line that starts with a cell is a record, whatever its other cells are."""
        first = cell.strip()
        heading = first.lstrip("\ufeff").casefold() == self.header.cells[0].strip().casefold()
        return not (
            not first or first.startswith(("#", "```")) or heading or _TOTAL.fullmatch(first)
        )

    def _records(self, lines: Records) -> Iterator[tuple[int, list[str]]]:
        width = self.header.width
        # Nearly every record of a long file starts with a digit or as a recent one did.
        ordinary: set[str] = set()
        for line, cells in lines:
            if not cells or not (cells[0][:1].isdigit() or cells[0] in ordinary):
                if not self._is_data(line, cells):
                    continue
                if len(ordinary) > 10_000:
                    ordinary.clear()
                if cells[0].strip():
                    ordinary.add(cells[0])
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise self.error(
                    line,
                    f"{len(cells)} cells under {width} column names; "
                    f"put quotes around a cell that contains {self.header.delimiter!r}",
                )
            yield line, cells

    def _is_data(self, line: int, cells: list[str]) -> bool:
        first = next(filter(None, map(str.strip, cells)), "")
        if not first or cells[0].lstrip().startswith(("# ", "```")):
            return False
        if cells[0].lstrip().startswith("#") and not first.endswith(("!", "?", "N/A")):
            self.warn("skipped, as it starts with #", line)
            return False
        if _TOTAL.fullmatch(first):
            self.warn("skipped, as it is a total", line)
            return False
        names = self.header.cells
        return first.lstrip("\ufeff").casefold() != names[0].strip().casefold() or (
            _folded(cells[1:]) != _folded(names[1:])
        )

    def _all_lines(self, *, track: bool = False) -> Iterator[tuple[int, list[str]]]:
        lines = _Lines(self._pieces(io.DEFAULT_BUFFER_SIZE, track=track), self.header.line)
        for piece in lines.pieces:
            yield from self._split(piece, lines)

    def _pieces(self, size: int, *, track: bool) -> Iterator[str]:
        """Yield the text below the header, in whole lines and about `size` characters at a time."""
        try:
            with open_text(self.path, self.layout, self._limits) as (raw, text):
                self._raw = raw if track else self._raw
                for _ in range(self.header.line):
                    text.readline()
                while piece := text.read(size) + text.readline():
                    yield piece
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def _split(self, piece: str, lines: "_Lines") -> Iterator[tuple[int, list[str]]]:
        """Yield the cells of a piece's lines, and of the next one's if a quote runs into it."""
        lines.waiting.extend(io.StringIO(piece))
        reader = csv.reader(
            map(self._to_csv, lines) if self._to_csv else lines,
            delimiter=self.header.delimiter,
            skipinitialspace=True,
            strict=True,
        )
        while lines.waiting:
            line = lines.number + 1
            try:
                yield line, next(reader)
            except csv.Error as error:
                raise self.error(line, f"a quote is unclosed or out of place ({error})") from None

    def _habits(
        self, kinds: tuple[str, ...], proof: Callable[[str], T | None], limit: int | None = None
    ) -> set[T]:
        names = [name for name, column in self.columns.items() if column.kind in kinds]
        places = [at for name, at in self.header.places.items() if name in names]
        records = islice(self.header.unfold(self._all_lines()), limit)
        found = (proof(cells[at]) for _, cells in records for at in places if at < len(cells))
        return set(islice((habit for habit in found if habit is not None), _ENOUGH_PROOF))

    @cached_property
    def _decimal_marks(self) -> set[str]:
        # Between commas a point is decimal unless the file shows otherwise, which it would do soon.
        limit = 20_000 if self.header.delimiter == "," else None
        return self._habits(("number", "money"), decimal_mark_of, limit)

    @cached_property
    def _day_first(self) -> bool | None:
        orders = self._habits(("date",), day_first_in)
        return orders.pop() if len(orders) == 1 else None

    def _decimal_mark(self, cell: str, whole: bool) -> str | None:
        if len(self._decimal_marks) == 1:
            return next(iter(self._decimal_marks))
        if self._decimal_marks:
            return None
        if self.header.delimiter == "," and ("." in cell or whole):
            return "."
        if whole and not cell.strip().endswith("000"):  # a count has no fraction
            return "," if "." in cell else "."
        return None

    def text(self, cell: str) -> str:
        """Return a label, on one line and in composed form."""
        text = " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).split())
        if len(text) > MAX_LABEL_LENGTH:
            raise InputError(f"is longer than {MAX_LABEL_LENGTH} characters; shorten it")
        return text

    def number(
        self,
        name: str,
        cell: str,
        *,
        currency: str = "",
        whole: bool = False,
        high: float = _LARGEST,
    ) -> float | None:
        """Return a number, in its column's unit, or None if it is unknown."""
        text = cell.strip()
        if is_unknown(text):
            return None
        column = self.columns[name]
        value = parse_number(
            text,
            lambda: self._decimal_mark(text, whole),
            units=column.units,
            header_unit=self.header.units.get(name, ""),
            currency=currency if column.kind == "money" else "",
        )
        if not (-high if column.signed else 0) <= value <= high:
            raise InputError(f"is {'too large' if abs(value) > high else 'negative'}; correct it")
        if whole and abs(value - round(value)) > 1e-9:
            raise InputError("is not a whole number; correct it")
        return round(value) if whole else value

    def moment(self, cell: str) -> datetime:
        """Return a date or time, naive if the cell states no offset."""
        return parse_moment(cell, lambda: self._day_first, self.layout)


class _Lines:
    """The lines of some pieces of text, and the number of the last one that was read."""

    def __init__(self, pieces: Iterator[str], number: int) -> None:
        self.pieces, self.number = pieces, number
        self.waiting: deque[str] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not self.waiting:
            self.waiting.extend(io.StringIO(next(self.pieces)))
        self.number += 1
        return self.waiting.popleft()


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells if cell.strip()]


def first_lines(path: Path, layout: Layout) -> list[str]:
    """Return the lines in which a header is looked for. An error does not name the file."""
    with open_text(path, layout) as (_, text):
        start = io.StringIO(text.read(_HEADER_WITHIN_CHARACTERS))
    return list(islice(start, _HEADER_WITHIN_LINES))


@contextmanager
def open_text(
    path: Path, layout: Layout, limits: Limits = ANY_SIZE
) -> Iterator[tuple[io.BufferedReader, IO[str]]]:
    """Yield a file's bytes, and its text once it is unpacked. An error does not name the file."""
    try:
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            if data.peek(4)[:4] in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise InputError("is a workbook or an archive; save the sheet as CSV")
            fix = layout.how_to_set("encoding", "NAME")
            with decoded(limits.on(data, path), path, layout.encoding, fix) as text:
                yield raw, text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"is damaged or cut short ({error}); copy it again") from None
    except OSError as error:
        raise InputError(error.strerror) from None
