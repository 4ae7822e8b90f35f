"""The collector without its network: messages in, and acknowledgements, books and alerts out."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Self

import msgspec

from fleet_collector.alerting.service import Alerting
from fleet_collector.analysis import self_monitoring
from fleet_collector.analysis.price_list import table_doubts
from fleet_collector.app import archiving, backlog
from fleet_collector.influx import entries, lines, raw
from fleet_collector.ingest.agents.intake import Committed, Intake
from fleet_collector.ingest.agents.last_readings import LastReadings
from fleet_collector.ingest.readings import Reading
from fleet_collector.ledger import books, device_readings, hosts, jobs, outbox, periods
from fleet_collector.ledger.archive.layout import ArchiveError
from fleet_collector.ledger.files import StorageUnavailableError
from fleet_collector.ledger.outbox import Queue
from fleet_collector.ledger.schema import FOREVER
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core import __version__
from fleet_core.errors import InputError, ServiceError
from fleet_core.logs import Throttle, get_logger
from fleet_core.messages import refusals
from fleet_cost.tables import Tables
from fleet_rules.health import Health

log = get_logger(__name__)

MAX_BATCH = 1000
MAX_BATCH_BYTES = 16 * 2**20
LONGEST_UNSETTLED = 25.0
_ARCHIVE_SECONDS = 60.0
_DOUBT_SECONDS = 600.0  # between looks for table rows that match nothing


class Pipeline:
    """Everything runs on the caller's thread, at the time that `clock` gives."""

    def __init__(self, settings: CollectorSettings, clock: Callable[[], float] = time.time) -> None:
        self.settings = settings
        self.clock = clock
        self.tables = self._read_tables()
        self.ledger = Ledger.open(settings.state_dir, clock, locked=True)
        books.adopt(self.ledger, self.tables.terms)
        self.alerting = Alerting(settings, self.tables, self.ledger, clock)
        self._last_readings = LastReadings(self.ledger)
        self.intake = Intake(self.ledger, settings.ledger, self._also_write)
        self.failures: dict[str, str] = {}  # why each action failed, until it next works
        self._archive_failures: dict[str, str] = {}
        self._tables_error = ""
        self._inbox: list[tuple[str, bytes]] = []
        self._inbox_bytes = 0
        self._complaints = Throttle()
        self._doubts: list[str] = []
        self._retired_until = self._doubted_at = 0.0
        self._settled_down_to = 0
        self._began_settling = 0.0
        # Under which terms and after how many undos, and up to when.
        self._silence_opened: tuple[object, int] = (None, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ledger_error(self) -> str:
        """What the collector cannot do to its ledger and why, or nothing."""
        return next((f"cannot {action}: {why}" for action, why in self.failures.items()), "")

    @property
    def archive_error(self) -> str:
        """The same of the archive, whose faults stop neither intake nor the rules."""
        failures = self._archive_failures.items()
        return next((f"cannot {action}: {why}" for action, why in failures), "")

    @property
    def reload_error(self) -> str:
        """Why the last reload left the old tables or rules in force, or nothing."""
        return self._tables_error or self.alerting.rules_error

    def receive(self, topic: str, payload: bytes) -> None:
        """Take a message. It is booked by the next `commit`, which a full inbox brings forward."""
        self._inbox.append((topic, payload))
        self._inbox_bytes += len(payload)
        if len(self._inbox) >= MAX_BATCH or self._inbox_bytes >= MAX_BATCH_BYTES:
            self.commit()

    def commit(self) -> int:
        """Book what was received, and run the rules. Return how many messages that was."""
        inbox, self._inbox, self._inbox_bytes = self._inbox, [], 0
        committed = self._book(inbox) if inbox else Committed([], [])
        with self.alerting.containing_errors():
            self.alerting.observe(committed.readings)
            for origin, presence in committed.presences:
                self.alerting.presence(origin, presence)
        with self.alerting.containing_errors():
            self.alerting.evaluate()
        return len(inbox)

    def acks(self, *, everything: bool = False) -> list[tuple[str, bytes]]:
        """Return the acknowledgements to publish now, each with its topic."""
        return self.intake.acks.due(self.clock(), everything=everything)

    def settle(self) -> bool:
        """Price some of what was booked, and queue its points. Return whether all is done."""
        ledger, now = self.ledger, self.clock()
        with self._surviving("settle the books"):
            terms, opened = (ledger.get("terms"), ledger.get("undos")), self._silence_opened
            since = opened[1] if opened[0] == terms else 0
            self._silence_opened = (terms, books.open_silent_periods(ledger, since))
            # A long backlog is worked off from the newest period down, and must not leave the
            # present waiting, nor the present it.
            if not self._settled_down_to or abs(now - self._began_settling) > LONGEST_UNSETTLED:
                self._settled_down_to, self._began_settling = FOREVER, now
            try:
                self._settled_down_to = books.settle_some(ledger, self._settled_down_to)
            finally:
                if self.settings.influxdb:
                    self._queue_events(self.settings.influxdb.outbox_size)
            return not self._settled_down_to and self._silence_opened[1] >= now
        return True

    def finish(self) -> None:
        """Bring books and findings fully up to date, as before a report on simulated time."""
        self.commit()
        self._settled_down_to = 0
        while not self.settle():
            pass
        self.alerting.settle()
        self.settle()

    def check_health(
        self,
        broker_down_since: float | None,
        influx_failure: tuple[float, str] | None,
        prometheus_failure: tuple[float, str] | None = None,
        broker_certificate_ends: float | None = None,
    ) -> None:
        """Tell the rules and `fleetctl status` how the collector is doing."""
        ledger, certificates = self.ledger, self.settings.certificates()
        if broker_certificate_ends:
            certificates["the broker"] = broker_certificate_ends
        with self._surviving("record health"):
            health = Health(
                broker_down_since=broker_down_since,
                influx_failing_since=influx_failure and influx_failure[0],
                influx_error=influx_failure[1] if influx_failure else "",
                outbox_size=outbox.depth(ledger).points,
                refused=int(sum(refusals(ledger.counters()).values())),
                ledger_error=self.ledger_error,
                prometheus_failing_since=prometheus_failure and prometheus_failure[0],
                prometheus_error=prometheus_failure[1] if prometheus_failure else "",
                certificates=certificates,
                reload_error=self.reload_error,
                version=__version__,
                archive_error=self.archive_error,
            )
            self.alerting.set_health(health)
            since, self._retired_until = self._retired_until, self.clock()
            # A retirement is stamped a moment before another process commits it.
            self.alerting.retire(hosts.retired_since(ledger, since - 60))
            with ledger.writing():
                ledger.put(
                    "health",
                    msgspec.json.encode(self_monitoring.HealthRecord(self.clock(), health)),
                )

    def maintain(self) -> None:
        """Retire hosts that left, and report on the collector itself."""
        ledger, limits, now = self.ledger, self.settings.ledger, self.clock()
        if "reload" in self.failures:
            self.reload()
        with self._surviving("maintain the ledger"):
            with ledger.writing():
                for host in hosts.listing(ledger, heard_before=now - limits.retire_after):
                    if host.state == "silent" and not host.prepaid:
                        log.info("host retired", host=host.host)
                        hosts.retire(ledger, host.host)
                aged_to = periods.deletion_time(ledger)
                jobs.prune(ledger, aged_to - limits.keep_jobs)
                device_readings.prune(ledger, aged_to)
                if self.settings.influxdb:
                    outbox.put_lines(ledger, Queue.EVENTS, [self_monitoring.point(ledger)])
            ledger.release_space()
            if abs(now - self._doubted_at) >= _DOUBT_SECONDS:
                said, self._doubts = self._doubts, table_doubts(ledger, self.tables, now)
                self._doubted_at = now if periods.extent(ledger) else 0.0
                for doubt in self._doubts:
                    if doubt not in said:
                        log.warning(doubt)

    async def keep_reviewing(self) -> None:
        """Run the window rules over each backlog once it is in, until cancelled."""
        while True:
            with self._surviving("review a backlog"):
                await backlog.review_when_quiet(self.settings, self.tables, self.ledger)

    async def keep_archiving(self) -> None:
        """Archive old days as they become due, until cancelled."""
        while True:
            with self._surviving("archive"):
                await archiving.run_apart(self.settings, self.clock())
            await asyncio.sleep(
                _ARCHIVE_SECONDS * (10 if "archive" in self._archive_failures else 1)
            )

    def reload(self) -> None:
        """Read the tables and rules again. A bad file leaves the old ones in force."""
        with self._surviving("reload"):
            try:
                self.tables, self._tables_error = self._read_tables(), ""
            except InputError as error:
                self._tables_error = str(error)
                log.error("tables not reloaded", error=str(error))
            else:
                books.adopt(self.ledger, self.tables.terms)
                self._doubts, self._doubted_at = [], 0.0
                log.info("tables reloaded")
            self.alerting.reload(self.tables)

    def close(self) -> None:
        """Close the databases. What was received but not committed will be sent again."""
        with self._surviving("save alert state"):
            self.alerting.close()
        self.ledger.close()

    def _book(self, inbox: list[tuple[str, bytes]]) -> Committed:
        with self._surviving("book samples"):
            return self.intake.commit(inbox)
        return Committed([], [])

    @contextlib.contextmanager
    def _surviving(self, action: str) -> Iterator[None]:
        """Outlive a full or failing disk. Agents keep whatever is not acknowledged."""
        try:
            yield
        except (StorageUnavailableError, ServiceError) as error:
            failures = self._archive_failures if isinstance(error, ArchiveError) else self.failures
            failures[action] = str(error)
            if self._complaints.allows(action):
                log.error(f"cannot {action}", error=str(error))
        else:
            self.failures.pop(action, None)
            self._archive_failures.pop(action, None)

    def _read_tables(self) -> Tables:
        tables = self.settings.tables()
        for warning in tables.warnings:
            log.warning(warning)
        return tables

    def _also_write(self, readings: list[Reading]) -> None:
        backlog.note(self.ledger, readings)
        self._last_readings.note(readings)
        if (influx := self.settings.influxdb) and influx.raw:
            now = self.clock()
            oldest_ms = (now - influx.raw_retention) * 1000
            kept = [reading for reading in readings if reading.sample.end_ms > oldest_ms]
            if every := influx.raw_interval:
                kept = [
                    each
                    for each in kept
                    if raw.is_kept(
                        each.origin.host, each.sample.start_ms, each.sample.end_ms, every
                    )
                ]
            outbox.put(self.ledger, Queue.RAW, *raw.encode(kept, now))

    def _queue_events(self, limit: int) -> None:
        ledger = self.ledger
        with ledger.writing():
            points = [
                lines.line(
                    point.measurement, point.tags, point.fields, round(point.time * 1000) * 10**6
                )
                for point in self.alerting.drain_points()
            ]
            outbox.put_lines(ledger, Queue.EVENTS, points)
            dropped = outbox.trim(ledger, limit)
        with self._surviving("queue latency for InfluxDB"):
            entries.queue_latency(ledger)
        if dropped and self._complaints.allows("outbox"):
            log.error("outbox full; dropped the oldest raw points", points=dropped)
