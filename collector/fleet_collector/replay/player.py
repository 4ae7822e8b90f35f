"""Running rules over data that is not live, with nothing stored and nobody told."""

from collections.abc import Iterable

from fleet_collector.alerting.watch import Watch
from fleet_collector.ingest.readings import HostUsage
from fleet_cost.tables import Tables
from fleet_rules.engine import Engine
from fleet_rules.machine import Episode
from fleet_rules.paging import Pager
from fleet_rules.ruleset import RuleSet


def _raise(rule: str, error: Exception) -> None:
    raise error


class Replay:
    """The collector's own engine and pager, on a clock that the caller moves."""

    def __init__(self, ruleset: RuleSet, tables: Tables, start: float) -> None:
        self.engine = Engine(tables.rack_budget, tables.terms.currency, _raise)
        self.engine.use(ruleset, (), start)
        self.engine.listening_since = start
        self.watch = Watch(self.engine, tables.catalogue)
        self.told: set[Episode] = set()  # those that receivers would have heard of
        self.pages = 0  # messages that would have opened or added to an incident
        self._pager = Pager(ruleset, self.engine.machine, ())
        self._fired: dict[Episode, None] = {}
        self._now = start
        self._longest_wait = max(ruleset.options.group_wait, ruleset.options.group_interval)

    def step(self, now: float, hosts: Iterable[HostUsage] = ()) -> None:
        """Move the clock to `now`, take what some hosts did, and evaluate."""
        self._send(now - 1e-6)
        for usage in hosts:
            self.watch.show(usage, now)
        self.engine.evaluate(now)
        self._follow(now)

    def retire(self, heard_before: float) -> None:
        """Forget the hosts that have left, so that their racks stop counting their last draw."""
        fleet = self.engine.fleet
        for host in [host for host in fleet.hosts.values() if host.heard < heard_before]:
            fleet.retire(host.key)

    def finish(self) -> None:
        """Send the messages that are still waiting for their group."""
        self._follow(self._now)
        self._send(self._now + self._longest_wait)

    def episodes(self) -> list[Episode]:
        """Return every episode that has fired, in that order."""
        self._follow(self._now)
        return list(self._fired)

    def _follow(self, now: float) -> None:
        self._now = now
        changed = self.engine.machine.changed
        self._pager.follow(list(changed), now)
        self._fired.update((each, None) for each in changed if each.alert.fired_at is not None)
        changed.clear()
        self._send(now)

    def _send(self, now: float) -> None:
        batches = self._pager.due(now)
        for _, episodes in batches:
            new = [e for e in episodes if e.alert.state == "firing" and e not in self.told]
            self.told.update(new)
            self.pages += any(episode.alert.delivery == "page" for episode in new)
        self._pager.sent(batches, now)
