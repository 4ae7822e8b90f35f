"""Build a week of a simulated fleet in FOLDER. Any release's Python can run this file.

PYTHON week_ledger.py FOLDER DEVICES WORKLOADS UNTIL

One day goes through the release's own pipeline, and the days before it repeat its rows.
"""

import sys
from pathlib import Path

from fleet_collector.settings import load_collector_settings
from fleetctl.simulator import build_fleet, payloads, write_tables
from fleetctl.simulator.running import Pipeline  # the releases keep it in different modules

DAY = 86400
TABLES = ("periods", "usage", "books", "books_pooled", "latency", "peaks")


def repeat(db, table, day):
    columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
    times = ("start", "period", "latest", "live")
    moved = ", ".join(f"{name} - :back" if name in times else name for name in columns)
    for back in range(6 * DAY, 0, -DAY) if columns else ():
        query = f"INSERT INTO {table} SELECT {moved} FROM {table} WHERE {columns[0]} >= {day}"
        db.execute(query, {"back": back})


def main(folder, devices, workloads, until):
    folder.mkdir()
    fleet = build_fleet(devices=devices, workloads=workloads)
    tables = "".join(f'{key} = "{path}"\n' for key, path in write_tables(fleet, folder).items())
    (config := folder / "collector.toml").write_text(f'state_dir = "state"\n{tables}')
    with Pipeline(load_collector_settings(config), lambda: until) as pipeline:
        pipeline.ledger.db.execute("PRAGMA synchronous = OFF")
        for message in payloads(fleet, until - DAY, until, 900):
            pipeline.receive(*message)
        pipeline.commit()
        while not pipeline.settle():
            pass
        for table in TABLES:
            repeat(pipeline.ledger.db, table, until - DAY)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
