"""Closing a month, and reopening it."""

import contextlib
import time
from collections.abc import Callable, Iterator

import msgspec
from msgspec import Struct

from fleet_collector.analysis.months import CloseDoubt, Month, doubts, find_month
from fleet_collector.analysis.sources import LedgerSource
from fleet_collector.ledger import books, closed, closings, files, schema
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.units import format_time, parse_zone
from fleet_cost.tables import Tables


class CloseRecord(Struct, kw_only=True):
    """One close of a month, and its reopening if it had one."""

    month: str
    tz: str
    since: str
    until: str
    currency: str
    cost: float
    closed_at: str
    closed_by: str
    reason: str
    warnings: list[str]
    doubts: list[str]  # the kind of each warning
    reopened_at: str | None
    reopened_by: str | None
    reopening_reason: str | None


def close_month(
    settings: CollectorSettings,
    name: str,
    *,
    tz: str | None = None,
    by: str = "",
    reason: str = "",
    dry_run: bool = False,
    clock: Callable[[], float] = time.time,
) -> CloseRecord:
    """Freeze a month that has ended. Doubts are recorded, and do not stop it."""
    tables = settings.tables()
    with _opened(settings, clock, dry_run=dry_run) as ledger:
        if not dry_run:
            books.settle(ledger)  # in short transactions, so that the one below has little to do
        with ledger.reading() if dry_run else ledger.writing():
            month = find_month(ledger, name, tz)
            closing = _draft(ledger, tables, month, by, reason)
            if not dry_run:
                closed.close(ledger, closing, tables.terms)
    return _record(closing)


def reopen_month(
    settings: CollectorSettings,
    name: str,
    *,
    by: str = "",
    reason: str = "",
    clock: Callable[[], float] = time.time,
) -> CloseRecord:
    """Let a month move again. Its adjustments become part of it."""
    with _opened(settings, clock) as ledger:
        with ledger.writing():
            if not (closing := find_month(ledger, name, None).closing):
                raise InputError(f"{name} is not closed; fleetctl close lists the months that are")
            closed.reopen(ledger, closing, by, reason)
        books.settle(ledger)
        return next(_record(each) for each in closings.history(ledger) if each.id == closing.id)


def close_history(settings: CollectorSettings) -> list[CloseRecord]:
    """Return every close, by month."""
    with Ledger.read(settings.state_dir) as ledger:
        return list(map(_record, closings.history(ledger)))


@contextlib.contextmanager
def _opened(
    settings: CollectorSettings, clock: Callable[[], float], *, dry_run: bool = False
) -> Iterator[Ledger]:
    with (
        files.explained(settings.state_dir / schema.FILE),
        (Ledger.read if dry_run else Ledger.open)(settings.state_dir, clock) as ledger,
    ):
        yield ledger


def _draft(ledger: Ledger, tables: Tables, month: Month, by: str, reason: str) -> Closing:
    if month.closing:
        raise InputError(
            f"{month.name} was closed on {format_time(month.closing.closed_at, month.zone)[:10]}; "
            "to close it with later figures, first run this with --reopen"
        )
    if ledger.clock() < month.until:
        ends = format_time(month.until, month.zone)
        raise InputError(f"{month.name} is not over; close it after {ends}")
    source = LedgerSource(ledger, tables, ())
    entries = source.entries(month.since, month.until, spend_only=True)
    return Closing(
        id=0,
        month=month.name,
        tz=str(month.zone),
        since=month.since,
        until=month.until,
        currency=source.currency(month.since, month.until),
        terms=0,
        sharing=msgspec.json.encode(tables.sharing),
        doubts=msgspec.json.encode(doubts(ledger, tables, month)),
        cost=float(sum(sums.cost for _, sums in entries)),
        closed_at=ledger.clock(),
        closed_by=by,
        reason=reason,
    )


def _record(closing: Closing) -> CloseRecord:
    zone, reopened = parse_zone(closing.tz), closing.reopened_at
    found = msgspec.json.decode(closing.doubts, type=list[CloseDoubt])
    return CloseRecord(
        month=closing.month,
        tz=closing.tz,
        since=format_time(closing.since, zone),
        until=format_time(closing.until, zone),
        currency=closing.currency,
        cost=closing.cost,
        closed_at=format_time(closing.closed_at, zone),
        closed_by=closing.closed_by,
        reason=closing.reason,
        warnings=[doubt.text for doubt in found],
        doubts=[doubt.kind for doubt in found],
        reopened_at=format_time(reopened, zone) if reopened else None,
        reopened_by=closing.reopened_by if reopened else None,
        reopening_reason=closing.reopening_reason if reopened else None,
    )
