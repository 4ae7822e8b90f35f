"""Intake's memory of each host: its streams, its devices and its limits."""

from collections import Counter

from msgspec.structs import replace

from fleet_collector.ledger import coverage, hosts, streams
from fleet_collector.ledger.devices import DeviceName
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.streams import FORK, Stream
from fleet_core.logs import get_logger
from fleet_core.messages import RefusedError, Sample
from fleet_core.problems import losses
from fleet_core.units import HOUR
from fleet_cost.folding import foldings
from fleet_cost.tariffs import Tariff
from fleet_cost.usage import Account, Series

log = get_logger(__name__)

MAX_STREAMS = 256
MAX_KNOWN_DEVICES = 2048
MAX_RESOURCE_IDS = 100  # a host's name can pass from one machine to the next
_LEAST_FOLDED_SERIES = 8  # that each step of folding may add in an hour
_NOTICE_SECONDS = 600
# Covers the host's engines that hold no device.
_HOST_ITSELF = ""


class HostState:
    """One host, as stored. Discard it if a transaction fails."""

    def __init__(self, ledger: Ledger, name: str, now: float) -> None:
        self._ledger = ledger
        self.name = name
        self.streams = {stream.epoch: stream for stream in streams.load(ledger, name)}
        stored = hosts.details(ledger, name)
        self.details, self._listed = stored or hosts.Details(), bool(stored)
        self.forked = any(FORK in epoch for epoch in self.streams)
        self.leader = max(self.streams.values(), key=lambda stream: stream.last_ms, default=None)
        self.place = Account()  # its site, rack and team in its last sample, after hosts.csv
        self.placed_by: Tariff | None = None
        self._loaded = now
        self._inventory: list[str] = []
        self._device_ids: list[int] = []
        self._accelerators: dict[str, int] = {}
        self._as_stored = bool(self.leader)  # nothing newer has come since it was loaded
        self._new_series: Counter[int] = Counter()  # by the samples' hour

    def stream(self, sample: Sample) -> Stream:
        """Return a sample's stream, starting it if it is new."""
        if (stream := self.streams.get(sample.epoch)) is None:
            if len(self.streams) >= MAX_STREAMS:
                self._forget_oldest()
            stream = self.streams[sample.epoch] = Stream(sample.epoch, sample.boot, sample.start_ms)
            self.forked |= FORK in sample.epoch
        return stream

    def check_lead(self, stream: Stream, sample: Sample, now: float) -> None:
        """Hold back a second agent under this name until the first has covered the same time.

        Its samples are then dropped whole, where taking turns would mean estimating tokens.
        """
        leader = self.leader
        if leader and leader is not stream and stream.first_ms < leader.last_ms < sample.end_ms:
            # Either time may be from before our clock stepped back.
            quiet = min(abs(now - leader.heard), abs(now - self._loaded))
            if quiet < leader.patience and leader.agent_epoch != stream.agent_epoch:
                detail = f"another agent reports as {self.name}; give each host its own name"
                raise RefusedError("conflict", detail, retry=True)

    def admit(self, series: Series, limit: int, sample: Sample, now: float) -> Series:
        """Return a series, or what it is folded into once the sample's hour has had its share."""
        ledger, hour = self._ledger, int(sample.start_ms // 1000 // HOUR)
        if ledger.series.find(series) is not None:
            return series
        for step, folded in enumerate(foldings(series, ledger.tariffs().terms.names)):
            if ledger.series.find(folded) is not None:
                break
            if self._new_series[hour] < limit + step * max(limit, _LEAST_FOLDED_SERIES):
                self._new_series[hour] += 1
                break
        ledger.series.id(folded)
        if folded != series:
            text = f"over {limit} new sets of labels in an hour, so the rest are booked as other"
            self.notice("folded_series", f"{text}; keep ids out of names and labels", now)
        return folded

    def rewind(self, time_ms: int) -> None:
        """Go on from a time, although later ones were booked."""
        self.close_runs()
        booked = [stream for stream in self.streams.values() if stream.last_ms]
        for stream in booked:
            stream.first_ms = min(stream.first_ms, time_ms)
            stream.last_ms = min(stream.last_ms, time_ms)
        streams.save(self._ledger, [(self.name, stream) for stream in booked])

    def lost_acknowledged(self, stream: Stream, sample: Sample) -> bool:
        """Tell whether the first new sample shows acknowledgements that the stored state lacks."""
        if not (self._as_stored and self.leader and sample.end_ms > self.leader.last_ms):
            return False
        self._as_stored = False
        # `oldest` is from the sending, so it can show a loss that `dropped` has yet to count.
        held_from = min(sample.oldest, sample.seq - sample.backlog)
        skipped = held_from > stream.last_seq + 1 and sample.dropped == self.details.dropped
        skipped &= "spool_files_corrupt" not in sample.dropped  # its counts may have begun again
        skipped &= not stream.shared  # another host may hold them
        return skipped and self.leader.heard > self._ledger.get("renewed_at", 0)

    def device_ids(self, site: str, sample: Sample) -> list[int]:
        """Return the ledger's id for each of a sample's devices, and last for the host itself."""
        inventory = [site, *[device.id for device in sample.devices]]
        if inventory != self._inventory:
            known = self._ledger.devices
            if (
                len({row.uuid for row in known.of(self.name).own.values()} | {*inventory[1:]})
                > MAX_KNOWN_DEVICES
            ):
                detail = f"{self.name} has reported over {MAX_KNOWN_DEVICES} different device ids"
                raise RefusedError("too_many_devices", detail)
            names = [(d.id or f"#{d.index}", d.index, d.name) for d in sample.devices]
            self._device_ids = [
                known.id(DeviceName(self.name, site, *name))
                for name in (*names, (_HOST_ITSELF, None, ""))
            ]
            self._inventory = inventory
            self._accelerators = dict(Counter(device.name for device in sample.devices))
        return self._device_ids

    def describe(self, site: str, sample: Sample) -> None:
        """Store what the newest sample says about the host, if that changed."""
        ids = self.details.resource_ids
        if sample.resource_id and sample.resource_id not in ids:
            ids = (*ids, sample.resource_id)[-MAX_RESOURCE_IDS:]
        said = replace(
            self.details,
            resource_ids=ids,
            site=site,
            rack=sample.rack,
            team=sample.team,
            labels=sample.labels,
            accelerators=self._accelerators,
            problems=sample.problems,
            losses=losses(sample),
            dropped=sample.dropped,
            version=sample.version,
            certificate_ends=sample.certificate_ends,
            drained=sample.drained,
            scraped=None,
        )
        self._save(said)

    def note_refusal(self, error: RefusedError, now: float) -> bool:
        """Keep the last refusal for operators to see. Return whether it is news."""
        old = self.details
        news = not old.refusal.startswith(error.reason) or abs(now - (old.refused_at or 0)) > 60
        if news:
            self._save(replace(old, refusal=f"{error.reason}: {error.detail}", refused_at=now))
        return news

    def notice(self, counter: str, text: str, now: float) -> None:
        """Count something that was done to a sample, and show it to operators."""
        self._ledger.count({counter: 1})
        last = self.details.notices.get(counter)
        if last is None or abs(now - last.time) > _NOTICE_SECONDS:
            log.warning(text, host=self.name, counter=counter)
            notices = self.details.notices | {counter: hosts.Notice(text, now)}
            self._save(replace(self.details, notices=notices))

    def close_runs(self) -> list[Stream]:
        """Complete the host's coverage table. Return the streams that changed."""
        running = [stream for stream in self.streams.values() if stream.run]
        for stream in running:
            coverage.close_run(self._ledger, stream)
        return running

    def _save(self, details: hosts.Details) -> None:
        if details != self.details or not self._listed:
            self.details, self._listed = details, True
            hosts.save(self._ledger, self.name, details)

    def _forget_oldest(self) -> None:
        # Coverage still catches a duplicate from a stream that is forgotten.
        others = (stream for stream in self.streams.values() if stream is not self.leader)
        oldest = min(others, key=lambda stream: stream.heard)
        coverage.close_run(self._ledger, oldest)
        del self.streams[oldest.epoch]
        streams.forget(self._ledger, self.name, oldest.epoch)
