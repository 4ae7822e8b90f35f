"""Reading cells by the million. Plain numbers are converted in bulk, and other text only once."""

import math
import re
from datetime import UTC, datetime, tzinfo
from functools import cache, partial

import numpy as np

from fleet_collector.ingest.files.blocks import CellError, Cells, Lookup
from fleet_core.errors import InputError
from fleet_core.text import plural
from fleet_core.units import MINUTE
from fleet_cost.columns import Flags, Floats, Ints
from fleet_cost.sheets import Sheet

_MAX_REMEMBERED = 50_000
MAX_AHEAD = 10 * MINUTE  # for a clock that is a little fast
_UNIT = re.compile(r"[0-9.,]+( ?[A-Za-z%]{1,8})")
_LONGEST_NUMBER = 24
_EXACT_DIGITS = 15  # a float holds any integer of so many, and one division then rounds correctly
_POWERS_OF_TEN = 10.0 ** np.arange(256)
# The lowest and the highest byte in each place of a log's time.
_LOG_TIME = np.frombuffer(b"0000/00/00 00:00:00.000" + b"9999/99/99 99:99:59.999", np.uint8)
_LOG_LOW, _LOG_HIGH = _LOG_TIME.reshape(2, -1, 1)
_LOG_SECONDS = len(":00.000")
_LOG_MS = np.array([10_000, 1000, 0, 100, 10, 1])


class Numbers:
    """The values of one column's cells. One above `high` is impossible, and reads as unknown."""

    def __init__(
        self, sheet: Sheet, column: str, *, high: float = math.inf, whole: bool = False
    ) -> None:
        self._sheet, self._column = sheet, column
        self._high, self._whole = high, whole
        number = partial(sheet.number, column)
        self._number = partial(number, whole=True) if whole else partial(number, high=math.inf)
        self._others = Lookup(self._read_one)
        self._probe = cache(self._read_or_unknown)
        self._known = self._impossible = 0
        self._first_impossible = 0, ""

    def read(self, cells: Cells, lines: Ints) -> Floats:
        """Return many cells' values, with NaN for unknown."""
        values, plain = self._read_plain(cells)
        if len(others := np.flatnonzero(~plain)):
            values[others] = self._others.of([cells], others)
        self._known += int(np.count_nonzero(~np.isnan(values)))
        if len(impossible := np.flatnonzero(values > self._high)):
            if not self._impossible:
                self._first_impossible = int(lines[impossible[0]]), cells.text(impossible[0])
            self._impossible += len(impossible)
            values[impossible] = math.nan
        return values

    def finish(self) -> None:
        """Warn of impossible readings, or raise InputError if most were."""
        line, cell = self._first_impossible
        cause = f"is above {self._high:,.0f}"
        if self._impossible * 2 > self._known:
            cause += ", as most of its column is; correct it, or state the unit in its heading"
            raise self._sheet.fault(line, self._column, cell, cause)
        if self._impossible:
            left = plural(self._impossible, "impossible reading")
            self._sheet.warn(f"{self._column} {cell.strip()[:60]!r} {cause}; {left} left out", line)

    def _read_plain(self, cells: Cells) -> tuple[Floats, Flags]:
        """Read the cells that are empty, or digits with at most one mark. Tell which they are."""
        ends, factor = self._without_unit(cells)
        lengths = np.minimum(ends - cells.starts, 255).astype(np.uint8)
        width = int(np.clip(lengths.max(), 1, _LONGEST_NUMBER))
        byte = cells.bytes_at(ends - width, width).T.copy()  # aligned on the right
        after = np.arange(width - 1, -1, -1, dtype=np.uint8)[:, None]
        byte *= after < lengths
        digit = byte - np.uint8(ord("0"))
        is_digit, is_comma = digit < 10, byte == ord(",")
        is_mark = is_comma | (byte == ord("."))
        digits, marks = is_digit.sum(0, np.uint8), is_mark.sum(0, np.uint8)
        plain = (digits + marks == lengths) & (digits > 0)
        digit *= is_digit
        values = digit[0].astype(float)
        for scale, each in zip(10 - is_mark[1:] * np.uint8(9), digit[1:], strict=True):
            values *= scale
            values += each
        if marks.any():
            places, commas = (is_mark * after).sum(0, np.uint8), is_comma.any(0)
            values /= _POWERS_OF_TEN.take(places)
            plain &= marks == (places > 0)
            # Three digits after a mark may be thousands, and the rest of the file decides.
            if (doubtful := plain & (places == 3)).any():
                decimal = not self._whole and self._probe("1.001") == 1.001 * self._probe("1")
                plain &= ~(doubtful & (commas | (not decimal)))
        if self._whole:
            plain &= (digits <= _EXACT_DIGITS) & (values == np.rint(values)) & (factor == 1)
        elif len(long := np.flatnonzero(plain & (digits > _EXACT_DIGITS))):
            padded = np.where(is_mark[:, long], np.uint8(ord(".")), digit[:, long] + ord("0"))
            values[long] = padded.T.copy().view(f"S{width}").ravel().astype(float)
        values *= factor
        plain &= ~np.isnan(values)
        if (empty := cells.ends == cells.starts).any():
            values[empty] = math.nan
        return values, plain | empty

    def _without_unit(self, cells: Cells) -> tuple[Ints, Floats | float]:
        """Return where cells end without the first unit among them, and what each is worth."""
        if (worded := cells.byte_at(cells.ends - 1) - np.uint8(ord("0")) > 9).any():
            worded &= cells.byte_at(cells.starts) - np.uint8(ord("0")) < 10
            worded &= cells.ends > cells.starts
        if not (worded.any() and (found := _UNIT.fullmatch(cells.text(int(worded.argmax()))))):
            return cells.ends, self._probe("1")
        unit, size = found[1], len(found[1])
        has = cells.ends - cells.starts > size
        for back, byte in enumerate(reversed(unit.encode()), 1):
            has &= cells.byte_at(cells.ends - back) == byte
        return cells.ends - size * has, np.where(has, self._probe(f"1{unit}"), self._probe("1"))

    def _read_or_unknown(self, cell: str) -> float:
        try:
            return self._read_one(cell)
        except CellError:
            return math.nan

    def _read_one(self, cell: str) -> float:
        try:
            value = self._number(cell)
        except InputError as error:
            raise CellError(self._column, cell, error) from None
        return math.nan if value is None else value


