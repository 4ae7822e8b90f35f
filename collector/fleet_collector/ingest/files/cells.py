"""Reading cells by the million. Plain numbers are converted in bulk, and other text only once."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import partial

from fleet_core.errors import InputError
from fleet_core.text import plural
from fleet_core.units import MINUTE
from fleet_cost.sheets import Sheet

_MAX_REMEMBERED = 50_000
MAX_AHEAD = 10 * MINUTE  # for a clock that is a little fast
_DIGITS = re.compile(r"(?:[0-9]{0,15}\n)*+")
_DECIMALS = re.compile(r"[0-9.\n]*")
_THREE_PLACES = re.compile(r"\.\d{3}\n")
_LOG_TIME = re.compile(r"(\d{4}/\d\d/\d\d \d\d:\d\d):([0-5]\d)\.(\d{3})")


class CellError(Exception):
    """A cell that cannot be read. Its arguments are the column, the cell and the cause."""


class Numbers(dict[str, float | None]):
    """The values of one column's cells. One above `high` is impossible, and reads as unknown."""

    def __init__(
        self, sheet: Sheet, column: str, *, high: float = math.inf, whole: bool = False
    ) -> None:
        super().__init__()
        self._sheet, self._column = sheet, column
        self._high, self._whole = high, whole
        self._unit = f" {sheet.header.units.get(column, '')}\n"
        number = partial(sheet.number, column)
        self._number = partial(number, whole=True) if whole else partial(number, high=math.inf)
        self._known = self._impossible = 0
        self._first_impossible = 0, ""

    def read(self, cells: Sequence[str], lines: Sequence[int]) -> Sequence[float | None]:
        """Return many cells' values."""
        values = self._convert(cells)
        self._known += len(values) - values.count(None)
        if max(filter(None, values), default=0) > self._high:
            for place, value in enumerate(values):
                if value and value > self._high:
                    if not self._impossible:
                        self._first_impossible = lines[place], cells[place]
                    self._impossible += 1
                    values[place] = None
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

    def _convert(self, cells: Sequence[str]) -> list[float | None]:
        """Convert all at once where each cell is plain digits or empty."""
        text = ("\n".join(cells) + "\n").replace(self._unit, "\n")
        plain = text.split("\n")[:-1]
        if len(plain) == len(cells) and self._is_plain(text):
            with suppress(ValueError):
                return [float(cell) if cell else None for cell in plain]
        return list(map(self.__getitem__, cells))

    def _is_plain(self, text: str) -> bool:
        """Tell whether float() reads some cells as the tolerant parser would."""
        if not (_DIGITS if self._whole else _DECIMALS).fullmatch(text):
            return False
        probe = "1.001" if _THREE_PLACES.search(text) else "1"
        try:
            return self[probe] == float(probe)
        except CellError:
            return False

    def __missing__(self, cell: str) -> float | None:
        if len(self) > _MAX_REMEMBERED:
            self.clear()
        try:
            value = self[cell] = self._number(cell)
        except InputError as error:
            raise CellError(self._column, cell, error) from None
        return value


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
        self.assumed_utc = False

    def read(self, cells: Sequence[str]) -> list[int]:
        """Return many cells' times."""
        return list(map(self.__getitem__, cells))

    def __missing__(self, cell: str) -> int:
        # No two rows of a log have the same time, but many have the same minute.
        if logged := _LOG_TIME.fullmatch(cell):
            try:
                return self[logged[1]] + int(logged[2] + logged[3])
            except CellError as error:
                raise CellError(self._column, cell, error.args[2]) from None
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
