"""Listing, undoing, replacing and trying imports, and what they leave alone."""

import math

import pytest
from msgspec import to_builtins
from pytest import approx

from fleet_collector.alerting.racks import racks
from fleet_collector.app.imports import Importer, import_file
from fleet_collector.ingest.files import merge
from fleet_collector.ingest.files.records import Options
from fleet_collector.ledger import batches, coverage
from fleet_core.errors import InputError
from fleet_core.units import format_time
from tests.collector.importing.books import COLUMNS, START, minutes, row
from tests.support.books import (
    DAY,
    HOUR,
    ONE_DOLLAR,
    Books,
    Host,
    gpu,
    influx_toml,
    price_list,
    serving,
)
from tests.support.processes import fleetctl, fleetctl_json

UUID = "GPU-00000000-1111-2222-3333-444444444444"
MARCH = {"since": "2026-03-01", "until": "2026-04-01"}


def text(*rows):
    return "\n".join([COLUMNS, *rows])


def costs(books, by="team", **options):
    return {name: row["cost"] for name, row in books.rows(by, **options).items()}


def test_a_user_tries_books_corrects_and_undoes_an_import(open_books, tmp_path):
    books = open_books(prices=ONE_DOLLAR)
    config, wrong, right = ("-c", books.config), tmp_path / "wrong.csv", tmp_path / "right.csv"
    wrong.write_text(text(*minutes(0, 120, team="ads")))
    right.write_text(text(*minutes(60, 180, team="search")))
    tried = fleetctl_json("import", wrong, "--dry-run", *config)
    assert (tried["batch"], tried["cost_change"], costs(books)) == (None, approx(2), {})
    first = fleetctl_json("import", wrong, *config)["batch"]
    assert "rises by $1.00" in fleetctl("import", right, "--replace", *config).stdout
    assert costs(books) == approx({"ads": 1, "search": 2})

    listed = fleetctl_json("imports", "list", *config)["imports"]
    assert [(each["source"], each["replaces"], each["device_hours"]) for each in listed] == [
        (str(wrong), False, 2),
        (str(right), True, 2),
    ]
    second = listed[1]["batch"]
    assert "would fall by $1.00" in fleetctl("imports", "undo", second, "--dry-run", *config).stdout
    assert fleetctl_json("imports", "undo", second, *config)["cost_change"] == approx(-1)
    assert costs(books) == approx({"ads": 2})
    assert "undone already" in fleetctl("imports", "undo", second, *config, status=2).stderr
    assert "no batch 99" in fleetctl("imports", "undo", 99, *config, status=2).stderr
    assert [each.id for each in batches.listing(books.ledger) if each.state == "booked"] == [first]


def test_undo_gives_back_the_whole_report_and_the_room(open_books):
    capacity = "accelerator,count,from,until,price\nH100-SXM,1,2026-03-01,2026-03-02,0.5\n"
    tables = {"racks": "rack,budget_watts\nr1,1000\n", "hosts": "host,rack\na,r1\n"}
    books = open_books(prices=ONE_DOLLAR, capacity=capacity, **tables)
    books.send(Host("b", start=START + DAY).sample())
    before = books.report(by=["host"], **MARCH)
    rows = minutes(-60, 200, (0, 1), utilization_pct=1, host_watts=2000, memory_used_mib=9000)
    summary = books.take(text(*rows))
    assert {finding.kind for finding in summary.findings} >= {"low_utilization", "rack_power"}
    Importer(books.settings).undo(summary.batch)
    assert to_builtins(books.report(by=["host"], **MARCH)) == to_builtins(before)
    (rack,) = racks(books.settings.state_dir, books.settings.tables(), 0, math.inf)
    assert rack.peak_watts is None
    assert books.ledger.db.execute("SELECT count(*) FROM bodies").fetchone() == (0,)


def test_the_same_file_again_takes_no_more_room_and_outlasts_the_first(open_books):
    books = open_books(prices=ONE_DOLLAR)
    first, _ = (books.take(text(*minutes(0, 60))) for _ in range(2))
    assert books.ledger.db.execute("SELECT count(*) FROM bodies").fetchone() == (4,)
    assert Importer(books.settings).undo(first.batch).cost_change == 0
    assert books.total()["cost"] == approx(1)


def test_replace_never_wins_over_an_agent(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host("a", start=START, team="live").sample())
    summary = books.take(text(*minutes(0, 120, team="filed")), replace=True)
    assert (summary.booked_device_hours, costs(books)) == (1, approx({"live": 1, "filed": 1}))


