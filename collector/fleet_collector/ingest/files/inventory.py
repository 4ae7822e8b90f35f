"""Which devices a host had, and when."""

from bisect import bisect_right
from itertools import pairwise, permutations
from typing import NamedTuple

from fleet_collector.ingest.files import ranges
from fleet_collector.ingest.files.records import Device
from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_collector.ingest.files.timeline import FOREVER
from fleet_collector.ledger import coverage, streams
from fleet_collector.ledger.booking import Booking
from fleet_collector.ledger.devices import HostDevices
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_cost.usage import Usage

_UUID_LENGTH = 32


class Inventory(NamedTuple):
    """One host's devices over the time of a file."""

    tenures: dict[int, tuple[int, int]]  # when each of the file's devices was in the host
    sizes: list[tuple[int, int, int]]  # all time, as start, end and the number of devices


def take_inventory(telemetry: Telemetry, ledger: Ledger, host: str) -> Inventory:
    """Return a host's inventory. Raises InputError if its devices cannot be told apart."""
    tenures = _tenures(telemetry, host)
    others = _others(telemetry, ledger, host, tenures)
    spans = [*tenures.values(), *others]
    edges = sorted({0, FOREVER, *(edge for span in spans for edge in span)})
    sizes = [
        (start, end, telemetry.options.devices or sum(a <= start < b for a, b in spans) or 1)
        for start, end in pairwise(edges)
    ]
    return Inventory(tenures, sizes)


def correct_sizes(ledger: Ledger, host: str, inventory: Inventory) -> None:
    """Rebook earlier imports that saw fewer of a host's devices than are now known.

    A host-hour price is divided by that number, so they would otherwise pay more than their part.
    """
    query = "SELECT id FROM series WHERE host = ? AND imported AND host_devices < ?"
    most = max(size for *_, size in inventory.sizes)
    if not (small := ledger.db.execute(query, (host, most)).fetchall()):
        return
    starts, ends = zip(*inventory.tenures.values(), strict=True)
    since, until = min(starts), max(ends)
    where = "FROM usage WHERE period = ? AND series = ?"
    with ledger.writing():
        booking = Booking(ledger)
        for period, low, high in booking.pieces(since, until):
            size = min(size for start, end, size in inventory.sizes if start < high and end > low)
            for (number,) in small:
                series = ledger.series[number]
                row = ledger.db.execute(f"SELECT * {where}", (period, number)).fetchone()
                if row and series.host_devices < size:
                    ledger.db.execute(f"DELETE {where}", (period, number))
                    corrected = ledger.series.id(series._replace(host_devices=size))
                    booking.add(corrected, Usage._make(row[2:]), low, low + 1)
        booking.flush()


def _tenures(telemetry: Telemetry, host: str) -> dict[int, tuple[int, int]]:
    """Cards are added and removed while a host is down, so each lasts until a silence."""
    survey, interval = telemetry.hosts[host], telemetry.interval_ms
    seen = {n: (r.start_ms, survey.last_ms[n] + interval) for n, r in survey.first.items()}
    starts, ends = zip(*seen.values(), strict=True)
    if max(max(starts) - min(starts), max(ends) - min(ends)) < interval / 2:
        return dict.fromkeys(seen, (min(starts), max(ends)))
    rows = ((r.start_ms, r.start_ms + interval) for each in telemetry.buckets(host) for r in each)
    up = ranges.union(rows, max(interval * telemetry.jitter, telemetry.options.bill_gaps * 1000))

    def run_at(time: int) -> tuple[int, int]:
        return up[bisect_right(up, (time, FOREVER)) - 1]

    tenures = {n: (run_at(start)[0], run_at(end - 1)[1]) for n, (start, end) in seen.items()}
    for old, new in permutations(seen, 2):
        slots = {telemetry.devices[old].number, telemetry.devices[new].number}
        if survey.last_ms[old] < seen[new][0] and (len(slots) == 1 or None in slots):
            tenures[old] = (tenures[old][0], min(tenures[old][1], seen[old][1], seen[new][0]))
            tenures[new] = (seen[new][0], tenures[new][1])
    return tenures


def _others(
    telemetry: Telemetry, ledger: Ledger, host: str, tenures: dict[int, tuple[int, int]]
) -> list[tuple[int, int]]:
    """Return when the ledger has devices on the host that the file does not name."""
    known = {
        row.id: Device(row.number, row.uuid, row.name)
        for row in HostDevices(ledger, host).known
        if row.name  # the host itself is listed too, without one
    }
    ours = {telemetry.devices[number]: tenure for number, tenure in tenures.items()}
    new = [device for device in ours if not any(_same(device, other) for other in known.values())]
    since, until = min(low for low, _ in ours.values()), max(high for _, high in ours.values())
    runs = [stream.run for stream in streams.load(ledger, host) if stream.run]
    found = []
    for number, other in known.items():
        if any(_same(device, other) for device in ours):
            continue
        spans = [span[:2] for span in coverage.held(ledger.db, number, since, until)]
        spans += [(run.start_ms, run.end_ms) for run in runs if number in run.devices]
        held = ranges.clip(ranges.union(sorted(spans)), since, until)
        for device in new:
            if ranges.clip(held, *ours[device]) and not _differ(device, other):
                raise InputError(
                    f"{telemetry.name}: the ledger has device {other} on {host} at the same time, "
                    f"which may be this file's device {device}; name devices the same way in "
                    "both, by index or by UUID, and check the host's name"
                )
        found += [(held[0][0], held[-1][1])] if held else []
    return found


def _same(one: Device, other: Device) -> bool:
    if one.uuid and other.uuid:
        return one.uuid == other.uuid
    return one.number is not None and one.number == other.number


def _differ(one: Device, other: Device) -> bool:
    """Tell whether two devices that do not match are certainly two."""
    if one.number is not None and other.number is not None:
        return one.number != other.number
    if one.uuid and other.uuid:  # a bus id and a UUID can be of one card
        return (len(one.uuid) >= _UUID_LENGTH) == (len(other.uuid) >= _UUID_LENGTH)
    return False
