"""What any release stored opens whole, and goes on working."""

import contextlib
import gzip
import json
import shutil
import sqlite3

import msgspec
import pytest
from pytest import approx

from fleet_agent.delivery.store import Store
from fleet_collector.alerting.queries import current_alerts
from fleet_collector.alerting.silences import list_silences
from fleet_collector.app.savings import list_savings
from fleet_collector.ledger import closed, closings, logins, reconciliations, schema, streams
from fleet_collector.ledger.alerts.receivers import read_status
from fleet_collector.ledger.archive import layout, moving
from fleet_collector.ledger.store import Ledger
from fleet_core import database as databases
from tests.collector.archive.support import ragged_report
from tests.collector.jobs.support import listing
from tests.support.books import price_list
from tests.support.nvml import Nvml
from tests.support.processes import FLEETCTL, Process, wait_for
from tests.upgrade import record
from tests.upgrade.record import DATABASES, NOW, STORED, TABLES

each_release = pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda p: p.name)


def unpack(stored, folder):
    folder.mkdir(parents=True)
    for name in DATABASES:
        (folder / name).write_bytes(gzip.decompress((stored / f"{name}.gz").read_bytes()))
    return json.loads((stored / "expected.json").read_text())


def open_all(open_books, tmp_path, name, influx_url="http://127.0.0.1:1", database="unused"):
    """Open a state folder's three files as the daemons do. Only `ship` contacts a server."""
    toml = record.settings(influx_url, database, "http://127.0.0.1:1")
    books = open_books(name, now=NOW, toml=toml, **TABLES)
    with contextlib.closing(Store(tmp_path / name / "state", 3600, 2**20)) as store:
        store.read_contents()
    return books


def schemas(folder):
    found = []
    for name in DATABASES:
        with contextlib.closing(sqlite3.connect(folder / name)) as db:
            for (table,) in db.execute("SELECT name FROM sqlite_master ORDER BY 1").fetchall():
                found.append((table, db.execute(f"PRAGMA table_info({table})").fetchall()))
    return found


@each_release
def test_an_upgraded_file_has_the_tables_of_a_new_one(stored, open_books, tmp_path):
    """This fails if a released migration step is edited in place."""
    unpack(stored, tmp_path / "old/state")
    for name in ("old", "new"):
        open_all(open_books, tmp_path, name)
    assert schemas(tmp_path / "old/state") == schemas(tmp_path / "new/state")


def test_todays_formats_have_a_fixture(open_books, tmp_path):
    """Run `python -m tests.upgrade.record` to mend this."""
    open_all(open_books, tmp_path, "new")
    versions = record.versions(*(tmp_path / "new/state" / name for name in DATABASES))
    stored = STORED / "-".join(f"{name}{number}" for name, number in versions.items())
    assert (stored / f"archive{layout.VERSION}").is_dir()
    with logins.writing(tmp_path):
        pass
    assert (stored / f"access{record.versions(tmp_path / logins.FILE)['access']}").is_dir()


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/access*")), ids=lambda p: p.parent.name)
def test_tokens_keep_their_limits_and_stay_revoked(stored, tmp_path):
    packed = (stored / f"{logins.FILE}.gz").read_bytes()
    (tmp_path / logins.FILE).write_bytes(gzip.decompress(packed))
    secrets = json.loads((stored / "secrets.json").read_text())
    ads, old = (logins.token(tmp_path, logins.hashed(secrets[name])) for name in ("ads", "old"))
    assert (ads.role, ads.teams, ads.works(NOW)) == ("operator", ("ads",), True)
    assert not old.works(NOW)
    assert [each.subject for each in logins.changes(tmp_path, 10)] == ["old", "old", "ads"]


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/archive*")), ids=lambda p: p.parent.name)
def test_archived_days_are_read_and_brought_back(stored, open_books, tmp_path):
    state = shutil.copytree(stored, tmp_path / "books/state")
    (state / "ledger.db").write_bytes(gzip.decompress((state / "ledger.db.gz").read_bytes()))
    expected = json.loads((stored / "expected.json").read_text())
    books = open_books(**record.ARCHIVED)
    for _ in ("archived", "brought back"):
        found = {repr(path): value for path, value in ragged_report(books).items()}
        assert {path: found[path] for path in expected["report"]} == approx(expected["report"])
        assert {job.id: job.cost for job in listing(books).jobs} == approx(expected["jobs"])
        moving.restore(books.ledger, 0, books.now)


