"""A request and its source, held at one state while a document is made from them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from fleet_collector import callers
from fleet_collector.alerting.findings import findings
from fleet_collector.analysis.narrowing import subject_filter
from fleet_collector.analysis.price_list import table_doubts
from fleet_collector.analysis.report import Report
from fleet_collector.analysis.reporting import build_report, dimensions_read
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import LedgerSource, ReportSource, keeping
from fleet_collector.analysis.team_limits import visible_hosts
from fleet_collector.ledger import hosts
from fleet_collector.ledger.queries import Where
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.text import plural
from fleet_cost.tables import Tables
from fleet_rules.alerts import Alert

SourceName = Literal["ledger", "influxdb", "sites"]

# A report reads its range, the one before, the month and the last week.
_REMEMBERED_RANGES = 4
_MAX_DOUBTS = 10


class Opened(NamedTuple):
    """What every format is made from."""

    settings: CollectorSettings
    tables: Tables
    request: Request
    source: ReportSource
    ledger: Ledger | None

    def report(self) -> Report:
        """Return the report."""
        if self.ledger:
            return report_from_ledger(self.settings, self.tables, self.ledger, self.request)
        return build_report(self.source, self.tables, self.request, self.settings.report)


@contextlib.contextmanager
def open_report(
    settings: CollectorSettings, request: Request, name: SourceName, now: float
) -> Iterator[Opened]:
    """Open a source. Its clock stands still, so that every part of a document agrees."""
    if name == "sites":
        raise InputError("--source sites is for the report, the Overview and Explore alone")
    tables = settings.tables()
    if name == "influxdb":
        from fleet_collector.analysis.influx_source import InfluxSource, as_stored

        source = _cached(InfluxSource(settings, tables))
        yield Opened(settings, tables, as_stored(request), source, None)
        return
    with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
        yield Opened(settings, tables, request, _cached(LedgerSource(ledger, tables)), ledger)


def report_from_ledger(
    settings: CollectorSettings, tables: Tables, ledger: Ledger, request: Request
) -> Report:
    """Return a report, with findings, from one state of the ledger."""
    with ledger.reading():
        source, ungrouped = (
            LedgerSource(ledger, tables, names, keeping(names))
            for each in (request, dataclasses.replace(request, by=()))
            for names in [dimensions_read(each, tables)]
        )
        report = build_report(source, tables, request, settings.report, ungrouped=ungrouped)
        since, until = source.snap(request.since), source.snap(request.until)
        found = ledger_findings(settings, tables, ledger, request.where, since, until)
        report.findings = msgspec.to_builtins(found)
        report.notes += later_notes(ledger, source, request, report)
        report.notes += name_doubts(ledger, tables, until, request.by) if report.rows else []
    if settings.collectors and not report.data_since:
        report.notes.append("This is one ledger. --source sites asks the listed collectors.")
    return report


def ledger_findings(
    settings: CollectorSettings,
    tables: Tables,
    ledger: Ledger,
    where: Where,
    since: int,
    until: int,
) -> list[Alert]:
    """Return the findings of a range that pass some filters."""
    keeps = subject_filter(
        where, lambda: LedgerSource(ledger, tables).entries(since, until, spend_only=True)
    )
    return findings(settings, tables, ledger, since, until, keeps=keeps)


def name_doubts(ledger: Ledger, tables: Tables, until: int, by: Sequence[str]) -> list[str]:
    """Point to the names in the tables that look mistyped."""
    slips = [] if callers.current().limited else table_doubts(ledger, tables, until, by)
    notes = [f"Check the names: {slip}" for slip in slips[:_MAX_DOUBTS]]
    if more := slips[_MAX_DOUBTS:]:
        notes.append(f"fleetctl prices lists {len(more):,} more names to check.")
    return notes


def later_notes(
    ledger: Ledger, source: ReportSource, request: Request, report: Report
) -> Iterator[str]:
    """Say what has changed a report's closed months since, and what may yet change its figures."""
    yield from later_changes(source, report)
    yield from silent_hosts(ledger, source.snap(request.since), source.snap(request.until))


def silent_hosts(ledger: Ledger, since: int, until: int) -> Iterator[str]:
    """Say so if hosts stopped reporting in a range."""
    heard_before = min(until, ledger.clock()) - 60
    quiet = visible_hosts(ledger, hosts.listing(ledger, heard_before=heard_before))
    silent = [
        h.host for h in quiet if h.state == "silent" and not h.prepaid and (h.heard or 0) > since
    ]
    if silent:
        names = ", ".join(silent[:3]) + (", ..." if len(silent) > 3 else "")
        yield (
            f"{plural(len(silent), 'host')} stopped reporting ({names}). That time is billed only "
            "if a host returns without having rebooted."
        )


def later_changes(source: ReportSource, report: Report) -> Iterator[str]:
    """Point from each closed month to those of its adjustments that the report does not show."""
    shown = {(row.month, row.cause) for row in report.adjustments}
    posted = source.adjustments(0, source.snap(None)) if report.closed else []
    changed = {
        each.closing.month
        for each in posted
        if each.closing and (each.closing.month, each.cause.text) not in shown
    }
    for month in (each.month for each in report.closed if each.month in changed):
        yield f"{month} was corrected after its close. Later months' reports have the adjustments."


def _cached(source: ReportSource) -> ReportSource:
    source.entries = functools.lru_cache(_REMEMBERED_RANGES)(source.entries)  # type: ignore[method-assign]
    return source
