"""What a set of rules would have fired, over a telemetry file or the stored history."""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fleet_collector.alerting import slow
from fleet_collector.ingest.files.merge import book_file
from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_collector.ledger import batches, periods
from fleet_collector.ledger.alerts import history, store
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.replay import past
from fleet_collector.replay.player import Replay
from fleet_collector.settings import CollectorSettings
from fleet_core.units import DAY, HOUR, MINUTE
from fleet_cost.tables import Tables
from fleet_rules.alerts import Alert
from fleet_rules.kinds.threshold import Threshold
from fleet_rules.metrics import IN_FACTS
from fleet_rules.rule import Rule, SlowRule
from fleet_rules.ruleset import RuleSet
from fleet_rules.subjects import Host, Identity, Part, RackMinute
from fleet_rules.windows import Totals

_WINDOW_KINDS = ("low_utilization", "rack_power")
_FILE_KINDS = (*_WINDOW_KINDS, "agent_silent", "hosts_dark", "unpriced_devices")
_FILE_METRICS = (*IN_FACTS, "host_watts")
_TICK = 10  # seconds of stored history between two evaluations


class RuleResult(Struct):
    """What one rule did. `fired` is None if the data lacks what the rule reads."""

    rule: str
    kind: str
    fired: int | None
    sent: int | None  # the rest were muted, or over before their group's message left


class Backtest(Struct):
    """What `fleetctl rules backtest` prints."""

    since: float
    until: float
    grain_seconds: float  # of the data; anything briefer was averaged away
    pages: int  # messages that would have paged someone, after grouping and inhibition
    rules: list[RuleResult]
    alerts: list[Alert]


def _replay(
    ruleset: RuleSet, tables: Tables, since: float, can: Callable[[Rule[Any]], bool]
) -> Replay:
    return Replay(RuleSet(tuple(filter(can, ruleset.rules)), ruleset.options), tables, since)


def _result(ruleset: RuleSet, replay: Replay, since: float, until: float, grain: float) -> Backtest:
    replay.finish()
    episodes = replay.episodes()
    rules = []
    for rule in ruleset.rules:
        own = [episode for episode in episodes if episode.alert.rule == rule.name]
        counts = (len(own), sum(episode in replay.told for episode in own))
        ran = rule.name in replay.engine.machine.episodes
        rules.append(RuleResult(rule.name, rule.kind, *(counts if ran else (None, None))))
    alerts = [replace(e.alert, muted_by="") if e in replay.told else e.alert for e in episodes]
    return Backtest(since, until, grain, replay.pages, rules, alerts)


def over_file(
    ruleset: RuleSet, tables: Tables, telemetry: Telemetry, since: float, until: float
) -> Backtest:
    """Import a file into a ledger of its own, and replay its facts in a range."""

    def can(rule: Rule[Any]) -> bool:
        if isinstance(rule, Threshold):
            return rule.metric in _FILE_METRICS or rule.metric.endswith("_per_second")
        return rule.kind in _FILE_KINDS

    now = since = max(since, telemetry.since)
    until = max(since, min(until, telemetry.until))
    replay = _replay(ruleset, tables, since, can)
    tick = max(_TICK, telemetry.interval_ms / 1000)
    with Ledger.copy(None) as ledger:
        batch = batches.begin(ledger, telemetry.name, telemetry.format, tables.terms)
        book_file(telemetry, ledger, batch)
        batches.finish(ledger, batch)
        for end, hosts in past.imported(ledger, since, until):
            # The clock runs on through a gap, for the rules about silence.
            silent_until = min(end - 1.5 * tick, now + max(HOUR, 5 * tick))
            while now < silent_until:
                now += tick
                replay.step(now)
            replay.step(now := max(now, end), hosts)
    return _result(ruleset, replay, since, until, telemetry.interval_ms / 1000)


