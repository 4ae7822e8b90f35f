"""Why spend changed between two periods, from the same sums as the report's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC
from typing import NamedTuple

from msgspec.structs import asdict

from fleet_collector.analysis.narrowing import Folding
from fleet_collector.analysis.request import Request, calendar, month_start, previous_range
from fleet_collector.analysis.sources import Entry, LedgerSource, booked_until, simulated_share
from fleet_collector.ledger import periods
from fleet_collector.ledger.queries import Key, KeyOf, selector
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import ReportSettings
from fleet_core.errors import InputError
from fleet_core.labels import CALENDAR, check_dimensions
from fleet_core.text import UNASSIGNED, count, some
from fleet_core.units import DAY, HOUR, format_duration, format_time
from fleet_cost.changes.causes import Change, Contributor
from fleet_cost.changes.spend import SpendLine, Stretch, explain_spend
from fleet_cost.changes.tokens import Serving, explain_token_cost
from fleet_cost.quantities import merge
from fleet_cost.tables import Tables
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import Account, changes_anything

Span = tuple[int, int]


class GroupChange(Change, kw_only=True):
    """One group's change, explained as if the group were the whole fleet."""

    group: dict[str, str]
    token_cost: Change | None


class Explanation(Change, kw_only=True):
    """The answer of `fleetctl explain`. Its JSON is a public interface."""

    since: str
    until: str
    previous_since: str
    previous_until: str
    tz: str
    currency: str
    simulated: bool
    by: list[str]
    filters: dict[str, list[str]]
    token_cost: Change | None  # per million output tokens, of the devices that served
    rows: list[GroupChange]  # the greatest change first
    notes: list[str]


class _Booked(NamedTuple):
    """What a period holds that passes the filters."""

    entries: list[Entry]
    posted: list[tuple[Account, str, float]]  # adjustments to closed months, each with its name


class _Side(NamedTuple):
    """One of the two periods."""

    name: str
    span: Span
    workloads: set[str]  # of the whole fleet
    booked: _Booked
    silent: int  # seconds in which no device reported
    missing: int  # those of them in a silence of a day or more, or outside the data
    unseen: dict[Account, float]  # the device-seconds of prepaid capacity billed in those

    @property
    def seconds(self) -> int:
        return self.span[1] - self.span[0]


def explain_change(
    ledger: Ledger,
    tables: Tables,
    request: Request,
    settings: ReportSettings,
    against: tuple[float, float] | None = None,
) -> Explanation:
    """Return the causes of the change from `against`, or else from the period before."""
    if unit := next((name for name in request.by if name in CALENDAR), None):
        raise InputError(f"--by {unit}: choose the periods with --since and --until, or --month")
    with ledger.reading():
        source = LedgerSource(ledger, tables)
        check_dimensions(request.by, source.dimensions(), "--by")
        check_dimensions(request.where, source.dimensions(), "--where")
        spans = _spans(source, request, against)
        was, currency = (source.currency(*span) for span in spans)
        if was != currency:
            raise InputError(
                f"the periods are priced in {was} and in {currency}; "
                f"run fleetctl reprice --since {format_time(min(spans)[0])}"
            )
        old, new = (
            _side(name, span, ledger, source, request)
            for name, span in zip(("the earlier period", "this period"), spans, strict=True)
        )
        both = [*old.booked.entries, *new.booked.entries]
        simulated = simulated_share(source, min(spans)[0], both) != 0
        notes = dict.fromkeys(note for span in spans for note in source.notes(*span))
    stretch, lasting = _stretch(old, new), old.workloads & new.workloads
    monthly = _priced_monthly(old, Tariffs(tables.terms))

    def spend(before: _Booked, after: _Booked) -> Change:
        lines = list(_lines(before, old, monthly)), list(_lines(after, new, monthly))
        return explain_spend(*lines, stretch, lasting, _adjustments(before, after))

    def tokens(before: _Booked, after: _Booked) -> Change | None:
        served = _serving(before.entries), _serving(after.entries)
        return explain_token_cost(*served, settings.input_weight)

    folding = Folding(both, request.own_labels, request.where, settings.max_label_values)
    rows = [
        GroupChange(
            **asdict(spend(*pair)),
            group={name: value or UNASSIGNED for name, value in zip(request.by, key, strict=True)},
            token_cost=tokens(*pair),
        )
        for key, pair in sorted(_grouped(old.booked, new.booked, request.by, folding.key).items())
    ]
    return Explanation(
        **asdict(spend(old.booked, new.booked)),
        since=format_time(new.span[0], request.zone),
        until=format_time(new.span[1], request.zone),
        previous_since=format_time(old.span[0], request.zone),
        previous_until=format_time(old.span[1], request.zone),
        tz=str(request.zone),
        currency=currency,
        simulated=simulated,
        by=list(request.by),
        filters=request.filters,
        token_cost=tokens(old.booked, new.booked),
        rows=sorted(rows, key=lambda row: -round(abs(row.change), 8)),
        notes=[*_doubts(old), *_doubts(new), *_list_price_note(both), *folding.notes, *notes],
    )


def _spans(
    source: LedgerSource, request: Request, against: tuple[float, float] | None
) -> tuple[Span, Span]:
    """Return both periods. One that has not ended is compared with as much of the one before."""
    since, until = source.snap(request.since), source.snap(request.until)
    start, end = against or previous_range(since, until, request.zone)
    reached = periods.floor(booked_until(source.extent(), source.now))
    if reached < until:
        until = reached
        end = end if against else min(end, start + until - since)
    earlier = source.snap(max(0, start)), source.snap(max(0, min(end, reached)))
    if until <= since:
        raise InputError("no whole quarter hour of this period has passed; move --since back")
    if earlier[1] <= earlier[0]:
        raise InputError(
            "the period to compare with lies before 1970 or in the future; move its start"
        )
    return earlier, (since, until)


