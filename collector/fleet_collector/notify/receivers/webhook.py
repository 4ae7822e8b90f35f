"""A plain JSON webhook."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.notify.message import links_of
from fleet_collector.notify.receivers.base import Address, Receiver
from fleet_core.units import format_time
from fleet_rules.alerts import Alert

_VERSION = 1
_INTERNAL = ("group", "runbook", "dashboard", "muted_by")


class Webhook(Receiver):
    """Gets one request for each message."""

    final = frozenset({400, 404, 410, 413, 422})

    def bodies(self, messages: Sequence[Message], address: Address, now: float) -> list[Any]:
        """Return the message whole. Its `id` is the same at each try."""
        return [
            {
                "version": _VERSION,
                "id": message.id,
                "type": message.kind,
                "incident": message.incident,
                "status": "firing" if message.open_alerts else "resolved",
                "severity": message.severity,
                "created_at": format_time(message.created_at),
                "open_alerts": message.open_alerts,
                "alerts": [self._item(alert) for alert in message.alerts],
            }
            for message in messages
        ]

    def _item(self, alert: Alert) -> dict[str, Any]:
        item = {key: value for key, value in structs.asdict(alert).items() if key not in _INTERNAL}
        for key in ("started_at", "fired_at", "resolved_at"):
            item[key] = None if item[key] is None else format_time(item[key])
        return item | links_of(alert, self.links)
