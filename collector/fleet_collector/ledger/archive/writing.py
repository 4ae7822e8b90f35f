"""Copying one day's rows into new files, which count once the manifest lists them."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fleet_collector.ledger import periods
from fleet_collector.ledger.archive import engine, layout, live
from fleet_collector.ledger.archive.engine import Row
from fleet_collector.ledger.archive.layout import (
    ALIKE,
    BOOKS_FORMULAS,
    TABLES,
    TOTALS,
    USAGE_FORMULAS,
    ArchiveError,
    File,
    Stage,
    encoded,
    literal,
)
from fleet_collector.ledger.archive.manifest import checksum
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY
from fleet_cost.usage import AMOUNT_FIELDS, Account

_GROUP_ROWS = 61_440  # a row group, which is the least that a reader unpacks
# Version 2's encodings save nothing here, and Spark's usual reader refuses one of them.
OPTIONS = (
    f"FORMAT parquet, PARQUET_VERSION v1, ROW_GROUP_SIZE {_GROUP_ROWS}, COMPRESSION zstd, "
    "COMPRESSION_LEVEL 9, WRITE_BLOOM_FILTER false"
)
_LABELS = dict.fromkeys(Account._fields, "TEXT") | {"simulated": "BOOLEAN"}
_BILLED = "({0}.busy_s + {0}.idle_s + {0}.unobserved_s)"
_UNLIKENESS = " + ".join(
    f"abs(own.{name} - alike.{name} * scale)" for name in ("busy_s", "measured_j", "output_tokens")
)
_MATCHES = f"""
SELECT period, series, account, scale FROM (
    SELECT period, series, account,
        coalesce({_BILLED.format("own")} / nullif({_BILLED.format("alike")}, 0), 1) AS scale,
        round({_UNLIKENESS}, 3) AS unlikeness
    FROM (FROM usage JOIN hosts USING (series)) AS own
    JOIN (FROM books JOIN labels USING (account)) AS alike USING (period, host))
