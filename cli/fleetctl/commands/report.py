"""`fleetctl report`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from fleet_collector.ledger import schema
from fleet_collector.views.export import FileFormat
from fleet_collector.views.wording import PARTIAL
from fleet_collector.web.questions import AskExport, AskReport
from fleet_core.errors import InputError
from fleet_core.labels import BUILT_IN, CALENDAR
from fleet_core.text import printable
from fleetctl.files import printing_to
from fleetctl.options import (
    ConfigOption,
    OutputOption,
    SinceOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
    WhereOption,
    ZoneOption,
)
from fleetctl.remote import Local, Remote, connect
from fleetctl.report_view import print_report
from fleetctl.terminal import print_json

app = typer.Typer()

PARTIAL_STATUS = 3


class SourceChoice(StrEnum):
    """Where the sums are read."""

    LEDGER = "ledger"
    INFLUXDB = "influxdb"
    SITES = "sites"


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
    where: WhereOption = None,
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
        SourceChoice | None,
        typer.Option(help="sites adds up the listed collectors. Default: this one's ledger."),
    ] = None,
    collectors: Annotated[
        list[str] | None,
        typer.Option(
            "--collector", metavar="NAME=URL", help="Add up these collectors alone. Repeatable."
        ),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How long to wait for each collector. Default: 20s."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=0, help="Rows in a table, Markdown or HTML; 0 is all.")
    ] = 40,
    kind: Annotated[
        ReportFormat | None,
        typer.Option("--format", help="Default: as the name of --output suggests, else table."),
    ] = None,
    output: OutputOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Show what the fleet cost, what it wasted and what a million tokens cost."""
    names = {"by": by, "team": team, "workload": workload, "model": model, "site": site}
    names |= {"accelerator": accelerator, "rack": rack, "host": host}
    names |= {"purpose": purpose, "plan": plan, "where": where, "pool": pool}
    options: dict[str, Any] = {name: tuple(values or ()) for name, values in names.items()}
    options |= {"since": since, "until": until, "tz": tz}
    kind = kind or _format_of(output)
    collector = connect(config, url, None if collectors else token_file)
    if collectors or timeout:
        from fleetctl.site_options import asking

        if (source := source or SourceChoice.SITES) is not SourceChoice.SITES:
            raise InputError(f"--collector and --timeout are for --source sites, not {source}")
        collector = asking(collector, collectors or [], token_file, timeout)
    options |= {"spread_unassigned": spread, "source": (source or _usual(collector)).value}
    with printing_to(output):
        partial = _print(collector, options, kind, limit)
    if partial:
        raise typer.Exit(PARTIAL_STATUS)


def _usual(collector: Local | Remote) -> SourceChoice:
    """A machine that lists collectors and has no ledger can mean only them."""
    settings = collector.settings if isinstance(collector, Local) else None
    if (
        settings
        and settings.collectors
        and not os.access(settings.state_dir / schema.FILE, os.F_OK)
    ):
        return SourceChoice.SITES
    return SourceChoice.LEDGER


def _format_of(output: Path | None) -> ReportFormat:
    suffix = output.suffix.lower() if output else ""
    if suffix in _NOT_WRITTEN:
        raise InputError(f"--output: there is no {suffix} format; {_NOT_WRITTEN[suffix]}")
    return _BY_SUFFIX.get(suffix, ReportFormat.TABLE)


def _print(
    collector: Local | Remote, options: dict[str, Any], kind: ReportFormat, limit: int
) -> bool:
    """Print the report, and return whether its total is partial."""
    if kind in (ReportFormat.TABLE, ReportFormat.JSON):
        report = collector.ask(AskReport(**options))
        if kind is ReportFormat.TABLE:
            print_report(report, limit=limit)
        else:
            print_json(report)
        warnings = [note for note in report.notes if note.startswith(PARTIAL)]
        if kind is ReportFormat.TABLE and sys.stdout.isatty():  # it has just said so
            return report.partial
    else:
        document = collector.ask(
            AskExport(**options, format=cast(FileFormat, kind.value), limit=limit)
        )
        sys.stdout.buffer.write(document.body)
        sys.stdout.buffer.flush()
        warnings = document.warnings
    for warning in warnings:
        print(f"fleetctl: {printable(warning)}", file=sys.stderr)
    return any(warning.startswith(PARTIAL) for warning in warnings)
