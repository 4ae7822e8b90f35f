"""The disk that a year of 10,000 simulated devices takes, beside the first release.

One day of a smaller fleet goes through the real pipeline and is archived. Each day is compressed
by itself, so a year's files are that many times its files. SQLite compresses nothing, so its year
is made by repeating the day's rows as the default settings leave them. Sizes are then scaled.
"""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.parts.release import first_release
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ledger import device_readings, queries, rollups
from fleet_collector.ledger.archive import moving
from fleet_collector.ledger.archive.layout import TABLES, Stage
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_core.units import DAY
from fleetctl.simulator import build_fleet, payloads, write_tables

FIRST, YEAR, FLEET, DEVICES_IN_A_WORKLOAD = 20_514 * DAY, 365, 10_000, 50


def simulate(folder, devices, interval):
    fleet = build_fleet(devices=devices, workloads=devices // DEVICES_IN_A_WORKLOAD)
    tables = "".join(f'{key} = "{path}"\n' for key, path in write_tables(fleet, folder).items())
    (config := folder / "collector.toml").write_text(f'state_dir = "state"\n{tables}')
    settings = load_collector_settings(config)
    with Pipeline(settings, lambda: FIRST + DAY) as pipeline:
        for message in payloads(fleet, FIRST, FIRST + DAY, interval):
            pipeline.receive(*message)
        pipeline.commit()
        while not pipeline.settle():
            pass
    return settings


def repeat(ledger, table, days, where="true"):
    """Repeat the first day's rows of a table on some later days."""
    names = [row[1] for row in ledger.db.execute(f"PRAGMA table_info({table})")]
    time = next(name for name in names if name in ("period", "start", "since"))
    select = ", ".join(f"{name} + ?" if name == time else name for name in names)
    ledger.db.executemany(
        f"INSERT INTO {table} SELECT {select} FROM {table} "
        f"WHERE {time} >= {FIRST} AND {time} < {FIRST + DAY} AND {where}",
        [(day * DAY,) for day in days],
    )


def cpu_seconds(action):
    began = time.process_time()
    return action(), time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2000)
    parser.add_argument("--interval", type=float, default=60, help="seconds between samples")
    options = parser.parse_args()
    devices, scale = options.devices, FLEET / options.devices / 2**30
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        settings = simulate(Path(ours), devices, options.interval)
        # The ledger is at its largest just before a day is due.
        live_days = int(settings.ledger.keep_detail // DAY) + 1
        kept = {Stage.DETAIL: live_days, Stage.ALL: int(moving.FINDINGS_READ // DAY) + 1}
        with Ledger.open(settings.state_dir, lambda: FIRST + 2 * YEAR * DAY) as ledger:
            with ledger.writing():
                ledger.db.execute("DELETE FROM periods WHERE start >= ?", (FIRST + DAY,))
                ledger.db.executemany(  # only the last samples were recent enough to be kept
                    "INSERT INTO device_history SELECT ?, host, body FROM device_history "
                    f"WHERE period = {FIRST + DAY}",
                    zip(range(FIRST + DAY - device_readings.KEEP, FIRST + DAY, PERIOD)),
                )
                assert ledger.db.execute("SELECT count(*) FROM device_history").fetchone()[0]
                for name, table in TABLES.items():
                    repeat(ledger, name, range(YEAR - kept[table.stage], YEAR))
                for each in (rollups.BY_HOST, rollups.POOLED, rollups.LATENCY):
                    kind, parted = f"kind = '{each.table}'", YEAR - each.parted_days - 1
                    repeat(ledger, "rollups", range(1, YEAR), f"{kind} AND whole")
                    repeat(ledger, "rollups", range(parted, YEAR), f"{kind} AND NOT whole")

            def spend():
                totals = queries.totals(ledger, FIRST + PERIOD, FIRST + DAY, ["host"])
                return round(sum(each.cost for each in totals.values()), 6)

            before = spend()
            _, writing = cpu_seconds(lambda: moving.run(ledger, moving.Policy(FIRST + DAY, 0)))
            assert not ledger.db.execute(f"SELECT 1 FROM books WHERE period = {FIRST}").fetchall()
            assert spend() == before
            repeat(ledger, "periods", range(1, YEAR))
            repeat(ledger, "archived_periods", range(1, YEAR - live_days))
            sizes = Counter({"ledger.db": ledger.size()})
            for file in ledger.archive.files():
                sizes[f"{file.holds} files"] += file.bytes * (YEAR - live_days)
            _, restoring = cpu_seconds(lambda: moving.restore(ledger, FIRST, FIRST + DAY))
        script = Path(__file__).parent / "parts/first_size.py"
        command = [first_release(), "-P", script, theirs, devices, devices // DEVICES_IN_A_WORKLOAD]
        first = int(subprocess.check_output(list(map(str, command))).split()[-1])

    print(f"A year of {FLEET:,} devices, from {devices:,} sampled every {options.interval:g} s")
    for name, size in sizes.most_common():
        print(f"  {name:<32}{size * scale:6.2f} GiB")
    print(f"{'In all, at quarter hours':<34}{sizes.total() * scale:6.2f} GiB")
    print(f"{'The first release, merged to days':<34}{first * scale:6.2f} GiB")
    print(
        f"CPU for a day of {devices:,} devices: {writing:.1f} s to archive, {restoring:.1f} s back"
    )


if __name__ == "__main__":
    main()