WHERE scale < 1e6 QUALIFY 1 = row_number() OVER (
    PARTITION BY period, series ORDER BY unlikeness, abs(scale - 1), account)"""

_lines = msgspec.json.Encoder().encode_lines


class Copy(NamedTuple):
    """A day's new files, and each period's start with the digests of its rows at each stage."""

    files: list[File]
    digests: list[tuple[int, bytes, bytes]]


def copy_day(ledger: Ledger, day: int) -> Copy | None:
    """Write and check the files of a day that is wholly in SQLite, unless it is not settled."""
    with contextlib.closing(_Writer(ledger, day)) as writer:
        digests = []
        with ledger.reading():
            stored = periods.within(ledger, day, day + DAY)
            if any(period.dirty for period in stored):
                return None
            for start, *_ in stored:
                found = {table: live.rows(ledger, table, start) for table in TABLES}
                for table, rows in found.items():
                    writer.add(table, rows)
                stages = (live.tables(stage) for stage in (Stage.DETAIL, Stage.ALL))
                first, second = (live.digest(found[name] for name in each) for each in stages)
                digests.append((start, first, second))
        return Copy(writer.write_day(stored) if stored else [], digests)


def copy_jobs(ledger: Ledger, day: int, rows: list[Row]) -> File:
    """Write and check a file of some rows of the table `jobs`."""
    with contextlib.closing(_Writer(ledger, day)) as writer:
        writer.add("jobs", rows)
        writer.load("jobs", ledger.archive.columns("jobs"))
        return writer.write("jobs", "FROM jobs ORDER BY id", 0)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Writer:
    """Rows reach DuckDB as lines of JSON, which keeps every bit and takes little memory."""

    def __init__(self, ledger: Ledger, day: int) -> None:
        self._ledger, self._day = ledger, day
        self._folder = ledger.archive.state_dir / layout.UNFINISHED
        self._duck = engine.connect(spill=self._folder)
        self._counts: dict[str, int] = {}
        self._paths: dict[str, list[Path]] = {}

    def close(self) -> None:
        self._duck.close()

    def add(self, table: str, rows: list[Row]) -> None:
        with (self._folder / table).open("ab" if table in self._counts else "wb") as file:
            file.write(_lines(rows))
        self._counts[table] = self._counts.get(table, 0) + len(rows)

    def load(self, table: str, columns: Mapping[str, str]) -> None:
        casts = ", ".join(
            f"{_cast(name, kind, f'cells[{at}]')} AS {name}"
            for at, (name, kind) in enumerate(columns.items(), 1)
        )
        numbers = {"INTEGER", "REAL"}.issuperset(columns.values())
        path = layout.only(self._folder / table)
        self._duck.execute(
            f"CREATE TABLE {table} AS SELECT {casts} FROM read_json({path}, records = false, "
            f"format = 'nd', columns = {{cells: '{'DOUBLE' if numbers else 'TEXT'}[]'}}, "
            "hive_partitioning = false)"
        )
        (self._folder / table).unlink()

    def write_day(self, stored: list[periods.Period]) -> list[File]:
        ledger = self._ledger
        tables = [name for name in TABLES if self._counts[name] or name == "books"]
        for table in tables:
            self.load(table, ledger.archive.columns(table))
        currencies = [(p.start, p.seconds, ledger.tariffs(p.terms).terms.currency) for p in stored]
        self.add("periods", currencies)
        self.load("periods", {"period": "INTEGER", "seconds": "INTEGER", "currency": "TEXT"})
        self._load_labels()
        return [self.write(table, self._select(table), len(stored)) for table in tables]

    def write(self, table: str, select: str, stored: int) -> File:
        duck, new = self._duck, self._folder / f"{table}.parquet"
        version = f"KV_METADATA {{fleetctl_archive: '{layout.VERSION}'}}"
        duck.execute(f"COPY ({select}) TO {literal(new)} ({OPTIONS}, {version})")
        sync(new)
        digest = checksum(new)
        name = f"{layout.date(self._day)}.{table}.{digest[:16]}.parquet"
        path = new.replace(self._ledger.archive.state_dir / layout.FILES / name)
        sync(path.parent)
        self._paths[table] = [path]
        self._compare(table)
        job = {"jobs": "id", "job_usage": "job"}.get(table)
        (last,) = self._values(f"SELECT max({job}) FROM {table}") if job else (0,)
        size, rows = path.stat().st_size, self._counts[table]
        return File(name, self._day, table, layout.VERSION, stored, rows, last, size, digest)

    def _compare(self, table: str) -> None:
        """The rows are about to be deleted from SQLite, so the file must give back each of them."""
        query = "SELECT (count(*), sum(hash(*COLUMNS(*)))) FROM ({})"
        sources = (f"FROM {table}", layout.rows_of(table, self._paths))
        (given,), (read,) = (self._values(query.format(source)) for source in sources)
        if given != read or read[0] != self._counts[table]:
            raise ArchiveError(f"{self._paths[table][0]}: does not read back as it was written")

    def _values(self, query: str) -> list[Any]:
        return [value for (value,) in self._duck.execute(query).fetchall()]

    def _load_labels(self) -> None:
        ledger = self._ledger
        numbers = self._values("SELECT DISTINCT account FROM books")
        accounts = zip(numbers, ledger.accounts.many(numbers), strict=True)
        self.add("labels", [(n, *a[:-1], json.dumps(dict(a.labels))) for n, a in accounts])
        self.load("labels", {"account": "INTEGER"} | _LABELS)
        used = self._values("SELECT DISTINCT series FROM usage") if self._counts["usage"] else []
        self.add("hosts", [(number, ledger.series[number].host) for number in used])
        self.load("hosts", {"series": "INTEGER", "host": "TEXT"})

    def _select(self, table: str) -> str:
        select = f"FROM {table}"
        if table in layout.OF_AMOUNTS:
            totals = ", ".join(f"{formula} AS {name}" for name, formula in TOTALS.items())
            select = (
                f"SELECT * EXCLUDE ({', '.join(BOOKS_FORMULAS)}), {encoded(BOOKS_FORMULAS)} "
                f"FROM (SELECT *, {totals} FROM {table})"
            )
        if table == "books":
            select = (
                "SELECT make_timestamp(period * 1000000) AS time, * FROM periods "
                f"JOIN (FROM labels JOIN ({select}) USING (account)) USING (period)"
            )
        if table == "usage":
            select = (
                f"SELECT period, series, account, scale, {encoded(USAGE_FORMULAS)} FROM ("
                f"SELECT own.*, {ALIKE} FROM (FROM usage LEFT JOIN ({_MATCHES}) "
                "USING (period, series)) AS own LEFT JOIN books AS alike USING (period, account))"
            )
        # A large day is first divided by time, so that one period is in few row groups.
        part = f"(period - {self._day}) * {math.ceil(self._counts[table] / _GROUP_ROWS)} // {DAY}"
        return f"FROM ({select}) ORDER BY {part}, {TABLES[table].order}, period"


def _cast(name: str, kind: str, cell: str) -> str:
    if kind == "BLOB":
        return f"from_base64({cell})"
    # SQLite keeps a count as it is given, which a sum or a share can make a float.
    kind = "REAL" if name in AMOUNT_FIELDS else kind
    return f"CAST({cell} AS {({'INTEGER': 'BIGINT', 'REAL': 'DOUBLE'}).get(kind, kind)})"
