"""Labels of the user's own in reports, budgets, exports, the API, reprice and InfluxDB."""

import csv
import json
import time

import pytest
from pytest import approx
from structlog.testing import capture_logs

from fleet_collector.ledger import repricing
from fleet_collector.web.questions import AskAdvice, AskExport, AskReport
from fleet_core.errors import InputError
from fleet_core.labels import label_key
from fleet_core.messages import Histogram, Workload
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, gpu, influx_toml, serving
from tests.support.processes import fleetctl, fleetctl_json
from tests.support.web import request, server

MAPPINGS = "if_label,if_value,set_label,set_value\n"
CENTRES = MAPPINGS + "team,search,cost_centre,cc-1\nteam,ads,cost_centre,cc-2\n"


def feed(books, start=T0, project="atlas"):
    """Book an hour: search has $2 of `project` and $1 of base, ads $1 of zeus, and nobody $4."""
    chat = serving(labels={"project": project}, ttft_seconds=Histogram((0.1, 1), (9, 0, 0)))
    search = Host("h1", start=start, team="search", labels={"project": "base"})
    books.send(
        search.sample(HOUR, [gpu(0, owner=0), gpu(1, owner=0), gpu(2)], [chat]),
        Host("h2", start=start, team="ads", labels={"Project": "zeus"}).sample(),
        Host("h3", start=start).sample(HOUR, [gpu(n) for n in range(4)]),
    )
    return books


def costs(books, *by, **options):
    rows = books.report(by=by, **options).rows
    return {"/".join(row[name] for name in by): approx(row["cost"]) for row in rows}


def test_any_label_groups_and_filters_with_its_latency(open_books):
    books = feed(open_books(prices=ONE_DOLLAR, mappings=CENTRES))
    assert costs(books, "project") == {"atlas": 2, "base": 1, "zeus": 1, "unassigned": 4}
    books.settle()
    assert costs(books, "cost_centre") == {"cc-1": 3, "cc-2": 1, "unassigned": 4}
    where = {"Cost Centre": ["CC-1"], "project": ["atlas", "zeus"]}
    assert costs(books, "host", where=where) == {"h1": 2}
    rows = books.rows("project")
    assert 0 < rows["atlas"]["ttft_p95_seconds"] <= 0.1
    assert rows["base"]["ttft_p95_seconds"] is None
    with pytest.raises(InputError, match=r"mean project.*plan, cost_centre, job, namespace, pro"):
        books.report(by=["projet"])
    for key in books.total():
        with pytest.raises(InputError, match="is built in"):
            label_key(key)


def test_unassigned_cost_is_spread_over_a_labels_values(open_books):
    books = feed(open_books(prices=ONE_DOLLAR))
    spread = {"atlas": 4, "base": 2, "zeus": 2, "unassigned": 0}
    assert costs(books, "project", spread=True) == spread
    assert books.total(where={"project": ["atlas"]}, spread=True)["cost"] == approx(4)
    assert costs(books, "team", "project", spread=True) == {
        "search/atlas": 4,
        "search/base": 2,
        "ads/zeus": 2,
        "unassigned/unassigned": 0,
    }


def test_values_past_the_limit_are_other_in_reports_and_exports(open_books):
    books = feed(open_books(prices=ONE_DOLLAR, toml="[report]\nmax_label_values = 1"))
    assert costs(books, "project") == {"atlas": 2, "other": 2, "unassigned": 4}
    assert costs(books, "project", where={"project": ["zeus"]}) == {"zeus": 1}
    assert "project has 3 values" in books.report(by=["project"]).notes[0]
    document = AskExport(since="2026-03", format="focus").answer(books.settings, books.now)
    spend = {}
    for row in csv.DictReader(document.body.decode().splitlines()):
        project = json.loads(row["Tags"]).get("project")
        spend[project] = spend.get(project, 0) + float(row["BilledCost"])
    assert spend == approx({"atlas": 2, "other": 2, None: 4})
    assert any("project has 3 values" in warning for warning in document.warnings)


