"""Print the bytes of a year in the first release. That release's Python runs this file.

PYTHON first_size.py FOLDER DEVICES WORKLOADS

As its default settings leave a large ledger, all but 62 days are merged.
"""

import sys
from pathlib import Path

from fleet_collector.pipeline import Pipeline

from fleet_collector.ledger import compaction
from fleet_collector.settings import load_collector_settings
from fleetctl.simulator import build_fleet, write_tables
from fleetctl.simulator.running import Clock, feed

DAY, FIRST, DETAILED_DAYS = 86400, 20_514 * 86400, 62
TABLES = ("periods", "usage", "books", "books_pooled", "books_daily", "latency", "latency_daily")


def repeat(ledger, days):
    """Return the bytes that each copy of the first day adds."""
    before = compaction.size(ledger)
    for table in TABLES:
        time, *rest = (row[1] for row in ledger.db.execute(f"PRAGMA table_info({table})"))
        select = f"SELECT {time} + ?, {', '.join(rest)} FROM {table} WHERE {time} < {FIRST + DAY}"
        ledger.db.executemany(f"INSERT INTO {table} {select}", [(day * DAY,) for day in days])
    return (compaction.size(ledger) - before) / len(days)


def main(folder, devices, workloads):
    fleet, clock = build_fleet(devices=devices, workloads=workloads), Clock(FIRST)
    tables = "".join(f'{key} = "{path}"\n' for key, path in write_tables(fleet, folder).items())
    (config := folder / "collector.toml").write_text(f'state_dir = "state"\n{tables}')
    with Pipeline(load_collector_settings(config), clock) as pipeline:
        feed(pipeline, clock, fleet, FIRST + DAY, 900)
        detailed = repeat(pipeline.ledger, range(2, 4))
        compaction.compact_day(pipeline.ledger, FIRST)
        merged = repeat(pipeline.ledger, range(4, 34))
    print(round(DETAILED_DAYS * detailed + (365 - DETAILED_DAYS) * merged))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
