"""Booking valid samples inside one transaction."""

from collections import Counter
from itertools import pairwise

from fleet_collector.ingest.agents.roster import HostState
from fleet_collector.ingest.agents.slicing import Part, slice_sample
from fleet_collector.ingest.readings import Reading, Slice
from fleet_collector.ledger import coverage, streams
from fleet_collector.ledger.booking import Booking
from fleet_collector.ledger.latency import Metric, Recorder
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.streams import Run, Stream
from fleet_core.messages import Sample
from fleet_core.topics import Origin
from fleet_cost.usage import Series, portion


class Batch:
    """The samples of one commit."""

    def __init__(self, ledger: Ledger, latency: Recorder, series_limit: int, now: float) -> None:
        self._ledger = ledger
        self._latency = latency
        self._series_limit = series_limit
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
        parts = slice_sample(origin, sample, sample.devices, ledger.spelling)
        if unknown := [part for part in parts if ledger.series.find(part[0]) is None]:
            host.allow_series(len(unknown), self._series_limit, self._now)
        devices = host.device_ids(origin.site, sample)

        slices: list[Slice] | None
        run = stream.run
        if run and run.end_ms == sample.start_ms and run.devices == devices:
            run.end_ms = sample.end_ms
            slices = self._add(sample, parts, None)
        else:
            slices = self._book_with_care(origin, host, stream, sample, devices, parts)
        self._advance(origin, host, stream, sample)
        if slices is not None:
            itself = Series(origin.host, origin.site, sample.rack, sample.team)
            place = self._tariffs.of(itself, sample.start_ms / 1000).account
            self.readings.append(Reading(origin, place, sample, slices))

    def flush(self) -> None:
        """Write everything that was gathered."""
        self._booking.flush()
        self._latency.flush()
        changed = self._changed.values()
        kept = [(host.name, stream) for host, stream in changed if stream.epoch in host.streams]
        streams.save(self._ledger, kept)
        self._ledger.count(self.counts)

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

    def _book_with_care(
        self,
        origin: Origin,
        host: HostState,
        stream: Stream,
        sample: Sample,
        devices: list[int],
        parts: list[Part],
    ) -> list[Slice] | None:
        """Book a sample that does not simply follow the last. Return None if nothing was new."""
        start, end = sample.start_ms, sample.end_ms
        for closed in host.close_runs():
            self._changed[host.name, closed.epoch] = (host, closed)
        self._bill_gap(origin, host, sample, devices)
        won = [self._booking.claim(device, start, end, coverage.Source.LIVE) for device in devices]
        if not any(coverage.reaches_past(self._ledger.db, device, end) for device in devices):
            stream.run = Run(end, end, devices)
        if all(ranges == [(start, end)] for ranges in won):
            return self._add(sample, parts, None)

        self.counts["overlapping_samples"] += 1
        slices: list[Slice] | None = None
        for low, high in pairwise(sorted({edge for ranges in won for r in ranges for edge in r})):
            *new, host_is_new = [any(a <= low < b for a, b in ranges) for ranges in won]
            fresh = [device for device, is_new in zip(sample.devices, new, strict=True) if is_new]
            work = host_is_new or (bool(new) and all(new))
            if fresh or work:
                parts = slice_sample(origin, sample, fresh, self._ledger.spelling, work=work)
                slices = (slices or []) + self._add(sample, parts, (low, high))
        return slices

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
        if before is not None and after is not None and after - before < (gap[1] - gap[0]) / 2000:
            self.counts["clock_jumps"] += 1  # the clock moved, but that much time did not pass
            return
        place = (origin.host, origin.site, sample.rack, sample.team)
        for number, device in zip(devices, sample.devices, strict=False):
            series = Series(*place, device.name or "unknown", len(sample.devices))
            self._booking.bill_gap(number, series, *gap)

    def _add(self, sample: Sample, parts: list[Part], only: tuple[int, int] | None) -> list[Slice]:
        start, end = sample.start_ms, sample.end_ms
        slices = []
        timed: set[int] = set()
        for series, usage, workload, devices in parts:
            self._booking.add(self._ledger.series.id(series), usage, start, end, only)
            tariff = self._tariffs.of(series, start / 1000)
            if only:
                usage = portion(usage, *((edge - start) / (end - start) for edge in only))
            elif workload and id(workload) not in timed:
                timed.add(id(workload))
                shift = Metric.FRONTEND_TTFT if workload.role == "frontend" else 0
                time = (end - 1) / 1000
                if workload.ttft_seconds and workload.role != "decode":
                    self._latency.add(
                        time, tariff.account, shift + Metric.TTFT, workload.ttft_seconds
                    )
                if workload.itl_seconds and workload.role != "prefill":
                    self._latency.add(
                        time, tariff.account, shift + Metric.ITL, workload.itl_seconds
                    )
            slices.append(Slice(series, tariff, usage, workload, devices))
        return slices


def _uptime_at_start(sample: Sample) -> float | None:
    return None if sample.uptime_seconds is None else sample.uptime_seconds - sample.elapsed
