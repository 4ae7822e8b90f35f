"""Comparing the ledger and InfluxDB with the truth."""

import math
from typing import NamedTuple

from fleet_collector.ledger import queries
from fleet_cost.usage import usage_of
from tests.soak.fleet import DATABASE, GPUS, TOKENS_PER_SECOND, WATTS

_FIELDS = ("busy_s", "idle_s", "unobserved_s", "measured_j", "measured_s", "output_s")
_FIELDS += tuple(TOKENS_PER_SECOND)
# A counter is not read at the very instant that its sample is stamped, least of all by an agent
# that has just started. That cancels out between samples, but shows at each break in them.
SKEW_SECONDS = 0.5


class Line(NamedTuple):
    """One quantity of one host."""

    host: str
    quantity: str
    truth: float
    ledger: float
    influxdb: float
    reported: float  # what the product's own account of its losses amounts to
    allowed: float

    @property
    def unexplained(self):
        return self.truth - self.ledger - self.reported

    @property
    def holds(self):
        agree = math.isclose(self.ledger, self.influxdb, rel_tol=1e-9)
        return agree and abs(self.unexplained) <= self.allowed


def in_ledger(fleet):
    with fleet.ledger() as ledger:
        rows = queries.totals(ledger, 0, 2**32, ["host"])
    return {host: usage_of(amounts)._asdict() for (host,), amounts in rows.items()}


def in_influxdb(fleet):
    sums = ", ".join(f"sum({field}) AS {field}" for field in _FIELDS)
    rows = fleet.influx.query(DATABASE, f"SELECT {sums} FROM cost GROUP BY team")
    return {row["team"]: row for row in rows}


def _quantities(usage):
    return {
        "device_seconds": usage["busy_s"] + usage["idle_s"] + usage["unobserved_s"],
        "joules": usage["measured_j"],
    } | {kind: usage[kind] for kind in TOKENS_PER_SECOND}


def audit(fleet, skew=SKEW_SECONDS):
    """Return the lines of every host. The agents must have stopped."""
    booked, written = in_ledger(fleet), in_influxdb(fleet)
    rates = {"device_seconds": GPUS, "joules": GPUS * WATTS} | TOKENS_PER_SECOND
    lines = []
    for name, host in fleet.hosts.items():
        usage = booked[name]
        ledger = _quantities(usage)
        influxdb = _quantities(written.get(name) or dict.fromkeys(_FIELDS, 0))
        lost = dict.fromkeys(rates, 0.0)
        breaks = min(host.twins, 1)
        if name == "damaged":
            # Time that the ledger bills as unobserved, and has no reading for.
            seconds = ledger["device_seconds"] / GPUS
            lost = dict.fromkeys(TOKENS_PER_SECOND, seconds - usage["output_s"])
            lost |= {"joules": seconds - usage["measured_s"] / GPUS, "device_seconds": 0.0}
            lost = {key: min(value, usage["unobserved_s"] / GPUS) for key, value in lost.items()}
            breaks = _breaks(fleet, name)
        for quantity, truth in host.truth().items():
            rate = rates[quantity]
            allowed = skew * rate * (breaks + (quantity == "device_seconds")) + 1e-9 * truth
            figures = (truth, ledger[quantity], influxdb[quantity], lost[quantity] * rate, allowed)
            lines.append(Line(name, quantity, *figures))
    return lines


def _breaks(fleet, name):
    """Count a host's gaps, and the samples that were booked only in part."""
    query = (
        "SELECT count(DISTINCT start_ms) FROM coverage JOIN devices ON id = device "
        "WHERE host = ? AND gap"
    )
    with fleet.ledger() as ledger:
        (gaps,) = ledger.db.execute(query, (name,)).fetchone()
        return gaps + min(ledger.counters().get("overlapping_samples", 0), fleet.hosts[name].damage)
