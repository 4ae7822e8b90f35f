"""Bringing a ledger up to today's format.

The slow part only fills side tables, a day at a time, so it can resume and the earlier release can
still use the file. One transaction then changes the format.
"""

import contextlib
import shutil
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np

from fleet_collector.ledger import schema, sheets
from fleet_collector.ledger.sheets import Sheet
from fleet_core import database
from fleet_core.errors import InputError
from fleet_core.logs import get_logger
from fleet_core.service import lock_state
from fleet_core.units import DAY, HOUR
from fleet_cost.pricing import DUST
from fleet_cost.quantities import add_all
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import (
    NOTHING,
    Account,
    Amounts,
    Series,
    Usage,
    portion,
    subtract,
    tidy,
    usage_of,
)

log = get_logger(__name__)

_TPOT = 4  # the metric of latency that reports do not read
_SPARE_BYTES = 16 * 2**20
_BYTES_PER_ROW = 600  # in the file and in its write-ahead log
_MERGED_DAYS = f"""
SELECT start, terms, (SELECT terms || ' ' || count(*) || ' ' || total(busy_cost + 2 * idle_cost +
    3 * unobserved_cost + busy_s + output_tokens) FROM books WHERE period = start)
FROM periods WHERE seconds = {DAY}"""


def upgrade(db: sqlite3.Connection, folder: Path | None) -> None:
    """Upgrade a database. `folder` holds it, unless it is a private copy."""
    if database.stored_version(db, "ledger", len(schema.STEPS)) == 1:
        days = db.execute(_MERGED_DAYS).fetchall()
        if folder:
            _check_room(db, folder)
            log.info("upgrading the ledger", merged_days=len(days))
        for statement in schema.UPGRADE_TABLES.split(";"):
            db.execute(statement)
        done, said = dict(db.execute("SELECT * FROM upgraded_days")), time.monotonic()
        for number, (day, terms, books) in enumerate(days, 1):
            if done.get(day) != books:
                _split_day(db, day, terms, books)
            if folder and (time.monotonic() - said > 2 or number == len(days)):
                said = time.monotonic()
                log.info("upgrading the ledger", done=number, merged_days=len(days))
    if database.stored_version(db, "ledger", len(schema.STEPS)) < len(schema.STEPS):
        with database.transaction(db):
            database.migrate(db, "ledger", schema.STEPS)
            _pack_days(db)


def _pack_days(db: sqlite3.Connection) -> None:
    """Turn the rows of format 1's daily tables into rollups, unless another process just has."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'books_daily'").fetchone():
        return
    accounts = {row[0]: row[1:] for row in db.execute("SELECT * FROM accounts")}
    numbers = {labels: number for number, labels in accounts.items()}
    pooled = {n: numbers.get((own[0], "", "", *own[3:]), n) for n, own in accounts.items()}

    def store(kind: str, day: int, sheet: Sheet) -> None:
        insert = "INSERT INTO rollups VALUES (?, 1, ?, 0, NULL, ?)"
        db.execute(insert, (kind, day, sheets.pack(sheet)))

    for day, same in groupby(db.execute("SELECT * FROM books_daily ORDER BY 1, 2"), itemgetter(0)):
        rows = list(same)
        sheet = Sheet.of((row[1] for row in rows), [row[2:] for row in rows], len(NOTHING))
        store("books", day, sheet)
        keys = np.array([pooled[row[1]] for row in rows], np.int64)
        store("books_pooled", day, sheets.merged(Sheet(keys, sheet.columns), peak=True))
    histograms = db.execute(f"SELECT * FROM latency_daily WHERE metric != {_TPOT} ORDER BY 1")
    for day, same in groupby(histograms, itemgetter(0)):
        store("latency", day, sheets.histogram_sheet(same))
    db.execute("DROP TABLE books_daily")
    db.execute("DROP TABLE latency_daily")


@contextlib.contextmanager
def lock_for_upgrade(folder: Path) -> Iterator[None]:
    """Refuse to change the format under a collector of the earlier release."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_state(folder, "collector"))
        except InputError as error:
            raise InputError(
                f"the ledger needs upgrading first, which a restart of the collector does ({error})"
            ) from None
        yield


