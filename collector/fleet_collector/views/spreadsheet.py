"""CSV that a spreadsheet opens without running any of it."""

import csv
from collections.abc import Iterable
from decimal import Decimal
from typing import TextIO

from fleet_collector.analysis.report import Report

Cell = str | float | Decimal | bool | None

# The last four are full-width forms, which spreadsheets in East Asian locales also run.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
# Scripts read columns by their place, so newer ones go last.
_ADDED = (
    "unused_capacity_cost",
    "unused_capacity_device_hours",
    "cost_difference",
    "allocated_idle_cost",
    "unallocated_cost",
    "adjustment_cost",
)


def cell(value: Cell) -> str:
    """Return a cell's text: numbers in full with no exponent, and unknown as nothing."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        runs = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n"))
        return f"'{value}" if runs else value
    text = str(value)
    return format(Decimal(text), "f") if "e" in text else text


def write_rows(out: TextIO, header: Iterable[str], rows: Iterable[Iterable[Cell]]) -> None:
    """Write a header and rows."""
    writer = csv.writer(out)
    writer.writerow(header)
    writer.writerows(map(cell, row) for row in rows)


def site_marks(report: Report) -> dict[str, Cell]:
    """Return the last columns of a report on many sites, which say whom its total lacks."""
    lacking = " ".join(each.name for each in report.collectors if each.lacking)
    return {"partial": report.partial, "missing_collectors": lacking} if report.collectors else {}


def write_csv(out: TextIO, report: Report) -> None:
    """Write a report's rows. There is no total row, so that a column adds up to the total."""
    context = {name: getattr(report, name) for name in ("currency", "since", "until", "simulated")}
    names = [*report.by, *(name for name in report.total if name not in _ADDED), *context, *_ADDED]
    context |= (marks := site_marks(report))
    names += marks
    write_rows(out, names, (map((row | context).get, names) for row in report.rows))
