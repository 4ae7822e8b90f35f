"""A calendar month as finance has it: its range, its state, and what is doubtful about it."""

import re
from collections.abc import Iterator
from datetime import tzinfo
from typing import NamedTuple

from fleet_collector.analysis.figures import Sums
from fleet_collector.analysis.sources import SPEND_FIELDS, Entry, LedgerSource
from fleet_collector.ledger import (
    closed,
    closings,
    invoices,
    periods,
    queries,
    reconciliations,
    repricing,
)
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.queries import group
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.labels import spell_out
from fleet_core.text import count, money, some
from fleet_core.units import DAY, HOUR, format_time, parse_zone
from fleet_cost.invoices.adoption import key_of
from fleet_cost.sharing import Sharing
from fleet_cost.tables import Tables
from fleet_cost.usage import Account


class Month(NamedTuple):
    """A month in the zone that it is closed in, or would be."""

    name: str  # such as 2026-03
    zone: tzinfo
    since: int
    until: int
    closing: Closing | None


class CloseDoubt(NamedTuple):
    """A reason to wait before closing."""

    kind: str
    text: str


def find_month(ledger: Ledger, name: str, tz: str | None) -> Month:
    """Return the month that a user names. Its zone is the closed months', or else the bills'."""
    if not re.fullmatch(r"(19[7-9]\d|2\d\d\d)-(0[1-9]|1[0-2])", name, re.ASCII):
        raise InputError(f"{name!r} is not a month; write it like 2026-03")
    closes = closings.in_force(ledger)
    zone = parse_zone(tz or (closes[0].tz if closes else invoices.zone(ledger, name) or "UTC"))
    if closes and str(zone) != closes[0].tz:
        raise InputError(
            f"--tz: months are closed in {closes[0].tz}, and those of another zone would overlap "
            "them; leave it out, or reopen them all"
        )
    if closing := next((each for each in closes if each.month == name), None):
        return Month(name, zone, closing.since, closing.until, closing)
    return Month(name, zone, *closings.edges(ledger, name, zone), None)


def doubts(ledger: Ledger, tables: Tables, month: Month) -> list[CloseDoubt]:
    """Return what is doubtful about an open month's figures."""
    source = LedgerSource(ledger, tables, ())
    entries = source.entries(month.since, month.until)
    if not entries:
        return [CloseDoubt("empty", f"Nothing was booked in {month.name}.")]
    currency = source.currency(month.since, month.until)
    whole = group(entries, ())[()]
    return [
        *_of_hours(entries, whole, currency),
        *_of_range(ledger, tables, month),
        *_of_sharing(tables.sharing, [account for account, _ in entries]),
        *_of_bill(ledger, month, whole.cost, currency),
        *_of_applied_bills(ledger, month, currency),
    ]


def _of_hours(entries: list[Entry], whole: Sums, currency: str) -> Iterator[CloseDoubt]:
    def hours(field: str) -> str:
        kinds = sorted({account.accelerator for account, sums in entries if getattr(sums, field)})
        return f"{count(getattr(whole, field) / HOUR)} device-hours ({some(kinds)})"

    if whole.unpriced_s:
        yield CloseDoubt("unpriced", f"{hours('unpriced_s')} have no price, and are not charged.")
    if whole.list_priced_s:
        yield CloseDoubt("list_prices", f"{hours('list_priced_s')} are at list prices, not yours.")
    if (unseen := (whole.unobserved_s - whole.unused_capacity_s) / HOUR) > 1e-4:
        cost = money(max(0.0, whole.unobserved_cost - whole.unused_capacity_cost), currency)
        yield CloseDoubt("unobserved", f"{count(unseen)} device-hours ({cost}) went unobserved.")


def _of_range(ledger: Ledger, tables: Tables, month: Month) -> Iterator[CloseDoubt]:
    first, last = periods.extent(ledger) or (month.since, month.until)
    for missing, verb, time in (
        (first - month.since, "starts", first),
        (month.until - last, "ends", last),
    ):
        if missing > HOUR:
            yield CloseDoubt("partial", f"The data {verb} at {format_time(time, month.zone)}.")
    if repricing.stale_since(ledger, tables.terms, month.since, month.until) is not None:
        yield CloseDoubt(
            "stale_tables",
            "The tables have changed since some of it was booked; fleetctl reprice applies them.",
        )
    before = periods.within(ledger, month.since - 28 * DAY, month.since)
    if before and closings.in_force(ledger) and not closings.holding(ledger, month.since - 1):
        yield CloseDoubt("earlier_month_open", "The month before it is still open.")


def _of_sharing(sharing: Sharing, accounts: list[Account]) -> Iterator[CloseDoubt]:
    """A mistyped name would otherwise leave the cost to the default rule, unseen."""
    for rule in sharing.rules:
        if not any(map(rule.selects, accounts)):
            scope = spell_out(pair for pair in rule.scope if pair[1])
            yield CloseDoubt("unmatched_sharing", f"The sharing rule for {scope} matches nothing.")
    if unseen := sorted(sharing.splits.keys() - {each.workload.casefold() for each in accounts}):
        yield CloseDoubt("unmatched_sharing", f"The split workloads {some(unseen)} did not run.")


def _of_bill(ledger: Ledger, month: Month, cost: float, currency: str) -> Iterator[CloseDoubt]:
    applied = [
        b for b in invoices.within(ledger, month.since, month.until) if b.month == month.name
    ]
    if bill := reconciliations.latest(ledger, month.name):
        source, total, unexplained = bill.source, bill.invoice_total, bill.unexplained
    elif applied:  # an undo has put them back in force
        source, unexplained = some([each.source for each in applied]), 0.0
        total = sum(amount for each in applied for amount in each.adoption.after.values())
    else:
        yield CloseDoubt(
            "unreconciled", "No bill was compared with it; fleetctl reconcile does that."
        )
        return
    if abs(rest := total - cost) >= 0.005:
        yield CloseDoubt(
            "unreconciled",
            f"The bill ({source}) is {money(abs(rest), currency)} "
            f"{'more' if rest > 0 else 'less'} than the ledger"
            + f", with {money(unexplained, currency)} unexplained" * (abs(unexplained) >= 0.005)
            + ".",
        )


def _of_applied_bills(ledger: Ledger, month: Month, currency: str) -> Iterator[CloseDoubt]:
    """Data that comes after a bill adds to its total, in this month or in one that it adjusts."""
    adjusted = (each.closing for each in closed.posted(ledger, month.since, month.until))
    for since, until in sorted(
        {(month.since, month.until), *((c.since, c.until) for c in adjusted)}
    ):
        bills = invoices.within(ledger, since, until)
        bills = [b for b in bills if (b.adoption.edges[0], b.adoption.edges[-1]) == (since, until)]
        books = queries.by_account(ledger, since, until, fields=SPEND_FIELDS) if bills else {}
        keys = {key for bill in bills for key in bill.adoption.after}
        drift = sum(amounts.cost for account, amounts in books.items() if key_of(account) in keys)
        drift -= sum(cost for bill in bills for cost in bill.adoption.after.values())
        if abs(drift) >= 0.005:
            yield CloseDoubt(
                "stale_bill",
                f"The data of {bills[0].month} has changed since "
                f"{some([bill.source for bill in bills])} was applied, and costs "
                f"{money(abs(drift), currency)} {'more' if drift > 0 else 'less'} than was billed; "
                "apply it again.",
            )
