"""Kills, lost files and races never give a wrong total."""

import os
import shutil
import subprocess
import sys

import duckdb
import pytest
from pytest import approx

from fleet_collector.app import backups
from fleet_collector.app.imports import Importer
from fleet_collector.ledger import periods, queries
from fleet_collector.ledger.archive import layout, moving
from fleet_collector.ledger.archive.layout import ArchiveError
from fleet_collector.ledger.store import Ledger
from fleet_collector.views.status import read_fleet_status
from fleet_core.errors import InputError
from tests.collector.archive import killer
from tests.collector.archive.support import HEADER, files, hour_of, live_rows
from tests.collector.closing.months import LATE_IS_FINE, close, reopen, reprice
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Books, Host, influx_toml, price_list
from tests.support.processes import REPO, fleetctl
from tests.support.web import request, server

EVERYTHING = moving.Policy(2**32, 0)


def cost(ledger):
    """Of a range that only quarter hours can give."""
    return queries.totals(ledger, T0 + 900, T0 + DAY - 900, ["host"])["a",].cost


def listed(books, table):
    return next(file for file in books.ledger.archive.files() if file.holds == table)


def published_cost(state):
    paths = list(map(str, state.glob("archive/books/*/*")))
    return duckdb.execute("SELECT sum(cost) FROM read_parquet(?)", [paths]).fetchone()[0]


@pytest.fixture(scope="module")
def archived(tmp_path_factory):
    with Books(tmp_path_factory.mktemp("archived"), prices=ONE_DOLLAR) as books:
        books.send(hour_of("a"))
        books.archive()
    return books.settings.state_dir


@pytest.fixture
def books(archived, open_books, tmp_path):
    shutil.copytree(archived, tmp_path / "books/state")
    return open_books(prices=ONE_DOLLAR)


def test_a_kill_at_any_step_loses_and_doubles_nothing(open_books, tmp_path):
    books, row = open_books(prices=ONE_DOLLAR), "{},{},0,H100-SXM,50,,\n".format
    books.take(HEADER + row(T0 + 900, "a"), interval=900)
    books.archive()
    books.send(Host("b", start=T0 + HOUR).sample(1800))  # so that its files are replaced
    books.settle()
    state = books.settings.state_dir
    books.ledger.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    subprocess.run([sys.executable, "-m", killer.__name__, state, tmp_path], check=True, cwd=REPO)
    killed = sorted(tmp_path.glob("killed*"))
    assert len(killed) >= 9
    for state in killed:
        with Ledger.open(state, lambda: 2**32) as ledger:
            ledger.skip_syncing()
            assert cost(ledger) == approx(0.25)
            assert published_cost(state) in (approx(0.25), approx(0.75))
            assert moving.has_work(ledger, EVERYTHING)
            moving.run(ledger, EVERYTHING)
            assert (cost(ledger), published_cost(state)) == approx((0.25, 0.75))
            assert not ledger.db.execute("SELECT * FROM books").fetchall()


def test_data_that_comes_while_a_day_is_copied_is_not_deleted(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(hour_of("a", length=1200))
    books.settle()
    late = [hour_of("a", T0 + 1200, length=600)]

    def clock():  # which is next read once the files are listed
        if late and books.ledger.archive.files():
            books.send(late.pop())
        return 2**32

    with Ledger.open(books.settings.state_dir, clock) as ledger:
        moving.run(ledger, EVERYTHING)
    assert not late
    books.settle()
    assert cost(books.ledger) == approx(0.5)


def test_a_reader_keeps_its_files_until_an_hour_after_they_are_replaced(books):
    with Ledger.read(books.settings.state_dir) as reader, reader.reading():
        old = [reader.archive.path(file) for file in reader.archive.files()]
        for path in old:
            os.utime(path, (T0, T0))
        books.send(hour_of("a", T0 + HOUR))
        books.archive()
        assert (cost(reader), cost(books.ledger)) == approx((1.5, 3.5))
    for path in files(books):
        os.utime(path, (T0, T0))
    books.archive()
    assert [path.name for path in files(books)] == [f.name for f in books.ledger.archive.files()]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("harm", "word"), [(os.unlink, "missing"), (flip_a_bit, "damaged")])
