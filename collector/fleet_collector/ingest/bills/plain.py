"""A plain invoice: what was charged for, perhaps for how many hours, and the amount."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from math import fsum
from pathlib import Path

from fleet_collector.ingest.bills.request import BillRequest
from fleet_core.errors import InputError
from fleet_core.text import some
from fleet_core.units import DAY, format_time
from fleet_cost.invoices.lines import Bill, BillLine, LineKind
from fleet_cost.invoices.matching import ChipFinder, resource_key
from fleet_cost.names import short_name
from fleet_cost.sheets import Column, Row, Sheet
from fleet_cost.sheets.limits import Limits
from fleet_cost.sheets.numbers import currencies_of

MAX_LINES = 500_000
_MAX_MIB = 256

_HOURS = {"h": 1, "hr": 1, "hrs": 1, "hour": 1, "hours": 1}
_COLUMNS = (
    Column(
        "amount",
        "money",
        required=True,
        aliases=("cost", "charge", "total", "line_total", "total_cost", "billed", "subtotal"),
    ),
    Column("resource_id", aliases=("resource", "instance_id", "machine_id", "node_id", "vm_id")),
    Column(
        "host",
        aliases=("hostname", "name", "instance", "instance_name", "machine", "node", "server"),
    ),
    Column(
        "description",
        aliases=("item", "product", "service", "sku", "accelerator", "gpu", "gpu_type"),
    ),
    Column("hours", "number", aliases=("quantity", "qty", "usage", "usage_hours"), units=_HOURS),
    Column("host_hours", "number", aliases=("instance_hours", "node_hours"), units=_HOURS),
    Column("device_hours", "number", aliases=("gpu_hours", "chip_hours"), units=_HOURS),
    Column("date", "date", aliases=("day", "usage_date", "month", "period")),
    Column("currency"),
)
_PER = {"device_hours": "device", "host_hours": "host", "hours": ""}
_KINDS: dict[LineKind, str] = {
    "tax": r"tax|taxes|vat|gst|mwst",
    "credits": r"credits?|discount|promo\w*|rebate",
    "corrections": r"correction|adjustment|refund",
    "unused_commitment": r"unused|shortfall",
}
_OTHER = (
    r"storage|filesystems?|object store|disks?|volumes?|snapshots?|backups?|support|control plane"
    r"|egress|ingress|bandwidth|network\w*|transfer|ip(v[46])?|balancers?"
)
# As in 'H100 incl. VAT', or 'Instance with local storage'.
_ASIDE = re.compile(r"(?<=.)\b(with|after|before|ex|(in|ex)cl(uding|udes)?)\b.*", re.IGNORECASE)
_SUMMARY = (
    r"((grand|sub|net|invoice)[ -]?)?total\b.*|amount (due|paid).*|invoice amount|payment.*"
    r"|.*\bbalance\b.*"
)
_NEGATIVE = re.compile(r"\((.+)\)|(.+?) ?(?:-|CR)|([^\d]*)[-\u2212](.+)")


def read_plain(paths: list[Path], request: BillRequest) -> Bill:
    """Return the lines that are not plainly for something else, such as storage."""
    bill, chips = Bill("plain invoice", [], 0, 0.0, 0.0), ChipFinder(request.catalogue)
    general, others, months = [], [], set()
    for path in paths:
        sheet = Sheet(path, _COLUMNS, request.layout, limits=Limits(_MAX_MIB))
        if not {"resource_id", "host", "description"} & sheet.header.places.keys():
            fix = request.layout.how_to_map((*sheet.header.ignored, "Machine")[0], "host")
            raise sheet.error(sheet.header.line, f"no column names the machine; add host, or {fix}")
        for count, (number, cells) in enumerate(sheet.records(), 1):
            row = Row(sheet, number, cells, request.currency)
            if count > MAX_LINES:
                raise row.error(f"a plain invoice has at most {MAX_LINES:,} lines; sum them by day")
            if not (line := _line(row, request, chips)):
                continue
            if line.since and (month := format_time(line.since)[:7]) != request.month:
                months.add(month)
            elif line.kind == "usage" and _is_other(line.description, chips):
                others.append(line)
            elif line.kind in ("usage", "unused_commitment") or line.resource or line.name:
                bill.lines.append(line)
            else:
                general.append(line)
        bill.notes += sheet.warnings
    if not (bill.lines or others or general):
        fix = "change --month, or remove the column if that is the day it was issued"
        held = f"; its dates are in {some(sorted(months), 12)}, so {fix}" if months else ""
        raise InputError(f"the bill has no lines for {request.month}{held}")
    # One date on every line is the invoice's own, and says nothing of when a machine ran.
    daily = len({line.since for line in bill.lines}) > 1
    for line in bill.lines:
        line.since, line.until = (
            (line.since, line.since + DAY) if daily and line.since else (None, None)
        )
    if months:
        bill.notes.append(f"Lines dated in {some(sorted(months))} are left out.")
    if others:
        names = some(sorted({line.description or line.name or line.resource for line in others}))
        bill.notes.append(f"These are not taken for accelerators: {names}.")
    bill.other_total = fsum(line.amount for line in others)
    share = request.share(fsum(line.amount for line in bill.lines), bill.other_total)
    for line in general:
        # A discount that names a chip is the accelerators' own.
        own = 1.0 if chips.find(line.description) else share
        bill.lines += [BillLine(kind=line.kind, amount=own * line.amount)] if own else []
        line.amount *= 1 - own
    bill.other_total += (left := fsum(line.amount for line in general))
    bill.notes += request.left_out(left)
    bill.count, bill.billed_total = len(bill.lines), fsum(line.amount for line in bill.lines)
    return bill


def _line(row: Row, request: BillRequest, chips: ChipFinder) -> BillLine | None:
    resource, name, description = map(row.text, ("resource_id", "host", "description"))
    label = " ".join(filter(None, (resource, name)))
    words = re.findall(r"[\w./:-]+", label or description)
    host = next((word for word in (resource, name, *words) if _is_known(word, request)), "")
    if not host and re.fullmatch(_SUMMARY, label or description, re.IGNORECASE):
        row.warn("skipped, as it is a total")
        return None
    currency = _currency(row, request)
    try:
        factor = request.factor(currency)
    except InputError as error:
        raise row.error(str(error)) from None
    if (amount := _signed(row, "amount", currency or request.unstated)) is None:
        raise row.fault("amount", "has no value; fill it in, or remove the row")
    if host and host not in (resource, name):  # as in 'gpu-01 (8x H100)'
        resource, name, description = "", host, f"{label} {description}".replace(host, "").strip()
    elif not host and not (resource and name) and _is_prose(label, request, chips):
        resource, name, description = "", "", f"{label} {description}".strip()
    stated = ((hours, per) for column, per in _PER.items() if (hours := _signed(row, column, "")))
    hours, per = next(stated, (0.0, ""))
    return BillLine(
        kind=_kind(description, amount, hours, chips),
        amount=amount * factor,
        resource=resource,
        name=name,
        description=description,
        since=_date(row, request),
        hours=-abs(hours) if amount < 0 else hours,
        per=per,
        plan="spot" if _says("spot|preemptible", description) else "",
    )


def _kind(description: str, amount: float, hours: float, chips: ChipFinder) -> LineKind:
    subject = _ASIDE.sub("", description)
    kind: LineKind = next((k for k, words in _KINDS.items() if _says(words, subject)), "usage")
    if kind == "credits" and amount > 0 and (hours > 1 or chips.find(subject)):
        return "usage"  # at a discount
    return "credits" if kind == "usage" and amount < 0 and not hours else kind


def _is_other(description: str, chips: ChipFinder) -> bool:
    """Tell 'Storage for H100 nodes' from '8x H100, 2 TB storage' by what comes first."""
    first, *rest = re.split(rf"\b({_OTHER})\b", _ASIDE.sub("", description), flags=re.IGNORECASE)
    return bool(rest) and not chips.find(first)


def _date(row: Row, request: BillRequest) -> float | None:
    """Return the start of a line's day or month."""
    for form in ("%Y-%m", "%B %Y", "%b %Y"):
        with suppress(ValueError):
            return datetime.strptime(row.cell("date"), form).replace(tzinfo=UTC).timestamp()
    try:
        return row.time("date")
    except InputError as error:
        raise InputError(
            f"{error}; if every line is of {request.month}, leave that column out with "
            "--column HEADING="
        ) from None


