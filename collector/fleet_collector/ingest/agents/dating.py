"""Giving each sample its true times, before anything books it.

A host's wall clock only says where a boot lies. From there its uptime, or failing that its
sequence numbers, place every sample, so a step of that clock neither repeats nor skips time.
"""

from dataclasses import dataclass

from fleet_collector.ingest.agents import clones
from fleet_collector.ingest.agents.roster import HostState
from fleet_collector.ledger.devices import UUID_LENGTH
from fleet_collector.ledger.streams import Stream
from fleet_collector.settings import LedgerSettings
from fleet_core.messages import RefusedError, Sample
from fleet_core.units import DAY, HOUR, MINUTE, format_duration

AGREE_MS = 60_000  # clocks this close tell the same time
_SLEW = 0.05  # the part of its length by which a sample may be stretched or squeezed
_ALWAYS_SLEWED_MS = 300_000  # agents slew as much themselves
_JITTER_SECONDS = 10
_LIVE_AFTER = 4  # samples in a row
_DOUBT_SECONDS = 5 * MINUTE
_MAX_PACES = 100_000
_ANY_HOST = ""  # as a witness against our clock, it counts for every host


@dataclass(slots=True)
class _Pace:
    """The newest samples of a stream. Only live ones arrive as fast as its uptime grows."""

    first_heard: float
    booted: float = 0.0  # by our clock, if they are live
    uptime: float = 0.0
    count: int = 0
    suspect: bool = False  # its boot's date may be among those of the boot before

    def shows_live(self, uptime: float, interval: float, now: float) -> bool:
        if uptime <= self.uptime:
            return False
        if abs(now - uptime - self.booted) > min(_JITTER_SECONDS, interval / 2):
            self.booted, self.count = now - uptime, 0
        self.uptime, self.count = uptime, self.count + 1
        return self.count >= _LIVE_AFTER


