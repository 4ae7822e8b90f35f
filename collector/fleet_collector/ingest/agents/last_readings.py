"""Keeping one sample of each host a minute, for the pages of hosts and devices."""

from collections import defaultdict

from fleet_collector.ingest.readings import Reading, wall_watts
from fleet_collector.ledger import device_readings
from fleet_collector.ledger.device_readings import (
    DeviceHolder,
    DeviceLevels,
    DeviceReading,
    HostReading,
)
from fleet_collector.ledger.store import Ledger
from fleet_core.messages import Device

# Samples do not come exactly on time.
_DUE_SECONDS = 58


class LastReadings:
    """It goes by the collector's clock, so that a backlog costs it no more than live samples do."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._kept: dict[str, float] = {}  # when, by host

    def note(self, readings: list[Reading]) -> None:
        """Store the samples that are due, inside the transaction that books them."""
        now, due = self._ledger.clock(), []
        for each in reversed(readings):
            host, sample = each.origin.host, each.sample
            if abs(now - self._kept.get(host, 0)) < _DUE_SECONDS:
                continue
            if now - sample.end_ms / 1000 < _DUE_SECONDS:  # else it is part of a backlog
                self._kept[host] = now
                due.append(_of_host(each))
        if due:
            device_readings.save(self._ledger, due)


def _of_host(reading: Reading) -> HostReading:
    _, place, sample, slices = reading
    holders: dict[int, list[DeviceHolder]] = defaultdict(list)
    names = {}
    for part in slices:
        account, job = part.tariff.account, part.workload and part.workload.holder
        holder = DeviceHolder(account.team, account.workload, *((job.id, job.name) if job else ()))
        for device in part.devices:
            holders[device.index].append(holder)
            names[device.index] = account.accelerator
    devices = [
        DeviceReading(
            _levels(d, sample.elapsed), d.id, names.get(d.index, d.name), d.status,
            d.power_limit_watts, d.memory_total_bytes, holders[d.index],
        )
        for d in sample.devices
    ]  # fmt: skip
    wall = wall_watts(sample)
    return HostReading(
        place.host, place.site, place.rack, sample.end_ms / 1000, sample.elapsed, wall, devices
    )


def _levels(device: Device, seconds: float) -> DeviceLevels:
    watts = _part(device.energy_joules, seconds, 1) if device.power_watts is None else None
    return DeviceLevels(
        device.index,
        _part(device.utilization, 1),
        _part(device.memory_used_bytes, device.memory_total_bytes),
        _part(device.power_watts, 1, 1) if watts is None else watts,
        device.temperature_celsius,
        _part(device.power_throttled_seconds, seconds),
        _part(device.thermal_throttled_seconds, seconds),
    )


def _part(amount: float | None, whole: float | None, steps: int = 1000) -> float | None:
    return None if amount is None or not whole else round(amount / whole * steps) / steps
