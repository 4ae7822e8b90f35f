"""Booking valid samples inside one transaction."""

import math
from collections import Counter
from collections.abc import Callable

from fleet_collector.ingest.agents.roster import HostState
from fleet_collector.ingest.agents.slicing import SamplePart, series_of, slice_sample
from fleet_collector.ingest.booking import Booking
from fleet_collector.ingest.readings import Reading, Slice
from fleet_collector.ledger import coverage, jobs, streams
from fleet_collector.ledger.latency import Recorder
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.streams import Run, Stream
from fleet_collector.settings import LedgerSettings
from fleet_core.messages import MAX_INTERVAL_SECONDS, Holder, Sample, Workload
from fleet_core.topics import Origin
from fleet_core.units import HOUR
from fleet_cost.facts import Fact
from fleet_cost.folding import without_job_name
from fleet_cost.jobs import Job
from fleet_cost.usage import Series, Usage


class Commit:
    """The samples of one transaction. `hosts` gives any host's state by its name."""

    def __init__(
        self,
        ledger: Ledger,
        latency: Recorder,
        hosts: Callable[[str], HostState],
        limits: LedgerSettings,
        now: float,
    ) -> None:
        self._ledger = ledger
        self._latency = latency
        self._hosts = hosts
        self._limits = limits
        self._now = now
        self._booking = Booking(ledger)
        self._tariffs = ledger.tariffs()
        self._changed: dict[tuple[str, str], tuple[HostState, Stream]] = {}
        self.readings: list[Reading] = []
        self.counts: Counter[str] = Counter()

    def book(self, origin: Origin, host: HostState, stream: Stream, sample: Sample) -> None:
        """Book the time in a sample that is new. A refusal is raised before anything is booked."""
        ledger = self._ledger
        host.check_lead(stream, sample, self._now)
        devices = host.device_ids(origin.site, sample)
        parts = slice_sample(origin, sample, devices, ledger.spelling)
        for at, part in enumerate(parts):
            if part.workload and part.workload.holder and part.devices:
                parts[at] = part = self._held(part, part.workload, part.workload.holder, sample)
            if ledger.series.find(part.series) is None:
                parts[at] = part._replace(series=self._admit(host, part.series, sample))
                host.placed_by = None  # a folded series may have lost the host's labels

        new = self._run_on(origin, host, stream, sample, devices)
        booked = self._booking.book(host.name, [part[:2] for part in parts], new=new)
        if booked.lost_s:
            text = "samples repeat time that is booked already, which counts once"
            fix = "check its clock, and that one agent reads its devices"
            host.notice("overlapping_samples", f"{text}; {fix}", self._now)
        self._advance(origin, host, stream, sample)
        slices = self._slices(sample, parts, booked.usages, timed=not booked.lost_s)
        if slices or not booked.lost_s:
            # A slice's tariff is for one time and one set of the host's labels, as its place is.
            if not slices or slices[0].tariff is not host.placed_by:
                series, time = series_of(origin, sample), sample.start_ms / 1000
                host.place = self._tariffs.of(series, time).account
                host.placed_by = slices[0].tariff if slices else None
            self.readings.append(Reading(origin, host.place, sample, slices))

    def flush(self) -> None:
        """Write everything that was gathered."""
        self._booking.flush()
        self._latency.flush()
        changed = self._changed.values()
        kept = [(host.name, stream) for host, stream in changed if stream.epoch in host.streams]
        streams.save(self._ledger, kept)
        self._ledger.count(self.counts)

    def _held(
        self, part: SamplePart, workload: Workload, holder: Holder, sample: Sample
    ) -> SamplePart:
        """Mark a part as its job's. The books take only so many names of short jobs a day."""
        ledger, labels = self._ledger, workload.labels
        job = Job(
            holder.scheduler, holder.id, holder.name, workload.name, labels.get("namespace", ""),
            labels.get("user", ""), holder.kind, holder.slice, holder.exempt_until_ms or 0,
            holder.alias, controller=holder.controller * (holder.controller != workload.name),
        )  # fmt: skip
        number = ledger.jobs.id(job)
        for fact in part.facts:
            fact.job = number
        if ledger.series.find(part.series) is not None:
            return part
        started = holder.started_ms or jobs.first_seen_ms(ledger, number) or sample.start_ms
        short = sample.end_ms - started < HOUR * 1000 and not workload.model
        name = f"{workload.name}\n{labels.get('job', '')}"
        limit = self._limits.short_job_names if short else math.inf
        if jobs.admit_name(ledger, name, sample.start_ms / 1000, limit):
            return part
        self.counts["folded_job_names"] += 1
        return part._replace(series=without_job_name(part.series))

    def _admit(self, host: HostState, series: Series, sample: Sample) -> Series:
        return host.admit(series, self._limits.new_series_per_hour, sample, self._now)

    def _advance(self, origin: Origin, host: HostState, stream: Stream, sample: Sample) -> None:
        if sample.start_ms <= stream.first_ms or not stream.last_ms:
            stream.first_ms = min(stream.first_ms, sample.start_ms)
            stream.first_uptime = _uptime_at_start(sample)
        if sample.end_ms > stream.last_ms:
            stream.last_ms, stream.last_uptime = sample.end_ms, sample.uptime_seconds
            stream.interval = (
                sample.devices and sample.devices[0].observed_seconds
            ) or sample.elapsed
            stream.backlog = sample.backlog
            if host.leader is None or sample.end_ms >= host.leader.last_ms:
                host.leader = stream
                host.describe(origin.site, sample)
        stream.heard = self._now
        stream.mark(sample.seq, sample.oldest)
        self._changed[host.name, stream.epoch] = (host, stream)

    def _run_on(
        self, origin: Origin, host: HostState, stream: Stream, sample: Sample, devices: list[int]
    ) -> bool:
        """Extend a stream's run, or start one. Tell whether that takes all of a sample's time."""
        if (run := stream.run) and run.end_ms == sample.start_ms and run.devices == devices:
            run.end_ms = sample.end_ms
            return True
        known = self._ledger.devices.of(host.name)
        twins = {twin for device in devices for twin in known.twins(known.names[device])}
        # Another host's agent may be reporting the same cards.
        for each in map(self._hosts, {known.names[twin].host for twin in twins}):
            for closed in each.close_runs():
                self._changed[each.name, closed.epoch] = (each, closed)
        self._bill_gap(origin, host, sample, devices)
        for start_ms in (sample.start_ms, sample.end_ms):
            if not coverage.live_after(self._ledger, twins, start_ms):
                stream.run = Run(start_ms, sample.end_ms, devices)
                return start_ms == sample.start_ms
        return False

    def _bill_gap(
        self, origin: Origin, host: HostState, sample: Sample, devices: list[int]
    ) -> None:
        """Bill the time between this sample and the others of its boot: the host was up."""
        boot = [s for s in host.streams.values() if s.last_ms and s.boot == sample.boot != ""]
        if not boot:
            return
        first, last = min(boot, key=lambda s: s.first_ms), max(boot, key=lambda s: s.last_ms)
        if sample.start_ms > last.last_ms:
            gap, uptimes = (
                (last.last_ms, sample.start_ms),
                (last.last_uptime, _uptime_at_start(sample)),
            )
        elif sample.end_ms < first.first_ms:
            gap, uptimes = (
                (sample.end_ms, first.first_ms),
                (sample.uptime_seconds, first.first_uptime),
            )
        else:
            return
        before, after = uptimes
        seconds = (gap[1] - gap[0]) / 1000
        if before is None or after is None:  # an agent's next sample begins where its last ended
            jumped = seconds > MAX_INTERVAL_SECONDS and sample.seq == last.last_seq + 1
        else:
            jumped = after - before < seconds / 2
        if jumped:
            self.counts["clock_jumps"] += 1  # the clock moved, but that much time did not pass
            return
        labelled = []
        for number, device in zip(devices, sample.devices, strict=False):
            series = self._admit(host, series_of(origin, sample, device.name or "unknown"), sample)
            labelled.append((series, [Fact(*gap, number, seconds)]))
        self._booking.book(host.name, labelled, gap=True)

    def _slices(
        self, sample: Sample, parts: list[SamplePart], usages: list[Usage], *, timed: bool
    ) -> list[Slice]:
        """Return the parts of which something was booked, and if `timed` record their latency."""
        slices, start, previous = [], sample.start_ms / 1000, None
        for (series, _, workload, devices), usage in zip(parts, usages, strict=True):
            if timed or any(usage):
                tariff = self._tariffs.of(series, start)
                slices.append(Slice(series, tariff, usage, workload, devices))
                if timed and workload and workload is not previous:
                    self._latency.add((sample.end_ms - 1) / 1000, tariff.account, workload)
            previous = workload
        return slices


def _uptime_at_start(sample: Sample) -> float | None:
    return None if sample.uptime_seconds is None else sample.uptime_seconds - sample.elapsed