class Dating:
    """Moves samples to their true times, and refuses those that it cannot place."""

    def __init__(self, limits: LedgerSettings) -> None:
        self._ahead, self._age = limits.max_ahead, limits.max_age
        self._paces: dict[tuple[str, str], _Pace] = {}
        # When the last two hosts to do so contradicted our own clock, after they had kept time.
        self._doubts: dict[str, float] = {}

    def date(
        self, host: HostState, stream: Stream, sample: Sample, others: list[Stream], now: float
    ) -> int:
        """Correct a new sample's times. Return the milliseconds by which it moved.

        `others` are the streams of its boot under other hosts' names.
        """
        follows = sample.start_ms == stream.last_ms and sample.seq == stream.last_seq + 1
        if follows and (others or stream is not host.leader):
            # A hole's ends are booked already, and the agent's own dates need not meet them.
            follows = _hole_offset(_boot(host, stream, sample, others), sample) is None
        if follows and self._is_sane(sample.end_ms, now):
            if now * 1000 - sample.end_ms > AGREE_MS > abs(stream.heard * 1000 - stream.last_ms):
                self._doubt(host.name, now)  # our clock stepped ahead, or this is its backlog
            return 0
        if sample.uptime_seconds is None:
            start, end = self._by_sequence(host, stream, sample, now)
        else:
            boot = _boot(host, stream, sample, others)
            start, end = self._by_uptime(host, stream, sample, boot, now)
        shift = end - sample.end_ms
        sample.seconds, sample.start_ms, sample.end_ms = sample.elapsed, start, end
        for event in sample.events:
            event.time_ms += shift
        return shift

    def _by_sequence(
        self, host: HostState, stream: Stream, sample: Sample, now: float
    ) -> tuple[int, int]:
        """Believe a date that keeps the order of the sequence. Else count intervals."""
        start, end, after = sample.start_ms, sample.end_ms, sample.seq - stream.last_seq
        if after > 0:
            in_order = start >= stream.last_ms and self._is_sane(end, now)
        else:
            has_earlier = sample.seq > sample.oldest and stream.holds(sample.seq - 1)
            early = has_earlier and start < stream.first_ms
            in_order = end < stream.last_ms and not early and not stream.shift_ms
            in_order &= self._is_sane(end, now)
        if stream.last_ms and not in_order:
            start = stream.last_ms + (after - 1) * (end - start)
            end += start - sample.start_ms
        if not (after == 1 and self._runs_ahead(sample, end, now)):
            self._check(end, now, host.leader if stream.last_ms else None)
        return start, end

    def _by_uptime(
        self, host: HostState, stream: Stream, sample: Sample, boot: list[Stream], now: float
    ) -> tuple[int, int]:
        """Place a sample at the distance that its uptime gives from the others of its boot."""
        uptime = sample.uptime_seconds or 0
        length, high = max(1, round(sample.elapsed * 1000)), round(uptime * 1000)
        low = high - length
        if len(self._paces) >= _MAX_PACES:
            self._paces.clear()
        pace = self._paces.setdefault((host.name, stream.epoch), _Pace(now))
        live = pace.shows_live(uptime, sample.elapsed, now)
        # Against the clocks of both the host and the collector, it is the books that are wrong.
        agreed = live and abs(now * 1000 - sample.end_ms) < AGREE_MS
        if agreed and host.leader and host.leader.last_ms > (now + DAY) * 1000:
            host.rewind(sample.end_ms - high)
        if not boot:
            return self._begin(host, sample, now, pace, live=live)

        first = min(boot, key=lambda each: each.first_uptime or 0)
        last = max(boot, key=lambda each: each.last_uptime or 0)
        begins, ends = (round((u or 0) * 1000) for u in (first.first_uptime, last.last_uptime))
        leader = host.leader or last
        if high > ends:
            behind = sample.start_ms - (last.last_ms + low - ends)
            if agreed and behind > AGREE_MS:
                last.last_ms += behind
                behind = 0
            offset = last.last_ms - ends
            start, end = low + offset, high + offset
            # A step back would repeat booked time, so samples are squeezed until they are in line.
            if agreed or abs(behind) <= _ALWAYS_SLEWED_MS:
                most = int(length * _SLEW)
                end += max(-most, min(most, sample.end_ms - end))
            if not (agreed or (low - ends < AGREE_MS and self._runs_ahead(sample, end, now))):
                self._check(end, now, leader)
            stream.note_hole(ends, low, offset)
            return start, end
        if low < begins:
            offset = first.first_ms - begins
            self._check(high + offset, now, leader)
            stream.note_hole(high, begins, offset)
            return low + offset, high + offset
        if (of_hole := _hole_offset(boot, sample)) is not None:
            self._check(min(high + of_hole, now * 1000), now, leader)
            return low + of_hole, high + of_hole
        # A second agent's view of time that the first has covered.
        self._check(sample.end_ms + last.shift_ms, now, leader)
        return sample.start_ms + last.shift_ms, sample.end_ms + last.shift_ms

    def _begin(
        self, host: HostState, sample: Sample, now: float, pace: _Pace, *, live: bool
    ) -> tuple[int, int]:
        """Place the first sample of a boot: at its date or, if that cannot be, by its arrival."""
        start, end, leader = sample.start_ms, sample.end_ms, host.leader
        doubted = any(
            abs(now - since) < _DOUBT_SECONDS
            for witness, since in self._doubts.items()
            if witness != host.name
        )
        waits = (live or doubted or abs(now - pace.first_heard) < HOUR) and not sample.simulated
        # This is remembered, since the earlier boot's backlog arrives while the sample waits.
        pace.suspect |= _may_overlap(leader, sample, now)
        late = now * 1000 - end > AGREE_MS or (leader and start < leader.last_ms)
        repeats = waits and pace.suspect and late
        if live and not doubted and (repeats or not self._is_sane(end, now)):
            start = max(round(now * 1000) - (end - start), leader.last_ms if leader else 0)
            return start, start + end - sample.start_ms
        self._check(end, now, None, retry=waits)
        if repeats:
            detail = "may be dated before the host's last boot ended; check its clock"
            raise RefusedError("too_old", detail, retry=True)
        return start, end

    def _doubt(self, witness: str, now: float) -> None:
        others = [each for each in self._doubts.items() if each[0] != witness]
        self._doubts = dict([*others[-1:], (witness, now)])

    def _runs_ahead(self, sample: Sample, end_ms: int, now: float) -> bool:
        """Tell whether only the books are ahead: the host's own date shows our clock is sound."""
        return self._is_sane(sample.end_ms, now) and 0 < end_ms / 1000 - now < DAY

    def _is_sane(self, end_ms: float, now: float) -> bool:
        return -self._ahead <= now - end_ms / 1000 <= self._age

    def _check(
        self, end_ms: float, now: float, leader: Stream | None, *, retry: bool = False
    ) -> None:
        """Refuse a time that our clock rules out. Give `leader` if it follows from booked ones."""
        if self._is_sane(end_ms, now):
            return
        # The host's clock has no say in such a time, so ours may have moved: the sample must wait.
        if leader and end_ms > leader.last_ms - self._age * 1000:
            retry = True
            if end_ms > leader.last_ms:
                self._doubt(_ANY_HOST, now)
        if (age := now - end_ms / 1000) < 0:
            detail = f"dated {format_duration(-age)} ahead of the collector; check both clocks"
            raise RefusedError("future", detail, retry=retry)
        detail = f"{format_duration(age)} old; check the clock, or raise ledger.max_age"
        raise RefusedError("too_old", detail, retry=retry)


def _boot(host: HostState, stream: Stream, sample: Sample, others: list[Stream]) -> list[Stream]:
    """Return the streams whose uptime is that of a sample."""
    return [
        each
        for each in (*host.streams.values(), *others)
        if each.last_uptime is not None and (each is stream or each.boot == sample.boot != "")
    ]


def _hole_offset(boot: list[Stream], sample: Sample) -> int | None:
    """Return what turns a sample's uptime into its time, if it fills a hole in its boot."""
    if sample.uptime_seconds is None:
        return None
    middle_ms = (sample.uptime_seconds - sample.elapsed / 2) * 1000
    offsets = (each.hole_offset(middle_ms) for each in boot)
    return next((offset for offset in offsets if offset is not None), None)


def _may_overlap(leader: Stream | None, sample: Sample, now: float) -> bool:
    """Tell whether a new boot's date may fall in an earlier boot's time, booked or yet to come."""
    rebooted = not leader or now - (sample.uptime_seconds or 0) > leader.heard
    real = clones.is_traceable(sample)
    if not leader or sample.start_ms >= leader.last_ms:
        return real and rebooted and sample.backlog >= sample.seq  # more than its epoch has made
    # No card is in two running machines, even where a broker's queue delivers both boots at once.
    same_card = leader.device == clones.first_device(sample) and len(leader.device) >= UUID_LENGTH
    return rebooted or (real and same_card and sample.end_ms > leader.first_ms)
