"""The options of commands that read a telemetry file."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fleet_collector.ingest.files.records import Options
from fleet_core.decoding import check_encoding
from fleet_core.errors import InputError
from fleet_core.labels import check_labels
from fleet_core.messages import MAX_LABEL_LENGTH
from fleet_core.units import parse_zone
from fleet_cost.sheets import Layout
from fleet_cost.sheets.layout import DateOrder
from fleetctl.options import seconds_of


def _option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, **more)


def options_from(
    interval: Annotated[
        str, _option("DURATION", "The time that a row covers. Default: inferred.")
    ] = "",
    tz: Annotated[
        str, _option("ZONE", "The zone of times that have no offset. Default: UTC.")
    ] = "",
    host: Annotated[str, _option("NAME", "The host, where the file names none.")] = "",
    accelerator: Annotated[
        str, _option("NAME", "The accelerator, where the file names none.")
    ] = "",
    site: Annotated[str, _option("NAME", "The site, where the file names none.")] = "",
    team: Annotated[str, _option("NAME", "The team, where the file names none.")] = "",
    label: Annotated[
        list[str] | None, _option("KEY=VALUE", "A label, where the file gives it no value.")
    ] = None,
    devices: Annotated[
        int | None, _option("N", "Devices on each host. Default: counted.", min=1)
    ] = None,
    fields: Annotated[
        str, _option("LIST", "The columns of a file without a header, as in --query-gpu.")
    ] = "",
    column: Annotated[
        list[str] | None,
        _option("HEADING=MEANING", "What a column is, as in 'load=utilization_pct'."),
    ] = None,
    encoding: Annotated[str, _option("NAME", "The file's encoding. Default: UTF-8.")] = "",
    date_order: Annotated[str, _option("dmy|mdy", "The order in dates like 05/06/2026.")] = "",
    bill_gaps: Annotated[
        str,
        _option("DURATION", "Bill a host's gaps up to this long. Default: 30s; Prometheus, 1d."),
    ] = "30s",
) -> Options:
    """Return what the options say."""
    names = {"host": host, "accelerator": accelerator, "site": site, "team": team}
    labels = check_labels(pairs("--label", label, "project=atlas", str.partition))
    for name, text in (*names.items(), *(("label", value) for value in labels.values())):
        if len(text) > MAX_LABEL_LENGTH or not text.isprintable():
            raise InputError(f"--{name} must be at most {MAX_LABEL_LENGTH} printable characters")
    return Options(
        interval=seconds_of("--interval", interval) if interval else None,
        zone=parse_zone(tz) if tz else None,
        host=host.strip(),
        accelerator=accelerator.strip(),
        site=site.strip(),
        team=team.strip(),
        labels=labels,
        devices=devices,
        fields=fields,
        bill_gaps=seconds_of("--bill-gaps", bill_gaps) if bill_gaps else 0.0,
        layout=layout_from(encoding, date_order, column, "'GPU load=utilization_pct'"),
    )


def layout_from(encoding: str, date_order: str, column: list[str] | None, example: str) -> Layout:
    """Return what --encoding, --date-order and --column say."""
    orders: dict[str, DateOrder | None] = {"": None, "dmy": "dmy", "mdy": "mdy"}
    if date_order.lower() not in orders:
        raise InputError("--date-order must be dmy, for the day first, or mdy")
    check_encoding(encoding or "utf-8")
    columns = pairs("--column", column, example, str.rpartition)
    return Layout(encoding, orders[date_order.lower()], columns, from_options=True)


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `options_from`, in place of its parameter `options`."""
    shared = inspect.signature(options_from).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(options=options_from(**{name: given.pop(name) for name in shared}), **given)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, own in inspect.signature(command).parameters.items()
        for each in (shared.values() if name == "options" else [own])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def pairs(
    option: str, given: list[str] | None, example: str, split: Callable[[str, str], tuple[str, ...]]
) -> dict[str, str]:
    """Return the names and values of a repeated option like NAME=VALUE."""
    found: dict[str, str] = {}
    for text in given or ():
        name, sign, value = map(str.strip, split(text, "="))
        if not (name and sign):
            raise InputError(f"{option} {text!r}: write it like {example}")
        if found.setdefault(name, value) != value:
            raise InputError(f"{option}: {name!r} is given twice; keep one")
    return found
