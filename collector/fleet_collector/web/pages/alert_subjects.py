"""What an alert is about: its figures around that time, and its hosts and devices now."""

from typing import NamedTuple

from fleet_collector.analysis.devices_now import PLACES, hosts_now
from fleet_collector.analysis.request import Request
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.opened import open_report
from fleet_collector.web.pages import heat_map
from fleet_collector.web.pages.frame import AppPage
from fleet_collector.web.pages.reports import ReportReader
from fleet_collector.web.pages.usage_charts import draw_chart, figure_charts
from fleet_collector.web.pages.widgets import PAGE_ROWS, Chart, ChartSeries, Listing
from fleet_core.units import DAY, HOUR, WEEK, parse_zone
from fleet_rules.alerts import Alert
from fleet_rules.muting import is_about_hardware

# The figures that bear on each kind. Other kinds get spend, whose bars show what went unobserved.
_FIGURES = {
    "rack_power": ("throttled_fraction",),
    "low_utilization": ("utilization",),
    "held_idle": ("utilization",),
    "cheaper_accelerator": ("serving_cost_per_million_output_tokens", "output_tokens_per_second"),
    "cost_regression": ("serving_cost_per_million_output_tokens", "output_tokens_per_second"),
    "latency_target": ("ttft_p95_seconds", "output_tokens_per_second"),
    "threshold": ("utilization", "device_watts"),
    "device_lost": ("utilization", "device_watts"),
    "hardware_error": ("utilization", "device_watts"),
}
# How long before it began a chart starts, to show what was usual.
_LEADS = {"cost_regression": WEEK, "unusual_spend": 3 * WEEK, "budget_overrun": 3 * WEEK}
_USUAL_LEAD, _LONGEST = 6 * HOUR, 30 * DAY
# The labels that say what an alert is about. Others, such as its job, may differ the next time.
IDENTITY = ("site", "rack", "host", "team", "namespace", "workload", "accelerator")


class AlertHardware(NamedTuple):
    """The hosts behind an alert, and their devices: of several hosts, the throttled ones."""

    hosts: Listing
    devices: Listing


def _scope(alert: Alert) -> dict[str, tuple[str, ...]]:
    """Return filters for its subject. The team of a host or rack is only whom its alerts go to."""
    labels = alert.labels
    names = ("site", "rack", "host") if is_about_hardware(alert) else IDENTITY
    if alert.kind in ("budget_overrun", "unusual_spend"):
        return {name: (value,) for name, value in labels.items()}
    unheld = {"workload": ("",)} if alert.kind == "low_utilization" else {}
    return unheld | {name: (labels[name],) for name in names if name in labels}


def alert_charts(alert: Alert, settings: CollectorSettings, now: float, tz: str) -> list[Chart]:
    """Return the charts that bear on an alert, from before it began to after it ended."""
    lead = _LEADS.get(alert.kind, _USUAL_LEAD)
    until = min(now, (alert.resolved_at or now) + _USUAL_LEAD)
    since = max(min(alert.started_at, until) - lead, until - _LONGEST)
    request = Request(since, until, zone=parse_zone(tz), by=())
    with open_report(settings, request, "ledger", now) as opened:
        known = opened.source.dimensions()  # a rule may add labels that the books lack
        where = {name: values for name, values in _scope(alert).items() if name in known}
        reader = ReportReader(opened, request).having(where=where)
        currency = opened.source.currency(int(since), int(until))
        if not (figures := _FIGURES.get(alert.kind)):
            return [reader.spend_chart(currency)]
        over = reader.trend()
        charts = figure_charts(reader, over, currency, figures)
        if alert.kind == "rack_power":
            draw = draw_chart(reader, over, alert.labels["rack"], where.get("site", ()))
            charts[:0] = filter(None, [draw])
    if isinstance(target := alert.details.get("target_seconds"), float) and charts[0].known:
        line = ChartSeries("target", [target] * len(charts[0].x), "bad", "dashed")
        charts[0] = charts[0]._replace(series=[*charts[0].series, line])
    return charts


def alert_hardware(
    page: AppPage, alert: Alert, settings: CollectorSettings, now: float
) -> AlertHardware | None:
    """Return the hosts and devices of an alert about a rack, a host or a workload."""
    where = {name: values for name, values in _scope(alert).items() if name in PLACES}
    if where.keys().isdisjoint(("rack", "host", "workload")):
        return None
    with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
        hosts = hosts_now(ledger, where)
    rows = heat_map.device_rows(hosts, only_throttled=len(hosts) > 1)
    rows.sort(key=lambda row: -(row["throttled"] or 0))
    columns = heat_map.host_columns(page, with_racks="rack" not in where)
    return AlertHardware(
        Listing(columns, heat_map.host_rows(hosts[:PAGE_ROWS]), found=len(hosts)),
        Listing(heat_map.device_columns(page), rows[:PAGE_ROWS], found=len(rows)),
    )
