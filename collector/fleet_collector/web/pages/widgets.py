"""Charts and tables as data, for the macros of `ui.html`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from fleet_core import text
from fleet_core.errors import InputError

Row = Mapping[str, Any]
Values = Sequence[float | None]

PAGE_ROWS = 25

_WRITERS: dict[str, Callable[[float | None], str]] = {
    "percent": text.percent,
    "count": text.count,
    "watts": text.watts,
    "seconds": text.latency,
}


class ChartSeries(NamedTuple):
    """One line, or one layer of a stack. None is unknown, and leaves a gap."""

    name: str
    values: Values
    tone: str = ""  # a colour of app.css: busy, idle, unobserved, good, bad, quiet, or c1 to c8
    style: Literal["solid", "dashed", "points"] = "solid"


class Chart(NamedTuple):
    """Some series over time, or over another quantity."""

    title: str
    x: Sequence[float]  # ascending; Unix times, unless there is an `x_title`
    series: Sequence[ChartSeries]
    unit: str  # percent (of fractions), count, watts, seconds, or a currency's code
    zone: str = "UTC"
    stacked: bool = False  # as bars
    end: float | None = None  # if given, each value lasts from its x to the next, or to this
    x_title: str = ""

    @property
    def known(self) -> bool:
        """Whether there is anything to draw."""
        return any(value is not None for each in self.series for value in each.values)

    def spec(self) -> dict[str, Any]:
        """Return what `charts.js` draws. Figures are written here, as the CLI writes them."""
        write = _WRITERS.get(self.unit) or partial(text.money, currency=self.unit)
        series = [
            each._asdict() | {"tone": tone, "texts": [write(value) for value in each.values]}
            for each, tone in zip(self.series, self.tones, strict=True)
        ]
        columns = zip(*(each.values for each in self.series), strict=True)
        known = ([value for value in column if value is not None] for column in columns)
        totals = [write(sum(k)) if k else "unknown" for k in known] if self.stacked else None
        symbol = "" if self.unit in _WRITERS else text.money(0, self.unit).removesuffix("0.00")
        return self._asdict() | {"series": series, "totals": totals, "symbol": symbol}

    @property
    def tones(self) -> list[str]:
        """Each series' colour."""
        return [each.tone or f"c{n % 8 + 1}" for n, each in enumerate(self.series)]


class ListingColumn(NamedTuple):
    """A column of a table. One with no `write` holds names, which a search looks through."""

    key: str
    title: str
    write: Callable[[Any], str] | None = None
    link: Callable[[Any], str | None] | None = None  # from the row

    def text(self, row: Row) -> str:
        """Return a row's cell."""
        value = row.get(self.key)
        return self.write(value) if self.write else text.UNKNOWN if value is None else str(value)


class Listing(NamedTuple):
    """The rows of a table that are in view."""

    columns: Sequence[ListingColumn]
    rows: Sequence[Row]
    total: Row | None = None
    sort: str | None = None  # a key, after a minus if descending; None if it cannot be sorted
    found: int = 0  # rows on all pages
    page: int = 1
    whole: Sequence[Row] = ()  # those rows, for a download

    @property
    def pages(self) -> int:
        """How many pages there are."""
        return max(1, math.ceil(self.found / PAGE_ROWS))


def paged(
    columns: Sequence[ListingColumn],
    rows: Sequence[Row],
    *,
    sort: str = "",
    q: str = "",
    page: int = 1,
    total: Row | None = None,
) -> Listing:
    """Return a page of the rows that match `q`. The question needs these three parameters."""
    if words := q.casefold().split():
        names = [column for column in columns if not column.write]
        spelt = (" ".join(column.text(row) for column in names).casefold() for row in rows)
        rows = [row for row, name in zip(rows, spelt, strict=True) if all(w in name for w in words)]
    if key := sort.removeprefix("-"):
        if not all(isinstance(row.get(key, ()), str | int | float | None) for row in rows):
            raise InputError(f"sort: use one of {', '.join(column.key for column in columns)}")
        known = [row for row in rows if row[key] is not None]
        known.sort(key=lambda row: row[key], reverse=key != sort)
        rows = known + [row for row in rows if row[key] is None]
    whole = Listing(columns, rows, total, sort, len(rows), whole=rows)
    page = min(max(page, 1), whole.pages)
    return whole._replace(rows=rows[(page - 1) * PAGE_ROWS : page * PAGE_ROWS], page=page)
