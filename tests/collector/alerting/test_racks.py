"""Rack draw, its alerts and `racks`."""

import csv
import math
import random
from collections import defaultdict
from itertools import groupby

import pytest

from fleet_collector.alerting.racks import racks
from fleet_collector.ingest.readings import HostUsage, Slice
from fleet_collector.replay.player import Replay
from fleet_core.messages import Meter
from fleet_cost.tables import load_tables
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import Series, Usage
from fleet_rules.ruleset import load_rules
from tests.collector.alerting.support import AT_ONCE, START
from tests.support.processes import shared

RULE = AT_ONCE + "rules: [{kind: rack_power, above: 89%}]"
RACKS = "rack,budget_watts\nr1,10000\nr2,20000\nr3,9000\n"
LOADED = {"rack": "r1", "power_watts": 600, "power_limit_watts": 700}


def report(c, **options):
    c.alerting.settle()
    found = racks(c.state_dir, c.pipeline.tables, START, c.now + 1, **options)
    return {each.rack: each for each in found}


@pytest.mark.parametrize(
    ("meters", "source", "watts"),
    [
        ({"pdu_watts": 15000, "host_watts": 7000}, "pdu", 15000),
        ({"host_watts": 7000}, "bmc", 14000),
        ({}, "modelled", 2 * 8 * 600 / 0.6),
    ],
)
def test_draw_comes_from_the_best_source_and_scopes_are_never_added(
    collector, meters, source, watts
):
    c = collector(RULE, racks=RACKS)
    for name in "ab":
        c.add(name, **LOADED, **meters)
    c.run("10s")
    alert = c.only()
    assert (alert.details["source"], alert.watts) == (source, pytest.approx(watts))
    assert source.lower() in alert.summary.lower()


def test_two_feeds_add_up_and_one_that_fails_resolves_nothing(collector):
    feeds = {"A": 4600.0, "B": 4600.0}

    def meter(sample):
        sample.meters = tuple(Meter("rack", name, watts, "r1") for name, watts in feeds.items())

    c = collector(RULE, racks=RACKS)
    c.add("a", rack="r1", host_watts=3000)
    reader = c.add("reader", devices=0, edit=meter)
    c.run("10s")
    assert c.only().watts == 9200
    feeds["B"] = None
    c.run("5m")
    reader.up = False
    c.crash()
    c.run("20s")
    assert c.told() == [("firing", "r1")]
    feeds["B"], reader.up = 1000.0, True
    c.run("10s")
    assert c.firing() == []


def test_a_bmc_that_stops_answering_leaves_its_last_overhead(collector):
    c = collector(RULE, racks="rack,budget_watts\nr1,6000\n")
    host = c.add("a", **LOADED, host_watts=5800)
    c.run("10s")
    host.set(host_watts=None, power_watts=610)
    c.run("1m")
    assert (c.only().details["source"], c.only().watts) == ("modelled", pytest.approx(5880))


def test_a_silent_host_counts_at_its_last_draw_across_a_restart(collector):
    c = collector(RULE, racks=RACKS)
    silent, other = c.add("a", rack="r1", host_watts=5000), c.add("b", rack="r1", host_watts=3000)
    c.run("1m")
    silent.up = False
    c.run("1m")
    c.crash()
    other.set(host_watts=4000)
    c.run("10s")
    assert c.only().watts == 9000
    assert "1 silent host" in c.only().summary
    other.set(host_watts=1000)
    c.run("5m")
    assert c.firing()
    c.alerting.retire(["a"])
    c.run("10s")
    assert c.firing() == []


@pytest.mark.parametrize(
    ("values", "state"),
    [
        ({"power_throttled": 0.0, "thermal_throttled": 0.0}, "near_budget"),
        ({"power_throttled": 0.4, "thermal_throttled": 0.0}, "throttling"),
        ({"power_throttled": 0.0, "thermal_throttled": 0.4}, "thermal"),
    ],
)
def test_near_budget_throttling_and_heat_are_told_apart(collector, values, state):
    rules = RULE[:-1] + ", {name: Bound, kind: rack_power, throttled: 20%}]"
    c = collector(rules, racks=RACKS)
    c.add("a", **LOADED, host_watts=9500, **values)
    c.run("10s")
    assert {alert.details["state"] for alert in c.history()} == {state}
    assert (("Bound", "r1") in c.firing()) is (state == "throttling")


def test_the_suggested_cap_and_move_would_each_end_the_alert(collector):
    c = collector(RULE, racks=RACKS)
    c.add("full", rack="r3", host_watts=6000)
    c.add("roomy", rack="r2", host_watts=6000)
    big = c.add("big", **LOADED, team="x", workload="train", host_watts=6000)
    small = c.add("small", **LOADED, team="y", devices=4, host_watts=3500)
    c.run("10s")
    alert = c.only()
    assert alert.labels["team"] == "x"
    assert alert.details["headroom_watts"] == 500
    assert "Top consumers: big 6.0 kW (train), small 3.5 kW." in alert.summary
    assert "move small to rack r2" in alert.summary
    cut = 600 - alert.details["power_cap_watts"]
    assert cut == 95
    big.set(host_watts=6000 - 8 * cut)
    small.set(host_watts=3500 - 4 * cut)
    c.run("10s")
    assert c.firing() == []


