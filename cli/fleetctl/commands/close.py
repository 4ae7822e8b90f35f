"""`fleetctl close`."""

from typing import Annotated

import msgspec
import typer

from fleet_collector.app.month_end import CloseRecord, close_history, close_month, reopen_month
from fleet_collector.settings import load_collector_settings
from fleet_core.errors import InputError
from fleet_core.text import exact_money, printable
from fleetctl.options import ConfigOption, Format, FormatOption, MonthZoneOption, current_user
from fleetctl.terminal import console, plain, print_json, table, warn

app = typer.Typer()


@app.command()
def close(
    month: Annotated[
        str | None, typer.Argument(help="Such as 2026-03. Without one, list every close.")
    ] = None,
    reopen: Annotated[
        bool, typer.Option("--reopen", help="Let the month move again, with its adjustments.")
    ] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")] = "",
    tz: MonthZoneOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the warnings.")] = False,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Freeze a month. Later changes to it become adjustments in the open month."""
    settings = load_collector_settings(config)
    if month is None:
        if reopen or dry_run or reason:
            raise InputError("name a month, such as 2026-03")
        _list(close_history(settings), output)
        return
    by, reason = current_user(), printable(reason.encode(errors="replace").decode())
    if not reopen:
        record = close_month(settings, month, tz=tz, by=by, reason=reason, dry_run=dry_run)
    elif dry_run:
        raise InputError("--reopen has no --dry-run; a report shows the month's adjustments")
    else:
        record = reopen_month(settings, month, by=by, reason=reason)
    if output is Format.JSON:
        print_json(msgspec.to_builtins(record) | {"dry_run": dry_run})
    else:
        print_close(record, dry_run=dry_run)


def print_close(record: CloseRecord, *, dry_run: bool) -> None:
    """Say that a month was closed or reopened, and what is doubtful."""
    what, cost = f"{record.month} ({record.tz})", exact_money(record.cost, record.currency)
    if record.reopened_at:
        print(f"Reopened {what}, which was closed at {cost}. It now includes its adjustments.")
        return
    warn(record.warnings)
    print(f"Dry run: {what} would close at {cost}." if dry_run else f"Closed {what} at {cost}.")


def _list(records: list[CloseRecord], output: Format) -> None:
    if output is Format.JSON:
        print_json({"closes": records})
        return
    rows = []
    for each in records:
        cost = exact_money(each.cost, each.currency)
        rows.append([each.month, "closed", each.closed_at, each.closed_by, cost, each.reason])
        if each.reopened_at:
            by, why = each.reopened_by or "", each.reopening_reason or ""
            rows.append([each.month, "reopened", each.reopened_at, by, "", why])
    headers = ["month", "was", "at", "by", ">cost", "reason"]
    console().print(
        table(headers, rows, "Closed months") if rows else plain("No month has been closed.")
    )
