"""`fleetctl report`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from fleet_collector.views.export import FileFormat
from fleet_collector.web.questions import AskExport, AskReport
from fleet_core.errors import InputError
from fleet_core.labels import BUILT_IN, CALENDAR
from fleet_core.text import printable
from fleetctl.files import printing_to
from fleetctl.options import (
    ConfigOption,
    SinceOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
    ZoneOption,
)
from fleetctl.remote import Local, Remote, connect
from fleetctl.report_view import print_report
from fleetctl.terminal import print_json

app = typer.Typer()


class SourceChoice(StrEnum):
    """Where the sums are read."""

    LEDGER = "ledger"
    INFLUXDB = "influxdb"


class ReportFormat(StrEnum):
    """How a report is written."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    FOCUS = "focus"
    HTML = "html"


_BY_SUFFIX = {
    ".json": ReportFormat.JSON,
    ".csv": ReportFormat.CSV,
    ".md": ReportFormat.MARKDOWN,
    ".html": ReportFormat.HTML,
    ".htm": ReportFormat.HTML,
}
_NOT_WRITTEN = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "write a .csv, which a spreadsheet opens"),
    ".pdf": "write an .html, and print that from a browser",
}


def _filter(name: str) -> Any:
    return typer.Option(f"--{name}", metavar="NAME", help=f"Keep only this {name}. Repeatable.")


@app.command()
def report(
    config: ConfigOption = None,
    since: SinceOption = "30d",
    until: UntilOption = None,
    tz: ZoneOption = "UTC",
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Group by any of {', '.join((*BUILT_IN, *CALENDAR))}, "
            "or by a label. Default: team.",
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Keep only this value of a label. Repeatable."),
    ] = None,
    team: Annotated[list[str] | None, _filter("team")] = None,
    workload: Annotated[list[str] | None, _filter("workload")] = None,
    model: Annotated[list[str] | None, _filter("model")] = None,
    accelerator: Annotated[list[str] | None, _filter("accelerator")] = None,
    site: Annotated[list[str] | None, _filter("site")] = None,
    rack: Annotated[list[str] | None, _filter("rack")] = None,
    host: Annotated[list[str] | None, _filter("host")] = None,
    purpose: Annotated[list[str] | None, _filter("purpose")] = None,
    plan: Annotated[list[str] | None, _filter("plan")] = None,
    spread: Annotated[
        bool,
        typer.Option(
            "--spread-unassigned", help="Charge what lacks a team or label to the rest, by spend."
        ),
    ] = False,
    pool: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Spread only within each site, provider or accelerator."),
    ] = None,
    source: Annotated[
        SourceChoice, typer.Option(help="influxdb reads a fleet that has several collectors.")
    ] = SourceChoice.LEDGER,
    limit: Annotated[
        int, typer.Option(min=0, help="Rows in a table that people read; 0 is all.")
    ] = 40,
    kind: Annotated[
        ReportFormat | None,
        typer.Option("--format", help="Default: as the name of --output suggests, else table."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Show what the fleet cost, what it wasted and what a million tokens cost."""
    names = {"by": by, "team": team, "workload": workload, "model": model, "site": site}
    names |= {"accelerator": accelerator, "rack": rack, "host": host}
    names |= {"purpose": purpose, "plan": plan, "where": where, "pool": pool}
    options: dict[str, Any] = {name: tuple(values or ()) for name, values in names.items()}
    options |= {"since": since, "until": until, "tz": tz}
    options |= {"spread_unassigned": spread, "source": source.value}
    kind = kind or _format_of(output)
    collector = connect(config, url, token_file)
    with printing_to(output):
        _print(collector, options, kind, limit)


def _format_of(output: Path | None) -> ReportFormat:
    suffix = output.suffix.lower() if output else ""
    if suffix in _NOT_WRITTEN:
        raise InputError(f"--output: there is no {suffix} format; {_NOT_WRITTEN[suffix]}")
    return _BY_SUFFIX.get(suffix, ReportFormat.TABLE)


def _print(
    collector: Local | Remote, options: dict[str, Any], kind: ReportFormat, limit: int
) -> None:
    if kind is ReportFormat.TABLE:
        print_report(collector.ask(AskReport(**options)), limit=limit)
    elif kind is ReportFormat.JSON:
        print_json(collector.ask(AskReport(**options)))
    else:
        document = collector.ask(
            AskExport(**options, format=cast(FileFormat, kind.value), limit=limit)
        )
        sys.stdout.buffer.write(document.body)
        sys.stdout.buffer.flush()
        for warning in document.warnings:
            print(f"fleetctl: {printable(warning)}", file=sys.stderr)
