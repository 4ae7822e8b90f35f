"""Backing up a running collector, and restoring it."""

import os
import shutil
import subprocess
import threading
import time

import pytest
from pytest import approx

from fleet_collector.app import backups
from fleet_collector.ledger import lineage, queries, streams
from fleet_collector.ledger.store import Ledger
from fleet_collector.views.status import read_fleet_status
from fleet_core import service
from fleet_core.errors import InputError
from fleet_cost.usage import usage_of
from tests.support.books import DAY, ONE_DOLLAR, T0, Host, gpu, influx_toml, serving
from tests.support.processes import fleetctl


def work(host, length=3600):
    return host.sample(length, [gpu(owner=0)], [serving()])


def test_a_backup_taken_during_intake_holds_exactly_what_it_acknowledged(open_books, tmp_path):
    books, host = open_books(), Host()
    books.send(work(host, 1))
    copies = [tmp_path / f"copy{n}" for n in range(5)]
    copying = threading.Thread(
        target=lambda: [backups.back_up(books.settings.state_dir, copy) for copy in copies]
    )
    copying.start()
    while copying.is_alive():
        books.send(work(host, 1))
        books.pipeline.settle()
    for copy in copies:
        with Ledger.read(copy) as ledger:
            ((_, last),) = streams.load(ledger, "h1")[0].ranges
            assert usage_of(queries.totals(ledger, T0, T0 + DAY)[()]).output_tokens == 1000 * last


def test_influxdb_equals_the_ledger_after_each_restore(open_books, influx, tmp_path):
    database = influx.new_database()
    books = open_books(prices=ONE_DOLLAR, toml=influx_toml(influx.url, database, "raw = false"))
    host, config = Host(), ("--config", books.config)

    def agree(cost, tokens):
        assert books.ship()
        assert (books.total()["cost"], books.total()["output_tokens"]) == approx((cost, tokens))
        for name in ("cost", "cost_hourly"):
            (row,) = influx.query(database, f"SELECT sum(cost), sum(output_tokens) FROM {name}")
            assert (row["sum"], row["sum_1"]) == approx((cost, tokens))

    def restore(name):
        books.pipeline.close()
        backups.restore(tmp_path / name, books.settings.state_dir, replace=True)
        books.open()

    books.send(work(host))
    books.ship()
    books.send(work(host))  # not yet in InfluxDB when the backup is taken
    fleetctl("backup", tmp_path / "first", *config)
    books.send(work(host), work(host))
    agree(4, 4000)

    restore("first")
    books.send(work(host))  # the two hours that are gone come back as unobserved
    agree(5, 3000)
    backups.back_up(books.settings.state_dir, tmp_path / "second")
    books.send(work(host))
    agree(6, 4000)
    restore("second")
    agree(5, 3000)
    restore("first")
    agree(2, 2000)
    assert len(list(books.settings.state_dir.glob("replaced-*/ledger.db"))) == 3
    assert lineage.rollback(books.ledger) == ""


def copy_state(books, copy, *, back=False):
    """Copy the state folder as a snapshot does, or put the copy back."""
    books.pipeline.close()
    source, target = (copy, books.settings.state_dir)[:: 1 if back else -1]
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
    books.open()


def test_a_file_copy_put_back_is_noticed_in_influxdb_and_healed(open_books, influx, tmp_path):
    database = influx.new_database()
    books = open_books(prices=ONE_DOLLAR, toml=influx_toml(influx.url, database, "raw = false"))
    host = Host()
    books.send(work(host))
    books.ship()
    copy_state(books, tmp_path / "copy")
    books.send(work(host), work(host))
    books.ship()
    assert read_fleet_status(books.settings, books.ledger).problems == []

    for hours in (4, 5):  # the same copy may be put back twice
        copy_state(books, tmp_path / "copy", back=True)
        books.send(work(host))
        assert books.ship()
        assert (books.total()["cost"], books.total()["output_tokens"]) == approx((hours, 2000))
        for name in ("cost", "cost_hourly"):
            (row,) = influx.query(database, f"SELECT sum(cost), sum(output_tokens) FROM {name}")
            assert (row["sum"], row["sum_1"]) == approx((hours, 2000))
        assert books.counters()["state_rollbacks"] == 1
    (problem,) = read_fleet_status(books.settings, books.ledger).problems
    assert "older copy: InfluxDB has later entries" in problem


def test_a_restore_destroys_nothing(open_books, tmp_path):
    books, copy = open_books(prices=ONE_DOLLAR), tmp_path / "copy"
    state = books.settings.state_dir
    books.send(work(Host()))
    backups.back_up(state, copy)
    with pytest.raises(InputError, match="exists already"):
        backups.back_up(state, copy)
    assert "--replace" in fleetctl("restore", copy, "-c", books.config, status=2).stderr
    with service.lock_state(state, "collector"), pytest.raises(InputError, match="stop it"):
        backups.restore(copy, state, replace=True)
    (copy / "ledger.db").write_bytes((copy / "ledger.db").read_bytes()[:20000])
    with pytest.raises(InputError, match="cannot be restored"):
        backups.restore(copy, state, replace=True)
    assert books.total()["cost"] == 1


