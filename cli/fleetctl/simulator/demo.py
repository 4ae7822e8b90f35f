"""The demo: a week of the default fleet, in a folder that every other command can read."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path

from fleet_collector.analysis.request import month_start
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.influx.server import InfluxError, InfluxServer
from fleet_collector.influx.writer import InfluxWriter
from fleet_collector.ledger import periods
from fleet_collector.settings import CollectorSettings, InfluxSettings
from fleet_core.errors import InputError
from fleet_core.logs import redact
from fleet_core.settings import load
from fleet_core.units import DAY, HOUR, MINUTE, WEEK, format_time
from fleetctl.files import write_files
from fleetctl.simulator.billing import simulated_bill
from fleetctl.simulator.fleet import SimulatedFleet
from fleetctl.simulator.layout import build_fleet
from fleetctl.simulator.running import Clock, feed
from fleetctl.simulator.tables import write_tables

INTERVAL = 5 * MINUTE
DATABASE = "fleet_demo"

Table = dict[str, object]


@dataclass(frozen=True)
class Demo:
    """A filled demo folder. Its history covers the Unix times [since, until)."""

    fleet: SimulatedFleet
    config: Path
    settings: CollectorSettings
    since: float
    until: float


def fill_demo(
    folder: Path,
    now: float,
    *,
    seed: int = 1,
    irregular: bool = False,
    listen: str = "off",
    broker: str | None = None,
    influxdb: str | None = None,
    database: str = DATABASE,
    progress: Callable[[str, float], None] = lambda *_: None,
) -> Demo:
    """Write a configuration and tables into `folder`, and book the week before `now` there."""
    until = periods.floor(now)
    since = until - WEEK
    fleet = build_fleet(seed, holders=True, irregular_from=since if irregular else None)
    values: Table = {
        "state_dir": "state",
        "listen": listen,
        "prices": "prices.csv",
        "racks": "racks.csv",
        "sites_served": sorted({host.origin.site for host in fleet.hosts}),
    }
    if fleet.commitments:
        values["capacity"] = "capacity.csv"
    if broker:
        values["mqtt"] = {"url": broker}
    if influxdb:
        # A day more than the week, so that its first samples do not expire on the way in.
        values["influxdb"] = {"url": influxdb, "database": database, "raw_retention": "8d"}
    settings = load(CollectorSettings, None, values | {"state_dir": folder / "state"})
    if settings.state_dir.exists():
        raise InputError(f"{folder} already holds a state folder; remove it or choose another")
    if settings.influxdb:
        _require_empty(settings.influxdb)
    write_tables(fleet, folder)
    (config,) = write_files(folder, {"collector.toml": "# A simulated fleet.\n" + _toml(values)})
    settings = load(CollectorSettings, config, values)

    clock = Clock(since)

    def show() -> None:
        progress("simulating a week", (clock.now - since) / (until - since))

    with Pipeline(settings, clock) as pipeline:
        feed(pipeline, clock, fleet, until, INTERVAL, show)
        if settings.influxdb:
            progress("writing InfluxDB", 1)
            writer = InfluxWriter(pipeline.ledger, settings.influxdb)
            if not asyncio.run(writer.drain()) and writer.failure:
                raise InputError(f"--influxdb: the write failed: {writer.failure[1]}")
    return Demo(fleet, config, settings, since, until)


@dataclass(frozen=True)
class DemoMonth:
    """A month that has ended, in a ledger of its own, and its bill."""

    name: str
    config: Path
    settings: CollectorSettings
    bill: Path


def fill_last_month(folder: Path, now: float, seed: int) -> DemoMonth:
    """Book the last two days of the month before `now` in `folder`, and write their bill."""
    until = int(month_start(now, UTC))
    since, fleet = until - 2 * DAY, build_fleet(seed)
    values: Table = {"state_dir": "state", "listen": "off", "prices": "prices.csv"}
    write_tables(fleet, folder)
    config, bill = write_files(
        folder,
        {
            "collector.toml": "# A simulated fleet.\n" + _toml(values),
            "simulated-bill.csv": simulated_bill(fleet, since, until),
        },
    )
    settings, clock = load(CollectorSettings, config, values), Clock(since)
    with Pipeline(settings, clock) as pipeline:
        feed(pipeline, clock, fleet, until, 6 * HOUR)
    return DemoMonth(format_time(since)[:7], config, settings, bill)


def _require_empty(influx: InfluxSettings) -> None:
    """Refuse a database with entries, since the demo's would be added to their sums."""
    server = InfluxServer(influx)
    try:
        server.provision()
        entries = server.query('SELECT "cost" FROM "cost" LIMIT 1')
    except InfluxError as error:
        raise InputError(f"--influxdb: cannot use {redact(influx.url)}: {error}") from None
    finally:
        server.close()
    if entries:
        raise InputError(
            f"--database: {influx.database} already holds cost entries, and the demo's would be "
            "added to them; drop it or name another"
        )


def _toml(values: Table) -> str:
    """Return plain values, then tables of them. A password in an address is left out."""
    return "".join(
        f"\n[{key}]\n{_toml(value)}"
        if isinstance(value, dict)
        else f"{key} = {redact(json.dumps(value, ensure_ascii=False))}\n"
        for key, value in values.items()
    )
