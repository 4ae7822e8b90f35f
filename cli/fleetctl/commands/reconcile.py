"""`fleetctl reconcile`."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from fleet_collector.app.invoices import Reconciling, reconcile_month, undo_bill
from fleet_collector.settings import load_collector_settings
from fleet_core.errors import InputError
from fleetctl.files import write_files
from fleetctl.import_options import layout_from
from fleetctl.options import ConfigOption, DryRunOption, Format, FormatOption, MonthZoneOption
from fleetctl.reconcile_view import price_list, print_reconciliation
from fleetctl.terminal import console, plain, print_json

app = typer.Typer()


@app.command()
def reconcile(
    month: Annotated[str, typer.Option(metavar="YYYY-MM", help="The month that is billed.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="One bill: files, or folders of parts."),
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Price the month as the bill does.")
    ] = False,
    complete: Annotated[
        bool, typer.Option("--complete", help="With --apply: hosts not on the bill cost nothing.")
    ] = False,
    dry_run: DryRunOption = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="Take back the month's last --apply.")
    ] = False,
    prices: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the bill's rates as a new prices.csv."),
    ] = None,
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The bill is for these sites only.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A tag that holds the host's name.")
    ] = None,
    exchange_rate: Annotated[
        str, typer.Option(metavar="CODE=RATE", help="The bill's currency in yours, as in EUR=1.08.")
    ] = "",
    prorate: Annotated[
        bool, typer.Option("--prorate", help="Take a share of the whole bill's credits and tax.")
    ] = False,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="HEADING=MEANING", help="What a plain invoice's column is."),
    ] = None,
    encoding: Annotated[
        str, typer.Option(metavar="NAME", help="A plain invoice's encoding. Default: UTF-8.")
    ] = "",
    date_order: Annotated[
        str, typer.Option(metavar="dmy|mdy", help="The order in dates like 05/06/2026.")
    ] = "",
    tz: MonthZoneOption = None,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Compare a month with its bill, and divide the difference into causes.

    It reads FOCUS, AWS CUR and Google Cloud exports as CSV, gzip or Parquet, and plain invoices
    with columns such as host, hours and amount.
    """
    if undo and (files or apply or dry_run):
        raise InputError("--undo takes only --month; leave out the file, --apply and --dry-run")
    if complete and not apply:
        raise InputError("--complete changes prices, so it needs --apply")
    if prices and prices.exists():
        raise InputError(f"--prices: {prices} exists; name a new file")
    settings = load_collector_settings(config)
    if undo:
        source = undo_bill(settings, month)
        if output is Format.JSON:
            print_json({"month": month, "undone": source})
        else:
            console().print(plain(f"{month} has the prices that it had before {source}."))
        return
    if not files:
        raise InputError("name the bill, as in: fleetctl reconcile bill.csv --month 2026-03")
    options = Reconciling(
        tz=tz,
        sites=tuple(site or ()),
        tags=tuple(tag or ()),
        exchange=_exchange(exchange_rate, settings.currency),
        prorate=prorate,
        layout=layout_from(encoding, date_order, column, "'Node=host'"),
        apply=apply,
        complete=complete,
        dry_run=dry_run,
    )
    result, applied = reconcile_month(settings, files, month, options)
    if prices and not dry_run:
        write_files(prices.parent, {prices.name: price_list(result)})
    if output is Format.JSON:
        print_json(msgspec.to_builtins(result) | {"applied": applied})
    else:
        print_reconciliation(result, applied)


def _exchange(text: str, own: str) -> tuple[str, float] | None:
    if not text:
        return None
    found = re.fullmatch(r"([A-Z]{3}) ?= ?(\d{0,9}\.?\d{1,12})", text.strip().upper(), re.ASCII)
    if not found or not float(found[2]) or found[1] == own:
        raise InputError(
            f"--exchange-rate {text!r}: write the bill's currency and what one unit of it is worth "
            f"in {own}, as in {'GBP' if own == 'EUR' else 'EUR'}=1.08"
        )
    return found[1], float(found[2])
