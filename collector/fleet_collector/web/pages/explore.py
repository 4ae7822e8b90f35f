"""Explore: any grouping and filter of the report, over time and as a table."""

from typing import Any, Literal, NamedTuple

from fleet_collector.analysis.report import Report
from fleet_collector.analysis.slices import bounds
from fleet_collector.analysis.sources import SPEND_FIELDS
from fleet_collector.ledger.queries import key_of, selector
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.columns import spend_columns, unit_columns
from fleet_collector.web.pages.frame import attempt
from fleet_collector.web.pages.reports import ReportPage, ReportReader, is_simulated
from fleet_collector.web.pages.sites import leads
from fleet_collector.web.pages.widgets import Chart, ChartSeries, Listing, Values, paged
from fleet_core.labels import BUILT_IN, CALENDAR, OTHER
from fleet_core.text import UNASSIGNED
from fleet_core.units import DAY

ChartedFigure = Literal["cost", "idle_cost", "devices", "utilization", "output_tokens_per_second"]

_MOST_SERIES = 7
_MOST_SUGGESTIONS = 300
_TIME = ("busy_s", "idle_s", "unobserved_s")


class _Charted(NamedTuple):
    title: str
    unit: str  # empty for money
    amounts: tuple[str, ...]  # that it comes from
    ranked_by: str  # the column that chooses the groups to draw


_CHARTED: dict[ChartedFigure, _Charted] = {
    "cost": _Charted("Spend", "", SPEND_FIELDS, "cost"),
    "idle_cost": _Charted("Idle spend", "", SPEND_FIELDS, "idle_cost"),
    "devices": _Charted("Devices", "count", _TIME, "device_hours"),
    "utilization": _Charted("Utilization", "percent", _TIME, "device_hours"),
    "output_tokens_per_second": _Charted(
        "Tokens a second", "count", ("output_tokens", "output_s"), "output_tokens"
    ),
}


class AskExplore(ReportPage, kw_only=True):
    """The report, to be regrouped and narrowed."""

    path = "/explore"
    template = "explore.html"
    section = "Explore"
    team_limit = "applied"

    chart: ChartedFigure = "cost"
    figures: Literal["spend", "units"] = "spend"

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the chart and the table, and what the controls offer even if those fail."""
        values = {
            "dimensions": [*BUILT_IN, *CALENDAR],
            "charted": {name: each.title for name, each in _CHARTED.items()},
            "has_sites": bool(settings.collectors),
        }
        spend = attempt(self.read, settings, now, lambda reader: self._spend(reader, values))
        return values | {"spend": spend, "simulated": is_simulated(spend)}

    def _spend(self, reader: ReportReader, values: dict[str, Any]) -> dict[str, Any]:
        values["dimensions"] = [*reader.opened.source.dimensions(), *CALENDAR]
        report = reader.report(latency=self.figures == "units", forecasts=False)
        return {
            "report": report,
            "chart": _chart(reader, report, self.chart),
            "table": attempt(self._table, report),
            "suggestions": _suggestions(reader),
            "leads": leads(self, reader, report),
        }

    def _table(self, report: Report) -> Listing:
        figures = spend_columns(report)
        if self.figures == "units":
            figures = figures[:1] + unit_columns(report)
        columns = self.columns(report, figures)
        return paged(
            columns, report.rows, sort=self.sort, q=self.q, page=self.page, total=report.total
        )


def _chart(reader: ReportReader, report: Report, name: ChartedFigure) -> Chart:
    """Return the largest groups over time and, where the figure adds up, the rest as one."""
    title, unit, amounts, ranked_by = _CHARTED[name]
    by = tuple(each for each in report.by if each not in CALENDAR)
    sizes: dict[tuple[str, ...], float] = {}
    for row in report.rows if by else ():
        if row[ranked_by] and not any(row[n] == OTHER for n in by if n not in BUILT_IN):
            key = tuple("" if row[each] == UNASSIGNED else row[each] for each in by)
            sizes[key] = sizes.get(key, 0) + row[ranked_by]
    ranked = sorted(sizes, key=lambda key: -sizes[key])[:_MOST_SERIES]
    whole = reader.having(by=()).trend(amounts)
    parts = reader.having(by=by).trend(amounts, whole, among=lambda a: key_of(a, by) in ranked)
    series = [
        ChartSeries(" / ".join(each or UNASSIGNED for each in key), parts.values(name, key))
        for key in ranked
    ]
    adds_up = name != "utilization"
    rest = _rest(whole.values(name), series) if adds_up else whole.values(name)
    if not series:
        series = [ChartSeries(title, rest, "busy")]
    elif not adds_up:
        series.append(ChartSeries("all", rest, "quiet", "dashed"))
    elif any(rest):
        series.append(ChartSeries("the rest", rest, "unobserved"))
    title += f" per {whole.step}" if not unit else f", by the {whole.step}"
    return reader.chart(title, whole, series, unit or report.currency, stacked=adds_up)


def _rest(whole: Values, series: list[ChartSeries]) -> Values:
    def left(total: float, *parts: float | None) -> float:
        rest = total - sum(filter(None, parts))
        return rest if rest > 1e-6 * total else 0.0

    columns = zip(whole, *(each.values for each in series), strict=True)
    return [None if total is None else left(total, *parts) for total, *parts in columns]


def _suggestions(reader: ReportReader) -> list[str]:
    """Return filters that would narrow the last day of the report further."""
    source, request = reader.source(), reader.request
    since, until = bounds(source, request)
    passes = selector(request.where)
    recent = source.entries(max(since, until - DAY) // DAY * DAY, until, spend_only=True)
    found = {
        f"{name}={value}"
        for account, _ in recent
        if passes(account)
        for name, value in (*((n, account.value(n)) for n in BUILT_IN), *account.labels)
        if value and name not in request.where
    }
    return sorted(found)[:_MOST_SUGGESTIONS]
