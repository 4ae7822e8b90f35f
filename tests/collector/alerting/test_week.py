"""A simulated week with the shipped rules: every planted fault is found, and nothing else."""

from itertools import groupby

import pytest

from fleet_collector.alerting.queries import findings
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ingest.agents.slicing import series_of, slice_sample
from fleet_collector.ingest.readings import Reading, Slice
from fleet_collector.replay.player import Replay
from fleet_core.units import DAY, HOUR, MINUTE
from fleet_cost.facts import add_up
from fleet_cost.tables import load_tables
from fleet_cost.tariffs import Tariffs
from fleet_rules.ruleset import load_rules
from fleetctl.simulator import build_fleet, samples, write_tables
from fleetctl.simulator.running import Clock, feed
from tests.collector.alerting.support import START, Collector

END = START + 7 * DAY
RULES = {
    "hang": "WorkloadHung",
    "latency": "SlowFirstToken",
    "silent_host": "AgentSilent",
    "xid": "HardwareError",
    "lost_gpu": "DeviceLost",
    "rack_power": "RackAtBudget",
    "low_utilization": "WorkloadIdle",
    "cheaper_accelerator": "CheaperAccelerator",
}


def taking(replay, tariffs, due):
    """Hand samples to the rules as intake would, at the moment when a step takes its facts."""
    for origin, sample in due:
        time = sample.start_ms / 1000
        parts = slice_sample(origin, sample, [0] * (len(sample.devices) + 1), str)
        slices = [Slice(s, tariffs.of(s, time), add_up(f), *rest) for s, f, *rest in parts]
        place = tariffs.of(series_of(origin, sample), time).account
        replay.watch.take(Reading(origin, place, sample, slices), sample.end_ms / 1000)
    yield from ()


def replay_week(fleet, folder):
    """Run every rule but those that read the ledger, which is most of the cost of a week."""
    tables = load_tables(**write_tables(fleet, folder))
    replay, tariffs = Replay(load_rules(None), tables, START), Tariffs(tables.terms)
    for end_ms, due in groupby(samples(fleet, START, END, 15 * MINUTE), lambda s: s[1].end_ms):
        replay.step(end_ms / 1000, taking(replay, tariffs, due))
    replay.finish()
    return replay


def whole_week(fleet, folder):
    tables = {name: path.read_text() for name, path in write_tables(fleet, folder).items()}
    c = Collector(folder, **tables)
    c.pipeline.close()
    clock = Clock(START)
    with Pipeline(c.settings, clock) as pipeline:
        feed(pipeline, clock, fleet, END, 15 * MINUTE)
        assert not pipeline.alerting.counters.get("rule_errors")
    return c


def check(alerts, planted):
    assert sorted((a.rule, a.subject) for a in alerts) == sorted(
        (RULES[case.kind], case.subject) for case in planted
    )
    by_rule = {alert.rule: alert for alert in alerts}
    for case in planted:
        alert = by_rule[RULES[case.kind]]
        assert alert.labels["team"]
        assert alert.money_per_month or alert.watts
        if case.since:
            assert case.since <= alert.fired_at <= case.since + HOUR + 15 * MINUTE
            assert alert.resolved_at <= case.until + HOUR + 15 * MINUTE


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_each_planted_fault_is_sent_once_and_closes_by_itself(tmp_path, seed):
    fleet = build_fleet(seed, faults_during=(START, END))
    replay = replay_week(fleet, tmp_path)
    sent = [episode.alert for episode in replay.told if episode.alert.kind != "heartbeat"]
    check(sent, [case for case in fleet.planted if case.kind != "cheaper_accelerator"])
    assert replay.pages == 6


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_a_healthy_fleet_fires_nothing(tmp_path, seed):
    replay = replay_week(build_fleet(seed, healthy=True), tmp_path)
    assert [episode.alert.rule for episode in replay.episodes()] == ["Heartbeat"]


def test_the_whole_collector_finds_what_was_planted_and_nothing_else(tmp_path):
    fleet = build_fleet(1, faults_during=(START, END))
    c = whole_week(fleet, tmp_path)
    check([alert for alert in c.history() if not alert.muted_by], fleet.planted)
    assert [state for state, *_ in c.told()].count("firing") == 6
    assert len(findings(c.state_dir, START, END)) == len(fleet.planted)
