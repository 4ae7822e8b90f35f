"""An alert's life: restarts, missing data, backlog, reloads and clocks."""

import contextlib
import sqlite3

import pytest

from fleet_collector.alerting.queries import current_alerts, findings
from fleet_collector.ledger import queries
from fleet_collector.ledger.alerts import history
from fleet_core.errors import InputError
from fleet_core.units import DAY
from fleet_cost.usage import usage_of
from fleet_rules.health import Health
from tests.collector.alerting.support import AT_ONCE

HOT = "{name: Hot, kind: threshold, metric: temperature_celsius, above: 90, for: 1m}"
RULES = f"{AT_ONCE}rules:\n  - {HOT}\n"
IDLE = "rules:\n  - {name: Idle, kind: low_utilization, below: 30%, window: 1h}\n"
TROUBLE = "  - {kind: collector_trouble, for: 0s}\n"


def test_a_pending_alert_is_listed_but_never_sent(collector):
    c = collector(RULES)
    host = c.add("a", temperature_celsius=95)
    c.run("50s")
    assert [a.state for a in current_alerts(c.state_dir, everything=True)] == ["pending"]
    host.set(temperature_celsius=60)
    c.run("2m")
    assert current_alerts(c.state_dir, everything=True) == c.history() == c.told() == []


def test_a_restart_neither_pages_again_nor_resolves(collector):
    """https://github.com/prometheus/prometheus/issues/15175"""
    c = collector(RULES)
    host = c.add("a", temperature_celsius=95)
    c.run("2m")
    before = c.only()
    c.crash(down="30m")
    c.send()
    c.run("5m")
    assert (c.only().id, c.only().fired_at) == (before.id, before.fired_at)
    host.set(temperature_celsius=60)
    c.run("10s")
    assert c.told() == [("firing", "a"), ("resolved", "a")]


@pytest.mark.parametrize(("down", "fires"), [("10s", True), ("1h", False)])
def test_a_pending_alert_outlives_only_a_short_restart(collector, down, fires):
    c = collector(RULES)
    c.add("a", temperature_celsius=95)
    c.run("50s")
    c.crash(down)
    c.run("20s")
    assert bool(c.firing()) is fires


def test_news_that_waited_for_its_group_is_sent_after_a_crash(collector):
    c = collector(f"group_wait: 30s\nrules: [{HOT}]")
    host = c.add("a", temperature_celsius=95)
    c.run("70s")
    assert c.firing()
    assert c.told() == []
    c.crash()
    c.run("1m")
    host.set(temperature_celsius=60)
    c.run("10s")
    assert c.told() == [("firing", "a")]
    c.crash()
    c.run("2m")
    c.crash()
    c.run("2m")
    assert c.told() == [("firing", "a"), ("resolved", "a")]


def test_a_window_refills_from_history_after_a_crash(collector):
    c = collector(IDLE, interval=60)
    c.add("a", workload="w", utilization=0.1)
    c.run("50m")
    c.crash()
    c.run("9m")
    assert c.firing() == []
    c.run("1m")
    assert c.only().money_per_month == pytest.approx(8 * 4 * 0.9 * 730)


@pytest.mark.parametrize("loss", ["reading", "device", "host"])
def test_missing_data_resolves_nothing_until_the_host_is_retired(collector, loss):
    """https://github.com/prometheus/prometheus/issues/14085"""
    c = collector(RULES)
    host = c.add("a", temperature_celsius=95)
    c.run("2m")
    host.up = loss != "host"
    host.set(temperature_celsius=None if loss == "reading" else 50, status="lost")
    c.run("20m")
    assert c.told() == [("firing", "a")]
    host.up = False
    c.alerting.retire(["a"])
    c.send()
    assert c.told() == [("firing", "a"), ("resolved", "a")]


def test_a_gap_starts_the_wait_over(collector):
    c = collector(RULES)
    host = c.add("a", temperature_celsius=95)
    c.run("30s")
    host.up = False
    c.run("5m")
    host.up = True
    c.run("50s")
    assert c.firing() == []


def test_a_workload_that_leaves_a_reporting_host_is_closed(collector):
    c = collector(IDLE, interval=60)
    host = c.add("a", workload="old", utilization=0.0)
    c.run("1h")
    assert c.firing() == [("Idle", "old")]
    host.host = host.host.model_copy(update={"workload": "new"})
    host.set(utilization=0.9)
    c.run("6m")
    assert c.firing() == []


