"""Sending a simulated fleet's samples to a collector, and making sure that each arrives.

A broker drops messages without a word once a subscriber's queue is full. So after each burst the
publisher waits until the collector answers a probe, which shows that the queue has emptied, and
it keeps each sample until that is acknowledged.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from fleet_core import messages, topics
from fleet_core.logs import Throttle, get_logger
from fleet_core.messages import VERSION, Ack, Presence, Probe, Sample, encode
from fleet_core.topics import Origin
from fleet_core.transport import Link

log = get_logger(__name__)

DEFAULT_BURST = 900  # Mosquitto queues 1,000 messages for a subscriber

_PROBE_SECONDS = 2
_COMPLAIN_SECONDS = 5
# A busy collector holds an acknowledgement back for up to 25 s, so that it covers more samples.
_OVERDUE_SECONDS = 30
_MAX_UNANSWERED = 50_000
_NO_COLLECTOR = "no collector answers; start one, or pass --no-ack"


class StalledError(Exception):
    """The broker or the collector did not answer in time."""


@dataclass
class PublishCounts:
    """What became of the samples. `refused` counts final refusals by reason."""

    published: int = 0
    acknowledged: int = 0
    resent: int = 0
    refused: Counter[str] = field(default_factory=Counter)

    @property
    def answered(self) -> int:
        """How many samples are done with."""
        return self.acknowledged + self.refused.total()


class Publisher:
    """Speaks for every host of a fleet over one link.

    With `burst` None, the broker's word is taken for delivery. With `patience` None, it waits
    for an answer for ever, as an agent does.
    """

    def __init__(
        self, link: Link, *, burst: int | None = DEFAULT_BURST, patience: float | None = None
    ) -> None:
        self.tally = PublishCounts()
        self._link = link
        self._burst = burst
        self._patience = patience
        # By host and epoch, then by sequence: when it was sent, and the payload.
        self._unanswered: dict[tuple[Origin, str], dict[int, tuple[float, bytes]]] = {}
        self._epochs: dict[Origin, str] = {}
        self._in_burst = 0
        self._probe = ""  # the epoch of the probe that awaits its answer
        self._news = asyncio.Event()
        self._chased_at = time.monotonic()
        self._put_off = "the collector does not acknowledge the samples"
        self._complaints = Throttle()

    async def run(self, samples: Iterable[tuple[Origin, Sample]]) -> None:
        """Publish each sample once its interval has passed. Return when all are answered."""
        filters = [topics.all_hosts(topics.ACKS)] if self._burst else []
        linking = asyncio.create_task(self._link.run(filters, self))
        try:
            for origin, sample in samples:
                while (early := sample.end_ms / 1000 - time.time()) > 0:
                    await asyncio.sleep(min(early, _PROBE_SECONDS))
                    await self._chase_overdue()
                await self._send(origin, sample)
            await self._flush()
        finally:
            await self._sign_off()
            linking.cancel()
            await asyncio.gather(linking, return_exceptions=True)

    def on_connect(self) -> None:
        """Wake whatever waits for the link."""
        self._news.set()

    def on_message(self, topic: str, payload: bytes) -> None:
        """Take an acknowledgement. Those for real agents on the same broker match nothing."""
        if parsed := topics.parse(topic):
            with contextlib.suppress(*messages.DECODE_ERRORS):
                self._settle(parsed[0], messages.decode_ack(payload))

    def _settle(self, origin: Origin, ack: Ack) -> None:
        if ack.epoch == self._probe:
            self._probe = ""
            self._news.set()
        waiting = self._unanswered.get((origin, ack.epoch), {})
        for refusal in ack.refused:
            if refusal.retry:
                self._put_off = f"the collector puts the samples off: {refusal.detail}"
            elif waiting.pop(refusal.seq, None):
                self.tally.refused[refusal.reason] += 1
        for seq in [seq for seq in waiting if any(low <= seq <= high for low, high in ack.ranges)]:
            del waiting[seq]
            self.tally.acknowledged += 1
        if not waiting:
            self._unanswered.pop((origin, ack.epoch), None)

    async def _send(self, origin: Origin, sample: Sample) -> None:
        payload = encode(sample)
        self._epochs[origin] = sample.epoch
        if self._burst:
            waiting = self._unanswered.setdefault((origin, sample.epoch), {})
            waiting[sample.seq] = (time.monotonic(), payload)
        await self._publish(origin, payload)
        self.tally.published += 1
        if self.tally.published - self.tally.answered >= _MAX_UNANSWERED:
            await self._flush()
        await self._chase_overdue()

    async def _publish(self, origin: Origin, payload: bytes) -> None:
        if self._burst and self._in_burst >= self._burst:
            await self._await_empty_queue(origin)
        began = time.monotonic()
        while not await self._link.publish(topics.topic(origin, topics.SAMPLES), payload):
            self._check_patience(began, "the broker does not take the samples")
            await self._await_news()
        self._in_burst += 1

    async def _await_empty_queue(self, origin: Origin) -> None:
        began, self._probe = time.monotonic(), f"probe-{secrets.token_hex(8)}"
        while self._probe:
            self._check_patience(began, _NO_COLLECTOR)
            await self._link.publish(topics.topic(origin, topics.SAMPLES), _probe(self._probe))
            await self._await_news()
        self._in_burst = 0

    async def _chase_overdue(self) -> None:
        if time.monotonic() - self._chased_at > _PROBE_SECONDS:
            await self._chase(time.monotonic() - _OVERDUE_SECONDS)
            self._chased_at = time.monotonic()

    async def _chase(self, sent_before: float) -> None:
        """Ask for the answers that are held back, then send again what still has none."""
        late = [
            stream
            for stream, waiting in self._unanswered.items()
            if min(waiting.values())[0] <= sent_before
        ]
        for origin, epoch in late:
            await self._publish(origin, _probe(epoch))
        if late:
            await self._await_empty_queue(late[0][0])
        for stream in late:
            waiting = self._unanswered.get(stream, {})
            for seq, (sent_at, payload) in list(waiting.items()):
                if sent_at <= sent_before and seq in waiting:
                    waiting[seq] = (time.monotonic(), payload)
                    await self._publish(stream[0], payload)
                    self.tally.resent += 1

    async def _flush(self) -> None:
        began, answered = time.monotonic(), self.tally.answered
        while self._unanswered:
            self._check_patience(began, self._put_off)
            await self._chase(time.monotonic())
            if self.tally.answered > answered:
                began, answered = time.monotonic(), self.tally.answered

    async def _await_news(self) -> None:
        """Return once the link is up or a probe is answered, or it is time to try again."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._news.wait()
        self._news.clear()

    def _check_patience(self, since: float, cause: str) -> None:
        waited = time.monotonic() - since
        if not self._link.connected:
            cause = "the broker cannot be reached"
        if self._patience is not None and waited > self._patience:
            raise StalledError(cause)
        if waited > _COMPLAIN_SECONDS and self._complaints.allows(cause):
            log.warning(cause, unanswered=self.tally.published - self.tally.answered)

    async def _sign_off(self) -> None:
        """Say that each agent stopped, so that the end of a simulation is not an outage."""
        for origin, epoch in self._epochs.items():
            payload = encode(Presence(v=VERSION, epoch=epoch, state="stopped"))
            if not await self._link.publish(topics.topic(origin, topics.PRESENCE), payload):
                return


def _probe(epoch: str) -> bytes:
    return encode(Probe(v=VERSION, epoch=epoch, probe=True))
