"""A part of a page as a file."""

import io
from collections.abc import Sequence
from typing import Any

import msgspec

from fleet_collector.views.spreadsheet import write_rows
from fleet_collector.web.pages.widgets import Chart, Listing, Row
from fleet_collector.web.questions import Document
from fleet_core.text import UNKNOWN
from fleet_core.units import format_time, parse_zone


def as_json(result: Any) -> Document:
    """Return what a command prints with `--format json`."""
    return Document("application/json", msgspec.json.encode(result), [])


def is_tabular(part: Any) -> bool:
    """Tell whether a part is a table or some charts."""
    if isinstance(part, list):
        return all(isinstance(each, Chart) for each in part)
    return isinstance(part, Listing)


def as_csv(part: Listing | Sequence[Chart], shared: Row) -> Document:
    """Return every page of a table, or a row for each value of some charts, each with `shared`."""
    if isinstance(part, Listing):
        names = [column.key for column in part.columns]
        rows = [[None if row[n] == UNKNOWN else row[n] for n in names] for row in part.whole]
    else:
        names = ["chart", "series", "unit", "time", "value"]
        rows = [
            [chart.title, series.name, _unit(chart), format_time(x, parse_zone(chart.zone)), value]
            for chart in part
            for series in chart.series
            for x, value in zip(chart.x, series.values, strict=True)
        ]
    write_rows(out := io.StringIO(), [*names, *shared], ([*r, *shared.values()] for r in rows))
    return Document("text/csv", out.getvalue().encode(), [])


def _unit(chart: Chart) -> str:
    return {"percent": "fraction", "count": ""}.get(chart.unit, chart.unit)
