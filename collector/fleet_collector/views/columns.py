"""The columns that people see, shared by the terminal, Markdown and HTML."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fleet_collector.analysis.figures import Figures
from fleet_collector.analysis.report import Report
from fleet_collector.views.wording import change, signed
from fleet_core.text import UNKNOWN, count, latency, money, percent


class ReportColumn(NamedTuple):
    """A figure of a row. Where room is short, the highest `rank` goes first."""

    header: str  # may have two lines
    key: str
    write: Callable[[float | None], str]
    rank: int

    @property
    def title(self) -> str:
        """The header on one line."""
        return self.header.replace("-\n", "").replace("\n", " ")

    def text(self, row: Figures) -> str:
        """Return a row's cell."""
        if self.key == "cost" and row["cost"] is None:
            return "unpriced"
        return self.write(row[self.key])


def spend_columns(report: Report) -> list[ReportColumn]:
    """Return the columns of spend and use that have anything in them."""
    cash = partial(money, currency=report.currency)
    cash_change = partial(signed, currency=report.currency)
    columns = [
        ReportColumn("spend", "cost", cash, 0),
        ReportColumn("adjust-\nments", "adjustment_cost", cash_change, 0),
        ReportColumn("change", "cost_change", change, 7),
        ReportColumn("change\nin spend", "cost_difference", cash_change, 2),
        ReportColumn("busy", "busy_cost", cash, 4),
        ReportColumn("idle", "idle_cost", cash, 1),
        ReportColumn("of which\nnot held", "unallocated_cost", cash, 5),
        ReportColumn("unob-\nserved", "unobserved_cost", cash, 3),
        ReportColumn("unused\ncapacity", "unused_capacity_cost", cash, 1),
        ReportColumn("of which\nshared", "shared_cost", cash, 2),
        ReportColumn("device\nhours", "device_hours", count, 6),
        ReportColumn("unpriced\nhours", "unpriced_device_hours", count, 2),
        ReportColumn("util", "utilization", percent, 2),
        ReportColumn("HBM\nmean", "memory_fraction", percent, 9),
        ReportColumn("HBM\npeak", "peak_memory_fraction", percent, 8),
        ReportColumn("kWh", "energy_kwh", count, 5),
    ]
    always = ("cost", "busy_cost", "idle_cost", "device_hours", "utilization")
    return [column for column in columns if column.key in always or _used(report, column)]


def unit_columns(report: Report) -> list[ReportColumn]:
    """Return the columns of output, unit cost and latency that have anything in them."""
    cash = partial(money, currency=report.currency)
    columns = [
        ReportColumn("tokens\nout", "output_tokens", count, 1),
        ReportColumn("per M\nout", "serving_cost_per_million_output_tokens", cash, 0),
        ReportColumn("no\nidle", "no_idle_cost_per_million_output_tokens", cash, 2),
        ReportColumn("per M\nin", "serving_cost_per_million_input_tokens", cash, 11),
        ReportColumn("per M\nblended", "serving_cost_per_million_blended_tokens", cash, 6),
        ReportColumn("per k\nrequests", "serving_cost_per_thousand_requests", cash, 8),
        ReportColumn("per k\nimages", "serving_cost_per_thousand_images", cash, 2),
        ReportColumn("vs\nAPI", "cost_over_api", _times, 3),
        ReportColumn("J per\ntoken", "joules_per_output_token", count, 7),
        ReportColumn("TTFT\np95", "ttft_p95_seconds", latency, 4),
        ReportColumn("TTFT\np99", "ttft_p99_seconds", latency, 9),
        ReportColumn("ITL\np95", "itl_p95_seconds", latency, 5),
        ReportColumn("ITL\np99", "itl_p99_seconds", latency, 10),
    ]
    return [column for column in columns if _used(report, column)]


def _used(report: Report, column: ReportColumn) -> bool:
    return any(row[column.key] for row in (report.total, *report.rows))


def _times(multiple: float | None) -> str:
    return UNKNOWN if multiple is None else f"{multiple:.2f}x"
