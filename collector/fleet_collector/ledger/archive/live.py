"""A period's rows in SQLite: reading them for a file, deleting them, and putting them back."""

import hashlib
from collections.abc import Iterable

import msgspec

from fleet_collector.ledger import facts, jobs, latency, peaks, schema, usage
from fleet_collector.ledger.archive.engine import Row
from fleet_collector.ledger.archive.layout import TABLES, Stage
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY

# An unfinished import's facts stay, since it may yet be deleted and its number used again.
_BOOKED = "batch IN (SELECT id FROM batches WHERE state = 'booked')"
_FACTS = f"""
SELECT facts.*, digest, bodies.facts FROM facts JOIN bodies ON id = body
WHERE period = ? AND {_BOOKED}"""
_ROWS_IN_A_PERIOD = f"""
SELECT period, rows / periods FROM archived_periods CROSS JOIN archive_files
ON holds = 'books' AND day = period / {DAY} * {DAY} WHERE period >= ? AND period < ? ORDER BY 1"""
_ROWS_AT_ONCE = 2000
_BODY = "INSERT INTO bodies VALUES (NULL, ?, 1, ?) ON CONFLICT DO UPDATE SET uses = uses + 1"
_FACT = "INSERT INTO facts SELECT ?, ?, ?, id, ?, ?, ? FROM bodies WHERE digest = ?"
# What came after a period was archived is in SQLite already, and these add to it.
_ADDING = {"usage": usage.ADD, "peaks": peaks.RAISE, "job_usage": jobs.ADD}


def tables(stage: Stage) -> list[str]:
    """Return the tables whose rows leave SQLite at a stage."""
    return [name for name, table in TABLES.items() if table.stage == stage]


def rows(ledger: Ledger, table: str, start: int) -> list[Row]:
    """Return the rows of a period that can move."""
    query = _FACTS if table == "facts" else f"SELECT * FROM {table} WHERE period = ?"
    return ledger.db.execute(query, (start,)).fetchall()


def digest(rows_by_table: Iterable[list[Row]]) -> bytes:
    """Return what tells whether some rows are still those that were copied."""
    return hashlib.sha256(msgspec.msgpack.encode(list(rows_by_table))).digest()[:16]


def delete(ledger: Ledger, table: str, start: int) -> None:
    """Delete what `rows` returns."""
    if table == "facts":
        facts.delete(ledger, f"period = ? AND {_BOOKED}", start)
    else:
        ledger.db.execute(f"DELETE FROM {table} WHERE period = ?", (start,))


def restore(ledger: Ledger, since: int, until: int) -> None:
    """Bring the archived periods of a range back into SQLite, inside a transaction.

    Their day is then due to be archived again. A day that cannot be read is left as it was.
    """
    for span in spans(ledger, since, until):
        found = {table: ledger.archive.query(table, *span, "SELECT * FROM {}") for table in TABLES}
        for table, archived in found.items():
            if archived:
                _insert(ledger, table, archived)
        ledger.db.execute("DELETE FROM archived_periods WHERE period >= ? AND period < ?", span)


def spans(ledger: Ledger, since: int, until: int) -> list[tuple[int, int]]:
    """Divide a range's archived periods into spans, each of one day and of few enough rows."""
    found: list[tuple[int, int]] = []
    for start, size in ledger.db.execute(_ROWS_IN_A_PERIOD, (since, until)):
        low = found[-1][0] if found else -DAY
        if low // DAY == start // DAY and (start - low) // schema.PERIOD * size < _ROWS_AT_ONCE:
            found[-1] = low, start + 1
        else:
            found.append((start, start + 1))
    return found


def _insert(ledger: Ledger, table: str, archived: list[Row]) -> None:
    db = ledger.db
    if table == "facts":
        booked = facts.booked(ledger)
        archived = [row for row in archived if row[2] in booked]
        db.executemany(_BODY, [row[-2:] for row in archived])
        db.executemany(_FACT, [(*row[:3], *row[4:-1]) for row in archived])
    elif table == "latency":
        latency.add(ledger, archived)
    else:
        plain = f"INSERT INTO {table} VALUES ({schema.placeholders(len(archived[0]))})"
        db.executemany(_ADDING.get(table, plain), archived)
