"""One soak from start to end."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.soak.audit import SKEW_SECONDS, Line, audit
from tests.soak.faults import inflict
from tests.soak.fleet import PATIENCE, Fleet


class Outcome(NamedTuple):
    lines: list[Line]
    counters: dict[str, float]  # the collector's
    dropped: dict[str, dict[str, int]]  # by host and cause
    refused_writes: int
    crashes: list[str]  # logs that hold a traceback

    @property
    def passed(self):
        return all(line.holds for line in self.lines) and not self.crashes

    def __str__(self):
        columns = (*Line._fields[2:-1], "unexplained", "allowed")
        rows = [f"{'':23}" + "".join(f"{column:>14}" for column in columns)]
        rows += [
            f"{line.host:8}{line.quantity:15}"
            + "".join(f"{getattr(line, column):14,.3f}" for column in columns)
            + ("" if line.holds else "  WRONG")
            for line in self.lines
        ]
        rows.append(f"collector's counters: {self.counters}")
        rows.append(f"dropped by agents: {self.dropped}")
        rows.append(f"writes refused by a full disk: {self.refused_writes}")
        rows += [f"traceback in {log}" for log in self.crashes]
        return "\n".join(rows)


def _stop(agent):
    """Stop an agent with nothing left in its spool."""
    for _ in range(10):
        assert agent.stop() == 0, f"see {agent.log}"
        if "backlog=0" in agent.output().rpartition("agent stopped")[2]:
            return
        agent.start()
        time.sleep(5)
    raise AssertionError(f"the spool does not empty; see {agent.log}")


def soak(folder, faults, say=lambda _: None, skew=SKEW_SECONDS):
    """Run a fleet through faults, and compare its books with the truth."""
    with Fleet(folder) as fleet, ThreadPoolExecutor() as pool:
        hosts = fleet.hosts.values()
        daemons = [fleet.collector, *(host.agent for host in hosts)]
        late = fleet.hosts["steady"].agent.control
        late.offset_seconds = -5 * 365 * 86400  # as if it had started before NTP did
        list(pool.map(lambda daemon: daemon.start(), daemons))
        late.offset_seconds = 0
        fleet.wait_until_booked()
        for host in hosts:
            host.engine.begin()
        inflict(fleet, faults, say)

        say("healed; waiting for the backlog")
        fleet.wait_until_booked()
        for host in hosts:
            host.engine.end()
        fleet.wait_until_booked()
        list(pool.map(_stop, daemons[1:]))

        say("agents stopped; waiting for InfluxDB")
        deadline = time.monotonic() + PATIENCE / 2
        while not all(math.isclose(line.ledger, line.influxdb) for line in audit(fleet)):
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
        assert fleet.collector.stop() == 0, f"see {fleet.collector.log}"
        with fleet.ledger() as ledger:
            counters = ledger.counters()
        return Outcome(
            audit(fleet, skew),
            counters,
            {name: host.dropped for name, host in fleet.listing().items() if host.dropped},
            sum(daemon.control.refused_writes for daemon in daemons),
            [str(log) for log in folder.glob("*/log") if b"Traceback" in log.read_bytes()],
        )
