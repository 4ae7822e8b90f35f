"""Deciding which days to archive, and moving them in steps that can each be the last."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fleet_collector.ledger import lineage, periods, schema
from fleet_collector.ledger.archive import engine, layout, live, writing
from fleet_collector.ledger.archive.layout import ArchiveError, File, Stage
from fleet_collector.ledger.archive.manifest import checked
from fleet_collector.ledger.store import Ledger, let_others_write
from fleet_core.units import DAY, HOUR

FINDINGS_READ = 31 * DAY  # how far back a month's findings and the present's advice look
# A reader or a backup that began earlier may still need a file that the manifest has dropped.
KEEP_REPLACED = HOUR
_TRANSACTION_SECONDS = 0.1
_JOBS_IN_A_FILE = 100_000
_DAYS = f"""
SELECT day, total(stored), total(dirty), total(copied), total(listed), min(stage) FROM (
    SELECT start / {DAY} * {DAY} AS day, 1 AS stored, dirty, 0 AS copied, 0 AS listed, NULL AS stage
        FROM periods WHERE start >= ?1 AND start < ?2
    UNION ALL SELECT period / {DAY} * {DAY}, 0, 0, 1, 0, stage
        FROM archived_periods WHERE period >= ?1 AND period < ?2
    UNION ALL SELECT day, 0, 0, 0, periods, NULL
        FROM archive_files WHERE holds = 'books' AND day >= ?1 AND day < ?2
) GROUP BY 1 ORDER BY 1"""
# The newest job stays, so that SQLite gives out no id twice.
_PAST_JOBS = f"""
SELECT * FROM jobs WHERE id <= (SELECT max(last_job) FROM archive_files)
AND id < (SELECT max(id) FROM jobs)
AND NOT EXISTS (SELECT 1 FROM job_usage WHERE job = id) LIMIT {_JOBS_IN_A_FILE}"""
_LIST = f"REPLACE INTO archive_files VALUES ({schema.placeholders(len(File._fields))})"


class Policy(NamedTuple):
    """Days that ended by a time are archived, oldest first, while SQLite holds more than a size."""

    before: float
    above: int


class Day(NamedTuple):
    """How a UTC day stands, in numbers of periods."""

    start: int
    stored: float
    dirty: float
    copied: float  # that the day's files still stand for
    listed: float  # that the day's files were written with
    stage: Stage | None  # the least of those that are copied

    @property
    def changed(self) -> bool:
        """Whether it has files that no longer match it."""
        return bool(self.listed and (self.dirty or not self.stored == self.copied == self.listed))


def days(ledger: Ledger, since: float = 0, until: float = schema.FOREVER) -> list[Day]:
    """Return the days of a range that have periods or files."""
    return list(map(Day._make, ledger.db.execute(_DAYS, (since, until))))


def has_work(ledger: Ledger, policy: Policy) -> bool:
    """Tell whether `run` would do anything."""
    return bool(
        any(_is_due(ledger, day, policy) for day in days(ledger))
        or (ledger.archive.state_dir / layout.UNFINISHED).exists()
        or _expired(ledger)
    )


def run(
    ledger: Ledger, policy: Policy, progress: Callable[[float], None] = lambda _: None
) -> list[int]:
    """Archive what is due, and return those days. A day that fails does not hold up the others."""
    done, failure = [], None
    with _working(ledger):
        for path in _expired(ledger):  # first, since the rest may need the room
            path.unlink()
        found = days(ledger)
        for count, day in enumerate(found):
            progress(count / len(found))
            try:
                done += [day.start] * _archive(ledger, day.start, policy)
            except ArchiveError as error:
                failure = failure or error
        _move_jobs(ledger)
    if failure:
        raise failure
    return done


def archive_again(ledger: Ledger, since: int, until: int) -> None:
    """Archive the days of a range that were brought back, so that they do not pile up in SQLite."""
    files = "SELECT 1 FROM archive_files WHERE holds = 'books' AND day >= ? AND day < ?"
    if ledger.archive.writable and ledger.db.execute(files, (since, until)).fetchall():
        for day in days(ledger, since, until):
            if day.changed and not day.dirty:
                with _working(ledger):
                    _archive(ledger, day.start, Policy(0, 0))


def restore(ledger: Ledger, since: int, until: int) -> None:
    """Bring a range's archived periods back into SQLite, in short transactions."""
    ends = dict(live.spans(ledger, since, until))
    _in_turns(ledger, list(ends), lambda start: live.restore(ledger, start, ends[start]))


