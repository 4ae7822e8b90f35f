"""prices.csv: rates and overheads."""

import math
from pathlib import Path
from typing import Literal

from fleet_core.units import HOURS_PER_MONTH
from fleet_cost.sheets import Column, Row
from fleet_cost.sheets.numbers import PER_HOUR
from fleet_cost.tables.reading import FROM, HOST, UNTIL, Register, TableLoader, read_dates
from fleet_cost.terms import Plan, Price

Per = Literal["device-hour", "host-hour", "percent"]

PLANS: dict[Plan, tuple[str, ...]] = {
    "on-demand": (),
    "spot": ("preemptible",),
    "committed": ("reserved", "commit", "commitment"),
    "owned": (),
}
_TIMES = ("hour", "month", "calendar-month")
PER_DEVICE = {
    f"device-{time}": tuple(f"{thing}-{time}" for thing in ("gpu", "tpu", "chip", "accelerator"))
    for time in _TIMES
}
_PER = {
    **PER_DEVICE,
    **{
        f"host-{time}": tuple(f"{thing}-{time}" for thing in ("node", "instance", "server"))
        for time in _TIMES
    },
    "percent": ("%",),
}
_COLUMNS = (
    Column("accelerator", required=True, tool_names=("accelerator_name", "gpu_name")),
    Column("price", "money", required=True, units={**PER_HOUR, "%": 1}, signed=True),
    Column("per"),
    Column("chips", "number", tool_names=("accelerator_count", "gpu_count"), near_misses=False),
    FROM,
    UNTIL,
    Column("site"),
    HOST,
    Column("plan", aliases=("pricing_model",)),
    Column("overhead"),
)


def read_prices(path: Path | None, reading: TableLoader) -> tuple[Price, ...]:
    """Return the rates, with monthly ones made hourly."""
    register: Register[tuple[str, ...], object] = Register(
        "the price of the same devices",
        "keep one, or tell them apart by a site, host or from column",
    )
    prices = []
    for row in reading.rows(path, _COLUMNS):
        if "chips" in row.sheet.header.places and not (
            row.cell("per") or row.text("accelerator") or row.number("chips")
        ):
            continue  # a machine without accelerators, in a cloud's price list
        dates = read_dates(row)
        amount, per = _rate(row)
        price = Price(
            since=dates.since,
            until=dates.until,
            accelerator=reading.accelerator(row),
            site=row.scope("site"),
            host=row.scope("host"),
            source=row.source,
            amount=amount,
            per=per,
            calendar=is_calendar(row.choice("per", _PER)),
            plan=row.choice("plan", PLANS) or "on-demand",
            overhead=row.text("overhead").casefold(),
        )
        scope = (price.accelerator, price.site, price.host, price.overhead)
        if not any(scope) and row.text("accelerator") != "*":
            raise row.fault("accelerator", "is empty; name one, or write * to price every kind")
        if register.add(row, scope, (amount, per, price.calendar, price.plan), dates):
            prices.append(price)
    register.check_dates(reading)
    return tuple(prices)


def _rate(row: Row) -> tuple[float, Per]:
    amount = row.need("price", lambda name: row.number(name, low=-math.inf))
    per = row.choice("per", _PER)
    if amount < 0 and not row.text("overhead"):
        fix = "a discount or a credit needs a name in the overhead column"
        raise row.fault("price", f"is negative; {fix}")
    if per is None:
        if chips := row.number("chips"):
            return round(amount / chips, 9), "device-hour"
        fix = "write device-hour or host-hour, or give a machine's count in a chips column"
        raise row.fault("per", f"has no value; {fix}")
    if "%" in row.cell("price") and per != "percent":
        raise row.fault("price", f"is a percentage, but per is {per}; write percent there")
    if per == "percent":
        if not row.text("overhead"):
            raise row.error("only an overhead can be a percentage; name it in the overhead column")
        if amount < -100:
            raise row.fault("price", "is a discount of over 100 percent; correct it")
        return amount, "percent"
    return hourly(row, amount, per), "host-hour" if per.startswith("host") else "device-hour"


def is_calendar(per: str | None) -> bool:
    """Tell whether a unit makes every month cost the same."""
    return bool(per and per.endswith("calendar-month"))


def hourly(row: Row, amount: float, per: str) -> float:
    """Return a row's price for an hour."""
    if per.endswith("hour"):
        return amount
    if "/" in row.cell("price") + row.sheet.header.units["price"]:
        raise row.fault("price", f"is hourly, but per is {per}; correct either")
    return amount / HOURS_PER_MONTH
