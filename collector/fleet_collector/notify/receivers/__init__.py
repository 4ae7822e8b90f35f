"""One file for each kind of receiver: its format and its limits."""

from collections import Counter
from collections.abc import Sequence

from fleet_collector.notify.receivers.alertmanager import Alertmanager
from fleet_collector.notify.receivers.base import Receiver
from fleet_collector.notify.receivers.pagerduty import PagerDuty
from fleet_collector.notify.receivers.slack import Slack
from fleet_collector.notify.receivers.webhook import Webhook
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_core.errors import InputError

_TYPES: dict[str, type[Receiver]] = {
    "alertmanager": Alertmanager,
    "pagerduty": PagerDuty,
    "slack": Slack,
    "webhook": Webhook,
}


def build_receivers(entries: Sequence[NotifySettings], links: LinkSettings) -> list[Receiver]:
    """Return the configured receivers, with their secrets and certificates checked."""
    receivers: dict[str, Receiver] = {}
    unnamed: Counter[str] = Counter()
    for number, entry in enumerate(entries, 1):
        if not (name := entry.name):
            unnamed[entry.type] += 1
            name = entry.type + (f"-{unnamed[entry.type]}" if unnamed[entry.type] > 1 else "")
        try:
            if name in receivers:
                raise InputError(f"name: another receiver is called {name!r}; rename one")
            receivers[name] = _TYPES[entry.type](name, entry, links)
        except InputError as error:
            raise InputError(f"notify[{number}].{error}") from None
    return list(receivers.values())
