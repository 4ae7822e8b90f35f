"""`fleetctl reprice`."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import typer

from fleet_collector.analysis.request import Request
from fleet_collector.ledger import closings, labels, periods, repricing
from fleet_collector.ledger.queries import group
from fleet_collector.ledger.repricing import Books
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_core.labels import check_dimensions
from fleet_core.text import UNASSIGNED, count, money
from fleet_core.units import HOUR, format_time
from fleet_cost.usage import NOTHING, Amounts, total
from fleetctl.options import (
    ConfigOption,
    DryRunOption,
    Format,
    FormatOption,
    SinceOption,
    UntilOption,
    ZoneOption,
)
from fleetctl.progress import show_progress
from fleetctl.terminal import console, plain, print_json, table, warn

app = typer.Typer()

_BY = ("team", "accelerator")


@app.command()
def reprice(
    since: SinceOption,
    until: UntilOption = None,
    tz: ZoneOption = "UTC",
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show what moves by these. Default: team, accelerator."),
    ] = None,
    dry_run: DryRunOption = False,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Apply the prices, capacity, hosts, sites and mappings tables, as they are now, to the past.

    InfluxDB gets correcting entries from the collector, which takes the tables for new time
    only when it is reloaded or restarted.
    """
    request = Request.parse(now=time.time(), since=since, until=until, tz=tz, by=by or _BY)
    settings = load_collector_settings(config)
    tables = settings.tables()
    terms = tables.terms
    warn(tables.warnings)
    with (
        (Ledger.read if dry_run else Ledger.open)(settings.state_dir) as ledger,
        show_progress() as progress,
    ):
        with ledger.reading():
            check_dimensions(request.by, labels.known(ledger, tables.label_keys), "--by")
            start = periods.snap(ledger, request.since)
            end = periods.snap(ledger, request.until) if request.until else periods.present(ledger)
            books = repricing.preview(ledger, terms, start, end, partial(progress, "pricing"))
            earlier = repricing.currencies(ledger, start, end) - {terms.currency}
            notices = closings.notices(ledger, start, end)
        if not dry_run:
            progress("writing", 0)
            repricing.apply(ledger, terms, start, end)
    warn(notices)
    result = {
        "since": format_time(start, request.zone),
        "until": format_time(end, request.zone),
        "currency": terms.currency,
        "replaced_currencies": sorted(earlier),
        "dry_run": dry_run,
        "by": list(request.by),
        "changed_labels": _moved(*books),
        **_differences(*books, request.by, comparable=not earlier),
    }
    if output is Format.JSON:
        print_json(result)
    else:
        _print(result)


def _differences(
    before: Books, after: Books, by: Sequence[str], *, comparable: bool
) -> dict[str, Any]:
    old, new = (group(books.items(), by) for books in (before, after))
    rows = [
        {name: label or UNASSIGNED for name, label in zip(by, key, strict=True)}
        | _compare(old.get(key, NOTHING), new.get(key, NOTHING))
        for key in sorted(old.keys() | new.keys())
    ]
    whole = _compare(total(old.values()), total(new.values()))
    if not comparable:  # the old amounts are in another currency
        unknown = {"cost_before": None, "change": None}
        return {"total": whole | unknown, "rows": [row | unknown for row in rows]}
    changed = [row for row in rows if row["change"] or row["unpriced_device_hours_change"]]
    return {"total": whole, "rows": changed}


def _moved(before: Books, after: Books) -> list[str]:
    """Return the labels under whose values some cost changes."""
    keys = sorted({key for account in (*before, *after) for key, _ in account.labels})
    return [key for key in keys if _differences(before, after, [key], comparable=True)["rows"]]


def _compare(old: Amounts, new: Amounts) -> dict[str, Any]:
    before, after = old.cost, new.cost
    unpriced = (new.unpriced_s - old.unpriced_s) / HOUR
    return {
        "cost_before": before,
        "cost_after": after,
        "change": after - before if abs(after - before) > 1e-9 * max(before, after) else 0.0,
        "unpriced_device_hours_change": round(unpriced, 9),
    }


def _print(result: dict[str, Any]) -> None:
    out = console()
    span = f"{result['since']} to {result['until']}"
    by = result["by"]
    if others := [key for key in result["changed_labels"] if key not in by]:
        out.print(f"To see the change by {' or '.join(others)}, add --by {others[0]}.")
    if not result["rows"]:
        out.print(f"No {by[0]}'s cost changes from {span}.")
        return
    rows = [*result["rows"], dict.fromkeys(by, "") | {by[0]: "total"} | result["total"]]
    amounts = ("cost_before", "cost_after", "change")
    cells = (
        [*(row[name] for name in by), *(money(row[name], result["currency"]) for name in amounts)]
        for row in rows
    )
    out.print(table([*by, ">before", ">after", ">change"], cells, "Cost before and after"))
    out.print()
    if hours := result["total"]["unpriced_device_hours_change"]:
        turn = "lose their price, and are not in the spend" if hours > 0 else "gain a price"
        out.print(f"{count(abs(hours))} device-hours {turn}.")
    if replaced := " and ".join(result["replaced_currencies"]):
        out.print(f"The range was priced in {replaced}, so there is no change to show.")
    done = "Dry run: nothing was changed from" if result["dry_run"] else "Repriced"
    out.print(plain(f"{done} {span}."))
