"""What the fleet is doing now: its rate of spend, workloads, racks and alerts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from fleet_collector import callers
from fleet_collector.alerting.queries import current_alerts, workloads_at
from fleet_collector.alerting.racks import RackReport, racks
from fleet_collector.analysis import self_monitoring
from fleet_collector.analysis.figures import Figures, Sums, figures, ratio
from fleet_collector.analysis.sources import Entry, LedgerSource, simulated_share
from fleet_collector.analysis.team_limits import visible_hosts
from fleet_collector.ledger import periods
from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.ledger.queries import Key, Where, group
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.views.status import HOST_STATES, is_running
from fleet_core.units import DAY, HOUR, MINUTE
from fleet_cost.tables import Tables
from fleet_cost.terms import PREPAID
from fleet_rules.alerts import Alert

_LABELS = ("site", "team", "workload", "accelerator")
# A minute's row is written with the first sample after it, and committed a little later.
_SLACK = 10
_OLD = 3 * MINUTE


class FleetRates(Struct, kw_only=True):
    """Some of the devices that report. Money is per hour, and None is unknown."""

    devices: float = 0.0
    busy_devices: float = 0.0
    idle_devices: float = 0.0
    unpriced_devices: float = 0.0
    cost_per_hour: float | None = None
    idle_cost_per_hour: float | None = None

    @property
    def utilization(self) -> float | None:
        """The busy part of the time that was observed."""
        return ratio(self.busy_devices, self.busy_devices + self.idle_devices)


class WorkloadRates(FleetRates, kw_only=True):
    """One workload on one kind of accelerator. Empty labels are unassigned."""

    site: str
    team: str
    workload: str
    accelerator: str
    cost_per_million_output_tokens: float | None


class Live(Struct, kw_only=True):
    """The fleet now."""

    now: float
    currency: str
    simulated: bool
    running: bool
    hosts: dict[str, int]  # by state
    total: FleetRates
    # In the last whole quarter hour. It includes prepaid devices that do not report.
    unobserved_cost_per_hour: float | None
    cost_today: float | None  # since midnight UTC
    idle_cost_today: float | None
    workloads: list[WorkloadRates]  # the dearest first
    racks: list[RackReport]  # those read in the last quarter hour, the fullest first
    alerts: list[Alert]  # the gravest first, and the muted last


def read_live(state_dir: Path, tables: Tables, ledger: Ledger) -> Live:
    """Return the rates of the hosts that report, at the prices that the ledger booked."""
    source, now = LedgerSource(ledger, tables), ledger.clock()
    quarter, where = periods.floor(now), callers.current().narrow({})
    with ledger.reading():
        known, present = visible_hosts(ledger), source.snap(None)
        closed = source.entries(quarter - PERIOD, quarter)
        running = source.entries(quarter, present)
        earlier = source.entries(periods.floor(now, DAY), quarter, spend_only=True)
        beat = self_monitoring.heartbeat(ledger)
        simulated = (
            simulated_share(source, periods.floor(now, DAY), [*earlier, *closed, *running]) != 0
        )
    heard = [host for host in known if host.state in ("reporting", "behind")]
    lag = MINUTE + min(max((host.interval for host in heard), default=0), PERIOD) + _SLACK
    latest = _utilizations(state_dir, now - lag)
    workloads = [
        _workload(key, figures(sums, 0), latest.get(key))
        for key, sums in sorted(group(_an_hour_of(heard, running, closed), _LABELS, where).items())
    ]
    today, unobserved = (
        _sum([*earlier, *running], where),
        _sum(closed, where).get("unobserved_cost"),
    )
    states = Counter(host.state for host in known)
    return Live(
        now=now,
        currency=tables.terms.currency,
        simulated=simulated,
        running=is_running(beat, now),
        hosts={state: states[state] for state in HOST_STATES},
        total=add_rates(workloads),
        unobserved_cost_per_hour=ratio(unobserved, PERIOD / HOUR),
        cost_today=today.get("cost"),
        idle_cost_today=today.get("idle_cost"),
        workloads=sorted(workloads, key=lambda each: -(each.cost_per_hour or 0)),
        racks=racks_drawing(state_dir, tables, now, lag),
        alerts=sorted(current_alerts(state_dir), key=lambda alert: bool(alert.muted_by)),
    )


def racks_drawing(state_dir: Path, tables: Tables, now: float, lag: float) -> list[RackReport]:
    """Return the racks that were read in the last quarter hour and `lag`, the fullest first."""
    found = racks(state_dir, tables, now - PERIOD - lag, now)
    return sorted((r for r in found if r.measured_at), key=lambda rack: -(load(rack) or 0))


def load(rack: RackReport) -> float | None:
    """Return a rack's latest draw as a part of its budget."""
    return ratio(rack.watts, rack.budget_watts)


