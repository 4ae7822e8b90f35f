"""What an import or an undo did, in words."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fleet_collector.app.imports import BatchChange, FileSummary
from fleet_collector.app.sacct_import import SacctSummary
from fleet_collector.ingest.files.survey import spell
from fleet_core.text import count, money, plural
from fleet_core.units import MINUTE, format_duration

if TYPE_CHECKING:
    from fleet_collector.app.prometheus_import import PrometheusSummary

_FINDINGS_SHOWN = 5
_LEAST_SHOWN = 0.00005  # less money, or fewer hours, would print as zero


def _range(change: BatchChange) -> tuple[str, str]:
    return change.since.replace(":00+00:00", "Z"), change.until.replace(":00+00:00", "Z")


def change_in_words(change: BatchChange) -> str:
    """Return how the spend moved."""
    since, until = _range(change)
    spend = f"The spend from {since} to {until}"
    if (amount := change.cost_change) is None:
        return f"{spend} is priced in more than one currency, so no change can be given."
    if abs(amount) < _LEAST_SHOWN:
        if abs(hours := change.device_hours_change) < _LEAST_SHOWN:
            return f"{spend} {'would stay' if change.dry_run else 'stays'} as it was."
        # They may also be free, or share a price by the host-hour.
        return (
            f"The range from {since} to {until} {'would have' if change.dry_run else 'has'} "
            f"{count(abs(hours))} {'more' if hours > 0 else 'fewer'} device-hours, at no known "
            "cost. If they have no price, their cost is unknown, not zero; see fleetctl prices."
        )
    verb = "rise" if amount > 0 else "fall"
    moves = f"would {verb}" if change.dry_run else f"{verb}s"
    return f"{spend} {moves} by {money(abs(amount), change.currency)}."


def file_lines(s: FileSummary, config: Path | None) -> Iterator[str]:
    """Yield the summary of a file's import."""
    since, until = _range(s)
    step = spell(round(s.interval_seconds * 1000)) + (" (inferred)" if s.interval_inferred else "")
    yield f"Read {plural(s.rows, 'row')} of {s.file} ({s.format}), each covering {step}."
    yield f"{plural(s.devices, 'device')} on {plural(s.hosts, 'host')}, from {since} to {until}."
    yield _booked(s, s.booked_device_hours)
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
    yield change_in_words(s)
    if s.already_booked_device_hours:
        yield "With --replace a file wins over earlier imports, but never over agents."
    if s.findings:
        yield ""
        yield f"{plural(len(s.findings), 'finding')}:"
        yield from (f"  {each.kind}: {each.summary}" for each in s.findings[:_FINDINGS_SHOWN])
        if len(s.findings) > _FINDINGS_SHOWN:
            yield f"  and {len(s.findings) - _FINDINGS_SHOWN} more in the report"
    yield ""
    yield from next_steps(s, config)


def sacct_lines(s: SacctSummary, config: Path | None) -> Iterator[str]:
    """Yield the summary of an import of Slurm's accounting."""
    yield f"Read {plural(s.jobs, 'job')} with GPUs on {plural(s.hosts, 'node')} from {s.file}."
    if skipped := sum(s.skipped_jobs.values()):
        yield f"Skipped {plural(skipped, 'job')} that had no whole GPU or slice, or took no time."
    yield _booked(s, s.allocated_device_hours)
    yield "Time that has telemetry is billed once, and goes to its jobs."
    yield change_in_words(s)
    yield ""
    yield from next_steps(s, config, "jobs")


def server_lines(s: "PrometheusSummary") -> Iterator[str]:
    """Yield what an import from Prometheus found, what is missing and what it booked."""
    resumed = ", going on where an earlier run stopped" * s.resumed
    yield f"Read {count(s.samples)} samples from {s.server}{resumed}."
    yield f"Found {', '.join(s.found)}."
    yield from (f"  {line}" for line in s.missing)
    yield _booked(s, s.booked_device_hours)
    if s.already_booked_device_hours:
        yield f"Skipped {count(s.already_booked_device_hours)} device-hours already booked."
    if s.gap_device_hours:
        yield f"Billed {count(s.gap_device_hours)} device-hours without samples as unobserved."
    yield ""


def _booked(change: BatchChange, device_hours: float) -> str:
    hours = f"{count(device_hours)} device-hours"
    return f"Would book {hours}." if change.dry_run else f"Booked {hours} as batch {change.batch}."


def next_steps(s: BatchChange, config: Path | None, command: str = "report") -> Iterator[str]:
    """Yield the commands that follow an import."""
    since, until = _range(s)
    where = f" --config {shlex.quote(str(config))}" if config else ""
    if s.dry_run:
        yield "Dry run: nothing was changed."
    else:
        yield f"To take it back: fleetctl imports undo {s.batch}{where}"
        yield f"Next: fleetctl {command}{where} --since {since} --until {until}"
