"""What agents last read of each device, and a short history of it. No money comes from here."""

import json
from collections.abc import Collection, Iterator

import msgspec
from msgspec import Struct

from fleet_collector.ledger import periods
from fleet_collector.ledger.schema import LISTED, PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY

KEEP = 2 * DAY


class DeviceLevels(Struct, array_like=True, gc=False):
    """A device in one sample. None is unknown."""

    index: int
    utilization: float | None
    memory_fraction: float | None
    watts: float | None
    celsius: float | None
    throttled: float | None  # the part of the time, by power
    hot: float | None  # the same, by heat


class DeviceHolder(Struct, array_like=True, frozen=True, gc=False):
    """Who had some of a device. Without a workload, it is the host's team that pays."""

    team: str
    workload: str
    job: str = ""  # the scheduler's id
    job_name: str = ""


class DeviceReading(Struct, array_like=True, gc=False):
    """A device in its host's last kept sample."""

    levels: DeviceLevels
    id: str
    accelerator: str
    status: str
    limit_watts: float | None
    memory_bytes: int | None
    holders: list[DeviceHolder]


class HostReading(Struct, array_like=True, gc=False):
    """A host's last kept sample, under its labels after hosts.csv."""

    host: str
    site: str
    rack: str
    time: float
    seconds: float
    wall_watts: float | None
    devices: list[DeviceReading]


_encode = msgspec.json.Encoder().encode
_decode_host = msgspec.json.Decoder(HostReading).decode
_decode_levels = msgspec.json.Decoder(tuple[float, list[DeviceLevels]]).decode


def save(ledger: Ledger, readings: list[HostReading]) -> None:
    """Store readings as the latest. The first in each quarter hour stays as history."""
    ledger.db.executemany(
        "INSERT INTO host_readings VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET time = ?2, body = ?3",
        [(each.host, each.time, _encode(each)) for each in readings],
    )
    ledger.db.executemany(
        "INSERT OR IGNORE INTO device_history VALUES (?, ?, ?)",
        [
            (periods.floor(r.time), r.host, _encode((r.time, [d.levels for d in r.devices])))
            for r in readings
        ],
    )


def prune(ledger: Ledger, now: float) -> None:
    """Forget what is older than KEEP."""
    ledger.db.execute("DELETE FROM device_history WHERE period < ?", (now - KEEP,))
    ledger.db.execute("DELETE FROM host_readings WHERE time < ?", (now - KEEP,))


def latest(ledger: Ledger, hosts: Collection[str] | None = None) -> dict[str, HostReading]:
    """Return the last reading of each host that has one, or only of some."""
    query = (
        "SELECT host, body FROM host_readings "
        "WHERE ?1 IS NULL OR host COLLATE NOCASE IN (SELECT value FROM json_each(?1))"
    )
    rows = ledger.db.execute(query, (None if hosts is None else json.dumps(list(hosts)),))
    return {host: _decode_host(body) for host, body in rows}


def has_unread_hosts(ledger: Ledger, period: int) -> bool:
    """Tell whether a period's books have a host of which no reading is kept."""
    query = "SELECT account FROM {} WHERE period = ?"
    rows = ledger.archive.select("books", period, period + 1, query, (period,))
    query = (
        f"SELECT 1 FROM accounts WHERE id {LISTED} "
        "AND host != '' AND host NOT IN (SELECT host FROM host_readings)"
    )
    return bool(ledger.db.execute(query, (json.dumps([n for (n,) in rows]),)).fetchone())


def history(ledger: Ledger, host: str, index: int) -> Iterator[tuple[float, DeviceLevels | None]]:
    """Yield a device's levels in each quarter hour, with their time, and None where it has none."""
    query = "SELECT body FROM device_history WHERE period = ? AND host = ?"
    now = ledger.clock()
    for start in range(periods.ceiling(now - KEEP), periods.floor(now) + PERIOD, PERIOD):
        row = ledger.db.execute(query, (start, host)).fetchone()
        time, devices = _decode_levels(row[0]) if row else (start, [])
        yield time, next((each for each in devices if each.index == index), None)