def test_an_import_that_fails_part_way_books_nothing(open_books, monkeypatch):
    books = open_books(prices=ONE_DOLLAR)
    books.take(text(*minutes(0, 60, host="z")))
    monkeypatch.setattr(merge, "_ROWS_PER_TRANSACTION", 1)
    with pytest.raises(InputError, match="name devices the same way"):
        books.take(text(*minutes(0, 60), *minutes(0, 60, [UUID], host="z")))
    assert (costs(books, "host"), len(batches.listing(books.ledger))) == (approx({"z": 1}), 1)


def test_influxdb_follows_a_replacement_and_an_undo(open_books, influx):
    database = influx.new_database()
    books = open_books(prices=ONE_DOLLAR, toml=influx_toml(influx.url, database))

    def stored():
        query = "SELECT sum(cost) FROM {} WHERE team = '{}'".format
        found = [influx.query(database, query(m, t)) for m in ("cost", "cost_hourly") for t in "xy"]
        return [rows[0]["sum"] for rows in found]

    books.take(text(*minutes(0, 120, team="x")))
    batch = books.take(text(*minutes(0, 60, team="y")), replace=True).batch
    assert stored() == approx([1, 1] * 2)
    Importer(books.settings).undo(batch)
    assert stored() == approx([2, 0] * 2)


@pytest.mark.parametrize("import_first", [True, False])
@pytest.mark.parametrize("price", ["H100-SXM,1,device-hour", "H100-SXM,2,host-hour"])
def test_live_data_takes_exactly_its_own_device(open_books, import_first, price):
    books = open_books(prices=price_list(price))
    rows = text(*minutes(0, 60, team="x"), *minutes(0, 60, [1], team="y"))
    steps = [
        lambda: books.take(rows),
        lambda: books.send(Host("a", start=START, team="x").sample()),
    ]
    for step in steps if import_first else reversed(steps):
        step()
    assert costs(books) == approx({"x": 1, "y": 1})


def test_a_displaced_peak_of_memory_goes_with_its_row(open_books):
    books = open_books()
    used = {"memory_used_mib": 81920 * 0.9}
    books.take(text(*minutes(0, 60, **used), *minutes(60, 120, memory_used_mib=81920 * 0.3)))
    memory = {"memory_used_bytes": 1, "memory_total_bytes": 10}
    books.send(Host("a", site="", start=START).sample(HOUR, [gpu(**memory)]))
    for _ in ("before settling", "after"):
        for by in ("team", "host"):
            for edges in (MARCH, {"since": "2026-03-01", "until": "2026-03-01T01:30"}):
                assert books.total(by=[by], **edges)["peak_memory_fraction"] == approx(0.3)
        books.settle()


@pytest.mark.parametrize("command", ["import", "reprice"])
def test_edited_prices_reach_only_the_time_that_is_named(open_books, command):
    books = open_books(prices=ONE_DOLLAR, now=START + 2 * DAY + 60)
    host = Host(start=START + 2 * DAY)
    books.send(Host("old", start=START + DAY).sample(), host.sample(60))
    books.write_tables(prices=price_list("H100-SXM,9,device-hour"))
    if command == "import":
        books.take(text(row(0)), interval=HOUR)
    else:
        fleetctl("reprice", "--since", "2026-03-01", "--until", "2026-03-02", "-c", books.config)
        books.send(Host("a", start=START).sample())
    books.now += HOUR
    books.send(host.sample(HOUR - 60))
    assert costs(books, "host") == approx({"a": 9, "old": 1, "h1": 1})


@pytest.mark.parametrize(
    "sources", ["live live", "live file", "file live", "file file", "one-file"]
)
def test_one_card_under_two_host_names_is_billed_once_and_named(open_books, sources):
    books, names = open_books(prices=ONE_DOLLAR), ("gpu-01", "gpu-01.example.com")
    rows = {name: minutes(0, 60, [UUID], host=name, output_tokens=1) for name in names}
    hosts = {name: Host(name, start=START) for name in names}
    work = ([gpu(id=UUID, owner=0)], [serving(output_tokens=10)])
    if sources == "one-file":
        assert "both reported" in books.take(text(*rows[names[0]], *rows[names[1]])).warnings[0]
    elif sources == "live live":
        for _ in range(6):
            books.send(*(host.sample(600, *work) for host in hosts.values()))
    else:
        for name, source in zip(names, sources.split(), strict=True):
            if source == "file":
                books.take(text(*rows[name]))
            else:
                books.send(*(hosts[name].sample(600, *work) for _ in range(6)))
    report = books.report()
    assert (report.total["cost"], report.total["output_tokens"]) == (approx(1), 60)
    assert any(
        f"gpu-01 and gpu-01.example.com both reported device {UUID}" in n for n in report.notes
    )


