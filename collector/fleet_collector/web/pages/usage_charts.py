"""Charts of the books over time, which the pages of things and of alerts share."""

from collections.abc import Sequence

from fleet_collector.alerting.racks import rack_draw
from fleet_collector.analysis.slices import bounds
from fleet_collector.analysis.trends import Trend
from fleet_collector.ledger.queries import group, key_of
from fleet_collector.web.pages.reports import ReportReader
from fleet_collector.web.pages.widgets import Chart, ChartSeries

_MOST_WORKLOADS = 3
_WORKLOAD = ("workload", "team", "site")
# Each chart's title, unit (empty for money), and its figures with their names.
_CHARTS = (
    (
        "Utilization and memory",
        "percent",
        {"utilization": "utilization", "memory_fraction": "memory"},
    ),
    ("Power of a device", "watts", {"device_watts": "mean power"}),
    ("Time throttled by power", "percent", {"throttled_fraction": "throttled"}),
    (
        "Tokens a second",
        "count",
        {"output_tokens_per_second": "output", "input_tokens_per_second": "input"},
    ),
    (
        "Latency, p95",
        "seconds",
        {"ttft_p95_seconds": "to the first token", "itl_p95_seconds": "between tokens"},
    ),
    (
        "Cost per million output tokens",
        "",
        {
            "serving_cost_per_million_output_tokens": "as billed",
            "no_idle_cost_per_million_output_tokens": "with no idle time",
        },
    ),
)


def figure_charts(
    reader: ReportReader, over: Trend, currency: str, only: Sequence[str] = ()
) -> list[Chart]:
    """Return every chart of a trend, or `only` those that have some figures, in their order."""
    charts = []
    for title, unit, figures in [c for name in only for c in _CHARTS if name in c[2]] or _CHARTS:
        # The second line is dashed, so that it cannot hide the first.
        series = [
            ChartSeries(label, over.values(name), style="dashed" if n else "solid")
            for n, (name, label) in enumerate(figures.items())
        ]
        # The books cannot tell a device that was never throttled from one that does not say.
        never = "throttled_fraction" in figures and not any(series[0].values)
        known = [each for each in series if any(v is not None for v in each.values) and not never]
        if unit == "seconds" and not {"host", "rack"}.isdisjoint(reader.request.where):
            title, known = _workloads_latency(reader, over)
        charts.append(reader.chart(title, over, known, unit or currency))
    return charts


def draw_chart(reader: ReportReader, over: Trend, name: str, sites: Sequence[str]) -> Chart | None:
    """Return a rack's mean and peak draw against its budget."""
    settings, tables, *_ = reader.opened
    if not (found := rack_draw(settings.state_dir, name, sites, over.edges)):
        return None
    series = [ChartSeries("peak", found.peaks, "busy"), ChartSeries("mean", found.means, "c5")]
    if budget := tables.rack_budget(found.site, name):
        series.append(ChartSeries("budget", [budget] * len(found.peaks), "bad", "dashed"))
    return reader.chart("The rack's draw", over, series, "watts")


def _workloads_latency(reader: ReportReader, over: Trend) -> tuple[str, list[ChartSeries]]:
    """Latency is not kept by host, so return that of the workloads that served most here."""
    source = reader.source(latency=False)
    served = group(source.entries(*bounds(source, reader.request)), _WORKLOAD, reader.request.where)
    ranked = sorted(served, key=lambda key: -served[key].output_tokens)[:_MOST_WORKLOADS]
    keys = [key for key in ranked if served[key].output_tokens]
    title = "First token, p95, over all hosts"
    if not keys:
        return "Latency, p95", []
    whole = reader.having(
        by=_WORKLOAD, where=dict(zip(_WORKLOAD, zip(*keys, strict=True), strict=True))
    )
    found = whole.trend(like=over, among=lambda account: key_of(account, _WORKLOAD) in keys)
    series = [ChartSeries(key[0], found.values("ttft_p95_seconds", key)) for key in keys]
    return title, series