def test_a_silent_host_keeps_its_workload_from_recovering(collector):
    c = collector(IDLE, interval=60)
    idle, busy = (c.add(name, workload="w", utilization=0.1) for name in "ab")
    c.run("1h")
    idle.up = False
    busy.set(utilization=0.5)
    c.run("2h")
    assert c.firing() == [("Idle", "w")]
    c.alerting.retire(["a"])
    c.run("2m")
    assert c.firing() == []


@pytest.mark.parametrize("live_first", [True, False])
def test_backlog_corrects_the_ledger_and_pages_nobody(collector, live_first):
    c = collector(f"{AT_ONCE}shipped: true\nrules: [{HOT.replace('1m', '0s')}]")
    host = c.add("a", temperature_celsius=60, utilization=0.5)
    c.run("1m")
    began = c.now
    c.alerting.set_health(Health(broker_down_since=began))
    backlog = []
    for step in range(60):
        host.set(temperature_celsius=95 if step < 30 else 60, xid=79 * (step == 5))
        backlog.append(host.message(c.now, 10))
        c.now += 10
    c.alerting.set_health(Health())
    for message in backlog[-1:] + backlog[:-1] if live_first else backlog:
        c.send(message)
    c.run("1m")
    assert c.told() == []
    (totals,) = queries.totals(c.pipeline.ledger, 0, c.now + 900).values()
    assert usage_of(totals).busy_s == pytest.approx(8 * 0.5 * 720)
    (kept,) = c.history()
    assert (kept.rule, kept.state, kept.fired_at) == ("HardwareError", "resolved", began + 60)


@pytest.mark.parametrize("skew", [-3600, 300])
def test_a_host_with_a_wrong_clock_is_still_watched(collector, skew):
    c = collector(RULES + "  - {kind: low_utilization, window: 2m}\n")
    c.add("a", temperature_celsius=95, utilization=0.0).skew = skew
    c.run("3m")
    assert [rule for rule, _ in c.firing()] == ["Hot", "low_utilization"]


def test_money_stays_right_when_every_clock_steps_back(collector):
    c = collector("rules: [{kind: low_utilization, window: 10m}]", interval=60)
    host = c.add("a", workload="w", utilization=0.0)
    c.run("20m")
    c.now -= 7200
    host.epoch = "two"
    c.run("30m")
    assert c.only().money_per_month == pytest.approx(8 * 4 * 730)


def test_a_clock_that_steps_far_ahead_deletes_no_past_alert(collector):
    c = collector(RULES)
    host = c.add("a", temperature_celsius=95)
    c.run("2m")
    host.set(temperature_celsius=60)
    c.run("2m")
    (past,) = c.history()
    c.now += 500 * DAY
    c.alerting.evaluate()
    assert past in c.history()


def test_a_reload_keeps_alerts_and_closes_those_of_removed_rules(collector):
    c = collector(RULES)
    c.add("a", temperature_celsius=95)
    c.run("2m")
    c.reload(RULES.replace("90", "92"))
    c.run("2m")
    assert c.told() == [("firing", "a")]
    c.reload(AT_ONCE + "rules: []")
    c.send()
    assert c.told() == [("firing", "a"), ("resolved", "a")]


def test_a_changed_severity_closes_the_old_incident_and_opens_a_new_one(collector):
    c = collector(RULES)
    c.add("a", temperature_celsius=95)
    c.run("2m")
    c.reload(RULES.replace("for: 1m", "severity: critical"))
    c.run("10s")
    said = [(m.alerts[0].state, m.alerts[0].severity) for m in c.messages()]
    assert said == [("firing", "warning"), ("resolved", "warning"), ("firing", "critical")]


def test_a_bad_file_leaves_the_old_rules_running_and_says_so(collector):
    c = collector(RULES + TROUBLE)
    c.add("a", temperature_celsius=95)
    c.reload("rules:\n  - kind: treshold\n")
    c.run("2m")
    assert c.firing() == [("Hot", "a"), ("collector_trouble", "rules")]
    assert "line 2: there is no kind 'treshold'" in c.history()[0].summary
    c.reload(RULES + TROUBLE)
    c.run("10s")
    assert c.firing() == [("Hot", "a")]


def test_a_rule_added_by_a_reload_sees_the_stored_history(collector):
    c = collector(RULES, interval=60)
    c.add("a", workload="w", utilization=0.1)
    c.run("70m")
    c.reload(IDLE)
    c.run("1m")
    assert c.only().details["utilization"] == pytest.approx(0.1)


