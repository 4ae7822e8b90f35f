"""The Overview: spend against budget, the kinds of waste, and the actions that are worth most."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.alerting.racks import RackReport
from fleet_collector.analysis.narrowing import subject_filter
from fleet_collector.analysis.slices import bounds
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.columns import spend_columns
from fleet_collector.views.live import racks_drawing
from fleet_collector.web.pages.frame import attempt
from fleet_collector.web.pages.reports import ReportPage, ReportReader, is_simulated
from fleet_collector.web.pages.sites import leads, standings
from fleet_collector.web.pages.widgets import Listing

_FEW_ACCOUNTS = 200
_COLUMNS = ("cost", "adjustment_cost", "cost_change", "idle_cost", "device_hours", "utilization")


class AskOverview(ReportPage, kw_only=True):
    """The page at `/`."""

    path = "/"
    template = "overview.html"
    section = "Overview"
    team_limit = "applied"

    limit: Annotated[int, Meta(ge=0)] = 8  # rows in each list; 0 is all

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the parts. Alerts need neither the range nor the price tables."""
        spend = attempt(self.read, settings, now, lambda reader: self._spend(reader, now))
        values = {
            "spend": spend,
            "simulated": is_simulated(spend),
            "has_sites": bool(settings.collectors),
        }
        if self.source == "sites":  # alerts and racks are each collector's own
            return values | {"alerts": None, "racks": None}
        return values | {
            "alerts": attempt(current_alerts, settings.state_dir),
            "racks": attempt(drawing_racks, settings, now),
        }

    def _spend(self, reader: ReportReader, now: float) -> dict[str, Any]:
        report = reader.report(latency=False, forecasts=True)
        shown = [column for column in spend_columns(report) if column.key in _COLUMNS]
        rows = report.rows[: self.limit or None]
        columns = self.columns(report, shown)
        return {
            "report": report,
            "chart": reader.spend_chart(report.currency),
            "table": Listing(columns, rows, report.total, found=len(report.rows)),
            "actions": attempt(open_savings, reader, now) if report.rows else None,
            "sites": standings(self, reader, report),
            "leads": leads(self, reader, report),
        }


def drawing_racks(settings: CollectorSettings, now: float) -> list[RackReport]:
    """Return the racks that were read lately, the fullest first."""
    return racks_drawing(settings.state_dir, settings.tables(), now, lag=120)


def label_filter(reader: ReportReader) -> Callable[[Mapping[str, str]], bool]:
    """Return the test of whether an alert or a saving concerns what a page is about."""
    # Hosts and racks are told apart, which is quick since it is only done under a filter.
    span = bounds(reader.opened.source, reader.request)
    by_host = reader.having(by=("host",))
    return subject_filter(
        reader.request.where, lambda: by_host.source(latency=False).entries(*span)
    )


def open_savings(reader: ReportReader, now: float) -> dict[str, Any] | None:
    """Return the savings that pass the filters and are yet to be made, the largest first.

    A large fleet's first advice takes seconds, and no page waits for it.
    """
    from fleet_collector.web.latest_advice import latest_advice, start_if_none
    from fleet_cost.advice.verdicts import add_up

    settings, _, _, _, ledger = reader.opened
    large = ledger and ledger.accounts.count() > _FEW_ACCOUNTS
    if not ledger or (large and start_if_none(settings, now)):
        return None
    latest, keeps = latest_advice(settings, now), label_filter(reader)
    verdicts = [each for each in latest.advice.workloads if keeps(each.labels)]
    savings = [
        each
        for each in latest.savings.savings
        if each.state in ("open", "accepted")
        and keeps({name: value for name, value in asdict(each.scope).items() if value})
    ]
    savings.sort(key=lambda each: -each.predicted_monthly_saving)
    return {
        "savings": savings,
        "verdicts": verdicts,
        "advised": add_up(verdicts),
        "currency": latest.savings.currency,
        "time": latest.time,
    }