def provenance(rack: RackReport, now: float) -> str:
    """Return where a rack's draw comes from, and any reason to doubt it."""
    age = now - (rack.measured_at or now)
    partial = "" if rack.complete else ", partial"
    old = f", {age // MINUTE:.0f}m old" if age >= _OLD else ""
    return f"{rack.source}{partial}{old}"


def add_rates(parts: Sequence[FleetRates]) -> FleetRates:
    """Return the sum of some rates. Money stays unknown unless some of it is known."""

    def known(name: str) -> float | None:
        values = [value for part in parts if (value := getattr(part, name)) is not None]
        return sum(values) if values else None

    sums: dict[str, Any] = {name: known(name) for name in FleetRates.__struct_fields__}
    return FleetRates(**{name: value for name, value in sums.items() if value is not None})


def _sum(entries: Iterable[Entry], where: Where) -> Figures:
    sums = group(entries, (), where)
    return figures(sums[()], 0) if sums else {}


def _an_hour_of(
    present: list[ListedHost], running: list[Entry], closed: list[Entry]
) -> Iterator[Entry]:
    """Stretch each host's newest period to an hour of the devices that it has.

    Hosts sample at different moments, so dividing by the clock's time would make rates jitter.
    """
    newest = _by_host(closed) | _by_host(running)
    for host in present:
        for accelerator, count in host.accelerators.items():
            entries = newest.get((host.host, accelerator), [])
            billed_s = sum(sums.billed_s for _, sums in entries)
            for account, sums in entries:
                yield account, Sums._make(value * count * HOUR / billed_s for value in sums)


def _by_host(entries: list[Entry]) -> dict[Key, list[Entry]]:
    found: dict[Key, list[Entry]] = defaultdict(list)
    for account, sums in entries:
        # Prepaid time reads as unobserved until the sample that covers it arrives.
        awaited = account.plan in PREPAID and not account.workload
        if sums.busy_s or sums.idle_s or (sums.unobserved_s and not awaited):
            found[account.host, account.accelerator].append((account, sums))
    return found


def _utilizations(state_dir: Path, moment: float) -> dict[Key, float | None]:
    seconds: dict[Key, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for labels, minute in workloads_at(state_dir, moment):
        sums = seconds[tuple(labels.get(name, "") for name in _LABELS)]
        sums[0] += minute.busy_s
        sums[1] += minute.busy_s + minute.idle_s
    return {key: ratio(*sums) for key, sums in seconds.items()}


def _workload(key: Key, hour: Figures, utilization: float | None) -> WorkloadRates:
    """Return an hour's figures as rates, at the last minute's utilization where that is known."""
    busy = (hour["utilization"] or 0.0) if utilization is None else utilization
    observed = hour["busy_device_hours"] + hour["idle_device_hours"]
    idle_cost = None
    if observed and hour["cost"] is not None:
        idle_cost = (hour["busy_cost"] + hour["idle_cost"]) * (1 - busy)
    return WorkloadRates(
        **dict(zip(_LABELS, key, strict=True)),
        devices=hour["device_hours"],
        busy_devices=observed * busy,
        idle_devices=observed * (1 - busy),
        unpriced_devices=hour["unpriced_device_hours"],
        cost_per_hour=hour["cost"],
        idle_cost_per_hour=idle_cost,
        cost_per_million_output_tokens=hour["serving_cost_per_million_output_tokens"],
    )
