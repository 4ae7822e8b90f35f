"""Store today's formats as a new fixture: python -m tests.upgrade.record

A fixture is never edited. Its data is simulated.
"""

import contextlib
import gzip
import json
import shutil
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import msgspec

from fleet_agent.delivery.store import Store
from fleet_collector.alerting.silences import add_silence
from fleet_collector.influx import entries
from fleet_collector.ledger import closed, closings, logins
from fleet_collector.ledger.archive import layout
from fleet_collector.ledger.files import copy
from fleet_collector.web.saving_questions import ChangeSaving
from fleet_core.messages import Histogram
from tests.collector.archive.support import PRICES, fill, hour_of, ragged_report
from tests.collector.closing.months import APRIL_3, LATE_IS_FINE, close, reprice, statements, take
from tests.collector.jobs.support import listing
from tests.collector.planning.fleets import book, run
from tests.collector.reconciling.bills import March
from tests.support.books import DAY, HOUR, T0, Books, Host, gpu, influx_toml, price_list, serving
from tests.support.nvml import Nvml
from tests.support.processes import FLEETCTL, Process, fleetctl, fleetctl_json, free_port, wait_for

STORED = Path(__file__).parent / "stored"
DATABASES = ("ledger.db", "alerts.db", "spool.db")
TABLES = {
    "prices": price_list("H100-SXM,2,device-hour"),
    "capacity": "accelerator,count,from,until,price\nL4,2,2026-03-02,2026-03-02T02:00,0.5\n",
    "racks": "rack,budget_watts\nr1,1000\n",
}
TELEMETRY = "time,host,device,accelerator,utilization_pct\n2026-03-02T00:00Z,old,0,H100-SXM,25\n"
NOW = T0 + 3 * HOUR
ARCHIVED = {"now": APRIL_3, "toml": LATE_IS_FINE, **PRICES}
MONTH_END = ARCHIVED | {"sharing": "accelerator,rule,team,weight\nH100,weights,platform,1\n"}
BILL = "host,hours,amount\na,2,12\n"


def settings(influx_url, database, webhook_url):
    notify = f'[[notify]]\nname = "hook"\ntype = "webhook"\nurl = "{webhook_url}"\n'
    return influx_toml(influx_url, database, "raw = false") + notify


def agent_config(folder, broker_url):
    config = folder / "agent.toml"
    config.write_text(
        f'host = "spooled"\ninterval = "1s"\nstate_dir = "."\n[mqtt]\nurl = "{broker_url}"\n'
        '[discovery]\nenabled = false\n[devices]\nsources = ["nvidia"]\ndeadline = "30s"\n'
    )
    return config


def messages():
    """Three hours of one host, whose rack is over its budget."""
    host = Host(rack="r1", team="ads")
    workload = serving(ttft_seconds=Histogram((0.5, 1.0), (3, 1, 0)))
    devices = [gpu(0, 0.75, owner=0, energy_joules=700.0 * 300, power_watts=700.0)]
    return [host.sample(300, devices, [workload], simulated=True) for _ in range(36)]


def record_collector(folder):
    """Leave a gap, an import, a firing alert, a silence and full queues. Nothing is contacted."""
    nowhere = f"http://127.0.0.1:{free_port()}"
    with Books(folder, now=T0, toml=settings(nowhere, "unused", nowhere), **TABLES) as books:
        books.ledger.put("exported_from", 0)
        for number, message in enumerate(messages(), 1):
            books.now = T0 + 300 * number
            if number != 5:
                books.send(message)
            if number == 20:
                books.settle()
                entries.seal(books.ledger)
        (folder / "old.csv").write_text(TELEMETRY)
        plain = folder / "plain.toml"
        plain.write_text(books.config.read_text().partition("[influxdb]")[0])
        state = books.settings.state_dir
        add_silence(state, {"rack": ["r9"]}, starts_at=T0, ends_at=T0 + 9 * HOUR, now=T0)
        books.pipeline.close()
        fleetctl("import", folder / "old.csv", "--interval", "1h", "-c", plain)
        books.open()
        return state, msgspec.to_builtins(books.report(by=["host"], until="2026-03-03"))


