"""Alertmanager's API v2, which does its own grouping and forgets alerts that are not repeated."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.notify.message import line, links_of, stake
from fleet_collector.notify.receivers.base import Address, Receiver
from fleet_core.text import plural
from fleet_core.units import HOUR, MINUTE
from fleet_rules.alerts import Alert

_PATH = "/api/v2/alerts"
_ALERTS_PER_REQUEST = 256
_DIGEST_LINES = 50
# An alert outlives a stopped collector by an hour, since missing data is not recovery. The
# heartbeat and the test page exist to lapse.
_LIFETIME = {"alerts": HOUR, "digest": HOUR, "heartbeat": 4 * MINUTE, "test": 2 * MINUTE}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _name(key: str) -> str:
    return re.sub(r"^(?=\d|$)|[^a-zA-Z0-9_]", "_", key)


class Alertmanager(Receiver):
    """One replica. List each replica as a receiver of its own."""

    batch = _ALERTS_PER_REQUEST
    final = frozenset({400, 413, 422})
    resend_seconds = MINUTE

    def endpoint(self, url: str) -> str:
        """Accept the server's address with or without the API's path."""
        parts = urlsplit(url)
        return parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()

    def bodies(self, messages: Sequence[Message], address: Address, now: float) -> list[Any]:
        """Return arrays of at most 256 alerts."""
        items = []
        for message in messages:
            lapses_at = now + _LIFETIME[message.kind]
            if message.kind == "digest":
                items.append(_digest(message, now, lapses_at))
            else:
                items += [self._item(alert, now, lapses_at) for alert in message.alerts]
        size = _ALERTS_PER_REQUEST
        return [items[start : start + size] for start in range(0, len(items), size)]

    def _item(self, alert: Alert, now: float, lapses_at: float) -> dict[str, Any]:
        # A host's clock may run ahead, and Alertmanager refuses an end before the start.
        starts_at = min(alert.fired_at or alert.started_at, now)
        ends_at = lapses_at
        if alert.state == "resolved":
            ends_at = min(max(alert.resolved_at or now, starts_at), now)
        links = links_of(alert, self.links)
        labels = {_name(key): value for key, value in alert.labels.items()} | {
            "alertname": alert.rule,
            "severity": alert.severity,
            "kind": alert.kind,
            "delivery": alert.delivery,
            # Labels are the identity, and two subjects of a rule may share all the others.
            "alert_id": alert.id,
        }
        annotations = {
            **{_name(key): value for key, value in alert.details.items()},
            "subject": alert.subject,
            "summary": alert.summary,
            "at_stake": stake(alert) or None,
            **links,
        }
        item = {
            "labels": labels,
            "annotations": {k: str(v) for k, v in annotations.items() if v is not None},
            "startsAt": _time(starts_at),
            "endsAt": _time(ends_at),
        }
        if source := links.get("alert_url") or links.get("dashboard_url"):
            item["generatorURL"] = source
        return item


def _digest(message: Message, now: float, lapses_at: float) -> dict[str, Any]:
    lines = [f"{alert.rule}, {line(alert)}" for alert in message.alerts[:_DIGEST_LINES]]
    if more := message.alerts[_DIGEST_LINES:]:
        lines.append(f"{len(more)} more: see `fleetctl alerts`")
    return {
        "labels": {"alertname": "FleetDigest", "severity": "info", "delivery": "digest"},
        "annotations": {
            "summary": f"{plural(len(message.alerts), 'money finding')}, the largest first",
            "description": "\n".join(lines),
        },
        "startsAt": _time(now),
        "endsAt": _time(lapses_at),
    }
