"""Alerting: the rules, their store and their delivery, as the collector's pipeline holds them."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from fleet_collector.alerting import slow
from fleet_collector.alerting.points import InfluxPoint, alert_point, rack_point
from fleet_collector.alerting.rules import checked_rules
from fleet_collector.alerting.watch import Watch
from fleet_collector.ingest.readings import HostUsage, Reading
from fleet_collector.ledger import periods
from fleet_collector.ledger.alerts import history, store
from fleet_collector.ledger.files import StorageError
from fleet_collector.ledger.store import Ledger
from fleet_collector.notify.dispatcher import Dispatcher
from fleet_collector.settings import CollectorSettings
from fleet_core.database import transaction
from fleet_core.errors import InputError
from fleet_core.logs import Throttle, get_logger
from fleet_core.messages import Presence
from fleet_core.topics import Origin
from fleet_core.units import MINUTE
from fleet_cost.tables import Tables
from fleet_rules.engine import Engine
from fleet_rules.health import Health
from fleet_rules.machine import Episode
from fleet_rules.paging import GroupUpdate, Pager, told_at
from fleet_rules.rule import SlowRule
from fleet_rules.ruleset import RuleSet
from fleet_rules.schedule import Schedule
from fleet_rules.troubles import Troubles

log = get_logger(__name__)

_FLUSH_SECONDS = 5
_HOSTS_SECONDS = 30 * MINUTE
_MAX_POINTS = 100_000
# A longer pause between two evaluations of a live collector is a freeze or a step of its clock.
_PAUSE = 20
# A pending alert that was last seen longer ago than this starts over after a restart.
_OUTAGE_TOLERANCE = 10 * MINUTE


class Alerting:
    """Everything but `run` happens on the caller's thread, at the time that `clock` gives."""

    def __init__(
        self,
        settings: CollectorSettings,
        tables: Tables,
        ledger: Ledger,
        clock: Callable[[], float],
    ) -> None:
        ruleset = checked_rules(settings, tables, ledger)
        self._settings, self._tables, self._ledger, self._clock = settings, tables, ledger, clock
        self._counts: Counter[str] = Counter()
        self._complaints = Throttle()
        self._troubles = Troubles()
        self._points: deque[InfluxPoint] = deque(maxlen=_MAX_POINTS)
        self._announced: set[Episode] = set()
        self._live = False
        self._db = store.connect(settings.state_dir)
        self._dispatcher = Dispatcher(self._db, settings.notify, settings.links, clock)
        self._history = history.History(self._db)
        self._engine = Engine(tables.rack_budget, tables.terms.currency, self._rule_failed)
        self._watch = Watch(self._engine, tables.catalogue)
        now = self._evaluated = self._flushed = self._hosts_saved = self._checked = clock()
        self._data_version = 0
        self._engine.listening_since = now
        self._restore(ruleset, now)

    @property
    def counters(self) -> dict[str, int]:
        """What has happened since the collector started."""
        return {**self._counts, "backlog_samples_skipped": self._watch.backlog}

    @property
    def rules_error(self) -> str:
        """Why the rules file was refused at the last reload, or nothing."""
        return self._troubles.rules_error

    def observe(self, readings: list[Reading]) -> None:
        """Take one commit's samples."""
        now, take = self._clock(), self._watch.take
        for reading in readings:
            take(reading, now)

    def show(self, usages: list[HostUsage]) -> None:
        """Take what hosts without agents have just done."""
        with self.containing_errors():
            for usage in usages:
                self._watch.show(usage, self._clock())

    def presence(self, origin: Origin, presence: Presence) -> None:
        """Take word that an agent connected, stopped or was lost."""
        self._watch.presence(origin.host, presence, self._clock())

    def set_health(self, health: Health) -> None:
        """Take the collector's own condition. While it cannot hear, no host counts as silent."""
        now, engine = self._clock(), self._engine
        self._troubles.take(health, now)
        engine.certificates = health.certificates
        if health.broker_down_since is not None or health.prometheus_error or health.ledger_error:
            engine.listening_since = None
        elif engine.listening_since is None:
            engine.listening_since = now

    def retire(self, hosts: Iterable[str]) -> None:
        """Forget hosts, which closes their alerts at the next evaluation."""
        for name in hosts:
            self._engine.fleet.retire(name)

    def evaluate(self) -> None:
        """Run the rules that are due, store what changed, and queue what people should hear."""
        now, engine = self._clock(), self._engine
        if self._live and abs(now - self._evaluated) > _PAUSE and engine.listening_since:
            engine.listening_since = now
        self._evaluated = now
        racks = list(engine.fleet.touched_racks)
        self._history.note_workloads(engine.evaluate(now))
        rows = self._history.note_racks(racks, now)
        if racks and (paged := self._paged_racks()):
            # Whoever is paged looks at `fleetctl racks`, which must not be a minute behind.
            rows += self._history.note_racks([r for r in racks if r.key in paged], now, due=1e-3)
        self._add_points(rack_point(*row) for row in rows)
        if abs(now - self._checked) >= 1:
            self._checked = now
            self._check_each_second(now)
        self._commit(now)

    def settle(self) -> None:
        """Run the slow rules and write everything, as before a report on simulated time."""
        self.evaluate()
        now = self._clock()
        for rule in self._schedule.rules:
            self._judge_slow(rule, self._ask(rule, now))
        self._flush(now)

    def reload(self, tables: Tables) -> None:
        """Take new tables, and read the rules again. A bad file leaves the old rules running."""
        now, engine = self._clock(), self._engine
        self._tables = tables
        engine.fleet.set_budgets(tables.rack_budget)
        self._watch.use(tables.catalogue)
        try:
            ruleset = checked_rules(self._settings, tables, self._ledger)
        except InputError as error:
            self._troubles.rules_error = str(error)
            self._counts["failed_reloads"] += 1
            log.error("rules not reloaded; the old ones still run", error=str(error))
            return
        self._troubles.rules_error = ""
        self._flush(now)
        lengths = engine.fleet.lengths
        self._use(ruleset, [*engine.machine.open(), *self._pager.closing()], now)
        history.refill(self._db, engine.fleet, set(engine.fleet.lengths) - set(lengths), now)
        self._warn_of_dropped_rules()
        log.info("rules reloaded", rules=len(ruleset.rules))

    @contextlib.contextmanager
    def containing_errors(self) -> Iterator[None]:
        """Report an exception in the block as trouble with the rules, and carry on."""
        try:
            yield
        except Exception as error:
            self._rule_failed("evaluation", error)

    def drain_points(self) -> list[InfluxPoint]:
        """Return the points for InfluxDB that have gathered since the last call."""
        points = list(self._points)
        self._points.clear()
        return points

    async def run(self) -> None:
        """Deliver notifications, and run slow rules in a thread, until cancelled."""
        self._live = True
        self._warn_of_dropped_rules()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._dispatcher.run())
                while True:
                    await asyncio.sleep(1)
                    for rule in self._schedule.due(self._clock()):
                        asking = asyncio.to_thread(self._ask, rule, self._clock(), threaded=True)
                        self._judge_slow(rule, await asking)
        finally:
            self._live = False

    def close(self) -> None:
        """Write everything, and close the store."""
        try:
            self._flush(self._clock())
        finally:
            self._db.close()

    def _restore(self, ruleset: RuleSet, now: float) -> None:
        engine, db = self._engine, self._db
        episodes = store.unfinished_episodes(db)
        self._announced = {each for each in episodes if each.alert.state == "firing"}
        self._use(ruleset, episodes, now)
        store.load_hosts(db, engine.fleet, now)
        history.refill(db, engine.fleet, engine.fleet.lengths, now)
        history.recall_peaks(db, engine.fleet.racks, now)
        engine.resume(now - _OUTAGE_TOLERANCE, now)

    def _use(self, ruleset: RuleSet, episodes: list[Episode], now: float) -> None:
        engine = self._engine
        engine.use(ruleset, [each for each in episodes if each.alert.state != "resolved"], now)
        self._ruleset = ruleset
        self._schedule = Schedule(ruleset.rules, now)
        self._pager = Pager(ruleset, engine.machine, store.read_silences(self._db, now))
        self._pager.follow(episodes, now)

    def _warn_of_dropped_rules(self) -> None:
        if warning := self._ruleset.warning(self._settings.rules):
            log.warning(warning)

    def _paged_racks(self) -> set[str]:
        """Return the keys of the racks whose alerts have just begun to fire."""
        fresh = (each for each in self._engine.machine.changed if each.alert.kind == "rack_power")
        return {e.key for e in fresh if e.alert.state == "firing" and e not in self._announced}

    def _check_each_second(self, now: float) -> None:
        """Do what needs no sample: silences, the collector's health and, inline, slow rules."""
        if (version := store.outside_changes(self._db)) != self._data_version:
            self._data_version = version
            self._pager.silence(store.read_silences(self._db, now))
        receivers = self._dispatcher.status() if self._settings.notify else []
        queues = [(each.name, each.queued, each.error) for each in receivers]
        troubles = self._troubles.subjects(queues, self._engine.fleet.hosts.values(), now)
        self._engine.judge_all("collector", troubles, now)
        if not self._live:
            for rule in self._schedule.due(now, sparingly=True):
                self._judge_slow(rule, self._ask(rule, now))

    def _ask(
        self, rule: SlowRule[Any], now: float, *, threaded: bool = False
    ) -> slow.SlowResult | None:
        """Return a slow rule's subjects, or None if that fails. A thread opens its own ledger."""
        settings = self._settings
        try:
            with (
                Ledger.read(settings.state_dir, self._clock)
                if threaded
                else contextlib.nullcontext(self._ledger)
            ) as ledger:
                asked = (rule, ledger, self._tables, settings, now - rule.window, now)
                return slow.answer(slow.SlowQuery(*asked))
        except Exception as error:
            self._rule_failed(rule.name, error)
            return None

    def _judge_slow(self, rule: SlowRule[Any], answer: slow.SlowResult | None) -> None:
        # A reload may have replaced the rule while its answer was being worked out.
        if answer is not None and rule in self._schedule.rules:
            self._engine.judge_all(rule.scope, answer.subjects, self._clock())
            self._add_points(answer.points)

    def _rule_failed(self, rule: str, error: Exception) -> None:
        self._counts["rule_errors"] += 1
        self._troubles.rule_failed(rule, error, self._clock())
        if self._complaints.allows(rule):
            log.error("rule failed", rule=rule, exc_info=error)

    def _flush(self, now: float) -> None:
        fleet = self._engine.fleet
        self._history.note_workloads(fleet.workloads.values(), due=1e-3)
        self._history.note_racks(fleet.racks.values(), now, due=1e-3)
        self._flushed = self._hosts_saved = -1e18
        self._commit(now)

    def _commit(self, now: float) -> None:
        """Store changes with the messages that they call for, so a crash keeps both or none."""
        changed, fleet = self._engine.machine.changed, self._engine.fleet
        self._pager.drain(fleet.drained)
        self._pager.follow(list(changed), now)
        batches = self._pager.due(now)
        news = self._announce(changed, now)
        if not (batches or news or abs(now - self._flushed) >= _FLUSH_SECONDS):
            return
        self._flushed = now
        if abs(now - self._hosts_saved) >= _HOSTS_SECONDS:
            self._hosts_saved = now
            fleet.unsaved.update(fleet.hosts)
        if not (batches or changed or fleet.unsaved or self._history):
            return
        rows = len(self._history)
        try:
            self._write(batches, now)
        except StorageError as error:
            # Alerts and hosts stay marked as changed, and are tried again.
            self._history.abandon()
            self._counts["history_rows_dropped"] += rows
            self._troubles.store_error = f"{store.FILE}: {error}"
            if self._complaints.allows(store.FILE):
                log.error("cannot store alerts", error=str(error))
            return
        self._troubles.store_error = ""
        self._pager.sent(batches, now)
        changed.clear()
        fleet.unsaved.clear()

    def _write(self, batches: list[GroupUpdate], now: float) -> None:
        db, fleet = self._db, self._engine.fleet
        with transaction(db):
            store.save_episodes(db, self._engine.machine.changed)
            for group, episodes in batches:
                self._dispatcher.enqueue(group, [each.alert for each in episodes], now)
                store.save_episodes(db, [replace(e, told_at=told_at(e, now)) for e in episodes])
            store.save_hosts(db, fleet, fleet.unsaved)
            self._history.write(now)
            if self._history.claim_pruning(now):
                aged_to = periods.deletion_time(self._ledger)
                self._history.prune(aged_to)
                store.prune_episodes(db, aged_to)

    def _announce(self, episodes: Iterable[Episode], now: float) -> bool:
        """Log and count the alerts that have just fired or resolved. Say whether any has."""
        news = []
        for episode in episodes:
            alert = episode.alert
            if alert.fired_at is not None and (alert.state == "firing") != (
                episode in self._announced
            ):
                self._announced ^= {episode}
                news.append(alert)
        for alert in news:
            if alert.delivery != "heartbeat":
                self._counts[f"alerts_{'fired' if alert.state == 'firing' else 'resolved'}"] += 1
                if self._live:
                    log.info(f"alert {alert.state}", rule=alert.rule, subject=alert.subject)
                self._add_points([alert_point(alert, now)])
        return bool(news)

    def _add_points(self, points: Iterable[InfluxPoint]) -> None:
        for point in points if self._settings.influxdb else ():
            if len(self._points) == _MAX_POINTS:
                self._counts["points_dropped"] += 1
            self._points.append(point)
