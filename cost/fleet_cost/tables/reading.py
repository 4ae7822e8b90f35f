"""What the tables have in common: accelerator names, dates, and rows that contradict each other."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from fleet_core.errors import InputError
from fleet_core.labels import COLUMN_PREFIX, Labels, check_labels, label_key
from fleet_core.units import DAY, MINUTE, format_time
from fleet_cost.catalogue import Catalogue
from fleet_cost.chip_names import name_key, unbranded_key
from fleet_cost.sheets import PLAIN, Column, Layout, Row, Sheet, read_rows
from fleet_cost.terms import Dated

KeyT = TypeVar("KeyT", bound=Hashable)
ValueT = TypeVar("ValueT")

FROM_ALIASES = ("since", "start", "start_date", "valid_from", "effective_from", "effective_date")
FROM = Column("from", "date", aliases=FROM_ALIASES)
UNTIL = Column("until", "date", aliases=("to", "end", "end_date", "valid_to", "valid_until"))
HOST = Column("host", aliases=("hostname",))

_QUARTER_HOUR = 15 * MINUTE
_MAX_GAPS = 10


class TableLoader:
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
        self.families: set[str] = set()
        self.resource_ids: dict[str, set[str]] = {}
        self.label_keys: set[str] = set()
        self.warnings = warnings
        self._layouts = layouts

    def rows(self, path: Path | None, columns: Sequence[Column]) -> Iterator[Row]:
        """Yield a table's rows; there are none without a path."""
        money = any(column.kind == "money" for column in columns)
        layout = self._layouts.get(path, PLAIN)
        return read_rows(path, columns, self.warnings, self.currency if money else "", layout)

    def labelled_rows(
        self, path: Path | None, columns: Sequence[Column], key: Callable[[str], str] = label_key
    ) -> Iterator[tuple[Row, Labels]]:
        """Yield a table's rows, each with what its `label_KEY` columns hold."""
        names: dict[str, str] | None = None
        for row in self.rows(path, [*columns, Column(f"{COLUMN_PREFIX}*", key=key)]):
            if names is None:
                names = _label_columns(row.sheet, key)
                self.label_keys.update(names)
            yield row, tuple((k, text) for k, name in names.items() if (text := row.text(name)))

    def accelerator(self, row: Row, column: str = "accelerator") -> str:
        """Return a row's accelerator by its catalogue name, else as it was first spelt."""
        if not (name := row.scope(column)):
            return ""
        if chip := self.catalogue.find(name):
            return chip.name
        if not self.catalogue.variants(name):
            hint = self.catalogue.hint(name)
            row.warn(f"{name!r} is not in the catalogue, so only devices of that name match{hint}")
        name = self.names.setdefault(unbranded_key(name) or name_key(name), name)
        self.families.add(name)
        return name


def _label_columns(sheet: Sheet, key: Callable[[str], str]) -> dict[str, str]:
    """Return the names of a table's label columns, in order of key."""
    names = [name for name in sheet.header.places if name.startswith(COLUMN_PREFIX)]
    try:
        pairs = {name.removeprefix(COLUMN_PREFIX): name for name in names}
        return dict(sorted(check_labels(pairs, key).items()))
    except InputError as error:
        raise sheet.error(sheet.header.line, str(error)) from None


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

    def __init__(self, what: str, fix: str = "keep one") -> None:
        self._what, self._fix = what, fix
        self._rows: dict[KeyT, dict[int, tuple[Row, ValueT, set[int | None]]]] = {}

    def add(self, row: Row, key: KeyT, value: ValueT, dates: Dated | None = None) -> bool:
        """Record a row, and tell whether it is more than a repetition of an earlier one."""
        dates = dates or Dated()
        starts = self._rows.setdefault(key, {})
        first, said, ends = starts.setdefault(dates.since, (row, value, set()))
        if said != value:
            raise self._conflict(row, first, self._fix)
        new = dates.until not in ends
        ends.add(dates.until)
        return new

    def check_dates(self, reading: TableLoader) -> None:
        """Compare the rows that start at different times, once all are added.

        A row without an end gives way to a later one. A row with an end means that end.
        """
        gaps = []
        for starts in self._rows.values():
            reach, furthest = 0, None
            for since, (row, value, ends) in sorted(starts.items()):
                if furthest and since < reach and furthest[1] != value:
                    raise self._conflict(row, furthest[0], "end one where the other starts")
                if furthest and since == reach + DAY:
                    gaps.append(
                        f"{row.source}: a day lies between this row and line {furthest[0].line}, "
                        "as until is not included"
                    )
                if (until := max(end or 0 for end in ends)) > reach:
                    reach, furthest = until, (row, value)
        reading.warnings += gaps[:_MAX_GAPS]

    def _conflict(self, one: Row, other: Row, fix: str) -> InputError:
        earlier, later = sorted((one, other), key=lambda row: row.line)
        return later.error(f"conflicts with line {earlier.line} on {self._what}; {fix}")

    def values(self) -> dict[KeyT, ValueT]:
        """Return what an undated table says."""
        return {key: starts[0][1] for key, starts in self._rows.items()}
