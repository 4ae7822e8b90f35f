"""`fleetctl doctor`."""

import asyncio
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from fleet_core import logs
from fleet_core.errors import InputError
from fleet_core.text import plural
from fleetctl import terminal
from fleetctl.doctor.checks import Check
from fleetctl.doctor.examine import CONFIG, examine, installed_configs
from fleetctl.options import Format, FormatOption, seconds_of

app = typer.Typer()

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


@app.command()
def doctor(
    config: Annotated[
        list[Path] | None,
        typer.Option(
            "--config",
            "-c",
            metavar="FILE",
            help="An agent's or a collector's; may be repeated. Default: those in /etc/fleetctl.",
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for each server.")
    ] = "10s",
    output: FormatOption = Format.TABLE,
) -> None:
    """Check the set-up, and give the fix for each failure. Nothing is booked or changed.

    Exits 1 if a check fails, and 2 if a configuration file is bad.
    """
    seconds = seconds_of("--timeout", timeout)
    logs.configure("error")
    paths = config or installed_configs()
    checks = [check for path in paths for check in asyncio.run(examine(path, seconds))]
    failures = [check for check in checks if check.status == "failed"]
    if output is Format.JSON:
        terminal.print_json({"ok": not failures, "checks": checks})
    else:
        _print(checks)
    if bad := next((check for check in failures if check.name == CONFIG), None):
        raise InputError(f"{bad.detail}; {bad.fix}")
    raise typer.Exit(1 if failures else 0)


def _print(checks: list[Check]) -> None:
    rows: list[list[str | Text]] = []
    for check in checks:
        detail = terminal.plain(check.detail)
        if check.fix:
            detail.append("\n").append(terminal.plain(f"Fix: {check.fix}", "bold"))
        rows.append([check.part, check.name, Text(check.status, _STYLES[check.status]), detail])
    counts = Counter(check.status for check in checks)
    console = terminal.console()
    console.print(terminal.table(["Part", "Check", "Result", "Detail"], rows, "Checks"))
    console.print(
        f"\n{plural(counts['failed'], 'failure')}, {plural(counts['warning'], 'warning')}."
    )
