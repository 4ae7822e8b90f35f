"""Turning one device's successive snapshots into amounts over an interval."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fleet_agent.devices.records import Counters, Glance, Occupant, Snapshot
from fleet_core.messages import MAX_LABEL_LENGTH, Device

_MAX_WATTS = 10_000  # far above any one accelerator; drivers use huge values for "unknown"
_MAX_AMOUNT = 1e15
_MAX_PID = 2**22  # the kernel's PID_MAX_LIMIT
# Counters advance in steps, and are not read at the very instant that the clock is.
_SLACK_SECONDS = 0.5
_EXPECTED = ("utilization", "power_watts", "memory_used_bytes")


class Baseline(NamedTuple):
    """The counters at the end of the previous interval."""

    time: float
    counters: Counters


class _Integral(NamedTuple):
    total: float
    seconds: float
    whole: bool  # no part of the interval is missing


class Tracker:
    """Remembers one device between readings.

    Readings more than `longest_gap` seconds apart say nothing about the time between them.
    """

    def __init__(self, longest_gap: float, baseline: Baseline | None = None) -> None:
        self._longest_gap = longest_gap
        self.baseline = baseline
        self._last: Glance | None = None
        self._resumed = baseline is not None
        self._frozen = False
        self._seen: set[str] = set()

    def begin(self, snapshot: Snapshot) -> None:
        """Start watching. A baseline from before a restart stays."""
        self._last = _checked(Glance(snapshot.time, snapshot.utilization, snapshot.power_watts))
        self.baseline = self.baseline or Baseline(snapshot.time, snapshot.counters)

    def interrupt(self) -> None:
        """Note a missed reading, so that no later interval is given this one's amounts."""
        self.baseline = self._last = None
        self._resumed = False

    def advance(self, snapshot: Snapshot, since: float) -> Device:
        """Return the interval that began at `since` and ends with `snapshot`."""
        end = _checked(Glance(snapshot.time, snapshot.utilization, snapshot.power_watts))
        points = [self._last] if self._last else []
        points += [_checked(each) for each in snapshot.glances if each.time >= since]
        points.append(end)
        unbroken = self._last is not None and not self._resumed
        device = _gauges(snapshot, end)
        if end.utilization is not None:
            busy = self._integrate([(p.time, p.utilization) for p in points], unbroken)
            if busy.seconds and not snapshot.averaged:
                device.utilization = min(1.0, busy.total / busy.seconds)
            if not (busy.whole or (snapshot.averaged and unbroken)):
                device.observed_seconds = busy.seconds
        if self.baseline:
            frozen = _count(device, self.baseline, snapshot, points)
            # A counter that thaws may catch up on time that was integrated meanwhile.
            if self._frozen:
                device.energy_joules = None
            self._frozen = frozen
        if device.energy_joules is None:
            energy = self._integrate([(p.time, p.power_watts) for p in points], unbroken)
            if energy.whole:
                device.energy_joules, device.energy_method = energy.total, "integrated"
        self.baseline = Baseline(snapshot.time, snapshot.counters)
        self._last, self._resumed = end, False
        return device

    def vanished(self, device: Device) -> list[str]:
        """Return the main readings that this device once gave and now lacks."""
        present = {name for name in _EXPECTED if getattr(device, name) is not None}
        self._seen |= present
        return sorted(self._seen - present)

    def _integrate(self, points: list[tuple[float, float | None]], unbroken: bool) -> _Integral:
        total = seconds = 0.0
        whole = unbroken
        for (start, first), (end, second) in pairwise(points):
            if first is None or second is None or not 0 <= end - start <= self._longest_gap:
                whole = False
            else:
                total += (first + second) / 2 * (end - start)
                seconds += end - start
        return _Integral(total, seconds, whole)


def possible_holders(snapshot: Snapshot) -> tuple[Occupant, ...] | None:
    """Return the holders that can be processes, or None if they cannot be told."""
    if not snapshot.holders:
        return snapshot.holders
    return tuple(holder for holder in snapshot.holders if 0 < holder.pid <= _MAX_PID) or None


def _within(value: float | None, low: float, high: float) -> float | None:
    return value if value is not None and low <= value <= high else None


def _whole(value: float | None) -> int | None:
    value = _within(value, 0, _MAX_AMOUNT)
    return None if value is None else round(value)


def _checked(glance: Glance) -> Glance:
    return Glance(
        glance.time, _within(glance.utilization, 0, 1), _within(glance.power_watts, 0, _MAX_WATTS)
    )


def _gauges(snapshot: Snapshot, end: Glance) -> Device:
    total, used = _whole(snapshot.memory_total_bytes), _whole(snapshot.memory_used_bytes)
    holders = possible_holders(snapshot)
    return Device(
        id=snapshot.id[:MAX_LABEL_LENGTH],
        index=snapshot.number,
        name=snapshot.name[:MAX_LABEL_LENGTH],
        status=snapshot.status,
        utilization=end.utilization,
        power_watts=end.power_watts,
        power_limit_watts=_within(snapshot.power_limit_watts, 1, _MAX_WATTS),
        memory_used_bytes=None if total == 0 else used,
        memory_total_bytes=total or None,
        temperature_celsius=_within(snapshot.temperature_celsius, -100, 300),
        sm_activity=_within(snapshot.sm_activity, 0, 1),
        tensor_activity=_within(snapshot.tensor_activity, 0, 1),
        dram_activity=_within(snapshot.dram_activity, 0, 1),
        remapped_rows=_whole(snapshot.remapped_rows),
        remap_pending=snapshot.remap_pending,
        remap_failed=snapshot.remap_failed,
        processes=None if holders is None else len({holder.pid for holder in holders}),
    )


def _count(device: Device, before: Baseline, snapshot: Snapshot, points: Sequence[Glance]) -> bool:
    """Fill in what the counters gained, and tell whether the energy counter is frozen.

    A counter that fell was reset or has wrapped, and says nothing.
    """
    gained = Counters._make(
        None if old is None or new is None else _within(new - old, 0, _MAX_AMOUNT)
        for old, new in zip(before.counters, snapshot.counters, strict=True)
    )
    seconds = max(0.0, snapshot.time - before.time)
    watts = [point.power_watts for point in points if point.power_watts is not None]
    # Bursts between two glances are real, so the bounds are wide: they catch a counter that is
    # frozen or in the wrong unit, not one that is a little off.
    watched = min(seconds, points[-1].time - points[0].time)
    least = min(watts, default=0) / 4 * (watched - _SLACK_SECONDS)
    ceiling = max([device.power_limit_watts or _MAX_WATTS, *watts])
    most = 1.5 * ceiling * (seconds + 2 * _SLACK_SECONDS)
    device.energy_joules = _within(gained.energy_joules, least, most)
    device.power_throttled_seconds = _throttled(gained.power_throttled_seconds, seconds)
    device.thermal_throttled_seconds = _throttled(gained.thermal_throttled_seconds, seconds)
    device.ecc_corrected = _whole(gained.ecc_corrected)
    device.ecc_uncorrected = _whole(gained.ecc_uncorrected)
    return gained.energy_joules is not None and gained.energy_joules < least


def _throttled(gained: float | None, seconds: float) -> float | None:
    # Two causes can overlap, so up to twice the interval is a true "all of it".
    gained = _within(gained, 0, 2 * (seconds + _SLACK_SECONDS))
    return None if gained is None else min(gained, seconds)
