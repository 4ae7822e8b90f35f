"""Reading a small table row by row, with errors that name the line and the column."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path
from typing import TypeVar

from fleet_core.errors import InputError
from fleet_cost.sheets.header import Column
from fleet_cost.sheets.layout import PLAIN, Layout
from fleet_cost.sheets.limits import TABLE
from fleet_cost.sheets.numbers import check_currency
from fleet_cost.sheets.sheet import Sheet

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """One record. A column that the file lacks reads as empty."""

    sheet: Sheet
    line: int
    cells: list[str]
    currency: str

    @property
    def source(self) -> str:
        """Where the row is, for showing beside what it led to."""
        return f"{self.sheet.path.name} line {self.line}"

    def cell(self, name: str) -> str:
        """Return a cell as it was written."""
        place = self.sheet.header.places.get(name, len(self.cells))
        return self.cells[place].strip() if place < len(self.cells) else ""

    def error(self, text: str) -> InputError:
        """Return an error about the row."""
        return self.sheet.error(self.line, text)

    def fault(self, name: str, cause: object) -> InputError:
        """Return an error about one cell."""
        return self.sheet.fault(self.line, name, self.cell(name), cause)

    def warn(self, text: str) -> None:
        """Note a doubt about the row."""
        self.sheet.warn(text, self.line)

    def _read(self, name: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(self.cell(name))
        except InputError as error:
            raise self.fault(name, error) from None

    def need(self, name: str, read: Callable[[str], T | None]) -> T:
        """Return what one of the other methods reads from a cell that must have a value."""
        value = read(name)
        if value is None or value == "":
            raise self.fault(name, "has no value; fill it in, or remove the row")
        return value

    def text(self, name: str) -> str:
        """Return a label."""
        return self._read(name, self.sheet.text)

    def scope(self, name: str) -> str:
        """Return a label that selects, where `*` like an empty cell means any."""
        text = self.text(name)
        if "*" in text and text != "*":
            raise self.fault(name, "is a pattern; write one row for each name, or * for all")
        return text.strip("*")

    def number(self, name: str, *, low: float = 0, high: float = math.inf) -> float | None:
        """Return a number or an amount of money."""
        value = self._read(name, lambda cell: self.sheet.number(name, cell, currency=self.currency))
        if value is not None and not low <= value <= high:
            bound = f"at least {low:g}" if value < low else f"at most {high:g}"
            raise self.fault(name, f"is out of range; it must be {bound}")
        return value

    def count(self, name: str) -> int | None:
        """Return a whole number."""
        value = self._read(name, lambda cell: self.sheet.number(name, cell, whole=True))
        return None if value is None else int(value)

    def time(self, name: str) -> int | None:
        """Return Unix seconds. A date is midnight UTC."""
        if not self.cell(name):
            return None
        moment = self._read(name, self.sheet.moment)
        return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())

    def choice(self, name: str, choices: Mapping[T, Sequence[str]]) -> T | None:
        """Return the choice that a cell names, by itself or by one of its other spellings."""
        if not (text := self.text(name)):
            return None
        for choice, others in choices.items():
            if _letters(text) in map(_letters, (str(choice), *others)):
                return choice
        raise self.fault(name, f"is not one of {', '.join(map(str, choices))}")


def _letters(text: str) -> str:
    return re.sub(r"[\s_/-]+|^per\b", "", text.casefold())


def read_rows(
    path: Path | None,
    columns: Sequence[Column],
    warnings: list[str],
    currency: str = "",
    layout: Layout = PLAIN,
) -> Iterator[Row]:
    """Yield a table's rows, then add its warnings to `warnings`.

    A table of money is given its `currency`, and may have a column of that name.
    """
    if path is None:
        return
    columns = [*columns, Column("currency")] if currency else columns
    sheet = Sheet(path, columns, layout, limits=TABLE)
    for line, cells in sheet.records():
        row = Row(sheet, line, cells, currency)
        if stated := row.text("currency"):
            try:
                check_currency(stated, currency)
            except InputError as error:
                raise row.error(f"the row {error}") from None
        yield row
    warnings.extend(sheet.warnings)
