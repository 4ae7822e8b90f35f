"""Every accelerator and power meter of this host, read once an interval."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from fleet_agent.devices.amounts import Baseline, Tracker, possible_holders
from fleet_agent.devices.exporter import ExporterSource
from fleet_agent.devices.records import DevicePart, Occupant, Report, Snapshot, SourceError, now
from fleet_agent.devices.settings import DeviceSettings
from fleet_agent.devices.sources import DRIVERS, ONE_CARD_A_SLOT, assignment, wanted
from fleet_agent.devices.supervisor import WorkerSource
from fleet_agent.power.meters import Meters
from fleet_agent.power.settings import PowerSettings
from fleet_core.logs import get_logger
from fleet_core.messages import (
    MAX_DEVICES,
    MAX_EVENTS,
    MAX_LABEL_LENGTH,
    MAX_TEXT_LENGTH,
    Device,
    Event,
    Meter,
)

log = get_logger(__name__)

_STATE_VERSION = 1
_START_SECONDS = 20.0  # a driver without persistence mode takes seconds to open
_SEARCH_EVERY_SECONDS = 300
_PAUSED = Report({}, {}, SourceError("paused; run `fleetctl agent resume`", "paused"))
_GONE = SourceError("gone from the driver's list; see the kernel log", "lost")


@dataclass
class DeviceReading:
    """One interval. A device whose holders cannot be seen has no key in `holders`."""

    devices: list[Device] = field(default_factory=list)
    holders: dict[str, tuple[Occupant, ...]] = field(default_factory=dict)
    parts: dict[str, tuple[DevicePart, ...]] = field(default_factory=dict)  # as last seen
    events: list[Event] = field(default_factory=list)
    meters: list[Meter] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)  # since the sampler was made


class Source(Protocol):
    """Gives snapshots of some devices."""

    async def read(self, deadline: float) -> Report:
        """Return the devices as they are now, or the reason why not, within `deadline`."""

    async def release(self) -> bool:
        """Let go of the devices until the next `read`, and tell whether that worked."""


class _Known(msgspec.Struct, array_like=True):
    """A device that was seen in this boot."""

    source: str
    slot: int
    number: int
    name: str
    baseline: Baseline | None = None
    parts: tuple[DevicePart, ...] = ()


class _State(msgspec.Struct):
    v: int
    devices: dict[str, _Known] = {}
    xids: dict[str, set[int]] = {}  # on exporters' pages, where one stays until the next


class DeviceSampler:
    """Reads all sources at once. `state` is what `state()` returned earlier in this boot."""

    def __init__(
        self,
        settings: DeviceSettings,
        power: PowerSettings,
        interval: float,
        state: dict[str, Any] | None = None,
    ) -> None:
        self._settings = settings
        self._deadline = settings.deadline or min(5.0, max(1.0, interval / 2))
        self._longest_gap = 2 * interval + self._deadline + 5
        self._sources: dict[str, Source] = {}
        self._meters = Meters(power)
        saved = _restore(state)
        self._known, self._xids = saved.devices, saved.xids
        self._trackers = {
            key: Tracker(self._longest_gap, known.baseline) for key, known in self._known.items()
        }
        self._dropped: Counter[str] = Counter()
        self._early: list[Report] = []
        self._lock = asyncio.Lock()
        self._since = now()
        self._search_at = 0.0
        self.paused = False

    async def start(self) -> None:
        """Find the sources and take the baseline of the first interval."""
        patience = max(self._deadline, min(_START_SECONDS, self._settings.restart_after))
        async with self._lock:
            # The meters go first, so that the baseline is fresh when the first interval begins.
            await self._meters.start(self._deadline)
            self._begin(await self._ask(patience))
            self._since = now()

    async def read(self) -> DeviceReading:
        """Return the amounts since the previous call, within the deadline."""
        async with self._lock:
            since, self._since = self._since, now()
            reports = await self._ask(self._deadline)
            meters, troubles = self._meters.read()
            reading = DeviceReading(meters=meters, problems=troubles)
            for name, report in reports.items():
                if problems := self._book(name, report, since, reading):
                    reading.problems[name] = "; ".join(problems)[:MAX_TEXT_LENGTH]
            self._add_events([*self._early, *reports.values()], reading)
            self._early = []
            reading.dropped = dict(+self._dropped)
            return reading

    async def pause(self) -> bool:
        """Release every driver, as a GPU reset needs. Return False if one would not let go."""
        async with self._lock:
            self.paused = True
            for tracker in self._trackers.values():
                tracker.interrupt()
            return await self._release()

    async def resume(self) -> None:
        """Open the drivers again. The next reading finds the devices, with new baselines."""
        async with self._lock:
            self.paused = False
            self._search_at = 0.0

    async def close(self) -> None:
        """Stop the worker processes and the meters."""
        await self._meters.close()
        await self._release()

    def state(self) -> dict[str, Any]:
        """Return the inventory and the counters, as JSON values."""
        for key, known in self._known.items():
            known.baseline = self._trackers[key].baseline
        xids = {key: codes for key, codes in self._xids.items() if codes}
        state: dict[str, Any] = msgspec.to_builtins(_State(_STATE_VERSION, self._known, xids))
        return state

    async def _release(self) -> bool:
        return all(await asyncio.gather(*(each.release() for each in self._sources.values())))

    def _begin(self, reports: dict[str, Report]) -> None:
        self._early = list(reports.values())
        found: dict[str, tuple[str, int, Snapshot]] = {}
        for source, report in reports.items():
            for slot, snapshots in report.snapshots.items():
                for snapshot in snapshots:
                    found.setdefault(snapshot.id[:MAX_LABEL_LENGTH], (source, slot, snapshot))
        for key, (source, slot, snapshot) in found.items():
            # A new configuration can move a device to a source whose counters are not the same.
            if key in self._known and self._known[key].source != source:
                del self._known[key], self._trackers[key]
            if tracker := self._admit(source, slot, snapshot):
                tracker.begin(snapshot)

    async def _ask(self, deadline: float) -> dict[str, Report]:
        self._search()
        if self.paused:
            return dict.fromkeys(self._sources, _PAUSED)
        reports = await asyncio.gather(*(each.read(deadline) for each in self._sources.values()))
        return dict(zip(self._sources, reports, strict=True))

    def _search(self) -> None:
        if now() < self._search_at:
            return
        self._search_at = now() + _SEARCH_EVERY_SECONDS
        settings = self._settings
        # Hardware that has fallen off the bus must still be reported lost.
        remembered = {known.source for known in self._known.values() if settings.sources is None}
        for name in DRIVERS:
            if name not in self._sources and (name in remembered or wanted(name, settings)):
                self._sources[name] = WorkerSource(assignment(name, settings), settings)
        for number, exporter in enumerate(settings.exporters, 1):
            self._sources.setdefault(f"exporter {number}", ExporterSource(exporter, self._xids))

    def _admit(self, source: str, slot: int, snapshot: Snapshot) -> Tracker | None:
        """Return a device's tracker, or None for one that this source is not to report."""
        key = snapshot.id[:MAX_LABEL_LENGTH]
        if key not in self._known and len(self._known) >= MAX_DEVICES:
            self._dropped["devices_over_limit"] += 1
            return None
        known = self._known.get(key)
        if known and known.source != source and known.source in self._sources:
            return None  # an exporter and a driver describe the same card
        parts = tuple(part._replace(utilization=None) for part in snapshot.parts)
        self._known[key] = _Known(
            source,
            slot,
            snapshot.number,
            snapshot.name[:MAX_LABEL_LENGTH],
            parts=parts or (known.parts if known else ()),
        )
        if key not in self._trackers:
            self._trackers[key] = Tracker(self._longest_gap)
        return self._trackers[key]

    def _book(self, source: str, report: Report, since: float, into: DeviceReading) -> list[str]:
        """Add one source's devices to a reading, and return its problems."""
        problems = [report.failure.text] if report.failure else []
        problems += [f"device {slot}: {error.text}" for slot, error in report.failures.items()]
        devices: dict[str, Device] = {}
        for slot, snapshots in report.snapshots.items():
            for snapshot in snapshots:
                # A second reading would replace the interval's amounts with those of an instant.
                if snapshot.id[:MAX_LABEL_LENGTH] in devices:
                    problems.append(f"two devices have the id {snapshot.id}, so one is left out")
                    continue
                if not (tracker := self._admit(source, slot, snapshot)):
                    continue
                device = tracker.advance(snapshot, since)
                devices[device.id] = device
                into.parts[device.id] = snapshot.parts or self._known[device.id].parts
                if (holders := possible_holders(snapshot)) is not None:
                    into.holders[device.id] = holders
                vanished = tracker.vanished(device)
                if snapshot.problem:
                    problems.append(snapshot.problem)
                elif vanished:
                    problems.append(f"device {device.index} stopped giving {', '.join(vanished)}")
        for key, known in self._known.items():
            if known.source == source and key not in devices:
                failure = report.failure or report.failures.get(known.slot) or _GONE
                if failure is _GONE:
                    problems.append(f"{key}: {failure.text}")
                self._trackers[key].interrupt()
                into.parts[key] = known.parts
                devices[key] = Device(key, known.number, known.name, failure.status)
        devices |= {each.id: each for each in self._never_read(source, report, [*devices.values()])}
        into.devices += sorted(devices.values(), key=lambda device: device.index)
        return list(dict.fromkeys(problems))

    def _never_read(self, source: str, report: Report, others: list[Device]) -> list[Device]:
        """Return the cards that failed before the agent learnt their ids. They still cost money."""
        seen = {known.slot for known in self._known.values() if known.source == source}
        slots = [
            slot
            for slot, failure in sorted(report.failures.items())
            if source in ONE_CARD_A_SLOT
            and failure.status in ("lost", "stalled")
            and slot not in seen
            and (source == "nvidia" or report.snapshots)  # a vendor's tool is one slot for all
        ]
        # A driver that drops a known card numbers the rest anew, and its last slot then fails.
        unlisted = len(report.snapshots) + len(report.failures) - len(others)
        names = {device.name for device in others}
        name = names.pop() if len(names) == 1 else ONE_CARD_A_SLOT.get(source, "")
        return [
            Device(f"{source}-{slot}", slot, name, report.failures[slot].status)
            for slot in slots[: max(0, unlisted)]
        ]

    def _add_events(self, reports: list[Report], into: DeviceReading) -> None:
        xids = sorted(xid for report in reports for xid in report.xids)
        into.events = [Event(x.time_ms, "xid", x.device, x.code) for x in xids[:MAX_EVENTS]]
        lost = len(xids) - len(into.events) + sum(report.xids_dropped for report in reports)
        self._dropped["device_events"] += lost


def _restore(state: dict[str, Any] | None) -> _State:
    try:
        if state and (saved := msgspec.convert(state, _State)).v == _STATE_VERSION:
            return saved
    except msgspec.ValidationError as error:
        log.warning("device state unreadable; counters start afresh", error=str(error))
    return _State(_STATE_VERSION)
