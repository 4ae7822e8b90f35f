"""Devices as their sources named them, and which of those names are of one card."""

import sqlite3
from collections import defaultdict
from typing import NamedTuple

# An id this long is a UUID. A shorter one, such as a TPU's, is unique only on its host and site,
# though that host may be named with and without its domain.
UUID_LENGTH = 32

_MAX_CACHED_HOSTS = 50_000
_RELATED = f"""
SELECT * FROM devices WHERE host = ?1 COLLATE NOCASE UNION
SELECT other.* FROM devices AS own JOIN devices AS other USING (uuid)
WHERE own.host = ?1 COLLATE NOCASE AND length(uuid) >= {UUID_LENGTH} UNION
SELECT * FROM devices WHERE (
    host = ?2 COLLATE NOCASE OR ?1 = ?2 AND host COLLATE NOCASE BETWEEN ?1 || '.' AND ?1 || '.~'
) AND +uuid IN (SELECT uuid FROM devices WHERE host = ?1 COLLATE NOCASE AND +uuid != '')"""
_SHARED = f"""
WITH named_twice AS (
    SELECT host, substr(host, 1, instr(host, '.') - 1) AS short FROM (
        SELECT DISTINCT host COLLATE NOCASE AS host FROM devices WHERE instr(host, '.'))
    WHERE EXISTS (SELECT 1 FROM devices WHERE host = short COLLATE NOCASE)
), pairs AS (
    SELECT bare.id AS one, dotted.id AS other FROM named_twice
    CROSS JOIN devices AS dotted ON dotted.host = named_twice.host COLLATE NOCASE
    CROSS JOIN devices AS bare ON bare.host = short COLLATE NOCASE
    WHERE +dotted.uuid = +bare.uuid AND bare.uuid != '' AND ifnull(dotted.site = bare.site, 1)
), repeated AS (SELECT uuid FROM devices GROUP BY uuid HAVING count(*) > 1)
SELECT * FROM devices WHERE id IN (SELECT one FROM pairs UNION SELECT other FROM pairs) OR uuid IN (
    SELECT uuid FROM repeated CROSS JOIN devices USING (uuid) WHERE length(uuid) >= {UUID_LENGTH}
    GROUP BY uuid HAVING min(host) != max(host))"""


class DeviceName(NamedTuple):
    """What a source says of a device. A file may give only a UUID or only an index, and no site."""

    host: str
    site: str | None
    uuid: str | None
    number: int | None
    accelerator: str

    @property
    def card(self) -> tuple[str, str]:
        """Its id, and the bare name of the host within which that is unique, if it is no UUID."""
        uuid = self.uuid or ""
        return uuid, "" if len(uuid) >= UUID_LENGTH else self.host.partition(".")[0].lower()

    def __str__(self) -> str:
        return str(self.uuid if self.number is None else self.number)


class HostDevices:
    """Every name of one host's devices, those under other hosts included."""

    def __init__(self, host: str, names: dict[int, DeviceName]) -> None:
        self.names = names
        self.own = {n: name for n, name in names.items() if name.host.lower() == host.lower()}
        self._alike: dict[str | int | None, list[int]] = defaultdict(list)
        for number, name in names.items():
            for key in {name.uuid, name.number if number in self.own else None} - {None}:
                self._alike[key].append(number)

    def twins(self, device: DeviceName) -> set[int]:
        """Return the ids that may be of a device. An index stands for every card that had it."""
        alike = (*self._alike.get(device.uuid, ()), *self._alike.get(device.number, ()))
        return {number for number in alike if _same(device, self.names[number])}


def _same(one: DeviceName, other: DeviceName) -> bool:
    same_site = one.site is None or other.site in (None, one.site)
    if one.uuid is None or other.uuid is None:
        return same_site
    return one.uuid == other.uuid and (same_site or len(one.uuid) >= UUID_LENGTH)


class Devices:
    """The `devices` table. Names are never merged, so the order in which they come is no matter."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._hosts: dict[str, HostDevices] = {}
        self._newest = 0

    def id(self, name: DeviceName) -> int:
        """Return a name's id, adding it if it is new."""
        query = (
            "SELECT id FROM devices WHERE host = ?1 COLLATE NOCASE AND host = ?1 "
            "AND site IS ? AND uuid IS ? AND number IS ? AND name = ?"
        )
        if row := self._db.execute(query, name).fetchone():
            return int(row[0])
        insert = "INSERT INTO devices VALUES (NULL, ?, ?, ?, ?, ?)"
        return self._db.execute(insert, name).lastrowid or 0

    def of(self, host: str) -> HostDevices:
        """Return a host's devices."""
        (newest,) = self._db.execute("SELECT max(id) FROM devices").fetchone()
        if newest != self._newest or len(self._hosts) >= _MAX_CACHED_HOSTS:
            self.forget()
            self._newest = newest
        if host not in self._hosts:
            rows = self._db.execute(_RELATED, (host, host.partition(".")[0]))
            self._hosts[host] = HostDevices(host, {r[0]: DeviceName._make(r[1:]) for r in rows})
        return self._hosts[host]

    def shared_between_hosts(self) -> dict[int, DeviceName]:
        """Return the names, by id, of the cards that more than one host has reported."""
        return {row[0]: DeviceName._make(row[1:]) for row in self._db.execute(_SHARED)}

    def forget(self) -> None:
        """Empty the cache."""
        self._hosts.clear()