def test_budgets_by_label_are_forecast_and_raise_a_finding(open_books):
    budgets = "team,label_project,label_host,monthly_budget\nads,,,9\n,ATLAS,,1\nsearch,base,h1,9\n"
    books = feed(open_books(prices=ONE_DOLLAR, budgets=budgets, now=T0 + HOUR))
    books.pipeline.finish()
    assert [(row.name, row.spent, row.budget) for row in books.report().forecast.labels] == [
        ("project=ATLAS", approx(2), 1),
        ("host=h1, project=base, team=search", approx(1), 9),
    ]
    books.now += 60
    report = books.report(where={"project": ["atlas"]})
    assert [row.name for row in report.forecast.rows] == ["project=ATLAS"]
    assert [f["subject"] for f in report.findings if f["kind"] == "budget_overrun"] == [
        "project=ATLAS"
    ]


def test_the_api_the_page_and_a_remote_command_take_labels(open_books):
    books = feed(open_books(prices=ONE_DOLLAR, mappings=CENTRES), project="<b>a=b")
    with server(books) as url:
        asked = ("--since", "2026-03", "--by", "project", "--where", "cost_centre=cc-1")
        rows = fleetctl_json("report", "--url", url, *asked)["rows"]
        assert [row["project"] for row in rows] == ["<b>a=b", "base"]
        page = request(url, "/?since=2026-03&by=project&where=project%3D<b>a%3Db&where=").text
        assert "Spend by project" in page
        assert "<b>a=b" not in page
        assert "zeus" not in page
        for bad, cause in (("colour=red", "known ones are team"), ("project", "not a filter")):
            reply = request(url, f"/api/v1/report?where={bad}")
            assert (reply.status, cause in reply.text) == (400, True)


def test_a_mapping_is_applied_to_the_past_after_a_dry_run(open_books):
    books = feed(open_books(prices=ONE_DOLLAR))
    books.settle()
    books.write_tables(mappings=CENTRES)
    command = (
        "reprice",
        "--config",
        books.config,
        "--since",
        "2026-03-02",
        "--until",
        "2026-03-03",
    )
    tried = fleetctl_json(*command, "--dry-run", "--by", "cost_centre")
    moved = {row["cost_centre"]: row["change"] for row in tried["rows"]}
    assert moved == approx({"cc-1": 3, "cc-2": 1, "unassigned": -4})
    assert costs(books, "cost_centre") == {"unassigned": 8}
    assert "add --by cost_centre" in fleetctl(*command).stdout
    assert costs(books, "cost_centre") == {"cc-1": 3, "cc-2": 1, "unassigned": 4}


def test_an_import_matches_names_loosely_and_names_the_rows_that_are_left(open_books):
    books = open_books(
        hosts="host,site,rack,label_project\n"
        "GPU-01,ams1,r1,a\ngpu-02.example.net,ams1,,b\ngpu-9,,,\n",
        prices="accelerator,price,per,site\nH100-SXM,2,device-hour,AMS1\n",
        racks="rack,budget_watts\nR1,450\n",
    )
    (file := books.folder / "rows.csv").write_text(
        "time,host,device,accelerator,utilization_pct,power_watts,team\n"
        + "".join(
            f"2026-03-02T00:{minute:02}Z,{host},0,H100-SXM,90,600,{team}\n"
            for minute in range(0, 60, 5)
            for host, team in (("gpu-01", "search"), ("gpu-02", "Search"))
        )
    )
    imported = fleetctl_json("import", file, "--config", books.config)
    assert costs(books, "project") == {"a": 2, "b": 2}
    report = books.report()
    assert "rack_power" in {finding["kind"] for finding in report.findings}
    for said in (imported["warnings"], report.notes):
        assert "gpu-9, which matches no known host" in str(said)
        assert "Search and search differ only in letter case" in str(said)


def test_a_mapping_row_that_no_workload_has_is_named(open_books):
    rows = "project,atlas,env,a\nproject,late,env,b\nproject,altas,env,c\nworkload,chat,tier,a\n"
    books = feed(open_books(prices=ONE_DOLLAR, mappings=MAPPINGS + rows))
    later = Host("h1", start=T0 + HOUR, epoch="e2", team="search", labels={"project": "base"})
    for name, project in (("chat", "late"), ("other", "x")):
        books.send(later.sample(HOUR, [gpu(owner=0)], [serving(name, labels={"project": project})]))
    (said,) = (note for note in books.report().notes if "mappings" in note)
    assert "has altas, which matches no known project; did you mean atlas" in said