def publish(ledger: Ledger) -> None:
    """Link each day's books where other engines read them. A day never has two files there."""
    root = ledger.archive.state_dir / layout.PUBLISHED
    files = [file for file in ledger.archive.files() if file.holds == "books"]
    wanted = {root / f"day={layout.date(file.day)}": ledger.archive.path(file) for file in files}
    for folder in set(root.glob("day=*")) - wanted.keys():
        shutil.rmtree(folder)
    for folder, path in wanted.items():
        link, new = folder / "books.parquet", root.with_name("link")
        if path.exists() and not (link.exists() and link.samefile(path)):
            folder.mkdir(parents=True, exist_ok=True)
            new.unlink(missing_ok=True)
            new.hardlink_to(path)
            new.replace(link)
    mark = ledger.archive.state_dir / layout.OWNER
    if files and not (mark.exists() and mark.read_text()):  # a full disk leaves it empty
        mark.write_text(lineage.family(ledger))
    _hand_over(ledger.archive.state_dir)


def _hand_over(state_dir: Path) -> None:
    """Give the service what root has made in its archive."""
    owner, folder = state_dir.stat(), state_dir / layout.FOLDER
    if os.geteuid() == 0 != owner.st_uid and folder.exists():
        for path in (folder, *folder.rglob("*")):
            if path.lstat().st_uid != owner.st_uid:
                with contextlib.suppress(PermissionError):
                    os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


@contextlib.contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    """Wait until no other process writes a folder's archive, and keep it so.

    Whoever can read the folder can read what is made meanwhile, whatever the user's umask.
    """
    lock = os.open(state_dir, os.O_RDONLY)
    umask = os.umask(0o777 & ~os.fstat(lock).st_mode | 0o022)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.umask(umask)
        os.close(lock)


@contextlib.contextmanager
def _working(ledger: Ledger) -> Iterator[None]:
    """Have the archive to oneself. A folder for unfinished files stays only if this is killed."""
    state_dir = ledger.archive.state_dir
    folder, owner = state_dir / layout.FOLDER, state_dir / layout.OWNER
    try:
        with locked(state_dir):
            if owner.exists() and owner.read_text() not in ("", lineage.family(ledger)):
                raise ArchiveError(f"{folder}: belongs to another ledger; move it aside")
            for each in (layout.FILES, layout.UNFINISHED):
                (state_dir / each).mkdir(parents=True, exist_ok=True)
            for each in (state_dir / layout.UNFINISHED).iterdir():
                each.unlink()
            _hand_over(state_dir)
            for each in (state_dir, folder):
                writing.sync(each)
            try:
                yield
            finally:
                publish(ledger)
                shutil.rmtree(state_dir / layout.UNFINISHED)
    except OSError as error:
        raise ArchiveError(f"cannot write to {folder}: {error}") from None


def _last_stage(ledger: Ledger, day: int) -> Stage:
    return Stage.ALL if day + DAY <= ledger.clock() - FINDINGS_READ else Stage.DETAIL


def _is_due(ledger: Ledger, day: Day, policy: Policy) -> bool:
    if day.dirty:
        return False
    if day.listed:
        return day.changed or (day.stage or 0) < _last_stage(ledger, day.start)
    return day.start + DAY <= policy.before and ledger.size() > policy.above


