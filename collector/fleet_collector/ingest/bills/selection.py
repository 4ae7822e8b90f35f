"""Picking one month's accelerator lines out of the sums of an export."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from math import fsum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from fleet_collector.ingest.bills import dialects
from fleet_collector.ingest.bills.request import BillRequest
from fleet_core.errors import InputError
from fleet_core.text import some
from fleet_cost.invoices.lines import Bill, BillLine, LineKind

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_HOST_TAGS = ("host", "hostname", "name")
_PAGE = 20_000  # rows fetched at once
_SHARED: tuple[LineKind, ...] = ("credits", "tax", "corrections")

# A billing period may start at a local midnight, which is the day before in UTC.
_CHOOSE = """
CREATE TABLE months AS SELECT period,
    strftime(checked_time(period, any_value(file)) + INTERVAL 14 HOUR, '%Y-%m') AS month
    FROM sums GROUP BY period;
CREATE TABLE machines AS SELECT DISTINCT ifnull(resource, name) FROM sums
    WHERE role IN ('accelerator', 'known') AND kind = 'usage';
CREATE VIEW chosen AS SELECT *, lower(description) AS words, ifnull(
    role IN ('accelerator', 'known') OR ifnull(resource, name) IN (FROM machines), false) AS ours
    FROM sums LEFT JOIN months USING (period)"""
_TOTALS = """
SELECT ifnull(month, 'no month'), ours, kind, commitment, ifnull(currency, ''),
    ifnull(resource, name) IS NULL, fsum(amount + credit), fsum(billed), sum(lines)
FROM chosen GROUP BY ALL ORDER BY ALL"""
_LATER = """
SELECT sum(lines), min(month) FROM chosen
WHERE ours AND month > $month AND since >= $since AND until <= $until AND amount != 0"""
_PARTS = """
SELECT file, sum(hash(resource, name, description, since, round(amount, 6))) FROM chosen
WHERE ours AND month = $month GROUP BY file ORDER BY file"""
# A Capacity Block is no machine. It pays for those of its type, whose own lines are free.
_LINES = """
CREATE TABLE lines AS WITH billed AS (
    SELECT *, ifnull(contains(resource, 'capacity-reservation/'), name IS NULL) AS nameless,
        CASE WHEN contains(unit, 'second') THEN 3600 WHEN contains(unit, 'minute') THEN 60
        ELSE 1 END AS in_an_hour
    FROM chosen WHERE ours AND month = $month)
SELECT if(kind = 'usage' AND until <= $since, 'corrections', kind),
    if(nameless, '', ifnull(resource, '')), if(nameless, '', ifnull(name, '')), tags,
    ifnull(currency, ''), plan, if(nameless, description, ''),
    CASE WHEN role = 'part' OR regexp_matches(words, $surcharge)
            OR (amount = 0 AND credit = 0 AND plan != 'committed') THEN NULL
        WHEN regexp_matches(words, $device) OR regexp_matches(unit, $device_unit) THEN 'device'
        WHEN regexp_matches(words, $instance) THEN 'host' ELSE '' END,
    day, min(since), max(until), fsum(amount), fsum(credit), fsum(covered),
    fsum(covered_quantity / in_an_hour), fsum(quantity / in_an_hour)
