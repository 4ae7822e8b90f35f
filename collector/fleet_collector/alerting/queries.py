"""Reading alerts, whether or not the collector is running."""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleet_collector import callers
from fleet_collector.analysis.team_limits import visible_alerts
from fleet_collector.ledger.alerts import history, store
from fleet_collector.ledger.store import Ledger
from fleet_core import text
from fleet_core.units import MONTH
from fleet_rules.alerts import SEVERITIES, Alert, by_stake
from fleet_rules.machine import Episode
from fleet_rules.muting import Silence
from fleet_rules.windows import Totals

# Their money is what the hosts cost, not what is wasted, and means nothing once they are over.
_INCIDENTS = frozenset(
    {"agent_silent", "hosts_dark", "device_lost", "hardware_error", "latency_target", "threshold"}
)
_COULD_GO = re.compile(r" (At most )?[\d,]+ devices? could go.*")
_MAX_OCCURRENCES = 1000


class Alerts(Struct):
    """What `fleetctl alerts` prints."""

    alerts: list[Alert]


def current_alerts(state_dir: Path, *, everything: bool = False) -> list[Alert]:
    """Return the firing alerts, gravest first. `everything` adds pending ones and the heartbeat."""
    with store.reading(state_dir) as db:
        episodes = store.unfinished_episodes(db)
        silences = store.read_silences(db, time.time())
    alerts = [episode.alert for episode in episodes if episode.alert.resolved_at is None]
    alerts = [
        a for a in alerts if everything or (a.state == "firing" and a.delivery != "heartbeat")
    ]
    alerts = _visible(state_dir, _as_muted_now(alerts, silences))
    return sorted(alerts, key=lambda alert: (-SEVERITIES.index(alert.severity), by_stake(alert)))


def workloads_at(state_dir: Path, moment: float) -> list[tuple[dict[str, str], Totals]]:
    """Return the labels and totals of each workload's minute that holds a moment."""
    with store.reading(state_dir) as db:
        return history.workloads_at(db, moment)


def fired_in(
    state_dir: Path, start: Literal["fired", "since"], since: float, until: float
) -> list[Episode]:
    """Return the episodes that had fired and overlap a range, from their `start`."""
    with store.reading(state_dir) as db:
        episodes = store.fired_episodes(db, start, since, until)
    return [episode for episode in episodes if episode.alert.kind != "heartbeat"]


def alert_history(state_dir: Path, since: float, until: float) -> list[Alert]:
    """Return every alert that was firing at some time in a range, newest first."""
    alerts = [episode.alert for episode in fired_in(state_dir, "fired", since, until)]
    return sorted(_visible(state_dir, alerts), key=lambda alert: (-(alert.fired_at or 0), alert.id))


def occurrences(state_dir: Path, alert_id: str) -> list[Alert]:
    """Return the times that one alert fired, newest first. One that goes on says what mutes it."""
    with store.reading(state_dir) as db:
        alerts = [episode.alert for episode in store.episodes_of(db, alert_id, _MAX_OCCURRENCES)]
        alerts = _as_muted_now(alerts, store.read_silences(db, time.time()))
    return _visible(state_dir, alerts)


def _as_muted_now(alerts: list[Alert], silences: list[Silence]) -> list[Alert]:
    """The collector may not have seen the newest silences, or their end."""

    def reason(alert: Alert) -> str:
        inhibited = "" if alert.muted_by.startswith("silence ") else alert.muted_by
        return next(
            (f"silence {each.id}" for each in silences if each.mutes(alert, now)), inhibited
        )

    now = time.time()
    return [replace(alert, muted_by="" if alert.resolved_at else reason(alert)) for alert in alerts]


def _visible(state_dir: Path, alerts: list[Alert]) -> list[Alert]:
    if not callers.current().limited:
        return alerts
    with Ledger.read(state_dir) as ledger:
        return list(visible_alerts(ledger, alerts))


def findings(
    state_dir: Path,
    since: float,
    until: float,
    restate: Callable[[Episode], Alert | None] = lambda _: None,
    episodes: list[Episode] | None = None,
) -> list[Alert]:
    """Return what rules found about a range: one alert for each kind and subject, by money.

    `restate` may give an alert better figures than those of its window. `episodes` stand in for
    the stored ones.
    """

    def weight(episode: Episode) -> tuple[float, ...]:
        alert = episode.alert
        severity = SEVERITIES.index(alert.severity)
        hours = (min(alert.resolved_at or until, until) - max(episode.since, since)) / 3600
        # Of a rack the worst moment matters, and of money the state that lasted.
        return (severity if alert.watts else 0, alert.state == "firing", round(hours), severity)

    chosen: dict[tuple[str, str, str], Episode] = {}
    spells: dict[str, list[Episode]] = defaultdict(list)
    if episodes is None:
        episodes = fired_in(state_dir, "since", since, until)
    for episode in sorted(episodes, key=weight):
        alert = episode.alert
        spells[alert.id].append(episode)
        if alert.kind in _INCIDENTS and alert.state == "resolved":
            episode.alert = replace(alert, money_per_month=None)
        hangs = alert.details.get("cause") == "hang"
        separate = hangs or alert.kind in ("threshold", "latency_target")
        chosen[alert.kind, episode.key, alert.rule if separate else ""] = episode
    found = (
        restate(each) or _if_ended(each.alert, spells[each.alert.id], since, until)
        for each in chosen.values()
    )
    return sorted(found, key=by_stake)


def _if_ended(alert: Alert, spells: list[Episode], since: float, until: float) -> Alert:
    """Spread waste that has ended over the range, so an idle hour does not count as a month."""
    if alert.details.get("spare_devices"):  # the first release counted them in one window
        summary = _COULD_GO.sub("", alert.summary)
        alert = replace(alert, summary=summary, details=alert.details | {"spare_devices": None})
    if alert.kind == "cheaper_accelerator" and alert.state == "resolved":
        # Its size came from traffic that may have grown since.
        summary = (
            f"{alert.subject} would have cost {text.money(alert.money_per_month, alert.currency)} "
            f"a month less on {alert.details['target']}. That no longer holds; see fleetctl advise."
        )
        return replace(alert, summary=summary, details=alert.details | {"target_devices": None})
    if alert.kind != "low_utilization" or not alert.money_per_month:
        return alert
    if alert.state == "firing" or (alert.resolved_at or until) >= until:
        return alert
    wasted, counted = 0.0, since
    for spell in sorted(spells, key=lambda each: each.since):
        start, end = max(spell.since, counted), min(spell.alert.resolved_at or until, until)
        if end > start:
            wasted += (spell.alert.money_per_month or 0) * (end - start) / MONTH
            counted = end
    # Each spell is kept as it was at its worst.
    per_month = wasted / (until - since) * MONTH
    summary = (
        f"{alert.summary.partition(' At this rate')[0]} Spread over the range, that is "
        f"{text.money(per_month, alert.currency)} a month. It has ended, and wasted up to "
        f"{text.money(wasted, alert.currency)} in this range."
    )
    return replace(alert, summary=summary, money_per_month=per_month)
