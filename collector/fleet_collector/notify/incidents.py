"""What is open at one receiver, and the messages that changes to it call for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fleet_collector.ledger.alerts.queue import Message, MessageQueue
from fleet_collector.ledger.alerts.receivers import OpenAlerts
from fleet_collector.ledger.alerts.store import AlertsDb
from fleet_collector.notify.receivers.base import Receiver
from fleet_collector.notify.routing import route
from fleet_collector.settings.schedule import next_time, parse_cron
from fleet_core.database import transaction
from fleet_core.logs import get_logger
from fleet_core.units import MINUTE, parse_zone
from fleet_rules.alerts import Alert, by_stake

log = get_logger(__name__)

# How long a resolution is repeated to a receiver that wants repeats.
_REPEAT_RESOLVED_SECONDS = 5 * MINUTE


def _ranked(alerts: Iterable[Alert]) -> tuple[Alert, ...]:
    return tuple(sorted(alerts, key=by_stake))


class Incidents:
    """Turns alerts into one receiver's queued messages. Callers hold the transaction."""

    def __init__(self, db: AlertsDb, key: int, receiver: Receiver) -> None:
        self._open = OpenAlerts(db, key)
        self._db, self._receiver = db, receiver
        self._settings = receiver.settings
        self._schedule = parse_cron(self._settings.digest, parse_zone(self._settings.timezone))
        self.queue = MessageQueue(db, key, receiver.name, self._settings.max_queued)

    def accept(self, group: str, alerts: Sequence[Alert], now: float) -> None:
        """Take a group's firing and resolved alerts."""
        news: dict[str, list[Alert]] = defaultdict(list)
        if self._receiver.keeps_incidents and self._open.count(group):
            group = f"{group} {now}"  # those who acknowledged that incident would hear no more
        for alert in alerts:
            if alert.delivery == "heartbeat":
                self._beat(alert, now)
            elif alert.state != "pending" and (told := self._track(group, alert, now)):
                news[told[0]].append(told[1])
        for incident, changed in news.items():
            still_open = self._open.count(incident)
            self.queue.put(Message("alerts", incident, now, _ranked(changed), still_open))
        self._open.prune(now - _REPEAT_RESOLVED_SECONDS)

    def _beat(self, alert: Alert, now: float) -> None:
        if alert.state == "firing" and route(self._settings, alert) != "off":
            self.queue.put(Message("heartbeat", f"heartbeat/{alert.id}", now, (alert,), 1))

    def _track(self, group: str, alert: Alert, now: float) -> tuple[str, Alert] | None:
        """Record an alert. Return its incident and the alert to send, if there is news."""
        row = self._open.find(alert.id)
        resolved = alert.state == "resolved"
        way = route(self._settings, alert)
        incident: str | None = None
        if row and row[0] is not None:
            # It closes where and as it was opened, whatever has since become of the routes or
            # the rule. Alertmanager would take other labels for another alert.
            incident, first = row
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
                self._open.delete(alert.id)
            return None
        else:
            incident, quiet = group if way == "immediate" else None, False
        self._open.save(alert, incident, now if resolved else None)
        return (incident, alert) if incident is not None and (resolved or not quiet) else None

    def follow_address(self, fingerprint: str, now: float) -> None:
        """Note the receiver's address. Under a new key, open its incidents again, to close them."""
        if fingerprint != self._open.fingerprint:
            with transaction(self._db):
                self._open.fingerprint = fingerprint
                self._open_again(self.queue.told() if self._receiver.keeps_incidents else [], now)

    def _open_again(self, told: Sequence[str], now: float) -> None:
        for incident in told:
            waiting = self.queue.take(incident)
            alerts = self._open.of_incident(incident) or [
                replace(alert, state="firing") for each in waiting for alert in each.alerts
            ]
            if alerts:
                self.queue.put(Message("alerts", incident, now, _ranked(alerts), len(alerts)))
            for message in waiting:
                self.queue.put(message)
        if told:
            log.warning(
                "the routing key changed, so open incidents are triggered again; close any that "
                "stay open under the old key by hand",
                receiver=self._receiver.name,
                incidents=len(told),
            )

    def digest_due(self) -> float:
        """Return the time of the next digest, which is past if the collector was down for it."""
        return next_time(self._schedule, self._open.digested_at)

    def queue_digest(self, now: float) -> None:
        """Queue the findings that are open now, if there are any."""
        findings = self._open.for_digest()
        if wanted := _ranked(f for f in findings if route(self._settings, f) == "digest"):
            self.queue.put(Message("digest", "digest", now, wanted, len(wanted)))
        self._open.digested_at = now

    def reminder(self, now: float) -> Message | None:
        """Return every alert that is open or lately resolved, for a receiver that forgets."""
        alerts = tuple(self._open.in_incidents(now - _REPEAT_RESOLVED_SECONDS))
        return Message("alerts", "", now, alerts, len(alerts)) if alerts else None