FROM billed GROUP BY ALL"""


class _Total(NamedTuple):
    month: str
    ours: bool
    kind: str
    commitment: str | None
    currency: str
    nameless: bool
    amount: float
    billed: float
    lines: int


def select_bill(duck: "DuckDBPyConnection", name: str, request: BillRequest) -> Bill:
    """Return the bill that the table `sums` holds."""
    duck.sql(_CHOOSE)
    every = list(map(_Total._make, duck.sql(_TOTALS).fetchall()))
    if not (stated := [each for each in every if each.month == request.month]):
        months = some(sorted({each.month for each in every}), 12)
        held = f"; it has {months}, so change --month" if months else ", or for any other"
        raise InputError(f"the bill has no lines for {request.month}{held}")
    _refuse_copies(duck.sql(_PARTS, params={"month": request.month}).fetchall())
    totals = [
        each._replace(amount=each.amount * factor, billed=each.billed * factor)
        for each in stated
        for factor in [request.factor(each.currency)]
    ]
    ours = [each for each in totals if each.ours]
    bill = Bill(
        name,
        _lines(duck, request),
        count=sum(each.lines for each in ours),
        billed_total=fsum(each.billed for each in ours),
        other_total=fsum(each.amount for each in totals if not each.ours),
    )
    _take_shares(bill, totals, request)
    month = {"month": request.month, "since": request.since, "until": request.until}
    ((late, first),) = duck.sql(_LATER, params=month).fetchall()
    if late:
        bill.notes.append(
            f"Bills from {first} on have lines for this month ({late:,} of them). They count as "
            "corrections in the month that bills them."
        )
    return bill


def _refuse_copies(parts: list[tuple[str, int]]) -> None:
    """A cloud writes a month again and again, and may keep each version in a folder of its own."""
    seen: dict[object, str] = {}
    for file, digest in parts:
        path = Path(file)
        for key in (digest, (path.parent.parent, path.name)):
            if (first := seen.setdefault(key, file)) != file:
                raise InputError(
                    f"{first} and {file} look like two versions of one part, which would count "
                    "twice; name only the newest, or rename one if both belong"
                )


def _lines(duck: "DuckDBPyConnection", request: BillRequest) -> list[BillLine]:
    params = {
        "month": request.month,
        "since": request.since,
        "surcharge": dialects.SURCHARGE,
        "device": dialects.PER_DEVICE,
        "device_unit": dialects.PER_DEVICE_UNIT,
        "instance": dialects.INSTANCE,
    }
    duck.sql(_LINES, params=params)
    wanted = (*request.tags, *_HOST_TAGS)
    lines: list[BillLine] = []
    fees: list[BillLine] = []
    covered: list[tuple[BillLine, float]] = []
    covered_hours = 0.0
    for row in _pages(duck):
        kind, resource, name, tags, currency, plan, description, per, _, since, until = row[:11]
        amount, credit, cover, cover_hours, hours = row[11:]
        factor = request.factor(currency)
        line = BillLine(
            kind="unused_commitment" if kind == "fee" else kind,
            amount=amount * factor,
            resource=sys.intern(resource),
            name=sys.intern(name),
            tags=_host_tags(tags, wanted) if resource or name else (),
            description=description,
            since=since,
            until=until,
            hours=0.0 if per is None else hours,
            per=sys.intern(per or ""),
            plan=sys.intern(plan),
        )
        if amount or line.hours or cover:
            (fees if kind == "fee" else lines).append(line)
        if credit:
            lines.append(replace(line, kind="credits", amount=credit * factor, hours=0.0))
        if cover > 0:
            covered.append((line, cover))
            covered_hours += cover_hours * (per == "device")
    return lines + _amortize(fees, covered, covered_hours)


def _pages(duck: "DuckDBPyConnection") -> Iterator[tuple[Any, ...]]:
    for start in count(0, _PAGE):
        query = f"FROM lines WHERE rowid >= {start} AND rowid < {start + _PAGE} ORDER BY rowid"
        if not (rows := duck.sql(query).fetchall()):
            return
        yield from rows


def _amortize(
    fees: list[BillLine], covered: list[tuple[BillLine, float]], covered_hours: float
) -> list[BillLine]:
    """Move the used part of Google's commitment fees to the lines that they paid for.

    Return the unused part.
    """
    if not (fees and covered):
        return fees
    bought = fsum(fee.hours for fee in fees if fee.per == "device")
    whole = fsum(fee.amount for fee in fees)
    used = whole * (min(1.0, covered_hours / bought) if bought else 1.0)
    weight = fsum(cover for _, cover in covered)
    for line, cover in covered:
        line.amount += used * cover / weight
    return [BillLine(kind="unused_commitment", amount=whole - used)]


def _take_shares(bill: Bill, totals: list[_Total], request: BillRequest) -> None:
    """Add the accelerators' part of the lines that serve other services too.

    An unused savings plan is theirs as far as they were its users.
    """

    def take(kind: LineKind, share: float, parts: list[_Total]) -> None:
        amount = share * fsum(each.amount for each in parts if each.kind == kind)
        bill.lines += [BillLine(kind=kind, amount=amount)] if amount else []
        bill.billed_total += share * fsum(each.billed for each in parts)
        bill.other_total -= amount

    def usage(parts: list[_Total], *, ours: bool) -> float:
        return fsum(each.amount for each in parts if each.kind not in _SHARED and each.ours == ours)

    plans: dict[str, list[_Total]] = defaultdict(list)
    for each in totals:
        if each.commitment:
            plans[each.commitment].append(each)
    others = usage(totals, ours=False)
    for parts in plans.values():
        used = [each for each in parts if each.kind == "usage"]
        if (own := usage(used, ours=True)) > 0:
            share = own / (own + usage(used, ours=False))
            rest = [each for each in parts if not each.ours]
            take("unused_commitment", share, rest)
            others -= share * fsum(each.amount for each in rest if each.kind == "unused_commitment")
    general = [each for each in totals if each.kind in _SHARED and each.nameless and not each.ours]
    if share := request.share(usage(totals, ours=True), round(others, 6)):
        for kind in _SHARED:
            take(kind, share, [each for each in general if each.kind == kind])
    else:
        bill.notes += request.left_out(fsum(each.amount for each in general))


@lru_cache(4096)
def _host_tags(text: str | None, wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Return the values of some keys, in a JSON object or in a list of keys and values."""
    try:
        found = msgspec.json.decode(text or "{}", type=dict[str, object] | list[dict[str, object]])
    except msgspec.DecodeError:
        return ()
    pairs = found.items() if isinstance(found, dict) else map(_pair, found)
    values = {_tag_key(key): str(value) for key, value in pairs if value}
    return tuple(values[key] for key in map(_tag_key, wanted) if key in values)


def _pair(entry: dict[str, object]) -> tuple[str, object]:
    return str(entry.get("key")), entry.get("value")


def _tag_key(key: str) -> str:
    """AWS writes the tag Name as user_name or user:Name."""
    return dialects.column_key(key).removeprefix("user")
