"""Validating payloads, dropping duplicates and committing them in batches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fleet_collector.ingest.agents.acks import Acknowledger
from fleet_collector.ingest.agents.commit import Commit
from fleet_collector.ingest.agents.roster import HostState
from fleet_collector.ingest.readings import Reading
from fleet_collector.ledger import hosts, outbox
from fleet_collector.ledger.files import StorageError
from fleet_collector.ledger.latency import Recorder
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.streams import Stream
from fleet_collector.settings import LedgerSettings
from fleet_core import messages, topics
from fleet_core.logs import Throttle, get_logger
from fleet_core.messages import Presence, Refusal, RefusedError, Sample, refusal_counter
from fleet_core.topics import Origin
from fleet_core.units import format_duration

log = get_logger(__name__)

MAX_HOLES = 1024
MAX_HOSTS = 200_000


class Committed(NamedTuple):
    """What one commit brought."""

    readings: list[Reading]
    presences: list[tuple[Origin, Presence]]


class Intake:
    """The only writer of live samples."""

    def __init__(
        self,
        ledger: Ledger,
        limits: LedgerSettings,
        also_write: Callable[[list[Reading]], None] = lambda _: None,
    ) -> None:
        self._ledger = ledger
        self._limits = limits
        self._also_write = also_write
        self._hosts: dict[str, HostState] = {}
        self._latency = Recorder(ledger)
        self._complaints = Throttle()
        self._booked: list[tuple[Origin, Stream, bool]] = []
        self._answers: list[tuple[Origin, str, Refusal | None]] = []
        self.acks = Acknowledger()

    def commit(self, payloads: list[tuple[str, bytes]]) -> Committed:
        """Book messages, each with its topic, in one transaction.

        If this raises, nothing was booked or acknowledged, and the agents send it all again.
        """
        try:
            return self._commit(payloads)
        except StorageError:
            raise
        except (
            Exception
        ) as error:  # a fault of ours, which one message must not turn into an outage
            if len(payloads) == 1:
                return self._set_aside(*payloads[0], error)
        half = len(payloads) // 2
        first, second = self.commit(payloads[:half]), self.commit(payloads[half:])
        return Committed(first.readings + second.readings, first.presences + second.presences)

    def _set_aside(self, topic: str, payload: bytes, error: Exception) -> Committed:
        """Keep a message that cannot be booked for an operator to look at, and refuse it."""
        if self._complaints.allows(type(error)):
            log.error("cannot book a message", topic=topic[:200], exc_info=error)
        refusal = RefusedError("unbookable", f"{error!r}; the collector has set it aside")
        with self._ledger.writing():
            outbox.set_aside(self._ledger, f"{topic}: {error!r}", payload)
        return self._commit([(topic, payload)], refusal)

    def _commit(
        self, payloads: list[tuple[str, bytes]], refusal: RefusedError | None = None
    ) -> Committed:
        ledger, now = self._ledger, self._ledger.clock()
        presences: list[tuple[Origin, Presence]] = []
        self._booked, self._answers = [], []
        try:
            with ledger.writing():
                limit, states = self._limits.new_series_per_hour, partial(self._host, now=now)
                commit = Commit(ledger, self._latency, states, limit, now)
                for topic, payload in payloads:
                    origin, kind = topics.parse(topic) or (None, "")
                    if origin and refusal:
                        self._refuse(commit, origin, payload, refusal, now)
                    elif origin and kind == topics.SAMPLES:
                        self._take_sample(commit, origin, payload, now)
                    elif origin and kind == topics.PRESENCE:
                        presences += self._take_presence(commit, origin, payload, now)
                    else:
                        self._complain(commit, topic[:200], RefusedError("topic", "not ours"))
                commit.flush()
                self._also_write(commit.readings)
        except BaseException:
            self._hosts.clear()
            self._latency = Recorder(ledger)
            self.acks.clear()
            raise
        for origin, stream, replayed in self._booked:
            self.acks.booked(origin, stream, now, replayed=replayed)
        for origin, epoch, answer in self._answers:
            self.acks.answer(origin, epoch, now, answer)
        return Committed(commit.readings, presences)

    def _host(self, name: str, now: float) -> HostState:
        if (host := self._hosts.get(name)) is None:
            if len(self._hosts) >= MAX_HOSTS:
                del self._hosts[next(iter(self._hosts))]
            host = self._hosts[name] = HostState(self._ledger, name, now)
        return host

    def _take_sample(self, commit: Commit, origin: Origin, payload: bytes, now: float) -> None:
        try:
            self._book(commit, origin, messages.decode_sample(payload), now)
        except RefusedError as error:
            self._refuse(commit, origin, payload, error, now)

    def _refuse(
        self, commit: Commit, origin: Origin, payload: bytes, error: RefusedError, now: float
    ) -> None:
        envelope = messages.read_envelope(payload)
        if envelope.probe:
            self._answers.append((origin, envelope.epoch, None))
            return
        self._complain(commit, origin.host, error)
        self._host(origin.host, now).note_refusal(error, now)
        if envelope.epoch:
            refusal = Refusal(envelope.seq, error.reason, error.detail, error.retry)
            self._answers.append((origin, envelope.epoch, refusal))

    def _book(self, commit: Commit, origin: Origin, sample: Sample, now: float) -> None:
        host = self._host(origin.host, now)
        stream = host.streams.get(sample.epoch)
        if stream and stream.holds(sample.seq):
            commit.counts["duplicates"] += 1
            self._booked.append((origin, stream, True))
            return
        self._check_time(host, sample, now)
        stream = stream or host.stream(sample)
        full = len(stream.ranges) > MAX_HOLES and sample.oldest <= stream.ranges[1][0]
        if full and sample.seq > sample.oldest and not stream.holds(sample.seq - 1):
            raise RefusedError("too_many_holes", "replay older samples first", retry=True)
        replayed = bool(host.leader and sample.end_ms < host.leader.last_ms)
        commit.book(origin, host, stream, sample)
        commit.counts["samples"] += 1
        if sample.simulated:
            commit.counts["simulated_samples"] += 1
        # An agent holds its backlog back until it has heard from us.
        resuming = sample.backlog > 0 and stream.ranges[-1][0] == sample.seq
        self._booked.append((origin, stream, replayed or resuming))

    def _check_time(self, host: HostState, sample: Sample, now: float) -> None:
        age, limits = now - sample.end_ms / 1000, self._limits
        if -age > limits.max_ahead:
            reason = "future"
            detail = f"dated {format_duration(-age)} ahead of the collector; check both clocks"
        elif age > limits.max_age:
            reason = "too_old"
            detail = f"{format_duration(age)} old; check the clock, or raise ledger.max_age"
        else:
            return
        # If the host's clock has not moved, ours may have, and that must not cost the fleet's data.
        newest = host.leader is not None and sample.end_ms > host.leader.last_ms
        ours = (age < 0 or newest) and host.keeps_time(sample, limits.max_ahead)
        raise RefusedError(reason, detail, retry=ours)

    def _take_presence(
        self, commit: Commit, origin: Origin, payload: bytes, now: float
    ) -> list[tuple[Origin, Presence]]:
        try:
            presence = messages.decode_presence(payload[:1024])
        except messages.DECODE_ERRORS as error:
            self._complain(commit, origin.host, RefusedError("malformed", f"presence: {error}"))
            return []
        host = self._host(origin.host, now)
        superseded = (
            presence.epoch in host.streams and host.streams[presence.epoch] is not host.leader
        )
        if superseded and presence.state != "online":
            return []  # the will of an earlier run, or of a second agent
        hosts.set_presence(self._ledger, origin.host, presence.state)
        return [(origin, presence)]

    def _complain(self, commit: Commit, sender: str, error: RefusedError) -> None:
        commit.counts[refusal_counter(error.reason)] += 1
        if self._complaints.allows((sender, error.reason)):
            log.warning("message refused", host=sender, reason=error.reason, detail=error.detail)
