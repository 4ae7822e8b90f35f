"""Hosts and devices as they were last read, for the heat map and their pages."""

from collections.abc import Iterator
from functools import cache
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from fleet_collector import callers
from fleet_collector.analysis.figures import ratio, throttled_fraction, utilization
from fleet_collector.analysis.team_limits import visible_hosts
from fleet_collector.ledger import books, device_readings, hosts, periods
from fleet_collector.ledger.device_readings import (
    DeviceHolder,
    DeviceLevels,
    DeviceReading,
    HostReading,
)
from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.ledger.queries import Where, group, selector
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import MINUTE
from fleet_cost.usage import Account

PLACES = ("site", "rack", "host", "team", "workload", "accelerator")

# A reading is kept once a minute, so it is current for a while after the next sample is due.
_CURRENT = 3 * MINUTE
_HEARD = ("reporting", "behind")


class HostNow(NamedTuple):
    """A host, with those of its devices that were asked for."""

    host: str
    site: str
    rack: str
    state: str  # a ListedHost's, or "imported"
    time: float | None  # of `devices`, or else of `mean`
    current: bool  # if not, its levels tell only how it was
    devices: list[DeviceReading]  # only agents' samples have them
    mean: DeviceLevels  # of the devices; unknown unless it is current
    wall_watts: float | None = None
    listed: ListedHost | None = None


_UNKNOWN = DeviceLevels(0, None, None, None, None, None, None)


def hosts_now(ledger: Ledger, where: Where) -> list[HostNow]:
    """Return the caller's hosts that pass the filters in PLACES, by site, rack and name.

    One that has retired is left out, unless a filter names it.
    """
    where = callers.current().narrow({name: tuple(where[name]) for name in PLACES if name in where})
    passes, readings = selector(where), device_readings.latest(ledger, where.get("host"))

    @cache
    def is_wanted(place: tuple[str, str, str], accelerator: str, *holders: DeviceHolder) -> bool:
        payers = (Account(*place, h.team, h.workload, "", accelerator) for h in holders)
        return any(map(passes, payers))

    wanted = {
        name: [
            device
            for device in each.devices
            if not where
            or is_wanted((each.site, each.rack, name), device.accelerator, *device.holders)
        ]
        for name, each in readings.items()
    }
    named = selector({"host": where["host"]} if "host" in where else {})
    listing = hosts.listing(ledger, among=lambda n: bool(wanted.get(n, named(Account(host=n)))))
    listed = {host.host: host for host in visible_hosts(ledger, listing)}
    found = {host.host: host for host in _from_books(ledger, where, listed, readings)}
    for name, host in listed.items():
        if name in readings:
            found[name] = _as_read(host, readings[name], wanted[name], ledger.clock())
        elif name not in found and passes(Account(host.site, host.rack, name, host.team)):
            place = name, host.site, host.rack, host.state
            found[name] = HostNow(*place, host.heard, False, [], _UNKNOWN, listed=host)
    present = (host for host in found.values() if host.state != "retired" or "host" in where)
    return sorted(present, key=lambda host: (host.site, host.rack, host.host))


def _as_read(
    host: ListedHost, reading: HostReading, devices: list[DeviceReading], now: float
) -> HostNow:
    if callers.current().limited:
        devices = list(map(_own_part, devices))
    current = host.state in _HEARD and now - reading.time < _CURRENT + 2 * host.interval
    mean = _mean(devices) if current else _UNKNOWN
    wall_watts = reading.wall_watts if current and devices == reading.devices else None
    place = host.host, host.site, host.rack, host.state
    return HostNow(*place, reading.time, current, devices, mean, wall_watts, host)


def _own_part(device: DeviceReading) -> DeviceReading:
    """Hide a device's other holders, and then its levels, which are partly theirs."""
    own = [each for each in device.holders if callers.current().sees(each.team)]
    if own == device.holders:
        return device
    return replace(device, holders=own, levels=replace(_UNKNOWN, index=device.levels.index))


def _mean(devices: list[DeviceReading]) -> DeviceLevels:
    def mean(name: str) -> float | None:
        known = [value for d in devices if (value := getattr(d.levels, name)) is not None]
        return fmean(known) if known else None

    return DeviceLevels(0, *map(mean, DeviceLevels.__struct_fields__[1:]))


def _from_books(
    ledger: Ledger, where: Where, listed: dict[str, ListedHost], read: dict[str, HostReading]
) -> Iterator[HostNow]:
    """Yield the hosts that no agent reads, as they were in the last whole quarter hour."""
    if not (extent := periods.extent(ledger)):
        return
    start = max(extent[0], periods.floor(extent[1]) - PERIOD)
    if not device_readings.has_unread_hosts(ledger, start):
        return
    rows = (row for row in books.stored(ledger, start).items() if row[0].host not in read)
    for (name, site, rack), sums in group(rows, ("host", "site", "rack"), where).items():
        host = listed.get(name)
        if name and (host is None or host.state in _HEARD):
            levels = replace(
                _UNKNOWN,
                utilization=utilization(sums),
                memory_fraction=ratio(sums.memory_fraction_s, sums.memory_s),
                watts=ratio(sums.measured_j, sums.measured_s),
                throttled=throttled_fraction(sums) or None,
            )
            state, time = host.state if host else "imported", min(start + PERIOD, extent[1])
            yield HostNow(name, site, rack, state, time, True, [], levels, listed=host)
