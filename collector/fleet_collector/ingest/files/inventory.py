"""Which devices a host had, and when."""

from bisect import bisect_right
from itertools import pairwise, permutations
from typing import NamedTuple

from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_collector.ingest.files.timeline import FOREVER_MS, covered
from fleet_collector.ledger.coverage import Claims
from fleet_collector.ledger.devices import UUID_LENGTH, DeviceName
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.ranges import Ranges


class Inventory(NamedTuple):
    """One host's devices over the time of a file."""

    tenures: dict[int, tuple[int, int]]  # when each of the file's devices was in the host
    sizes: list[tuple[int, int, int]]  # all time, as start, end and the number of devices


def take_inventory(telemetry: Telemetry, host: str) -> Inventory:
    """Return a host's inventory."""
    tenures = _tenures(telemetry, host)
    spans = tenures.values()
    edges = sorted({0, FOREVER_MS, *(edge for span in spans for edge in span)})
    sizes = [
        (start, end, telemetry.options.devices or sum(a <= start < b for a, b in spans) or 1)
        for start, end in pairwise(edges)
    ]
    return Inventory(tenures, sizes)


def _tenures(telemetry: Telemetry, host: str) -> dict[int, tuple[int, int]]:
    """Cards are added and removed while a host is down, so each lasts until a silence."""
    survey, interval = telemetry.hosts[host], telemetry.interval_ms
    seen = {n: (r.start_ms, survey.last_ms[n] + interval) for n, r in survey.first.items()}
    starts, ends = zip(*seen.values(), strict=True)
    if max(max(starts) - min(starts), max(ends) - min(ends)) < interval / 2:
        return dict.fromkeys(seen, (min(starts), max(ends)))
    bridge, up = max(interval * telemetry.jitter, telemetry.options.bill_gaps * 1000), Ranges()
    for rows in telemetry.rows(host):
        own = covered(rows.start_ms, rows.start_ms + interval, bridge)
        up[-1:] = Ranges.union([*up[-1:], *own], bridge)

    def run_at(time: int) -> tuple[int, int]:
        return up[bisect_right(up, (time, FOREVER_MS)) - 1]

    tenures = {n: (run_at(start)[0], run_at(end - 1)[1]) for n, (start, end) in seen.items()}
    for old, new in permutations(seen, 2):
        slots = {telemetry.devices[old].number, telemetry.devices[new].number}
        if survey.last_ms[old] < seen[new][0] and (len(slots) == 1 or None in slots):
            tenures[old] = (tenures[old][0], min(tenures[old][1], seen[old][1], seen[new][0]))
            tenures[new] = (seen[new][0], tenures[new][1])
    return tenures


def device_names(telemetry: Telemetry, host: str) -> dict[int, DeviceName]:
    """Return what the ledger calls each of a host's devices in a file."""
    return {
        n: DeviceName(host, None, d.uuid, d.number, telemetry.labels[first.labels].accelerator)
        for n, first in telemetry.hosts[host].first.items()
        for d in [telemetry.devices[n]]
    }


def check_names(telemetry: Telemetry, ledger: Ledger, host: str, inventory: Inventory) -> None:
    """Refuse a device that the ledger may hold under another kind of name for the same time."""
    starts, ends = zip(*inventory.tenures.values(), strict=True)
    claims, ours = Claims(ledger, host, min(starts), max(ends)), device_names(telemetry, host)
    twins = {n: claims.devices.twins(name) & claims.held.keys() for n, name in ours.items()}
    others = (claims.held.keys() & claims.devices.own.keys()).difference(*twins.values())
    for number in sorted(others):
        other, held = claims.devices.own[number], claims.of(number, claims.present)
        for n, name in ours.items():
            if not twins[n] and not _differ(name, other) and held.clip(*inventory.tenures[n]):
                raise InputError(
                    f"{telemetry.name}: the ledger has device {other.uuid or other.number} on "
                    f"{host} at the same time, which may be this file's device "
                    f"{telemetry.devices[n]}; name devices the same way in both, by index or by "
                    "UUID, and check the host's name"
                )


def _differ(one: DeviceName, other: DeviceName) -> bool:
    """Tell whether two devices that do not match are certainly two."""
    if other.uuid == "" or (one.number is not None and other.number is not None):
        return True  # the host itself is listed too, with an empty id
    if one.uuid and other.uuid:  # a bus id and a UUID can be of one card
        return (len(one.uuid) >= UUID_LENGTH) == (len(other.uuid) >= UUID_LENGTH)
    return False
