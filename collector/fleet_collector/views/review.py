"""What the HTML page shows besides the report: other groupings, time and advice."""

import dataclasses
from typing import NamedTuple

from fleet_collector.analysis.advising.service import fleet_advice
from fleet_collector.analysis.narrowing import subject_filter
from fleet_collector.analysis.report import Report
from fleet_collector.analysis.reporting import build_report
from fleet_collector.analysis.slices import bounds, timeline
from fleet_collector.views import charts
from fleet_collector.views.opened import Opened
from fleet_collector.views.tables import Table, spend_table, unit_table
from fleet_core.errors import InputError
from fleet_cost.advice.results import Advice, WorkloadAdvice
from fleet_cost.advice.verdicts import only

_MAX_OTHER_ROWS = 12


class Review(NamedTuple):
    """Everything on the page."""

    report: Report
    chart: charts.SpendChart | None
    main: Table | None
    others: list[Table]
    units: Table | None
    advice: Advice | None
    savings: list[WorkloadAdvice]  # those with something to do or to try
    savings_axis: charts.Axis
    limit: int


def review(opened: Opened, limit: int) -> Review:
    """Gather a page, with at most `limit` rows in each table; 0 is all."""
    report, request = opened.report(), opened.request

    def grouped(*by: str) -> Report:
        other = dataclasses.replace(request, by=by)
        return build_report(opened.source, opened.tables, other, opened.settings.report)

    few = min(limit, _MAX_OTHER_ROWS)
    names = [name for name in ("team", "workload", "accelerator") if report.by != [name]]
    others = [spend_table(grouped(name), few) for name in names]
    # A unit cost means most for one model on one chip.
    by_model = {"model", "workload"} & {*report.by}
    units = unit_table(report if by_model else grouped("model", "accelerator"), limit)
    spend = timeline(opened.source, request)
    advice = _advice(opened, report) if report.rows else None
    savings = [each for each in advice.workloads if each.shown][: few or None] if advice else []
    options = [each.shown for each in savings if each.shown]
    return Review(
        report=report,
        chart=charts.spend_chart(spend, request.zone, report.currency, opened.source.now),
        main=spend_table(report, limit),
        others=[table for table in others if table and len(table.rows) > 1],
        units=units,
        advice=advice,
        savings=savings,
        savings_axis=charts.money_axis(
            min((option.monthly_saving_low for option in options), default=0),
            max((option.monthly_saving_high for option in options), default=0),
            advice.currency if advice else report.currency,
        ),
        limit=limit,
    )


def _advice(opened: Opened, report: Report) -> Advice | None:
    """Return the advice for the workloads that pass the filters, as of the range's end."""
    settings, tables, request, source, ledger = opened
    if ledger is None:
        return None
    try:
        advice = fleet_advice(ledger, tables, settings.advisor, until=request.until)
    except InputError as error:
        report.notes.append(f"There is no advice: {error}")
        return None
    keeps = subject_filter(
        request.where, lambda: source.entries(*bounds(source, request), spend_only=True)
    )
    kept = tuple(each for each in advice.workloads if keeps(each.labels | each.own_labels))
    return only(advice, kept) if kept else None