def test_the_collector_names_a_row_that_matches_nothing_once(open_books):
    books = feed(open_books(prices=ONE_DOLLAR, racks="rack,budget_watts\nr9,9000\n"))
    with capture_logs() as logs:
        for _ in range(2):
            books.pipeline.maintain()
            books.now += HOUR
    assert str(logs).count("r9, which matches no known rack") == 1


def test_namesakes_of_two_teams_keep_their_own_latency_and_advice(open_books):
    books = open_books(prices=ONE_DOLLAR, now=T0 + DAY)
    fast, slow = (Histogram((0.1, 1), counts) for counts in ((9, 0, 0), (0, 9, 0)))
    held = [gpu(owner=0)]
    books.send(
        Host("x", team="x").sample(HOUR, held, [serving(ttft_seconds=fast)]),
        Host("y", team="y").sample(HOUR, held, [Workload("chat", "llama")]),
        Host("fx", team="x").sample(HOUR, [], [serving(role="frontend", ttft_seconds=slow)]),
        Host("fy", team="y").sample(HOUR, [], [serving(role="frontend", ttft_seconds=slow)]),
    )
    books.settle()
    rows = books.rows("team")
    assert rows["x"]["ttft_p99_seconds"] <= 0.1 < rows["y"]["ttft_p99_seconds"]
    assert [rows[team]["output_tokens"] for team in "xy"] == [1000, 1000]
    advice = AskAdvice().answer(books.settings, books.now).workloads
    assert sorted((each.team, each.devices) for each in advice) == [("x", 1), ("y", 1)]


NOW = int(time.time()) // HOUR * HOUR


def from_influx(books, by):
    rows = AskReport(by=(by,), source="influxdb").answer(books.settings, books.now).rows
    return {row[by]: approx(row["cost"]) for row in rows}


def test_only_listed_labels_are_tags_and_their_values_are_limited(open_books, influx):
    database = influx.new_database()
    toml = influx_toml(influx.url, database, 'labels = ["project"]\nmax_label_values = 3')
    books = open_books(prices=ONE_DOLLAR, mappings=CENTRES, toml=toml, now=NOW)
    assert feed(books, NOW - 3 * HOUR).ship()
    late = Host("h4", start=NOW - 3 * HOUR, labels={"project": "late"})
    books.send(late.sample())
    assert books.ship()
    expected = {"atlas": 2, "base": 1, "zeus": 1, "other": 1, "unassigned": 4}
    assert from_influx(books, "project") == expected
    assert "cost_centre" not in str(influx.query(database, "SHOW TAG KEYS"))
    with pytest.raises(InputError, match="unknown dimension 'cost_centre'"):
        from_influx(books, "cost_centre")


def test_a_tag_that_is_listed_later_leaves_no_correction_without_its_entry(open_books, influx):
    database = influx.new_database()
    books = open_books(prices=ONE_DOLLAR, toml=influx_toml(influx.url, database), now=NOW)
    assert feed(books, NOW - 3 * HOUR).ship()
    books._toml += 'labels = ["project", "cost_centre"]\n'
    books.write_tables(mappings=CENTRES)
    repricing.apply(books.ledger, books.settings.tables().terms, 0, NOW)
    assert books.ship()
    assert from_influx(books, "cost_centre") == {"cc-1": 3, "cc-2": 1, "unassigned": 4}
    assert from_influx(books, "project") == {"atlas": 2, "base": 1, "zeus": 1, "unassigned": 4}


def test_a_restore_cancels_entries_under_their_tags(open_books, influx, tmp_path):
    toml = influx_toml(influx.url, influx.new_database(), 'labels = ["project"]')
    books = open_books(prices=ONE_DOLLAR, toml=toml, now=NOW)
    assert feed(books, NOW - 3 * HOUR).ship()
    before = from_influx(books, "project")
    fleetctl("backup", tmp_path / "backup", "--config", books.config)
    for name in ("p", "q"):
        books.send(Host(name, start=NOW - 2 * HOUR, labels={"project": name}).sample())
    assert books.ship()
    assert from_influx(books, "project") == before | {"p": 1, "q": 1}
    books.pipeline.close()
    fleetctl("restore", tmp_path / "backup", "--config", books.config, "--replace")
    books.open()
    assert books.ship()
    assert from_influx(books, "project") == before
