"""The task that empties one receiver's queue."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.ledger.alerts.store import AlertsDb
from fleet_collector.ledger.files import StorageUnavailableError
from fleet_collector.notify.incidents import Incidents
from fleet_collector.notify.receivers.base import Receiver
from fleet_collector.notify.sender import PostResult, Sender, Timer
from fleet_core.backoff import Backoff
from fleet_core.database import transaction
from fleet_core.errors import InputError
from fleet_core.logs import Throttle, get_logger

log = get_logger(__name__)

# How often an idle loop looks at the digest's schedule and at what is due to be repeated.
_IDLE_SECONDS = 5.0


class DeliveryLoop:
    """Delivers at least once: a message leaves the queue only after the receiver's answer."""

    def __init__(
        self,
        db: AlertsDb,
        receiver: Receiver,
        incidents: Incidents,
        clock: Callable[[], float],
        timer: Timer,
    ) -> None:
        self._db = db
        self._receiver = receiver
        self._incidents = incidents
        self._clock = clock
        self._timer = timer
        self._sender = Sender(receiver, timer)
        self._backoff = Backoff()
        self._throttle = Throttle()
        self._remind_at = timer.now()
        self._digest_at = incidents.digest_due()
        self.wake = asyncio.Event()

    async def run(self) -> None:
        """Deliver until cancelled."""
        with contextlib.closing(self._sender):
            while True:
                try:
                    await self._turn()
                except Exception:
                    # Trouble with one receiver's queue must not stop the collector.
                    if self._throttle.allows("broken"):
                        log.exception("delivery failed", receiver=self._receiver.name)
                    await self._timer.sleep(_IDLE_SECONDS)

    async def _turn(self) -> None:
        # Waiting first lets what arrives meanwhile join the batch, or overtake it.
        await self._sender.wait_turn()
        self.wake.clear()
        if (now := self._clock()) >= self._digest_at:
            with transaction(self._db):
                self._incidents.queue_digest(now)
            self._digest_at = self._incidents.digest_due()
        # A post reports a secret that cannot be read, and a full disk must hold back no page.
        with contextlib.suppress(InputError, StorageUnavailableError):
            self._incidents.follow_address(self._receiver.address().fingerprint, now)
        every = self._receiver.resend_seconds
        if batch := self._incidents.queue.peek(self._receiver.batch):
            await self._deliver(list(batch.values()), batch)
        elif every and self._timer.now() >= self._remind_at:
            # Only with an empty queue, or a queued message would overwrite newer state.
            reminder = self._incidents.reminder(now)
            if not reminder or await self._deliver([reminder], {}):
                self._remind_at = self._timer.now() + every
        else:
            await self._idle()

    async def _idle(self) -> None:
        waits = [
            asyncio.create_task(self.wake.wait()),
            asyncio.create_task(self._timer.sleep(_IDLE_SECONDS)),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in waits:
                task.cancel()

    async def _deliver(self, messages: Sequence[Message], rows: Mapping[int, Message]) -> bool:
        """Send messages. Return False, after the wait that is due, if they must be tried again."""
        outcome = PostResult("sent")
        part, parts = 0, 1
        while part < parts:
            answer, parts = await self._post(messages, part)
            if answer.error and self._throttle.allows(answer.fate):
                log.warning(
                    f"notification {answer.fate}", receiver=self._receiver.name, error=answer.error
                )
            if answer.fate == "retried":
                await self._settle(rows, answer)
                await self._timer.sleep(max(answer.wait, self._backoff.next()))
                # Once a part is out, starting again would repeat it.
                if part == 0:
                    return False
                continue
            part += 1
            outcome = answer if answer.fate == "rejected" else outcome
        self._backoff.reset()
        await self._settle(rows, outcome)
        return True

    async def _post(self, messages: Sequence[Message], part: int) -> tuple[PostResult, int]:
        """Send one of the requests that `messages` make. Also return how many they make."""
        try:
            address = self._receiver.address()
        except InputError as error:
            return PostResult("retried", str(error)), part + 1
        bodies = self._receiver.bodies(messages, address, self._clock())
        if not bodies:
            return PostResult("sent"), 0
        return await self._sender.post(address, bodies[part]), len(bodies)

    async def _settle(self, rows: Mapping[int, Message], answer: PostResult) -> None:
        # On a full disk, going back to the queue would send the same page again and again.
        while True:
            try:
                with transaction(self._db):
                    return self._incidents.queue.settle(rows, answer.fate, answer.error)
            except StorageUnavailableError as error:
                if self._throttle.allows("store"):
                    log.error("cannot record a delivery", error=str(error))
                await self._timer.sleep(_IDLE_SECONDS)
