"""A long history of a simulated fleet, made quickly: one hour through the pipeline, repeated.

The ledger is left as the default settings leave it in service, with all but its last days archived.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ledger import latency, rollups
from fleet_collector.ledger.archive import engine, layout, moving
from fleet_collector.ledger.archive.layout import File, Stage
from fleet_collector.ledger.archive.manifest import checksum
from fleet_collector.ledger.archive.writing import OPTIONS
from fleet_collector.ledger.schema import PERIOD, placeholders
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.totals import stored_rows
from fleet_collector.settings import load_collector_settings
from fleet_core.units import DAY, HOUR
from fleet_cost.usage import AMOUNT_FIELDS
from fleetctl.simulator import build_fleet, write_tables
from fleetctl.simulator.running import Clock, feed

DEVICES_IN_A_WORKLOAD = 50
SUMMARIES = ("books_pooled", "peaks")  # which stay in SQLite while findings read them
DETAIL = ("books", "usage", "latency")


def copy(db, tables, since, until, to):
    """Repeat the rows of a range at another time."""
    for table in tables:
        time, *rest = (row[1] for row in db.execute(f"PRAGMA table_info({table})"))
        rest = [f"{name} + :shift" if name in ("latest", "live") else name for name in rest]
        db.execute(
            f"INSERT INTO {table} SELECT {time} + :shift, {', '.join(rest)} "
            f"FROM {table} WHERE {time} >= :since AND {time} < :until",
            {"since": since, "until": until, "shift": to - since},
        )


def roll_up(ledger: Ledger, since: int, until: int) -> None:
    """Add the rollups of a range, which repeats the hour that follows it."""
    spans = [(start, start + PERIOD) for start in range(until, until + HOUR, PERIOD)]
    rows = ledger.db.execute("SELECT * FROM latency WHERE period >= ?", (until,))
    sheets = {rollups.LATENCY: latency.sheets_by_period(rows)}
    for each in (rollups.BY_HOST, rollups.POOLED):
        sheets[each] = {s[0]: stored_rows(ledger, each.table, AMOUNT_FIELDS, s) for s in spans}
    for day in reversed(range(since, until, DAY)):
        starts = range(day, min(day + DAY, until), PERIOD)
        for each, found in sheets.items():
            rollups.add(ledger, each, {start: found[until + start % HOUR] for start in starts})


def copy_file(ledger: Ledger, file: File, day: int, *, write: bool) -> None:
    """List an archive file again for another day. Unless it is written, reading it is an error."""
    new = file._replace(name=file.name.replace(layout.date(file.day), layout.date(day)), day=day)
    if write:
        path, shift = ledger.archive.path(new), day - file.day
        moved = f"period + {shift} AS period"
        moved += f", time + INTERVAL ({shift}) SECOND AS time" * (file.holds == "books")
        select = f"SELECT * REPLACE ({moved}) FROM {layout.literal(ledger.archive.path(file))}"
        with contextlib.closing(engine.connect()) as duck:
            duck.execute(f"COPY ({select}) TO {layout.literal(path)} ({OPTIONS})")
        new = new._replace(bytes=path.stat().st_size, sha256=checksum(path))
    ledger.db.execute(f"INSERT INTO archive_files VALUES ({placeholders(len(new))})", new)


def build(folder: Path, devices: int, since: int, until: int, filed: Collection[int]) -> Path:
    """Make a ledger between two UTC midnights, and return its collector's configuration.

    To save time, only the archived days that are `filed` have their files on the disk.
    """
    fleet = build_fleet(devices=devices, workloads=devices // DEVICES_IN_A_WORKLOAD)
    tables = "".join(f'{key} = "{path}"\n' for key, path in write_tables(fleet, folder).items())
    (config := folder / "collector.toml").write_text(f'state_dir = "state"\n{tables}')
    settings, clock, last = load_collector_settings(config), Clock(until - HOUR), until - DAY
    newest_archived = last - int(settings.ledger.keep_detail)
    with Pipeline(settings, clock) as pipeline:
        feed(pipeline, clock, fleet, until, PERIOD)
        ledger, db = pipeline.ledger, pipeline.ledger.db
        db.execute("PRAGMA journal_mode = OFF")
        with ledger.writing():
            db.execute("DELETE FROM periods WHERE start >= ?", (until,))
            roll_up(ledger, since, until - HOUR)
            for start in range(last, until - HOUR, HOUR):
                copy(db, ("periods", *SUMMARIES, *DETAIL), until - HOUR, until, start)
            for day in range(newest_archived, last, DAY):
                copy(db, ("periods", *SUMMARIES, *DETAIL), last, until, day)
        moving.run(ledger, moving.Policy(newest_archived + DAY, 0))
        files = ledger.archive.files()
        with ledger.writing():
            for day in range(since, newest_archived, DAY):
                # Findings are yet to read the summaries of a day until it is this old.
                stage = Stage.ALL if day + DAY <= until - moving.FINDINGS_READ else Stage.DETAIL
                copy(db, ("periods", *SUMMARIES * (stage < Stage.ALL)), last, until, day)
                copy(db, ["archived_periods"], newest_archived, newest_archived + DAY, day)
                update = "UPDATE archived_periods SET stage = ? WHERE period >= ? AND period < ?"
                db.execute(update, (stage, day, day + DAY))
                for file in files:
                    copy_file(ledger, file, day, write=day in filed and file.holds != "usage")
        db.execute("PRAGMA journal_mode = WAL")
    return config
