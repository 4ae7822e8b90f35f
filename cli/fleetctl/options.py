"""Options that several commands share."""

import getpass
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fleet_core.errors import InputError
from fleet_core.units import parse_duration


class Format(StrEnum):
    """How a command prints its data."""

    TABLE = "table"
    JSON = "json"


ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", "-c", metavar="FILE", help="Default: the file in /etc/fleetctl."),
]
IrregularOption = Annotated[
    bool, typer.Option("--irregular", help="Add bursts, spot hosts and an unused commitment.")
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
SinceOption = Annotated[
    str, typer.Option("--since", metavar="TIME", help="Start: 30d, a date or an ISO 8601 time.")
]
UntilOption = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="End, not included. Default: now.")
]
ZoneOption = Annotated[
    str, typer.Option("--tz", metavar="ZONE", help="Time zone of dates, such as Asia/Kolkata.")
]
MonthZoneOption = Annotated[
    str | None,
    typer.Option("--tz", metavar="ZONE", help="Default: that of the closed months, else UTC."),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Keep only this value of a label. Repeatable."),
]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
]
UrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Ask the collector at this address.")
]
TokenFileOption = Annotated[
    Path | None,
    typer.Option("--token-file", metavar="FILE", help="For --url. Default: $FLEETCTL_TOKEN."),
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")]


def seconds_of(option: str, text: str) -> float:
    """Return an option's duration, or raise an InputError that names the option."""
    try:
        return parse_duration(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def current_user() -> str:
    """Return who runs the command, for the record."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
