"""capacity.csv: commitments and purchases, which cost money whether or not they are used."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from fleet_core.units import HOUR, HOURS_PER_MONTH
from fleet_cost.sheets import Column, Row
from fleet_cost.sheets.dates import add_months
from fleet_cost.sheets.numbers import PER_HOUR
from fleet_cost.tables.prices import PER_DEVICE, PLANS, hourly, is_calendar
from fleet_cost.tables.reading import FROM_ALIASES, HOST, UNTIL, TableLoader, read_dates
from fleet_cost.terms import Capacity, Site, Terms

_MONTHS = dict.fromkeys(("mo", "month", "months"), 1) | dict.fromkeys(
    ("y", "yr", "yrs", "year", "years"), 12
)
_YES_OR_NO = {"yes": ("true", "y", "1", "x"), "no": ("false", "n", "0")}
_COLUMNS = (
    Column("accelerator", required=True),
    Column("count", "number", required=True, aliases=("devices", "quantity")),
    Column("from", "date", required=True, aliases=FROM_ALIASES),
    UNTIL,
    Column("term", "number", units=_MONTHS),
    Column("site"),
    HOST,
    Column("team"),
    Column("exclusive"),
    Column("plan"),
    Column("price", "money", aliases=("rate",), units=PER_HOUR),
    Column("per"),
    Column("purchase_price", "money"),
    Column("life", "number", aliases=("lifetime",), units=_MONTHS),
    Column("hosting_per_month", "money", units={"/month": 1, "/mo": 1}),
)


def read_capacity(
    path: Path | None, reading: TableLoader, sites: dict[str, Site]
) -> tuple[Capacity, ...]:
    """Return the pools. A purchase that outlasts its life becomes two: the second is paid off."""
    pools: list[Capacity] = []
    lines: dict[Capacity, int] = {}
    for row, labels in reading.labelled_rows(path, _COLUMNS):
        parts = [replace(pool, labels=labels) for pool in _pools(row, reading)]
        pools += parts
        first = parts[0]
        if first.exclusive and not (first.team or labels):
            raise row.fault("exclusive", "needs an owner; fill in team, or a label_KEY column")
        if (line := lines.setdefault(replace(first, source=""), row.line)) != row.line:
            row.warn(f"the same as line {line}, and both are billed")
        site = Terms(sites=sites).site(first.site)
        if first.plan == "owned" and site.price_per_kwh is None and (first.site or not sites):
            row.warn("electricity is left out until the sites table gives a price_per_kwh")
    return tuple(pools)


def _pools(row: Row, reading: TableLoader) -> Iterator[Capacity]:
    price, purchase = row.number("price"), row.number("purchase_price")
    if (price is None) == (purchase is None):
        raise row.error("give either a price, for a commitment, or a purchase_price and a life")
    plan = row.choice("plan", {"committed": PLANS["committed"], "owned": ()})
    if plan == "committed" and purchase is not None:
        raise row.error("a commitment has a price, not a purchase_price")
    owned = purchase is not None or plan == "owned"
    since, until = _term(row)
    if until is None and not owned:
        raise row.error("a commitment needs an end; give a term, such as 1y, or an until")
    pool = Capacity(
        since=since,
        until=until,
        accelerator=reading.accelerator(row),
        site=row.scope("site"),
        host=row.scope("host"),
        source=row.source,
        count=row.need("count", row.count),
        plan="owned" if owned else "committed",
        hourly=0.0,
        hosting_hourly=(row.number("hosting_per_month") or 0) / HOURS_PER_MONTH,
        team=row.text("team"),
        exclusive=row.choice("exclusive", _YES_OR_NO) == "yes",
    )
    if not pool.accelerator:
        raise row.fault("accelerator", "names no accelerator; capacity is of one kind")
    if not pool.count:
        raise row.fault("count", "must be at least 1; end capacity with until")
    per = row.choice("per", PER_DEVICE) or "device-hour"
    if price is not None:
        yield replace(pool, hourly=hourly(row, price, per), calendar=is_calendar(per))
    elif purchase is not None:
        paid_off = add_months(since, row.need("life", lambda name: _months(row, name)))
        rate = purchase / ((paid_off - since) / HOUR)
        yield replace(pool, hourly=rate, until=min(paid_off, until or paid_off))
        if until is None or until > paid_off:
            yield replace(pool, since=paid_off)


def _term(row: Row) -> tuple[int, int | None]:
    row.need("from", row.time)
    dates, months = read_dates(row), _months(row, "term")
    if months is None:
        return dates.since, dates.until
    until = add_months(dates.since, months)
    if dates.until not in (None, until):
        raise row.error("term and until give different ends (until is not included); keep one")
    return dates.since, until


def _months(row: Row, name: str) -> int | None:
    cell = row.cell(name)
    if cell[-1:].isdigit() and not row.sheet.header.units[name]:
        raise row.fault(name, f"has no unit; write {cell} years or {cell} months")
    if cell[-2:].strip("0123456789 ").lower() == "m":
        raise row.fault(name, "is ambiguous; write it like 36 months or 3 years")
    months = row.number(name, low=1, high=600)
    if months is not None and abs(months - round(months)) > 1e-6:
        raise row.fault(name, "is not a whole number of months; correct it")
    return None if months is None else round(months)