def _says(pattern: str, text: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", text, re.IGNORECASE))


def _is_known(name: str, request: BillRequest) -> bool:
    return resource_key(name) in request.known or short_name(name) in request.known


def _is_prose(label: str, request: BillRequest, chips: ChipFinder) -> bool:
    """Tell 'VAT', 'H100' and '8x H100 SXM' from a machine's name, such as h100-07."""
    words = "|".join((*_KINDS.values(), _OTHER))
    if " " in label:
        return _says(words, label) or bool(chips.find(label))
    chip = request.catalogue.find(label) or request.catalogue.variants(label)
    return bool(chip or chips.is_instance(label) or re.fullmatch(words, label, re.IGNORECASE))


def _currency(row: Row, request: BillRequest) -> str:
    """Return the code that a row, its amount or the header states, if any does."""
    marks = (row.text("currency"), row.sheet.header.units["amount"], row.cell("amount"))
    for mark in (re.sub(r"[\d\s.,'()+\u2212\u2019-]|CR$", "", each) for each in marks):
        if codes := currencies_of(mark) or (mark == row.text("currency") != "" and (mark,)):
            return next((c for c in (request.unstated, request.currency) if c in codes), codes[0])
    return ""


def _signed(row: Row, column: str, currency: str) -> float | None:
    """Read a number that may be negative, as in -$5, (5.00) or 5.00 CR."""
    cell = row.cell(column)
    negative = _NEGATIVE.fullmatch(cell)
    try:
        size = row.sheet.number(
            column, "".join(negative.groups("")) if negative else cell, currency=currency
        )
    except InputError as error:
        raise row.fault(column, error) from None
    return -size if size and negative else size
