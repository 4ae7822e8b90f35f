"""The Overview: spend, waste, and what to do about it."""

from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.analysis.slices import timeline
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.columns import spend_columns
from fleet_collector.views.opened import Opened, open_report
from fleet_collector.web.pages.frame import AppPage, attempt
from fleet_collector.web.pages.widgets import Chart, ChartSeries, Listing, ListingColumn
from fleet_collector.web.questions import Document, ReportQuestion


class AskOverview(AppPage, ReportQuestion[Document], kw_only=True):
    """The page at `/`."""

    path = "/"
    template = "overview.html"
    section = "Overview"
    team_limit = "applied"

    limit: Annotated[int, Meta(ge=0)] = 10

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the spend and the alerts, neither of which needs the other."""
        return {
            "spend": attempt(self._spend, settings, now),
            "alerts": attempt(current_alerts, settings.state_dir),
        }

    def _spend(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        with open_report(settings, self.request(now), self.source, now) as opened:
            report = opened.report()
            chart = _spend_chart(opened, report.currency)
        columns = [
            ListingColumn(name, name, link=partial(self.page_of, name)) for name in report.by
        ]
        columns += [
            ListingColumn(each.key, each.title, each.write) for each in spend_columns(report)
        ]
        rows = report.rows[: self.limit or None]
        return {"report": report, "chart": chart, "table": Listing(columns, rows, report.total)}


def _spend_chart(opened: Opened, currency: str) -> Chart:
    step, bars = timeline(opened.source, opened.request)
    kinds = ("busy", "idle", "unobserved")
    return Chart(
        f"Spend per {step}",
        [bar.since for bar in bars],
        [ChartSeries(kind, [getattr(bar, kind) for bar in bars], kind) for kind in kinds],
        currency,
        str(opened.request.zone),
        stacked=True,
        end=bars[-1].until if bars else None,
    )
