"""Validating payloads, dropping duplicates and committing them in batches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fleet_collector.ingest.agents import clones
from fleet_collector.ingest.agents.acks import Acknowledger
from fleet_collector.ingest.agents.commit import Commit
from fleet_collector.ingest.agents.dating import AGREE_MS, Dating
from fleet_collector.ingest.agents.roster import HostState
from fleet_collector.ingest.readings import Reading
from fleet_collector.ledger import hosts, lineage, outbox, streams
from fleet_collector.ledger.files import StorageError
from fleet_collector.ledger.latency import Recorder
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.streams import Stream
from fleet_collector.settings import LedgerSettings
from fleet_core import messages, topics
from fleet_core.logs import Throttle, get_logger
from fleet_core.messages import Presence, Refusal, RefusedError, Sample, refusal_counter
from fleet_core.plausibility import forget_implausible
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
        self._dating = Dating(limits)
        self._complaints = Throttle()
        self._booked: list[tuple[Origin, HostState, Stream, bool]] = []
        self._answers: list[tuple[Origin, str, Refusal | None]] = []
        # The last commit's readings go one by one as messages come, which reuse their memory.
        # Freed at once, it would go back to the system and be faulted in again by each commit.
        self._spent: list[Reading] = []
        self.acks = Acknowledger()

    def commit(self, payloads: list[tuple[str, bytes]]) -> Committed:
        """Book messages, each with its topic, in one transaction.

        If this raises, nothing is acknowledged, and the agents send it all again.
        """
        try:
            return self._isolating(payloads)
        except BaseException:
            self.acks.clear()
            raise

    def _isolating(self, payloads: list[tuple[str, bytes]]) -> Committed:
        """Commit all but the messages that trip a fault of ours, which must not stop the rest."""
        try:
            return self._commit(payloads)
        except StorageError:
            raise
        except Exception as error:
            if len(payloads) == 1:
                return self._set_aside(*payloads[0], error)
        half = len(payloads) // 2
        first, second = self._isolating(payloads[:half]), self._isolating(payloads[half:])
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
                states = partial(self._host, now=now)
                commit = Commit(ledger, self._latency, states, self._limits, now)
                for topic, payload in payloads:
                    del self._spent[-1:]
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
            raise
        for origin, host, stream, replayed in self._booked:
            held = clones.safe_to_delete(host, stream, now)
            self.acks.booked(origin, held, now, replayed=replayed)
        for origin, epoch, answer in self._answers:
            self.acks.answer(origin, epoch, now, answer)
        self._spent = commit.readings.copy()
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

    def _book(self, commit: Commit, sender: Origin, sample: Sample, now: float) -> None:
        origin, host, epoch = sender, self._host(sender.host, now), sample.epoch
        stream, device = host.streams.get(epoch), clones.first_device(sample)
        forked = traceable = False
        if not stream or sample.seq != stream.last_seq + 1 or device != stream.device:
            if traceable := clones.is_traceable(sample):
                host = clones.owner(self._ledger, host, sample, lambda name: self._host(name, now))
            if host.name != sender.host:
                text = f"sends the backlog of {host.name}, which is booked once, under that name"
                self._host(sender.host, now).notice("copied_samples", text, now)
                origin = Origin(host.details.site, host.name)
                sample.oldest = 1  # the other may hold what this one has lost
            forked = clones.separate(host, sample)
            stream = host.stream(sample)
        others: list[Stream] = []
        if stream.shared or not stream.last_ms:
            found = clones.elsewhere(
                self._ledger, host, stream, sample, partial(self._host, now=now)
            )
            others = [each for _, each in found]
            host, stream = next(
                (pair for pair in found if clones.has_booked(pair[1], sample)), (host, stream)
            )
        if stream.holds(sample.seq):
            commit.counts["duplicates"] += 1
            self._booked.append((sender, host, stream, True))
            return
        full = len(stream.seen) > MAX_HOLES and sample.oldest <= stream.seen[1][0]
        if full and sample.seq > sample.oldest and not stream.holds(sample.seq - 1):
            raise RefusedError("too_many_holes", "replay older samples first", retry=True)

        newest, begins = sample.seq > stream.last_seq, not stream.last_ms
        self._correct(commit, host, stream, sample, others, now)
        if host.lost_acknowledged(stream, sample):
            evidence = f"{host.name} had samples acknowledged that the ledger lacks"
            lineage.note_rollback(self._ledger, evidence)
        replayed = bool(host.leader and sample.end_ms < host.leader.last_ms)
        if newest and device != stream.device:
            stream.device, stream.device_since = device, sample.seq
        commit.book(origin, host, stream, sample)
        commit.counts["samples"] += 1
        if sample.simulated:
            commit.counts["simulated_samples"] += 1
        if begins and traceable:  # a copy may come in this same commit
            streams.save(self._ledger, [(host.name, stream)])
        if forked and host.note_refusal(error := _cloned(host.name), now):
            self._complain(commit, host.name, error)
            self._answers.append(
                (sender, epoch, Refusal(sample.seq, "conflict", error.detail, True))
            )
        # An agent holds its backlog back until it has heard from us.
        resuming = sample.backlog > 0 and stream.seen[-1][0] == sample.seq
        self._booked.append((sender, host, stream, replayed or resuming))

    def _correct(
        self,
        commit: Commit,
        host: HostState,
        stream: Stream,
        sample: Sample,
        others: list[Stream],
        now: float,
    ) -> None:
        """Take the impossible readings out of a sample, and give it its true times."""
        implausible = forget_implausible(sample)
        shift = self._dating.date(host, stream, sample, others, now)
        if not stream.last_ms:
            stream.first_ms = sample.start_ms
        if sample.seq > stream.last_seq:
            if abs(shift - stream.shift_ms) > AGREE_MS:
                commit.counts["clock_jumps"] += 1
            stream.shift_ms = shift
        if abs(shift) > AGREE_MS:
            way = f"{format_duration(abs(shift) / 1000)} {'behind' if shift > 0 else 'ahead'}"
            text = f"its clock was {way}, so samples are booked at their true times; check NTP"
            host.notice("redated_samples", text, now)
        if implausible:
            text = f"impossible readings are booked as unknown: {', '.join(implausible[:3])}"
            host.notice("implausible_samples", text, now)

    def _take_presence(
        self, commit: Commit, origin: Origin, payload: bytes, now: float
    ) -> list[tuple[Origin, Presence]]:
        try:
            presence = messages.decode_presence(payload[:1024])
        except messages.DECODE_ERRORS as error:
            self._complain(commit, origin.host, RefusedError("malformed", f"presence: {error}"))
            return []
        host = self._host(origin.host, now)
        leading = host.leader and host.leader.agent_epoch
        superseded = presence.epoch in host.streams and presence.epoch != leading
        if superseded and presence.state != "online":
            return []  # the will of an earlier run, or of a second agent
        hosts.set_presence(self._ledger, origin.host, presence.state)
        return [(origin, presence)]

    def _complain(self, commit: Commit, sender: str, error: RefusedError) -> None:
        commit.counts[refusal_counter(error.reason)] += 1
        if self._complaints.allows((sender, error.reason)):
            log.warning("message refused", host=sender, reason=error.reason, detail=error.detail)


def _cloned(name: str) -> RefusedError:
    detail = f"a clone of {name} runs on other devices; both are booked, but give it its own name"
    return RefusedError("conflict", f"{detail} and restart its agent", retry=True)
