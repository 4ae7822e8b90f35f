"""Build a ledger with the first release. That release's Python runs this file.

PYTHON first_ledger.py FOLDER DEVICES WORKLOADS SINCE UNTIL DETAILED_DAY...

One hour goes through its pipeline, and the other periods repeat its rows. As its default settings
leave a ledger, 62 days keep their quarter hours and older ones are merged. To save time and disk,
only the days that are named get the quarter hours of each host, which no report reads elsewhere.
"""

import sys
from pathlib import Path

from fleet_collector.pipeline import Pipeline

from fleet_collector.ledger import compaction
from fleet_collector.settings import load_collector_settings
from fleetctl.simulator import build_fleet, write_tables
from fleetctl.simulator.running import Clock, feed

DAY, HOUR = 86400, 3600
DAILY = ("books_daily", "latency_daily")
POOLED = ("periods", "books_pooled", "latency")


def copy(db, tables, since, until, to):
    for table in tables:
        time, *rest = (row[1] for row in db.execute(f"PRAGMA table_info({table})"))
        rest = [f"{name} + :shift" if name == "latest" else name for name in rest]
        db.execute(
            f"INSERT INTO {table} SELECT {time} + :shift, {', '.join(rest)} "
            f"FROM {table} WHERE {time} >= :since AND {time} < :until",
            {"since": since, "until": until, "shift": to - since},
        )


def multiply_day(db, day):
    """Make the sums of one hour those of a day."""
    names = [row[1] for row in db.execute("PRAGMA table_info(books_daily)")][2:-1]
    db.execute(f"UPDATE books_daily SET {', '.join(f'{n} = {n} * {DAY // HOUR}' for n in names)}")
    rows = db.execute("SELECT * FROM latency_daily WHERE period = ?", (day,)).fetchall()
    for *key, counts in rows:
        packed = int.from_bytes(counts, "little") * (DAY // HOUR)
        counts = packed.to_bytes((packed.bit_length() + 7) // 8, "little")
        db.execute("REPLACE INTO latency_daily VALUES (?, ?, ?, ?, ?)", (*key, counts))


def main(folder, devices, workloads, since, until, *detailed):
    fleet = build_fleet(devices=devices, workloads=workloads)
    tables = "".join(f'{key} = "{path}"\n' for key, path in write_tables(fleet, folder).items())
    (config := folder / "collector.toml").write_text(f'state_dir = "state"\n{tables}')
    clock, last = Clock(until - HOUR), until - DAY
    with Pipeline(load_collector_settings(config), clock) as pipeline:
        feed(pipeline, clock, fleet, until, 900)
        ledger, db = pipeline.ledger, pipeline.ledger.db
        db.execute("DELETE FROM periods WHERE start >= ?", (until,))
        db.execute("PRAGMA journal_mode = OFF")
        for start in range(last, until - HOUR, HOUR):
            copy(db, (*POOLED, "books", "usage"), until - HOUR, until, start)
        multiply_day(db, last)
        for day in range(since, last, DAY):
            if day >= until - 62 * DAY:
                copy(db, DAILY + POOLED + ("books",) * (day in detailed), last, until, day)
            elif day == since:
                copy(db, (*DAILY, *POOLED, "books"), last, until, day)
                compaction.compact_day(ledger, day)
            else:
                copy(db, (*DAILY, *POOLED, "books"), since, since + DAY, day)
        db.execute("PRAGMA journal_mode = WAL")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
