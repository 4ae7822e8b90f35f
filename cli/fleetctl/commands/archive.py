"""`fleetctl archive`."""

import time
from collections import defaultdict
from functools import partial
from typing import Annotated

import typer

from fleet_collector.app import archiving
from fleet_collector.ledger import books, files, schema
from fleet_collector.ledger.archive import layout, moving
from fleet_collector.ledger.archive.layout import File
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_core.errors import InputError
from fleet_core.text import plural, printable
from fleet_core.units import parse_time
from fleetctl.options import ConfigOption, Format, FormatOption
from fleetctl.progress import show_progress
from fleetctl.terminal import console, print_json, table

app = typer.Typer(
    no_args_is_help=True, help="List, check or write the Parquet files that hold old days."
)


@app.command("list")
def list_(config: ConfigOption = None, output: FormatOption = Format.TABLE) -> None:
    """List the archived days, oldest first."""
    with Ledger.read(load_collector_settings(config).state_dir) as ledger, ledger.reading():
        days, listed = [day for day in moving.days(ledger) if day.listed], ledger.archive.files()
    by_day: dict[int, list[File]] = defaultdict(list)
    for file in listed:
        if file.holds != "jobs":
            by_day[file.day].append(file)
    rows = [
        {
            "day": layout.date(day.start),
            "state": "changed" if day.changed else "current",
            "periods": int(day.listed),
            "rows": sum(file.rows for file in by_day[day.start] if file.holds == "books"),
            "bytes": sum(file.bytes for file in by_day[day.start]),
            "files": [file.name for file in by_day[day.start]],
        }
        for day in days
    ]
    size = sum(file.bytes for file in listed)
    if output is Format.JSON:
        print_json({"days": rows, "bytes": size})
    elif not rows:
        print("No day is archived.")
    else:
        cells = (
            [
                f"{r['day']}",
                f"{r['state']}",
                *(f"{r[key]:,}" for key in ("periods", "rows", "bytes")),
            ]
            for r in rows
        )
        title = f"{plural(len(rows), 'archived day')}, {size / 2**20:,.1f} MiB"
        console().print(table(["day (UTC)", "state", ">periods", ">rows", ">bytes"], cells, title))


@app.command()
def verify(config: ConfigOption = None, output: FormatOption = Format.TABLE) -> None:
    """Check every file against its checksum in the ledger. Exit 2 if any is missing or damaged."""
    with Ledger.read(load_collector_settings(config).state_dir) as ledger:
        listed = ledger.archive.files()
        faults = ledger.archive.faults(listed, read=True)
    if output is Format.JSON:
        print_json({"files": len(listed), "faults": faults})
    else:
        sound = f"{plural(len(listed), 'file')} checked, and none is missing or damaged."
        print("\n".join(map(printable, faults)) or sound)
    if faults:
        raise InputError(f"{len(faults)} of the archive's {len(listed)} files cannot be read")


@app.command()
def run(
    before: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Archive every UTC day that ended by then, whatever the ledger's size: "
            "30d, a date or a time.",
        ),
    ] = None,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Archive the days that are due now. The collector and imports do this by themselves."""
    settings, now = load_collector_settings(config), time.time()
    policy = archiving.policy(settings, now)
    if before is not None:
        policy = moving.Policy(min(now, parse_time(before, now=now, option="--before")), 0)
    if not (path := settings.state_dir / schema.FILE).exists():
        raise InputError(f"{settings.state_dir}: there is no ledger here; check state_dir")
    with Ledger.open(settings.state_dir) as ledger, files.explained(path), show_progress() as show:
        books.settle(ledger)
        days = [layout.date(day) for day in moving.run(ledger, policy, partial(show, "archiving"))]
        live, archived = ledger.size(), sum(file.bytes for file in ledger.archive.files())
    if output is Format.JSON:
        print_json({"days": days, "ledger_bytes": live, "archive_bytes": archived})
    else:
        print(
            f"Archived {plural(len(days), 'day')}. The ledger holds {live / 2**20:,.1f} MiB, "
            f"and the archive {archived / 2**20:,.1f} MiB."
        )
