"""Findings are safe to follow, and the same by any way in."""

import csv
import math
import random
from collections import Counter, defaultdict
from datetime import datetime
from itertools import product

import pytest
from pytest import approx

from fleet_collector.analysis.request import Request
from fleet_collector.app.imports import import_file
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ingest.files.records import Options
from fleet_collector.settings import load_collector_settings
from fleet_collector.views.opened import open_report
from fleet_core.text import money
from fleet_core.units import DAY, HOUR, MINUTE, WEEK, format_time
from fleetctl.simulator import build_fleet, samples, write_tables
from fleetctl.simulator.running import Clock, feed
from tests.collector.alerting.support import START, write_config
from tests.support.processes import fleetctl, fleetctl_json, shared

MONTH = 4 * 730  # of one device
COMMITTED = "accelerator,count,price,from,term,site\nH100-SXM,64,2.50,2026-01-01,1y,ams1\n"


def write_rows(folder, rows):
    """Write telemetry from rows of time, host, device, utilization and workload."""
    lines = ["time,host,device,utilization_pct,workload,accelerator"]
    lines += [f"{t:.0f},{h},{d},{100 * busy:.1f},{name},H100-SXM" for t, h, d, busy, name in rows]
    (folder / "telemetry.csv").write_text("\n".join(lines))
    return folder / "telemetry.csv"


def one_host(load, seconds, step=HOUR, devices=8, start=0, name="chat"):
    """Yield rows in which every device has the utilization that `load` gives for a time."""
    for time in range(start, start + seconds, step):
        for device in range(devices):
            yield START + time, f"{name}-1", device, load(time), name


def imported(folder, rows, **tables):
    folder.mkdir(exist_ok=True)
    settings = load_collector_settings(write_config(folder, **tables))
    import_file(write_rows(folder, rows), settings, Options())
    return settings


def report(settings, since=0, until=None):
    request = Request(START + since, until and START + until)
    with open_report(settings, request, "ledger", START + 10 * WEEK) as opened:
        return opened.report()


def only(settings, *edges):
    """Return the one finding, which must give one monthly figure."""
    (finding,) = report(settings, *edges).findings
    assert finding["summary"].count(" a month") == 1
    assert f"{money(finding['money_per_month'])} a month" in finding["summary"]
    return finding | finding["details"]


def quiet_at_night(time):
    return 0.02 if time % DAY < 4 * HOUR else 0.9


def test_quiet_nights_free_no_device_and_cost_only_the_nights(tmp_path):
    config = write_config(tmp_path)
    file = write_rows(tmp_path, one_host(quiet_at_night, 2 * DAY, 15 * MINUTE))
    said = fleetctl_json("import", file, "--config", config)["findings"]
    settings = load_collector_settings(config)
    for edges in ((), (DAY, 2 * DAY)):
        finding = only(settings, *edges)
        assert finding["money_per_month"] == approx(8 * MONTH * 0.98 * 4 / 24)
        assert (finding["spare_devices"], finding["state"]) == (0, "firing")
        assert finding["peak_busy_devices"] == approx(7.2)
        assert [each["summary"] for each in said] == [finding["summary"]]
    table = fleetctl("report", "--since", format_time(START), "--config", config).stdout
    assert "$3,815/mo" in table
    assert "None can go" in " ".join(table.split())
    # A report on the first night alone knows of the days that followed.
    assert only(settings, 0, 3 * HOUR)["spare_devices"] == 0


def test_a_finding_follows_its_workload_to_the_team_that_a_reprice_gives_it(tmp_path):
    settings = imported(tmp_path, one_host(quiet_at_night, 2 * DAY, devices=1))
    before = only(settings)
    config = write_config(tmp_path, hosts="host,team,label_project\nchat-1,ads,atlas")
    fleetctl("reprice", "--since", format_time(START), "--config", config)
    after = only(load_collector_settings(config))
    assert after["labels"] == before["labels"] | {"team": "ads", "project": "atlas"}
    assert after["money_per_month"] == approx(MONTH * 0.98 * 4 / 24)
    table = fleetctl("report", "--since", format_time(START), "--team", "ads", "--config", config)
    assert "low_utilization: chat, team ads" in table.stdout


