"""One receiver's durable, bounded queue. Callers hold the transaction."""

import uuid
from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Struct, field

from fleet_collector.ledger.alerts.store import AlertsDb
from fleet_core.logs import Throttle, get_logger
from fleet_rules.alerts import SEVERITIES, Alert, Severity

log = get_logger(__name__)

# What became of a request. Each is also the name of a counter.
Fate = Literal["sent", "retried", "rejected"]

_SAME_INCIDENT = "FROM notify_queue o WHERE o.receiver = q.receiver AND o.incident = q.incident"
# The last word on an incident that the receiver may have open is never dropped.
_DROP_OLDEST = f"""
    DELETE FROM notify_queue WHERE id IN (
        SELECT id FROM notify_queue q NOT INDEXED WHERE receiver = :receiver AND NOT (
            closes
            AND incident IN (SELECT incident FROM notify_told WHERE receiver = :receiver)
            AND NOT EXISTS (SELECT 1 {_SAME_INCIDENT} AND o.id > q.id))
        ORDER BY id LIMIT :excess)"""
_NEXT = f"""
    SELECT id, message FROM notify_queue q
    WHERE receiver = ? AND NOT EXISTS (SELECT 1 {_SAME_INCIDENT} AND o.id < q.id)
    ORDER BY urgency DESC, id LIMIT ?"""


class Message(Struct, frozen=True):
    """News of one incident (a group of alerts), or a digest, a heartbeat or a test page."""

    kind: Literal["alerts", "digest", "heartbeat", "test"]
    incident: str
    created_at: float
    alerts: tuple[Alert, ...]  # the greatest stake first
    open_alerts: int  # in the incident at this receiver, whether or not they are in `alerts`
    id: str = field(default_factory=lambda: str(uuid.uuid4()))

    @property
    def firing(self) -> list[Alert]:
        """The alerts that began or go on."""
        return [alert for alert in self.alerts if alert.state != "resolved"]

    @property
    def resolved(self) -> list[Alert]:
        """The alerts that ended."""
        return [alert for alert in self.alerts if alert.state == "resolved"]

    @property
    def severity(self) -> Severity:
        """The highest severity among the firing alerts, or the resolved ones if none fires."""
        return max((alert.severity for alert in self.firing or self.alerts), key=SEVERITIES.index)


class MessageQueue:
    """Messages leave most severe first, but always in order within an incident."""

    def __init__(self, db: AlertsDb, receiver: int, name: str, limit: int) -> None:
        self._db = db
        self._receiver = receiver
        self._name = name
        self._limit = limit
        self._throttle = Throttle()

    def put(self, message: Message) -> None:
        """Add a message, and drop the oldest if the queue is over its limit."""
        db, receiver = self._db, self._receiver
        if message.kind != "alerts":
            # A stale heartbeat or digest is of no use beside a new one.
            db.execute(
                "DELETE FROM notify_queue WHERE receiver = ? AND incident = ?",
                (receiver, message.incident),
            )
        urgency = {"digest": -1, "heartbeat": len(SEVERITIES)}.get(
            message.kind, SEVERITIES.index(message.severity)
        )
        db.execute(
            "INSERT INTO notify_queue VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (
                receiver,
                message.incident,
                urgency,
                not message.open_alerts,
                message.created_at,
                msgspec.json.encode(message),
            ),
        )
        (size,) = db.execute(
            "SELECT count(*) FROM notify_queue WHERE receiver = ?", (receiver,)
        ).fetchone()
        if size > self._limit:
            self._drop(size - self._limit)

    def _drop(self, excess: int) -> None:
        db, receiver = self._db, self._receiver
        dropped = db.execute(_DROP_OLDEST, {"receiver": receiver, "excess": excess}).rowcount
        db.execute(
            "UPDATE notify_receivers SET dropped = dropped + ? WHERE id = ?", (dropped, receiver)
        )
        if dropped and self._throttle.allows("full"):
            log.error("notification queue is full; dropping the oldest", receiver=self._name)

    def told(self) -> list[str]:
        """Return the incidents that the receiver may have open."""
        query = "SELECT incident FROM notify_told WHERE receiver = ?"
        return [incident for (incident,) in self._db.execute(query, (self._receiver,))]

    def take(self, incident: str) -> list[Message]:
        """Remove an incident's messages, and return them in order."""
        delete = (
            "DELETE FROM notify_queue WHERE receiver = ? AND incident = ? RETURNING id, message"
        )
        rows = sorted(self._db.execute(delete, (self._receiver, incident)))
        return [msgspec.json.decode(message, type=Message) for _, message in rows]

    def peek(self, count: int) -> dict[int, Message]:
        """Return the next messages by row, at most one for each incident."""
        rows = self._db.execute(_NEXT, (self._receiver, count))
        return {row: msgspec.json.decode(message, type=Message) for row, message in rows}

    def settle(self, batch: Mapping[int, Message], fate: Fate, error: str | None) -> None:
        """Record what became of a batch. It stays queued if it is to be retried."""
        db, receiver = self._db, self._receiver
        done = fate != "retried"
        for row, message in batch.items():
            incident = (receiver, message.incident)
            if done:
                db.execute("DELETE FROM notify_queue WHERE id = ?", (row,))
            # A request that timed out may have arrived, so any try counts as telling.
            if message.open_alerts and message.kind == "alerts":
                db.execute("INSERT OR IGNORE INTO notify_told VALUES (?, ?)", incident)
            elif done:
                db.execute("DELETE FROM notify_told WHERE receiver = ? AND incident = ?", incident)
        db.execute(
            f"UPDATE notify_receivers SET {fate} = {fate} + ?, error = ? WHERE id = ?",
            (len(batch) if done else 1, error, receiver),
        )
