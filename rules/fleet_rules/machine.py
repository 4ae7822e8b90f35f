"""The alert state machine: pending, firing and resolved, for every kind of rule."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Rule, Subject

# Seconds between two descriptions of one alert. Verdicts are cheap and sentences are not.
REFRESH = 60.0


class Episode(Struct, eq=False):
    """An alert from the moment it is pending, with what the machine remembers about it."""

    key: str  # the subject's
    signature: str  # the rule's, when the episode began
    alert: Alert
    worst: Finding  # what history keeps, since the last description is of its recovery
    since: float  # the start of the data that it rests on
    described_at: float
    held_at: float = 0.0  # the last verdict against it; stored only with some other change
    clear_since: float | None = None
    told_at: float | None = None  # when receivers last heard that it fires


def _stake(finding: Finding) -> tuple[float, float]:
    return (finding.money_per_month or 0, finding.watts or 0)


def alert_of(
    rule: Rule[Any], subject: Subject, finding: Finding, currency: str, now: float
) -> Alert:
    """Return the pending alert that carries a rule's finding."""
    labels = {name: value for name, value in {**subject.labels, **rule.labels}.items() if value}
    return Alert(
        **asdict(finding),
        id=hashlib.sha256(f"{rule.name}\0{subject.key}".encode()).hexdigest()[:16],
        rule=rule.name,
        kind=rule.kind,
        severity=rule.severity,
        labels=labels,
        state="pending",
        started_at=now,
        delivery=rule.delivery,
        group=" ".join([rule.name, *(f"{n}={labels[n]}" for n in rule.group_by if n in labels)]),
        currency=currency,
        runbook=rule.runbook or rule.kind,
        dashboard=rule.dashboard,
    )


class Machine:
    """Turns verdicts into alerts. `changed` collects the episodes that its owner should store."""

    def __init__(self, currency: str, on_error: Callable[[str, Exception], None]) -> None:
        self.currency = currency
        self.episodes: dict[str, dict[str, Episode]] = {}  # by rule name and subject key
        self.changed: dict[Episode, None] = {}
        self._on_error = on_error

    def adopt(self, rules: Iterable[Rule[Any]], episodes: Iterable[Episode], now: float) -> None:
        """Carry episodes over to a set of rules, and end those that no rule continues."""
        signatures = {rule.name: rule.signature for rule in rules}
        carried = list(episodes)
        self.episodes = {name: {} for name in signatures}
        for episode in carried:
            if signatures.get(episode.alert.rule) == episode.signature:
                self.episodes[episode.alert.rule][episode.key] = episode
            else:
                self._close(episode, now)

    def open(self) -> list[Episode]:
        """Return the episodes that are pending or firing."""
        return [episode for each in self.episodes.values() for episode in each.values()]

    def step(self, rule: Rule[Any], subject: Subject, now: float) -> None:
        """Judge one subject. A rule that fails gives no verdict, and stops no other."""
        episode = self.episodes[rule.name].get(subject.key)
        try:
            if (rule.match or rule.ignore) and not rule.covers(subject.labels):
                self.end(rule, subject.key, now)
                return
            firing = episode.alert if episode and episode.alert.state == "firing" else None
            verdict = rule.judge(subject, firing)
            if verdict:
                self._holds(rule, subject, episode or self._begin(rule, subject, now), now)
            elif episode and verdict is None:
                self.doubt(rule, subject.key, now)
            elif episode:
                self._clears(rule, episode, now)
        except Exception as error:
            self._on_error(rule.name, error)

    def step_all(self, rule: Rule[Any], subjects: Iterable[Subject], now: float) -> None:
        """Judge all of a rule's subjects. The condition is clear for any that is left out."""
        absent = dict(self.episodes[rule.name])
        for subject in subjects:
            absent.pop(subject.key, None)
            self.step(rule, subject, now)
        for episode in absent.values():
            self._clears(rule, episode, now)

    def record(self, rule: Rule[Any], subject: Subject, time: float) -> None:
        """Keep a condition that held at a time in the past, as an alert that was never sent."""
        if rule.judge(subject, None) and rule.covers(subject.labels):
            episode = self._episode(rule, subject, time)
            episode.alert = replace(episode.alert, fired_at=time, muted_by="its late arrival")
            self._close(episode, time)

    def doubt(self, rule: Rule[Any], key: str, now: float) -> None:
        """Take missing data: a firing alert stays, and `for` and `keep_firing_for` start over."""
        episode = self.episodes[rule.name].get(key)
        if episode and episode.alert.state == "pending":
            self.end(rule, key, now)
        elif episode and episode.clear_since is not None:
            episode.clear_since = None
            self.changed[episode] = None

    def end(self, rule: Rule[Any], key: str, now: float) -> None:
        """Close a subject's alert at once, if it has one."""
        if episode := self.episodes[rule.name].pop(key, None):
            self._close(episode, now)

    def _begin(self, rule: Rule[Any], subject: Subject, now: float) -> Episode:
        episode = self.episodes[rule.name][subject.key] = self._episode(rule, subject, now)
        self.changed[episode] = None
        return episode

    def _episode(self, rule: Rule[Any], subject: Subject, now: float) -> Episode:
        finding = rule.describe(subject, self.currency)
        alert = alert_of(rule, subject, finding, self.currency, now)
        return Episode(subject.key, rule.signature, alert, finding, now - rule.reach, now)

    def _holds(self, rule: Rule[Any], subject: Subject, episode: Episode, now: float) -> None:
        alert = episode.alert
        if now < alert.started_at and alert.state == "pending":  # the clock has stepped back
            self.end(rule, episode.key, now)
            return
        fires = alert.state == "pending" and now - alert.started_at >= rule.for_
        returns = episode.clear_since is not None
        episode.held_at = now
        # A long window's figures move slowly.
        refresh = max(REFRESH, min(rule.reach / 4, 15 * REFRESH)) if alert.fired_at else REFRESH
        if not (fires or returns or abs(now - episode.described_at) >= refresh):
            return
        if fires:
            alert = replace(alert, state="firing", fired_at=now)
        if now != episode.described_at or returns:
            finding = rule.describe(subject, self.currency)
            alert = replace(alert, **asdict(finding))
            episode.worst = max(finding, episode.worst, key=_stake)
        episode.alert, episode.described_at, episode.clear_since = alert, now, None
        self.changed[episode] = None

    def _clears(self, rule: Rule[Any], episode: Episode, now: float) -> None:
        if episode.clear_since is None:
            episode.clear_since = now
            self.changed[episode] = None
        if (
            episode.alert.state == "pending"
            or abs(now - episode.clear_since) >= rule.keep_firing_for
        ):
            self.end(rule, episode.key, now)

    def _close(self, episode: Episode, now: float) -> None:
        end = max(now, episode.alert.fired_at or now)
        worst = asdict(episode.worst)
        episode.alert = replace(episode.alert, **worst, state="resolved", resolved_at=end)
        self.changed[episode] = None
