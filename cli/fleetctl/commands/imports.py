"""`fleetctl imports`."""

from typing import Annotated, Any

import typer

from fleet_collector.app.imports import Importer
from fleet_collector.ledger import batches
from fleet_collector.ledger.batches import Batch
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_core.errors import InputError
from fleet_core.text import UNKNOWN, count
from fleet_core.units import HOUR, format_time
from fleetctl.import_view import change_in_words
from fleetctl.options import ConfigOption, DryRunOption, Format, FormatOption
from fleetctl.progress import show_progress
from fleetctl.terminal import console, print_json, table, warn

app = typer.Typer(no_args_is_help=True, help="List imports, or take one back.")


@app.command("list")
def list_(
    config: ConfigOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Include those undone.")] = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """List the imports that the ledger holds, oldest first."""
    with Ledger.read(load_collector_settings(config).state_dir) as ledger:
        rows = [_row(b) for b in batches.listing(ledger) if everything or b.state != "undone"]
    if output is Format.JSON:
        print_json({"imports": rows})
    elif not rows:
        print("There are no imports.")
    else:
        headers = [">batch", "state", "from (UTC)", "to", ">device-hours", "source"]
        console().print(table(headers, map(_cells, rows), "Imports"))


def _row(batch: Batch) -> dict[str, Any]:
    times = {"imported_at": batch.began, "since": batch.since, "until": batch.until}
    return {
        "batch": batch.id,
        "state": batch.state,
        "replaces": batch.precedence > 0,
        "source": batch.source,
        "format": batch.format,
        **{name: None if time is None else format_time(time) for name, time in times.items()},
        "device_hours": batch.seconds / HOUR,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    state = row["state"] + (", replaces" if row["replaces"] else "")
    times = ((row[edge] or UNKNOWN)[:16].replace("T", " ") for edge in ("since", "until"))
    return [str(row["batch"]), state, *times, count(row["device_hours"]), row["source"]]


@app.command()
def undo(
    batch: Annotated[int, typer.Argument(min=1, max=2**62, help="From `fleetctl imports list`.")],
    config: ConfigOption = None,
    dry_run: DryRunOption = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Remove an import from the ledger, as if it had never been made.

    Other imports of the same time count again. InfluxDB gets correcting entries.
    """
    settings = load_collector_settings(config)
    with Ledger.read(settings.state_dir) as ledger:
        if batches.get(ledger, batch).state == "undone" and not batches.has_remains(ledger, batch):
            raise InputError(f"batch {batch} is undone already; see fleetctl imports list")
    with show_progress() as progress:
        change = Importer(settings, progress, dry_run=dry_run).undo(batch)
    warn(change.warnings)
    if output is Format.JSON:
        print_json(change)
    else:
        print(f"Dry run: batch {batch} is still booked." if dry_run else f"Undid batch {batch}.")
        print(change_in_words(change))
        if abs(change.device_hours_change) < 1e-9:
            print("Its time is still billed: other data, or prepaid capacity, covers all of it.")
