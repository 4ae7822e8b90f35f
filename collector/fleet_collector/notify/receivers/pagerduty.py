"""PagerDuty's Events API v2: one PagerDuty alert for each incident."""

import hashlib
from collections.abc import Sequence
from typing import Any

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.notify.message import clip, line, links_of, owner
from fleet_collector.notify.receivers.base import Address, Receiver
from fleet_core.units import format_time

# With these, an event stays far below PagerDuty's 512 KB however large the incident.
_ALERTS_IN_FULL = 50
_SUBJECT_BYTES = 50_000


class PagerDuty(Receiver):
    """One integration key."""

    default_url = "https://events.pagerduty.com/v2/enqueue"
    rate = (110, 60.0)  # the documented limit is "about" 120
    final = frozenset({400, 413})
    limited_wait = 30.0
    keeps_incidents = True

    def bodies(self, messages: Sequence[Message], address: Address, now: float) -> list[Any]:
        """Return a trigger, a resolve, or nothing while only part of an incident has ended."""
        (message,) = messages
        event = {
            "routing_key": address.routing_key,
            "dedup_key": f"fleetctl-{hashlib.sha256(message.incident.encode()).hexdigest()[:32]}",
        }
        if message.firing:
            return [event | self._trigger(message)]
        return [] if message.open_alerts else [event | {"event_action": "resolve"}]

    def _trigger(self, message: Message) -> dict[str, Any]:
        firing = message.firing
        first = firing[0]
        others = f" and {message.open_alerts - 1} more" if message.open_alerts > 1 else ""
        links = links_of(first, self.links)
        details: dict[str, Any] = {**first.labels, **first.details, **links}
        details["alerts"] = [clip(line(alert), 1024) for alert in firing[:_ALERTS_IN_FULL]]
        if rest := firing[_ALERTS_IN_FULL:]:
            details["also_firing"] = clip(", ".join(a.subject for a in rest), _SUBJECT_BYTES)
        return {
            "event_action": "trigger",
            "client": "fleetctl",
            "payload": {
                "summary": clip(f"{first.rule}{others}, {line(first)}", 1024),
                "source": clip(first.labels.get("host") or first.subject or "fleetctl", 255),
                "severity": message.severity,
                "timestamp": format_time(first.fired_at or first.started_at),
                "group": owner(first),
                "class": first.kind,
                "custom_details": details,
            },
            "links": [
                {"href": url, "text": key.removesuffix("_url").title()}
                for key, url in links.items()
                if key.endswith("_url")
            ],
        }