def test_a_lost_file_is_an_error_until_it_is_copied_back(books, tmp_path, harm, word):
    state = books.settings.state_dir
    backups.back_up(state, backup := tmp_path / "backup")
    harm(path := files(books, "*.books.*")[0])
    said = f"{path.name}: this archive file is {word}"
    with pytest.raises(ArchiveError, match=said):
        books.report(since="2026-03-02T00:15", by=["host"])
    with pytest.raises(InputError, match=said):
        backups.back_up(state, tmp_path / "another")
    assert said in fleetctl("archive", "verify", "-c", books.config, status=2).stdout
    status = read_fleet_status(books.settings, books.ledger)
    assert status.archive.unreadable_files == len(status.problems) == (word == "missing")

    # Late data is taken, and other days are settled on both sides of it.
    books.send(hour_of("c", T0 - DAY), hour_of("b"), hour_of("d", T0 + DAY))
    books.settle()
    assert said in books.pipeline.archive_error
    assert {row[0] // DAY * DAY for row in live_rows(books)["books"]} == {T0 - DAY, T0 + DAY}
    shutil.copy(backup / layout.FILES / path.name, path)
    books.settle()
    assert (books.pipeline.archive_error, books.total()["cost"]) == ("", approx(8))


@pytest.mark.parametrize(("harm", "word"), [(os.unlink, "missing"), (flip_a_bit, "damaged")])
def test_a_lost_file_is_not_the_fault_of_whoever_asks(books, harm, word):
    harm(path := files(books, "*.books.*")[0])
    said, since = f"{path.name}: this archive file is {word}", "2026-03-02T00:15"
    for_json = ("/api/v1/report?", "/api/v1/export?", "/explore?format=csv&")
    with server(books) as url:
        for route in (*for_json, "/explore?", "/host?host=a&"):
            reply = request(url, f"{route}by=host&since={since}&until=2026-03-02T12:00")
            assert (reply.status, said in reply.text) == (500, True), route
            assert ('id="app"' in reply.text) == (route not in for_json)
        for route in (*for_json, "/explore?"):
            assert request(url, f"{route}since=soon").status == 400
        options = ("--by", "host", "--since", since)
        assert said in fleetctl("report", "--url", url, *options, status=2).stderr


def test_a_lost_file_holds_up_only_its_day_of_a_closed_month(open_books, tmp_path):
    books = open_books(now=T0 + 32 * DAY, toml=LATE_IS_FINE, prices=ONE_DOLLAR)
    books.send(hour_of("a"))
    close(books)
    books.send(hour_of("b"))
    books.archive()
    moved = (path := files(books, "*.closed_rows.*")[0]).rename(tmp_path / "moved")
    with pytest.raises(ArchiveError, match="missing"):
        reprice(books, prices=price_list("H100-SXM,2,device-hour"))
    (ack,) = books.send(hour_of("c"))
    assert not ack.refused

    moved.rename(path)
    books.archive()
    moved = (path := books.ledger.archive.path(listed(books, "closed_rows"))).rename(moved)
    with pytest.raises(ArchiveError, match="missing"):
        reopen(books)
    books.send(hour_of("d", T0 + 31 * DAY))
    books.settle()
    assert not periods.within(books.ledger, T0 + DAY, T0 + 32 * DAY, dirty=True)
    assert path.name in books.pipeline.archive_error
    moved.rename(path)
    books.settle()
    assert (books.pipeline.archive_error, books.total()["cost"]) == ("", approx(4 * 2 * 2))


def test_a_lost_file_keeps_only_old_days_from_influxdb(books, open_books, influx, tmp_path):
    moved = {path: path.rename(tmp_path / path.name) for path in files(books)}
    database = influx.new_database()
    books = open_books(prices=ONE_DOLLAR, toml=influx_toml(influx.url, database))
    books.send(hour_of("b", T0 + DAY))
    assert not books.ship()
    assert influx.query(database, "SELECT sum(cost) FROM cost")[0]["sum"] == approx(2)
    for path, elsewhere in moved.items():
        elsewhere.rename(path)
    assert books.ship()
    assert influx.query(database, "SELECT sum(cost) FROM cost")[0]["sum"] == approx(
        books.total()["cost"]
    )
    assert len(influx.query(database, "SELECT ttft_p50 FROM latency")) == 2


def test_replaced_files_make_room_though_no_new_one_can_be_written(books):
    (old := files(books)[0].with_name("replaced.parquet")).touch()
    os.utime(old, (T0, T0))
    books.send(hour_of("b"))
    books.settle()

    def fill_the_disk(_):
        (books.settings.state_dir / layout.UNFINISHED / "books").symlink_to("/dev/full")

    with pytest.raises(ArchiveError, match="No space left"):
        moving.run(books.ledger, EVERYTHING, fill_the_disk)
    assert not old.exists()
    assert cost(books.ledger) == approx(1.5)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_what_root_archives_is_the_services_before_it_counts(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(hour_of("a"))
    books.settle()
    os.chown(state := books.settings.state_dir, 9470, 9470)
    state.chmod(0o750)
    seen = set()

    def look(statement=" archive_files VALUES"):
        if " archive_files VALUES" in statement:
            stats = (path.stat() for path in state.glob("archive/**/*"))
            seen.update((each.st_uid, each.st_gid, each.st_mode & 0o777) for each in stats)

    books.ledger.db.set_trace_callback(look)
    umask = os.umask(0o077)
    try:
        moving.run(books.ledger, EVERYTHING)
    finally:
        assert os.umask(umask) == 0o077
    look()
    assert seen == {(9470, 9470, 0o750), (9470, 9470, 0o640)}


def test_a_new_ledger_leaves_the_files_of_the_one_before_alone(archived, tmp_path):
    shutil.copytree(archived / "archive", tmp_path / "archive")
    for path in (paths := set(tmp_path.glob("archive/*/*.parquet"))):
        os.utime(path, (T0, T0))
    with Ledger.open(tmp_path) as ledger, pytest.raises(ArchiveError, match="another ledger"):
        moving.run(ledger, EVERYTHING)
    assert all(path.exists() for path in paths)
    assert published_cost(tmp_path) == approx(2)


def test_a_file_of_a_later_format_is_refused(books):
    books.ledger.db.execute("UPDATE archive_files SET version = 2")
    with pytest.raises(ArchiveError, match="archive format 2 is newer"):
        cost(books.ledger)


def test_a_backup_holds_the_archive_and_a_restore_puts_it_back(books, tmp_path):
    state = books.settings.state_dir
    backups.back_up(state, backup := tmp_path / "backup")
    assert (backup / "SHA256SUMS").read_text().count("  archive/files/") == len(files(books))
    books.pipeline.close()
    aside = backups.restore(backup, state, replace=True)
    books.open()
    assert (cost(books.ledger), published_cost(state)) == approx((1.5, 2))
    with Ledger.read(aside) as earlier:
        assert cost(earlier) == approx(1.5)
    flip_a_bit(next(backup.glob("archive/files/*.usage.*")))
    with pytest.raises(InputError, match="is damaged; use another backup"):
        backups.verify(backup)


def test_dated_backups_share_the_files_that_are_sound(books, tmp_path):
    first = tmp_path / "all/fleetctl-20200101T000000Z"
    backups.back_up(books.settings.state_dir, first)
    flip_a_bit(next(first.glob("archive/files/*.usage.*")))
    fleetctl("backup", first.parent, "--keep", 2, "-c", books.config)
    second = backups.newest(first.parent)
    links = {path.suffixes[0]: path.stat().st_nlink for path in second.glob("archive/files/*")}
    assert (links.pop(".usage"), set(links.values())) == (1, {2})
    backups.prune(first.parent, 1)
    assert backups.verify(second)


def test_a_day_whose_only_import_is_undone_leaves_the_archive(open_books):
    books = open_books(prices=ONE_DOLLAR)
    batch = books.take(f"{HEADER}{T0},a,0,H100-SXM,50,,\n", interval=900).batch
    books.archive()
    listed = books.ledger.archive.files()
    assert Importer(books.settings, dry_run=True).undo(batch).cost_change == approx(-0.25)
    assert books.ledger.archive.files() == listed
    Importer(books.settings).undo(batch)
    assert not any((*live_rows(books).values(), books.ledger.archive.files()))
    assert not list(books.settings.state_dir.glob("archive/books/*"))
