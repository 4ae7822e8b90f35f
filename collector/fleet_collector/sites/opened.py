"""A report on many sites: the usual one, with each collector's findings and standing."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from fleet_collector.analysis.report import CollectorPart, Report
from fleet_collector.analysis.reporting import build_report, dimensions_read
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import Entry
from fleet_collector.ledger import periods
from fleet_collector.ledger.queries import selector
from fleet_collector.settings import CollectorSettings
from fleet_collector.sites.source import Answers, SitesSource, signed_notes
from fleet_collector.views import wording
from fleet_collector.views.opened import Opened, later_changes
from fleet_core.labels import CALENDAR, COLLECTOR
from fleet_core.text import some
from fleet_core.units import format_time
from fleet_cost.tables import Tables
from fleet_cost.terms import Site, Terms
from fleet_rules.alerts import Alert, by_stake


class OpenedSites(Opened):
    """What every format is made from, where there is no one ledger."""

    answers: Answers
    parts: list[CollectorPart]

    def narrow(self, request: Request, **options: Any) -> SitesSource:
        """Return a source that reads what one request needs. The options are SitesSource's."""
        return SitesSource(self.answers, dimensions_read(request, self.tables), **options)

    def report(self) -> Report:
        """Return the report, with findings."""
        report = self.without_findings(self.request)
        span = self.source.snap(self.request.since), self.source.snap(self.request.until)
        by = tuple(name for name in self.request.by if name not in (*CALENDAR, COLLECTOR))
        answers = self.answers.read("findings", by, *span)
        found: list[tuple[Alert, str]] = []
        for member, reading in answers:
            # Two collectors that bill one host find the same things on it.
            seen = {alert.id for alert, _ in found} if member.without else set()
            found += [(alert, member.name) for alert in reading.findings if alert.id not in seen]
        found.sort(key=lambda each: by_stake(each[0]))
        report.findings = [msgspec.to_builtins(a) | {COLLECTOR: name} for a, name in found]
        report.notes += signed_notes(answers)
        return report

    def without_findings(
        self, request: Request, *, latency: bool = True, forecasts: bool = True
    ) -> Report:
        """Return a report, with the standing of each collector."""
        source = self.narrow(request, latency=latency)
        report = build_report(
            source, self.tables, request, self.settings.report, forecasts=forecasts
        )
        report.collectors = self.parts
        report.partial = any(part.lacking for part in self.parts)
        if report.partial and report.forecast:
            report.forecast.complete = False
            for row in report.forecast.rows:  # what is missing could tip it
                row.over_budget = row.over_budget if (row.over_budget or 0) > 0 else None
        entries = source.entries(request.since, source.snap(request.until))
        report.notes = [
            *wording.collector_notes(report),
            *_out_of_date(self.answers, request),
            *report.notes,
            *_namesakes(request, entries),
            *later_changes(source, report),
        ]
        return report


def open_sites(
    settings: CollectorSettings,
    tables: Tables,
    request: Request,
    answers: Answers,
    parts: list[CollectorPart],
    also: Iterable[str] | None,
) -> OpenedSites:
    """Return the collectors' answers as a source. Of this machine's tables, only budgets apply."""
    if tables.terms.currency != answers.currency:
        tables = dataclasses.replace(tables, budgets={}, label_budgets={})
    sites = {name: Site(price_per_kwh=0) for name in answers.tariffed}
    tables = dataclasses.replace(tables, terms=Terms(currency=answers.currency, sites=sites))
    kept = answers.dimensions if also is None else (*dimensions_read(request, tables), *also)
    opened = OpenedSites(settings, tables, request, SitesSource(answers, kept), None)
    opened.answers, opened.parts = answers, parts
    return opened


def _out_of_date(answers: Answers, request: Request) -> Iterator[str]:
    """Name each collector that answers, but whose data stops short of a range that ends now."""
    recent = answers.now - periods.OUT_OF_DATE
    for member in answers.members if (request.until or answers.now) > recent else ():
        if (extent := member.holds.extent) and extent[1] < recent:
            newest = format_time(int(extent[1]), request.zone)
            yield f"The newest data of {member.name} is from {newest}. It has booked none since."


def _namesakes(request: Request, entries: list[Entry]) -> Iterator[str]:
    """Say so if one row holds the hosts or racks of one name at several sites."""
    passes = selector(request.where)
    if {"site", COLLECTOR} & {*request.by}:
        return
    for dimension in (name for name in ("rack", "host") if name in (*request.by, *request.where)):
        places: dict[str, set[str]] = defaultdict(set)
        for account, _ in entries:
            if (name := account.value(dimension)) and passes(account):
                places[name].add(account.site or account.value(COLLECTOR))
        if names := sorted(name for name, sites in places.items() if len(sites) > 1):
            yield (
                f"Several sites have a {dimension} named {some(names, 3)}, and they are added up. "
                "Group by site or collector as well to tell them apart."
            )
