"""Every query, against a real InfluxDB that the real collector filled from the simulator."""

import asyncio
import time
from dataclasses import replace

import pytest

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.influx.writer import InfluxWriter
from fleet_collector.settings import CollectorSettings
from fleet_core.settings import load
from fleet_core.units import DAY, HOUR, format_time
from fleetctl.simulator import build_fleet, write_tables
from fleetctl.simulator.hardware import L4, SimulatedJob
from fleetctl.simulator.running import Clock, feed
from tests.dashboards.grafana import DASHBOARDS, View
from tests.support.processes import fleetctl_json

CLOSED = int(time.time() // HOUR - 1) * HOUR  # the end of the last closed hour
START, END = CLOSED - 3 * DAY, CLOSED + 1800

AWKWARD = {
    "support": 'R&D "blue" team',
    "assistant": "it's a/b (c)|d",
    "devtools": r"7.5 a\b, c=$site",
    "creative": "7x5",
    "safety": "7.5",
}
NO_BUDGET = "ams1-r02"
UNPRICED = replace(L4, name="Prototype", driver_name="Prototype")


def awkward_fleet():
    """Return a fleet with faults, hard team names, and a workload that has no price."""

    def restyle(host):
        old = host.deployment
        job = (
            SimulatedJob(UNPRICED, "tiny", 100, 10, 10, 0.1, 0.01)
            if old.name == "images"
            else old.job
        )
        return replace(host, deployment=replace(old, team=AWKWARD.get(old.team, old.team), job=job))

    fleet = build_fleet(faults_during=(START, END))
    racks = [replace(rack, hosts=tuple(map(restyle, rack.hosts))) for rack in fleet.racks]
    return replace(fleet, racks=tuple(racks))


class Installation:
    def __init__(self, influx, folder, fleet, start, end, interval):
        self.influx, self.database = influx, influx.new_database()
        racks = write_tables(build_fleet(), folder)["racks"]
        racks.write_text(racks.read_text().replace(NO_BUDGET, "elsewhere"))
        self.config = folder / "collector.toml"
        self.config.write_text(f"""
            state_dir = "state"
            prices = "prices.csv"
            racks = "racks.csv"
            [influxdb]
            url = "{influx.url}"
            database = "{self.database}"
        """)
        settings, clock = load(CollectorSettings, self.config), Clock(start)
        with Pipeline(settings, clock) as pipeline:
            writer = InfluxWriter(pipeline.ledger, settings.influxdb)

            def ship():
                assert asyncio.run(writer.drain())

            # Shipping part way through an hour makes the rest of it a correcting entry.
            feed(pipeline, clock, fleet, end, interval, lambda: clock() % DAY < HOUR and ship())
            pipeline.maintain()
            ship()

    def view(self, uid, since=START, until=END, **chosen):
        return View(self.influx, self.database, uid, since, until, **chosen)

    def report(self, since, until, *options):
        span = ("--since", format_time(since), "--until", format_time(until))
        return fleetctl_json("report", "--config", self.config, *span, *options)


@pytest.fixture(scope="module")
def site(influx, tmp_path_factory):
    return Installation(influx, tmp_path_factory.mktemp("site"), awkward_fleet(), START, END, 600)


@pytest.mark.parametrize("since", [END - DAY, END - 30 * DAY], ids=["day", "month"])
@pytest.mark.parametrize("uid", DASHBOARDS)
def test_every_variable_and_every_column_of_every_panel_has_data(site, uid, since):
    view = site.view(uid, since, host="ams1-gpu03")
    assert all(options for name, options in view.options.items() if name != "rollup")
    for title in view.panels:
        rows = view.rows(title)
        columns = {column for row in rows for column in row}
        filled = {column for row in rows for column in row if row[column] is not None}
        assert all(view.targets(title)), title
        assert filled == columns, title


@pytest.mark.parametrize("uid", DASHBOARDS)
def test_alerts_are_annotations_that_follow_the_variables(site, uid):
    def texts(annotation, **chosen):
        rows = site.view(uid, **chosen).run(annotation["target"]["query"])
        return " ".join(row[annotation["target"]["textColumn"]] for row in rows)

    firing, resolved = DASHBOARDS[uid]["annotations"]["list"]
    assert texts(resolved)
    assert "legacy-ranker" in texts(firing)
    research = texts(firing, team="research")
    assert "legacy-ranker" not in research
    assert "ams1-r03" in research


REPORT_KEYS = {
    "Spend": "cost",
    "Busy spend": "busy_cost",
    "Idle spend": "idle_cost",
    "Held but idle": "allocated_idle_cost",
    "Held by nobody": "unallocated_cost",
    "Unobserved spend": "unobserved_cost",
    "Utilization": "utilization",
    "Memory in use": "memory_fraction",
    "Device-hours": "device_hours",
    "Unpriced device-hours": "unpriced_device_hours",
    "Accelerator energy": "energy_kwh",
    "Modelled share": "modelled_energy_fraction",
    "Input tokens": "input_tokens",
    "Output tokens": "output_tokens",
    "Requests": "requests",
    "Cost per million output tokens": "serving_cost_per_million_output_tokens",
    "Joules per output token": "joules_per_output_token",
}


def same(value):
    return None if value is None else pytest.approx(value, rel=1e-9, abs=1e-6)


# A long range reads closed hours, so its report ends with the last of them.
ranges = pytest.mark.parametrize(
    ("since", "until", "reported_until", "rollup"),
    [
        (END - DAY, END, END, ""),
        (START + 900, START + 5 * HOUR + 900, START + 5 * HOUR + 900, ""),
        (START + HOUR, CLOSED - HOUR, CLOSED - HOUR, "_hourly"),
        (END - 30 * DAY, END, CLOSED, "_hourly"),
    ],
    ids=["last day", "quarter hours", "whole hours", "last month"],
)


@ranges
def test_stats_tables_and_bars_equal_the_report(site, since, until, reported_until, rollup):
    report = site.report(since, reported_until, "--by", "team")
    compared = set()
    for uid in DASHBOARDS:
        view = site.view(uid, since, until)
        assert view.values["rollup"] == rollup
        for title, panel in view.panels.items():
            if panel["type"] == "stat" and title in REPORT_KEYS:
                assert view.number(title) == same(report["total"][REPORT_KEYS[title]]), title
                compared.add(title)
    assert compared == set(REPORT_KEYS)

    overview = site.view("fleet-cost", since, until)
    teams = {row["team"]: row for row in overview.rows("Teams")}
    bars = overview.rows("Spend by team")
    assert set(teams) == {row["team"] for row in report["rows"]}
    for row in report["rows"]:
        shown = teams[row["team"]]
        for title in set(shown) - {"team", "time"}:
            assert shown[title] == same(row[REPORT_KEYS[title]]), (row["team"], title)
        stacked = sum(bar["Spend"] or 0 for bar in bars if bar["team"] == row["team"])
        assert stacked == same(row["cost"] or 0)


def test_a_ratio_over_time_equals_the_report_for_its_hour(site):
    hour = CLOSED - 5 * HOUR
    report = site.report(hour, hour + HOUR, "--by", "accelerator")
    rows = site.view("fleet-cost", END - DAY).rows("Unit cost by accelerator")
    title = "Cost per million output tokens"
    shown = {row["accelerator"]: row[title] for row in rows if row["time"] == hour * 10**9}
    assert len(shown) == 4
    for row in report["rows"]:
        assert shown.get(row["accelerator"]) == same(row[REPORT_KEYS[title]])


@pytest.mark.parametrize("teams", [*AWKWARD.values(), list(AWKWARD.values())])
def test_names_with_spaces_quotes_and_slashes_select_only_themselves(site, teams):
    view = site.view("fleet-cost", team=teams)
    wanted = {teams} if isinstance(teams, str) else set(teams)
    everyone = {row["team"]: row for row in site.view("fleet-cost").rows("Teams")}
    assert {row["team"] for row in view.rows("Teams")} == wanted
    assert (view.number("Spend") or 0) == same(sum(everyone[t]["Spend"] or 0 for t in wanted))
    hosts = awkward_fleet().hosts
    owned = {host.deployment.name for host in hosts if host.deployment.team in wanted}
    assert set(view.options["workload"]) == owned


def test_what_is_unknown_is_a_dash_or_a_gap_and_never_zero(site):
    unpriced = site.view("fleet-cost", workload="images")
    assert unpriced.number("Spend") is None
    assert unpriced.number("Cost per million output tokens") is None
    assert unpriced.number("Unpriced device-hours") == same(8 * 72)
    assert not unpriced.rows("Spend by team")

    training = site.view("fleet-serving", workload="pretrain")
    assert training.number("Output tokens") is None
    assert not training.rows("Unit cost")
    assert site.view("fleet-racks", accelerator="TPU-v5e").number("Accelerator energy") is None

    racks = site.view("fleet-racks", rack=NO_BUDGET)
    assert {(row["Peak of budget"], row["Budget"]) for row in racks.rows("Racks")} == {(None, None)}
    assert not {row["Peak of budget"] for row in racks.rows("Draw against budget")} - {None}

    tpu = site.view("fleet-host", host="us-east5-tpu01")
    assert {(row["Power"], row["Power-throttled"]) for row in tpu.rows("Devices")} == {(None, None)}
    assert not {row["Power-throttled"] for row in tpu.rows("Throttled time")} - {None}


def test_the_planted_cases_stand_out(site):
    racks = site.view("fleet-racks").rows("Racks")
    hottest = max(racks, key=lambda row: row["Peak of budget"] or 0)
    assert (hottest["rack"], hottest["source"]) == ("ams1-r03", "bmc")
    assert hottest["Peak of budget"] == pytest.approx(0.95, abs=0.01)
    assert hottest["Power-throttled"] > 0.3

    hosts = site.view("fleet-utilization").rows("Least busy hosts")
    assert min(hosts, key=lambda row: row["Utilization"])["workload"] == "legacy-ranker"
    assert len(site.view("fleet-host", host="ams1-gpu03").rows("Devices")) == 8

    verdicts = site.view("fleet-savings").rows("Verdicts")
    best = max(verdicts, key=lambda row: row["Saving a month"])
    assert (best["workload"], best["Verdict"]) == ("chat", "migrate")
    assert "TPU-v6e" in best["Target"]


def test_a_new_installation_shows_its_first_minute_whatever_the_range(influx, tmp_path):
    fleet = build_fleet()
    new = Installation(influx, tmp_path, fleet, END, END + 60, 10)
    hourly = sum(8 * host.deployment.job.chip.price_per_hour for host in fleet.hosts)
    for days in (1, 7, 30):
        view = new.view("fleet-cost", END + 60 - days * DAY, END + 60)
        assert view.number("Spend") == same(hourly / 60)
        assert all(view.rows(title) for title in view.panels)
