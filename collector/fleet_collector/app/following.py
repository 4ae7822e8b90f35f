"""Following a Prometheus-compatible server, as one batch that is never done."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.influx import raw
from fleet_collector.ingest.booking import Booking
from fleet_collector.ingest.prometheus.facts import FACT_MS, DeviceFacts
from fleet_collector.ingest.prometheus.noticed import Noticed
from fleet_collector.ingest.prometheus.source import PrometheusSource, ReadWindow, book_host
from fleet_collector.ingest.readings import HostUsage
from fleet_collector.ledger import batches, facts, hosts, outbox, periods
from fleet_collector.ledger.files import StorageUnavailableError
from fleet_collector.replay.past import side_by_side
from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_core.errors import InputError
from fleet_core.http import in_thread
from fleet_core.logs import Throttle, get_logger
from fleet_core.units import HOUR, format_duration

log = get_logger(__name__)

ResultT = TypeVar("ResultT")

FORMAT = "prometheus, followed"

_FIRST_MS = HOUR * 1000  # how far back a collector begins, unless an import has left off earlier
_LATE_MS = HOUR * 1000  # how long samples may take to reach a server that has no newer ones
_QUIET_SECONDS = 75  # a server with no new sample for this long is not seeing the fleet


class Follower:
    """Books what is new on the server, and shows the rules what is recent."""

    def __init__(self, pipeline: Pipeline, settings: PrometheusSettings) -> None:
        self._pipeline, self._ledger, self._settings = pipeline, pipeline.ledger, settings
        self._source = PrometheusSource(settings, pipeline.tables.catalogue, tries=1)
        self._complaints, self._told = Throttle(), Throttle(24 * HOUR)
        self._shown_at, self._step = pipeline.clock(), settings.interval
        # Since when the rules have not seen the server's fleet, and why.
        self.failure: tuple[float, str] | None = (self._shown_at, "it is still being read")

    async def run(self) -> None:
        """Follow until cancelled."""
        try:
            while True:
                began = time.monotonic()
                await self.poll()
                await asyncio.sleep(max(1, self._settings.interval - (time.monotonic() - began)))
        finally:
            self._source.client.close()

    async def poll(self) -> None:
        """Catch up with the server, as far as it answers."""
        try:
            while await self._advance():
                pass
        except (InputError, StorageUnavailableError) as error:
            self._source.client.forget_limits()
            self._fail(str(error))
        except Exception as error:  # a server's surprise must not stop the agents' samples
            self._fail(f"cannot read it ({type(error).__name__}); please report this", error)
        for line in self._source.noticed.problems(self._settings.bill_gaps):
            if self._told.allows(line.rpartition("): ")[2]):
                log.warning(line)
        self._source.noticed = Noticed()

    async def _advance(self) -> bool:
        """Book up to the present, or up to just before it if that is far. Tell if there is more."""
        settings, client = self._settings, self._source.client
        # A cursor that our clock had sent past the server's would skip all the time in between.
        now = min(await _off_loop(client.now), self._pipeline.clock())
        target_ms = int(now - settings.delay) * 1000
        batch, since_ms, start_ms = self._standing_batch(target_ms)
        step_ms = round(settings.interval * 1000)
        live = target_ms - start_ms <= FACT_MS + 2 * step_ms
        end_ms = target_ms if live else target_ms - step_ms
        # Samples may still be on their way, so time after the newest is left for later.
        newest_ms = await _off_loop(partial(self._source.newest, start_ms, target_ms))
        end_ms = min(end_ms, max(newest_ms, target_ms - _LATE_MS))
        windows = self._source.read(since_ms, start_ms, end_ms)
        while window := await _off_loop(partial(next, windows, None)):
            found = await _off_loop(partial(window.by_host, fine=True))
            usages = self._book(batch, window, found)
            if live and found:
                self._show(window, usages)
            elif not live:
                self._fail("it is being caught up with")
        quiet = self._pipeline.clock() - self._shown_at
        if newest_ms <= start_ms and (
            self.failure or quiet > max(_QUIET_SECONDS, 2.5 * self._step)
        ):
            lasted = format_duration(max(quiet, (target_ms - start_ms) / 1000))
            self._fail(f"{client.address} has had no sample of a device or an engine for {lasted}")
        return not live and newest_ms > end_ms > start_ms

    def _fail(self, reason: str, error: Exception | None = None) -> None:
        self.failure = (self.failure[0] if self.failure else self._pipeline.clock(), reason)
        if self._complaints.allows(reason[:20]):
            log.warning("not seeing the fleet through Prometheus", reason=reason, exc_info=error)

    def _standing_batch(self, target_ms: int) -> tuple[int, int, int]:
        """Return this server's batch, where it began and where it is to go on."""
        ledger, address = self._ledger, self._source.client.address
        own = [b for b in batches.listing(ledger) if b.source == address and b.state == "booked"]
        if batch := next((each for each in own if each.format == FORMAT and each.cursor), None):
            since_ms, start_ms = map(int, batch.cursor.split())
            return batch.id, since_ms, start_ms
        oldest = target_ms / 1000 - self._pipeline.settings.ledger.max_age
        # A gap that was open when an import ended is billed from where it began.
        imported = [
            (round(each.until * 1000), round(each.since * 1000))
            for each in own
            if each.since and each.until and each.until > oldest
        ]
        start_ms, since_ms = max(imported, default=(target_ms - _FIRST_MS,) * 2)
        number = batches.begin(ledger, address, FORMAT, self._pipeline.tables.terms)
        with ledger.writing():
            batches.set_cursor(ledger, number, f"{since_ms} {start_ms}")
        batches.finish(ledger, number)
        return number, since_ms, start_ms

    def _book(
        self, batch: int, window: ReadWindow, by_host: dict[str, list[DeviceFacts]]
    ) -> list[HostUsage]:
        """Book a window with its cursor. Return what the hosts did for which no agent speaks."""
        ledger, influx, now = self._ledger, self._pipeline.settings.influxdb, self._pipeline.clock()
        keeps_raw = influx and influx.raw and window.end_ms / 1000 > now - influx.raw_retention
        usages: list[HostUsage] = []
        with ledger.writing():
            batches.use_current_terms(ledger, batch)
            booking = Booking(ledger, batch)
            for host, found in by_host.items():
                observed, booked, _ = book_host(ledger, booking, host, found)
                if observed and booked.won_s >= booked.lost_s:
                    own = list(side_by_side(ledger, ledger.tariffs(), host, observed))
                    usages += own
                    self._note_host(host, found, own[-1].end)
                    if influx and keeps_raw:
                        sizes = {str(each.device): each.memory_bytes for each in found}
                        outbox.put(
                            ledger,
                            outbox.Queue.RAW,
                            *raw.encode_usage(own, sizes, influx.raw_interval, now),
                        )
            booking.flush()
            start = periods.floor(window.start_ms / 1000)
            if start < periods.floor(window.end_ms / 1000):
                facts.coarsen(ledger, start, batch, FACT_MS)
            since_ms = batches.get(ledger, batch).cursor.split()[0]
            batches.set_cursor(ledger, batch, f"{since_ms} {window.end_ms}")
            if by_host:
                ledger.put(hosts.FOLLOWED, window.end_ms / 1000)
        return usages

    def _note_host(self, host: str, found: list[DeviceFacts], seen: float) -> None:
        details = hosts.details(self._ledger, host) or hosts.Details()
        first = found[0].series
        details.site, details.rack, details.team = first.site, first.rack, first.team
        details.labels = dict(first.labels)
        devices = {each.device for each in found if each.series.accelerator}
        details.accelerators = dict(Counter(device.accelerator for device in devices))
        details.scraped = seen
        hosts.save(self._ledger, host, details)

    def _show(self, window: ReadWindow, usages: list[HostUsage]) -> None:
        self._shown_at = self._pipeline.clock()
        self._step = max(self._settings.interval, (window.end_ms - window.start_ms) / 1000)
        self.failure = None
        self._pipeline.alerting.show(usages)


async def _off_loop(call: Callable[[], ResultT]) -> ResultT:
    """Make a call in a thread that delays neither the loop nor the collector's exit."""
    return await asyncio.wrap_future(in_thread(call))
