"""The tables that Markdown and HTML share."""

from typing import NamedTuple

from fleet_collector.analysis.figures import Figures
from fleet_collector.analysis.report import Report
from fleet_collector.views.columns import ReportColumn, spend_columns, unit_columns
from fleet_core.labels import CALENDAR


class Table(NamedTuple):
    """Some of a report's rows."""

    title: str
    by: list[str]
    columns: list[ReportColumn]
    rows: list[Figures]
    total: Figures
    hidden: int  # smaller rows that are only in the total


def spend_table(report: Report, limit: int) -> Table | None:
    """Return spend and use, in at most `limit` rows; 0 is all."""
    return _table("Spend", report, spend_columns(report), report.rows, limit)


def unit_table(report: Report, limit: int) -> Table | None:
    """Return the unit costs of the rows that count their output, even none: the total has them."""
    counts = ("output_tokens", "requests", "images")
    serving = [row for row in report.rows if any(row[name] is not None for name in counts)]
    return _table("Unit costs", report, unit_columns(report), serving, limit)


def _table(
    subject: str, report: Report, columns: list[ReportColumn], rows: list[Figures], limit: int
) -> Table | None:
    if not rows:
        return None
    shown = rows[:limit] if limit and not {*CALENDAR} & {*report.by} else rows
    *most, last = report.by
    names = f"{', '.join(most)} and {last}" if most else last
    title = f"{subject} by {names}"
    return Table(title, report.by, columns, shown, report.total, len(rows) - len(shown))
