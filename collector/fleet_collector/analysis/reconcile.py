"""A month of the ledger against a bill."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from math import fsum
from pathlib import Path

from fleet_collector.analysis.figures import ratio
from fleet_collector.analysis.sources import LedgerSource
from fleet_collector.ingest.bills.files import read_bill
from fleet_collector.ingest.bills.request import BillRequest
from fleet_collector.ledger import hosts, invoices, periods, queries
from fleet_collector.ledger.invoices import AdoptedBill
from fleet_collector.ledger.reconciliations import BillCause, HostAmount
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError, suggest
from fleet_core.labels import PROVIDER
from fleet_core.text import plural, some
from fleet_core.units import DAY, HOUR, format_time
from fleet_cost.invoices.adoption import key_of, machines_of
from fleet_cost.invoices.causes import KINDS, Difference, differences, invoiced
from fleet_cost.invoices.lines import Bill, Metered, Payer
from fleet_cost.invoices.matching import Match, match, resource_key, settle_hours
from fleet_cost.names import short_name
from fleet_cost.tables import Tables
from fleet_cost.tariffs import Tariffs

LARGEST = 10  # hosts listed under a cause

_FIELDS = ("busy_cost", "idle_cost", "unobserved_cost", "busy_s", "idle_s", "unobserved_s")
_DUST = 1e-5  # what adding up a month's periods can leave in an amount of money


@dataclass(frozen=True)
class BilledMachine:
    """A machine on the bill, a host in the ledger, or both."""

    name: str
    hosts: list[str]
    resource_ids: list[str]
    matched_by: str | None
    invoice_cost: float
    ledger_cost: float
    invoice_device_hours: float | None
    ledger_device_hours: float
    invoice_rate: float | None  # a device-hour, before credits and tax
    invoice_plan: str | None  # that most of it was billed under


@dataclass(frozen=True, kw_only=True)
class Reconciliation:
    """The causes add up to `difference`, which is the invoice's total minus the ledger's."""

    month: str
    since: str
    until: str
    currency: str
    source: str
    format: str
    simulated: bool
    accelerator_lines: int
    invoice_total: float  # amortized
    billed_total: float
    other_total: float
    ledger_total: float
    difference: float
    causes: list[BillCause]
    machines: list[BilledMachine]
    notes: list[str]


@dataclass(frozen=True)
class BillComparison:
    """A reconciliation, and what adopting its bill takes."""

    result: Reconciliation
    matches: list[Match]  # with the costs that the tables gave, before any bill that it replaces
    edges: list[int]
    replaces: list[AdoptedBill]
    others: list[AdoptedBill]  # of the month's other hosts


def compare(
    ledger: Ledger,
    tables: Tables,
    paths: Sequence[Path],
    request: BillRequest,
    sites: Collection[str] = (),
) -> BillComparison:
    """Compare a bill with the ledger. With `sites`, hosts elsewhere count only if it has them."""
    now = periods.floor(ledger.clock())
    since, until = int(request.since), int(request.until)
    if since >= now:
        raise InputError(f"--month: {request.month} has not begun; name an earlier month")
    ids = _resource_ids(ledger, tables)
    known = {short_name(name) for name in hosts.inventory(ledger)}
    known |= {resource_key(each) for each in ids}
    bill = read_bill(paths, replace(request, known=known))
    last = max((line.until or now for line in bill.lines if line.kind == "usage"), default=now)
    if until > now:  # a bill so far lags the ledger
        until = min(now, max(periods.ceiling(last), since + HOUR))
        bill.notes.append(f"The month is not over, so it is compared up to {format_time(until)}.")
    edges = sorted({since, until, *range(periods.ceiling(since, DAY), until, DAY)})
    with ledger.reading():
        currency = LedgerSource(ledger, tables).currency(since, until)
        metered = _metered(ledger, tables, edges)
        adopted = invoices.within(ledger, since, until)
    if currency != request.currency:
        raise InputError(
            f"{request.month} is priced in {currency}, and the tables are in {request.currency}; "
            f"run fleetctl reprice --since {request.month}"
        )
    for each in adopted:
        if each.adoption.edges[0] != since:
            raise InputError(
                f"{each.source} was applied to {each.month} in {each.adoption.tz}, which overlaps "
                f"a month of another zone; leave out --tz, or first run this with --undo --month "
                f"{each.month}"
            )

    wanted = _sites(sites, {each.payer.site for each in metered.values()})
    running = {name: each for name, each in metered.items() if any(each.hours)}
    machines = machines_of(match(bill.lines, running, ids, tables.catalogue, wanted), aliases=True)
    replaces = [
        each
        for each in adopted
        if machines.intersection(each.adoption.machines) or not (machines or each.adoption.machines)
    ]
    others = [each for each in adopted if each not in replaces]
    for each in others:
        if freed := sorted(machines & each.adoption.rates.keys()):
            raise InputError(
                f"{each.source} was applied with --complete, which made {some(freed)} free; "
                "apply it again without that, and give --complete with the month's last bill"
            )
    current = _before_bills(metered, replaces, others)
    matches = [
        each
        for each in match(bill.lines, metered, ids, tables.catalogue, wanted)
        if each.lines
        or not wanted
        or any(host.payer.site.casefold() in wanted for host in each.metered.values())
    ]
    if settle_hours(matches):
        bill.notes.append(
            "The bill does not say whose hours it counts. They fit the devices', and are read so."
        )
    bill.notes += _doubts(bill, matches, replaces, others)
    after = bisect.bisect_left(edges, last)
    if any(
        any(host.hours[after:]) for each in matches if each.usage for host in each.metered.values()
    ):
        bill.notes.append(
            f"The bill ends at {format_time(last)}, and its hosts ran on. Is it the final one?"
        )
    found = differences(matches, (d for each in replaces for d in each.adoption.absorbed))
    invoice_total = sum(map(invoiced, matches), Decimal())
    difference = sum((each.amount for each in found), Decimal())
    result = Reconciliation(
        month=request.month,
        since=format_time(since),
        until=format_time(until),
        currency=currency,
        source=", ".join(path.resolve().name for path in paths),
        format=bill.format,
        simulated=any(each.payer.simulated for each in metered.values()),
        accelerator_lines=bill.count,
        invoice_total=float(invoice_total),
        billed_total=round(bill.billed_total, 9),
        other_total=round(bill.other_total, 9),
        ledger_total=float(invoice_total - difference),
        difference=float(difference),
        causes=_causes(found),
        machines=sorted((_machine(m, current) for m in matches if m.name), key=lambda m: m.name),
        notes=bill.notes,
    )
    return BillComparison(result, matches, edges, replaces, others)


def _resource_ids(ledger: Ledger, tables: Tables) -> dict[str, set[str]]:
    """Return the hosts of each id. hosts.csv beats what agents say."""
    found: dict[str, set[str]] = defaultdict(set)
    listed = {resource_key(each) for each in tables.resource_ids}
    for resource, host in hosts.resource_ids(ledger):
        if resource_key(resource) not in listed:
            found[resource].add(host)
    return found | tables.resource_ids


def _metered(ledger: Ledger, tables: Tables, edges: list[int]) -> dict[str, Metered]:
    inventory, tariffs = hosts.inventory(ledger), Tariffs(tables.terms)
    found: dict[str, Metered] = {}
    for day, span in enumerate(pairwise(edges)):
        books = queries.by_account(ledger, *span, fields=_FIELDS, silence=tariffs)
        for account, amounts in books.items():
            if (each := found.get(name := key_of(account))) is None:
                payer = Payer(account.host, account.site, accelerator=account.accelerator)
                each = found[name] = Metered(payer, [0.0] * (len(edges) - 1))
                each.provider = account.value(PROVIDER)
                if series := inventory.get(account.host):
                    each.devices = max(series.host_devices, 1)
                    each.payer = Payer(
                        series.host,
                        account.site,
                        series.rack,
                        series.team,
                        account.accelerator,
                        series.labels,
                        bool(series.simulated),
                    )
            each.hours[day] += amounts.billed_s / HOUR
            each.cost += amounts.cost
            each.owned |= account.plan == "owned"
    for each in found.values():  # the order of the sum must not show
        each.hours = [round(hours, 9) for hours in each.hours]
    return {name: each for name, each in found.items() if each.cost or any(each.hours)}


def _before_bills(
    metered: dict[str, Metered], replaced: list[AdoptedBill], others: list[AdoptedBill]
) -> dict[str, float]:
    """Take out what other bills cover, and what the replaced ones changed.

    Return each host's cost with the replaced ones.
    """
    for adoption in (each.adoption for each in others):
        for name in adoption.after.keys() & metered.keys():
            metered[name].cost -= adoption.after[name]
            if name in adoption.rates or abs(metered[name].cost) < _DUST:
                del metered[name]
    current = {name: each.cost for name, each in metered.items()}
    for adoption in (each.adoption for each in replaced):
        for name, after in adoption.after.items():
            each = metered.setdefault(name, Metered(Payer(name), [0.0]))
            drift = each.cost - after
            each.cost = adoption.before.get(name, 0.0) + (drift if abs(drift) > _DUST else 0.0)
            if not (each.cost or any(each.hours)):
                del metered[name]
    return current


def _sites(sites: Collection[str], known: set[str]) -> set[str]:
    wanted = {site.casefold() for site in sites}
    for site in wanted - {each.casefold() for each in known}:
        raise InputError(f"--site: the month has no site {site!r}{suggest(site, known)}")
    return wanted


def _doubts(
    bill: Bill, matches: list[Match], replaces: list[AdoptedBill], others: list[AdoptedBill]
) -> list[str]:
    notes = [f"The ledger's total has the prices of {each.source}." for each in replaces]
    notes += [f"The hosts that {each.source} has priced are left out." for each in others]
    used = [each for each in matches if each.usage and each.by != "commitment"]
    if not bill.lines:
        notes.append("The bill has no accelerator lines in this month.")
    strangers = any(each.name and not each.metered for each in used)
    if strangers and any(not each.lines for each in matches):
        notes.append(
            "If a machine that is not monitored and a host that is not invoiced are one, give the "
            "host its resource_id in hosts.csv, or pass --tag with the tag that holds its name."
        )
    for each in used:
        sites = sorted({host.payer.site for host in each.metered.values()} - {""})
        if each.by == "accelerator" and len(sites) > 1:
            notes.append(f"The {each.name} lines stand for hosts at {some(sites)}; see --site.")
    if blind := sum(bool(each.metered) and each.billed_hours is None for each in used):
        notes.append(
            f"The bill states no hours for {plural(blind, 'machine')}, so rate and hours cannot "
            "be told apart there, and the difference is unexplained."
        )
    return notes


def _causes(found: list[Difference]) -> list[BillCause]:
    causes = []
    for kind in KINDS:
        own = sorted((d for d in found if d.kind == kind), key=lambda d: (-abs(d.amount), d.host))
        named = [HostAmount(d.host, float(d.amount)) for d in own if d.host and round(d.amount, 2)]
        amount = float(sum((each.amount for each in own), Decimal()))
        causes.append(BillCause(kind, amount, len(named), named[:LARGEST]))
    return causes


def _machine(found: Match, current: dict[str, float]) -> BilledMachine:
    return BilledMachine(
        name=found.name,
        hosts=[name for name, each in sorted(found.metered.items()) if each.payer.host],
        resource_ids=sorted({line.resource for line in found.lines} - {""}),
        matched_by=found.by or None,
        invoice_cost=float(invoiced(found)),
        ledger_cost=round(sum(current.get(name, 0.0) for name in found.metered or [found.name]), 9),
        invoice_device_hours=found.billed_hours,
        ledger_device_hours=found.metered_hours,
        invoice_rate=ratio(fsum(line.amount for line in found.usage), found.billed_hours),
        invoice_plan=found.plan or None,
    )
