"""`fleetctl prices`."""

import time
from collections import defaultdict
from typing import Annotated

import typer
from msgspec.structs import replace

from fleet_collector.analysis.price_list import PriceList, Selection, price_list
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_core.text import UNKNOWN
from fleet_core.units import format_time, parse_time
from fleet_cost.tables.explain import Quote, price_of, rate, scope_of, unit_of
from fleet_cost.terms import Scoped
from fleetctl import catalogue_view
from fleetctl.options import ConfigOption, Format, FormatOption
from fleetctl.terminal import console, plain, print_json, table, warn

app = typer.Typer()


@app.command()
def prices(
    config: ConfigOption = None,
    accelerator: Annotated[
        str, typer.Option(metavar="NAME", help="Only this kind; it need not have reported.")
    ] = "",
    site: Annotated[str, typer.Option(metavar="NAME", help="Only this site.")] = "",
    host: Annotated[str, typer.Option(metavar="NAME", help="Only this host.")] = "",
    devices: Annotated[
        int, typer.Option(min=1, metavar="N", help="Devices in a host that has not reported.")
    ] = 1,
    at: Annotated[str, typer.Option(metavar="TIME", help="A date or an ISO 8601 time.")] = "now",
    catalogue: Annotated[
        bool, typer.Option("--catalogue", help="List the catalogue, with its sources, instead.")
    ] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Show which price each device gets, and why."""
    settings = load_collector_settings(config)
    tables = settings.tables()
    if catalogue:
        catalogue_view.show(tables.catalogue, accelerator, output)
        return
    moment = parse_time(at, now=time.time())
    with Ledger.read(settings.state_dir) as ledger:
        listed = price_list(ledger, tables, moment, Selection(accelerator, site, host, devices))
    if output == Format.JSON:
        print_json(listed)
    elif listed.devices:
        _show_devices(listed)
    elif site or host:
        print("No known device is there. Add --accelerator to price one that has not reported.")
    else:
        _show_rows(listed)
    warn(listed.warnings)


def _show_devices(listed: PriceList) -> None:
    alike: dict[Quote, list[Quote]] = defaultdict(list)
    for quote in sorted(listed.devices, key=lambda q: (q.accelerator, q.site, q.host)):
        alike[replace(quote, host="", devices=0)].append(quote)
    rows = [
        (
            price.accelerator,
            price.site or UNKNOWN,
            (quotes[0].host or UNKNOWN) + (f" +{len(quotes) - 1}" if quotes[1:] else ""),
            f"{sum(quote.devices for quote in quotes):,}",
            UNKNOWN
            if price.per_device_hour is None
            else rate(price.per_device_hour, listed.currency),
            price.plan,
            price.why,
        )
        for price, quotes in alike.items()
    ]
    shown = table(("Accelerator", "Site", "Hosts?", ">Devices", ">Price", "Plan", "Why"), rows)
    console().print(plain(f"Prices per device-hour at {listed.at}", "bold"), shown)


def _show_rows(listed: PriceList) -> None:
    out, currency = console(), listed.currency
    rows = [
        _row(
            row,
            f"{row.amount:g}%" if row.per == "percent" else price_of(row.amount, row, currency),
            unit_of(row),
            f"overhead: {row.overhead}" if row.overhead else row.plan,
        )
        for row in listed.prices
    ]
    rows += [
        _row(
            row,
            price_of(row.rate, row, currency),
            "device-calendar-month" if row.calendar else "device-hour",
            f"{row.count} {row.plan}" + ", exclusive" * row.exclusive,
        )
        for row in listed.capacity
    ]
    state = "These rows are" if rows else "No row of your tables is"
    out.print(f"No device has reported or been imported yet. {state} in effect at {listed.at}.")
    if rows:
        out.print(
            table(("For", ">Price", "Per", "Plan", "Until", "Source"), rows, "Rows that match")
        )
    fallback = "get the list price: see --catalogue" if currency == "USD" else "are unpriced"
    out.print(f"Devices without a row {fallback}. To try one, pass --accelerator NAME.")


def _row(row: Scoped, price: str, per: str, plan: str) -> tuple[str, ...]:
    until = format_time(row.until)[:10] if row.until else UNKNOWN
    return scope_of(row), price, per, plan, until, row.source