def test_a_path_that_cannot_be_examined_is_named(tmp_path):
    bad = tmp_path / ("x" * 300)
    with pytest.raises(InputError, match="File name too long"):
        backups.back_up(bad, tmp_path / "copy")
    with pytest.raises(InputError, match="File name too long"):
        backups.restore(bad, tmp_path / "state")


@pytest.mark.parametrize(
    "said",
    [{"backlog": 1}, {"dropped": {"spool_files_corrupt": 1, "spool_overflow": 1}}],
    ids=["dropped after this one was taken", "counted again from nothing"],
)
def test_a_sample_that_a_spool_lost_is_no_sign_of_a_file_copy(open_books, said):
    books, host = open_books(now=T0 + 180), Host()
    books.send(host.sample(60, **said))
    books.restart()
    host.sample(60)
    books.send(host.sample(60, oldest=3, **said))
    assert books.counters()["samples"] == 2
    assert not lineage.rollback(books.ledger)


@pytest.mark.parametrize(
    ("accident", "noticed"), [("copy", True), ("restore", False), ("overflow", False), ("", False)]
)
def test_agents_show_a_file_copy_without_influxdb(open_books, tmp_path, accident, noticed):
    books, hosts = open_books(now=T0 + 120), [Host("a"), Host("b")]
    state = books.settings.state_dir
    books.send(*(host.sample(60) for host in hosts))
    copy_state(books, tmp_path / "copy")
    second = [host.sample(60) for host in hosts]
    if accident != "overflow":
        books.send(*second)
    if accident == "restore":
        books.pipeline.close()
        backups.restore(tmp_path / "copy", state, replace=True)
        books.open()
    copy_state(books, tmp_path / "copy", back=accident == "copy")
    books.now += 60
    dropped = {"spool_overflow": 1} if accident == "overflow" else {}
    books.send(*(host.sample(60, oldest=3, dropped=dropped) for host in hosts))
    assert books.counters().get("state_rollbacks", 0) == noticed
    assert ("a had samples acknowledged" in lineage.rollback(books.ledger)) == noticed
    assert len(lineage.ancestors(books.ledger)) == (accident in ("copy", "restore"))


@pytest.fixture
def backup(open_books, tmp_path):
    books = open_books()
    books.send(work(Host()))
    books.pipeline.check_health(None, None)
    backups.back_up(books.settings.state_dir, tmp_path / "copy")
    return books, tmp_path / "copy"


@pytest.mark.parametrize("manifest", [True, False])
def test_a_backup_that_lacks_its_alerts_is_restored_only_on_request(backup, tmp_path, manifest):
    _, copy = backup
    subprocess.run(["sha256sum", "--check", "--quiet", backups.MANIFEST], cwd=copy, check=True)
    if not manifest:
        (copy / backups.MANIFEST).unlink()
    assert backups.verify(copy) == manifest
    (copy / "alerts.db").unlink()
    with pytest.raises(InputError, match=r"alerts\.db: cannot be restored: it is missing"):
        backups.restore(copy, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    backups.restore(copy, tmp_path / "new", with_alerts=False)
    assert (tmp_path / "new/ledger.db").exists()


def test_one_changed_letter_fails_the_check(backup):
    _, copy = backup
    ledger = copy / "ledger.db"
    ledger.write_bytes(ledger.read_bytes().replace(b"H100", b"H200", 1))
    with pytest.raises(InputError, match="does not match SHA256SUMS"):
        backups.verify(copy)


def test_checksums_past_their_limit_are_refused(backup):
    _, copy = backup
    os.truncate(copy / backups.MANIFEST, 64 * 2**20 + 1)
    with pytest.raises(InputError, match="SHA256SUMS: it is over 64 MiB; use another backup"):
        backups.verify(copy)


def test_no_collector_runs_on_a_backup_that_was_just_restored(backup, tmp_path):
    books, copy = backup
    status = read_fleet_status(books.settings, books.ledger)
    assert status.running
    assert status.last_backup == approx(time.time(), abs=60)
    backups.restore(copy, tmp_path / "new")
    with Ledger.read(tmp_path / "new", books.ledger.clock) as ledger:
        assert not read_fleet_status(books.settings, ledger).running


def test_only_the_older_dated_backups_are_deleted(backup, tmp_path):
    books, _ = backup
    old = ["20200101T000000Z", "20200102T000000Z.partial", "20200103T000000Z", "mine"]
    for name in old:
        (tmp_path / "all" / f"fleetctl-{name}").mkdir(parents=True)
    fleetctl("backup", tmp_path / "all", "--keep", 2, "--config", books.config)
    older, newest, own = sorted((tmp_path / "all").iterdir())
    assert (older.name, own.name) == ("fleetctl-20200103T000000Z", "fleetctl-mine")
    assert backups.verify(newest)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_root_restores_onto_a_new_host_what_the_service_can_open(backup, tmp_path):
    (state := tmp_path / "new").mkdir()
    os.chown(state, 9470, 9470)
    backups.restore(backup[1], state)
    assert {file.name: file.stat().st_uid for file in state.iterdir()} == dict.fromkeys(
        ("ledger.db", "alerts.db", "collector.lock"), 9470
    )
