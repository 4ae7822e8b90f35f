"""Writing a report in any of its file formats."""

from typing import Literal, TextIO

from fleet_collector.analysis.report import Report
from fleet_collector.views import wording
from fleet_collector.views.focus import write_focus
from fleet_collector.views.markdown import write_markdown
from fleet_collector.views.opened import Opened
from fleet_collector.views.spreadsheet import write_csv

FileFormat = Literal["csv", "markdown", "focus", "html"]


def export(out: TextIO, opened: Opened, kind: FileFormat, limit: int) -> list[str]:
    """Write a report. Return the warnings that the format has no place for."""
    if kind == "html":
        # Templates and the advisor take as long to load as a small report takes to make.
        from fleet_collector.views.html import render
        from fleet_collector.views.review import review

        out.write(render("report.html", review(opened, limit)))
        return []
    report = opened.report()
    if kind == "markdown":
        write_markdown(out, report, limit)
        return []
    if kind == "csv":
        write_csv(out, report)
        return _warnings(report)
    terms, settings = opened.tables.terms, opened.settings.report
    folded = write_focus(out, opened.source, terms, opened.request, settings)
    return list(dict.fromkeys([*_warnings(report), *folded]))


def _warnings(report: Report) -> list[str]:
    known = report.coverage
    doubtful = known.unpriced_device_hours or known.list_priced_device_hours
    return [*([wording.coverage(report)] if doubtful else []), *report.notes]
