"""What the tables have in common: accelerator names, dates, and rows that contradict each other."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from fleet_core.units import DAY, MINUTE, format_time
from fleet_cost.catalogue import Catalogue
from fleet_cost.sheets import PLAIN, Column, Layout, Row, read_rows
from fleet_cost.terms import Dated

KeyT = TypeVar("KeyT", bound=Hashable)
ValueT = TypeVar("ValueT")

FROM_ALIASES = ("since", "start", "start_date", "valid_from", "effective_from", "effective_date")
FROM = Column("from", "date", aliases=FROM_ALIASES)
UNTIL = Column("until", "date", aliases=("to", "end", "end_date", "valid_to", "valid_until"))
HOST = Column("host", aliases=("hostname",))

_QUARTER_HOUR = 15 * MINUTE


class Reading:
    """One reading of all the tables."""

    def __init__(
        self,
        catalogue: Catalogue,
        currency: str,
        warnings: list[str],
        layouts: Mapping[Path | None, Layout],
    ) -> None:
        self.catalogue = catalogue
        self.currency = currency
        self.names = catalogue.names()
        self._warnings = warnings
        self._layouts = layouts

    def rows(self, path: Path | None, columns: Sequence[Column]) -> Iterator[Row]:
        """Yield a table's rows; there are none without a path."""
        money = any(column.kind == "money" for column in columns)
        layout = self._layouts.get(path, PLAIN)
        return read_rows(path, columns, self._warnings, self.currency if money else "", layout)

    def accelerator(self, row: Row) -> str:
        """Return a row's accelerator by its catalogue name, else as it was first spelt."""
        if not (name := row.scope("accelerator")):
            return ""
        chip = self.catalogue.find(name)
        if chip is None:
            hint = self.catalogue.hint(name)
            row.warn(f"{name!r} is not in the catalogue, so only that exact name matches{hint}")
        return self.names.setdefault(name.casefold(), chip.name if chip else name)


def read_dates(row: Row) -> Dated:
    """Return a row's `from` and `until`."""
    since, until = _edge(row, "from") or 0, _edge(row, "until")
    if until is not None and until <= since:
        raise row.fault("until", "is not after from; it is the first day that is not included")
    return Dated(since=since, until=until)


def _edge(row: Row, name: str) -> int | None:
    time = row.time(name)
    if time is not None and time % _QUARTER_HOUR:
        time += -time % _QUARTER_HOUR
        row.warn(f"pricing is by the quarter hour, so {name} takes effect at {format_time(time)}")
    return time


class Register(Generic[KeyT, ValueT]):
    """Catches rows that say different things about one subject at one time."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._rows: dict[KeyT, list[tuple[int, Dated, ValueT]]] = {}

    def add(self, row: Row, key: KeyT, value: ValueT, dates: Dated | None = None) -> bool:
        """Record a row, and tell whether it is more than a repetition of an earlier one."""
        dates = dates or Dated()
        earlier = self._rows.setdefault(key, [])
        for line, other_dates, other in earlier:
            if (other_dates, other) == (dates, value):
                return False
            first, second = sorted((other_dates, dates), key=lambda each: each.since)
            # A row without an end gives way to a later one. A row with an end means that end.
            clash = first.since == second.since or (first.until or 0) > second.since
            if clash and other != value:
                fix = (
                    "end one where the other starts" if first.since != second.since else "keep one"
                )
                raise row.error(f"conflicts with line {line} on {self._what}; {fix}")
            if first.until == second.since - DAY:
                row.warn(f"a day lies between this row and line {line}, as until is not included")
        earlier.append((row.line, dates, value))
        return True

    def values(self) -> dict[KeyT, ValueT]:
        """Return what an undated table says."""
        return {key: rows[0][2] for key, rows in self._rows.items()}
