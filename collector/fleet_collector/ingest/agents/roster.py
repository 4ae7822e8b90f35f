"""Intake's memory of each host: its streams, its devices and its limits."""

from collections import Counter

from fleet_collector.ledger import coverage, hosts, streams
from fleet_collector.ledger.devices import DeviceName
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.streams import Stream
from fleet_core.messages import RefusedError, Sample
from fleet_core.units import HOUR

MAX_STREAMS = 256
MAX_KNOWN_DEVICES = 2048
# Covers the host's engines that hold no device.
_HOST_ITSELF = ""


class HostState:
    """One host, as stored. Discard it if a transaction fails."""

    def __init__(self, ledger: Ledger, name: str, now: float) -> None:
        self._ledger = ledger
        self.name = name
        self.streams = {stream.epoch: stream for stream in streams.load(ledger, name)}
        self.details = hosts.details(ledger, name)
        self.leader = max(self.streams.values(), key=lambda stream: stream.last_ms, default=None)
        self._loaded = now
        self._inventory: list[str] = []
        self._device_ids: list[int] = []
        self._accelerators: dict[str, int] = {}
        self._hour = 0
        self._new_series = 0

    def stream(self, sample: Sample) -> Stream:
        """Return a sample's stream, starting it if it is new."""
        if (stream := self.streams.get(sample.epoch)) is None:
            if len(self.streams) >= MAX_STREAMS:
                self._forget_oldest()
            stream = self.streams[sample.epoch] = Stream(sample.epoch, sample.boot, sample.start_ms)
        return stream

    def check_lead(self, stream: Stream, sample: Sample, now: float) -> None:
        """Hold back a second agent under this name until the first has covered the same time.

        Its samples are then dropped whole, where taking turns would mean estimating tokens.
        """
        leader = self.leader
        if leader and leader is not stream and stream.first_ms < leader.last_ms < sample.end_ms:
            quiet = now - max(leader.heard, self._loaded)
            if quiet < leader.patience:
                detail = f"another agent reports as {self.name}; give each host its own name"
                raise RefusedError("conflict", detail, retry=True)

    def keeps_time(self, sample: Sample, seconds: float) -> bool:
        """Tell whether a sample's date follows from the last one booked and the host's uptime."""
        leader = self.leader
        if leader is None or leader.last_uptime is None or sample.uptime_seconds is None:
            return False
        expected = leader.last_ms / 1000 + sample.uptime_seconds - leader.last_uptime
        return sample.boot == leader.boot and abs(sample.end_ms / 1000 - expected) < seconds

    def allow_series(self, count: int, limit: int, now: float) -> None:
        """Count new sets of labels against the host's hourly limit."""
        if (hour := int(now // HOUR)) != self._hour:
            self._hour, self._new_series = hour, 0
        if self._new_series + count > limit:
            detail = f"over {limit} new sets of labels in an hour; keep ids out of workload names"
            raise RefusedError("too_many_series", detail, retry=True)
        self._new_series += count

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
        old = self.details or hosts.Details()
        said = (site, sample.rack, sample.team, self._accelerators, sample.problems, sample.dropped)
        self._save(hosts.Details(*said, old.refusal, old.refused_at))

    def note_refusal(self, error: RefusedError, now: float) -> None:
        """Keep the last refusal for operators to see."""
        old = self.details or hosts.Details()
        if not old.refusal.startswith(error.reason) or now - (old.refused_at or 0) > 60:
            said = (old.site, old.rack, old.team, old.accelerators, old.problems, old.dropped)
            self._save(hosts.Details(*said, f"{error.reason}: {error.detail}", now))

    def close_runs(self) -> list[Stream]:
        """Complete the host's coverage table. Return the streams that changed."""
        running = [stream for stream in self.streams.values() if stream.run]
        for stream in running:
            coverage.close_run(self._ledger, stream)
        return running

    def _save(self, details: hosts.Details) -> None:
        if details != self.details:
            self.details = details
            hosts.save(self._ledger, self.name, details)

    def _forget_oldest(self) -> None:
        # Coverage still catches a duplicate from a stream that is forgotten.
        others = (stream for stream in self.streams.values() if stream is not self.leader)
        oldest = min(others, key=lambda stream: stream.heard)
        coverage.close_run(self._ledger, oldest)
        del self.streams[oldest.epoch]
        streams.forget(self._ledger, self.name, oldest.epoch)