def test_waste_is_at_the_prices_of_the_range(tmp_path):
    prices = "accelerator,price,per,from\nH100,9.1,device-hour,\nH100,1,device-hour,"
    rows = one_host(lambda _: 0, 3 * DAY, devices=1)
    settings = imported(tmp_path, rows, prices=prices + format_time(START + 2 * DAY))
    assert only(settings, 2 * DAY, 3 * DAY)["money_per_month"] == approx(730)


def test_of_many_findings_the_cheapest_are_outlined(tmp_path, monkeypatch):
    monkeypatch.setattr("fleet_collector.alerting.findings._PERIODS_READ", 1)
    monkeypatch.setattr("fleet_collector.alerting.findings._WORKLOADS_READ", 1)
    loads = {"big": (lambda _: 0.1, 2), "low": (lambda _: 0.1, 1), "nightly": (quiet_at_night, 1)}
    rows = [
        row
        for name, (load, devices) in loads.items()
        for row in one_host(load, 2 * DAY, devices=devices, name=name)
    ]
    found = report(imported(tmp_path, rows)).findings
    assert [(f["money_per_month"], f["details"]["peak_busy_devices"]) for f in found] == [
        (approx(1.8 * MONTH), approx(0.2)),
        (approx(0.9 * MONTH), None),
        (None, None),
    ]
    assert "nightly was 75% busy over 2d. For its quiet hours" in found[2]["summary"]


