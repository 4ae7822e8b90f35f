"""Reconciling a month, adopting its bill's prices, and taking them back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import fsum
from pathlib import Path

from fleet_collector.analysis.months import find_month
from fleet_collector.analysis.reconcile import BillComparison, Reconciliation, compare
from fleet_collector.ingest.bills.request import BillRequest
from fleet_collector.ledger import books, files, invoices, reconciliations, schema
from fleet_collector.ledger.adjustments import Cause
from fleet_collector.ledger.reconciliations import Reconciled
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_cost.invoices.adoption import Adoption, adopt
from fleet_cost.sheets import Layout
from fleet_cost.terms import Terms


@dataclass(frozen=True, kw_only=True)
class Reconciling:
    """The options of `fleetctl reconcile`."""

    tz: str | None = None
    sites: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    exchange: tuple[str, float] | None = None
    prorate: bool = False
    layout: Layout = field(default_factory=lambda: Layout(from_options=True))
    apply: bool = False
    complete: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Applied:
    """What `--apply` did, or would do."""

    dry_run: bool
    ledger_total: float  # afterwards
    kept_total: float  # the part of it for hosts that are not on the bill, which keep their prices
    closed: bool  # the month stays as it was closed, and the change is an adjustment
    replaces: list[str]


def reconcile_month(
    settings: CollectorSettings,
    paths: Sequence[Path],
    name: str,
    options: Reconciling,
    clock: Callable[[], float] = time.time,
) -> tuple[Reconciliation, Applied | None]:
    """Compare a month with a bill, adopt its prices if asked, and record how the month stands."""
    tables, applied, adoption = settings.tables(), None, None
    with Ledger.read(settings.state_dir, clock) as ledger:
        month = find_month(ledger, name, options.tz)
        request = BillRequest(
            month=month.name,
            since=month.since,
            until=month.until,
            currency=tables.terms.currency,
            catalogue=tables.catalogue,
            tags=options.tags,
            exchange=options.exchange,
            prorate=options.prorate,
            layout=options.layout,
        )
        comparison = compare(ledger, tables, paths, request, options.sites)
    result = comparison.result
    result.notes.extend(tables.warnings)
    if options.apply:
        zone = str(month.zone)
        adoption = adopt(comparison.matches, comparison.edges, zone, complete=options.complete)
        metered = (each for found in comparison.matches for each in found.metered.items())
        kept = round(fsum(host.cost for key, host in metered if key not in adoption.rates), 9)
        replaces = [each.source for each in comparison.replaces]
        total = result.invoice_total + kept
        applied = Applied(options.dry_run, total, kept, bool(month.closing), replaces)
    path = settings.state_dir / schema.FILE
    if not options.dry_run and (applied or path.exists()):
        try:
            with files.explained(path), Ledger.open(settings.state_dir, clock) as ledger:
                if adoption:
                    _apply(ledger, tables.terms, comparison, adoption)
                with ledger.writing():
                    reconciliations.save(ledger, name, _standing(comparison, applied, clock()))
        except InputError as error:
            if applied:
                raise
            result.notes.append(f"This result was not recorded for fleetctl close: {error}.")
    return result, applied


def _apply(ledger: Ledger, terms: Terms, comparison: BillComparison, adoption: Adoption) -> None:
    """The first commit decides it: reports price what is not settled, so stopping later is safe."""
    result, replaced = comparison.result, comparison.replaces
    if [each.adoption for each in replaced] != [adoption]:
        with books.changing(ledger, Cause("reconcile", f"Prices of the bill {result.source}")):
            held = {
                each.id for each in invoices.within(ledger, adoption.edges[0], adoption.edges[-1])
            }
            if held != {each.id for each in (*replaced, *comparison.others)}:
                raise InputError(f"another bill was applied to {result.month} meanwhile; try again")
            numbers, under = [each.id for each in replaced], books.register(ledger, terms)
            invoices.add(ledger, result.month, result.source, adoption, numbers, under)
    books.settle(ledger)


def _standing(comparison: BillComparison, applied: Applied | None, now: float) -> Reconciled:
    """Return how the whole month stands, with the bills that price its other hosts."""
    result, others = comparison.result, comparison.others
    elsewhere = fsum(cost for each in others for cost in each.adoption.after.values())
    return Reconciled(
        source=", ".join([*(each.source for each in others), result.source]),
        time=now,
        invoice_total=result.invoice_total + elsewhere,
        ledger_total=(applied or result).ledger_total + elsewhere,
        unexplained=0.0 if applied else result.causes[-1].amount,
        applied=bool(applied),
        compared_bill=result.invoice_total,
        compared_ledger=result.ledger_total,
        causes=result.causes,
        notes=result.notes,
    )


def undo_bill(
    settings: CollectorSettings, name: str, clock: Callable[[], float] = time.time
) -> str:
    """Give a month the prices that it had before its last bill, and return that bill's name."""
    with (
        files.explained(settings.state_dir / schema.FILE),
        Ledger.open(settings.state_dir, clock) as ledger,
    ):
        month = find_month(ledger, name, None).name
        with books.changing(ledger, Cause("reconcile", "A bill's prices were taken back")):
            if (source := invoices.undo(ledger, month)) is None:
                raise InputError(f"--undo: no bill was applied to {month}; check --month")
        books.settle(ledger)
    return source
