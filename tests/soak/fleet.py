"""The fleet under test: hosts, a broker, a collector, InfluxDB and Prometheus."""

import contextlib
import sys
import threading
import time
from collections import defaultdict

from benchmarks.parts.release import first_release
from fleet_collector.ledger import hosts, streams
from fleet_collector.ledger.store import Ledger
from tests.soak import shim
from tests.soak.cable import Cable
from tests.soak.daemon import PATIENCE, Daemon
from tests.soak.history import PRICE, History
from tests.soak.hosts import Host, ScrapedHost
from tests.support.processes import wait_for
from tests.support.servers import Influx, Mosquitto

DATABASE = "soak"
HOSTS = ("steady", "late", "cramped", "cloned", "mixed", "twinned", "damaged")


class Fleet:
    """Has those of `HOSTS` that are among `names`. With `old`, it runs the first release."""

    def __init__(self, folder, names, *, old):
        self.folder = folder
        self.stack = contextlib.ExitStack()
        self.locks = defaultdict(threading.Lock)  # by target and part
        self.began = time.time()
        self._names = [name for name in HOSTS if name in names]
        self.old = old

    def own(self, process):
        self.stack.callback(lambda: process.running and process.kill())
        return process

    def __enter__(self):
        with self.stack:
            self._build()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def _build(self):
        folder, enter = self.folder, self.stack.enter_context
        self.scraped = ScrapedHost(self)
        self.scraped.server.start()
        # With Mosquitto's defaults, which lose its queues at each kill.
        self.broker = self.own(Mosquitto(folder / "broker")).start()
        self.influx = self.own(Influx(folder / "influxdb")).start()
        self.library = shim.build(folder)
        self.cables = {
            "collector": enter(Cable(self.broker.port)),
            "influxdb": enter(Cable(self.influx.port)),
            "prometheus": self.scraped.cable,
        }
        (folder / "prices.csv").write_text(f"accelerator,price,per\nH100-SXM,{PRICE},device-hour\n")
        config = f"""
            listen = "off"
            prices = "{folder}/prices.csv"
            mqtt.url = "mqtt://127.0.0.1:{self.cables["collector"].port}"
            influxdb.url = "http://127.0.0.1:{self.cables["influxdb"].port}"
            influxdb.database = "{DATABASE}"
        """
        self.collector = self.own(Daemon("collector", folder / "collector", config, self.library))
        self.history = History(self)
        self.hosts = {
            name: Host(self, name, "10s" if name == "damaged" else "72h") for name in self._names
        }
        self.cables |= {name: host.cable for name, host in self.hosts.items()}
        self.processes = {name: host.agent for name, host in self.hosts.items()}
        for daemon in (self.collector, *self.processes.values()):
            daemon.python = first_release() if self.old else sys.executable
        self.processes |= {
            "collector": self.collector,
            "broker": self.broker,
            "influxdb": self.influx,
            "prometheus": self.scraped.server,
        }
        if not self.old:
            self.use_new_features()

    def use_new_features(self):
        """Have the collector follow Prometheus, and archive old days however small its ledger."""
        self.collector.env["FLEET_LEDGER__COMPACT_ABOVE"] = "1"
        url = f"http://127.0.0.1:{self.scraped.cable.port}"
        with self.collector.config.open("a") as config:
            config.write(f'prometheus = {{url = "{url}", interval = "2s", delay = "6s"}}\n')

    @contextlib.contextmanager
    def ledger(self):
        with contextlib.closing(Ledger.read(self.collector.state_dir)) as ledger:
            yield ledger

    def listing(self):
        with self.ledger() as ledger:
            return {host.host: host for host in hosts.listing(ledger)}

    def wait_until_booking(self):
        """Wait until the collector has booked one more sample."""

        def booked():
            time.sleep(0.5)
            with self.ledger() as ledger:
                return ledger.counters().get("samples", 0)

        before = booked()
        wait_for(lambda: booked() > before, "the collector to book", PATIENCE)

    def wait_until_booked(self, names):
        """Wait until some hosts have each had a new sample booked, and hold no backlog."""
        after = time.clock_gettime(time.CLOCK_BOOTTIME)

        def is_current(name):
            with self.ledger() as ledger:
                runs = streams.load(ledger, name)
            current = any((run.last_uptime or 0) > after and run.backlog <= 1 for run in runs)
            return current or time.sleep(0.5)

        for name in names:
            wait_for(lambda name=name: is_current(name), f"{name} to catch up", PATIENCE)