def record_archive(folder, target):
    """Store a ledger of its own, whose one day has every kind of row and is wholly archived."""
    with Books(folder, **ARCHIVED) as books:
        fill(books)
        close(books)
        books.send(hour_of("late"))
        books.archive()
        figures = {repr(path): value for path, value in ragged_report(books).items()}
        jobs = {job.id: job.cost for job in listing(books).jobs}
        books.ledger.db.execute("VACUUM")
    state = books.settings.state_dir
    shutil.copytree(state / layout.FILES, target / layout.FILES)
    (target / "ledger.db.gz").write_bytes(
        gzip.compress((state / "ledger.db").read_bytes(), mtime=0)
    )
    expected = {"report": figures, "jobs": jobs}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def record_month_end(folder, target):
    """Store a saving, a bill that was applied, and two closed months with a command cut short.

    February was being reopened, and March repriced, when the process stopped.
    """
    with Books(folder, **MONTH_END) as books:
        take(books, ("2026-02-10T00:00", "winter", "ads", "chat", 50))
        take(books, ("2026-03-10T00:00", "spare", "", "", 0))
        fill(books)
        book(books, run("forgotten", 8, range(24, 96), busy=1))
        accept = ChangeSaving(name="forgotten", state="accepted", reason="it can go")
        saving = accept.answer(books.settings, T0 + 4 * DAY)
        March(books).reconcile(BILL, apply=True)
        close(books, "2026-02", reason="recorded")
        close(books, reason="recorded")
        books.send(hour_of("late"))
        books.settle()
        with mock.patch("fleet_collector.ledger.books.settle"):
            reprice(books, prices=price_list("H100-SXM,5,device-hour"))
        with books.ledger.writing():
            closed.reopen(books.ledger, closings.in_force(books.ledger)[0], "bo", "a late bill")
        copy(books.settings.state_dir / "ledger.db", stopped := folder / "stopped.db")
        books.settle()
        expected = {"saving": msgspec.to_builtins(saving), "figures": month_end_figures(books)}
    target.mkdir()
    pack(stopped, target / "ledger.db.gz")
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def month_end_figures(books):
    """Return each month's cost by host, March's statements and the jobs' costs."""
    found = {job.id: job.cost for job in listing(books).jobs}
    for month in (2, 3, 4):
        rows = books.rows("host", since=f"2026-0{month}", until=f"2026-0{month + 1}")
        found |= {f"{host} in month {month}": row["cost"] for host, row in rows.items()}
    return found | {each.payer: float(each.total) for each in statements(books).statements}


def pack(database, target):
    with contextlib.closing(sqlite3.connect(database)) as db:
        db.execute("VACUUM")
    target.write_bytes(gzip.compress(database.read_bytes(), mtime=0))


def record_access(folder, target):
    """Store a limited token and a revoked one, with the record of those changes."""
    folder.mkdir()
    (config := folder / "collector.toml").write_text('state_dir = "."\n')
    made = {
        name: fleetctl_json("tokens", "create", name, *options, "-c", config)["token"]
        for name, options in (("ads", ("--role", "operator", "--team", "ads")), ("old", ()))
    }
    fleetctl("tokens", "revoke", "old", "-c", config)
    stored = target / f"access{versions(folder / logins.FILE)['access']}"
    stored.mkdir()
    pack(folder / logins.FILE, stored / f"{logins.FILE}.gz")
    (stored / "secrets.json").write_text(json.dumps(made, indent=1) + "\n")


def record_spool(folder):
    """Let a real agent sample while it has no broker."""
    folder.mkdir()
    config = agent_config(folder, f"mqtt://127.0.0.1:{free_port()}")
    command = [*FLEETCTL, "agent", "run", "-c", config]
    with Nvml(folder / "nvml") as nvml, Process(command, folder / "log", env=nvml.env) as agent:
        wait_for(lambda: "agent started" in agent.output())
        time.sleep(3.5)
    with contextlib.closing(Store(folder, HOUR, 2**20)) as store:
        return [list(each) for each in store.read_contents().runs]


def versions(*files):
    found = {}
    for file in files:
        with contextlib.closing(sqlite3.connect(file)) as db:
            found |= dict(db.execute("SELECT name, version FROM formats"))
    return dict(sorted(found.items()))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        state, report = record_collector(Path(scratch) / "collector")
        runs = record_spool(Path(scratch) / "agent")
        files = [state / "ledger.db", state / "alerts.db", Path(scratch) / "agent/spool.db"]
        target = STORED / "-".join(f"{name}{number}" for name, number in versions(*files).items())
        if target.exists():
            sys.exit(f"{target} exists: no format has changed")
        target.mkdir(parents=True)
        for file in files:
            pack(file, target / f"{file.name}.gz")
        record_archive(Path(scratch) / "archived", target / f"archive{layout.VERSION}")
        record_month_end(Path(scratch) / "month-end", target / "month-end")
        record_access(Path(scratch) / "access", target)
        expected = {"total": report["total"], "rows": report["rows"], "spool": runs}
        expected["missing"] = [
            part if isinstance(part, str) else part.decode() for part in messages()[4]
        ]
        (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
