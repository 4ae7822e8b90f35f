"""Deciding what people hear and when: muting, grouping, reminders and closing."""

import math
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from fleet_core.units import HOUR, MINUTE
from fleet_rules.machine import Episode, Machine
from fleet_rules.muting import Muter, Silence
from fleet_rules.ruleset import RuleSet

_REMIND_SECONDS = 5


class GroupUpdate(NamedTuple):
    """One message: alerts of one group that are all firing, or all resolved."""

    group: str
    episodes: list[Episode]


class Pager:
    """Follows a machine's episodes. Nothing counts as told until `sent` confirms it."""

    def __init__(self, ruleset: RuleSet, machine: Machine, silences: Sequence[Silence]) -> None:
        self._options = ruleset.options
        self._topics = {rule.name: rule.topic for rule in ruleset.rules}
        self._machine = machine
        self._muter = Muter(ruleset.options.inhibit)
        self._firing: dict[Episode, None] = {}
        self._silences = silences
        self._next_edge = 0.0  # when a silence next starts or ends
        self._held: dict[Episode, None] = {}  # no longer muted, but already on their way out
        self._waiting: dict[str, dict[Episode, None]] = {}
        self._due: dict[str, float] = {}
        self._last_sent: dict[str, float] = {}
        self._reminded = 0.0

    def silence(self, silences: Sequence[Silence]) -> None:
        """Replace the silences."""
        self._silences, self._next_edge = silences, 0.0

    def drain(self, hosts: Set[str]) -> None:
        """Replace the hosts that are drained or cordoned."""
        if hosts != self._muter.drained and not self._options.page_drained:
            self._muter.drained, self._next_edge = frozenset(hosts), 0.0

    def closing(self) -> list[Episode]:
        """Return the resolved episodes that receivers have yet to hear of."""
        waiting = (episode for group in self._waiting.values() for episode in group)
        return [episode for episode in waiting if episode.alert.state == "resolved"]

    def follow(self, episodes: Iterable[Episode], now: float) -> None:
        """Take the episodes that have changed."""
        affected: list[Episode] = []
        for episode in episodes:
            state = episode.alert.state
            if state == "resolved":
                self._firing.pop(episode, None)
                self._held.pop(episode, None)
                affected += self._muter.remove(episode)
                # Whatever mutes it now, what was opened must be closed.
                self._queue(episode, now, wanted=episode.told_at is not None)
            elif state == "firing" and episode not in self._firing:
                self._firing[episode] = None
                affected += [episode, *self._muter.add(episode, self._topics[episode.alert.rule])]
            elif episode in self._held:
                affected.append(episode)
        if now >= self._next_edge:
            edges = (edge for each in self._silences for edge in (each.starts_at, each.ends_at))
            self._next_edge = min((edge for edge in edges if edge > now), default=math.inf)
            affected = list(self._firing)
        for episode in dict.fromkeys(affected):
            if episode in self._firing:
                self._review(episode, now)

    def due(self, now: float) -> list[GroupUpdate]:
        """Return the messages to send now. Closings come first, since an id may fire again."""
        if abs(now - self._reminded) >= _REMIND_SECONDS:
            self._reminded = now
            self._remind(now)
            self._tidy(now)
        batches = []
        for group in [group for group, time in self._due.items() if time <= now]:
            for state in ("resolved", "firing"):
                if episodes := [e for e in self._waiting[group] if e.alert.state == state]:
                    batches.append(GroupUpdate(group, episodes))
        return batches

    def sent(self, batches: Iterable[GroupUpdate], now: float) -> None:
        """Note that messages are safely queued."""
        for group, episodes in batches:
            self._waiting.pop(group, None)
            self._due.pop(group, None)
            if episodes[0].alert.state == "firing":  # a closing delays no page
                self._last_sent[group] = now
            for episode in episodes:
                episode.told_at = told_at(episode, now)

    def _review(self, episode: Episode, now: float) -> None:
        reason = self._muter.reason(episode, self._silences, now)
        self._held.pop(episode, None)
        if not reason and episode.alert.muted_by and episode.clear_since is not None:
            self._held[episode] = None
            return
        news = reason != episode.alert.muted_by
        if news:
            episode.alert = replace(episode.alert, muted_by=reason)
            self._machine.changed[episode] = None
        if episode.told_at is not None and episode.alert.delivery == "digest":
            if news:  # so that the next digest leaves it out, or takes it back
                self._queue(episode, now, wanted=True)
        elif reason or episode.told_at is None:
            self._queue(episode, now, wanted=not reason)

    def _queue(self, episode: Episode, now: float, *, wanted: bool) -> None:
        alert, options = episode.alert, self._options
        group = alert.group
        if not wanted:
            waiting = self._waiting.get(group, {})
            waiting.pop(episode, None)
            if not waiting:
                self._waiting.pop(group, None)
                self._due.pop(group, None)
            return
        due = now + (0 if alert.delivery == "heartbeat" else options.group_wait)
        if alert.state == "firing" and alert.delivery == "page":
            due = max(due, self._last_sent.get(group, -math.inf) + options.group_interval)
        self._waiting.setdefault(group, {})[episode] = None
        self._due[group] = min(due, self._due.get(group, math.inf))

    def _remind(self, now: float) -> None:
        """Repeat the heartbeat, refresh the digest's figures, and remind of pages if asked to."""
        options = self._options
        every = {"heartbeat": MINUTE, "digest": HOUR, "page": options.repeat_interval or math.inf}
        for episode in self._firing:
            alert, told = episode.alert, episode.told_at
            if told is not None and abs(now - told) >= every[alert.delivery] and not alert.muted_by:
                self._queue(episode, now, wanted=True)

    def _tidy(self, now: float) -> None:
        """Forget old messages, and make sure that a step back of the clock delays no new one."""
        interval, wait = self._options.group_interval, self._options.group_wait
        self._last_sent = {g: t for g, t in self._last_sent.items() if now - interval < t <= now}
        self._due = {group: min(due, now + max(interval, wait)) for group, due in self._due.items()}


def told_at(episode: Episode, now: float) -> float | None:
    """Return what `told_at` becomes once an episode is sent: a closed one is open nowhere."""
    return now if episode.alert.state == "firing" else None
