"""A collector on simulated time, and samples to feed it."""

import asyncio
import copy
import shutil
from datetime import datetime

from msgspec.structs import replace

from fleet_collector.analysis.request import Request
from fleet_collector.app.imports import import_file
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.influx.writer import InfluxWriter
from fleet_collector.ingest.files.records import Options
from fleet_collector.ledger.archive import moving
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_collector.views.opened import report_from_ledger
from fleet_core import topics
from fleet_core.messages import VERSION, Device, Owner, Sample, Workload, decode_ack, encode
from fleet_core.topics import Origin

H100 = "NVIDIA H100 80GB HBM3"
HOUR = 3600
DAY = 86400


def at(text):
    """Return Unix seconds for an ISO time in UTC."""
    return int(datetime.fromisoformat(text + "+00:00").timestamp())


T0 = at("2026-03-02T00:00")


def gpu(index=0, utilization=0.5, *, name=H100, owner=None, **readings):
    owners = () if owner is None else (Owner(owner),)
    readings = {"id": f"gpu{index}", "owners": owners} | readings
    return Device(index=index, name=name, utilization=utilization, **readings)


def serving(name="chat", output_tokens=1000, **fields):
    return Workload(name, **{"model": "llama", "output_tokens": output_tokens} | fields)


class Host:
    """Makes one agent's consecutive samples."""

    def __init__(self, name="h1", *, start=T0, site="ams", epoch="e1", boot="b1", **labels):
        self.origin = Origin(site, name)
        self.time = start
        self.seq = 0
        self.fields = {"epoch": epoch, "boot": boot, "oldest": 1} | labels

    def sample(self, length=HOUR, devices=None, workloads=(), **fields):
        self.seq += 1
        start, self.time = self.time, self.time + length
        sample = Sample(
            v=VERSION,
            seq=self.seq,
            start_ms=round(start * 1000),
            end_ms=round(self.time * 1000),
            devices=(gpu(),) if devices is None else tuple(devices),
            workloads=tuple(workloads),
            **self.fields,
        )
        return topics.topic(self.origin, topics.SAMPLES), encode(replace(sample, **fields))


class Books:
    """A Pipeline in `folder`. Each keyword is the text of a table, such as `prices`."""

    def __init__(self, folder, *, now=T0 + 2 * DAY, toml="", **tables):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.now, self._toml = folder, now, toml
        self.config = folder / "collector.toml"
        self._tables = {}
        self.write_tables(**tables)
        self.open()

    def write_tables(self, **tables):
        self._tables = self._tables | tables
        for name, text in self._tables.items():
            (self.folder / f"{name}.csv").write_text(text)
        keys = "".join(f'{name} = "{name}.csv"\n' for name in self._tables)
        self.config.write_text(f'state_dir = "state"\nlisten = "off"\n{keys}{self._toml}')
        self.settings = load_collector_settings(self.config)

    def open(self):
        self.pipeline = Pipeline(self.settings, lambda: self.now)
        self.ledger = self.pipeline.ledger
        self.ledger.db.execute("PRAGMA synchronous = OFF")

    def copy(self, folder):
        """Return the same in another folder, to be changed apart from this."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        other = copy.copy(self)
        other.folder, other.config = folder, folder / self.config.name
        other.settings = load_collector_settings(other.config)
        other.open()
        return other

    def restart(self):
        self.pipeline.close()
        self.open()

    def send(self, *messages):
        """Commit messages, and return the acknowledgements."""
        for message in messages:
            self.pipeline.receive(*message)
        self.pipeline.commit()
        return [decode_ack(payload) for _, payload in self.pipeline.acks(everything=True)]

    def take(self, text, *, replace=False, **options):
        """Import a file's text, and return the summary."""
        (path := self.folder / "rows.csv").write_text(text)
        return import_file(path, self.settings, Options(**options), replace=replace)

    def settle(self):
        for _ in range(2):  # the first pass may only finish one that was begun earlier
            while not self.pipeline.settle():
                pass

    def archive(self, *, wholly=True):
        """Settle, and archive every day. Unless `wholly`, SQLite keeps what findings read."""
        self.settle()
        with Ledger.open(self.settings.state_dir, lambda: 2**32 * wholly) as ledger:
            ledger.skip_syncing()
            return moving.run(ledger, moving.Policy(2**32, 0))

    def ship(self):
        """Settle, and return whether InfluxDB took everything."""
        self.settle()
        return asyncio.run(InfluxWriter(self.ledger, self.settings.influxdb).drain())

    def report(self, since="2020-01-01", **options):
        """Return a report, read as another process would read it."""
        request = Request.parse(now=self.now, since=since, **options)
        with Ledger.read(self.settings.state_dir, lambda: self.now) as ledger:
            return report_from_ledger(self.settings, self.settings.tables(), ledger, request)

    def total(self, **options):
        return self.report(**options).total

    def rows(self, by, **options):
        return {row[by]: row for row in self.report(by=[by], **options).rows}

    def counters(self):
        return self.ledger.counters()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pipeline.close()


def price_list(*rows):
    return "accelerator,price,per,from,until,site,host,plan,overhead\n" + "".join(
        row + "," * (8 - row.count(",")) + "\n" for row in rows
    )


ONE_DOLLAR = price_list("H100-SXM,1,device-hour")


def influx_toml(url, database, extra=""):
    return f'[influxdb]\nurl = "{url}"\ndatabase = "{database}"\n{extra}\n'