def test_racks_gives_the_peak_the_throttled_time_and_what_fits(collector):
    c = collector(RULE, racks=RACKS + "r4,50000\n")
    host = c.add("a", rack="r2", host_watts=3000, power_throttled=0.0)
    c.add("b", rack="r1", host_watts=4500)
    c.add("c", rack="r4", host_watts=1000)
    c.add("no-watts", rack="r4", accelerator="Prototype")
    c.run("2m")
    host.set(host_watts=5000, power_throttled=0.5)
    c.run("20s")
    host.set(host_watts=3000, power_throttled=0.0)
    c.run("2m")
    found = report(c)
    r2 = found["r2"]
    assert (r2.watts, r2.peak_watts, r2.throttled_seconds) == (3000, 5000, 8 * 10)
    assert (r2.hosts_that_fit, report(c, host_watts=1000)["r2"].hosts_that_fit) == (2, 11)
    assert (found["r1"].fits_another_host, found["r1"].throttled_seconds) == (False, None)
    assert (found["r3"].peak_watts, found["r3"].fits_another_host) == (None, None)
    assert (found["r4"].complete, found["r4"].fits_another_host) == (False, None)


def test_influxdb_gets_a_point_for_each_rack_minute_and_each_transition(collector):
    c = collector(RULE, racks=RACKS, extra="[influxdb]\nraw = false")
    host = c.add("a", rack="r1", host_watts=9500)
    c.run("130s")
    host.set(host_watts=100)
    c.run("10s")
    points = c.alerting.drain_points()
    minutes = [(p.fields["watts"], p.fields["budget_watts"]) for p in points if "source" in p.tags]
    assert minutes == [(9500, 10000)] * 3
    assert [p.tags["state"] for p in points if p.measurement == "alert"] == ["firing", "resolved"]


def mlperf_runs(node):
    runs = defaultdict(list)
    with shared("traces/mlperf_node_wall_power.csv").open() as file:
        for row in csv.DictReader(file):
            if row["node"] == node and "llama" in row["run"]:
                runs[row["run"]].append(float(row["watts"]))
    return list(runs.values())


def invented_runs(_):
    noise = random.Random(1)
    run = [3000.0] * 400 + [10400.0] * 1500 + [3000.0] * 100
    return [[watts * noise.uniform(0.96, 1.04) for watts in run] for _ in range(2)]


@pytest.mark.parametrize(
    ("runs", "node", "interval", "load", "rule"),
    [
        (mlperf_runs, "8xB200", 1, 0.95, "RackAtBudget"),
        (mlperf_runs, "8xB200", 10, 0.91, "RackAtBudget"),
        (mlperf_runs, "8xB200", 10, 0.85, "RackNearBudget"),
        (mlperf_runs, "8xH200-MaxQ", 10, 0.89, "RackAtBudget"),
        (mlperf_runs, "8xH200-MaxQ", 10, 0.80, "RackNearBudget"),
        (mlperf_runs, "8xB200", 10, 0.70, None),
        (invented_runs, "", 10, 0.95, "RackAtBudget"),
    ],
)
def test_a_rack_of_real_node_traces_fires_once_for_each_excursion(
    tmp_path, runs, node, interval, load, rule
):
    """The rack is synthetic: three copies of one node's runs, 17 s apart, with idle time between.

    `load` is the median draw under load over the budget, so some sit right on a threshold.
    """
    traces = runs(node)
    watts = [each for run in traces for each in run + [min(run)] * 600]
    loaded = sorted(each for each in watts if each > 0.75 * max(watts))
    (tmp_path / "racks.csv").write_text(
        f"rack,budget_watts\nr1,{round(3 * loaded[len(loaded) // 2] / load)}\n"
    )
    replay = Replay(load_rules(None), load_tables(racks=tmp_path / "racks.csv"), START)
    hosts, tariffs = [Series(f"n{number}", rack="r1") for number in range(3)], Tariffs(Terms())
    busy = []
    for second in range(0, len(watts), interval):
        draws = [watts[max(0, second - 17 * number)] for number in range(3)]
        busy.append((second, sum(draws) > 2.25 * max(watts)))
        start, end = START + second, START + second + interval
        usages = [Usage(busy_s=interval, host_j=draw * interval, host_s=interval) for draw in draws]
        slices = [
            Slice(s, tariffs.of(s, start), usage) for s, usage in zip(hosts, usages, strict=True)
        ]
        replay.step(end, [HostUsage(start, end, [each]) for each in slices])
    stretches = [[s for s, _ in run] for high, run in groupby(busy, lambda b: b[1]) if high]
    excursions = [(run[0], run[-1]) for run in stretches if run[-1] - run[0] > 300]
    assert len(excursions) == 2

    alerts = [e.alert for e in replay.episodes() if e.alert.kind == "rack_power"]
    for name in {alert.rule for alert in alerts}:
        assert sum(alert.rule == name for alert in alerts) <= 2, "it flapped"
    fired = [alert for alert in alerts if alert.rule == rule]
    assert len(fired) == (2 if rule else 0) and bool(alerts) is bool(rule)  # noqa: PT018
    for alert, (start, end) in zip(fired, excursions, strict=False):
        assert start < alert.fired_at - START < end < (alert.resolved_at or math.inf) - START
        assert alert.resolved_at - START < end + 420
    if load > 0.9:
        assert replay.pages == 2


def test_racks_shows_the_draw_that_has_just_paged(collector):
    c = collector(RULE, racks=RACKS)
    host = c.add("a", rack="r1", host_watts=500)
    c.run("20s")
    host.set(host_watts=9500)
    c.run("10s")
    rack = racks(c.state_dir, c.pipeline.tables, START, c.now + 1)[0]
    assert (rack.peak_watts, rack.fits_another_host) == (9500, False)


def test_a_modelled_draw_says_how_much_of_it_is_assumed(collector):
    c = collector(RULE, racks=RACKS)
    c.add("metered", **LOADED, host_watts=5800)
    c.add("modelled", **LOADED)
    c.run("10s")
    assert "Of the draw, 3.2 kW is assumed host overhead." in c.only().summary
