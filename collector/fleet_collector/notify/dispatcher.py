"""The way in: takes alerts inside the caller's transaction, and delivers them afterwards."""

import asyncio
import time
from collections.abc import Callable, Sequence

from fleet_collector.ledger.alerts.receivers import ReceiverStatus, read_status, register
from fleet_collector.ledger.alerts.store import AlertsDb
from fleet_collector.notify.delivery import DeliveryLoop
from fleet_collector.notify.incidents import Incidents
from fleet_collector.notify.receivers import build_receivers
from fleet_collector.notify.sender import Timer
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_core.database import transaction
from fleet_rules.alerts import Alert


class Dispatcher:
    """Routes alerts to a queue for each receiver, kept in `db` beside the alerts' own state."""

    def __init__(
        self,
        db: AlertsDb,
        settings: Sequence[NotifySettings],
        links: LinkSettings,
        clock: Callable[[], float] = time.time,
        timer: Timer | None = None,
    ) -> None:
        self._db = db
        self._clock = clock
        receivers = build_receivers(settings, links)
        with transaction(db):
            keys = register(
                db, [(r.name, r.settings.type, r.fingerprint) for r in receivers], clock()
            )
        self._incidents = [Incidents(db, *pair) for pair in zip(keys, receivers, strict=True)]
        self._loops = [
            DeliveryLoop(db, receiver, incidents, clock, timer or Timer())
            for receiver, incidents in zip(receivers, self._incidents, strict=True)
        ]

    def enqueue(self, group: str, alerts: Sequence[Alert], now: float) -> None:
        """Queue one group's news. Alerts of the group that are left out stay open.

        Call it on the event loop's thread, in the transaction that records the change of state,
        so that a crash keeps both or neither. Pass every resolution, even a muted one.
        """
        with transaction(self._db):
            for incidents in self._incidents:
                incidents.accept(group, alerts, now)
        for loop in self._loops:
            loop.wake.set()

    async def run(self) -> None:
        """Deliver until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for loop in self._loops:
                tasks.create_task(loop.run())
            await asyncio.Event().wait()

    def status(self) -> list[ReceiverStatus]:
        """Return each receiver's queue and counters."""
        return read_status(self._db, self._clock())
