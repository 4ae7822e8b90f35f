"""The delivery tables: each receiver's identity, counters and open alerts."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from fleet_collector.ledger.alerts.store import AlertsDb
from fleet_core.database import migrate, stored_version
from fleet_core.logs import get_logger
from fleet_rules.alerts import Alert

log = get_logger(__name__)

_decode_alert = msgspec.json.Decoder(Alert).decode

_SCHEMA = [
    """CREATE TABLE notify_receivers (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL, type TEXT NOT NULL, fingerprint TEXT NOT NULL,
        digested_at REAL NOT NULL, sent INTEGER DEFAULT 0, retried INTEGER DEFAULT 0,
        rejected INTEGER DEFAULT 0, dropped INTEGER DEFAULT 0, error TEXT);
    CREATE TABLE notify_queue (
        id INTEGER PRIMARY KEY AUTOINCREMENT, receiver INTEGER NOT NULL, incident TEXT NOT NULL,
        urgency INTEGER NOT NULL, closes INTEGER NOT NULL, created_at REAL NOT NULL,
        message BLOB NOT NULL);
    CREATE INDEX notify_queue_incident ON notify_queue (receiver, incident, id);
    CREATE INDEX notify_queue_turn ON notify_queue (receiver, urgency DESC, id);
    CREATE TABLE notify_told (
        receiver INTEGER, incident TEXT, PRIMARY KEY (receiver, incident)) WITHOUT ROWID;
    CREATE TABLE notify_open (
        receiver INTEGER, id TEXT, incident TEXT, closed_at REAL, alert BLOB NOT NULL,
        PRIMARY KEY (receiver, id));
    CREATE INDEX notify_open_incident ON notify_open (receiver, incident, closed_at);
    CREATE INDEX notify_open_closed ON notify_open (receiver, closed_at)"""
]


class ReceiverStatus(Struct, frozen=True):
    """How delivery to one receiver is going. The counts cover the life of the state folder."""

    name: str
    type: str
    queued: int
    oldest_seconds: float | None
    sent: int  # messages
    retried: int  # requests that failed and were tried again
    rejected: int  # messages that the receiver refused for good
    dropped: int  # messages that a full queue pushed out
    error: str | None  # of the latest request, if it failed


def register(db: AlertsDb, receivers: Sequence[tuple[str, str, str]], now: float) -> list[int]:
    """Return an id for each (name, type, fingerprint), and forget the receivers not among them.

    A receiver keeps its queue and its open alerts if either its address or its name is unchanged.
    """
    migrate(db, "notify", _SCHEMA)
    rows = db.execute("SELECT id, name, type, fingerprint FROM notify_receivers")
    unclaimed = {row[0]: row[1:] for row in rows}
    ids: dict[int, int] = {}
    for alike in (slice(0, 3), slice(1, 3), slice(0, 2)):
        for position, receiver in enumerate(receivers):
            matches = [key for key, old in unclaimed.items() if old[alike] == receiver[alike]]
            if matches and position not in ids:
                ids[position] = matches[0]
                del unclaimed[matches[0]]
    for key, (name, *_) in unclaimed.items():
        _forget(db, key, name)
    return [
        db.execute(
            "INSERT INTO notify_receivers (id, name, type, fingerprint, digested_at) "
            "VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET name = excluded.name RETURNING id",
            (ids.get(position), *receiver, now),
        ).fetchall()[0][0]
        for position, receiver in enumerate(receivers)
    ]


def _forget(db: AlertsDb, key: int, name: str) -> None:
    queued, left_open, _ = (
        db.execute(f"DELETE FROM {table} WHERE receiver = ?", (key,)).rowcount
        for table in ("notify_queue", "notify_told", "notify_open")
    )
    db.execute("DELETE FROM notify_receivers WHERE id = ?", (key,))
    log.warning("receiver removed", receiver=name, unsent=queued, incidents_left_open=left_open)


def read_status(db: AlertsDb, now: float) -> list[ReceiverStatus]:
    """Return the state of each receiver. The connection may be read-only."""
    if not stored_version(db, "notify", len(_SCHEMA)):
        return []
    rows = db.execute(
        "SELECT name, type, count(q.id), max(0, ? - min(q.created_at)), "
        "sent, retried, rejected, dropped, error FROM notify_receivers r "
        "LEFT JOIN notify_queue q ON q.receiver = r.id GROUP BY r.id ORDER BY name",
        (now,),
    )
    return [ReceiverStatus(*row) for row in rows]


class OpenAlerts:
    """The alerts that are open at one receiver. One with no incident waits for the digest."""

    def __init__(self, db: AlertsDb, receiver: int) -> None:
        self._db = db
        self._receiver = receiver

    def find(self, alert_id: str) -> tuple[str | None, Alert] | None:
        """Return an open alert's incident, and the alert as it was last saved."""
        return next(iter(self._select("id = ? AND closed_at IS NULL", alert_id)), None)

    def count(self, incident: str) -> int:
        """Return how many alerts of an incident are open."""
        where = "receiver = ? AND incident = ? AND closed_at IS NULL"
        query = f"SELECT count(*) FROM notify_open WHERE {where}"
        return int(self._db.execute(query, (self._receiver, incident)).fetchone()[0])

    def of_incident(self, incident: str) -> list[Alert]:
        """Return the open alerts of an incident."""
        return [alert for _, alert in self._select("incident = ? AND closed_at IS NULL", incident)]

    def for_digest(self) -> list[Alert]:
        """Return the alerts that belong to no incident."""
        return [alert for _, alert in self._select("incident IS NULL")]

    def in_incidents(self, closed_since: float) -> list[Alert]:
        """Return the alerts of all incidents that are open, or closed lately."""
        where = "incident IS NOT NULL AND (closed_at IS NULL OR closed_at >= ?)"
        return [alert for _, alert in self._select(where, closed_since)]

    def save(self, alert: Alert, incident: str | None, closed_at: float | None) -> None:
        """Store an alert, in place of the one with its id."""
        row = (self._receiver, alert.id, incident, closed_at, msgspec.json.encode(alert))
        self._db.execute("REPLACE INTO notify_open VALUES (?, ?, ?, ?, ?)", row)

    def delete(self, alert_id: str) -> None:
        """Forget one alert."""
        delete = "DELETE FROM notify_open WHERE receiver = ? AND id = ?"
        self._db.execute(delete, (self._receiver, alert_id))

    def prune(self, closed_before: float) -> None:
        """Forget the alerts that closed before a time."""
        delete = "DELETE FROM notify_open WHERE receiver = ? AND closed_at < ?"
        self._db.execute(delete, (self._receiver, closed_before))

    @property
    def digested_at(self) -> float:
        """When the last digest was queued."""
        query = "SELECT digested_at FROM notify_receivers WHERE id = ?"
        return float(self._db.execute(query, (self._receiver,)).fetchone()[0])

    @digested_at.setter
    def digested_at(self, time: float) -> None:
        update = "UPDATE notify_receivers SET digested_at = ? WHERE id = ?"
        self._db.execute(update, (time, self._receiver))

    @property
    def fingerprint(self) -> str:
        """Of the address at which these alerts are open."""
        query = "SELECT fingerprint FROM notify_receivers WHERE id = ?"
        return str(self._db.execute(query, (self._receiver,)).fetchone()[0])

    @fingerprint.setter
    def fingerprint(self, value: str) -> None:
        update = "UPDATE notify_receivers SET fingerprint = ? WHERE id = ?"
        self._db.execute(update, (value, self._receiver))

    def _select(self, where: str, *values: str | float) -> list[tuple[str | None, Alert]]:
        query = f"SELECT incident, alert FROM notify_open WHERE receiver = ? AND {where}"
        rows = self._db.execute(query, (self._receiver, *values))
        return [(incident, _decode_alert(alert)) for incident, alert in rows]
