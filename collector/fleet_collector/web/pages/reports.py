"""What the pages that are made from a report share."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date, timedelta
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from fleet_collector.analysis.figures import Figures
from fleet_collector.analysis.report import Report
from fleet_collector.analysis.reporting import build_report
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import SPEND_FIELDS, ReportSource
from fleet_collector.analysis.trends import FilteredSource, Trend, trend
from fleet_collector.ledger.queries import can_pool
from fleet_collector.settings import CollectorSettings
from fleet_collector.sites.opened import OpenedSites
from fleet_collector.views.charts import KINDS
from fleet_collector.views.columns import ReportColumn
from fleet_collector.views.export import FileFormat
from fleet_collector.views.opened import Opened, later_notes, open_report
from fleet_collector.views.spreadsheet import write_csv
from fleet_collector.web.pages.frame import SUBJECTS, AppPage, PartError, address
from fleet_collector.web.pages.widgets import Chart, ChartSeries, ListingColumn, paged
from fleet_collector.web.questions import AskExport, Document, MadeT, ReportQuestion
from fleet_core.labels import BUILT_IN, CALENDAR, OTHER, spell_key
from fleet_core.text import exact_money

# What a row is divided by when it is opened: the first of these that is not settled yet.
_LEVELS = ("team", "workload", "host", "accelerator", "day")


class ReportReader(NamedTuple):
    """One state of a source, from which each part of a page reads only what it needs."""

    opened: Opened
    request: Request

    def having(self, **changes: Any) -> "ReportReader":
        """Return the same for another grouping or filter."""
        return self._replace(request=dataclasses.replace(self.request, **changes))

    def source(self, **options: Any) -> ReportSource:
        """Return a source for the request. The options are FilteredSource's."""
        if isinstance(self.opened, OpenedSites):
            return self.opened.narrow(self.request, **options)
        _, tables, _, whole, ledger = self.opened
        if not ledger:
            return whole
        request = self.request
        make = partial(FilteredSource, ledger, tables, request, **options)
        if options.get("only") or options.get("among"):
            return make()
        # A source remembers what it has read, so the parts of a page share one where they can.
        pooled = can_pool((*request.by, *request.where, *request.pools))
        key = (repr(request.where), pooled, request.spread, options.get("latency", True))
        return ledger.once("filtered source", make, key)

    def report(self, *, latency: bool, forecasts: bool) -> Report:
        """Return the report, without its findings."""
        if isinstance(self.opened, OpenedSites):
            return self.opened.without_findings(self.request, latency=latency, forecasts=forecasts)
        settings, tables, _, _, ledger = self.opened
        source = self.source(latency=latency)
        report = build_report(source, tables, self.request, settings.report, forecasts=forecasts)
        if ledger:
            report.notes += later_notes(ledger, source, self.request, report)
        return report

    def trend(self, only: Collection[str] = (), like: Trend | None = None, **options: Any) -> Trend:
        """Return the figures over time, or `only` those that come from some amounts."""
        source = self.source(only=only, latency=not only, **options)
        return trend(source, self.request, self.opened.settings.report.input_weight, like)

    def chart(
        self, title: str, over: Trend, series: list[ChartSeries], unit: str, **style: Any
    ) -> Chart:
        """Return some series in the steps of a trend."""
        *starts, end = over.edges
        return Chart(title, starts, series, unit, str(self.request.zone), end=end, **style)

    def spend_chart(self, currency: str, over: Trend | None = None) -> Chart:
        """Return busy, idle and unobserved spend."""
        over = over or self.having(by=()).trend(SPEND_FIELDS)
        series = [ChartSeries(kind, over.values(f"{kind}_cost"), kind) for kind in KINDS]
        return self.chart(f"Spend per {over.step}", over, series, currency, stacked=True)


