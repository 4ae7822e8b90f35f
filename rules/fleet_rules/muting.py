"""Holding back notifications: silences, and alerts that make others redundant."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Self

from msgspec import Struct
from pydantic import Field, model_validator

from fleet_core.errors import InputError
from fleet_core.settings import Section
from fleet_rules.alerts import SEVERITIES, Alert
from fleet_rules.machine import Episode
from fleet_rules.selectors import ALERT_LABELS, Selector, check_labels, selects


def all_labels(alert: Alert) -> dict[str, str]:
    """Return what silences and inhibitions can select an alert by."""
    return alert.labels | {"rule": alert.rule, "kind": alert.kind, "severity": alert.severity}


def is_about_hardware(alert: Alert) -> bool:
    """Tell whether an alert is about a whole host or rack, which several teams may use."""
    return "workload" not in alert.labels and not alert.labels.keys().isdisjoint(("host", "rack"))


class Silence(Struct, frozen=True, kw_only=True):
    """A time in which the alerts that match send nothing new. Times are Unix seconds."""

    id: str
    match: dict[str, tuple[str, ...]]
    starts_at: float
    ends_at: float
    author: str = ""
    comment: str = ""
    # If its author is limited to teams: the hosts that they share. It mutes no alert about one of
    # those as a whole, or about any rack.
    shared_hosts: frozenset[str] | None = None

    def mutes(self, alert: Alert, now: float) -> bool:
        """A heartbeat is never muted, since its absence is a page."""
        if self.shared_hosts is not None and is_about_hardware(alert):
            host = alert.labels.get("host")
            if not host or host in self.shared_hosts:
                return False
        active = self.starts_at <= now < self.ends_at and alert.delivery != "heartbeat"
        return active and selects(self.match, all_labels(alert))


def parse_matchers(matchers: Iterable[str]) -> dict[str, list[str]]:
    """Return the selector in words such as `rack=r12`. A label given twice matches either value."""
    match: dict[str, list[str]] = {}
    for matcher in matchers:
        name, equals, pattern = matcher.partition("=")
        if not equals or name.endswith("!") or pattern.startswith("~"):
            raise InputError(
                f"{matcher!r} is not a matcher; write it like rack=r12 or 'host=gpu-*'"
            )
        match.setdefault(name.strip(), []).append(pattern.strip())
    return match


class Inhibition(Section):
    """While a `source` alert fires, `target` alerts with the same `equal` labels are not sent."""

    source: Selector = Field(min_length=1, description="The alerts that hold others back.")
    target: Selector = Field(min_length=1, description="The alerts that are held back.")
    equal: tuple[str, ...] = Field((), description="Labels that both must share.")

    @model_validator(mode="after")
    def _labels_exist(self) -> Self:
        check_labels((*self.source, *self.target, *self.equal), ALERT_LABELS)
        return self


# Where two alerts meet: one that emits a channel mutes those that hear it.
Channels = tuple[list[Hashable], list[Hashable]]


def _dark_channels(alert: Alert) -> Channels:
    """A dark fleet covers its sites, a site its racks, and a rack its hosts."""
    site, rack = alert.labels.get("site"), alert.labels.get("rack")
    nested: list[Hashable] = [("dark",), ("dark", site), ("dark", site, rack)]
    if alert.kind == "agent_silent":
        return [], nested
    if alert.kind != "hosts_dark":
        return [], []
    depth = ("fleet", "site", "rack").index(str(alert.details["per"]))
    return nested[depth : depth + 1] if alert.delivery == "page" else [], nested[:depth]


def _holder_channels(alert: Alert) -> Channels:
    """An alert that names a holder covers those about its workload's utilization."""
    if alert.kind not in ("held_idle", "low_utilization") or alert.details.get("cause") == "hang":
        return [], []
    place = tuple(map(alert.labels.get, ("site", "team", "workload", "namespace")))
    if alert.kind == "low_utilization":
        return [], [(place, alert.delivery)]
    # A digest covers no page, unless the holder is allowed to idle.
    covered = "page" if alert.details["exempt_until"] else alert.delivery
    return [(place, way) for way in dict.fromkeys((covered, "digest"))], []


class Muter:
    """Knows which firing alerts are muted. Each change costs only the alerts that it affects."""

    def __init__(self, inhibitions: Sequence[Inhibition]) -> None:
        self.drained: frozenset[str] = frozenset()
        self._inhibitions = inhibitions
        self._channels: dict[Episode, Channels] = {}
        self._emitters: dict[Hashable, dict[Episode, None]] = defaultdict(dict)
        self._hearers: dict[Hashable, dict[Episode, None]] = defaultdict(dict)

    def add(self, episode: Episode, topic: str) -> list[Episode]:
        """Take an alert that has begun to fire. Return those that it may now mute."""
        emits, hears = self._channels[episode] = self._channels_of(episode, topic)
        for channel in emits:
            self._emitters[channel][episode] = None
        for channel in hears:
            self._hearers[channel][episode] = None
        return self._audience(emits)

    def remove(self, episode: Episode) -> list[Episode]:
        """Take an alert that has resolved. Return those that it may have muted."""
        emits, hears = self._channels.pop(episode, ([], []))
        for index, channels in ((self._emitters, emits), (self._hearers, hears)):
            for channel in channels:
                del index[channel][episode]
                if not index[channel]:
                    del index[channel]
        return self._audience(emits)

    def reason(self, episode: Episode, silences: Iterable[Silence], now: float) -> str:
        """Return what mutes a firing alert, or nothing."""
        for silence in silences:
            if silence.mutes(episode.alert, now):
                return f"silence {silence.id}"
        if until := episode.alert.details.get("exempt_until"):
            return f"its exemption until {until}"
        alert = episode.alert
        # A workload that still runs there is still someone's concern.
        about_host = alert.delivery == "page" and "workload" not in alert.labels
        if about_host and alert.labels.get("host") in self.drained:
            return "its host being drained"
        for channel in self._channels[episode][1]:
            for source in self._emitters.get(channel, ()):
                return f"{source.alert.rule} on {source.alert.subject}"
        return ""

    def _audience(self, channels: list[Hashable]) -> list[Episode]:
        return [episode for channel in channels for episode in self._hearers.get(channel, ())]

    def _channels_of(self, episode: Episode, topic: str) -> Channels:
        alert = episode.alert
        if alert.delivery == "heartbeat":
            return [], []
        dark, holder = _dark_channels(alert), _holder_channels(alert)
        emits, hears = dark[0] + holder[0], dark[1] + holder[1]
        # A graver alert about the same thing covers a lesser one, but a digest covers no page.
        covered = dict.fromkeys((alert.delivery, "digest"))
        lesser = SEVERITIES[: SEVERITIES.index(alert.severity)]
        emits += [(topic, episode.key, level, way) for level in lesser for way in covered]
        hears.append((topic, episode.key, alert.severity, alert.delivery))
        labels = all_labels(alert)
        for number, inhibition in enumerate(self._inhibitions):
            channel = (number, *(labels.get(name) for name in inhibition.equal))
            # One that matches both sides is only a source, or two such would mute each other.
            if selects(inhibition.source, labels):
                emits.append(channel)
            elif selects(inhibition.target, labels):
                hears.append(channel)
        return emits, hears