def _check_room(db: sqlite3.Connection, folder: Path) -> None:
    (rows,) = db.execute(
        "SELECT (SELECT count(*) FROM coverage) + 2 * (SELECT count(*) FROM usage "
        f"WHERE period IN (SELECT start FROM periods WHERE seconds = {DAY}))"
    ).fetchone()
    rows += db.execute("SELECT count(*) FROM books_daily").fetchone()[0]
    needed, free = _SPARE_BYTES + rows * _BYTES_PER_ROW, shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"{folder}: upgrading the ledger may take {needed / 2**20:,.0f} MiB, and "
            f"{free / 2**20:,.0f} MiB is free; make room. The ledger is unchanged"
        )


def _split_day(db: sqlite3.Connection, day: int, terms: int, books: str) -> None:
    with database.transaction(db):
        db.execute("DELETE FROM upgraded_rows WHERE period = ?", (day,))
        db.executemany(
            f"INSERT INTO upgraded_rows VALUES ({schema.placeholders(4 + len(Usage._fields))})",
            list(_overflow(db, day, terms)),
        )
        db.execute("REPLACE INTO upgraded_days VALUES (?, ?)", (day, books))


def _overflow(db: sqlite3.Connection, day: int, terms: int) -> Iterator[tuple[float, ...]]:
    """Split each row of a merged day into what prepaid capacity covered and what went beyond it.

    Only the day's books still know. Priced from its sums, the busy hours' overflow would seem to
    fit in the quiet hours' spare capacity.
    """
    (json,) = db.execute("SELECT json FROM terms WHERE id = ?", (terms,)).fetchone() or (b"{}",)
    tariffs = Tariffs(msgspec.json.decode(json, type=Terms))
    if not tariffs.terms.capacity:
        return
    query = (
        f"SELECT host, workload, accelerator, plan, {schema.summing(Amounts._fields)} FROM books "
        "JOIN accounts ON id = account WHERE period = ? GROUP BY 1, 2, 3, 4"
    )
    paid = {row[:4]: Amounts._make(row[4:]) for row in db.execute(query, (day,))}
    rows = defaultdict(list)
    width = len(Usage._fields)
    query = "SELECT * FROM usage JOIN series ON id = series WHERE period = ?"
    for row in db.execute(query, (day,)).fetchall():
        tariff = tariffs.of(Series(*row[width + 3 :]), day)
        if tariff.pools:
            rows[_payer(tariff.account)].append((row[1], tariff, Usage._make(row[2 : width + 2])))
    for payer, same in rows.items():
        tariff, whole = same[0][1], add_all([usage for _, _, usage in same])
        booked = paid.get((*payer, tariff.plan), NOTHING)
        outside = usage_of(booked)
        if pool := next((each for each in tariff.capacity if each.plan == tariff.plan), None):
            # The plan does not tell the two rates apart, but what was paid does.
            rate = pool.hourly + pool.hosting_hourly
            extra = ((tariff.rate or 0) - rate) * whole.billed_s
            above = booked.prepaid_cost * HOUR - rate * booked.billed_s
            outside = portion(whole, 0, above / extra if extra else 0.0)
        if outside.billed_s > DUST:
            count = sum(pool.count for pool in tariff.capacity)
            for number, _, usage in same:
                beyond = _part(usage, outside, whole)
                yield day, number, count, True, *tidy(subtract(usage, beyond))
                yield day, number, count, False, *beyond


def _part(usage: Usage, part: Usage, whole: Usage) -> Usage:
    """Return as much of each quantity as `part` has of `whole`. Counts stay whole."""
    sizes = (
        min(1.0, some / total) if total else 0.0 for some, total in zip(part, whole, strict=True)
    )
    return Usage._make(
        round(value * size) if isinstance(value, int) else value * size
        for value, size in zip(usage, sizes, strict=True)
    )


def _payer(account: Account) -> tuple[str, ...]:
    return account.host, account.workload, account.accelerator