class ReportPage(AppPage, ReportQuestion[Document], kw_only=True):
    """A page that takes a report's options. With `format`, it is that report as a file."""

    format: FileFormat | None = None
    sort: str = ""
    q: str = ""
    page: Annotated[int, Meta(ge=1)] = 1

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the page or the file."""
        if self.format is None:
            return super().answer(settings, now)
        if self.format == "csv" and (self.q or self.sort):
            return self._csv(settings, now)
        options = {name: getattr(self, name) for name in ReportQuestion.__struct_fields__}
        options["by"] = self.grouping()
        return AskExport(**options, format=self.format, limit=0).answer(settings, now)

    def _csv(self, settings: CollectorSettings, now: float) -> Document:
        """Return the report's CSV, with the rows and the order that the table has."""
        report = self.read(settings, now, lambda it: it.report(latency=True, forecasts=False))
        found = paged(self.columns(report, ()), report.rows, sort=self.sort, q=self.q)
        report.rows = list(map(dict, found.whole))
        write_csv(out := io.StringIO(), report)
        return Document("text/csv", out.getvalue().encode(), [])

    @contextlib.contextmanager
    def reading(self, settings: CollectorSettings, now: float) -> Iterator[ReportReader]:
        """Open the source for the length of the block."""
        request = msgspec.structs.replace(self, by=self.grouping()).request(now)
        with open_report(settings, request, self.source, now) as opened:
            yield ReportReader(opened, opened.request)

    def read(
        self, settings: CollectorSettings, now: float, make: Callable[[ReportReader], MadeT]
    ) -> MadeT:
        """Like `reading`, for a page that can also be of many sites. `make` may run again."""
        request = msgspec.structs.replace(self, by=self.grouping()).request(now)
        return self.made(settings, request, now, lambda it: make(ReportReader(it, it.request)))

    def filters(self) -> list[tuple[str, str]]:
        """Return each filter's dimension and value, as they were given."""
        named = [(name, value) for name in BUILT_IN for value in getattr(self, name)]
        return named + [(spell_key(k), v) for k, _, v in (w.partition("=") for w in self.where)]

    def grouping(self) -> tuple[str, ...]:
        """Return what the table is grouped by: unless it was given, the next level down."""
        given = [spell_key(name) for each in self.by for name in each.split(",") if name.strip()]
        settled = {name for name, _ in self.filters()}
        # A rack is a set of hosts, and a host is shared by workloads.
        first = ("host",) if "rack" in settled else ("workload",) if "host" in settled else ()
        if "workload" in settled:
            settled.add("team")
        below = (name for name in (*first, *_LEVELS) if name not in settled)
        return tuple(dict.fromkeys(given)) or (next(below, "day"),)

    def narrowed(self, path: str, filters: Sequence[tuple[str, str]], **changes: Any) -> str:
        """Return the URL of a page with the same range and options, and some filters."""
        values: dict[str, Any] = {name: [] for name in (*BUILT_IN, "where")}
        for name, value in filters:
            if name in BUILT_IN:
                values[name].append(value)
            else:
                values["where"].append(f"{name}={value}")
        if self.source == "sites" and path in SUBJECTS:  # those pages are of one collector
            path = "explore"
        shared = ReportQuestion.__struct_fields__
        kept = {name: value for name, value in self.parameters().items() if name in shared}
        return address(path, **kept | values | {"by": None} | changes)

    def below(self, report: Report, by: Sequence[str], dimension: str, row: Figures) -> str | None:
        """Return the URL of one row's spend, one level down, from the cell of a dimension."""
        if any(row[name] == OTHER for name in by if name not in BUILT_IN):
            return None  # it stands for many values
        own = [(name, row[name]) for name in by if name not in CALENDAR]
        filters = [each for each in self.filters() if each[0] not in by] + own
        dates = next((_range_of(row[name], report) for name in CALENDAR if name in by), {})
        return self.narrowed(dimension if dimension in SUBJECTS else "explore", filters, **dates)

    def columns(self, report: Report, figures: Sequence[ReportColumn]) -> list[ListingColumn]:
        """Return a report's dimensions, which lead one level down, and some of its figures."""
        by = report.by
        names = [
            ListingColumn(name, name.replace("_", " "), link=partial(self.below, report, by, name))
            for name in by
        ]
        return names + [ListingColumn(c.key, _title(c), partial(_cell, c, report)) for c in figures]


def is_simulated(part: dict[str, Any] | PartError) -> bool:
    """Tell whether the report in a part of a page has simulated data."""
    return not isinstance(part, PartError) and bool(part["report"].simulated)


def _title(column: ReportColumn) -> str:
    return {"kWh": "energy, kWh", "util": "utilization"}.get(column.title, column.title)


def _cell(column: ReportColumn, report: Report, value: float | None) -> str:
    """A column of large sums has no cents in any row, so that its digits line up."""
    summed = column.key.endswith("cost") and column.key != "adjustment_cost"
    if value is not None and summed and (report.total["cost"] or 0) >= 1000:
        return exact_money(value, report.currency, 0)
    return column.text({column.key: value})


def _range_of(period: str, report: Report) -> dict[str, str]:
    """Return the part of a day or a month that a report has. Its own ends are in its zone."""
    since = report.since if report.since.startswith(period) else period
    until = report.until if report.until.startswith(period) else _after(period)
    return {"since": since, "until": until}


def _after(period: str) -> str:
    """Return the day after a day, or the month after a month."""
    whole = len(period) > len("2026-03")
    start = date.fromisoformat(period if whole else f"{period}-01")
    return (start + timedelta(1 if whole else 31)).isoformat()[: len(period)]