def test_a_fleet_that_hovers_about_the_threshold_is_still_idle(tmp_path):
    settings = imported(
        tmp_path, one_host(lambda t: 0.03 if t // HOUR % 4 < 2 else 0.11, 20 * HOUR)
    )
    finding = only(settings)
    assert (finding["state"], finding["money_per_month"]) == ("firing", approx(8 * MONTH * 0.93))
    assert "ended" not in finding["summary"]


@pytest.mark.parametrize(
    ("days", "load", "spare"),
    [(2, 0.2, None), (6, 0.0, None), (7, 0.2, 6), (7, 0.0, 8), (7, 0.004, 7)],
)
def test_devices_are_counted_only_after_a_week(tmp_path, days, load, spare):
    finding = only(imported(tmp_path, one_host(lambda _: load, days * DAY)))
    assert (finding["spare_devices"], "could go" in finding["summary"]) == (spare, bool(spare))
    assert finding["money_per_month"] == approx(8 * MONTH * (1 - load))


def test_a_week_of_hours_with_no_monday_is_not_a_week(tmp_path):
    rows = [row for row in one_host(lambda _: 0.1, 2 * WEEK) if (row[0] - START) % WEEK >= DAY]
    assert only(imported(tmp_path, rows))["spare_devices"] is None


def test_money_comes_from_whole_weeks(tmp_path):
    weekends = one_host(lambda time: 0.0 if time % WEEK >= 5 * DAY else 1.0, 9 * DAY)
    assert only(imported(tmp_path, weekends))["money_per_month"] == approx(8 * MONTH * 2 / 7)


def test_idling_that_is_over_is_spread_over_all_the_time(tmp_path):
    rows = [
        *one_host(lambda time: 0.0 if time < 2 * HOUR else 1.0, 2 * DAY, name="woke"),
        *one_host(lambda _: 0.0, 6 * HOUR, name="left"),
    ]
    found = report(imported(tmp_path, rows)).findings
    assert [(f["subject"], f["state"], f["money_per_month"]) for f in found] == [
        ("left", "resolved", approx(8 * MONTH * 6 / 48)),
        ("woke", "resolved", approx(8 * MONTH * 2 / 48)),
    ]
    assert not any(f["details"]["spare_devices"] for f in found)


def test_a_workload_that_has_shrunk_is_counted_at_its_new_size(tmp_path):
    rows = [*one_host(lambda _: 0.05, WEEK), *one_host(lambda _: 0.1, DAY, devices=4, start=WEEK)]
    assert only(imported(tmp_path, rows), 0, WEEK)["spare_devices"] == 3


@pytest.mark.parametrize("live", [False, True])
def test_an_unused_commitment_is_the_top_finding(tmp_path, collector, live):
    if live:
        c = collector(interval=900, capacity=COMMITTED)
        c.add("a", site="fra1", devices=16, workload="chat", utilization=0.2)
        c.run("1d")
        settings = c.settings
        assert ("CapacityUnused", "committed H100-SXM at ams1") in c.firing()
    else:
        settings = imported(tmp_path, one_host(lambda _: 0.2, DAY, devices=16), capacity=COMMITTED)
    day, month = report(settings, 0, DAY), report(settings, -29 * DAY, DAY)
    for each in (day, month):
        assert [f["kind"] for f in each.findings] == ["unused_capacity", "low_utilization"]
        assert each.findings[0]["money_per_month"] == approx(116_800)
        # Nothing shows whether they ran in the days before the data.
        assert each.total["unused_capacity_cost"] == approx(64 * 2.5 * 24)
    total = day.total
    assert total["unused_capacity_device_hours"] == approx(64 * 24)
    assert (total["unobserved_cost"], total["inference_cost"]) == approx((64 * 2.5 * 24, 0))
    assert report(settings, 2 * DAY).findings[:1] != day.findings[:1]


@pytest.mark.parametrize(("nights", "unused"), [(8, None), (2, 3)])
def test_a_commitment_is_unused_only_while_devices_are_missing(tmp_path, nights, unused):
    capacity = "accelerator,count,price,from,term\nH100-SXM,8,2,2026-01-01,1y\n"
    rows = [
        (time, f"host-{number}", 0, 0.9, "chat")
        for time, _, number, *_ in one_host(float, 2 * DAY, 5 * MINUTE, start=10 * MINUTE)
        if (time - START + 6 * HOUR) % DAY < 12 * HOUR or number < nights
    ]
    found = report(imported(tmp_path, rows, capacity=capacity)).findings
    assert [f["details"]["unused_devices"] for f in found] == approx([unused] * bool(unused), 0.02)


def demand_of(rows):
    """Return each workload's highest sum of utilization, and its devices at the end."""
    busy, held = defaultdict(Counter), defaultdict(Counter)
    for time, _, _, utilization, name in rows:
        busy[name][time] += utilization
        held[name][time] += 1
    return {name: (max(busy[name].values()), held[name][max(held[name])]) for name in busy}


def check_safe(findings, rows):
    """Hold each finding against the demand. Return how many devices could go in all."""
    demand, spare = demand_of(rows), 0
    for finding in findings:
        if finding["kind"] == "low_utilization":
            peak, held = demand[finding["subject"]]
            assert finding["details"]["peak_busy_devices"] >= peak - 1e-6
            if count := finding["details"]["spare_devices"]:
                assert held - count >= peak
                spare += count
    return spare


@pytest.mark.parametrize("seed", range(4))
def test_whatever_could_go_the_demand_seen_fits_in_the_rest(tmp_path, seed):
    """Random hosts that come and go, with a day's cycle, and one hour of bursts by the minute."""
    rng = random.Random(seed)
    days, hourly, fine = rng.choice([7, 8, 9]), [], []
    burst = rng.randrange(days * 24) * HOUR
    for name in "abc":
        level, height, devices = rng.uniform(0, 0.1), rng.uniform(0, 0.7), rng.randint(2, 4)
        for time, host in product(range(0, days * DAY, HOUR), range(rng.randint(1, 2))):
            if host and rng.random() < 0.2:
                continue
            for moment in range(time, time + HOUR, MINUTE if time == burst else HOUR):
                busy = level * (1 + math.cos(math.tau * time / DAY))
                busy += height * (time == burst and rng.random() < 0.1)
                (fine if time == burst else hourly).extend(
                    (START + moment, f"{name}{host}", n, round(busy, 3), name)
                    for n in range(devices)
                )
    imported(tmp_path, hourly)
    assert check_safe(report(imported(tmp_path, fine)).findings, hourly + fine) > 0


def test_a_peak_goes_with_its_import_and_reaches_the_advisor(tmp_path):
    def served(rows):
        lines = write_rows(tmp_path, rows).read_text().splitlines()
        tokens = [f"{line},{round(1000 * float(line.split(',')[3]))}" for line in lines[1:]]
        (tmp_path / "telemetry.csv").write_text("\n".join([lines[0] + ",output_tokens", *tokens]))
        return import_file(tmp_path / "telemetry.csv", settings, Options()).batch

    def smaller():
        (advice,) = fleetctl_json("advise", "--config", config)["workloads"]
        return only(settings)["spare_devices"], advice["verdict"]

    config = write_config(tmp_path)
    settings = load_collector_settings(config)
    served(one_host(lambda _: 0.1, WEEK, devices=32))
    assert smaller() == (28, "right-size")
    minute = one_host(lambda t: 1.0 if t == WEEK else 0.04, 15 * MINUTE, MINUTE, 32, WEEK)
    batch = served(minute)
    assert smaller() == (0, "cannot-tell")
    fleetctl("imports", "undo", batch, "--config", config)
    assert only(settings)["spare_devices"] == 28


def test_a_simulated_week_is_safe_and_the_same_live_or_by_file(tmp_path):
    fleet = build_fleet(1, devices=32, irregular_from=START)
    tables = {name: path.read_text() for name, path in write_tables(fleet, tmp_path).items()}
    settings, clock = load_collector_settings(write_config(tmp_path, **tables)), Clock(START)
    with Pipeline(settings, clock) as pipeline:
        feed(pipeline, clock, fleet, START + WEEK, 5 * MINUTE)
    rows = [
        (
            sample.start_ms / 1000,
            origin.host,
            each.index,
            each.utilization,
            sample.workloads[0].name,
        )
        for origin, sample in samples(fleet, START, START + WEEK, 5 * MINUTE)
        for each in sample.devices
    ]

    def waste(settings):
        found = report(settings, 0, WEEK).findings
        return [f for f in found if f["kind"] in ("low_utilization", "unused_capacity")]

    live, filed = waste(settings), waste(imported(tmp_path / "file", rows, **tables))
    assert {(f["kind"], f["subject"]) for f in live} == {(c.kind, c.subject) for c in fleet.planted}
    assert check_safe(live, rows) > 0
    (spot,) = [f["details"] for f in live if f["subject"] == "overflow"]
    assert 8 < spot["devices"] < 16
    for one, other in zip(live, filed, strict=True):
        assert one["money_per_month"] == approx(other["money_per_month"])
        for name in ("devices", "spare_devices", "peak_busy_devices", "peak_sample_seconds"):
            assert one["details"].get(name) == approx(other["details"].get(name))


@pytest.mark.parametrize("name", ["code", "conv"])
def test_the_bursts_of_real_traffic_fit_in_what_is_left(tmp_path, name):
    """An hour of Azure's requests, by the minute, in a week that is otherwise quiet."""
    tokens = Counter()
    with shared(f"traces/azure_llm_2023_{name}.csv").open() as file:
        for row in csv.DictReader(file):
            minute = datetime.fromisoformat(row["TIMESTAMP"][:16] + "Z").timestamp() % HOUR
            tokens[minute] += int(row["GeneratedTokens"]) + int(row["ContextTokens"]) / 4
    top = max(tokens.values())
    hour = list(one_host(lambda t: round(0.5 * tokens[t % HOUR] / top, 3), HOUR, MINUTE, 16, WEEK))
    week = list(one_host(lambda _: 0.03, WEEK, devices=16))
    imported(tmp_path, week)
    found = report(imported(tmp_path, hour)).findings
    assert check_safe(found, week + hour) == 16 - math.ceil(8 * 1.25)


@pytest.mark.parametrize(("weeks", "utilization"), [(9, 0.03), (10, 0.04)])
def test_a_long_range_is_judged_on_its_last_four_weeks(tmp_path, weeks, utilization):
    first = one_host(lambda _: 0.02, 3 * HOUR, devices=1)
    last = one_host(lambda _: 0.04, 3 * HOUR, devices=1, start=weeks * WEEK - 3 * HOUR)
    finding = only(imported(tmp_path, [*first, *last]))
    assert finding["utilization"] == approx(utilization)
