"""alerts.db: opening it, and its alerts, silences and hosts."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from fleet_collector.ledger.files import explained
from fleet_core import database
from fleet_core.labels import Labels
from fleet_core.units import DAY
from fleet_rules.fleet import Fleet
from fleet_rules.machine import Episode
from fleet_rules.muting import Silence
from fleet_rules.subjects import Departure, Identity

AlertsDb = sqlite3.Connection

FILE = "alerts.db"
KEEP_ALERTS = 400 * DAY
MAX_ALERTS = 200_000
# Values of `reviewed`: where an episode was found. Format 1 also has 2, for a file's rows.
LIVE, IN_BOOKS = range(2)
_REVIEWED_IN_RANGE = f"reviewed = {IN_BOOKS} AND since < ? AND resolved > ?"

_VERSION_1 = """
CREATE TABLE episodes (
    id TEXT, started REAL, reviewed INTEGER, since REAL, fired REAL, resolved REAL,
    unfinished INTEGER, body BLOB, PRIMARY KEY (id, started, reviewed));
CREATE INDEX unfinished_episodes ON episodes (unfinished) WHERE unfinished;
CREATE INDEX episodes_by_end ON episodes (resolved);
CREATE TABLE silences (id TEXT PRIMARY KEY, ends REAL, body BLOB);
CREATE TABLE hosts (name TEXT PRIMARY KEY, body BLOB);
CREATE TABLE subjects (
    id INTEGER PRIMARY KEY, scope TEXT, key TEXT, labels BLOB, seen REAL, UNIQUE (scope, key));
CREATE TABLE workload_minutes (
    time REAL, subject INTEGER, peak REAL, seconds REAL, device_s REAL, busy_s REAL, idle_s REAL,
    busy_cost REAL, idle_cost REAL, priced_s REAL, memory REAL, memory_s REAL, work REAL,
    work_s REAL, joules REAL, limit_joules REAL, kv_cache REAL, kv_cache_s REAL, queue REAL,
    sm_activity REAL, sm_activity_s REAL, PRIMARY KEY (time, subject)) WITHOUT ROWID;
CREATE TABLE rack_minutes (
    time REAL, subject INTEGER, watts REAL, peak_watts REAL, source TEXT, complete INTEGER,
    device_s REAL, throttled_s REAL, thermal_s REAL, hosts INTEGER, silent_hosts INTEGER,
    host_watts REAL, PRIMARY KEY (time, subject)) WITHOUT ROWID
"""
# filled_in lists the rows of rack_minutes that a review wrote, for a later one to take back.
_VERSION_2 = """
CREATE TABLE workload_hours (
    time REAL, subject INTEGER, last REAL, peak REAL, seconds REAL, device_s REAL, busy_s REAL,
    idle_s REAL, busy_cost REAL, idle_cost REAL, priced_s REAL, memory REAL, memory_s REAL,
    work REAL, work_s REAL, joules REAL, limit_joules REAL, kv_cache REAL, kv_cache_s REAL,
    queue REAL, sm_activity REAL, sm_activity_s REAL, PRIMARY KEY (time, subject)) WITHOUT ROWID;
