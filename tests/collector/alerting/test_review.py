"""Rules over the past: after an import, and in backtests."""

import math
from datetime import UTC, datetime

import pytest

from fleet_collector.alerting.queries import alert_history, current_alerts, findings
from fleet_collector.alerting.racks import racks
from fleet_collector.app.imports import import_file
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.files.telemetry import open_telemetry
from fleet_collector.replay.backtest import over_file, over_history
from fleet_collector.settings import load_collector_settings
from fleet_rules.ruleset import load_rules, parse_rules
from tests.collector.alerting.support import START, write_config
from tests.support.processes import fleetctl, fleetctl_json

BEGIN = START + 7 * 60  # not on a quarter hour
TABLES = {"racks": "rack,budget_watts\nr1,4200\n", "hosts": "host,rack\na,r1\nb,r1\n"}
WASTE = 2 * 4 * 730 * 0.98


def telemetry(folder, minutes=range(150)):
    """Host a idles, b fills the rack for 40 minutes, and c is missing for 20."""
    rows = ["time,host,device,accelerator,utilization_pct,host_watts,workload"]
    for minute in minutes:
        time = datetime.fromtimestamp(BEGIN + 60 * minute, UTC).isoformat()
        hosts = [("a", 2, 1000, "idle"), ("b", 90, 3000 if 60 <= minute < 100 else 1000, "busy")]
        for host, busy, watts, name in hosts + [("c", 90, "", "")] * (not 100 <= minute < 120):
            rows += [f"{time},{host},{n},H100-SXM,{busy},{watts},{name}" for n in range(2)]
    (folder / "telemetry.csv").write_text("\n".join(rows))
    return folder / "telemetry.csv"


def minutes_of(alert):
    return tuple(time and (time - BEGIN) / 60 for time in (alert.fired_at, alert.resolved_at))


def test_an_import_stores_findings_once_with_exact_money_and_opens_no_alert(tmp_path):
    config = write_config(tmp_path, **TABLES)
    settings = load_collector_settings(config)
    state_dir = settings.state_dir
    fleetctl("import", telemetry(tmp_path, range(61)), "--config", config)
    (first,) = findings(state_dir, BEGIN, BEGIN + 600)
    assert (first.money_per_month, first.details["devices"]) == pytest.approx((WASTE, 2))

    fleetctl("import", telemetry(tmp_path, range(30, 150)), "--config", config)
    found = [(f.rule, f.subject, f.state) for f in findings(state_dir, 0, math.inf)]
    assert found == [("WorkloadIdle", "idle", "firing"), ("RackAtBudget", "r1", "resolved")]
    assert [a.rule for a in alert_history(state_dir, 0, math.inf)].count("WorkloadIdle") == 1
    assert findings(state_dir, BEGIN + 86400, math.inf) == []
    assert current_alerts(state_dir, everything=True) == []
    (rack,) = racks(state_dir, settings.tables(), 0, math.inf)
    assert (rack.peak_watts, rack.source) == (pytest.approx(4000), "bmc")

    result = fleetctl_json("rules", "backtest", "--since", "2026-06-01", "--config", config)
    assert (result["grain_seconds"], result["pages"]) == (900, 1)
    assert {a["subject"] for a in result["alerts"]} == {"idle", "r1"}


def test_a_backtest_of_a_file_gives_the_times_and_says_what_it_could_not_run(tmp_path):
    tables = load_collector_settings(write_config(tmp_path, **TABLES)).tables()
    with open_telemetry(telemetry(tmp_path), tables.catalogue, Options()) as rows:
        result = over_file(load_rules(None), tables, rows, 0, math.inf)
    assert {a.rule: minutes_of(a) for a in result.alerts if not a.muted_by} == {
        "WorkloadIdle": (60, None),
        "RackAtBudget": (63, 106),
        "AgentSilent": (103, 121),
    }
    assert result.alerts[0].money_per_month == pytest.approx(WASTE)
    assert result.pages == 2
    counts = {each.rule: (each.fired, each.sent) for each in result.rules}
    assert (counts["RackNearBudget"], counts["DeviceLost"]) == ((1, 0), (None, None))
    assert not (tmp_path / "state").exists()


