"""Importing a file from end to end, and what came of it."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from fleet_collector.ingest.files.merge import book
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.files.telemetry import Progress, open_telemetry, quiet
from fleet_collector.ledger import periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.replay.review import review
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.service import lock_state
from fleet_core.units import HOUR, format_time
from fleet_rules.alerts import Alert
from fleet_rules.ruleset import load_rules


class Summary(Struct, kw_only=True):
    """What `fleetctl import` prints. `since` and `until` are whole quarter hours."""

    file: str
    format: str
    since: str
    until: str
    interval_seconds: float
    interval_inferred: bool
    rows: int
    duplicate_rows: int
    hosts: int
    devices: int
    booked_device_hours: float
    already_booked_device_hours: float
    gap_device_hours: float  # billed as unobserved, on top of what was booked
    unbilled_gaps: int  # of a whole host
    unbilled_host_hours: float
    longest_unbilled_gap_seconds: float
    findings: list[Alert]
    warnings: list[str]


def import_file(
    path: Path, settings: CollectorSettings, options: Options, progress: Progress = quiet
) -> Summary:
    """Check a file, book it, and run the window rules over its time."""
    tables = settings.tables()
    load_rules(
        settings.rules, settings.rules_encoding
    )  # a fault in them must stop the import before it books anything
    with open_telemetry(path, tables.catalogue, options, progress) as telemetry:
        with Ledger.open(settings.state_dir) as ledger:
            outcome = book(telemetry, ledger, tables.terms, tables.catalogue, progress)
        since, until = periods.floor(telemetry.since), periods.ceiling(telemetry.until)
        progress("running the rules", 0)
        try:
            findings = review(settings, tables, since, until, telemetry)
        except InputError as error:
            findings = []
            outcome.warnings.append(f"the file is booked, but the rules did not run: {error}")
    unsent = _send_to_influxdb(settings, progress)
    surveys = telemetry.hosts.values()
    return Summary(
        file=telemetry.name,
        format=telemetry.format,
        since=format_time(since),
        until=format_time(until),
        interval_seconds=telemetry.interval_ms / 1000,
        interval_inferred=options.interval is None,
        rows=sum(survey.rows + survey.duplicates for survey in surveys),
        duplicate_rows=sum(survey.duplicates for survey in surveys),
        hosts=len(surveys),
        devices=sum(len(survey.first) for survey in surveys),
        booked_device_hours=outcome.booked_s / HOUR,
        already_booked_device_hours=outcome.already_held_s / HOUR,
        gap_device_hours=outcome.gaps_billed_s / HOUR,
        unbilled_gaps=outcome.silences,
        unbilled_host_hours=outcome.silent_host_s / HOUR,
        longest_unbilled_gap_seconds=outcome.longest_silence_s,
        findings=findings,
        warnings=[*tables.warnings, *telemetry.warnings, *outcome.warnings, *unsent],
    )


def _send_to_influxdb(settings: CollectorSettings, progress: Progress) -> list[str]:
    """Send what was booked, unless a collector is there to do it. Return any warning."""
    if not settings.influxdb:
        return []
    from fleet_collector.influx.shipper import Shipper  # its client is slow to import

    with ExitStack() as stack:
        try:
            stack.enter_context(lock_state(settings.state_dir, "collector"))
        except InputError:
            return []
        progress("writing InfluxDB", 0)
        try:
            shipper = Shipper(
                stack.enter_context(Ledger.open(settings.state_dir)), settings.influxdb
            )
            if asyncio.run(shipper.drain()):
                return []
            cause = shipper.failure[1] if shipper.failure else "it did not take everything"
        except InputError as error:
            cause = str(error)
    return [f"InfluxDB will get this when the collector next runs: {cause}"]
