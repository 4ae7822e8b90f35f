"""Reports on a year of a simulated fleet, from a cold start and from a running collector.

python -m benchmarks.report_speed [DEVICES [DAYS [RUNS]]]

The first release answers the same questions, on a ledger of its own with the same fleet.
"""

import contextlib
import json
import math
import os
import re
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from benchmarks.parts import history
from benchmarks.parts.release import COMMIT, first_release
from fleet_collector.analysis.request import month_start
from fleet_collector.ledger.periods import floor
from fleet_collector.ledger.schema import PERIOD
from fleet_core.units import DAY, HOUR, format_time
from tests.support.processes import Process, free_port
from tests.support.servers import Mosquitto, open_url

FIRST_LEDGER = Path(history.__file__).with_name("first_ledger.py")


class Question(NamedTuple):
    name: str
    days: int
    until: int
    by: str
    tz: str = "UTC"

    @property
    def since(self):
        return self.until - self.days * DAY

    @property
    def options(self):
        span = {"since": format_time(self.since), "until": format_time(self.until)}
        return span | {"by": self.by, "tz": self.tz}

    @property
    def edge_days(self):
        """The UTC days that its range, the one before and its month begin in."""
        edges = self.since, self.since - self.days * DAY, month_start(self.until - 1, UTC) - 1
        return {floor(edge, DAY) for edge in (*edges, edges[-1] + 1)}


class Timing(NamedTuple):
    wall: float
    cpu: float
    answer: dict

    @property
    def total(self):
        return self.answer["total"]

    def __str__(self):
        return f"{self.wall:.2f} ({self.cpu:.2f})".rjust(14)


def questions(today, days):
    morning, india, pacific = (int(today - hours * HOUR) for hours in (13.25, 5.5, 16))
    month = [
        Question("30 UTC days by workload", 30, today, "workload"),
        Question("30 UTC days by host", 30, today, "host"),
        Question("30 UTC days by day", 30, today, "day"),
        Question("30 days to 10:45 by team", 30, morning, "team"),
        Question("30 days to 10:45 by host", 30, morning, "host"),
        Question("30 days in UTC-8 by rack", 30, pacific, "rack", "Etc/GMT+8"),
        Question("30 days in India by day", 30, india, "day", "Asia/Kolkata"),
        Question("30 days in India by day, workload", 30, india, "day,workload", "Asia/Kolkata"),
    ]
    year = [
        Question("a year to 10:45 by workload", 365, morning, "workload"),
        Question("a year of UTC days by month", 365, today, "month"),
    ]
    return month + [each for each in year if each.days < days]


def unsettle(folder, question):
    """In service the newest quarter hour is unsettled, so each report has to price it."""
    with contextlib.closing(sqlite3.connect(folder / "state/ledger.db", timeout=60)) as db, db:
        db.execute(
            "UPDATE periods SET dirty = start = ? WHERE dirty OR start = ?1",
            (question.until - PERIOD,),
        )


def backdate_findings(folder):
    """The rules fired in the last hour. Every report has to restate what they found."""
    with contextlib.closing(sqlite3.connect(folder / "state/alerts.db")) as db, db:
        db.execute(f"UPDATE episodes SET since = since - {DAY}")


def timed(answer, cpu_seconds, runs, prepare=lambda: None):
    """Return the medians and the JSON answer, after one run that warms the caches."""
    walls, cpus = [], []
    for _ in range(1 + runs):
        prepare()
        began, used = time.perf_counter(), cpu_seconds()
        body = answer()
        walls.append(time.perf_counter() - began)
        cpus.append(cpu_seconds() - used)
    return Timing(statistics.median(walls[1:]), statistics.median(cpus[1:]), json.loads(body))


def download(url):
    with open_url(url, timeout=300) as reply:
        return reply.read()


def from_cold_start(python, folder, question, runs):
    command = [python, "-m", "fleetctl", "report", "-c", folder / "collector.toml"]
    command += [f"--{key}={value}" for key, value in question.options.items()] + ["--format=json"]

    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    prepare = partial(unsettle, folder, question)
    return timed(partial(subprocess.check_output, command), cpu_seconds, runs, prepare)


def cpu_of_family(pid):
    """Return the CPU time of a process and of its children, which answer the questions."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        children = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        own = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return own + sum(map(cpu_of_family, "".join(children).split()))
    return 0.0


def from_collector(python, folder, asked, broker, runs):
    port = free_port()
    env = {"FLEET_LISTEN": f"127.0.0.1:{port}", "FLEET_MQTT__URL": broker.url}
    env["FLEET_HTTP__DEADLINE"] = "5m"  # the first release needs minutes for a large fleet
    command = [python, "-m", "fleetctl", "collector", "run", "-c", folder / "collector.toml"]
    with Process(command, folder / "log", env=env, port=port) as collector:

        def cpu_seconds():
            return cpu_of_family(collector.child.pid)

        before = -1.0
        while (used := cpu_seconds()) - before > 0.1:  # as it starts, it runs its slow rules
            before = used
            time.sleep(2)

        def ask(question):
            url = f"http://127.0.0.1:{port}/api/v1/report?{urlencode(question.options)}"
            prepare = partial(unsettle, folder, question)
            return timed(partial(download, url), cpu_seconds, runs, prepare)

        return [ask(question) for question in asked]


def check(question, devices, ours, theirs):
    """The first release has merged the day that a year begins in, and counts it whole or not."""
    hours = devices * 24 * question.days
    for each in ours:
        assert round(each.total["device_hours"]) == hours, (question, each.total)
    for each in theirs:
        slack = 1 / question.days if question.days > 62 else 1e-9
        for key in ("cost", "device_hours"):
            assert math.isclose(each.total[key], ours[0].total[key], rel_tol=slack), (question, key)


def main(devices=10_000, days=366, runs=3, only=""):
    """Print wall times, with CPU times in brackets, of the questions whose names match `only`."""
    today, old = floor(time.time(), DAY), first_release()
    asked = [each for each in questions(today, days) if re.search(only, each.name)]
    since = today - days * DAY
    filed = {day for question in asked for day in question.edge_days}
    with tempfile.TemporaryDirectory() as scratch, Mosquitto(Path(scratch, "broker")) as broker:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        sizes = devices, devices // history.DEVICES_IN_A_WORKLOAD, since, today, *filed
        with subprocess.Popen([old, "-P", FIRST_LEDGER, theirs, *map(str, sizes)]) as builder:
            history.build(ours, devices, since, today, filed)
        assert builder.returncode == 0
        backdate_findings(ours)
        backdate_findings(theirs)
        print(
            f"{days} days of {devices:,} simulated devices. Seconds, with CPU seconds in brackets"
        )
        cold, warm = [], []
        for name, python, at, n in (
            ("This tree", sys.executable, ours, runs),
            (COMMIT, old, theirs, 1),
        ):
            cold.append([from_cold_start(python, at, each, n) for each in asked])
            print(f"{name}, cold:", *cold[-1], file=sys.stderr)
            warm.append(from_collector(python, at, asked, broker, n))
            print(f"{name}, running:", *warm[-1], file=sys.stderr)
    print(f"{'':34}", *(f"{title:>14}{COMMIT:>14}  ratio" for title in ("collector", "cold start")))
    for question, *found in zip(asked, *warm, *cold, strict=True):
        print(f"{question.name:34}", end="")
        for new, first in (found[:2], found[2:]):
            print(f" {new}{first} {new.wall / first.wall:6.2f}", end="")
        print()
        check(question, devices, found[::2], found[1::2])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
