"""What the books say of a job's or a device's workload, on the hosts where it runs."""

from typing import Any

from fleet_collector.analysis.request import Request
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.opened import open_report
from fleet_collector.web.pages.frame import attempt
from fleet_collector.web.pages.overview import open_savings
from fleet_collector.web.pages.reports import ReportReader
from fleet_collector.web.pages.usage_charts import figure_charts
from fleet_collector.web.pages.widgets import ChartSeries

_FIGURES = (
    "output_tokens_per_second",
    "ttft_p95_seconds",
    "serving_cost_per_million_output_tokens",
)


def holding(settings: CollectorSettings, request: Request, now: float) -> dict[str, Any]:
    """Return the price of a device-hour, tokens, latency and cost per token, and the advice."""
    with open_report(settings, request, "ledger", now) as opened:
        reader = ReportReader(opened, opened.request).having(by=())
        over = reader.trend()
        currency = opened.source.currency(over.edges[0], over.edges[-1])
        rate = ChartSeries("a device-hour", over.values("cost_per_device_hour"))
        return {
            "rate": reader.chart("Cost of a device-hour", over, [rate], currency),
            "charts": figure_charts(reader, over, currency, _FIGURES),
            "actions": attempt(open_savings, reader, now),
        }
