"""Imports beside a collector: live data beats a file, whichever comes first."""

import pytest

from fleet_collector.app.imports import import_file
from fleet_collector.ingest.files.records import Options
from fleet_core.errors import InputError
from fleet_core.service import lock_state
from tests.collector.importing.books import COLUMNS, START, minutes, row
from tests.support.books import HOUR, ONE_DOLLAR, Books, Host, gpu, influx_toml, serving
from tests.support.processes import free_port

ROWS = minutes(0, 180, utilization_pct=100, output_tokens=10)


def take(books, rows=ROWS, **options):
    path = books.folder / "rows.csv"
    path.write_text("\n".join([COLUMNS, *rows]))
    return import_file(path, books.settings, Options(**options))


@pytest.mark.parametrize("import_first", [True, False])
def test_live_time_wins(tmp_path, import_first):
    with Books(tmp_path, prices=ONE_DOLLAR) as books:
        agent = Host("a", start=START + HOUR)
        live = [agent.sample(1200, [gpu(0, 0.0, owner=0)], [serving()]) for _ in range(3)]
        books.send(live[0])
        if import_first:
            take(books)
        books.send(*live[1:])
        if not import_first:
            assert take(books).already_booked_device_hours == 1
        total = books.total()
    assert (total["busy_cost"], total["idle_cost"]) == pytest.approx((2, 1))
    assert total["output_tokens"] == 120 * 10 + 3 * 1000


def test_a_row_that_is_partly_live_keeps_its_share_of_tokens(tmp_path):
    with Books(tmp_path, prices=ONE_DOLLAR) as books:
        books.send(Host("a", start=START).sample(180))
        take(books, [row(0, output_tokens=1000)], interval=HOUR)
        total = books.total()
    assert (total["cost"], total["output_tokens"]) == pytest.approx((1, 950))


def test_a_file_fills_an_agents_gap(tmp_path):
    with Books(tmp_path, prices=ONE_DOLLAR) as books:
        books.send(Host("a", start=START).sample())
        books.send(Host("a", start=START + 2 * HOUR, epoch="e2").sample())
        assert books.total()["unobserved_cost"] == pytest.approx(1)
        take(books)
        total = books.total()
    assert (total["cost"], total["unobserved_cost"]) == pytest.approx((3, 0))


def test_an_index_stands_for_every_card_that_had_it(tmp_path):
    with Books(tmp_path, prices=ONE_DOLLAR) as books:
        agent = Host("a", start=START)
        books.send(*(agent.sample(devices=[gpu(id=card)]) for card in ("old", "new")))
        assert take(books).booked_device_hours == 1
        assert books.total()["cost"] == pytest.approx(3)


def test_bad_rules_stop_it_before_anything_is_booked(tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: [{name: Idle, kind: low_utilization}]")
    with Books(tmp_path, toml='rules = "rules.yaml"\n') as books:
        (tmp_path / "rules.yaml").write_text("rules: [{name: X, kind: nonsense}]")
        with pytest.raises(InputError, match=r"rules\.yaml"):
            take(books)
        assert not books.report().rows


def test_influxdb_gets_the_same_total_with_no_collector(tmp_path, influx):
    database = influx.new_database()
    with Books(tmp_path, toml=influx_toml(influx.url, database), prices=ONE_DOLLAR) as books:
        take(books, ROWS[:100])
        assert take(books).warnings == []
    (sums,) = influx.query(database, "SELECT sum(cost) AS cost, sum(output_tokens) AS n FROM cost")
    assert (sums["cost"], sums["n"]) == pytest.approx((3, 1800))


def test_influxdb_being_down_is_a_warning_unless_a_collector_will_send(tmp_path):
    with Books(tmp_path, toml=influx_toml(f"http://127.0.0.1:{free_port()}", "fleet")) as books:
        assert "when the collector next runs" in take(books).warnings[0]
        with lock_state(books.settings.state_dir, "collector"):
            assert take(books, minutes(180, 200)).warnings == []