def _side(name: str, span: Span, ledger: Ledger, source: LedgerSource, request: Request) -> _Side:
    (since, until), wanted = span, selector(request.where)
    entries = source.entries(since, until)
    silent = missing = 0
    unseen: dict[Account, float] = defaultdict(float)
    for begin, end in periods.silences(ledger, since - DAY, until + DAY):
        low, high = max(begin, since), min(end, until)
        silent += max(0, high - low)
        if low < high and end - begin >= DAY:
            missing += high - low
            for account, sums in source.entries(low, high):
                unseen[account] += sums.billed_s
    workloads = {account.workload for account, _ in entries}
    posted = [
        (account, f"{each.cause.kind} for {each.closing and each.closing.month}", sums.cost)
        for each in source.adjustments(since, until)
        for account, sums in each.entries
        if wanted(account) and changes_anything(sums)
    ]
    booked = _Booked([entry for entry in entries if wanted(entry[0])], posted)
    return _Side(name, span, workloads, booked, silent, missing, unseen)


def _stretch(old: _Side, new: _Side) -> Stretch:
    """Compare the periods' lengths or, where data is missing, the time for which there is some."""
    longer = new.seconds / old.seconds
    monthly_rate = _months_in(new.span) / _months_in(old.span) / longer
    if not (old.missing or new.missing):
        return Stretch(longer, longer, monthly_rate)
    had, has = old.seconds - old.silent, new.seconds - new.silent
    data = has / had if had else math.inf if has else longer
    # Days that have no data cost nothing, so the calendar explains no more than the data shows.
    return Stretch(sorted((1, longer, data))[1], data, monthly_rate)


def _months_in(span: Span) -> float:
    """Return how many UTC months a span is, each day counted as its part of its own month."""
    return sum(
        (end - start) / (month_start(start, UTC, 1) - month_start(start, UTC))
        for _, start, end in calendar(*span, UTC, "month")
    )


def _priced_monthly(side: _Side, tariffs: Tariffs) -> set[Account]:
    """Return the accounts whose month costs the same however many days it has."""
    if not any(row.calendar for row in (*tariffs.terms.prices, *tariffs.terms.capacity)):
        return set()

    def is_monthly(account: Account, time: int) -> bool:
        tariff = tariffs.of(account.series(), time)
        row = next((pool for pool in tariff.capacity if pool.plan == account.plan), tariff.price)
        return bool(row and row.calendar)

    since, until = side.span
    return {a for a, _ in side.booked.entries if is_monthly(a, since) or is_monthly(a, until - 1)}


def _grouped(
    old: _Booked, new: _Booked, by: Sequence[str], key: KeyOf
) -> dict[Key, tuple[_Booked, _Booked]]:
    groups: dict[Key, tuple[_Booked, _Booked]]
    groups = defaultdict(lambda: (_Booked([], []), _Booked([], [])))
    for at, side in enumerate((old, new)):
        for entry in side.entries:
            groups[key(entry[0], by)][at].entries.append(entry)
        for posting in side.posted:
            groups[key(posting[0], by)][at].posted.append(posting)
    return groups


def _lines(booked: _Booked, side: _Side, monthly: set[Account]) -> Iterator[SpendLine]:
    for account, sums in booked.entries:
        line = SpendLine(account, sums.billed_s / HOUR, sums.cost, account in monthly)
        if unseen := side.unseen.get(account):
            part = min(1.0, round(unseen / sums.billed_s, 9))
            yield line.scaled(part)._replace(unseen=True)
            line = line.scaled(1 - part)
        yield line


def _adjustments(before: _Booked, after: _Booked) -> list[Contributor]:
    return [
        *(Contributor(name, -cost, cost, 0.0) for _, name, cost in before.posted),
        *(Contributor(name, cost, 0.0, cost) for _, name, cost in after.posted),
    ]


def _serving(entries: list[Entry]) -> dict[str, Serving]:
    """Return what each workload adds to the report's serving cost per million output tokens."""
    counted = merge(
        (account.workload or account.model or UNASSIGNED, sums)
        for account, sums in entries
        if sums.token_cost or sums.priced_output_tokens
    )
    return {
        name: Serving(
            *(sums.token_cost, sums.billed_s / HOUR, sums.busy_s / HOUR, sums.priced_output_tokens),
            input_tokens=sums.input_tokens if sums.input_s else None,
            cached_tokens=sums.cached_tokens if sums.cached_s else None,
        )
        for name, sums in counted.items()
    }


def _doubts(side: _Side) -> Iterator[str]:
    entries = side.booked.entries
    if side.silent == side.seconds:
        yield f"No device reported in {side.name}, so there is nothing to compare."
    elif not entries:
        yield f"Nothing in {side.name} matches the filters."
    elif side.silent:
        short = side.silent > side.missing
        yield f"No device reported for {format_duration(side.silent)} of {side.name}." + (
            " A silence of under a day is taken for a pause in use, not for lost data." * short
        )
    if chips := sorted({account.accelerator for account, sums in entries if sums.unpriced_s}):
        hours = sum(sums.unpriced_s for _, sums in entries) / HOUR
        yield (
            f"The spend of {side.name} leaves out {count(hours)} device-hours that have no price "
            f"({some(chips)})."
        )


def _list_price_note(entries: list[Entry]) -> Iterator[str]:
    if chips := sorted({account.accelerator for account, sums in entries if sums.list_priced_s}):
        yield f"List prices stand in for yours for {some(chips)}."
