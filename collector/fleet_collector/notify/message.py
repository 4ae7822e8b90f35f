"""The wording and links that all receivers share."""

from urllib.parse import quote, urlencode

from fleet_collector.settings.notify import LinkSettings
from fleet_core import text
from fleet_core.text import UNASSIGNED
from fleet_rules.alerts import Alert

_DASHBOARD_VARIABLES = ("site", "team", "rack", "host", "workload", "model", "accelerator")


def stake(alert: Alert) -> str:
    """Return the money and watts at stake, such as '$1,200 a month, 3.1 kW', or nothing."""
    parts = []
    if alert.money_per_month is not None:
        parts.append(f"{text.money(alert.money_per_month, alert.currency)} a month")
    if alert.watts is not None:
        parts.append(text.watts(alert.watts))
    return ", ".join(parts)


def owner(alert: Alert) -> str:
    """Return the team that an alert belongs to."""
    return alert.labels.get("team") or UNASSIGNED


def line(alert: Alert) -> str:
    """Return an alert in one line: its subject, summary, owner and stake."""
    at_stake = f"; at stake: {amount}" if (amount := stake(alert)) else ""
    subject = "" if alert.subject in alert.summary else f"{alert.subject}: "
    return f"{subject}{alert.summary} (team: {owner(alert)}{at_stake})"


def clip(words: str, limit: int) -> str:
    """Return `words` in at most `limit` bytes of UTF-8, marking a cut."""
    encoded = words.encode(errors="replace")
    if len(encoded) <= limit:
        return words
    return encoded[: limit - 3].decode(errors="ignore") + "..."


def alert_path(alert: Alert) -> str:
    """Return where the web app shows this episode of an alert. A test page has none of its own."""
    if alert.kind == "test":
        return "/alerts"
    return f"/alert?{urlencode({'id': alert.id, 'started': int(alert.started_at)})}"


def links_of(alert: Alert, links: LinkSettings) -> dict[str, str]:
    """Return an alert's `alert_url`, `runbook_url` and `dashboard_url`, as far as they are set up.

    With nowhere to link to, `runbook` names the section instead.
    """
    found = {"alert_url": links.collector_url + alert_path(alert)} if links.collector_url else {}
    if "://" in alert.runbook:
        found["runbook_url"] = alert.runbook
    elif alert.runbook and links.runbook_url:
        found["runbook_url"] = f"{links.runbook_url}#{quote(alert.runbook)}"
    elif alert.runbook and found:
        found["runbook_url"] = f"{found['alert_url']}#runbook"
    elif alert.runbook:
        found["runbook"] = f"docs/runbook.md#{alert.runbook}"
    if alert.dashboard and links.grafana_url:
        labels = alert.labels
        query = urlencode(
            {f"var-{key}": labels[key] for key in _DASHBOARD_VARIABLES if key in labels}
        )
        page = f"{links.grafana_url}/d/{quote(alert.dashboard)}"
        found["dashboard_url"] = f"{page}?{query}" if query else page
    return found