class Times(dict[str, int]):
    """The Unix milliseconds of one column's cells."""

    def __init__(
        self, sheet: Sheet, column: str, zone: tzinfo | None, *, now: float, in_order: bool
    ) -> None:
        super().__init__()
        self._sheet, self._column, self._zone = sheet, column, zone
        self._latest_allowed = now + MAX_AHEAD
        self._in_order = in_order
        self._previous = -math.inf
        self._all = Lookup(self.__getitem__)
        self.assumed_utc = False

    def read(self, cells: Cells) -> Ints:
        """Return many cells' times."""
        minutes, rest_ms = _to_the_minute(cells)
        rows = np.flatnonzero(minutes.changes())
        try:
            times = (
                self._in_turn(minutes, rows) if self._in_order else self._all.of([minutes], rows)
            )
        except CellError as error:
            error.args = (self._column, cells.text(error.row), error.args[2])
            raise
        return np.repeat(times.astype(np.int64), np.diff(rows, append=len(cells.starts))) + rest_ms

    def _in_turn(self, cells: Cells, rows: Ints) -> Floats:
        """Read some cells of a log, in which a time can depend on the one before."""
        times = np.empty(len(rows))
        for at, row in enumerate(rows.tolist()):
            try:
                times[at] = self[cells.text(row)]
            except CellError as error:
                error.row = row
                raise
        return times

    def __missing__(self, cell: str) -> int:
        try:
            moment = self._sheet.moment(cell)
            seconds, repeats = self._place(moment)
        except InputError as error:
            raise CellError(self._column, cell, error) from None
        if seconds > self._latest_allowed:
            cause = "is in the future; correct it, or pass --tz if times are local"
            raise CellError(self._column, cell, cause)
        self._previous = seconds
        if len(self) > _MAX_REMEMBERED:
            self.clear()
        if not repeats:
            self[cell] = round(seconds * 1000)
        return round(seconds * 1000)

    def _place(self, moment: datetime) -> tuple[float, bool]:
        """Return a time's Unix seconds, and whether the same wall time comes twice."""
        if moment.tzinfo:
            return moment.timestamp(), False
        if self._zone is None:
            self.assumed_utc = True
            return moment.replace(tzinfo=UTC).timestamp(), False
        first = moment.replace(tzinfo=self._zone).timestamp()
        second = moment.replace(tzinfo=self._zone, fold=1).timestamp()
        if first == second:
            return first, False
        if first > second:
            raise InputError(f"never happened in {self._zone}, as clocks went forward; check --tz")
        if not self._in_order:
            raise InputError(
                f"happened twice in {self._zone}, as clocks went back; write times with an offset"
            )
        # A log is written in order, so the hour is in its second run once the time steps back.
        return (first if first >= self._previous - MINUTE else second), True


def _to_the_minute(cells: Cells) -> tuple[Cells, Ints | int]:
    """Take the seconds off a log's times, of which no two are the same. Return those in ms."""
    if not (logged := cells.ends - cells.starts == len(_LOG_LOW)).any():
        return cells, 0
    above = cells.bytes_at(cells.starts, len(_LOG_LOW)).T.copy() - _LOG_LOW
    logged &= (above <= _LOG_HIGH - _LOG_LOW).all(0)
    rest_ms = _LOG_MS @ above[-len(_LOG_MS) :] * logged
    return cells._replace(ends=cells.ends - _LOG_SECONDS * logged), rest_ms
