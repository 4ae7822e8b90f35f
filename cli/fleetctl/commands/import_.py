"""`fleetctl import`."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.app.imports import BatchChange, Importer, import_file
from fleet_collector.app.sacct_import import import_sacct
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.files.telemetry import on_disk
from fleet_collector.ingest.sacct import is_sacct
from fleet_collector.settings import load_collector_settings
from fleet_core.errors import InputError
from fleet_core.text import printable
from fleetctl import prometheus_options as remote
from fleetctl.import_options import with_file_options
from fleetctl.import_view import file_lines, next_steps, sacct_lines, server_lines
from fleetctl.options import ConfigOption, DryRunOption, Format, FormatOption
from fleetctl.progress import show_progress
from fleetctl.report_view import print_report
from fleetctl.terminal import print_json, warn

app = typer.Typer()

_ROWS_SHOWN = 15
_CONNECTION = (
    "selector",
    "token_file",
    "username",
    "password_file",
    "ca_file",
    "tenant",
    "tenant_header",
)
_OF_A_SERVER = {"since", "until", "mapping", *_CONNECTION}
_OF_A_FILE = {"interval", "tz", "devices", "fields", "column", "encoding", "date_order"}


@app.command()
@with_file_options
def import_(
    context: typer.Context,
    options: Options,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="It may be gzipped; - is stdin.")
    ] = None,
    config: ConfigOption = None,
    replace: Annotated[
        bool,
        typer.Option(
            "--replace", help="Replace what earlier imports booked, but not what agents did."
        ),
    ] = False,
    dry_run: DryRunOption = False,
    output: FormatOption = Format.TABLE,
    prometheus: remote.Server = "",
    since: remote.Since = "30d",
    until: remote.Until = None,
    selector: remote.Selector = None,
    mapping: remote.Map = None,
    token_file: remote.TokenFile = None,
    username: remote.Username = None,
    password_file: remote.PasswordFile = None,
    ca_file: remote.CaFile = None,
    tenant: remote.Tenant = None,
    tenant_header: remote.TenantHeader = None,
) -> None:
    """Book history from Prometheus, a telemetry CSV, an nvidia-smi log or sacct's output.

    A file that is refused books nothing, and time that is already booked counts once.
    Each import is a batch, which `fleetctl imports undo` takes back.
    """
    if bool(file) == bool(prometheus):
        raise InputError("give either a FILE or --prometheus URL")
    given = {
        each.name: each.opts[0]
        for each in context.command.params
        if (origin := context.get_parameter_source(each.name or "")) and origin.name != "DEFAULT"
    }
    for name in given.keys() & (_OF_A_SERVER if file else _OF_A_FILE):
        raise InputError(f"{given[name]} is for {'--prometheus' if file else 'files'} only")
    settings = load_collector_settings(config)
    if file:
        summary: BatchChange
        with on_disk(file) as (path, name), show_progress() as progress:
            if is_sacct(path, options):
                importer = Importer(settings, progress, dry_run=dry_run)
                summary = import_sacct(importer, path, name, options, replace=replace)
                lines = sacct_lines(summary, config)
            else:
                piped = name if path != file else ""
                summary = import_file(
                    path, settings, options, progress, replace=replace, dry_run=dry_run, name=piped
                )
                lines = file_lines(summary, config)
        _print(summary, lines, output)
        return
    from fleet_collector.app.prometheus_import import import_prometheus

    server = remote.server_from(
        prometheus, settings.prometheus, mapping,
        bill_gaps=options.bill_gaps if "bill_gaps" in given else None,
        **{name: context.params[name] for name in _CONNECTION},
    )  # fmt: skip
    names = {name: getattr(options, name) for name in ("host", "accelerator", "site", "team")}
    with show_progress() as progress:
        importer = Importer(settings, progress, dry_run=dry_run)
        result = import_prometheus(
            importer,
            server,
            since,
            until,
            names | dict(options.labels),
            now=time.time(),
            replace=replace,
        )
    _print(result, server_lines(result), output)
    if output is Format.TABLE:
        print_report(result.report, limit=_ROWS_SHOWN)
        print("", *map(printable, next_steps(result, config)), sep="\n")


def _print(summary: BatchChange, lines: Iterable[str], output: Format) -> None:
    warn(summary.warnings)
    if output is Format.JSON:
        print_json(summary)
    else:
        print(*map(printable, lines), sep="\n")
