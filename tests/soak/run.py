"""One soak from start to end."""

import itertools
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fleet_collector.ledger.hosts import FOLLOWED
from tests.soak.audit import SKEW_SECONDS, Line, audit, so_far
from tests.soak.daemon import PATIENCE
from tests.soak.faults import inflict, upgrade
from tests.soak.fleet import Fleet
from tests.support.processes import wait_for

_FAULTS_A_LINE = 50


class Outcome(NamedTuple):
    lines: list[Line]
    counters: dict[str, float]  # the collector's
    dropped: dict[str, dict[str, int]]  # by host and cause
    refused_writes: int
    commands: dict[str, int]  # by how they ended
    archived_files: int
    delays_ms: list[int]  # from each stamp to the reading of the engine
    crashes: list[str]  # logs that hold a traceback

    @property
    def passed(self):
        false_alarms = self.counters.get("state_rollbacks")  # no fault puts the state back
        return all(line.holds for line in self.lines) and not (self.crashes or false_alarms)

    def __str__(self):
        columns = (*Line._fields[2:-1], "unexplained", "allowed")
        rows = [f"{'':23}" + "".join(f"{column:>18}" for column in columns)]
        rows += [
            f"{line.host:8}{line.quantity:15}"
            + "".join(f"{getattr(line, column):18,.3f}" for column in columns)
            + ("" if line.holds else "  WRONG")
            for line in self.lines
        ]
        rows.append(f"collector's counters: {self.counters}")
        rows.append(f"dropped by agents: {self.dropped}")
        rows.append(f"writes refused by a full disk: {self.refused_writes}")
        rows.append(f"commands: {self.commands}; most archived files: {self.archived_files}")
        median, *_, rare = statistics.quantiles(self.delays_ms, n=100)[49:]
        rows.append(f"from stamp to engine: median {median:.0f} ms, 99th percentile {rare:.0f} ms")
        rows += [f"traceback in {log}" for log in self.crashes]
        return "\n".join(rows)


def _start(fleet, pool):
    """Start what is not running. `late` does so five years behind, as if NTP had yet to run."""
    names = [name for name, host in fleet.hosts.items() if not host.agent.running]
    names = [name for name in names if not (fleet.old and name == "late")]
    daemons = [fleet.processes[name] for name in (*names, "collector")]
    late = [fleet.processes[name].control for name in names if name == "late"]
    for clock in late:
        clock.offset_seconds = -5 * 365 * 86400
    # `damaged` would soon drop its first samples, and time before a first sample is not billed.
    last = [fleet.processes[name] for name in names if name == "damaged"]
    for group in ([each for each in daemons if each not in last], last):
        list(pool.map(lambda daemon: daemon.running or daemon.start(), group))
    for clock in late:
        clock.offset_seconds = 0
    fleet.wait_until_booked(names)


def _finish(fleet, pool):
    """Stop every source, with all that it read in the ledger."""
    scraped, ended = fleet.scraped, time.time()
    scraped.end()
    fleet.wait_until_booked(fleet.hosts)
    wait_for(lambda: scraped.scrapes()[-1] > ended + 0.5, "a last scrape")
    scraped.switch_off()
    list(pool.map(lambda host: host.agent.stop_when_empty(), fleet.hosts.values()))

    def followed():
        time.sleep(0.2)
        with fleet.ledger() as ledger:
            return ledger.get(FOLLOWED, 0) >= scraped.scrapes()[-1]

    wait_for(followed, "the collector to read the last scrape", PATIENCE)
    deadline = time.monotonic() + PATIENCE / 2
    while time.monotonic() < deadline:
        if all(math.isclose(line.ledger, line.influxdb, abs_tol=1e-6) for line in audit(fleet)):
            break
        time.sleep(0.5)
    assert fleet.collector.stop() == 0, f"see {fleet.collector.log}"


def soak(folder, faults, say=lambda _: None, skew=SKEW_SECONDS):
    """Run a fleet through faults, and compare its books with the truth."""
    at = next((n for n, fault in enumerate(faults) if fault.action is upgrade), None)
    stages = [faults] if at is None else [faults[:at], faults[at : at + 1], faults[at + 1 :]]
    numbers = itertools.count(1)

    def note(fault):
        number = next(numbers)
        with (folder / "faults").open("a") as log:
            now = time.strftime("%T", time.gmtime())
            print(now, fault.action.__name__, fault.target, f"{fault.seconds:.1f}s", file=log)
        if number % _FAULTS_A_LINE == 0:
            say(f"fault {number}; {so_far(fleet)}")

    targets = {fault.target for fault in faults}
    with Fleet(folder, targets, old=at is not None) as fleet, ThreadPoolExecutor(8) as pool:
        _start(fleet, pool)
        wait_for(fleet.scraped.scrapes, "a first scrape")
        fleet.scraped.begin()
        for stage in stages:
            _start(fleet, pool)
            inflict(fleet, stage, note)
        say("healed; waiting for the backlog")
        _finish(fleet, pool)
        fleet.history.check()
        with fleet.ledger() as ledger:
            counters = ledger.counters()
        hosts = fleet.hosts.values()
        return Outcome(
            audit(fleet, skew),
            counters,
            {name: host.dropped for name, host in fleet.listing().items() if host.dropped},
            sum(
                each.control.refused_writes for each in (fleet.collector, *(h.agent for h in hosts))
            ),
            {" ".join(key): n for key, n in sorted(fleet.history.endings.items())},
            fleet.history.archived_files,
            [each.served - each.stamped for host in hosts for each in host.readings],
            [str(log) for log in folder.glob("*/log") if b"Traceback" in log.read_bytes()],
        )
