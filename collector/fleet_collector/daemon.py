"""Running the pipeline on an event loop, with its link, InfluxDB and periodic jobs."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from fleet_collector.app.pipeline import LONGEST_UNSETTLED, Pipeline
from fleet_collector.influx.writer import InfluxWriter
from fleet_collector.ledger import lineage
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.server import serving
from fleet_core import service, topics
from fleet_core.logs import get_logger
from fleet_core.mqtt import MqttLink
from fleet_core.transport import Link, LocalBus

log = get_logger(__name__)

COMMIT_SECONDS = 0.25
HEALTH_SECONDS = 2
_GATHER_SECONDS = 0.05
MAINTENANCE_SECONDS = 60
# Settling takes about a hundredth of the time, within these limits.
_SETTLE_SECONDS = (2.0, LONGEST_UNSETTLED)


class Daemon:
    """A Pipeline that keeps real time."""

    def __init__(self, pipeline: Pipeline, link: Link) -> None:
        self.pipeline = pipeline
        self.started = asyncio.Event()
        self.url: str | None = None  # of the page, once started
        self._link = link
        influx = pipeline.settings.influxdb
        self._writer = InfluxWriter(pipeline.ledger, influx) if influx else None
        self._down_since: float | None = time.time()
        self._follower = None
        if prometheus := pipeline.settings.prometheus:
            from fleet_collector.app.following import Follower  # numpy is large

            self._follower = Follower(pipeline, prometheus)

    def on_message(self, topic: str, payload: bytes) -> None:
        """Take a message from the link."""
        self.pipeline.receive(topic, payload)

    def on_connect(self) -> None:
        """Note that the link is up."""
        self._down_since = None

    async def run(self) -> None:
        """Run until cancelled. An unexpected error ends the process, for systemd to restart it."""
        async with serving(self.pipeline, lambda: self._link.connected) as self.url:
            await self._collect()

    async def _collect(self) -> None:
        sites: Sequence[str | None] = self.pipeline.settings.sites_served or (None,)
        kinds = (topics.SAMPLES, topics.PRESENCE)
        filters = [topics.all_hosts(kind, site) for site in sites for kind in kinds]
        link = asyncio.create_task(self._link.run(filters, self))
        scheduler = self._schedule()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_committing(link))
                tasks.create_task(self._keep_settling())
                tasks.create_task(self.pipeline.alerting.run())
                tasks.create_task(self.pipeline.keep_reviewing())
                tasks.create_task(self.pipeline.keep_archiving())
                if self._writer:
                    tasks.create_task(self._writer.run())
                if self._follower:
                    tasks.create_task(self._follower.run())
                self.started.set()
                service.notify("READY=1")
                log.info("collector started", state_dir=str(self.pipeline.settings.state_dir))
        finally:
            scheduler.shutdown(wait=False)
            await self._wind_down(link)

    def _schedule(self) -> AsyncIOScheduler:
        # Its warnings about late jobs would only repeat that the loop was busy.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)
        scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})

        async def on_the_loop(job: Callable[[], None]) -> None:
            job()

        soon = datetime.now(UTC)
        scheduler.add_job(
            on_the_loop,
            "interval",
            [self.pipeline.maintain],
            seconds=MAINTENANCE_SECONDS,
            next_run_time=soon,
        )
        scheduler.start()
        return scheduler

    async def _keep_committing(self, link: asyncio.Task[None]) -> None:
        checked = 0.0
        while not link.done():
            began = time.monotonic()
            if began - checked >= HEALTH_SECONDS:
                checked = began
                self._check_health()
            self.pipeline.commit()
            await self._acknowledge()
            await asyncio.sleep(max(0.05, COMMIT_SECONDS - (time.monotonic() - began)))
        link.result()

    async def _keep_settling(self) -> None:
        shortest, longest = _SETTLE_SECONDS
        while True:
            began = time.thread_time()
            done = self.pipeline.settle()
            spent = time.thread_time() - began
            await asyncio.sleep(min(max(shortest, 100 * spent), longest) if done else 2 * spent)

    def _check_health(self) -> None:
        if not self._link.connected:
            self._down_since = self._down_since or time.time()
        self.pipeline.check_health(
            self._down_since,
            self._writer.failure if self._writer else None,
            self._follower.failure if self._follower else None,
            self._link.certificate_ends if isinstance(self._link, MqttLink) else None,
        )
        service.notify("WATCHDOG=1")

    async def _acknowledge(self, *, everything: bool = False) -> None:
        # Each repeats all that is held, so a lost one needs no second try.
        for topic, payload in self.pipeline.acks(everything=everything):
            await self._link.publish(topic, payload, qos=0)

    async def _wind_down(self, link: asyncio.Task[None]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                self.pipeline.commit()
                await self._acknowledge(everything=True)
                for _ in range(10):
                    if self.pipeline.settle():
                        break
                if self._writer and not self._writer.failure:
                    await self._writer.drain()
        link.cancel()
        await asyncio.wait([link], timeout=5)


async def run_collector(settings: CollectorSettings, link: Link | None = None) -> None:
    """Run a collector until cancelled, on the configured broker unless `link` is given."""
    link = link or (None if settings.uses_broker else LocalBus().link())
    broker = None if link else settings.mqtt.broker()
    with service.lock_state(settings.state_dir, "collector"), Pipeline(settings) as pipeline:
        if broker:
            # A session keeps its subscriptions, so other sites need another session.
            sites = zlib.crc32(repr(sorted(settings.sites_served)).encode())
            name = f"fleetctl-collector-{lineage.family(pipeline.ledger)}-{sites:08x}"
            link = MqttLink(broker, name, persistent=True, rest=_GATHER_SECONDS)
        assert link
        daemon = Daemon(pipeline, link)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, pipeline.reload)
        gc.freeze()
        service.collect_garbage_rarely()
        await daemon.run()
