"""Running the window rules over the ledger's books, as after an import or a backlog.

Nobody is paged.
"""

import math
from collections import defaultdict

from msgspec.structs import replace

from fleet_collector.alerting import slow
from fleet_collector.alerting.findings import findings
from fleet_collector.alerting.rules import checked_rules
from fleet_collector.ledger import periods
from fleet_collector.ledger.alerts import history, store
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.replay import past
from fleet_collector.replay.excursions import excursions
from fleet_collector.replay.player import Replay
from fleet_collector.replay.screening import hosts_to_replay
from fleet_collector.settings import CollectorSettings
from fleet_cost.tables import Tables
from fleet_rules.alerts import Alert
from fleet_rules.kinds.low_utilization import LowUtilization
from fleet_rules.machine import Episode
from fleet_rules.rule import SlowRule, WindowRule
from fleet_rules.ruleset import RuleSet

_KINDS = ("low_utilization", "rack_power", "cheaper_accelerator")


def review(
    settings: CollectorSettings,
    tables: Tables,
    ledger: Ledger,
    since: float,
    until: float,
    *,
    keep: bool = True,
) -> list[Alert]:
    """Return what the rules find in a range, and `keep` it in place of any earlier review of it."""
    loaded = checked_rules(settings, tables, ledger)
    asked = since, until
    retire_after = max(settings.ledger.retire_after, 2 * PERIOD)
    rules = [past.for_means(rule) for rule in loaded.rules if rule.kind in _KINDS]
    with store.reading(settings.state_dir) as db:
        # Earlier findings that the range cuts through will be replaced.
        since, until = store.reviewed_extent(db, since, until)
    # Windows fill from what was booked before, so that short files add up to a long window.
    start = since - max((rule.window for rule in rules if isinstance(rule, WindowRule)), default=0)
    replay = Replay(RuleSet(tuple(rules), loaded.options), tables, start)
    minutes, end = [], until
    with ledger.reading():
        fine = excursions(loaded, tables, ledger, since, until, retire_after)
        idling = [rule for rule in rules if isinstance(rule, LowUtilization)]
        booked = periods.within(ledger, periods.floor(start), until)
        only = hosts_to_replay(ledger, tables.catalogue, idling, booked)
        for end, hosts in past.quarter_hours(ledger, start, until, only):
            replay.retire(end - retire_after)
            replay.step(end, hosts)
            racks = replay.engine.fleet.racks.values()
            minutes += [(r, fine.sharpen(r, row)) for r in racks if (row := r.close_minute(end))]
        for rule in rules:
            if isinstance(rule, SlowRule):
                question = slow.SlowQuery(
                    rule, ledger, tables, settings, until - rule.window, until
                )
                replay.engine.judge_all(rule.scope, slow.answer(question).subjects, until)
                for episode in replay.engine.machine.episodes[rule.name].values():
                    episode.since = question.since
    episodes = [episode for episode in replay.episodes() if episode.held_at > since]
    brief = _unseen(fine.episodes, episodes)
    for episode in episodes + brief:
        _finish(episode, since, end)
    if keep:
        with store.writing(settings.state_dir) as db:
            store.delete_reviewed(db, since, until)
            history.delete_filled_in(db, since, until)
            live = store.fired_episodes(db, "since", since, until)
            store.save_episodes(db, _untold(episodes + brief, live), reviewed=store.IN_BOOKS)
        history.fill_in_racks(settings.state_dir, [m for m in minutes if m[1].time > since], PERIOD)
    with ledger.reading():
        return findings(settings, tables, ledger, *asked, episodes + brief)


def _unseen(fine: list[Episode], known: list[Episode]) -> list[Episode]:
    """Return the episodes of imported facts that their quarter hours do not show."""
    spans = defaultdict(list)
    for each in known:
        spans[each.alert.id].append((each.since - PERIOD, each.held_at))
    return [
        each
        for each in fine
        if not any(
            start < each.held_at and each.since <= end for start, end in spans[each.alert.id]
        )
    ]


def _untold(found: list[Episode], live: list[Episode]) -> list[Episode]:
    """Return the episodes that no stored alert covers already."""
    spans = defaultdict(list)
    for each in live:
        spans[each.alert.id].append((each.since - PERIOD, (each.alert.resolved_at or math.inf)))
    return [
        each
        for each in found
        if not any(
            start <= each.since and each.held_at - PERIOD <= end
            for start, end in spans[each.alert.id]
        )
    ]


def _finish(episode: Episode, since: float, end: float) -> None:
    """End an episode where its data does. One that holds to the very end has not resolved."""
    alert = episode.alert
    lasts = alert.state == "firing" and episode.held_at >= end
    coarse = " Peaks are quarter-hour means." if alert.details.get("peak_busy_devices") else ""
    episode.alert = replace(
        alert,
        summary=alert.summary + coarse,
        state="firing" if lasts else "resolved",
        resolved_at=min(alert.resolved_at or episode.held_at, episode.held_at + PERIOD),
        details=alert.details | {"reviewed": True},
    )
    episode.since, episode.told_at = max(episode.since - PERIOD, since), None
