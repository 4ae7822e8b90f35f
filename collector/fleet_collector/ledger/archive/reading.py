"""The one way to read a table whose old rows are in files."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from fleet_collector.ledger.archive import engine, layout
from fleet_collector.ledger.archive.engine import Parameters, Row, Rows
from fleet_collector.ledger.archive.layout import TABLES, ArchiveError, File
from fleet_collector.ledger.archive.manifest import checked
from fleet_core import database
from fleet_core.units import DAY

_FILES = """
SELECT * FROM archive_files WHERE holds = ? AND day > ? AND day < ? AND last_job >= ?
ORDER BY day"""
_MOVED = "SELECT period FROM archived_periods WHERE period >= ? AND period < ? AND stage >= ?"
_UNSETTLED = f"""
SELECT start / {DAY} * {DAY} FROM periods WHERE dirty
UNION SELECT period / {DAY} * {DAY} FROM reopened_periods"""
_NEARBY_JOBS = 10_000


class Among(NamedTuple):
    """The ids that a query and those after it keep to, so that one pass over files serves all."""

    column: str
    ids: Set[int]


class Archive:
    """The files that one connection's manifest lists."""

    def __init__(self, db: sqlite3.Connection, state_dir: Path, *, writable: bool) -> None:
        self._db = db
        self.state_dir = state_dir.absolute()
        self.writable = writable

    def select(
        self,
        table: str,
        since: float,
        until: float,
        query: str,
        values: Parameters = (),
        *,
        among: Among | None = None,
    ) -> list[Row]:
        """Run a query on a table in SQLite and on its archived rows, and return both results.

        The query has {} for the table, joins no other, and itself keeps to the periods that start
        in the range. Rows of one key can be in both results, and then add up. Counts can be floats.
        """
        with database.transaction(self._db, write=False):
            live = self._db.execute(query.replace("{}", table), values).fetchall()
            return live + self.query(table, since, until, query, values, among=among)

    def query(
        self,
        table: str,
        since: float,
        until: float,
        query: str,
        values: Parameters = (),
        *,
        among: Among | None = None,
        from_job: int = 0,
    ) -> list[Row]:
        """Run a query as `select` does, but only on archived rows.

        `from_job` passes over files that hold only jobs with lower ids.
        """
        with database.transaction(self._db, write=False):
            own, *others = TABLES[table].files
            files = self._files(own, since - DAY, until, from_job)
            moved = self.moved(table, since, until) if files else []
            days = {start // DAY * DAY for start in moved}.intersection(file.day for file in files)
            if not days:
                return []
            files += [each for holds in others for each in self._files(holds, since - DAY, until)]
            during = f"period BETWEEN {moved[0]} AND {moved[-1]}"
            if len(moved) > 1:
                during += f" AND period IN (SELECT value FROM json_each('{json.dumps(moved)}'))"
            files = [file for file in files if file.day in days]
            return self._run(table, files, during, query, values, among)

    def of_period(self, table: str, start: int) -> list[Row]:
        """Return all of a period's rows."""
        return self.select(table, start, start + 1, "SELECT * FROM {} WHERE period = ?", (start,))

    def query_jobs(self, query: str, values: Parameters, from_job: int = 0) -> list[Row]:
        """Run a query on the archived rows of the table `jobs`."""
        files = self._files("jobs", -DAY, 2**62, from_job)
        return self._run("jobs", files, "true", query, values) if files else []

    def jobs_near(self, number: int) -> list[Row]:
        """Return an archived row of `jobs`, with those that are likely to be wanted next."""
        query = "SELECT * FROM {} WHERE id BETWEEN ? AND ?"
        return self.query_jobs(query, (number - _NEARBY_JOBS, number + _NEARBY_JOBS), number)

    def moved(self, table: str, since: float, until: float) -> list[int]:
        """Return the starts of the periods in a range whose rows of a table have left SQLite."""
        return [start for (start,) in self._db.execute(_MOVED, (since, until, TABLES[table].stage))]

    def files(self) -> list[File]:
        """Return the manifest."""
        rows = self._db.execute("SELECT * FROM archive_files ORDER BY day, name")
        return list(map(File._make, rows))

    def path(self, file: File) -> Path:
        """Return where a file should be."""
        return self.state_dir / layout.FILES / file.name

    def faults(self, files: list[File], *, read: bool) -> list[str]:
        """Describe each of some files that `checked` refuses."""
        found = []
        for file in files:
            try:
                checked(self.state_dir, file, read=read)
            except ArchiveError as error:
                found.append(str(error))
        return found

    def fault_in_day(self, time: int) -> str:
        """Describe a file that a change to some time's UTC day may need, if it cannot be read."""
        day = time // DAY * DAY
        files = [file for holds in TABLES for file in self._files(holds, day - 1, day + 1)]
        if any(file.holds == "job_usage" for file in files):
            files += self._files("jobs", -DAY, 2**62)
        return next(iter(self.faults(files, read=True)), "")

    def check_unsettled(self) -> None:
        """Raise ArchiveError if a period waits to be settled, and its files cannot be read."""
        for (day,) in self._db.execute(_UNSETTLED).fetchall():
            if fault := self.fault_in_day(day):
                raise ArchiveError(fault)

    def columns(self, table: str) -> dict[str, str]:
        """Return the SQLite type of each of a table's archived columns, by name."""
        found = {row[1]: row[2] for row in self._db.execute(f"PRAGMA table_info({table})")}
        return found | {"digest": "BLOB", "facts": "BLOB"} if table == "facts" else found

    def _files(self, holds: str, after: float, until: float, from_job: int = 0) -> list[File]:
        return list(map(File._make, self._db.execute(_FILES, (holds, after, until, from_job))))

    def _run(
        self,
        table: str,
        files: list[File],
        during: str,
        query: str,
        values: Parameters,
        among: Among | None = None,
    ) -> list[Row]:
        paths = defaultdict(list)
        for file in files:
            paths[file.holds].append(checked(self.state_dir, file))
        size, kept = sum(file.rows for file in files if file.holds == table), "true"
        if among:
            size = min(size, len(among.ids) * sum(file.periods for file in files))
            kept = f"{among.column} IN ({', '.join(map(str, sorted(among.ids))) or 'NULL'})"
        wanted, whole = (layout.rows_of(table, paths, where) for where in (during, kept))
        rows = Rows(wanted, whole, during, size, expected=bool(among))
        return engine.reader().run(rows, list(self.columns(table)), query, values)
