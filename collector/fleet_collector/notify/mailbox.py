"""What is open at one receiver, and the messages that changes to it call for."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from fleet_collector.notify.message import Message
from fleet_collector.notify.queue import Queue
from fleet_collector.notify.receivers.base import Receiver
from fleet_collector.notify.routing import route
from fleet_collector.settings.schedule import next_time, parse_cron
from fleet_core.units import MINUTE, parse_zone
from fleet_rules.alerts import Alert, by_stake

_decode = msgspec.json.Decoder(Alert).decode

# How long a resolution is repeated to a receiver that wants repeats.
_REPEAT_RESOLVED_SECONDS = 5 * MINUTE


def _ranked(alerts: Iterable[Alert]) -> tuple[Alert, ...]:
    return tuple(sorted(alerts, key=by_stake))


class Mailbox:
    """Turns alerts into one receiver's queued messages. Callers hold the transaction.

    A row of `notify_open` with no incident is a finding that waits for the digest.
    """

    def __init__(self, db: sqlite3.Connection, key: int, receiver: Receiver) -> None:
        self._db = db
        self._key = key
        self._settings = receiver.settings
        self._schedule = parse_cron(self._settings.digest, parse_zone(self._settings.timezone))
        self.queue = Queue(db, key, receiver.name, self._settings.max_queued)

    def accept(self, group: str, alerts: Sequence[Alert], now: float) -> None:
        """Take a group's firing and resolved alerts."""
        news: dict[str, list[Alert]] = defaultdict(list)
        for alert in alerts:
            if alert.delivery == "heartbeat":
                self._beat(alert, now)
            elif alert.state != "pending" and (told := self._track(group, alert, now)):
                news[told[0]].append(told[1])
        for incident, changed in news.items():
            (still_open,) = self._db.execute(
                "SELECT count(*) FROM notify_open "
                "WHERE receiver = ? AND incident = ? AND closed_at IS NULL",
                (self._key, incident),
            ).fetchone()
            self.queue.put(Message("alerts", incident, now, _ranked(changed), still_open))
        self._db.execute(
            "DELETE FROM notify_open WHERE receiver = ? AND closed_at < ?",
            (self._key, now - _REPEAT_RESOLVED_SECONDS),
        )

    def _beat(self, alert: Alert, now: float) -> None:
        if alert.state == "firing" and route(self._settings, alert) != "off":
            self.queue.put(Message("heartbeat", f"heartbeat/{alert.id}", now, (alert,), 1))

    def _track(self, group: str, alert: Alert, now: float) -> tuple[str, Alert] | None:
        """Record an alert. Return its incident and the alert to send, if there is news."""
        row = self._db.execute(
            "SELECT incident, alert FROM notify_open "
            "WHERE receiver = ? AND id = ? AND closed_at IS NULL",
            (self._key, alert.id),
        ).fetchone()
        resolved = alert.state == "resolved"
        way = route(self._settings, alert)
        incident: str | None = None
        if row and row[0] is not None:
            # It closes where and as it was opened, whatever has since become of the routes or
            # the rule. Alertmanager would take other labels for another alert.
            incident, first = row[0], _decode(row[1])
            alert = replace(
                alert,
                labels=first.labels,
                severity=first.severity,
                kind=first.kind,
                delivery=first.delivery,
            )
            # The promise of a digest is that findings do not nag.
            quiet = way == "off" or bool(alert.muted_by) or alert.delivery == "digest"
        elif resolved or way == "off" or alert.muted_by:
            if row:
                self._db.execute(
                    "DELETE FROM notify_open WHERE receiver = ? AND id = ?", (self._key, alert.id)
                )
            return None
        else:
            incident, quiet = group if way == "immediate" else None, False
        self._db.execute(
            "REPLACE INTO notify_open VALUES (?, ?, ?, ?, ?)",
            (self._key, alert.id, incident, now if resolved else None, msgspec.json.encode(alert)),
        )
        return (incident, alert) if incident is not None and (resolved or not quiet) else None

    def digest_due(self) -> float:
        """Return the time of the next digest, which is past if the collector was down for it."""
        (last,) = self._db.execute(
            "SELECT digested_at FROM notify_receivers WHERE id = ?", (self._key,)
        ).fetchone()
        return next_time(self._schedule, last)

    def queue_digest(self, now: float) -> None:
        """Queue the findings that are open now, if there are any."""
        rows = self._db.execute(
            "SELECT alert FROM notify_open WHERE receiver = ? AND incident IS NULL", (self._key,)
        )
        findings = [_decode(alert) for (alert,) in rows]
        if wanted := _ranked(f for f in findings if route(self._settings, f) == "digest"):
            self.queue.put(Message("digest", "digest", now, wanted, len(wanted)))
        self._db.execute(
            "UPDATE notify_receivers SET digested_at = ? WHERE id = ?", (now, self._key)
        )

    def reminder(self, now: float) -> Message | None:
        """Return every alert that is open or lately resolved, for a receiver that forgets."""
        rows = self._db.execute(
            "SELECT alert FROM notify_open WHERE receiver = ? AND incident IS NOT NULL "
            "AND (closed_at IS NULL OR closed_at >= ?)",
            (self._key, now - _REPEAT_RESOLVED_SECONDS),
        )
        alerts = tuple(_decode(alert) for (alert,) in rows)
        return Message("alerts", "", now, alerts, len(alerts)) if alerts else None
