"""`fleetctl import`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.app.imports import import_file
from fleet_collector.ingest.files.records import Options
from fleet_collector.settings import load_collector_settings
from fleet_core.text import printable
from fleetctl.import_options import with_file_options
from fleetctl.import_view import file_lines
from fleetctl.options import ConfigOption, DryRunOption, Format, FormatOption
from fleetctl.progress import show_progress
from fleetctl.terminal import print_json

app = typer.Typer()


@app.command()
@with_file_options
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="It may be gzipped; - is stdin.")],
    options: Options,
    config: ConfigOption = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Win over earlier imports, but never over agents.")
    ] = False,
    dry_run: DryRunOption = False,
    output: FormatOption = Format.TABLE,
) -> None:
    """Book history from a telemetry CSV or an nvidia-smi log.

    A file that is refused books nothing, and time that is already booked counts once.
    Each import is a batch, which `fleetctl imports undo` takes back.
    """
    settings = load_collector_settings(config)
    with show_progress() as progress:
        summary = import_file(file, settings, options, progress, replace=replace, dry_run=dry_run)
    for warning in summary.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if output == Format.JSON:
        print_json(summary)
        return
    for line in file_lines(summary, config):
        print(printable(line))