CREATE TABLE filled_in (time REAL, subject INTEGER, PRIMARY KEY (time, subject)) WITHOUT ROWID
"""
_STEPS = [_VERSION_1, _VERSION_2]

_decode_episode = msgspec.json.Decoder(Episode).decode


class _SavedHost(Struct, omit_defaults=True):
    """The fields of a Host that outlive a restart, and its parts with their sizes and rates."""

    site: str
    rack: str
    team: str
    parts: list[tuple[Identity, float, float | None]]
    feeds: set[tuple[str, str]]
    further: list[dict[str, str]] = []  # of each part
    own_labels: Labels = ()
    epoch: str = ""
    interval: float = 10.0
    heard: float = 0.0
    departure: Departure = "timeout"
    most_devices: int = 0
    device_count: int = 0
    hourly: float | None = None
    watts: float | None = None
    metered: bool = False
    overhead_watts: float | None = None
    peak_watts: float = 0.0
    quiet: bool = False
    certificate_ends: float | None = None
    drained: bool = False


_PLAIN_FIELDS = _SavedHost.__struct_fields__[6:]


def connect(state_dir: Path) -> AlertsDb:
    """Open the store for writing, creating or upgrading it as needed."""
    path = state_dir / FILE
    with explained(path):
        state_dir.mkdir(parents=True, exist_ok=True)
        db = database.connect(path)
        database.migrate(db, "alerts", _STEPS)
    # This survives a killed process. A power cut can take back the last commits, whole.
    db.execute("PRAGMA synchronous = NORMAL")
    return db


@contextlib.contextmanager
def writing(state_dir: Path) -> Iterator[AlertsDb]:
    """Change the store from outside the collector, in one transaction."""
    with (
        contextlib.closing(connect(state_dir)) as db,
        explained(state_dir / FILE),
        database.transaction(db),
    ):
        yield db


@contextlib.contextmanager
def reading(state_dir: Path) -> Iterator[AlertsDb]:
    """See one state of the store, without changing it. One that does not exist reads as empty."""
    path = state_dir / FILE
    with explained(path), contextlib.ExitStack() as stack:
        db = None
        if path.exists():
            db = stack.enter_context(contextlib.closing(database.connect(path, read_only=True)))
        if db is None or not database.stored_version(db, "alerts", len(_STEPS)):
            empty = sqlite3.connect(":memory:", isolation_level=None)
            db = stack.enter_context(contextlib.closing(empty))
            database.migrate(db, "alerts", _STEPS)
        with database.transaction(db, write=False):
            yield db


def outside_changes(db: AlertsDb) -> int:
    """Return a number that changes whenever another connection commits."""
    return int(db.execute("PRAGMA data_version").fetchone()[0])


def save_episodes(db: AlertsDb, episodes: Iterable[Episode], *, reviewed: int = LIVE) -> None:
    """Store episodes. One that ended without ever firing is forgotten."""
    for episode in episodes:
        alert = episode.alert
        key = (alert.id, alert.started_at, reviewed)
        if alert.state == "resolved" and alert.fired_at is None:
            db.execute("DELETE FROM episodes WHERE id = ? AND started = ? AND reviewed = ?", key)
            continue
        unfinished = alert.resolved_at is None or episode.told_at is not None
        times = (episode.since, alert.fired_at, alert.resolved_at)
        row = (*key, *times, unfinished, msgspec.json.encode(episode))
        db.execute("REPLACE INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def _episodes(db: AlertsDb, where: str, *values: float | str) -> list[Episode]:
    query = f"SELECT body FROM episodes WHERE {where}"
    return [_decode_episode(body) for (body,) in db.execute(query, values)]


def unfinished_episodes(db: AlertsDb) -> list[Episode]:
    """Return the episodes that go on, or whose end people have yet to hear of."""
    return _episodes(db, "unfinished")


def fired_episodes(
    db: AlertsDb, start: Literal["fired", "since"], since: float, until: float
) -> list[Episode]:
    """Return the episodes that fired and, counted from `start`, overlap a range."""
    where = f"fired IS NOT NULL AND {start} < ? AND (resolved IS NULL OR resolved > ?)"
    return _episodes(db, where, until, since)


def episodes_of(db: AlertsDb, alert_id: str, limit: int) -> list[Episode]:
    """Return the latest times that one alert fired, newest first."""
    return _episodes(
        db, "id = ? AND fired IS NOT NULL ORDER BY started DESC LIMIT ?", alert_id, limit
    )


def reviewed_extent(db: AlertsDb, since: float, until: float) -> tuple[float, float]:
    """Widen a range until it cuts through no episode that was found in the books."""
    query = f"SELECT min(since), max(resolved) FROM episodes WHERE {_REVIEWED_IN_RANGE}"
    while True:
        first, last = db.execute(query, (until, since)).fetchone()
        if first is None or (since <= first and last <= until):
            return since, until
        since, until = min(since, first), max(until, last)


def delete_reviewed(db: AlertsDb, since: float, until: float) -> None:
    """Delete the episodes that were found in the books and overlap a range."""
    db.execute(f"DELETE FROM episodes WHERE {_REVIEWED_IN_RANGE}", (until, since))


def prune_episodes(db: AlertsDb, now: float) -> None:
    """Forget the oldest closed alerts, and silences that ended long ago."""
    query = "SELECT resolved FROM episodes ORDER BY resolved DESC LIMIT 1 OFFSET ?"
    (surplus,) = db.execute(query, (MAX_ALERTS,)).fetchone() or (None,)
    db.execute(
        "DELETE FROM episodes WHERE (resolved < ? AND NOT reviewed OR resolved < ?) "
        "AND NOT unfinished",
        (now - KEEP_ALERTS, surplus),
    )
    db.execute("DELETE FROM silences WHERE ends < ?", (now - 30 * DAY,))


def read_silences(db: AlertsDb, now: float) -> list[Silence]:
    """Return the silences that have not ended, soonest to end first."""
    rows = db.execute("SELECT body FROM silences WHERE ends > ? ORDER BY ends", (now,))
    return [msgspec.json.decode(body, type=Silence) for (body,) in rows]


def save_silence(db: AlertsDb, silence: Silence) -> None:
    """Store a silence, in place of the one with its id."""
    row = (silence.id, silence.ends_at, msgspec.json.encode(silence))
    db.execute("REPLACE INTO silences VALUES (?, ?, ?)", row)


def save_hosts(db: AlertsDb, fleet: Fleet, names: Iterable[str]) -> None:
    """Store some hosts, and delete those of them that the fleet no longer has."""
    for name in names:
        if (host := fleet.hosts.get(name)) is None:
            db.execute("DELETE FROM hosts WHERE name = ?", (name,))
            continue
        parts = [(part.identity, part.size, part.hourly) for part in host.parts.values()]
        plain = [getattr(host, field) for field in _PLAIN_FIELDS]
        further = [part.further for part in host.parts.values()]
        saved = _SavedHost(host.site, host.rack, host.team, parts, host.feeds, further, *plain)
        db.execute("REPLACE INTO hosts VALUES (?, ?)", (name, msgspec.json.encode(saved)))


def load_hosts(db: AlertsDb, fleet: Fleet, now: float) -> None:
    """Put the stored hosts into a fleet. Each is absent, and out of date, until it is heard."""
    decode = msgspec.json.Decoder(_SavedHost).decode
    for name, body in db.execute("SELECT name, body FROM hosts").fetchall():
        saved = decode(body)
        host = fleet.place(name, saved.site, saved.rack, saved.team)
        fleet.draw(host, saved.watts, metered=saved.metered)
        fleet.drain(host, saved.drained)
        for field in _PLAIN_FIELDS:
            setattr(host, field, getattr(saved, field))
        # A will that was heard before the restart must not count from then.
        host.heard = min(host.heard, now - 1e-3)
        for identity, size, hourly in saved.parts:
            part = fleet.add_part(host, identity, now)
            part.size, part.hourly = size, hourly
        for part, further in zip(host.parts.values(), saved.further, strict=False):
            part.further = further
        for rack, feed in saved.feeds:
            fleet.meter(host, rack, feed, None, now)
        fleet.lose_sight(host)
    fleet.touched_racks.clear()
    fleet.unsaved.clear()
