"""Emptying the outbox into InfluxDB."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fleet_collector.influx import entries
from fleet_collector.influx.delivery import deliver
from fleet_collector.influx.reversal import last_revisions, reversing_entries
from fleet_collector.influx.server import InfluxError, InfluxServer
from fleet_collector.ledger import books, lineage, outbox, periods
from fleet_collector.ledger.archive.layout import ArchiveError
from fleet_collector.ledger.files import StorageError
from fleet_collector.ledger.outbox import Queue, QueueHead
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import InfluxSettings
from fleet_core.backoff import Backoff
from fleet_core.logs import Throttle, get_logger

log = get_logger(__name__)

ResultT = TypeVar("ResultT")

_IDLE_SECONDS = 1.0
# Each entry is kept for good, so changes gather for as long as a minute's lag allows.
_SEAL_SECONDS = 25.0


class InfluxWriter:
    """Works on the ledger's thread; only the requests run in another."""

    def __init__(self, ledger: Ledger, settings: InfluxSettings) -> None:
        self._ledger = ledger
        self._settings = settings
        self._server = InfluxServer(settings)
        self._provisioned = False
        self._compared = False
        self._seal_at = 0.0
        self._backoffs = {queue: Backoff() for queue in Queue}
        self._not_before = dict.fromkeys(Queue, 0.0)
        self._failures: dict[Queue, tuple[float, str]] = {}
        self._history_failure: tuple[float, str] | None = None
        self._complaints = Throttle()

    @property
    def failure(self) -> tuple[float, str] | None:
        """Since when writes have been failing, and why."""
        return min(self._failures.values(), default=self._history_failure)

    async def run(self) -> None:
        """Send until cancelled."""
        while True:
            try:
                busy = await self.send_some()
            except StorageError as error:
                busy = False
                if self._complaints.allows("ledger"):
                    log.error("cannot update the outbox", error=str(error))
            await asyncio.sleep(0 if busy else _IDLE_SECONDS)

    async def drain(self) -> bool:
        """Send everything that is ready. Return False if the server did not take it all."""
        self._seal_at = 0.0
        while await self.send_some():
            self._seal_at = 0.0
        self._server.close()
        return not outbox.depth(self._ledger).points and not self.failure

    async def send_some(self) -> bool:
        """Send one batch of each queue. Return whether more may be ready."""
        busy = self._queue_history()
        if not outbox.depth(self._ledger, Queue.COST).points:
            self._compared = self._compared or await self._compare()
            due = self._compared and time.monotonic() >= self._seal_at
            if self._ledger.get("restored"):
                busy |= await self._reverse()
            elif due and (sealed := entries.seal(self._ledger, self._settings)):
                busy = True
                if sealed < entries.ROWS_AT_ONCE:
                    self._seal_at = time.monotonic() + _SEAL_SECONDS
        for queue in Queue:
            if (batch := outbox.head(self._ledger, queue)) and await self._send(batch):
                busy |= batch.more or queue is Queue.COST  # changes may wait to be sealed
        return busy

    def _queue_history(self) -> bool:
        """Return whether more is ready. A lost archive file holds up only what is older."""
        try:
            done = books.export_history(self._ledger)
        except ArchiveError as error:
            since = self._history_failure[0] if self._history_failure else self._ledger.clock()
            self._history_failure = since, f"cannot send old days: {error}"
            if self._complaints.allows("history"):
                log.error("cannot send old days to InfluxDB", error=str(error))
            return False
        self._history_failure = None
        return not done

    async def _try(self, queue: Queue, request: Callable[[], ResultT]) -> ResultT | None:
        """Make a queue's request in a thread. After a failure, return None and hold it back."""
        if time.monotonic() < self._not_before[queue]:
            return None
        try:
            if not self._provisioned:
                await asyncio.to_thread(self._server.provision)
                self._provisioned = True
            result = await asyncio.to_thread(request)
        except InfluxError as error:
            # It may come back empty, or as another version.
            self._provisioned &= error.status not in (None, 404) and "not found" not in str(error)
            delay = max(self._backoffs[queue].next(), min(error.retry_after, 600))
            self._not_before[queue] = time.monotonic() + delay
            since = self._failures[queue][0] if queue in self._failures else self._ledger.clock()
            self._failures[queue] = (since, str(error))
            if self._complaints.allows(error.status):
                log.warning("InfluxDB failed; will retry", queue=queue.value, error=str(error))
            return None
        self._backoffs[queue].reset()
        self._failures.pop(queue, None)
        return result

    async def _compare(self) -> bool:
        """Before any revision is used, find out whether a later state of this ledger used it."""
        ledger = self._ledger
        _, latest = periods.extent(ledger) or (0, ledger.clock())
        request = partial(last_revisions, self._server, lineage.family(ledger), latest)
        if (written := await self._try(Queue.COST, request)) is None:
            return False
        with ledger.writing():
            ahead = written.pop(ledger.get("id"), 0) > ledger.get("revision", 0)
            # Only a restore makes other ids, so a ledger that knows of none should find none.
            if ahead or (written and not lineage.ancestors(ledger)):
                lineage.note_rollback(ledger, "InfluxDB has later entries than the ledger")
        return True

    async def _reverse(self) -> bool:
        ledger = self._ledger
        ids = (lineage.family(ledger), ledger.get("id"), lineage.ancestors(ledger))
        request = partial(reversing_entries, self._server, *ids, lineage.new_id(ledger))
        if (points := await self._try(Queue.COST, request)) is None:
            return False
        with ledger.writing():
            outbox.put_lines(ledger, Queue.COST, points)
            ledger.put("restored", 0)
        log.info("cancelling InfluxDB entries from after the backup", entries=len(points))
        return True

    async def _send(self, batch: QueueHead) -> bool:
        queue, ledger = batch.queue, self._ledger
        write = partial(self._server.write, raw=queue is Queue.RAW)
        if (rejections := await self._try(queue, partial(deliver, write, batch.body))) is None:
            return False
        rejected = sum(rejection.points for rejection in rejections)
        with ledger.writing():
            outbox.remove(ledger, queue, batch.last_id)
            ledger.count({"influx_points_written": batch.points - rejected})
            for rejection in rejections:
                ledger.count({f"influx_{queue.value}_points_rejected": rejection.points})
                outbox.set_aside(ledger, rejection.error, rejection.body)
        if rejections and self._complaints.allows(queue):
            log.error("InfluxDB rejected points", points=rejected, error=rejections[0].error)
        return True
