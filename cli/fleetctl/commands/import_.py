"""`fleetctl import`."""

import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.app.imports import Summary, import_file
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.files.survey import spell
from fleet_collector.settings import load_collector_settings
from fleet_core.text import count, plural, printable
from fleet_core.units import MINUTE, format_duration
from fleetctl.import_options import with_file_options
from fleetctl.options import ConfigOption, Format, FormatOption
from fleetctl.progress import show_progress
from fleetctl.terminal import print_json

app = typer.Typer()

_FINDINGS_SHOWN = 5


@app.command()
@with_file_options
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="It may be gzipped; - is stdin.")],
    options: Options,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Book history from a telemetry CSV or an nvidia-smi log.

    A file that is refused books nothing, and time that is already booked is left as it is.
    """
    settings = load_collector_settings(config)
    with show_progress() as progress:
        summary = import_file(file, settings, options, progress)
    for warning in summary.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if output == Format.JSON:
        print_json(summary)
        return
    for line in _lines(summary, config):
        print(printable(line))


def _lines(s: Summary, config: Path | None) -> Iterator[str]:
    since, until = (time.replace(":00+00:00", "Z") for time in (s.since, s.until))
    step = spell(round(s.interval_seconds * 1000)) + (" (inferred)" if s.interval_inferred else "")
    yield f"Read {plural(s.rows, 'row')} of {s.file} ({s.format}), each covering {step}."
    yield f"{plural(s.devices, 'device')} on {plural(s.hosts, 'host')}, from {since} to {until}."
    yield f"Booked {count(s.booked_device_hours)} device-hours."
    if s.already_booked_device_hours:
        yield f"Skipped {count(s.already_booked_device_hours)} device-hours already booked."
    if s.duplicate_rows:
        yield f"Skipped {plural(s.duplicate_rows, 'repeated row')}."
    if s.gap_device_hours:
        yield f"Billed {count(s.gap_device_hours)} device-hours without rows as unobserved."
    if s.unbilled_gaps:
        longest = s.longest_unbilled_gap_seconds
        yield (
            f"Left out {count(s.unbilled_host_hours)} host-hours in "
            f"{plural(s.unbilled_gaps, 'gap')} of a whole host, "
            f"the longest {format_duration(longest)}."
        )
        enough = math.ceil(longest / MINUTE)
        yield f"  If the hosts were paid for meanwhile, import again with --bill-gaps {enough}m."
    if s.findings:
        yield ""
        yield f"{plural(len(s.findings), 'finding')}:"
        yield from (f"  {each.subject}: {each.summary}" for each in s.findings[:_FINDINGS_SHOWN])
        if len(s.findings) > _FINDINGS_SHOWN:
            yield f"  and {len(s.findings) - _FINDINGS_SHOWN} more in the report"
    yield ""
    where = f" --config {shlex.quote(str(config))}" if config else ""
    yield f"Next: fleetctl report{where} --since {since} --until {until}"