def test_a_page_is_not_lost_while_the_store_cannot_be_written(collector):
    c = collector(RULES)
    c.add("a", temperature_celsius=95)
    c.alerting._db.execute("PRAGMA query_only = ON")
    c.run("3m")
    assert c.told() == []
    assert c.alerting.counters["history_rows_dropped"] > 0
    c.alerting._db.execute("PRAGMA query_only = OFF")
    c.run("1m")
    assert c.told() == [("firing", "a")]


def test_a_slow_rule_that_fails_is_a_trouble_and_stops_no_other(collector):
    rules = RULES + TROUBLE + "  - {kind: cheaper_accelerator}\n"
    c = collector(rules, extra='[[advisor.bakeoffs]]\npath = "none.json"')
    c.add("a", temperature_celsius=95)
    c.run("2m")
    c.alerting.settle()
    c.now += 1
    c.alerting.evaluate()
    assert c.firing() == [("Hot", "a"), ("collector_trouble", "rules")]


def test_findings_are_those_open_in_the_range_by_money_and_once_each(collector):
    c = collector(interval=900)
    began = c.now
    c.add("a", workload="small", devices=1, utilization=0.0)
    big = c.add("b", workload="big", utilization=0.0)
    c.run("2h")
    big.set(utilization=0.9)
    c.run("1d")

    def found(since, until):
        return [(f.subject, f.state) for f in findings(c.state_dir, began + since, began + until)]

    assert found(0, 1e6) == [("small", "firing"), ("big", "resolved")]
    assert found(0, 1800) == [("big", "resolved"), ("small", "firing")]
    assert found(4 * 3600, 1e6) == [("small", "firing")]
    assert found(-3600, 0) == []


def test_a_store_from_a_newer_version_or_a_damaged_one_is_refused(collector, tmp_path):
    c = collector(RULES)
    with sqlite3.connect(c.state_dir / "alerts.db") as db:
        db.execute("UPDATE formats SET version = 99 WHERE name = 'alerts'")
    db.close()
    with pytest.raises(InputError, match="upgrade fleetctl"):
        current_alerts(c.state_dir)
    (tmp_path / "alerts.db").write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="move it aside"):
        current_alerts(tmp_path)


def test_a_days_window_outlives_a_restart_though_its_minutes_do_not_fit(collector, monkeypatch):
    monkeypatch.setattr(history, "MAX_ROWS", 60)
    monkeypatch.setattr(history, "_PRUNE_ROWS", 10)
    c = collector(IDLE.replace("1h", "1d"), interval=300)
    hosts = [c.add(name, workload=name, utilization=0.0) for name in "ab"]
    c.run("12h")
    for host in hosts:
        host.set(utilization=0.2)
    c.run("11h")
    c.crash()
    c.run("55m")
    assert c.firing() == []
    c.run("5m")
    assert c.firing() == [("Idle", "a"), ("Idle", "b")]
    # A tenth of eight devices was busy, at $4 an hour each.
    wasted = [alert.money_per_month for alert in current_alerts(c.state_dir)]
    assert wasted == [pytest.approx(0.9 * 8 * 4 * 730)] * 2
    for table in ("workload_minutes", "workload_hours"):
        assert c.alerting._db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] <= 70


def test_a_ledger_error_lasts_until_the_action_that_failed_works_again(collector):
    c = collector(RULES)
    c.add("a")
    c.run("10s")
    c.settings.prices.write_text("accelerator,price,per\nH100-SXM,9,device-hour\n")
    c.pipeline.ledger.db.execute("PRAGMA query_only = ON")
    c.pipeline.check_health(None, None)
    c.pipeline.reload()
    assert c.pipeline.ledger_error.startswith("cannot record health: attempt to write")
    c.pipeline.ledger.db.execute("PRAGMA query_only = OFF")
    c.pipeline.check_health(None, None)
    assert c.pipeline.ledger_error.startswith("cannot reload")
    c.pipeline.maintain()
    assert c.pipeline.ledger_error == ""
    assert c.pipeline.ledger.tariffs().terms.prices[0].amount == 9


def test_an_exception_in_the_rules_is_their_trouble_and_not_the_ledgers(collector):
    c = collector(RULES + TROUBLE)
    with contextlib.closing(sqlite3.connect(c.state_dir / "alerts.db")) as db, db:
        db.execute("INSERT INTO silences VALUES ('x', 1e12, 'not a silence')")
    for _ in range(2):
        c.now += 10
        c.pipeline.commit()
    assert (c.pipeline.ledger_error, c.alerting.counters["rule_errors"]) == ("", 1)
    assert "Rule evaluation failed" in c.history()[0].summary
