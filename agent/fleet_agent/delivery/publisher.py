"""Sending samples until the collector has answered each one."""

import asyncio
import contextlib
import itertools
import re
import time
from collections import deque
from typing import NamedTuple

import msgspec

from fleet_agent.delivery.spool import Spool
from fleet_agent.delivery.store import Key
from fleet_core import topics
from fleet_core.backoff import Backoff
from fleet_core.messages import (
    DECODE_ERRORS,
    VERSION,
    Ack,
    Presence,
    Refusal,
    decode_ack,
    encode,
    refusal_counter,
)
from fleet_core.topics import Origin
from fleet_core.transport import Link

RESEND_SECONDS = 60.0

_LARGEST_WINDOW = 1000
_MOST_CAUSES = 20


class _Sent(NamedTuple):
    order: int
    at: float
    replayed: bool


class Publisher:
    """Sends live samples at once, and the backlog at the pace that the collector allows."""

    def __init__(
        self,
        link: Link,
        spool: Spool,
        origin: Origin,
        epoch: str,
        resend_seconds: float = RESEND_SECONDS,
    ) -> None:
        self.problem: str | None = None
        self._link = link
        self._spool = spool
        self._origin = origin
        self._epoch = epoch
        self._resend_seconds = resend_seconds
        self._live: deque[Key] = deque(maxlen=_LARGEST_WINDOW)
        self._unanswered: dict[Key, _Sent] = {}
        self._order = itertools.count()
        self._cursor: Key | None = None
        self._window = 0  # until an Ack shows that the collector is there
        self._answered_at = 0.0
        self._replay_after = 0.0
        self._backoff = Backoff(first=2, longest=300)
        self._greet = False
        self._wake = asyncio.Event()

    async def run(self) -> None:
        """Keep the link up and send, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._link.run([topics.topic(self._origin, topics.ACKS)], self))
            while True:
                self._wake.clear()
                if not await self._step():
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(self._idle_seconds()):
                            await self._wake.wait()

    def offer(self, key: Key) -> None:
        """Send a new sample ahead of any backlog."""
        if self._link.connected:
            self._live.append(key)
            self._wake.set()

    async def announce(self, presence: Presence) -> None:
        """Publish the agent's state."""
        await self._link.publish(topics.topic(self._origin, topics.PRESENCE), encode(presence))

    def on_connect(self) -> None:
        """Start afresh: whatever was unanswered may have been lost with the connection."""
        self._unanswered.clear()
        self._live.clear()
        self._window, self._cursor, self._greet = 0, None, True
        # The newest sample goes first, and its Ack starts the replay.
        if newest := self._spool.newest():
            self._live.append(newest)
        self._wake.set()

    def on_message(self, topic: str, payload: bytes) -> None:
        """Apply an Ack."""
        try:
            ack = decode_ack(payload)
        except DECODE_ERRORS:
            self._spool.dropped["unreadable_acks"] += 1
            return
        if ack.epoch != self._epoch and not self._spool.holds_epoch(ack.epoch):
            return
        # Refusals come first, since the ranges may include what was refused for good.
        for refusal in ack.refused:
            self._refused(Key(ack.epoch, refusal.seq), refusal)
        for low, high in ack.ranges:
            self._spool.release(ack.epoch, low, high)
        self._settle(ack)
        self._window = min(ack.window, _LARGEST_WINDOW)
        self._answered_at = time.monotonic()
        self._wake.set()

    def _refused(self, key: Key, refusal: Refusal) -> None:
        if key not in self._spool:
            return
        why = f"{refusal.reason}: {refusal.detail}"
        if refusal.retry:
            self.problem = f"samples stay spooled, refused for now ({why})"
            if (now := time.monotonic()) >= self._replay_after:
                self._replay_after = now + self._backoff.next()
            return
        cause = refusal_counter(re.sub(r"\W", "_", refusal.reason)[:40])
        crowded = cause not in self._spool.dropped and len(self._spool.dropped) >= _MOST_CAUSES
        self._spool.drop(key, refusal_counter("other") if crowded else cause, why)

    def _settle(self, ack: Ack) -> None:
        """Forget what was answered, and what the answered ones overtook, which was lost."""
        refused = {refusal.seq for refusal in ack.refused}
        latest = -1
        ours = [(key, sent) for key, sent in self._unanswered.items() if key.epoch == ack.epoch]
        for key, sent in ours:
            if key.seq in refused or any(low <= key.seq <= high for low, high in ack.ranges):
                latest = max(latest, sent.order)
                if sent.replayed and not refused:
                    self._backoff.reset()
        for key, sent in ours:
            if sent.order <= latest:
                del self._unanswered[key]
        if not refused and time.monotonic() >= self._replay_after:
            self.problem = None

    async def _step(self) -> bool:
        """Send one message. Return False if there is nothing to do for now."""
        self._expire()
        if not self._link.connected:
            return False
        if self._greet:
            self._greet = False
            await self.announce(Presence(v=VERSION, epoch=self._epoch, state="online"))
        elif self._live:
            await self._send(self._live.popleft(), replayed=False)
        elif key := self._next_replay():
            self._cursor = key
            await self._send(key, replayed=True)
        else:
            return False
        return True

    def _expire(self) -> None:
        cutoff = time.monotonic() - self._resend_seconds
        for key, sent in list(
            itertools.takewhile(lambda i: i[1].at <= cutoff, self._unanswered.items())
        ):
            del self._unanswered[key]
            if self._answered_at < sent.at:
                self._window = 0
                self.problem = f"no acknowledgement; {topics.silence_fix(self._origin)}"

    def _next_replay(self) -> Key | None:
        replaying = sum(sent.replayed for sent in self._unanswered.values())
        if replaying >= self._window or time.monotonic() < self._replay_after:
            return None
        waiting = (k for k in self._spool.keys_after(self._cursor) if k not in self._unanswered)
        return next(waiting, None)

    def _idle_seconds(self) -> float | None:
        now = time.monotonic()
        times = [
            sent.at + self._resend_seconds
            for sent in itertools.islice(self._unanswered.values(), 1)
        ]
        if self._replay_after > now:
            times.append(self._replay_after)
        return min(times) - now if times else None

    async def _send(self, key: Key, *, replayed: bool) -> None:
        payload = await self._spool.read(key)
        if key not in self._spool:
            return
        if payload is not None:
            # Not decoded as a Sample, so that one spooled by another version keeps its fields.
            fields = msgspec.json.decode(payload)
            fields["oldest"] = self._spool.oldest(key.epoch)
            self._unanswered.pop(key, None)
            self._unanswered[key] = _Sent(next(self._order), time.monotonic(), replayed)
            if await self._link.publish(topics.topic(self._origin, topics.SAMPLES), encode(fields)):
                return
            self._unanswered.pop(key, None)
        self._window = 0