def tables(db):
    return {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


@pytest.mark.parametrize("version", range(2, len(schema.STEPS) + 1))
def test_each_table_that_a_format_adds_has_a_stored_row(version, tmp_path):
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        databases.migrate(db, "ledger", schema.STEPS[: version - 1])
        before = tables(db)
        databases.migrate(db, "ledger", schema.STEPS[:version])
        empty = tables(db) - before
    for number, packed in enumerate(STORED.glob(f"*-ledger{version}-*/**/ledger.db.gz")):
        (path := tmp_path / f"{number}.db").write_bytes(gzip.decompress(packed.read_bytes()))
        with contextlib.closing(sqlite3.connect(path)) as db:
            empty = {name for name in empty if not db.execute(f"SELECT 1 FROM {name}").fetchone()}
    assert not empty


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/month-end")), ids=lambda p: p.parent.name)
def test_savings_bills_and_unfinished_changes_to_closed_months_go_on(stored, open_books, tmp_path):
    (state := tmp_path / "books/state").mkdir(parents=True)
    (state / "ledger.db").write_bytes(gzip.decompress((stored / "ledger.db.gz").read_bytes()))
    expected = json.loads((stored / "expected.json").read_text())
    books = open_books(**record.MONTH_END | {"prices": price_list("H100-SXM,5,device-hour")})
    books.settle()
    found = record.month_end_figures(books)
    assert found == approx(expected["figures"])
    # The bill's amount, February at its new price, and a family's rule as March was closed with it.
    assert (found["a in month 3"], found["winter in month 2"]) == approx((12, 5))
    assert found["platform"] > 0

    (saving,) = [e for e in list_savings(books.settings, books.now).savings if e.state != "open"]
    assert expected["saving"].items() <= msgspec.to_builtins(saving).items()
    bill = reconciliations.latest(books.ledger, "2026-03")
    assert (bill.source, bill.invoice_total, bill.applied) == ("bill.csv", 12, True)
    assert [each.month for each in closings.in_force(books.ledger)] == ["2026-03"]
    posted = closed.posted(books.ledger, 0, books.now + 3600)
    assert sorted(each.cause.kind for each in posted) == ["late_data", "reprice"]


@each_release
def test_the_collectors_state_goes_on(stored, open_books, tmp_path, influx):
    state, database = tmp_path / "old/state", influx.new_database()
    expected = unpack(stored, state)
    books = open_all(open_books, tmp_path, "old", influx.url, database)
    report = books.report(by=["host"], until="2026-03-03")
    assert report.total["cost"] == approx(3 * 2 + 2 + 2 * 2 * 0.5)
    for until, unused in (("2026-03-03", 2), ("2026-03-02T01:00", 1)):
        assert books.total(until=until)["unused_capacity_cost"] == approx(unused)
    for row, was in zip(
        [report.total, *report.rows], [expected["total"], *expected["rows"]], strict=True
    ):
        assert {key: row[key] for key in was} == approx(was)

    assert "rack_power" in {
        alert.kind for alert in current_alerts(state) if alert.state == "firing"
    }
    assert len(list_silences(state, NOW)) == 1
    with contextlib.closing(sqlite3.connect(state / "alerts.db")) as db:
        assert read_status(db, NOW)[0].queued > 0

    topic, payload = expected["missing"]
    (ack,) = books.send((topic, payload.encode()), (topic, payload.encode()))
    total = books.total(until="2026-03-03")
    assert (ack.ranges, total["output_tokens"]) == (((1, 36),), 36_000)
    assert books.ship()
    (row,) = influx.query(database, "SELECT sum(cost), sum(output_tokens) FROM cost")
    assert (row["sum"], row["sum_1"]) == approx((total["cost"], 36_000))


@each_release
def test_a_spool_is_delivered(stored, tmp_path, mosquitto):
    ((epoch, low, high),) = unpack(stored, tmp_path / "agent")["spool"]
    config = tmp_path / "collector.toml"
    config.write_text(
        f'state_dir = "state"\nlisten = "off"\n[mqtt]\nurl = "{mosquitto.url}"\n'
        '[ledger]\nmax_age = "36500d"\nmax_ahead = "36500d"\n'
    )
    agent = [
        *FLEETCTL,
        "agent",
        "run",
        "-c",
        record.agent_config(tmp_path / "agent", mosquitto.url),
    ]

    def delivered():
        with Ledger.read(tmp_path / "state") as ledger:
            held = {stream.epoch: stream.ranges for stream in streams.load(ledger, "spooled")}
        return held.get(epoch) == ((low, high),)

    with (
        Process([*FLEETCTL, "collector", "run", "-c", config], tmp_path / "collector.log"),
        Nvml(tmp_path / "nvml") as nvml,
        Process(agent, tmp_path / "agent.log", env=nvml.env),
    ):
        wait_for(delivered, "the stored samples", 120)