def test_a_card_that_moves_to_another_host_is_billed_on_both_without_a_warning(open_books):
    books = open_books(prices=ONE_DOLLAR)
    for name, start in (("old", START), ("new", START + HOUR)):
        host = Host(name, start=start)
        books.send(*(host.sample(1200, [gpu(id=UUID)]) for _ in range(3)))
    assert costs(books, "host") == approx({"old": 1, "new": 1})
    assert not any("both reported" in note for note in books.report().notes)


def test_a_files_team_yields_to_the_hosts_table_and_a_workloads_own_does_not(open_books, tmp_path):
    books = open_books(prices=ONE_DOLLAR, hosts="host,team\na,table\n")
    rows = ["time,host,device,accelerator,utilization_pct,workload,team,workload_team"]
    for minute in range(0, 120, 5):
        rows += [f"{START + 60 * minute},a,{n},H100-SXM,1,w{n},t{n},{'own' * n}" for n in (0, 1)]
    imported = books.take("\n".join(rows)).findings
    assert costs(books) == approx({"table": 2, "own": 2})
    tested = fleetctl_json("rules", "backtest", books.folder / "rows.csv", "-c", books.config)
    expected = {"w0": "table", "w1": "own"}
    assert {each.subject: each.labels["team"] for each in imported} == expected
    assert {each["subject"]: each["labels"]["team"] for each in tested["alerts"]} == expected


def test_only_ranges_with_simulated_data_say_so_and_give_its_share(open_books):
    books, real = open_books(), Host()
    books.send(Host("made-up", team="demo").sample(simulated=True))
    books.send(*(real.sample() for _ in range(3)))

    def share(**options):
        report = books.report(**options)
        return report.simulated, report.simulated_fraction

    assert share() == (True, 0.25)
    assert share(where={"team": ["demo"]}) == (True, 1)
    assert share(since=format_time(real.time - HOUR)) == share(where={"host": ["h1"]}) == (False, 0)
    assert (
        "25% of it SIMULATED" in fleetctl("report", "--since", "2026-03", "-c", books.config).stdout
    )


def test_a_failed_import_leaves_no_host_to_the_next_batch(open_books):
    books = open_books(prices=ONE_DOLLAR)

    def interrupt(stage, _):
        if stage == "booking":
            raise KeyboardInterrupt

    (path := books.folder / "stopped.csv").write_text(text(*minutes(0, 5, host="stopped")))
    with pytest.raises(KeyboardInterrupt):
        import_file(path, books.settings, Options(), interrupt)
    books.take(text(*minutes(0, 5, host="kept")))
    assert [series.host for series, _ in coverage.imported_fleet(books.ledger)] == ["kept"]


@pytest.mark.parametrize(
    ("names", "cost"),
    [
        (["h", "H.example.com"], 1),
        (["h.example.com", "h"], 1),
        (["h.a", "h.b"], 2),
        (["h", "h2"], 2),
    ],
)
def test_a_short_id_is_one_card_only_under_a_hosts_name_with_and_without_its_domain(
    open_books, names, cost
):
    books = open_books(prices=ONE_DOLLAR)
    agents = [Host(name) for name in names]
    books.send(*(host.sample(HOUR / 4) for _ in range(4) for host in agents))
    report = books.report()
    assert report.total["cost"] == approx(cost)
    assert any("both reported" in note for note in report.notes) == (cost == 1)


def test_label_columns_past_the_limit_read_other_and_cost_no_money(tmp_path):
    keys = [f"k{number:02}" for number in range(20)]
    header = ",".join(["time,host,device,accelerator", *(f"label_{key}" for key in keys)])
    rows = [f"2026-03-02T0{hour}:00Z,h1,0,H100-SXM{',x' * 20}" for hour in (0, 1)]
    with Books(tmp_path, prices=ONE_DOLLAR) as books:
        books.take("\n".join([header, *rows, ""]))
        found = [
            {name: row["cost"] for name, row in books.rows(key).items()} for key in keys[15:17]
        ]
    assert found == [{"x": approx(2)}, {"other": approx(2)}]


def test_one_host_name_at_two_sites_is_not_taken_for_a_shared_device(tmp_path):
    rows = [f"2026-03-02T0{n}:00Z,h1,{at},0,H100-SXM,{at}" for n in (0, 1) for at in ("ams", "fra")]
    with Books(tmp_path) as books, pytest.raises(InputError, match="no two hosts share a name"):
        books.take("\n".join(["time,host,site,device,accelerator,workload", *rows, ""]))