def over_history(
    ruleset: RuleSet, settings: CollectorSettings, tables: Tables, since: float, until: float
) -> Backtest:
    """Replay the stored minutes, or the ledger's quarter hours if those do not reach back.

    Slow rules are asked once a day.
    """
    with store.reading(settings.state_dir) as db, Ledger.read(settings.state_dir) as ledger:
        first, last = periods.extent(ledger) or (until, until)
        since = min(max(since, first), until)
        until = max(since, min(until, last + 2 * MINUTE))
        fine = any(history.workload_minutes(db, since, since + 2 * PERIOD))
        if not fine:
            ruleset = RuleSet(tuple(map(past.for_means, ruleset.rules)), ruleset.options)
        replay = _replay(
            ruleset, tables, since, lambda r: r.kind in _WINDOW_KINDS or isinstance(r, SlowRule)
        )
        days = [until - day * DAY for day in range(math.ceil((until - since) / DAY))]

        def ask_until(time: float) -> None:
            while days and days[-1] < time:
                now = days.pop()
                for rule in (rule for rule in ruleset.rules if isinstance(rule, SlowRule)):
                    asked = slow.SlowQuery(rule, ledger, tables, settings, now - rule.window, now)
                    replay.engine.judge_all(rule.scope, slow.answer(asked).subjects, now)
                replay.step(now)

        if fine:
            stored = _Stored(db, replay)
            for _, group in groupby(stored.rows(since, until), key=lambda row: row[0] // _TICK):
                rows = list(group)
                ask_until(rows[0][0])
                stored.show(rows)
        else:
            for end, hosts in past.quarter_hours(ledger, since, until):
                ask_until(end)
                replay.step(end, hosts)
        ask_until(math.inf)
    return _result(ruleset, replay, since, until, MINUTE if fine else PERIOD)


_Row = tuple[float, int, RackMinute | tuple[float, Totals]]


class _Stored:
    """Shows stored minutes to the rules. Each subject gets one host that stands for all its own."""

    def __init__(self, db: store.AlertsDb, replay: Replay) -> None:
        self._db = db
        self._replay = replay
        self._subjects = history.subjects(db, "workload") | history.subjects(db, "rack")
        self._parts: dict[int, Part] = {}

    def rows(self, since: float, until: float) -> Iterator[_Row]:
        workloads: Iterator[_Row] = history.workload_minutes(self._db, since, until)
        racks = ((row.time, n, row) for n, row in history.rack_minutes(self._db, since, until))
        merged = heapq.merge(workloads, racks, key=lambda row: row[0])
        return (row for row in merged if row[1] in self._subjects)

    def show(self, rows: list[_Row]) -> None:
        now = rows[-1][0]
        for time, number, row in rows:
            if isinstance(row, RackMinute):
                self._rack(number, row, now)
            else:
                self._workload(number, time, *row)
        self._replay.step(now)

    def _workload(self, number: int, time: float, peak: float, totals: Totals) -> None:
        fleet = self._replay.engine.fleet
        if (part := self._parts.get(number)) is None:
            key, labels = self._subjects[number]
            workload = fleet.workload(key, time - totals.seconds)
            part = self._parts[number] = Part(key, Identity(*[""] * 6), Host(""), workload)
            workload.own_labels, workload.parts = labels, {part}
        part.size = totals.device_s / (totals.seconds or MINUTE)
        fleet.book(part, totals, peak, time)

    def _rack(self, number: int, row: RackMinute, now: float) -> None:
        engine, labels = self._replay.engine, self._subjects[number][1]
        rack = engine.fleet.rack(labels.get("site", ""), labels["rack"])
        host = Host("", team=labels.get("team", ""), device_count=1)
        if row.device_s:
            host.throttled = row.throttled_s / row.device_s
            host.thermal = row.thermal_s / row.device_s
        rack.hosts = {host}
        rack.watts, rack.source, rack.blind = row.watts, row.source, row.silent_hosts > 0
        engine.judge("rack", rack, now)
