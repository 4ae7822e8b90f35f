"""The options of commands that read a telemetry file."""

from typing import Annotated

import typer

from fleet_collector.ingest.files.records import Options
from fleet_core.errors import InputError
from fleet_core.messages import MAX_LABEL_LENGTH
from fleet_core.units import parse_duration, parse_zone


def _text(name: str, metavar: str, text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(name, metavar=metavar, help=text)
    return option


IntervalOption = Annotated[
    str, _text("--interval", "DURATION", "The time that a row covers. Default: inferred.")
]
LocalZoneOption = Annotated[
    str, _text("--tz", "ZONE", "The zone of times that have no offset. Default: UTC.")
]
HostOption = Annotated[str, _text("--host", "NAME", "The host, where the file names none.")]
AcceleratorOption = Annotated[
    str, _text("--accelerator", "NAME", "The accelerator, where the file names none.")
]
SiteOption = Annotated[str, _text("--site", "NAME", "The site, where the file names none.")]
TeamOption = Annotated[str, _text("--team", "NAME", "The team, where the file names none.")]
FieldsOption = Annotated[
    str, _text("--fields", "LIST", "The columns of a file without a header, as in --query-gpu.")
]
BillGapsOption = Annotated[
    str, _text("--bill-gaps", "DURATION", "Bill a whole host's silences up to this long.")
]
DevicesOption = Annotated[
    int | None,
    typer.Option("--devices", min=1, metavar="N", help="Devices on each host. Default: counted."),
]


def options_from(
    interval: str = "",
    tz: str = "",
    *,
    bill_gaps: str = "",
    devices: int | None = None,
    fields: str = "",
    **labels: str,
) -> Options:
    """Return what the options say. `labels` are host, accelerator, site and team."""
    for name, label in labels.items():
        if len(label) > MAX_LABEL_LENGTH or not label.isprintable():
            raise InputError(f"--{name} must be at most {MAX_LABEL_LENGTH} printable characters")
    return Options(
        interval=_duration("--interval", interval),
        zone=parse_zone(tz) if tz else None,
        bill_gaps=_duration("--bill-gaps", bill_gaps) or 0.0,
        devices=devices,
        fields=fields,
        **{name: label.strip() for name, label in labels.items()},
    )


def _duration(option: str, text: str) -> float | None:
    try:
        return parse_duration(text) if text else None
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
