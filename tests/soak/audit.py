"""Comparing the ledger and InfluxDB with the truth."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from fleet_collector.ledger import queries
from fleet_cost.usage import usage_of
from tests.soak import history
from tests.soak.fleet import DATABASE
from tests.soak.hosts import GPUS, INPUT_RATE, OUTPUT_RATE, WATTS

_FIELDS = ("busy_s", "idle_s", "unobserved_s", "measured_j", "input_tokens", "output_tokens")
_RATES = {
    "device_seconds": GPUS,
    "joules": GPUS * WATTS,
    "input_tokens": INPUT_RATE,
    "output_tokens": OUTPUT_RATE,
}
# A counter is read a little after its sample is stamped. That cancels out between samples, but
# shows at each break in them. Time and input tokens go by the stamps, which are only rounded.
SKEW_SECONDS = 0.5
_STAMPED = ("device_seconds", "input_tokens")
_ROUNDING_SECONDS = 0.001


class Line(NamedTuple):
    """One quantity of one host, with its clones."""

    host: str
    quantity: str
    truth: float
    ledger: float
    influxdb: float
    lost: float  # in time that has no reading, and is billed as unobserved
    allowed: float

    @property
    def unexplained(self):
        return self.truth - self.ledger - self.lost

    @property
    def holds(self):
        agree = math.isclose(self.ledger, self.influxdb, rel_tol=1e-9, abs_tol=1e-6)
        return agree and abs(self.unexplained) <= self.allowed + 1e-9 * self.truth + 1e-6


def in_ledger(fleet, where=queries.EVERYTHING):
    with fleet.ledger() as ledger:
        rows = queries.totals(ledger, 0, 2**32, ["team"], where)
    found = {team: Counter(usage_of(amounts)._asdict()) for (team,), amounts in rows.items()}
    return defaultdict(Counter, found)


def in_influxdb(fleet):
    sums = ", ".join(f"sum({field}) AS {field}" for field in _FIELDS)
    found = defaultdict(Counter)
    query = f"SELECT {sums} FROM cost, cost_adjustment WHERE time < now() + 1000d GROUP BY team"
    for row in fleet.influx.query(DATABASE, query):
        found[row["team"]].update({field: row[field] or 0 for field in _FIELDS})
    return found


def _quantities(usage):
    return {
        "device_seconds": usage["busy_s"] + usage["idle_s"] + usage["unobserved_s"],
        "joules": usage["measured_j"],
    } | {kind: usage[kind] for kind in ("input_tokens", "output_tokens")}


def _unread_seconds(usage):
    """Return the time that the ledger both bills as unobserved and has no reading for."""
    unread = _quantities(usage)["device_seconds"] - usage["measured_s"]
    return min(unread, usage["unobserved_s"]) / GPUS


def audit(fleet, skew=SKEW_SECONDS):
    """Return every line. The agents must have stopped."""
    booked, written = in_ledger(fleet), in_influxdb(fleet)

    def lines(team, truth, lost_seconds=0, allowed_seconds=lambda _: 0):
        ledger, influxdb = _quantities(booked[team]), _quantities(written[team])
        for quantity, rate in _RATES.items():
            lost = 0 if quantity == "device_seconds" else lost_seconds * rate
            figures = (truth[quantity], ledger[quantity], influxdb[quantity], lost)
            yield Line(team, quantity, *figures, allowed_seconds(quantity) * rate)

    found = list(lines(history.TEAM, fleet.history.totals()))
    for name, host in fleet.hosts.items():
        truth = Counter()
        for each in (host, *host.clones):
            truth.update(each.truth())
        lost = _unread_seconds(booked[name]) if name == "damaged" else 0
        breaks = _breaks(fleet, name) if name == "damaged" else min(host.twins, 1)
        cuts = max(breaks, host.twins)
        found += lines(
            name,
            truth,
            lost,
            lambda q, b=breaks, c=cuts: c * _ROUNDING_SECONDS if q in _STAMPED else b * skew,
        )
    # The collector infers the scrape interval, which decides where each gap begins.
    gaps = fleet.scraped.gaps()
    scraped = lines(
        fleet.scraped.team, fleet.scraped.truth(), sum(gaps), lambda _: skew * len(gaps)
    )
    found += [
        line if line.quantity == "joules" else line._replace(lost=0, allowed=0) for line in scraped
    ]
    known = {line.host for line in found}
    return found + [line for team in booked.keys() - known for line in lines(team, Counter())]


def so_far(fleet):
    """Describe each host in mid-run: time yet to be booked, and tokens that its time lacks."""
    booked, parts = (
        in_ledger(fleet, {"model": ["m"]}),
        [],
    )  # not what imports put in a backlog's time
    for name, host in fleet.hosts.items():
        if host.readings:
            usage = booked[name]
            truth = sum(each.truth()["device_seconds"] for each in (host, *host.clones))
            waiting = (truth - usage["measured_s"]) / GPUS
            off = usage["input_tokens"] - usage["measured_s"] / GPUS * INPUT_RATE
            parts.append(f"{name} {waiting:.0f} s, {round(off):+}")
    return f"unbooked time, and tokens off the booked time's: {'; '.join(parts)}"


def _breaks(fleet, name):
    """Count a host's gaps, and the samples that were booked only in part."""
    query = (
        "SELECT count(DISTINCT start_ms) FROM coverage JOIN devices ON id = device "
        "WHERE host = ? AND gap"
    )
    with fleet.ledger() as ledger:
        (gaps,) = ledger.db.execute(query, (name,)).fetchone()
        return gaps + min(ledger.counters().get("overlapping_samples", 0), fleet.hosts[name].damage)
