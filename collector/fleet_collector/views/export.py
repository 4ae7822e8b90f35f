"""Writing a report in any of its file formats."""

from typing import Literal, TextIO

from fleet_collector.analysis.report import Report
from fleet_collector.views import wording
from fleet_collector.views.focus import write_focus
from fleet_collector.views.markdown import write_markdown
from fleet_collector.views.opened import Opened
from fleet_collector.views.spreadsheet import site_marks, write_csv

FileFormat = Literal["csv", "markdown", "focus", "html"]


def export(out: TextIO, opened: Opened, kind: FileFormat, limit: int) -> list[str]:
    """Write a report. Return the warnings that the format has no place for, and what it lacks."""
    if kind == "html":
        # Templates and the advisor take as long to load as a small report takes to make.
        from fleet_collector.views.html import render
        from fleet_collector.views.review import review

        out.write(render("report.html", page := review(opened, limit)))
        return _lacking(page.report)
    report = opened.report()
    if kind == "markdown":
        write_markdown(out, report, limit)
        return _lacking(report)
    if kind == "csv":
        write_csv(out, report)
        return _warnings(report)
    terms, settings = opened.tables.terms, opened.settings.report
    folded = write_focus(out, opened.source, terms, opened.request, settings, site_marks(report))
    return list(dict.fromkeys([*_warnings(report), *folded]))


def _lacking(report: Report) -> list[str]:
    """A script that writes a partial report to a file must hear of it too."""
    return [note for note in report.notes if note.startswith(wording.PARTIAL)]


def _warnings(report: Report) -> list[str]:
    known = report.coverage
    doubtful = known.unpriced_device_hours or known.list_priced_device_hours
    return [*([wording.coverage(report)] if doubtful else []), *report.notes]
