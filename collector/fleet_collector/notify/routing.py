"""Which receivers get an alert, and how."""

from typing import Literal

from fleet_collector.notify.message import owner
from fleet_collector.settings.notify import NotifySettings
from fleet_rules.alerts import SEVERITIES, Alert
from fleet_rules.muting import all_labels
from fleet_rules.selectors import selects

Route = Literal["immediate", "digest", "off"]


def _severities(settings: NotifySettings) -> tuple[str, ...]:
    if settings.severities is not None:
        return tuple(settings.severities)
    if settings.type == "webhook" and settings.heartbeat:
        return ()  # a dead man's switch would take any request for a heartbeat
    return ("critical",) if settings.type == "pagerduty" else SEVERITIES


def route(settings: NotifySettings, alert: Alert) -> Route:
    """Return how a receiver gets an alert."""
    if alert.delivery == "heartbeat":
        return "immediate" if settings.heartbeat else "off"
    teams = settings.teams
    if teams is not None and owner(alert).casefold() not in map(str.casefold, teams):
        return "off"
    if not selects(settings.match, all_labels(alert)):
        return "off"
    if alert.delivery == "digest" and settings.findings:
        return settings.findings
    if alert.severity not in _severities(settings):
        return "off"
    if alert.delivery == "digest":
        return "off" if settings.type == "pagerduty" else "digest"
    return "immediate"
