"""`fleetctl report` on 62 days of 10,000 simulated devices, against the same sums in InfluxDB.

One day goes through the real pipeline, and the other days repeat its rows.
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.ledger import periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_core.units import DAY, HOUR, format_time
from fleetctl.simulator import build_fleet, payloads, write_tables
from tests.support.processes import FLEETCTL
from tests.support.servers import Influx, open_url

DEVICES, WORKLOADS = 10_000, 200
DAYS = 62
TABLES = ("periods", "usage", "books", "books_pooled", "books_daily", "latency", "latency_daily")
TABLES += ("peaks",)


def repeat_day(db, day, targets):
    for table in TABLES:
        time_column, *rest = (row[1] for row in db.execute(f"PRAGMA table_info({table})"))
        rest = [f"{name} + :shift" if name in ("latest", "live") else name for name in rest]
        for target in targets:
            db.execute(
                f"INSERT INTO {table} SELECT {time_column} + :shift, {', '.join(rest)} "
                f"FROM {table} WHERE {time_column} >= :day AND {time_column} < :day + {DAY}",
                {"day": day, "shift": target - day},
            )


def build_ledger(folder, today):
    fleet = build_fleet(devices=DEVICES, workloads=WORKLOADS)
    tables = "".join(f'{key} = "{path}"\n' for key, path in write_tables(fleet, folder).items())
    config = folder / "collector.toml"
    config.write_text(f'state_dir = "state"\n{tables}')
    settings = load_collector_settings(config)
    first = today - DAYS * DAY
    with Pipeline(settings, lambda: first + DAY) as pipeline:
        for message in payloads(fleet, first, first + DAY, 900):
            pipeline.receive(*message)
        pipeline.commit()
        while not pipeline.settle():
            pass
    with Ledger.open(settings.state_dir) as ledger:
        ledger.db.execute("PRAGMA synchronous = OFF")
        repeat_day(ledger.db, first, range(first + DAY, today, DAY))
        print(f"{DAYS} days of {DEVICES:,} devices: {ledger.size() / 2**30:.2f} GiB")
    return config


def timed(action, runs=5):
    """Return the median wall time, after one run that warms the caches."""
    action()
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def report(config, days, since, until, *options, runs=5):
    span = ("--since", format_time(since), "--until", format_time(until))
    command = [*FLEETCTL, "report", "-c", config, "--format", "json", *span, *options]

    def run():
        result = subprocess.run(command, capture_output=True, check=True)
        assert round(json.loads(result.stdout)["total"]["device_hours"]) == DEVICES * 24 * days

    return timed(run, runs)


def influx_seconds(folder, since):
    with Influx(folder) as influx:
        influx.query("", "CREATE DATABASE hourly")
        rows = [
            f"usage,device=d{n},workload=w{n % WORKLOADS} cost={2 + n % 7 / 10},"
            f"input_tokens={n * 37}i,output_tokens={n * 11}i\n"
            for n in range(DEVICES)
        ]
        body = "".join(rows)
        for hour in range(since, since + 30 * DAY, HOUR):
            stamped = body.replace("\n", f" {hour}\n").encode()
            open_url(f"{influx.url}/write?db=hourly&precision=s", stamped, timeout=300).close()
        influx.stop()
        influx.start()
        time.sleep(60)  # for its compactions
        query = (
            "SELECT sum(cost), sum(input_tokens), sum(output_tokens) FROM usage "
            f"WHERE time >= {since}s GROUP BY workload"
        )

        def run():
            assert len(influx.query("hourly", query)) == WORKLOADS

        return timed(run, 3)


def main():
    today = periods.floor(time.time(), DAY)
    month, by = today - 30 * DAY, ("--by", "workload")
    with tempfile.TemporaryDirectory() as scratch:
        config = build_ledger(Path(scratch), today)
        noon = 12 * HOUR
        seconds = {
            "30 UTC days by workload": report(config, 30, month, today, *by),
            "30 days from noon to noon": report(config, 30, month - noon, today - noon, *by),
            "30 UTC days by host": report(config, 30, month, today, "--by", "host"),
            "30 UTC days by day": report(config, 30, month, today, "--by", "day"),
            "30 days by day in Asia/Kolkata": report(
                config, 30, month, today, "--by", "day", "--tz", "Asia/Kolkata", runs=1
            ),
            f"{DAYS} days by workload": report(config, DAYS, today - DAYS * DAY, today, *by),
        }
        for name, taken in seconds.items():
            print(f"{name:<34}{taken:6.2f} s", flush=True)
        influx = influx_seconds(Path(scratch) / "influx", month)
    print(f"{'InfluxDB, hourly rows per device':<34}{influx:6.2f} s")
    print("targets: 1.5 s, and 3 times as fast as InfluxDB")
    for name, taken in list(seconds.items())[:2]:
        met = taken <= 1.5 and influx / taken >= 3
        print(f"{'met' if met else 'MISSED':<7}{name}: {influx / taken:.1f} times as fast")


if __name__ == "__main__":
    main()