def _archive(ledger: Ledger, start: int, policy: Policy) -> bool:
    """Take a day as far as it is due to go. Return whether it got new files."""
    day = next(iter(days(ledger, start, start + DAY)), None)
    if not day or not _is_due(ledger, day, policy):
        return False
    if fresh := day.changed or not day.listed:
        restore(ledger, start, start + DAY)
        with engine.explained(f"archive {layout.date(start)}"):
            copy = writing.copy_day(ledger, start)
        if copy is None:
            return False
        _list(ledger, start, copy)
    for stage in (Stage.DETAIL, Stage.ALL)[: _last_stage(ledger, start)]:
        _advance(ledger, start, stage)
    while ledger.release_space():
        let_others_write()
    return fresh


def _list(ledger: Ledger, day: int, copy: writing.Copy) -> None:
    """Put a day's new files in the manifest. SQLite still has all of their rows."""
    _hand_over(ledger.archive.state_dir)
    with ledger.writing():
        delete = "DELETE FROM archive_files WHERE day = ? AND holds != 'jobs' RETURNING *"
        for row in ledger.db.execute(delete, (day,)).fetchall():
            with contextlib.suppress(FileNotFoundError):
                os.utime(ledger.archive.path(File._make(row)))  # KEEP_REPLACED counts from now
        ledger.db.executemany(_LIST, copy.files)
        insert = f"INSERT INTO archived_periods VALUES (?, {Stage.COPIED}, ?, ?)"
        ledger.db.executemany(insert, copy.digests)
    publish(ledger)


def _advance(ledger: Ledger, day: int, stage: Stage) -> None:
    """Delete from SQLite what a stage moves, of each period that has not changed since its copy."""
    tables = live.tables(stage)
    waiting = f"FROM archived_periods WHERE stage = {stage - 1} AND period >= ? AND period < ?"

    def advance(start: int) -> None:
        for row in ledger.db.execute(f"SELECT * {waiting}", (start, start + 1)).fetchall():
            if live.digest(live.rows(ledger, table, start) for table in tables) != row[1 + stage]:
                live.restore(ledger, start, start + 1)
                return
            for table in tables:
                live.delete(ledger, table, start)
            update = "UPDATE archived_periods SET stage = ? WHERE period = ?"
            ledger.db.execute(update, (stage, start))

    starts = ledger.db.execute(f"SELECT period {waiting}", (day, day + DAY)).fetchall()
    for file in ledger.archive.files() if starts else ():
        if file.day == day:
            checked(ledger.archive.state_dir, file)
    _in_turns(ledger, [start for (start,) in starts], advance)


def _in_turns(ledger: Ledger, starts: list[int], step: Callable[[int], None]) -> None:
    while starts:
        with ledger.writing():
            pause = time.monotonic() + _TRANSACTION_SECONDS
            step(starts.pop())
            while starts and time.monotonic() < pause:
                step(starts.pop())
        if starts:
            let_others_write()


def _move_jobs(ledger: Ledger) -> None:
    """Move the names of jobs whose use is all archived. Their ids stay valid."""
    while rows := ledger.db.execute(_PAST_JOBS).fetchall():
        with engine.explained("archive the names of jobs"):
            file = writing.copy_jobs(ledger, periods.floor(ledger.clock(), DAY), rows)
        _hand_over(ledger.archive.state_dir)
        with ledger.writing():
            ledger.db.execute(_LIST, file)
            ledger.db.executemany("DELETE FROM jobs WHERE id = ?", [row[:1] for row in rows])


def _expired(ledger: Ledger) -> list[Path]:
    listed = {file.name for file in ledger.archive.files()}
    return [
        path
        for path in (ledger.archive.state_dir / layout.FILES).glob("*.parquet")
        if path.name not in listed and path.stat().st_mtime < time.time() - KEEP_REPLACED
    ]