def test_a_backtest_of_history_repeats_what_fired_and_answers_for_other_thresholds(collector):
    c = collector(interval=60, start=BEGIN, **TABLES)
    c.add("a", workload="idle", devices=2, utilization=0.02, host_watts=1000)
    busy = c.add("b", workload="busy", utilization=0.4)
    for watts, duration in ((1000, "20m"), (3000, "20m"), (1000, "30m")):
        busy.set(host_watts=watts)
        c.run(duration)
    c.pipeline.finish()

    def backtest(ruleset):
        result = over_history(ruleset, c.settings, c.pipeline.tables, 0, c.now + 1)
        assert result.grain_seconds == 60
        return sorted((a.rule, a.subject, minutes_of(a)) for a in result.alerts)

    live = sorted((a.rule, a.subject, minutes_of(a)) for a in c.history())
    assert len(live) == 3
    assert backtest(load_rules(None)) == live
    other = (
        "rules: [{kind: low_utilization, below: 50%, window: 10m}, {kind: rack_power, above: 1}]"
    )
    assert [subject for _, subject, _ in backtest(parse_rules(other, "x"))] == ["busy", "idle"]


def test_imports_that_are_each_shorter_than_a_window_add_up(tmp_path):
    config = write_config(tmp_path)
    state_dir = load_collector_settings(config).state_dir
    for minutes, found in ((range(38), []), (range(38, 76), [pytest.approx(WASTE)])):
        fleetctl("import", telemetry(tmp_path, minutes), "--config", config)
        assert [f.money_per_month for f in findings(state_dir, 0, math.inf)] == found


def rack_file(folder, rows):
    """Import one busy device on each host, from rows of (minute, host, wall watts)."""
    lines = ["time,host,device,accelerator,utilization_pct,host_watts"]
    lines += [f"{START + 60 * at:.0f},{host},0,H100-SXM,90,{watts}" for at, host, watts in rows]
    (folder / "rack.csv").write_text("\n".join(lines))
    settings = load_collector_settings(write_config(folder, **TABLES))
    import_file(folder / "rack.csv", settings, Options())
    return settings


@pytest.mark.parametrize(
    ("step", "high", "missing", "rules"),
    [
        (1, range(20, 23), (), ["RackAtBudget"]),
        (5, [20], (), ["RackAtBudget"]),
        (1, [20], (), []),
        (1, [20, 26], range(21, 26), []),
        (1, range(20, 50), (), ["RackAtBudget"]),
    ],
)
def test_an_overload_briefer_than_a_quarter_hour_is_found_once(
    tmp_path, step, high, missing, rules
):
    minutes = [minute for minute in range(0, 60, step) if minute not in missing]
    rows = [(m, host, 2200 if m in high else 800) for m in minutes for host in "ab"]
    rack_file(tmp_path, rows)
    settings = rack_file(tmp_path, rows)
    found = findings(settings.state_dir, START, START + 3600)
    assert [(f.rule, f.watts) for f in found] == [(rule, pytest.approx(4400)) for rule in rules]
    history = alert_history(settings.state_dir, 0, math.inf)
    assert [a.rule for a in history if a.severity == "critical"] == rules
    (rack,) = racks(settings.state_dir, settings.tables(), 0, math.inf)
    assert (rack.peak_watts, rack.fits_another_host) == (pytest.approx(4400), False)


@pytest.mark.parametrize(("hour", "found"), [(3, 1), (30, 0)])
def test_an_imported_host_stops_counting_once_it_would_have_retired(tmp_path, hour, found):
    rows = [(m, "a", 2000) for m in range(0, 60, 5)]
    rows += [(m, "b", 2000 if m >= 60 * hour else 500) for m in range(0, 60 * hour + 60, 5)]
    assert len(findings(rack_file(tmp_path, rows).state_dir, 0, math.inf)) == found


def test_waste_that_has_ended_is_spread_over_the_range(collector):
    c = collector("rules: [{kind: low_utilization, below: 5%, hysteresis: 0}]", interval=300)
    c.add("a", workload="always", devices=2, utilization=0.0)
    twice = c.add("b", workload="twice", devices=4)
    for utilization, duration in ((0.0, "2h"), (1.0, "10h")) * 2:
        twice.set(utilization=utilization)
        c.run(duration)
    always, ended = findings(c.state_dir, START, c.now)
    assert (always.subject, always.money_per_month) == ("always", pytest.approx(2 * 4 * 730))
    wasted = 4 * 4 * (4 + 2 / 12)  # each spell closes on the first busy sample after it
    assert ended.money_per_month == pytest.approx(wasted / 24 * 730)
    assert ended.summary.endswith("It has ended, and wasted up to $66.67 in this range.")
