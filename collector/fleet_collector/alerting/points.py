"""What the rules write to InfluxDB, for the racks dashboard and for annotations."""

from typing import NamedTuple

from fleet_rules.alerts import Alert
from fleet_rules.subjects import Rack, RackMinute

_ALERT_TAGS = ("site", "team", "rack", "host", "workload", "accelerator")


class InfluxPoint(NamedTuple):
    """A point for the outbox. A field that is None is left out."""

    measurement: str
    tags: dict[str, str]
    fields: dict[str, float | str | None]
    time: float


def rack_point(rack: Rack, minute: RackMinute) -> InfluxPoint:
    """Return a rack's minute."""
    known = minute.device_s > 0
    fields: dict[str, float | str | None] = {
        "watts": minute.watts,
        "peak_watts": minute.peak_watts,
        "budget_watts": rack.budget,
        "device_seconds": minute.device_s if known else None,
        "throttled_seconds": minute.throttled_s if known else None,
        "thermal_seconds": minute.thermal_s if known else None,
        "hosts": minute.hosts,
        "silent_hosts": minute.silent_hosts,
    }
    tags = {"site": rack.site, "rack": rack.name, "source": minute.source}
    return InfluxPoint("rack", tags, fields, minute.time)


def alert_point(alert: Alert, now: float) -> InfluxPoint:
    """Return the moment at which an alert fired or resolved."""
    tags = {name: alert.labels.get(name, "") for name in _ALERT_TAGS}
    tags |= {"rule": alert.rule, "kind": alert.kind, "severity": alert.severity}
    fields: dict[str, float | str | None] = {
        "text": alert.summary,
        "subject": alert.subject,
        "money_per_month": alert.money_per_month,
        "watts": alert.watts,
    }
    # Alerts with the same tags can change at the same moment, and must not overwrite each other.
    offset = int(alert.id[:8], 16) % 1000 / 1000
    return InfluxPoint("alert", tags | {"state": alert.state}, fields, now + offset)
