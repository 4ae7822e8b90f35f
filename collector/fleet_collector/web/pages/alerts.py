"""Alerts: those that fire, are silenced or have ended, and the page of one."""

from collections import Counter
from typing import Any, Literal, NamedTuple

from fleet_collector.alerting.queries import alert_history, current_alerts, occurrences
from fleet_collector.alerting.silences import list_silences
from fleet_collector.analysis.team_limits import tenancy
from fleet_collector.ledger.store import Ledger
from fleet_collector.notify.message import alert_path, stake
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.alert_questions import AddSilence
from fleet_collector.web.pages.alert_subjects import IDENTITY, alert_charts, alert_hardware
from fleet_collector.web.pages.frame import AppPage, DownloadablePage, attempt
from fleet_collector.web.pages.widgets import Listing, ListingColumn, paged
from fleet_core.errors import InputError
from fleet_core.labels import spell_key
from fleet_core.units import format_time, parse_range, parse_zone
from fleet_rules.alerts import Alert
from fleet_rules.muting import Silence, is_about_hardware

_STATES = ("Firing", "Held back", "Silenced", "Ended")
_SEARCHED = ("rule", "severity", "subject", "summary", "labels")
_OCCURRENCES_SHOWN = 10


class ShownAlert(NamedTuple):
    """An alert with its links, and what mutes it or could."""

    alert: Alert
    address: str
    stake: str
    links: list[tuple[str, str, str]]  # each a dimension, a name and a URL
    state: str
    silence: Silence | None  # None too if it is a silence that the caller may not see
    match: dict[str, list[str]] | None  # of a silence for it alone, if the caller may make one


class _Presenter:
    def __init__(self, page: AppPage, settings: CollectorSettings, now: float) -> None:
        self.silences = {each.id: each for each in list_silences(settings.state_dir, now)}
        self.may_silence = page.caller.may(AddSilence)
        self._page, self._others_hosts = page, None
        if page.caller.limited and self.may_silence:
            with Ledger.read(settings.state_dir) as ledger:
                self._others_hosts = tenancy(ledger, page.caller).others_hosts

    def show(self, alert: Alert) -> ShownAlert:
        labels, silence = alert.labels, alert.muted_by.removeprefix("silence ")
        links: list[tuple[str, str, str]] = [
            (name, labels[name], self._page.page_of(name, labels))
            for name in ("rack", "host", "workload", "team")
            if name in labels
        ]
        holders = str(alert.details.get("holders") or "").partition(" and ")[0]
        links += [
            ("job", job, self._page.page_of("job", {"job": job}))
            for job in filter(None, holders.split(", "))
        ]
        return ShownAlert(
            alert,
            alert_path(alert).lstrip("/"),
            stake(alert),
            links,
            _state(alert),
            self.silences.get(silence),
            self._match(alert),
        )

    def _match(self, alert: Alert) -> dict[str, list[str]] | None:
        host, others = alert.labels.get("host"), self._others_hosts
        shared = others is not None and (not host or host in others)
        if not self.may_silence or (shared and is_about_hardware(alert)):
            return None
        names = [name for name in IDENTITY if name in alert.labels] or alert.labels
        return {"rule": [alert.rule]} | {spell_key(name): [alert.labels[name]] for name in names}


class AskAlertsPage(DownloadablePage, kw_only=True):
    """The alerts. It does not wait behind reports, and needs no table of prices."""

    path = "/alerts"
    template = "alerts.html"
    section = "Alerts"
    slow = False
    team_limit = "applied"

    show: Literal["now", "silenced", "past"] = "now"
    since: str = "7d"  # of the past
    until: str | None = None
    tz: str = "UTC"
    q: str = ""
    page: int = 1

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the alerts."""
        return values["listing"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return a page of alerts: those that are sent, then held back, then silenced."""
        current = sorted(current_alerts(settings.state_dir), key=lambda a: _STATES.index(_state(a)))
        silenced = [each for each in current if _state(each) == "Silenced"]

        def listed() -> Listing:
            alerts = silenced if self.show == "silenced" else current
            alerts = self._past(settings, now) if self.show == "past" else alerts
            columns = [ListingColumn(name, name) for name in (*_SEARCHED, "state")]
            columns += [ListingColumn(name, name, str) for name in ("id", "started", "ended")]
            return paged(columns, list(map(_row, alerts)), q=self.q, page=self.page)

        return {
            "listing": attempt(listed),
            "states": _STATES,
            "counts": Counter(map(_state, current)),
            "presenter": _Presenter(self, settings, now),
        }

    def _past(self, settings: CollectorSettings, now: float) -> list[Alert]:
        span = parse_range(self.since, self.until, now=now, zone=parse_zone(self.tz))
        return [each for each in alert_history(settings.state_dir, *span) if each.resolved_at]


def _state(alert: Alert) -> str:
    muted = "Silenced" if alert.muted_by.startswith("silence ") else "Held back"
    return "Ended" if alert.resolved_at else muted if alert.muted_by else "Firing"


def _row(alert: Alert) -> dict[str, Any]:
    return {name: getattr(alert, name) for name in (*_SEARCHED, "id")} | {
        "alert": alert,
        "state": _state(alert),
        "labels": " ".join(map("=".join, alert.labels.items())),
        "started": format_time(alert.started_at),
        "ended": alert.resolved_at and format_time(alert.resolved_at),
    }


class AskAlertPage(DownloadablePage, kw_only=True):
    """One alert, where notifications lead."""

    path = "/alert"
    template = "alert.html"
    section = "Alerts"
    team_limit = "applied"

    id: str = ""
    started: int | None = None  # which time that it fired; default, the latest
    tz: str = "UTC"

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return its charts."""
        return values["charts"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the alert, its chart, its hosts and its section of the runbook."""
        from fleet_collector.views.runbook import sections

        times = occurrences(settings.state_dir, self.id)
        if not times:
            raise InputError("No alert that you can see has this id. Old ones are not kept.")
        alert = next((each for each in times if int(each.started_at) == self.started), times[0])
        presenter = _Presenter(self, settings, now)
        return {
            "shown": presenter.show(alert),
            "presenter": presenter,
            "others": [
                presenter.show(each) for each in times[:_OCCURRENCES_SHOWN] if each != alert
            ],
            "charts": attempt(alert_charts, alert, settings, now, self.tz),
            "hardware": attempt(alert_hardware, self, alert, settings, now),
            "runbook": sections().get(alert.kind),
        }
