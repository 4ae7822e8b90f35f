"""The way in: takes alerts inside the caller's transaction, and delivers them afterwards."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence

from fleet_collector.notify.courier import Courier
from fleet_collector.notify.mailbox import Mailbox
from fleet_collector.notify.receivers import build_receivers
from fleet_collector.notify.sender import Timer
from fleet_collector.notify.store import ReceiverStatus, read_status, register
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_core.database import transaction
from fleet_rules.alerts import Alert


class Dispatcher:
    """Routes alerts to a queue for each receiver, kept in `db` beside the alerts' own state."""

    def __init__(
        self,
        db: sqlite3.Connection,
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
        self._mailboxes = [Mailbox(db, *pair) for pair in zip(keys, receivers, strict=True)]
        self._couriers = [
            Courier(db, receiver, mailbox, clock, timer or Timer())
            for receiver, mailbox in zip(receivers, self._mailboxes, strict=True)
        ]

    def enqueue(self, group: str, alerts: Sequence[Alert], now: float) -> None:
        """Queue one group's news. Alerts of the group that are left out stay open.

        Call it on the event loop's thread, in the transaction that records the change of state,
        so that a crash keeps both or neither. Pass every resolution, even a muted one.
        """
        with transaction(self._db):
            for mailbox in self._mailboxes:
                mailbox.accept(group, alerts, now)
        for courier in self._couriers:
            courier.wake.set()

    async def run(self) -> None:
        """Deliver until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for courier in self._couriers:
                tasks.create_task(courier.run())
            await asyncio.Event().wait()

    def status(self) -> list[ReceiverStatus]:
        """Return each receiver's queue and counters."""
        return read_status(self._db, self._clock())
