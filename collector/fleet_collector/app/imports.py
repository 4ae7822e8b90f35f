"""An import from end to end, and taking one back."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from fleet_collector.analysis.price_list import table_doubts
from fleet_collector.app import archiving
from fleet_collector.ingest.files.merge import book_file
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.files.telemetry import Progress, open_telemetry, quiet
from fleet_collector.ledger import batches, books, closings, coverage, periods, queries, repricing
from fleet_collector.ledger.files import StorageUnavailableError
from fleet_collector.ledger.store import Ledger
from fleet_collector.replay.review import review
from fleet_collector.settings import CollectorSettings
from fleet_core import service
from fleet_core.errors import InputError
from fleet_core.service import lock_state
from fleet_core.units import HOUR, format_time
from fleet_cost.chip_names import look_up
from fleet_cost.tables import Tables
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import total
from fleet_rules.alerts import Alert
from fleet_rules.ruleset import load_rules


class BatchChange(Struct, kw_only=True):
    """What booking or undoing a batch did. `since` and `until` are whole quarter hours."""

    batch: int | None  # None for an import that was only tried
    dry_run: bool
    since: str
    until: str
    currency: str
    cost_change: float | None  # None if the range is priced in another currency too
    device_hours_change: float
    findings: list[Alert]  # in that range, afterwards
    warnings: list[str]


class FileSummary(BatchChange, kw_only=True):
    """What `fleetctl import FILE` prints."""

    file: str
    format: str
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


class Importer:
    """The ledger as an import or an undo has it. A dry run has a private copy."""

    def __init__(
        self, settings: CollectorSettings, progress: Progress = quiet, *, dry_run: bool = False
    ) -> None:
        self.settings, self.progress, self.dry_run = settings, progress, dry_run
        service.collect_garbage_rarely()
        service.reuse_large_blocks()
        self.tables = settings.tables()
        # A fault in the rules must stop it before it changes anything.
        load_rules(settings.rules, settings.rules_encoding)

    @contextlib.contextmanager
    def open(self) -> Iterator[Ledger]:
        """Open the ledger."""
        try:
            with (Ledger.copy if self.dry_run else Ledger.open)(self.settings.state_dir) as ledger:
                yield ledger
        except StorageUnavailableError as error:
            raise InputError(
                f"cannot write the ledger ({error}); put that right and run this again"
            ) from None

    def finish(self, ledger: Ledger, batch: int) -> BatchChange:
        """Make a batch count, price it, run the rules over its time and tell InfluxDB."""
        change = self._change(ledger, batch, batches.finish)
        since, until = batches.get(ledger, batch).quarter_hours
        if (stale := repricing.stale_since(ledger, self.tables.terms, since, until)) is not None:
            change.warnings.append(
                "some of this time was first booked under other tables, and keeps their prices; "
                f"to apply today's, run: fleetctl reprice --since {format_time(stale)}"
            )
        change.warnings += coverage.reported_twice(ledger, since, until)
        change.warnings += table_doubts(ledger, self.tables, until)
        change.batch = None if self.dry_run else batch
        return change

    def undo(self, batch: int) -> BatchChange:
        """Take a batch off the books. Other data for its time counts again."""
        with self.open() as ledger:
            return self._change(ledger, batch, batches.undo)

    def _change(
        self, ledger: Ledger, batch: int, action: Callable[[Ledger, int], None]
    ) -> BatchChange:
        settings, terms = self.settings, self.tables.terms
        since, until = batches.get(ledger, batch).quarter_hours
        # A range that ends inside a merged day would leave that day out.
        whole = periods.edges(ledger, since)[0], periods.edges(ledger, until - 1)[1]
        tariffs = Tariffs(terms)
        before = total(queries.by_account(ledger, *whole, silence=tariffs, pooled=True).values())
        currencies = repricing.currencies(ledger, *whole)
        action(ledger, batch)
        self.progress("pricing", 0)
        books.settle(ledger)
        after = total(queries.by_account(ledger, *whole, silence=tariffs, pooled=True).values())
        findings, warnings = [], closings.notices(ledger, since, until)
        self.progress("running the rules", 0)
        try:
            findings = review(settings, self.tables, ledger, since, until, keep=not self.dry_run)
        except InputError as error:
            warnings.append(f"the ledger is up to date, but the rules did not run: {error}")
        warnings += self._send_to_influxdb(ledger)
        warnings += archiving.run_after_command(settings, ledger, self.progress)
        return BatchChange(
            batch=batch,
            dry_run=self.dry_run,
            since=format_time(since),
            until=format_time(until),
            currency=terms.currency,
            cost_change=after.cost - before.cost if currencies <= {terms.currency} else None,
            device_hours_change=(after.billed_s - before.billed_s) / HOUR,
            findings=findings,
            warnings=[*self.tables.warnings, *warnings],
        )

    def _send_to_influxdb(self, ledger: Ledger) -> list[str]:
        """Send what changed, unless a collector is there to do it. Return any warning."""
        if self.dry_run or not (influxdb := self.settings.influxdb):
            return []
        from fleet_collector.influx.writer import InfluxWriter

        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_state(self.settings.state_dir, "collector"))
            except InputError:
                return []
            self.progress("writing InfluxDB", 0)
            try:
                writer = InfluxWriter(ledger, influxdb)
                if asyncio.run(writer.drain()):
                    return []
                cause = writer.failure[1] if writer.failure else "it did not take everything"
            except InputError as error:
                cause = str(error)
        return [f"InfluxDB will get this when the collector next runs: {cause}"]


def unknown_accelerators(tables: Tables, names: Iterable[str]) -> list[str]:
    """Return a warning for each name that nothing prices."""
    return [
        f"{name!r} is not in the catalogue or the price tables{tables.catalogue.hint(name)}"
        for name in sorted(set(names))
        if not (look_up(tables.terms.names, name) or tables.terms.families_of(name))
    ]


def folded_names(count: int) -> list[str]:
    """Return the warning that some names are not in the books, if any are not."""
    said = (
        f"{count:,} names held under a device-day each, so reports add them up as other, and "
        "fleetctl jobs lists them; ledger.short_job_names sets the limit"
    )
    return [said] if count else []


def import_file(
    path: Path,
    settings: CollectorSettings,
    options: Options,
    progress: Progress = quiet,
    *,
    replace: bool = False,
    dry_run: bool = False,
    name: str = "",
) -> FileSummary:
    """Check a file, and book all of it as one batch or none of it. `name` is a copied pipe's."""
    importer = Importer(settings, progress, dry_run=dry_run)
    terms, catalogue = importer.tables.terms, importer.tables.catalogue
    with (
        open_telemetry(path, catalogue, options, progress, name) as telemetry,
        importer.open() as ledger,
    ):
        source = str(path.absolute()) if path.is_file() and not name else telemetry.name
        with batches.whole_or_not(
            ledger, source, telemetry.format, terms, replace=replace
        ) as batch:
            outcome = book_file(telemetry, ledger, batch, progress, settings.ledger.short_job_names)
        change = importer.finish(ledger, batch)
    unknown = unknown_accelerators(importer.tables, (each.accelerator for each in telemetry.labels))
    change.warnings[:0] = [*telemetry.warnings, *unknown, *folded_names(outcome.folded_names)]
    surveys = telemetry.hosts.values()
    return FileSummary(
        **asdict(change),
        file=telemetry.name,
        format=telemetry.format,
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
    )
