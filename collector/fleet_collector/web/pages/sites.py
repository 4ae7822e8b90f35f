"""What a page of many sites adds: how each collector stands, and the way to its own app."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from fleet_collector.analysis.figures import Figures
from fleet_collector.analysis.report import CollectorPart, Report
from fleet_collector.ledger.queries import Key, key_of, selector
from fleet_collector.sites.opened import OpenedSites
from fleet_collector.web.pages.frame import SUBJECTS
from fleet_collector.web.pages.reports import ReportPage, ReportReader
from fleet_core.labels import CALENDAR, COLLECTOR, parse_filters
from fleet_core.text import UNASSIGNED


class Standing(NamedTuple):
    """One collector's part in a page."""

    part: CollectorPart
    figures: Figures | None
    url: str  # of its own Overview


def _at(page: ReportPage, part: CollectorPart, opened: OpenedSites) -> ReportPage:
    """Return a page as one collector takes it: without the filters that it does not know."""
    known = _dimensions(part, opened)
    where = tuple(each for each in page.where if parse_filters([each]).keys() <= known)
    return replace(page, source="ledger", where=where)


def _dimensions(part: CollectorPart, opened: OpenedSites) -> set[str]:
    members = (each for each in opened.answers.members if each.name == part.name)
    return {name for each in members for name in each.holds.dimensions} - {COLLECTOR}


def standings(page: ReportPage, reader: ReportReader, report: Report) -> list[Standing]:
    """Return each collector's spend, or none for a page of one ledger."""
    if not isinstance(opened := reader.opened, OpenedSites):
        return []
    apart = reader.having(by=(COLLECTOR,)).report(latency=False, forecasts=False)
    spend = {row[COLLECTOR]: row for row in apart.rows}
    return [
        Standing(part, spend.get(part.name), part.url + own.narrowed("", own.filters()))
        for part in report.collectors
        for own in [_at(page, part, opened)]
    ]


def leads(
    page: ReportPage, reader: ReportReader, report: Report
) -> Callable[[Figures], list[tuple[str, str]]] | None:
    """Return what gives a row's collectors, each with the row's page in its own app."""
    if not isinstance(opened := reader.opened, OpenedSites):
        return None
    source, request = reader.source(), reader.request
    labels = [name for name in report.by if name not in CALENDAR]
    passes = selector(request.where)
    holders: dict[Key, set[str]] = defaultdict(set)
    for account, _ in source.entries(request.since, source.snap(request.until)):
        if passes(account):
            key = tuple(value or UNASSIGNED for value in key_of(account, labels))
            holders[key].add(account.value(COLLECTOR))

    def page_at(part: CollectorPart, row: Figures) -> str | None:
        known = {*_dimensions(part, opened), *CALENDAR}
        by = [name for name in report.by if name in known]
        subject = next((name for name in reversed(by) if name in SUBJECTS), "")
        return _at(page, part, opened).below(report, by, subject, row)

    def links(row: Figures) -> list[tuple[str, str]]:
        names = holders.get(tuple(row[name] for name in labels), ())
        found = ((part, page_at(part, row)) for part in report.collectors if part.name in names)
        return [(part.name, part.url + path) for part, path in found if path]

    return links
